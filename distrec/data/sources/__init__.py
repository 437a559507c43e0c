"""Reads events and items: a `ReadPlan` is built once for an input, and its splits are read independently."""

from distrec.data.schema.values import to_id
from distrec.data.sources.events import plan_events, read_users
from distrec.data.sources.file_splitting import split_large_files
from distrec.data.sources.items import find_missing_items, plan_items, read_items, read_planned_items
from distrec.data.sources.planning import (
    FileSplit,
    InputSource,
    ReadPlan,
    build_read_plan,
    compute_fingerprint,
    get_listing_version,
    resolve_source,
)
from distrec.data.sources.skipped_rows import check_skipped
from distrec.data.sources.split_reader import ANONYMOUS, FUTURE, read_all, read_split

__all__ = [
    "ANONYMOUS",
    "FUTURE",
    "FileSplit",
    "InputSource",
    "ReadPlan",
    "build_read_plan",
    "check_skipped",
    "compute_fingerprint",
    "find_missing_items",
    "get_listing_version",
    "plan_events",
    "plan_items",
    "read_all",
    "read_items",
    "read_planned_items",
    "read_split",
    "read_users",
    "resolve_source",
    "split_large_files",
    "to_id",
]
