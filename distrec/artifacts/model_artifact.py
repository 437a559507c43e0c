"""A saved model: named files, and a manifest with the format version and each file's checksum."""

import hashlib
import json
import tempfile
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from fnmatch import fnmatchcase
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq
import safetensors.numpy

from distrec.artifacts.forgotten_users import ForgottenUsers
from distrec.core import arrays, storage
from distrec.core.errors import CorruptModelError, InputError

# Earlier formats are read through `migrations`.
FORMAT_VERSION = 2
# In a run directory: the model's directory, and the table of the reviews that a rating model dropped.
MODEL_DIRECTORY, AUDIT_FILE = "model", "dropped.parquet"
CATALOG_FILE = "catalogue.parquet"
MANIFEST_FILE = "manifest.json"
Checksums = dict[str, str]


def write_artifact(directory: str, name: str, content: arrays.NamedArrays | pa.Table) -> Checksums:
    """Write `content` to the file `name`, as safetensors or Parquet, and return its checksum by name."""
    data = storage.serialize_table(content) if isinstance(content, pa.Table) else arrays.to_bytes(content)
    storage.write_bytes(storage.join(directory, name), data)
    return {name: hashlib.sha256(data).hexdigest()}


def write_manifest(directory: str, model: str, checksums: Checksums, **details: Any) -> None:
    """Write the manifest, which commits the model. Its `version` is a digest of `details` and `checksums`."""
    manifest = {"format": FORMAT_VERSION, "model": model, **details, "parts": dict(sorted(checksums.items()))}
    version = hashlib.sha256(json.dumps(manifest, sort_keys=True).encode()).hexdigest()[:12]
    storage.write_json(storage.join(directory, MANIFEST_FILE), {"version": version, **manifest})


@dataclass(frozen=True)
class ModelArtifact:
    """A saved model, whose files are read on demand and verified against their checksums.

    Attributes:
        directory: The absolute URI of the `model/` directory.
        manifest: The content of `manifest.json`.
        registry_version: The version's name, such as `v7`, if the model is in a registry.
        forgotten_users: The users that readers must treat as unknown.
        converters: Set by `migrations`: file name globs, each with a function that is applied to the content on read.
    """

    directory: str
    manifest: dict[str, Any]
    registry_version: str | None = None
    forgotten_users: ForgottenUsers = field(default_factory=ForgottenUsers)
    converters: tuple[tuple[str, Callable[[Any], Any]], ...] = ()

    @classmethod
    def find(cls, uri: str) -> ModelArtifact | None:
        """Open the model at `uri`, a run directory or a `model/` directory. Return None if there is none."""
        uri = storage.resolve_uri(uri)
        for directory in (storage.join(uri, MODEL_DIRECTORY), uri):
            if storage.exists(storage.join(directory, MANIFEST_FILE)):
                return cls(directory, _read_manifest(storage.join(directory, MANIFEST_FILE)))
        return None

    @classmethod
    def open(cls, uri: str) -> ModelArtifact:
        if (found := cls.find(uri)) is None:
            raise CorruptModelError(
                f"{storage.resolve_uri(uri)}: no model here; "
                "give the directory that `distrec train` wrote, its model/, or a registry"
            )
        return found

    @property
    def version(self) -> str:
        return self.registry_version or self.digest

    @property
    def digest(self) -> str:
        """Identifies the model as it was trained. Erasing users does not change it."""
        return self.manifest["version"]

    @property
    def has_erased_users(self) -> bool:
        """Whether `forget` has removed users, whose events then still contribute to the shared weights."""
        return bool(self.manifest.get("files"))

    def has_same_files(self, other: ModelArtifact) -> bool:
        """Return whether both are the same stored model in the same state, whether migrated or not."""
        is_same_model = (self.directory, self.digest) == (other.directory, other.digest)
        return is_same_model and self.manifest["parts"] == other.manifest["parts"]

    def get_creation_time(self) -> float:
        """Return the Unix time at which the model's catalog was written to this directory."""
        uri = self._get_existing_uri(CATALOG_FILE)
        with storage.translate_errors(uri):
            return storage.get_filesystem(uri).modified(uri).timestamp()

    def replace_file(self, name: str, content: arrays.NamedArrays) -> ModelArtifact:
        """Replace the file `name` atomically: write `content` under a new name, then point the manifest to it."""
        data = arrays.to_bytes(content)
        digest = hashlib.sha256(data).hexdigest()
        file = f"{name.removesuffix('.safetensors')}.{digest[:12]}.safetensors"
        storage.write_bytes(storage.join(self.directory, file), data)
        manifest = self.manifest | {"parts": self.manifest["parts"] | {name: digest}}
        manifest["files"] = self.manifest.get("files", {}) | {name: file}
        storage.fsync_path(storage.join(self.directory, file))
        storage.write_json(storage.join(self.directory, MANIFEST_FILE), manifest)
        storage.fsync_path(storage.join(self.directory, MANIFEST_FILE))
        return replace(self, manifest=manifest)

    def delete_unreferenced_files(self) -> None:
        """Delete the per-user files that the manifest does not name."""
        directory = storage.join(self.directory, "users")
        referenced = set(map(self._get_uri, self.manifest["parts"]))
        for uri in {storage.join(directory, name) for name in storage.list_names(directory)} - referenced:
            storage.delete_path(uri)

    def has_file(self, name: str) -> bool:
        return name in self.manifest["parts"]

    def read_table(self, name: str) -> pa.Table:
        return self._convert_content(name, pq.ParquetFile(pa.BufferReader(self._read_bytes(name))).read())

    def read_arrays(self, name: str, spool: bool = False) -> arrays.NamedArrays:
        """Return the arrays of the file `name`, which stay valid if the file is deleted.

        Args:
            name: A file name in the manifest. A local file is memory-mapped.
            spool: Whether to map a remote file from an unlinked temporary copy, instead of holding it in memory.
        """
        try:
            content = self._read_stored_arrays(name, spool)
        except InputError, FileNotFoundError:
            # `forget` may have replaced the file since the manifest was read.
            latest = self.find(self.directory)
            if not latest or latest.digest != self.digest or latest._get_uri(name) == self._get_uri(name):
                raise
            content = latest.read_arrays(name, spool)
        return self._convert_content(name, content)

    def _convert_content(self, name: str, content: Any) -> Any:
        for pattern, convert in self.converters:
            if fnmatchcase(name, pattern):
                content = convert(content)
        return content

    def _read_stored_arrays(self, name: str, spool: bool) -> arrays.NamedArrays:
        if not storage.is_local(self.directory):
            data = self._read_bytes(name)
            if not spool:
                return safetensors.numpy.load(data)
            with storage.translate_errors(tempfile.gettempdir()), tempfile.NamedTemporaryFile() as copy:
                copy.write(data)
                copy.flush()
                return arrays.mmap_arrays(copy.name)
        uri = self._get_existing_uri(name)
        with storage.translate_errors(uri), open(uri, "rb") as file:
            self._verify_checksum(name, hashlib.file_digest(file, "sha256").hexdigest())
        return arrays.mmap_arrays(uri)

    def _read_bytes(self, name: str) -> bytes:
        data = storage.read_bytes(self._get_existing_uri(name))
        self._verify_checksum(name, hashlib.sha256(data).hexdigest())
        return data

    def _get_uri(self, name: str) -> str:
        return storage.join(self.directory, self.manifest.get("files", {}).get(name, name))

    def _get_existing_uri(self, name: str) -> str:
        uri = self._get_uri(name)
        if not storage.exists(uri):
            raise CorruptModelError(f"{uri}: this file of the model is missing")
        return uri

    def _verify_checksum(self, name: str, digest: str) -> None:
        if digest != self.manifest["parts"][name]:
            raise CorruptModelError(f"{self._get_uri(name)}: corrupt; its checksum does not match the manifest")


def _read_manifest(uri: str) -> dict[str, Any]:
    try:
        manifest = storage.read_json(uri)
    except ValueError as error:
        raise CorruptModelError(f"{uri}: corrupt; {error}") from None
    if not isinstance(manifest, dict) or not {"format", "model", "parts", "version"} <= manifest.keys():
        raise InputError(f"{uri}: not a distrec manifest")
    if manifest["format"] not in range(1, FORMAT_VERSION + 1):
        raise InputError(
            f"{uri}: the model has format {manifest['format']}, "
            f"and this distrec reads formats 1 to {FORMAT_VERSION}; upgrade distrec"
        )
    return manifest
