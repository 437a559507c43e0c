"""The model registry: numbered versions, a pointer to the current one, and the forgotten users.

current.json        the pointer, updated by compare-and-swap
versions/v7/        a run directory, with claim.json written first and version.json last
forgotten/          hashes of the ids that were passed to `distrec forget`
work/               prepared data and checkpoints of a retraining run that has no verdict yet
.run.lock           held by `retrain` from start to end, so that one run uses work/ at a time
.update.lock        held while stored versions are deleted, rewritten or made current
"""

import json
import re
import time
import uuid
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from distrec.artifacts.forgotten_users import FORGOTTEN_DIRECTORY, ForgottenUsers
from distrec.artifacts.model_artifact import MODEL_DIRECTORY, ModelArtifact
from distrec.core import locks, storage
from distrec.core.errors import InputError

REGISTRY_FORMAT_VERSION = 1
POINTER_FILE = "current.json"
CLAIM_FILE, RECORD_FILE = "claim.json", "version.json"
VERSION_PATTERN = re.compile(r"v[1-9]\d*")
_DIRECTORIES = ("versions", FORGOTTEN_DIRECTORY, "work")
MAX_HISTORY_LENGTH = 1000
PASSED, REFUSED, UNDECIDED, FAILED = "passed", "refused", "undecided", "failed"

VersionRecord = dict[str, Any]


@dataclass(frozen=True)
class RegistryPointer:
    # The rollback targets, oldest first, followed by the current version.
    history: list[str] = field(default_factory=list)
    # Every version that has been current.
    promoted: list[str] = field(default_factory=list)
    # Whether automatic promotion is on hold.
    held: bool = False
    # Unique to each write, so that compare-and-swap detects every update.
    revision: str = ""

    @property
    def version(self) -> str | None:
        return self.history[-1] if self.history else None

    def with_current_version(self, version: str) -> RegistryPointer:
        history, promoted = (
            [*(each for each in names if each != version), version] for names in (self.history, self.promoted)
        )
        return replace(self, history=history[-MAX_HISTORY_LENGTH:], promoted=promoted[-MAX_HISTORY_LENGTH:])


@dataclass(frozen=True)
class ModelRegistry:
    """A registry in a local directory or on S3.

    Attributes:
        uri: The absolute URI of the registry's root directory.
    """

    uri: str

    @classmethod
    def find(cls, uri: str) -> ModelRegistry | None:
        uri = storage.resolve_uri(uri)
        return cls(uri) if storage.exists(storage.join(uri, POINTER_FILE)) else None

    @classmethod
    def open(cls, uri: str) -> ModelRegistry:
        if (found := cls.find(uri)) is None:
            raise InputError(f"{storage.resolve_uri(uri)}: no registry here; `distrec retrain --registry` makes one")
        return found

    @classmethod
    def create(cls, uri: str) -> ModelRegistry:
        """Open or create the registry at `uri`. Retention deletes from its directories, so they must not pre-exist."""
        registry = cls(storage.resolve_uri(uri))
        conflicts = set(storage.list_names(registry.uri)) & {*_DIRECTORIES, MODEL_DIRECTORY, "metrics.prom"}
        if cls.find(uri) is None:
            if conflicts:
                raise InputError(f"{registry.uri} has a {min(conflicts)} but is no registry; choose another --registry")
            pointer_uri = registry.get_path(POINTER_FILE)
            # A second create-if-absent succeeds only on a store that ignores the condition.
            if all(storage.compare_and_swap(pointer_uri, None, _encode_pointer(RegistryPointer())) for _ in range(2)):
                storage.delete_path(pointer_uri)
                raise InputError(f"{registry.uri}: the store ignores conditional writes, which a registry needs")
        return registry

    def get_path(self, *names: str) -> str:
        return storage.join(self.uri, *names)

    def get_version_path(self, version: str, *names: str) -> str:
        return self.get_path("versions", version, *names)

    def hold_update_lock(self) -> AbstractContextManager[locks.Lock]:
        return locks.hold_lock(self.get_path(".update.lock"))

    def try_run_lock(self) -> AbstractContextManager[locks.Lock | None]:
        """Yield the run lock, or None if a run is in progress.

        The caller holds the update lock. So a `forget` that tests this lock is never mistaken for a run.
        """
        return locks.try_lock(self.get_path(".run.lock"))

    def read_pointer(self) -> RegistryPointer:
        return self._decode_pointer(storage.read_bytes(self.get_path(POINTER_FILE)))

    def update_pointer(self, update: Callable[[RegistryPointer], RegistryPointer | None]) -> RegistryPointer | None:
        """Atomically replace the pointer with `update(pointer)`, and return the result.

        Args:
            update: Returns the new pointer, or None for no change. It is called again after a write conflict.
        """
        uri = self.get_path(POINTER_FILE)
        while True:
            stored = storage.read_bytes(uri)
            pointer = update(self._decode_pointer(stored))
            if pointer is None or storage.compare_and_swap(uri, stored, _encode_pointer(pointer)):
                return pointer

    def list_versions(self) -> list[str]:
        """Return the names of all versions, finalized or not, oldest first."""
        names = storage.list_names(self.get_path("versions"))
        return sorted(filter(VERSION_PATTERN.fullmatch, names), key=lambda name: int(name[1:]))

    def claim_version(self, **details: Any) -> str:
        """Reserve a unique version name and return it. `details` are stored in the claim file."""
        number = max((int(name[1:]) for name in self.list_versions()), default=0) + 1
        content = json.dumps({"started": time.time(), "run": uuid.uuid4().hex, **details}).encode()
        while not storage.compare_and_swap(self.get_version_path(f"v{number}", CLAIM_FILE), None, content):
            number += 1
        return f"v{number}"

    def finalize_version(self, version: str, record: VersionRecord) -> VersionRecord:
        record = {"version": version, **record}
        storage.fsync_path(self.get_version_path(version))
        storage.write_json(self.get_version_path(version, RECORD_FILE), record)
        storage.fsync_path(self.get_version_path(version, RECORD_FILE))
        return record

    def read_record(self, version: str) -> VersionRecord | None:
        """Return the record of `version`, or None if there is no such finalized version."""
        if not VERSION_PATTERN.fullmatch(version):
            return None
        stored = storage.read_if_exists(self.get_version_path(version, RECORD_FILE))
        return json.loads(stored) if stored else None

    def read_records(self) -> list[VersionRecord]:
        """Return the records of the finalized versions, oldest first."""
        return [record for name in self.list_versions() if (record := self.read_record(name))]

    def open_version(self, version: str) -> ModelArtifact:
        return replace(
            ModelArtifact.open(self.get_version_path(version, MODEL_DIRECTORY)),
            registry_version=version,
            forgotten_users=ForgottenUsers(self.get_path(POINTER_FILE)),
        )

    def open_current_version(self) -> ModelArtifact:
        if (version := self.read_pointer().version) is None:
            raise InputError(f"{self.uri}: no version has been promoted; `distrec models list` says why")
        return self.open_version(version)

    def read_forgotten_hashes(self) -> np.ndarray:
        """Return the sorted hashes of the forgotten users' ids."""
        return ForgottenUsers(self.get_path(POINTER_FILE)).get_hashes()

    def _decode_pointer(self, stored: bytes) -> RegistryPointer:
        try:
            content = json.loads(stored)
            if content["format"] != REGISTRY_FORMAT_VERSION:
                raise InputError(f"{self.uri}: the registry has format {content['format']}; upgrade distrec")
            return RegistryPointer(content["line"], content["promoted"], content["held"], content["revision"])
        except ValueError, TypeError, KeyError:
            raise InputError(f"{self.get_path(POINTER_FILE)}: corrupt, or not a distrec registry's pointer") from None


def open_model(uri: str) -> ModelArtifact:
    """Open the model at `uri`: a registry's current version, a run directory, or a `model/` directory."""
    if registry := ModelRegistry.find(uri):
        return registry.open_current_version()
    artifact = ModelArtifact.open(uri)
    # A version that is opened by its path still has its registry's forgotten users.
    match = re.fullmatch(f"(.+)/versions/{VERSION_PATTERN.pattern}/{MODEL_DIRECTORY}", artifact.directory)
    if match and (registry := ModelRegistry.find(match[1])):
        return replace(artifact, forgotten_users=ForgottenUsers(registry.get_path(POINTER_FILE)))
    return artifact


def _encode_pointer(pointer: RegistryPointer) -> bytes:
    content = {
        "line": pointer.history,
        "promoted": pointer.promoted,
        "held": pointer.held,
        "revision": uuid.uuid4().hex,
        "format": REGISTRY_FORMAT_VERSION,
    }
    return json.dumps(content, indent=2).encode()
