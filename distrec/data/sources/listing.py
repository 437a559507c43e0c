"""Lists the files of a URI."""

import os
import re
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from urllib.parse import unquote

from distrec.core import storage
from distrec.core.errors import InputError

HIVE_NULL = "__HIVE_DEFAULT_PARTITION__"
SMALL_FILE_BYTES = 2**16
MAX_CONCURRENT_FILES = 8


@dataclass(frozen=True)
class FileInfo:
    path: str
    size: int
    etag: str | None = None

    @property
    def is_small(self) -> bool:
        """Whether the file is read with one request, and in one task with other small files."""
        return self.size <= SMALL_FILE_BYTES

    def read_bytes(self) -> bytes:
        if not storage.is_local(self.path):
            return storage.read_bytes(self.path)
        with storage.translate_errors(self.path), open(self.path, "rb", buffering=0) as stream:
            return stream.read()

    @property
    def partitions(self) -> dict[str, str | None]:
        """The Hive partition values, from directories named `column=value`."""
        pairs = (directory.split("=", 1) for directory in self.path.split("/")[:-1] if "=" in directory)
        return {unquote(name): None if value == HIVE_NULL else unquote(value) for name, value in pairs}


@dataclass(frozen=True)
class FileListing:
    """The files of the URI `name`, which all lie under `root`."""

    name: str
    root: str
    files: tuple[FileInfo, ...]


def map_files[Result](function: Callable[[int], Result], files: Sequence[FileInfo]) -> list[Result]:
    """Call `function` on each index of `files`. Threads would only contend for the GIL on small local files."""
    if all(file.is_small and storage.is_local(file.path) for file in files):
        return list(map(function, range(len(files))))
    with ThreadPoolExecutor(MAX_CONCURRENT_FILES) as pool:
        return list(pool.map(function, range(len(files))))


def _get_natural_sort_key(file: FileInfo) -> tuple[list[Any], str]:
    """Sorts part-2 before part-10."""
    return [int(part) if n % 2 else part for n, part in enumerate(re.split(r"(\d+)", file.path))], file.path


def _find_files(uri: str) -> dict[str, dict[str, Any]]:
    """Find all files at or under `uri`. Symbolic links to directories are followed, except to an ancestor."""
    found = {}
    for path, info in storage.get_filesystem(uri).find(uri, detail=True).items():
        if not (info.get("islink") and os.path.isdir(path)):
            found[path] = info
        elif not any(parent.samefile(path) for parent in Path(path).parents):
            found |= _find_files(path)
    return found


def list_files(uri: str) -> FileListing:
    """List a file, or the non-hidden files under a directory or matching a glob, in natural order."""
    fs = storage.get_filesystem(uri)
    scheme = "" if storage.is_local(uri) else storage.S3
    root = uri
    with storage.translate_errors(uri):
        found = _find_files(uri)
        if not found and (wildcard := re.search(r"[*?\[]", uri)):
            root = uri[: wildcard.start()].rpartition("/")[0]
            for path, info in fs.glob(uri, detail=True).items():
                found |= {path: info} if info["type"] == "file" else _find_files(scheme + path)
        elif not found:
            fs.ls(uri)  # Raises if the cause is anything but an empty directory.
    files = []
    for path, info in found.items():
        below = (scheme + path)[len(root) :]
        if table := re.search(r"/(_delta_log/|metadata/[^/]*\.metadata\.json$)", below):
            table_root = root + below[: table.start()]
            raise InputError(f"{uri} contains a table, whose files include deleted rows: give its root, {table_root}")
        if "/.hoodie/" in below:
            raise InputError(f"{uri} is a Hudi table, whose files include deleted rows: export it as Parquet")
        if not re.search(r"/([._]|~\$)|/$", below):
            # For a single local file, find() gives no details.
            files.append(FileInfo(scheme + path, info["size"] if info else fs.size(path), info.get("ETag")))
    if not files:
        raise InputError(f"{uri}: no file was found (names that start with . or _ are ignored)")
    return FileListing(uri, root, tuple(sorted(files, key=_get_natural_sort_key)))
