"""What Delta and Iceberg tables share: finding a table, pinning its snapshot, and splitting its data files."""

import bisect
import importlib
import itertools
import re
from abc import abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from types import ModuleType
from typing import Any, Literal, NamedTuple

import pyarrow as pa

from distrec.config.reading import ColumnsConfig
from distrec.core import storage
from distrec.core.errors import InputError
from distrec.data.formats import columnar
from distrec.data.formats.base import ChunkLoader, FileRange
from distrec.data.schema import columns as c
from distrec.data.schema.column_resolver import ColumnResolver
from distrec.data.sources.listing import FileInfo

TableFormat = Literal["delta", "iceberg"]
# Compressed bytes, of all columns.
SPLIT_BYTES = 2**26
MAX_FILES_PER_SPLIT = 256


@dataclass(frozen=True)
class TableSnapshot:
    """The table that the URI `name` refers to, at one `version`: a Delta version or an Iceberg metadata file."""

    name: str
    format: TableFormat
    version: str

    def open_source(self, resolver: ColumnResolver) -> LakehouseSource:
        with translate_table_errors(self.name, self.format):
            return _import_format(self.name, self.format).open_source(self, resolver)

    def extends_version(self, version: str) -> bool:
        """Whether rows were only appended since the earlier `version`."""
        resolver = ColumnResolver((), (), ColumnsConfig())
        try:
            sources = [snapshot.open_source(resolver) for snapshot in (replace(self, version=version), self)]
        except InputError:  # The version has expired.
            return False
        earlier, current = ({(x.file.path, x.deleted_count) for x in source.data_files} for source in sources)
        return earlier <= current


def _import_format(name: str, table_format: TableFormat) -> ModuleType:
    try:
        return importlib.import_module(f"distrec.data.sources.{table_format}")
    except ModuleNotFoundError as error:
        raise InputError(
            f"{name} is a table in the {table_format.title()} format, which needs {error.name}: "
            "pip install '.[lakehouse]' in distrec's checkout"
        ) from None


def describe_error(error: Exception) -> str:
    return f"{type(error).__name__}: {str(error).strip().partition('\n')[0][:300]}"


@contextmanager
def translate_table_errors(name: str, table_format: str) -> Iterator[None]:
    """Convert the libraries' errors, which have no common base class, to an InputError."""
    try:
        with storage.translate_errors(name):
            try:
                yield
            except FileNotFoundError as error:
                raise InputError(f"{name} lacks a file that its metadata lists: {error.filename or error}") from None
    except InputError, MemoryError:
        raise
    except Exception as error:
        raise InputError(
            f"{name} cannot be read as a table in the {table_format.title()} format ({describe_error(error)}). "
            "If its files are damaged or missing, restore an earlier version; otherwise export it as Parquet"
        ) from None


def _list_names(uri: str) -> list[str]:
    """List a directory that may not exist. Listing the input itself reports why it cannot be accessed."""
    with storage.translate_errors(uri.rpartition("/")[0]), suppress(OSError):
        return [path.rpartition("/")[2] for path in storage.get_filesystem(uri).ls(uri, detail=False)]
    return []


def list_metadata_files(root: str) -> list[str]:
    return [name for name in _list_names(f"{root}/metadata") if name.endswith(".metadata.json")]


def _detect_format(uri: str) -> TableFormat | None:
    if uri.startswith(storage.ICEBERG) or uri.endswith(".metadata.json"):
        return "iceberg"
    return "delta" if _list_names(f"{uri}/_delta_log") else "iceberg" if list_metadata_files(uri) else None


def find_snapshot(uri: str) -> TableSnapshot | None:
    """Return the current snapshot if `uri` is a table's root, an Iceberg metadata file or a name in a catalog."""
    if not (table_format := _detect_format(uri)):
        return None
    with translate_table_errors(uri, table_format):
        return TableSnapshot(uri, table_format, _import_format(uri, table_format).get_current_version(uri))


def check_outside_table(uri: str, directory: str) -> None:
    """Raise if `directory` holds data files of a table, since those include its deleted rows."""
    roots = [re.sub(r"(/[^/]*=[^/]*)+$", "", directory), *re.findall(r"^(.*)/data(?:/|$)", directory)]
    for root in roots:
        if root != uri and (table_format := _detect_format(root)):
            raise InputError(
                f"{uri} is inside a table in the {table_format.title()} format, whose files include deleted rows: "
                f"give the table's root, {root}"
            )


class DataFile(NamedTuple):
    file: FileInfo
    row_count: int  # Including deleted rows.
    deleted_count: int  # The entries of its deletion vector or delete files.
    # The bounds of the timestamp column, if the table's statistics have them.
    min_time: Any
    max_time: Any
    details: Any  # What the format needs to read the file.


@dataclass(frozen=True)
class LakehouseSource(columnar.ColumnarSource):
    """The data files of one snapshot, oldest first. Row numbers run through all files."""

    # Changes with the table's rows, and not with a compaction.
    snapshot_id: str
    data_files: tuple[DataFile, ...] = field(repr=False)

    def get_snapshot_id(self, names: Sequence[str]) -> str:
        return self.snapshot_id

    def estimate_size(self, names: Sequence[str]) -> int:
        sizes = (max(x.file.size, x.row_count * len(names) * columnar.MIN_VALUE_BYTES) for x in self.data_files)
        return sum(sizes)

    def list_splits(self) -> list[FileRange]:
        """Return ranges of `data_files`."""
        starts, size = [0], 0
        for index, data_file in enumerate(self.data_files):
            if size >= SPLIT_BYTES or index - starts[-1] >= MAX_FILES_PER_SPLIT:
                starts.append(index)
                size = 0
            size += data_file.file.size
        return list(itertools.starmap(range, itertools.pairwise([*starts, len(self.data_files)])))

    def _get_row_offsets(self) -> list[int]:
        return [0, *itertools.accumulate(data_file.row_count for data_file in self.data_files)]

    def format_location(self, row: int) -> str:
        offsets = self._get_row_offsets()
        index = bisect.bisect_left(offsets, row) - 1
        return f"{self.data_files[index].file.path}, row {row - offsets[index]}"

    def read_split(
        self, names: Sequence[str], file_range: FileRange = None, sample: bool = False
    ) -> Iterator[ChunkLoader]:
        offsets = self._get_row_offsets()
        for index in range(len(self.data_files)) if file_range is None else file_range:
            yield from self.read_data_file(self.data_files[index], names, offsets[index], sample)

    @abstractmethod
    def read_data_file(
        self, data_file: DataFile, names: Sequence[str], row_offset: int, sample: bool
    ) -> Iterator[ChunkLoader]:
        """Yield the rows of `data_file` that are not deleted, numbered from `row_offset + 1`."""


def find_time_column(schema: pa.Schema, resolver: ColumnResolver) -> str | None:
    """Return the timestamp column of `schema`, if it is a top-level one whose statistics are in time order."""
    name = resolver.match_columns(columnar.describe_schema(schema)[0]).get(c.TIME, ("",))
    if len(name) > 1 or name[0] not in schema.names:
        return None
    data_type = schema.field(name[0]).type
    return name[0] if pa.types.is_temporal(data_type) or pa.types.is_integer(data_type) else None
