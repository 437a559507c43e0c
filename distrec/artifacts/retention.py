"""The registry's retention policy."""

import contextlib
import json
import posixpath
import re
import time
import uuid
from collections.abc import Iterator

from distrec.artifacts.model_artifact import ModelArtifact
from distrec.artifacts.registry import CLAIM_FILE, FAILED, RECORD_FILE, ModelRegistry
from distrec.core import locks, storage
from distrec.core.errors import InputError

# A claimed version that has no verdict after this interval is considered abandoned.
CLAIM_TIMEOUT_SECONDS = 3 * 86_400
PENDING_FILE = "pending.json"
# In a version: one lock for each batch job that is reading it.
READERS_DIRECTORY = ".readers"
_WORK_KEY_PATTERN = re.compile(r"[0-9a-f]{32}")


def prune_registry(registry: ModelRegistry, keep: int) -> None:
    """Keep the newest `keep` promoted and `keep` other versions, so that refusals never evict a rollback target.

    The caller holds both of the registry's locks.
    """
    work_keys = _list_work_keys(registry)
    names = registry.list_versions()
    records = {record["version"]: record for record in registry.read_records()}
    pointer = registry.read_pointer()
    promoted = [name for name in pointer.history if name in names][-keep:]
    unpromoted = [name for name in records if name not in pointer.history][-keep:]
    unfinished = {name: _get_active_work_key(registry, name) for name in names if name not in records}
    running = {name: work for name, work in unfinished.items() if work is not None}
    # The newest version is always kept, so that its number is not reused.
    for name in set(names[:-1]) - {*promoted, *unpromoted, *running}:
        if not _has_active_reader(registry, name):
            # The claim goes first, or a version that is half deleted would look like one in progress.
            for file in (CLAIM_FILE, RECORD_FILE):
                storage.delete_path(registry.get_version_path(name, file))
            storage.delete_path(registry.get_version_path(name))

    storage.delete_partial_files(registry.get_path("work"))
    decided = {record["work"] for record in records.values() if record["verdict"] != FAILED}
    retried = {record["work"] for record in list(records.values())[-1:] if record["verdict"] == FAILED}
    for work in work_keys - ({*running.values()} - decided) - retried:
        storage.delete_path(registry.get_path("work", work))


def delete_work(registry: ModelRegistry) -> None:
    """Delete the prepared data and checkpoints of all runs. The caller holds both of the registry's locks."""
    for name in (PENDING_FILE, *_list_work_keys(registry)):
        storage.delete_path(registry.get_path("work", name))


@contextlib.contextmanager
def protect_from_pruning(artifact: ModelArtifact) -> Iterator[None]:
    """Keep a registry's version for the duration of the block, if this process may write to the registry."""
    with contextlib.ExitStack() as stack:
        if artifact.forgotten_users.pointer_uri:
            uri = storage.join(posixpath.dirname(artifact.directory), READERS_DIRECTORY, uuid.uuid4().hex)
            stack.callback(_try_delete_path, uri)
            with contextlib.suppress(InputError):
                stack.enter_context(locks.hold_lock(uri))
        yield


def _try_delete_path(uri: str) -> None:
    with contextlib.suppress(InputError):
        storage.delete_path(uri)


def _has_active_reader(registry: ModelRegistry, version: str) -> bool:
    directory = registry.get_version_path(version, READERS_DIRECTORY)
    return any(locks.is_locked(storage.join(directory, name)) for name in storage.list_names(directory))


def _list_work_keys(registry: ModelRegistry) -> set[str]:
    """Return the names of the work directories that runs created. Anything else in `work/` is not ours to delete."""
    return set(filter(_WORK_KEY_PATTERN.fullmatch, storage.list_names(registry.get_path("work"))))


def _get_active_work_key(registry: ModelRegistry, version: str) -> str | None:
    if not (stored := storage.read_if_exists(registry.get_version_path(version, CLAIM_FILE))):
        return None
    claim = json.loads(stored)
    return claim["work"] if time.time() - claim["started"] < CLAIM_TIMEOUT_SECONDS else None
