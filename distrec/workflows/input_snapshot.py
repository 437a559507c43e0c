"""The snapshot of the files that a retraining run reads."""

import json
import os
import time
from dataclasses import asdict, replace

import numpy as np

from distrec.artifacts.registry import ModelRegistry
from distrec.artifacts.retention import PENDING_FILE
from distrec.core import storage, telemetry
from distrec.data import sources
from distrec.data.schema.columns import DAY
from distrec.data.sources import periods
from distrec.data.sources.lakehouse import TableSnapshot
from distrec.data.sources.listing import FileInfo, FileListing

# A run that starts later than this after an unfinished one is the next night's, and not a retry.
RETRY_WINDOW_SECONDS = 12 * 3600


def pin_input_files(source: sources.InputSource, registry: ModelRegistry, key: str) -> sources.InputSource:
    """List the complete files of `source`. A retry gets the first attempt's files, so that its checkpoints apply."""
    if not isinstance(source, str | os.PathLike):
        return source
    listing, uri = sources.resolve_source(source), registry.get_path("work", PENDING_FILE)
    if isinstance(listing, TableSnapshot):
        return _pin_table_snapshot(listing, uri, key)
    if stored := storage.read_if_exists(uri):
        previous = json.loads(stored)
        files = tuple(FileInfo(**file) for file in previous.get("files", ()))
        is_retry = (previous["key"], previous["name"]) == (key, listing.name)
        if is_retry and time.time() - previous["time"] < RETRY_WINDOW_SECONDS and set(files) <= set(listing.files):
            telemetry.log_message(f"Resuming with the {len(files):,} files of the unfinished run")
            return FileListing(listing.name, listing.root, files)
    listing = periods.drop_incomplete_partitions(listing)
    storage.write_json(uri, {"key": key, "time": time.time(), **asdict(listing)})
    return listing


def _pin_table_snapshot(snapshot: TableSnapshot, uri: str, key: str) -> TableSnapshot:
    """A retry gets the first attempt's snapshot, unless rows have been deleted or rewritten since."""
    previous = json.loads(storage.read_if_exists(uri) or "{}")
    is_retry = (previous.get("key"), previous.get("name")) == (key, snapshot.name) and "version" in previous
    if (
        is_retry
        and time.time() - previous["time"] < RETRY_WINDOW_SECONDS
        and snapshot.extends_version(previous["version"])
    ):
        telemetry.log_message("Resuming with the table snapshot of the unfinished run")
        return replace(snapshot, version=previous["version"])
    storage.write_json(uri, {"key": key, "time": time.time(), **asdict(snapshot)})
    return snapshot


def unpin_input_files(registry: ModelRegistry) -> None:
    storage.delete_path(registry.get_path("work", PENDING_FILE))


def get_partition_days(source: sources.InputSource, plan: sources.ReadPlan) -> np.ndarray | None:
    """Return the epoch day of each of `plan.files`, or None unless all of them are whole daily partitions."""
    if not isinstance(source, FileListing):
        return None
    days = {file.path: day for file, (day, _) in periods.find_partitions(source).items()}
    paths = plan.get_paths()
    if not all(path in days for path in paths):
        return None
    partition_days = np.array([days[path] for path in paths])
    intervals = np.diff(np.unique(partition_days))
    # `data.until` may cut into the newest partition.
    is_newest_whole = plan.time_range[1] >= (int(partition_days.max()) + 1) * DAY - 1
    return partition_days if len(intervals) and np.median(intervals) == 1 and is_newest_whole else None
