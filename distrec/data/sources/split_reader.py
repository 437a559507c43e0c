"""Reads a split: converts values to distrec's types, and records why each unusable row is skipped."""

import itertools
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from functools import lru_cache, partial, reduce
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from distrec.core.errors import InputError
from distrec.data.formats.base import ChunkLoader, RawChunk
from distrec.data.schema import categories, id_values, timestamps, values
from distrec.data.schema import columns as c
from distrec.data.sources.listing import map_files
from distrec.data.sources.planned_file import PlannedFile
from distrec.data.sources.planning import UNBOUNDED_TIME_RANGE, FileSplit, ReadPlan

NO_ITEM = "no item"
NO_TIME = "no time"
BAD_TIME = "an unreadable time"
ROUNDED_ID = "a rounded id"
ITEMLESS = "no item, like a page view or an image"
ANONYMOUS = "no user"
FUTURE = "a time in the future"
OUTSIDE = "a time outside data.since, data.until or data.window"
FORGOTTEN = "a forgotten user"
# The other reasons occur in valid logs. These indicate a corrupt one.
FAULTS = (NO_ITEM, NO_TIME, BAD_TIME, ROUNDED_ID)
SESSION_PREFIX = "session:"
MAX_THREADS = 16


@lru_cache(maxsize=16)
def _repeat_scalar(value: int | None, column: str, length: int) -> pa.Array:
    """Return a constant column, which the chunks of one length share."""
    return pa.repeat(pa.scalar(value, c.TYPES[column]), length)


def _convert_ids(plan: ReadPlan, file: PlannedFile, column: str, stored: pa.Array) -> tuple[pa.Array, pa.Array | None]:
    """Return the ids, null where they are missing or rounded, and a mask of the rounded ones, if any."""
    are_floats = id_values.is_float_formatted(stored) if file.float_ids is None else column in file.float_ids
    ids, is_rounded = id_values.parse_ids(stored, are_floats)
    if is_rounded is not None:
        ids = values.null_unless(pc.invert(is_rounded), ids)
    if plan.null_ids == "literal" or pa.types.is_integer(stored.type):
        return ids, is_rounded
    counts = id_values.count_markers(ids, id_values.MISSING_MARKERS + id_values.AMBIGUOUS_MARKERS)
    may_be_ids = id_values.AMBIGUOUS_MARKERS if plan.null_ids == "auto" and column in (c.USER, c.ITEM) else ()
    if missing := [marker for marker in counts if marker not in may_be_ids]:
        ids = values.null_unless(pc.invert(pc.is_in(ids, pa.array(missing))), ids)
    if marker := id_values.find_frequent_marker(ids, counts, may_be_ids):
        values.raise_if_any(
            pc.equal(ids, marker),
            "is far more frequent than the other ids. If it marks a missing value, --set read.null_ids=missing; "
            "if it is an id, --set read.null_ids=literal",
        )
    return ids, is_rounded


def _convert_column(plan: ReadPlan, file: PlannedFile, column: str, stored: pa.Array) -> pa.Array:
    if column in plan.time_formats:
        return timestamps.parse_timestamps(stored, plan.time_formats[column])
    if column == c.QUANTITY:
        return values.parse_quantities(stored, file.source.decimal_comma)
    if column in (c.RATING, c.PROPENSITY):
        return values.parse_numbers(stored, file.source.decimal_comma)
    if column == c.CATEGORIES:
        return categories.parse_categories(stored, plan.category_separators)
    if column == c.BRAND:
        return values.parse_optional_text(stored)
    if column in (c.AVAILABLE, c.PUBLISHED):
        return values.parse_booleans(stored)
    return values.parse_labels(stored) if column == c.EVENT_TYPE else values.parse_text(stored)


def _compute_skip_reasons(
    plan: ReadPlan, file: PlannedFile, columns: dict[str, pa.Array], chunk: RawChunk, is_rounded: pa.Array | None
) -> pa.Array:
    """Return each row's skip reason, or null. If several apply, the first one here is used."""
    reasons = {} if is_rounded is None else {ROUNDED_ID: is_rounded}
    no_item = ITEMLESS if file.has_itemless_rows else NO_ITEM
    for reason, column in ((no_item, c.ITEM), (BAD_TIME, c.TIME), (ANONYMOUS, c.USER)):
        if column in columns and columns[column].null_count:
            if column == c.TIME:
                reasons[NO_TIME] = values.parse_optional_text(chunk[1][column]).is_null()
            reasons[reason] = columns[column].is_null()
    if c.TIME in columns and (pc.max(columns[c.TIME]).as_py() or 0) > plan.max_timestamp:
        reasons[FUTURE] = pc.greater(columns[c.TIME], plan.max_timestamp)
    if plan.time_range != UNBOUNDED_TIME_RANGE:
        first, last = plan.time_range
        reasons[OUTSIDE] = pc.or_(pc.less(columns[c.TIME], first), pc.greater(columns[c.TIME], last))
    if plan.forgotten_user_hashes:
        from distrec.data import ids  # It imports Numba, which plain reading does without.

        hashes = ids.hash_ids(columns[c.USER].fill_null(""))
        reasons[FORGOTTEN] = np.isin(hashes, np.frombuffer(plan.forgotten_user_hashes, np.int64))
    if not reasons:
        return _repeat_scalar(None, c.SKIPPED, len(chunk[0]))
    return pc.case_when(pc.make_struct(*reasons.values()), *reasons)


def get_schema(plan: ReadPlan) -> pa.Schema:
    return pa.schema((column, c.TYPES[column]) for column in (*plan.columns, c.FILE, c.ROW, c.SKIPPED))


def convert_chunk(plan: ReadPlan, file: PlannedFile, chunk: RawChunk, file_indices: int | np.ndarray) -> pa.Table:
    """Convert a result of `file.load_chunk` to the schema of `plan`."""
    rows, stored = chunk
    stored |= {column: pa.nulls(len(rows), pa.string()) for column in plan.columns if column not in stored}
    columns, is_rounded = {}, {}
    for column, array in stored.items():
        with file.locate_errors(column, chunk):
            if column in c.ID_COLUMNS:
                columns[column], is_rounded[column] = _convert_ids(plan, file, column, array)
            else:
                columns[column] = _convert_column(plan, file, column, array)
    if c.SESSION in columns and columns[c.USER].null_count:
        if is_rounded[c.SESSION] is not None:
            is_rounded[c.SESSION] = pc.and_(is_rounded[c.SESSION], columns[c.USER].is_null())
        # Beside real users, session 7 must not become user 7.
        prefix = "" if plan.columns[c.USER] == plan.session else SESSION_PREFIX
        columns[c.USER] = pc.coalesce(columns[c.USER], pc.binary_join_element_wise(prefix, columns[c.SESSION], ""))
    else:
        is_rounded.pop(c.SESSION, None)
    if c.TIME_OF_DAY in columns and c.TIME in columns:
        columns[c.TIME] = timestamps.add_time_of_day(columns[c.TIME], columns[c.TIME_OF_DAY])
    if c.HEADLINE in columns:
        parts = (columns[c.HEADLINE], columns[c.TEXT])
        columns[c.TEXT] = pc.coalesce(pc.binary_join_element_wise(*parts, "\n"), *parts)
    # A rounded order id is only missing, since the event is valid without it.
    masks = [mask for column, mask in is_rounded.items() if mask is not None and column != c.ORDER]
    columns |= {
        c.FILE: _repeat_scalar(file_indices, c.FILE, len(rows)) if isinstance(file_indices, int) else file_indices,
        c.ROW: rows,
        c.SKIPPED: _compute_skip_reasons(plan, file, columns, chunk, reduce(pc.or_, masks) if masks else None),
    }
    return pa.table(columns, get_schema(plan))


def _convert_loader(plan: ReadPlan, index: int, chunk_loader: ChunkLoader) -> list[pa.Table]:
    file = plan.files[index]
    return [convert_chunk(plan, file, file.load_chunk(chunk_loader), index)]


class _LoadedChunk(NamedTuple):
    file_index: int
    file: PlannedFile
    chunk: RawChunk

    def get_signature(self) -> tuple:
        """Chunks with equal signatures are converted identically."""
        types = [(column, array.type) for column, array in self.chunk[1].items()]
        return types, self.file.source.decimal_comma, self.file.has_itemless_rows


def _convert_together(plan: ReadPlan, group: list[_LoadedChunk]) -> list[pa.Table]:
    """Convert the chunks of small files with one call per column, since its overhead exceeds their work."""
    rows = pa.concat_arrays([each.chunk[0] for each in group])
    stored = {column: pa.concat_arrays([each.chunk[1][column] for each in group]) for column in group[0].chunk[1]}
    file_indices = np.repeat([each.file_index for each in group], [len(each.chunk[0]) for each in group])
    # Whether "7.0" is the id 7 is decided per file, and an error needs its own file's name.
    texts = [stored[column] for column in c.ID_COLUMNS if column in stored and stored[column].type == pa.string()]
    if not any(pc.match_substring(ids, ".0").true_count for ids in texts):
        with suppress(InputError):
            return [convert_chunk(plan, replace(group[0].file, float_ids=()), (rows, stored), file_indices)]
    tables = [convert_chunk(plan, each.file, each.chunk, each.file_index) for each in group]
    return [pa.concat_tables(tables).combine_chunks()]


def _convert_small_files(plan: ReadPlan, split: FileSplit) -> list[pa.Table]:
    files = plan.files[split.file_index : split.file_index + split.file_count]

    have_same_names = all(file.names == files[0].names for file in files)
    parsed = have_same_names and files[0].source.read_with([file.source for file in files[1:]], files[0].names)

    def load_file(offset: int) -> list[_LoadedChunk]:
        file = files[offset]
        chunks = map(file.load_chunk, [lambda: parsed[offset]] if parsed else file.source.read_split(file.names))
        return [_LoadedChunk(split.file_index + offset, file, chunk) for chunk in chunks]

    chunks = itertools.chain.from_iterable(map_files(load_file, [file.source.file for file in files]))
    groups = itertools.groupby(chunks, _LoadedChunk.get_signature)
    return [table for _, group in groups for table in _convert_together(plan, list(group))]


def _list_jobs(plan: ReadPlan, split: FileSplit) -> Iterator[Callable[[], list[pa.Table]]]:
    file = plan.files[split.file_index]
    if split.file_count > 1:
        # Mostly Python, so a second thread would only contend for the GIL.
        yield partial(list, _convert_small_files(plan, split))
        return
    for chunk_loader in file.source.read_split(file.names, split.file_range):
        yield partial(_convert_loader, plan, split.file_index, chunk_loader)


def _read_splits(plan: ReadPlan, splits: tuple[FileSplit, ...]) -> Iterator[pa.Table]:
    """Parse chunks on as many threads as Arrow may use, and yield them in order."""
    threads = min(pa.cpu_count(), MAX_THREADS)
    pending: deque[Future[list[pa.Table]]] = deque()
    with ThreadPoolExecutor(threads) as pool:
        for job in (job for split in splits for job in _list_jobs(plan, split)):
            pending.append(pool.submit(job))
            if len(pending) > 2 * threads:
                yield from pending.popleft().result()
        while pending:
            yield from pending.popleft().result()


def read_split(plan: ReadPlan, split: FileSplit) -> Iterator[pa.Table]:
    """Yield at least one table, each of bounded size, with the plan's columns and then FILE, ROW and SKIPPED."""
    tables = _read_splits(plan, (split,))
    yield next(tables, get_schema(plan).empty_table())
    yield from tables


def read_all(plan: ReadPlan) -> pa.Table:
    return pa.concat_tables(list(_read_splits(plan, plan.splits)) or [get_schema(plan).empty_table()])
