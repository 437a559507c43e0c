"""The interface of every readable table."""

import hashlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import pyarrow as pa

from distrec.core import storage
from distrec.data.schema.layouts import SEPARATORS
from distrec.data.sources.listing import FileInfo

# Each row's number, from 1, and the unparsed columns by name.
RawChunk = tuple[pa.Array, dict[str, pa.Array]]
# Deferred parsing, which may run on any thread.
ChunkLoader = Callable[[], RawChunk]
# Identifies a split within its source: a range of Parquet row groups or a `ByteRange`. None is the whole source.
FileRange = Any


@dataclass(frozen=True)
class TableSource(ABC):
    """Rows of one schema, such as a file or a table in memory. Sources are pickled and sent to the tasks.

    Attributes:
        file: The location and size of the source.
        names: The column names. The fields in `repr` are part of the input's fingerprint.
    """

    file: FileInfo
    names: tuple[str, ...]

    def get_schema(self) -> tuple[str, ...]:
        """Return the column names. Types are not fixed, since every value is converted after it is read."""
        return self.names

    def list_splits(self) -> list[FileRange]:
        """Return the ranges that can be read independently, in row order."""
        return [None]

    @abstractmethod
    def read_split(
        self, names: Sequence[str], file_range: FileRange = None, sample: bool = False
    ) -> Iterator[ChunkLoader]:
        """Yield the rows in chunks of bounded size.

        Args:
            names: The columns to read.
            file_range: One of `list_splits()`, or None for all rows.
            sample: Whether to make the chunks small, for schema inference.
        """

    def read_with(self, others: Sequence[TableSource], names: Sequence[str]) -> list[RawChunk] | None:
        """Return one chunk for this small source and each of `others`, if the format can parse them in one call."""
        return None

    def get_snapshot_id(self, names: Sequence[str]) -> str:
        """Return a value that changes whenever the content of the columns `names` does."""
        path = self.file.path
        if self.file.etag:
            return f"{self.file.etag} {self.file.size}"
        with storage.translate_errors(path), storage.get_filesystem(path).open(path) as stream:
            return hashlib.file_digest(stream, "sha256").hexdigest()

    @abstractmethod
    def estimate_size(self, names: Sequence[str]) -> int:
        """Estimate the uncompressed size of the columns `names`, in bytes."""

    def format_location(self, row: int) -> str:
        return f"{self.file.path}, row {row}"

    @property
    def decimal_comma(self) -> bool:
        return False

    @property
    def category_separators(self) -> str:
        return SEPARATORS

    @property
    def is_splittable(self) -> bool:
        """Whether this is text that can be read from the start of any record."""
        return False

    def find_records_end(self, lines: bytes, first: bool) -> int:
        """Return the end of the last complete record in `lines`, which start the file if `first`, or else a record."""
        return len(lines)
