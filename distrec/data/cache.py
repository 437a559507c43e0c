"""A cache of prepared data, keyed by a hash of all of its inputs."""

import hashlib
import itertools
import json
import re
import time
import uuid
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

from distrec.core import locks, storage, telemetry
from distrec.core.errors import InputError

# Increment when a stage's output changes for the same input and settings.
VERSION = 2
RETENTION_DAYS = 7
# A stage directory, a checkpoint directory or the files of one result. The root may also contain user files.
_ENTRY_PATTERN = re.compile(r"((?:[a-z-]+-)?[0-9a-f]{32})(?=/|\.(?:json|rows)$)")
# Each running process holds a lock of its own here. Pruning and taking such a lock both require `_PRUNE_LOCK`.
_LOCKS_DIRECTORY, _PRUNE_LOCK = ".locks", ".prune.lock"


def compute_key(*inputs: Any) -> str:
    return hashlib.sha256(json.dumps([VERSION, *inputs], sort_keys=True).encode()).hexdigest()[:32]


def get_or_build(root: str, name: str, key: str, build: Callable[[str], Any]) -> tuple[str, Any]:
    """Return a stage's directory and summary, calling `build(directory)` unless an earlier run completed it.

    Stages are deterministic and write each file atomically, so concurrent runs write the same bytes.
    """
    directory = storage.join(root, "prepared", f"{name.replace(' ', '-')}-{key}")
    marker = storage.join(directory, "summary.json")
    if storage.exists(marker):
        telemetry.log_message(f"Reusing prepared {name}")
        with suppress(InputError):
            storage.write_bytes(storage.join(directory, ".used"), b"\n")
    else:
        with telemetry.track_progress(f"Preparing {name}"):
            storage.write_json(marker, build(directory))
    return directory, storage.read_json(marker)


def list_entry_directories(root: str) -> list[str]:
    return [storage.join(root, kind) for kind in ("prepared", "checkpoints", "results")]


@contextmanager
def use_cache(root: str) -> Iterator[None]:
    """Prevent `prune_cache` from deleting anything under `root` during the block, however long it lasts."""
    with ExitStack() as stack:
        lock_uri = storage.join(root, _LOCKS_DIRECTORY, uuid.uuid4().hex)
        # A read-only cache is used without a lock.
        with suppress(InputError), locks.hold_lock(storage.join(root, _PRUNE_LOCK), delete_file=True):
            stack.enter_context(locks.hold_lock(lock_uri, delete_file=True))
        yield


@contextmanager
def reserve_checkpoint_directory(root: str, command: str) -> Iterator[str]:
    """Yield the checkpoint directory of `command`, or an alternative if a running process has that one.

    Must be called within `use_cache`.
    """
    for index in itertools.count():
        key = compute_key(command, index)
        with locks.try_lock(storage.join(root, _LOCKS_DIRECTORY, key), delete_file=True) as lock:
            if lock:
                yield storage.join(root, "checkpoints", key)
                return


def prune_cache(root: str) -> None:
    """Delete the entries that no run has written or reused for `RETENTION_DAYS`. Failures are only logged.

    While another process uses the cache, nothing is deleted: the last run to finish prunes it.
    """
    try:
        with locks.try_lock(storage.join(root, _PRUNE_LOCK), delete_file=True) as lock:
            directory = storage.join(root, _LOCKS_DIRECTORY)
            lock_uris = [storage.join(directory, name) for name in storage.list_names(directory)]
            if not lock or any(map(locks.is_locked, lock_uris)):
                return
            storage.delete_path(directory)
            for entry_directory in list_entry_directories(root):
                _prune_directory(entry_directory)
    except InputError as error:
        telemetry.log_message(f"Could not delete old prepared data: {error}")


def _prune_directory(directory: str) -> None:
    entries: dict[str, dict[str, float]] = defaultdict(dict)
    for path, modified_time in storage.list_modification_times(directory).items():
        if entry := _ENTRY_PATTERN.match(path):
            entries[entry[1]][path] = modified_time
    for files in entries.values():
        if time.time() - max(files.values()) > RETENTION_DAYS * 86_400:
            # The JSON file marks an entry as complete, so it is deleted first.
            markers = [path for path in files if path.endswith(".json")]
            for path in (*markers, *{path.partition("/")[0] for path in files}):
                storage.delete_path(storage.join(directory, path))
