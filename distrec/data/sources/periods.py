"""Applies a run's time range to date partitions, to the data files of a table, and to rows."""

import itertools
import math
import re
import time
from collections.abc import Callable
from dataclasses import replace
from datetime import UTC, date, datetime

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from distrec.config.run import DataConfig
from distrec.core import storage, telemetry
from distrec.core.errors import InputError
from distrec.data.schema import columns as c
from distrec.data.schema.timestamps import UNIT_BOUNDS, parse_timestamps
from distrec.data.sources.lakehouse import LakehouseSource
from distrec.data.sources.listing import FileInfo, FileListing
from distrec.data.sources.planning import UNBOUNDED_TIME_RANGE, ReadPlan, list_splits
from distrec.data.sources.split_reader import read_split

# As in dt=2024-05-31, 2024/05/31, year=2024/month=5/day=31 and 20240531, to the end of that part of the path.
_DAY_PATTERN = re.compile(
    r"(?<![^\W_])(?:year=(\d{4})/month=(\d\d?)/day=(\d\d?)|((?:19|20)\d\d)[-/_]?(\d\d)[-/_]?(\d\d))(?![^\W_])[^/]*"
)
_TEMPORARY_FILE_PATTERN = re.compile(r"/_temporary/|\.(?:tmp|temp|part|partial|inprogress|_COPYING_)$")
# Only this many of the newest days are checked for incomplete writes.
RECENT_DAYS = 14


def find_partitions(listing: FileListing) -> dict[FileInfo, tuple[int, str]]:
    """Map each file to its epoch day and partition path. Empty unless the input is partitioned by date."""
    found = {}
    for file in listing.files:
        if match := _DAY_PATTERN.search(file.path, len(listing.root)):
            try:
                day = (date(*map(int, filter(None, match.groups()))) - date(1970, 1, 1)).days
            except ValueError:
                continue
            found[file] = (day, file.path[: match.end()])
    # One date is more likely that of an export, which holds all earlier days too.
    return found if len({day for day, _ in found.values()}) > 1 else {}


def drop_incomplete_partitions(listing: FileListing) -> FileListing:
    """Return `listing` without the partitions that are still being written."""
    dated = find_partitions(listing)
    recent = sorted({day for day, _ in dated.values()})[-RECENT_DAYS:]
    skipped, marked_before = set(), False
    for day, path in sorted({partition for partition in dated.values() if partition[0] in recent}):
        with storage.translate_errors(path):
            inside = storage.get_filesystem(path).find(path)
        marked = any(each.endswith("/_SUCCESS") for each in inside)
        if any(map(_TEMPORARY_FILE_PATTERN.search, inside)):
            reason = "it holds temporary files"
        elif day >= time.time_ns() // c.DAY and not storage.exists(storage.join(path, "_SUCCESS")):
            reason = "its day is not over"
        else:
            reason = "it has no _SUCCESS" if marked_before and not marked else ""
        marked_before |= marked
        if reason:
            telemetry.log_message(f"Skipping {path}, which is still being written: {reason}")
            skipped.add(path)
    return _filter_files(
        listing, lambda file: file not in dated or dated[file][1] not in skipped, "has been written in full"
    )


def _get_newest_partition_day(listing: FileListing | None) -> int | None:
    """Return the day of the newest partition, if it follows the day before and so holds only its own day."""
    days = {day for day, _ in find_partitions(listing).values()} if listing else set()
    return max(days) if days and max(days) - 1 in days else None


def prune_partitions(listing: FileListing, settings: DataConfig) -> FileListing:
    """Keep the files that may contain events in the time range of `settings`.

    A file for a week or month may be named for its first day or its last, so it may hold any day between the dates of
    its neighbors.
    """
    if not (dated := find_partitions(listing)):
        return listing
    days = sorted({day for day, _ in dated.values()})
    # The newest event is not before the second newest date.
    low, high = get_time_range(settings, lambda: _get_newest_partition_day(listing) or days[-2])
    starts = [days[0] if days[1] - days[0] == 1 else -math.inf, *(day + 1 for day in days[:-1])]
    ends = [*(day - 1 for day in days[1:]), days[-1] if days[-1] - days[-2] == 1 else math.inf]
    chosen = {day for day, a, b in zip(days, starts, ends, strict=True) if a <= high // c.DAY and b >= low // c.DAY}
    return _filter_files(listing, lambda file: file not in dated or dated[file][0] in chosen, "lies in the period")


def _prune_data_files(plan: ReadPlan, low: int, high: int) -> ReadPlan:
    """Keep the data files of a table whose statistics allow a time from `low` to `high`."""
    file = plan.files[0]
    if not isinstance(file.source, LakehouseSource):
        return plan
    first, last = _get_time_bounds(plan, file.source)
    data_files = tuple(itertools.compress(file.source.data_files, (first <= high) & (last >= low)))
    if not data_files:
        raise InputError(f"{plan.name}: none of its rows lies in the period")
    files = (replace(file, source=replace(file.source, data_files=data_files)),)
    return replace(plan, files=files, splits=list_splits(files))


def _get_time_bounds(plan: ReadPlan, source: LakehouseSource) -> tuple[np.ndarray, np.ndarray]:
    """Return a lower and an upper bound on the times in each data file of `source`."""
    bounds = pa.array([bound for each in source.data_files for bound in (each.min_time, each.max_time)])
    times = parse_timestamps(bounds, plan.time_formats[c.TIME])
    is_known = times.is_valid().to_numpy(zero_copy_only=False).reshape(-1, 2).all(axis=1)
    if pa.types.is_integer(bounds.type):
        # Numbers in different units are not in time order.
        units = np.searchsorted(UNIT_BOUNDS, bounds.fill_null(0).to_numpy(), "right")
        is_known &= units[::2] == units[1::2]
    first, last = times.fill_null(0).to_numpy().reshape(-1, 2).T
    # Delta truncates its statistics to milliseconds. A time of day in another column may have any UTC offset.
    margin = 2 * c.DAY if c.TIME_OF_DAY in plan.files[0].columns else 1_000_000
    low, high = UNBOUNDED_TIME_RANGE
    return np.where(is_known, first - margin, low), np.where(is_known, last + margin, high)


def apply_time_range(plan: ReadPlan, settings: DataConfig, listing: FileListing | None) -> ReadPlan:
    """Return `plan` with the time range of `settings`, outside of which rows are skipped."""
    if not (settings.since or settings.until or settings.window):
        return plan
    if c.TIME not in plan.columns:
        raise InputError(f"{plan.name}: data.since, data.until and data.window need a timestamp column")
    time_range = get_time_range(settings, lambda: _get_newest_partition_day(listing) or _find_newest_day(plan))
    return replace(_prune_data_files(plan, *time_range), time_range=time_range)


def get_time_range(settings: DataConfig, get_newest_day: Callable[[], int]) -> tuple[int, int]:
    """The first and the last nanosecond. A window ends at `until`, or with the newest day."""
    low = _to_nanoseconds(settings.since, 0) if settings.since else UNBOUNDED_TIME_RANGE[0]
    high = _to_nanoseconds(settings.until, c.DAY - 1) if settings.until else UNBOUNDED_TIME_RANGE[1]
    if settings.window:
        last_day = high // c.DAY if settings.until else get_newest_day()
        low = max(low, (last_day + 1 - settings.window) * c.DAY)
    return low, high


def _to_nanoseconds(given: date, into_day: int) -> int:
    if isinstance(given, datetime):
        nanoseconds = round(given.replace(tzinfo=given.tzinfo or UTC).timestamp() * 1e6) * 1000
    else:
        nanoseconds = (given - date(1970, 1, 1)).days * c.DAY + into_day
    return min(max(nanoseconds, UNBOUNDED_TIME_RANGE[0]), UNBOUNDED_TIME_RANGE[1])


def _find_newest_day(plan: ReadPlan) -> int:
    """Return the day of the newest usable row. Of a table, the files with the newest statistics are read first."""
    if isinstance(source := plan.files[0].source, LakehouseSource) and source.data_files:
        day = min(int(_get_time_bounds(plan, source)[1].max()), plan.max_timestamp) // c.DAY
        if (newest := _scan_newest_day(_prune_data_files(plan, day * c.DAY, UNBOUNDED_TIME_RANGE[1]))) >= day:
            return newest
    return _scan_newest_day(plan)


def _scan_newest_day(plan: ReadPlan) -> int:
    tables = (table for split in plan.splits for table in read_split(plan, split))
    newest = (pc.max(table[c.TIME].filter(table[c.SKIPPED].is_null())).as_py() for table in tables)
    return max((each for each in newest if each is not None), default=0) // c.DAY


def _filter_files(listing: FileListing, keep: Callable[[FileInfo], bool], condition: str) -> FileListing:
    if not (files := tuple(filter(keep, listing.files))):
        raise InputError(f"{listing.name}: none of its daily partitions {condition}")
    return replace(listing, files=files)
