"""Parquet files, and tables in memory."""

import hashlib
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import lru_cache, partial
from typing import Any, Self

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from distrec.core import storage
from distrec.core.errors import InputError
from distrec.data.formats.base import ChunkLoader, FileRange, RawChunk, TableSource
from distrec.data.formats.nested import FieldPath, get_field, list_fields
from distrec.data.schema.values import format_value, is_list
from distrec.data.sources.listing import FileInfo

SAMPLE_ROWS = 1_000
CHUNK_ROWS = 2**18
CHUNK_BYTES = 2**25
SPLIT_BYTES = 2**27
# A lower bound per decoded value, since a dictionary-encoded column is far larger once decoded.
MIN_VALUE_BYTES = 12


def load_batch(paths: Mapping[str, FieldPath], first_row: int, batch: pa.RecordBatch) -> RawChunk:
    """Number the rows of `batch` from `first_row`, and extract the field at each of `paths`."""
    present = batch.schema.names
    columns = {
        name: get_field(batch[path[0]], path[1:]) if path[0] in present else pa.nulls(len(batch), pa.string())
        for name, path in paths.items()
    }
    return pa.arange(first_row, first_row + len(batch)), columns


def _get_max_value_size(values: pa.Array) -> int:
    """Return the size of the longest value in each dictionary within `values`, summed over the dictionaries."""
    if pa.types.is_struct(values.type):
        return sum(map(_get_max_value_size, values.flatten()))
    if is_list(values.type):
        return _get_max_value_size(values.values)
    is_text = pa.types.is_dictionary(values.type) and values.type.value_type in (
        pa.string(),
        pa.large_string(),
        pa.binary(),
    )
    return (is_text and pc.max(pc.binary_length(values.dictionary)).as_py()) or 0


def _get_max_rows(batch: pa.RecordBatch) -> int:
    """Return how many rows with the dictionaries of `batch` can be decoded at once."""
    return max(1, 2 * CHUNK_BYTES // max(sum(map(_get_max_value_size, batch.columns)), 1))


def slice_batches(first_row: int, batches: Iterable[pa.RecordBatch]) -> Iterator[tuple[int, pa.RecordBatch]]:
    """Yield each batch with its first row number, in slices if its dictionaries would decode to too many bytes."""
    for batch in batches:
        for start in range(0, len(batch), step := _get_max_rows(batch)):
            yield first_row + start, batch.slice(start, step)
        first_row += len(batch)


def _get_chunk_rows(row_count: int, size: int, sample: bool) -> int:
    return SAMPLE_ROWS if sample else max(1, min(CHUNK_ROWS, CHUNK_BYTES * row_count // max(size, 1)))


@contextmanager
def open_parquet(file: FileInfo) -> Iterator[Any]:
    """Open the bytes of `file`, and report any failure to parse them as an InputError."""
    try:
        with storage.translate_errors(file.path):
            if file.is_small:
                yield pa.BufferReader(file.read_bytes())
            elif storage.is_local(file.path):
                with pa.OSFile(file.path) as stream:
                    yield stream
            else:
                with storage.get_filesystem(file.path).open(file.path, cache_type="none") as stream:
                    yield stream
    except (pa.ArrowException, OSError) as error:
        cause = "it is empty" if not file.size else f"it may be truncated or damaged. {str(error).strip()}"
        raise InputError(f"{file.path} cannot be read as Parquet: {cause}") from None


@lru_cache(maxsize=4096)
def _get_leaf_name(path_in_schema: str) -> str:
    """Remove the levels that Parquet inserts for lists."""
    return re.sub(r"\.(list\.(element|item)|bag\.array(_element)?|array)(?=\.|$)", "", path_in_schema)


def _is_dictionary_encoded(chunk: pq.ColumnChunkMetaData) -> bool:
    """Whether the values are mostly dictionary indices, so that `chunk` may decode to far more than its size."""
    size = chunk.total_uncompressed_size
    is_compact = size <= 4 * chunk.num_values + 2**21 or size > 50 * chunk.total_compressed_size
    return chunk.physical_type == "BYTE_ARRAY" and chunk.has_dictionary_page and is_compact


def read_parquet(
    file: FileInfo, paths: Iterable[FieldPath], row_groups: range | None = None, sample: bool = False
) -> Iterator[tuple[int, pa.RecordBatch]]:
    """Yield batches of bounded size with the fields at `paths`, each with the number of its first row."""
    with open_parquet(file) as stream:
        open_file = partial(pq.ParquetFile, stream, pre_buffer=False, coerce_int96_timestamp_unit="us")
        parquet = open_file()
        metadata = parquet.metadata
        leaves = [".".join(path) for path in parquet.reader.column_paths]
        indices = {_get_leaf_name(leaf): index for index, leaf in enumerate(leaves)}
        names = {".".join(path): path[0] for path in paths}
        columns = [leaves[indices[name]] if name in indices else root for name, root in names.items()]
        row_groups = row_groups or range(metadata.num_row_groups)
        groups = [metadata.row_group(number) for number in row_groups]
        chunks = [group.column(indices[name]) for group in groups for name in names if name in indices]
        row_count, size = sum(group.num_rows for group in groups), sum(map(_estimate_decoded_size, chunks))
        batch_size = _get_chunk_rows(row_count, size, sample)
        encoded = list({chunk.path_in_schema for chunk in chunks if _is_dictionary_encoded(chunk)})
        if encoded and row_count * size > CHUNK_BYTES:
            # Arrow would decode a whole batch at once, however long the repeated values are.
            parquet = open_file(metadata=metadata, read_dictionary=encoded)
        first_row = 1 + sum(metadata.row_group(number).num_rows for number in range(row_groups.start))
        yield from slice_batches(first_row, parquet.iter_batches(batch_size, row_groups, columns, use_threads=False))


def _estimate_decoded_size(chunk: pq.ColumnChunkMetaData) -> int:
    return max(chunk.total_uncompressed_size, chunk.num_values * MIN_VALUE_BYTES)


@dataclass(frozen=True)
class ColumnarSource(TableSource):
    """A source with an Arrow schema, whose leaves are its columns."""

    paths: tuple[FieldPath, ...]

    def get_paths(self, names: Sequence[str]) -> dict[str, FieldPath]:
        return {name: self.paths[self.names.index(name)] for name in names}


def describe_schema(schema: pa.Schema) -> tuple[tuple[str, ...], tuple[FieldPath, ...]]:
    """Return the `names` and `paths` of a `ColumnarSource`."""
    paths = tuple(list_fields(schema))
    return tuple(map(".".join, paths)), paths


@dataclass(frozen=True)
class ParquetSource(ColumnarSource):
    # Row groups do not affect the rows' meaning, so these fields are excluded from the fingerprint.
    sizes: dict[str, int] = field(repr=False)
    row_group_ranges: tuple[range, ...] = field(repr=False)

    @classmethod
    def from_file(cls, file: FileInfo) -> Self:
        with open_parquet(file) as stream:
            parquet = pq.ParquetFile(stream)
            metadata, schema = parquet.metadata, parquet.schema_arrow
        sizes = Counter[str]()
        row_group_ranges, start, split_size = [], 0, 0
        for number in range(metadata.num_row_groups):
            group = metadata.row_group(number)
            for chunk in map(group.column, range(group.num_columns)):
                sizes[_get_leaf_name(chunk.path_in_schema)] += (size := _estimate_decoded_size(chunk))
                split_size += size
            if split_size >= SPLIT_BYTES or number + 1 == metadata.num_row_groups:
                row_group_ranges.append(range(start, number + 1))
                start, split_size = number + 1, 0
        return cls(file, *describe_schema(schema), dict(sizes), tuple(row_group_ranges))

    def estimate_size(self, names: Sequence[str]) -> int:
        return sum(self.sizes.get(name, 0) for name in names)

    def list_splits(self) -> list[FileRange]:
        return list(self.row_group_ranges) or [None]

    def read_split(
        self, names: Sequence[str], file_range: FileRange = None, sample: bool = False
    ) -> Iterator[ChunkLoader]:
        paths = self.get_paths(names)
        for first_row, batch in read_parquet(self.file, paths.values(), file_range, sample):
            yield partial(load_batch, paths, first_row, batch)


def _from_pandas(column: Any) -> pa.Array:
    try:
        if column.dtype != object:
            return pa.array(column)
        # Beside a float or a NaN, Arrow would make floats of long integers.
        if not pa.types.is_floating((values := pa.array(column)).type):
            return values
    except pa.ArrowException, OverflowError:
        pass
    return pa.array(column.astype(object).map(format_value, na_action="ignore"), pa.string(), from_pandas=True)


@dataclass(frozen=True)
class MemorySource(ColumnarSource):
    table: pa.Table = field(repr=False)

    @classmethod
    def from_table(cls, source: Any) -> Self:
        if type(source).__module__.startswith("pandas") and hasattr(source, "columns"):
            index = [name for name in source.index.names if name is not None and name not in source.columns]
            frame = source.reset_index(index) if index else source
            table = pa.table([_from_pandas(column) for _, column in frame.items()], list(map(str, frame.columns)))
        else:
            try:
                table = pa.table(source)
            except TypeError, ValueError:
                kind = type(source).__name__
                raise InputError(f"a {kind} cannot be read: give a URI, or an Arrow, pandas or Polars table") from None
        return cls(FileInfo("the table", table.nbytes), *describe_schema(table.schema), table)

    def _select_columns(self, names: Sequence[str]) -> pa.Table:
        return self.table.select(list(dict.fromkeys(path[0] for path in self.get_paths(names).values())))

    def estimate_size(self, names: Sequence[str]) -> int:
        return self._select_columns(names).nbytes

    def get_snapshot_id(self, names: Sequence[str]) -> str:
        digest = hashlib.sha256()
        for chunk_loader in self.read_split(names):
            digest.update(storage.serialize_table(pa.table(chunk_loader()[1])))
        return digest.hexdigest()

    def read_split(
        self, names: Sequence[str], file_range: FileRange = None, sample: bool = False
    ) -> Iterator[ChunkLoader]:
        table = self._select_columns(names)
        step = _get_chunk_rows(len(table), table.nbytes, sample)
        slices = (table.slice(start, step).combine_chunks() for start in range(0, len(table), step))
        for first_row, batch in slice_batches(1, (batch for rows in slices for batch in rows.to_batches())):
            yield partial(load_batch, self.get_paths(names), first_row, batch)
