"""The read plan: everything that is inferred once per input, so that all of its splits are parsed identically."""

import hashlib
import os
import time
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import pyarrow as pa
import pyarrow.compute as pc

from distrec.config.reading import ParsingConfig, ReaderConfig
from distrec.core import storage
from distrec.core.errors import InputError
from distrec.data.formats import text
from distrec.data.formats.base import FileRange, TableSource
from distrec.data.formats.columnar import MemorySource
from distrec.data.formats.detection import FormatDetector
from distrec.data.schema import categories, id_values, timestamps, values
from distrec.data.schema import columns as c
from distrec.data.schema.column_resolver import ColumnResolver, find_layout
from distrec.data.sources import lakehouse
from distrec.data.sources.lakehouse import TableSnapshot
from distrec.data.sources.listing import FileInfo, FileListing, list_files, map_files
from distrec.data.sources.planned_file import PlannedFile

# A URI (file, directory, glob or table), the result of `resolve_source`, or an Arrow, pandas or Polars table.
InputSource = Any

# Part of every fingerprint. Increment when the same input is parsed differently.
VERSION = 3
# Of the small files with the same columns, about this many are sampled.
MAX_SAMPLED_SMALL_FILES = 32
MAX_FILES_PER_SPLIT = 512
_NO_VALUES = pa.array([], pa.string())
UNBOUNDED_TIME_RANGE = (-(2**63), 2**63 - 1)


class FileSplit(NamedTuple):
    """A range of one file, or `file_count` consecutive small files."""

    file_index: int
    file_range: FileRange
    file_count: int = 1


@dataclass(frozen=True)
class ReadPlan:
    name: str
    files: tuple[PlannedFile, ...]
    splits: tuple[FileSplit, ...]
    columns: dict[str, str]
    session: str | None  # The column that is used where the user is missing.
    time_formats: dict[str, timestamps.TimestampFormat]
    category_separators: tuple[str, ...]
    null_ids: str  # The setting `read.null_ids`.
    max_timestamp: int  # Later events are in the future. A day's tolerance allows for local times.
    time_range: tuple[int, int] = UNBOUNDED_TIME_RANGE  # The first and the last time that is read.
    forgotten_user_hashes: bytes = b""  # The hashes of the users who are not read, as int64.

    @property
    def size(self) -> int:
        """The estimated bytes of the columns that are read."""
        return sum(file.source.estimate_size(file.names) for file in self.files)

    def format_location(self, file: int, row: int) -> str:
        return self.files[file].format_location(row)

    def get_column_mapping(self) -> dict[str, str]:
        """Map each column that is read to its input name, including those that are merged into another."""
        merged = (c.SESSION, c.TIME_OF_DAY, c.HEADLINE)
        return self.columns | {n: x.columns[n][0] for x in reversed(self.files) for n in merged if n in x.columns}

    def get_ignored_columns(self) -> list[str]:
        """Return the input's columns that are not read. An object with no field that is read is listed once."""
        used = {name for file in self.files for name in file.names}
        used_roots = {name.partition(".")[0] for name in used}
        unused = dict.fromkeys(name for file in self.files for name in file.source.get_schema() if name not in used)
        names = (name if (root := name.partition(".")[0]) in used_roots else root or name for name in unused)
        return list(dict.fromkeys(filter(None, names)))

    def get_paths(self) -> list[str]:
        """Return the URIs of the input's files, or of a table's root."""
        return [file.source.file.path for file in self.files if not isinstance(file.source, MemorySource)]


# The first distinct values, as text, of the columns whose format is inferred for the whole input.
ColumnSamples = dict[str, pa.Array]
SampledFiles = list[tuple[PlannedFile, ColumnSamples]]


def _choose_time_column(file: PlannedFile, time_sample: pa.Array) -> PlannedFile:
    """Of a date column and a time column that is not a time of day, keep the more precise one."""
    columns = dict(file.columns)
    time_names = columns.pop(c.TIME_OF_DAY)
    is_timestamp = pc.all(pc.match_substring_regex(time_sample, r"\d{6}|\d:\d\d|^\D*$")).as_py()
    has_digits = pc.any(pc.match_substring_regex(time_sample, r"\d")).as_py()
    return replace(file, columns=columns | {c.TIME: time_names} if is_timestamp and has_digits else columns)


def infer_schema(source: TableSource, resolver: ColumnResolver) -> tuple[PlannedFile, ColumnSamples]:
    """Resolve a source's columns, and sample those whose format is inferred for the whole input."""
    schema = source.get_schema()
    columns = resolver.resolve_columns(source.file.path, schema, tuple(source.file.partitions))
    file = PlannedFile(source, columns, find_layout(schema))
    chunk_loader = next(source.read_split(file.names, sample=True), None)
    if chunk_loader is None or not len((stored := chunk_loader())[0]):
        return replace(file, float_ids=None), {}
    item_lists = [
        name for name in columns.get(c.ITEM, ()) if name in stored[1] and values.is_list(stored[1][name].type)
    ]
    file = replace(file, has_item_lists=bool(item_lists))
    chunk = file.load_chunk(lambda: stored)
    if c.TIME_OF_DAY in columns and resolver.configured.time_of_day is None:
        time_sample = file.get_text(c.TIME_OF_DAY, chunk)
        if time_sample.null_count < len(time_sample) and not timestamps.is_time_of_day(time_sample):
            file = _choose_time_column(file, time_sample)
            chunk = file.load_chunk(lambda: stored)
    with suppress(values.InvalidValueError):  # Raised again during the read, with its row number.
        float_ids = (name for name in c.ID_COLUMNS if name in chunk[1] and id_values.is_float_formatted(chunk[1][name]))
        file = replace(file, float_ids=tuple(float_ids))
    # Lists and timestamps need no format inference.
    samples = {
        column: file.get_text(column, chunk).drop_null().unique()[:1000]
        for column, array in chunk[1].items()
        if column in (c.TIME, c.TIME_OF_DAY, c.RELEASED, c.CATEGORIES)
        and not (values.is_list(array.type) or pa.types.is_temporal(array.type))
    }
    return file, samples


def _sample_files(files: Sequence[FileInfo], resolver: ColumnResolver, read: ParsingConfig) -> SampledFiles:
    """Open each file. Most small files reuse the columns of an earlier one with the same schema."""
    detector = FormatDetector(resolver, read, sum(map(text.estimate_uncompressed_size, files)))
    sources = [source for group in map_files(lambda n: detector.open_file(files[n]), files) for source in group]
    sources = [source for source in sources if source.get_schema()]
    stride = 1 + len(sources) // MAX_SAMPLED_SMALL_FILES
    templates: dict[tuple, tuple[PlannedFile, ColumnSamples]] = {}

    def sample_source(index: int) -> tuple[PlannedFile, ColumnSamples] | None:
        is_sampled = not (sources[index].file.is_small and index % stride)
        return infer_schema(sources[index], resolver) if is_sampled else None

    results = []
    for source, result in zip(sources, map_files(sample_source, [x.file for x in sources]), strict=True):
        key = type(source), source.get_schema(), *source.file.partitions
        if result is None and key in templates:
            file, samples = templates[key]
            results.append((replace(file, source=source, float_ids=None), dict.fromkeys(samples, _NO_VALUES)))
        else:
            results.append(result or infer_schema(source, resolver))
            if results[-1][0].float_ids is not None:  # A file without rows says nothing about the values.
                templates[key] = results[-1]
    return results


def _merge_samples(sampled_files: SampledFiles, column: str) -> pa.Array:
    return pa.chunked_array([x[column] for _, x in sampled_files if len(x.get(column, ()))], pa.string()).unique()


def _read_text_column(sampled_files: SampledFiles, column: str) -> Iterator[pa.Array]:
    """Yield every value of `column` as text, in arrays of many rows even if the files are small."""
    pending: list[pa.Array] = []
    for file, samples in sampled_files:
        for chunk_loader in file.source.read_split(file.names) if column in samples else ():
            chunk = file.load_chunk(chunk_loader)
            if not values.is_list(chunk[1][column].type):
                pending.append(file.get_text(column, chunk))
            if pending and (len(pending) >= MAX_FILES_PER_SPLIT or not file.source.file.is_small):
                yield pa.concat_arrays(pending)
                pending = []
    yield pa.concat_arrays([_NO_VALUES, *pending])


def _infer_category_separators(sampled_files: SampledFiles, read: ParsingConfig) -> tuple[str, ...]:
    first = sampled_files[0][0]
    if read.category_separator:
        return (read.category_separator,)
    if first.layout and first.layout.category_separators:
        return first.layout.category_separators
    sample = _merge_samples(sampled_files, c.CATEGORIES)
    if pc.all(pc.match_substring_regex(sample, categories.BRACKETED)).as_py():
        return ()
    cells = pa.chunked_array(map(pc.unique, _read_text_column(sampled_files, c.CATEGORIES))).unique()
    return categories.infer_separators(cells.drop_null(), first.source.category_separators)


def list_splits(files: Sequence[PlannedFile]) -> tuple[FileSplit, ...]:
    """List the splits of each file, and group consecutive small files."""
    splits: list[FileSplit] = []
    is_group_open = False
    for index, file in enumerate(files):
        is_small = file.source.file.is_small and file.source.estimate_size(file.names) < text.SAMPLE_BYTES * 2
        if is_small and is_group_open and splits[-1].file_count < MAX_FILES_PER_SPLIT:
            splits[-1] = FileSplit(splits[-1].file_index, None, splits[-1].file_count + 1)
        else:
            ranges = file.source.list_splits()
            splits += [FileSplit(index, file_range) for file_range in ranges]
            is_group_open = is_small and len(ranges) == 1
    return tuple(splits)


def resolve_source(source: InputSource) -> InputSource:
    """Return the `TableSnapshot` or `FileListing` of a URI, and any other source unchanged."""
    if not isinstance(source, str | os.PathLike):
        return source
    if snapshot := lakehouse.find_snapshot(uri := storage.resolve_uri(source)):
        return snapshot
    listing = list_files(uri)
    if listing.files[0].path != uri:
        lakehouse.check_outside_table(uri, listing.root)
    return listing


def get_listing_version(uri: str) -> object:
    """Return a value that changes when the content of `uri` does, at the cost of one listing."""
    if not isinstance(source := resolve_source(uri), FileListing):
        return source
    return [(file, file.etag or os.stat(file.path).st_mtime_ns) for file in source.files]


def build_read_plan(
    source: InputSource, reading: ReaderConfig, required: tuple[str, ...], optional: tuple[str, ...] = ()
) -> ReadPlan:
    """List the input's files, resolve its columns and infer its value formats.

    Args:
        source: A URI, the result of `resolve_source`, or an Arrow, pandas or Polars table.
        reading: The `columns` and `read` settings.
        required: The columns that every file must have.
        optional: The columns that are read if present. No other column is read.
    """
    resolver, read = ColumnResolver(required, optional, reading.columns), reading.read
    if isinstance(source := resolve_source(source), FileListing):
        name, sampled_files = source.name, _sample_files(source.files, resolver, read)
    elif isinstance(source, TableSnapshot):
        name, sampled_files = source.name, [infer_schema(source.open_source(resolver), resolver)]
    else:
        table = MemorySource.from_table(source)
        name, sampled_files = table.file.path, [infer_schema(table, resolver)]
    if not sampled_files:
        raise InputError(f"{name} is empty")
    files = tuple(file for file, _ in sampled_files)
    found = {column: names[0] for file in reversed(files) for column, names in file.columns.items()}
    if session := found.pop(c.SESSION, None):
        found.setdefault(c.USER, session)
    if c.HEADLINE in found:
        found.setdefault(c.TEXT, found[c.HEADLINE])
    if c.TIME_OF_DAY in found:
        location = f"{name}, column {found[c.TIME_OF_DAY]!r}"
        timestamps.check_time_of_day(location, _merge_samples(sampled_files, c.TIME_OF_DAY))
    time_formats = {
        column: timestamps.infer_time_format(
            f"{name}, column {found[column]!r}",
            _merge_samples(sampled_files, column),
            partial(_read_text_column, sampled_files, column),
            read,
            years=column == c.RELEASED,
        )
        for column in (c.TIME, c.RELEASED)
        if column in found
    }
    return ReadPlan(
        name=name,
        files=files,
        splits=list_splits(files),
        columns={column: found[column] for column in required + optional + c.VARIANT_COLUMNS if column in found},
        session=session,
        time_formats=time_formats,
        category_separators=_infer_category_separators(sampled_files, read) if c.CATEGORIES in found else (),
        null_ids=read.null_ids,
        max_timestamp=time.time_ns() + c.DAY,
    )


def compute_fingerprint(plan: ReadPlan) -> str:
    """Hash the input's content, order and interpretation, but not its location."""
    files = plan.files
    contents = map_files(lambda n: files[n].source.get_snapshot_id(files[n].names), [x.source.file for x in files])
    meanings = [(replace(file.source, file=FileInfo("", 0)), file.columns, file.constants) for file in files]
    settings = (plan.time_formats, plan.category_separators, plan.null_ids, plan.time_range, plan.forgotten_user_hashes)
    return hashlib.sha256(repr((VERSION, contents, meanings, settings)).encode()).hexdigest()
