"""Total and daily event counts per item, computed by a map over shards and a reduce by item."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property, partial

import numpy as np
import pyarrow as pa

from distrec.core import arrays, storage
from distrec.core.arrays import expand_ranges, lengths_to_offsets
from distrec.core.jit import jit
from distrec.data.executor import DataExecutor
from distrec.data.schema.columns import DAY
from distrec.tasks.next_item import sharded_csr
from distrec.tasks.next_item.dataset import SequenceDataset

# Beyond either limit, the counts of the oldest days are dropped.
MAX_DAYS_PER_ITEM, MAX_ITEM_DAY_PAIRS = 1024, 24_000_000
_POPULARITY_FILE = "popularity.safetensors"
_DAY_BITS = 20
_DAY_OFFSET = 1 << (_DAY_BITS - 1)


@dataclass(frozen=True)
class ItemPopularity:
    # The total event count of each item.
    popularity: np.ndarray
    # Sorted (item, day) keys, and the event count of each.
    item_days: np.ndarray
    counts: np.ndarray

    @classmethod
    def from_arrays(cls, stored: arrays.NamedArrays) -> ItemPopularity:
        return cls(stored["popularity"], stored["item_days"], stored["counts"])

    def to_arrays(self) -> arrays.NamedArrays:
        return {"popularity": self.popularity, "item_days": self.item_days, "counts": self.counts}

    @cached_property
    def next_day(self) -> int:
        """The day after the newest event."""
        return int((self.item_days % (1 << _DAY_BITS)).max(initial=0)) - _DAY_OFFSET + 1

    @cached_property
    def _item_index(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        items, days = np.divmod(self.item_days, 1 << _DAY_BITS)
        return (
            lengths_to_offsets(np.bincount(items, minlength=len(self.popularity))),
            days - _DAY_OFFSET,
            lengths_to_offsets(self.counts),
        )

    @cached_property
    def first_days(self) -> np.ndarray:
        """Each item's first day with a stored count, or `next_day` if it has none."""
        offsets, days, _ = self._item_index
        return np.where(np.diff(offsets) > 0, np.append(days, 0)[offsets[:-1]], self.next_day)

    def count_recent_events(self, items: np.ndarray, days: np.ndarray, windows: np.ndarray, out: np.ndarray) -> None:
        """Set `out[i, j, k]` to the event count of `items[i, j]` in the `windows[k]` days before `days[i]`."""
        _count_recent_events(items, days, windows, *self._item_index, out)

    @cached_property
    def decayed_popularity(self) -> np.ndarray:
        """The log of each item's event count, with a half-life of 30 days. Total counts break ties."""
        items, days = np.divmod(self.item_days, 1 << _DAY_BITS)
        recent = np.bincount(
            items, self.counts * 0.5 ** ((self.next_day - days + _DAY_OFFSET) / 30), len(self.popularity)
        )
        return np.log(recent + 1e-3 * (self.popularity + 1) / (self.popularity.max() + 1)).astype(np.float32)


def compute_popularity(
    executor: DataExecutor, dataset: SequenceDataset, include_held_out: bool, item_count: int, directory: str
) -> np.ndarray:
    """Write the daily counts to `directory`, and return each item's total count."""
    blocks = executor.flat_map(partial(_count_daily_events, dataset, include_held_out), dataset.shard_ids)
    bucket_count = len(dataset.shard_ids)
    reduced = blocks.group_by_key(
        _get_item_keys, bucket_count, partial(_reduce_daily_counts, directory, MAX_ITEM_DAY_PAIRS // bucket_count)
    )
    popularity = np.zeros(item_count, np.int64)
    for item_ids, totals, _ in reduced:
        popularity[item_ids] = totals
    sharded_csr.write_offsets(directory, item_count, [written for _, _, written in reduced])
    arrays.write_arrays(storage.join(directory, _POPULARITY_FILE), {"popularity": popularity})
    return popularity


def read_popularity(directory: str) -> ItemPopularity:
    columns = sharded_csr.read_rows(directory, {"item_days": np.int64, "counts": np.int64})[1]
    return ItemPopularity.from_arrays(arrays.read_arrays(storage.join(directory, _POPULARITY_FILE)) | columns)


def _encode_item_days(items: np.ndarray, days: np.ndarray | int) -> np.ndarray:
    return (items.astype(np.int64) << _DAY_BITS) + (days + _DAY_OFFSET)


def _count_daily_events(dataset: SequenceDataset, include_held_out: bool, shard_id: int) -> Iterator[pa.Table]:
    windows = dataset.read_shard(shard_id).get_training_windows(include_held_out)
    sequences = windows.sequences
    events = windows.event_indices[~dataset.event_types.is_negative(sequences)[windows.event_indices]]
    item_days = _encode_item_days(sequences.item_ids[events], sequences.timestamps[events] // DAY)
    keys, counts = np.unique(item_days, return_counts=True)
    yield pa.table({"key": keys, "count": counts})


def _get_item_keys(table: pa.Table) -> np.ndarray:
    return table["key"].to_numpy() >> _DAY_BITS


def _reduce_daily_counts(
    directory: str, max_pairs: int, bucket: int, table: pa.Table
) -> tuple[np.ndarray, np.ndarray, sharded_csr.WrittenRows]:
    keys, inverse = np.unique(table["key"].to_numpy(), return_inverse=True)
    counts = np.bincount(inverse, table["count"].to_numpy()).astype(np.int64)
    bounds = np.flatnonzero(np.diff(keys >> _DAY_BITS, prepend=-1, append=-1))
    newest = expand_ranges(np.maximum(bounds[:-1], bounds[1:] - MAX_DAYS_PER_ITEM), bounds[1:])[0]
    if len(newest) > max_pairs:
        days = keys[newest] % (1 << _DAY_BITS)
        newest = newest[days >= np.partition(days, -max_pairs)[-max_pairs]]
    written = sharded_csr.write_bucket(
        directory, bucket, keys[newest] >> _DAY_BITS, {"item_days": keys[newest], "counts": counts[newest]}
    )
    return keys[bounds[:-1]] >> _DAY_BITS, np.diff(lengths_to_offsets(counts)[bounds]), written


@jit
def _count_recent_events(
    items: np.ndarray,
    days: np.ndarray,
    windows: np.ndarray,
    offsets: np.ndarray,
    active_days: np.ndarray,
    totals: np.ndarray,
    out: np.ndarray,
) -> None:
    for row in range(len(items)):
        for column in range(items.shape[1]):
            first, last = offsets[items[row, column]], offsets[items[row, column] + 1]
            end = start = _find_lower_bound(active_days, first, last, days[row])
            for window in range(len(windows)):
                # `windows` is ascending, and an item has at most one entry per day.
                start = _find_lower_bound(
                    active_days, max(first, end - windows[window]), start, days[row] - windows[window]
                )
                out[row, column, window] = totals[end] - totals[start]


@jit
def _find_lower_bound(values: np.ndarray, low: int, high: int, min_value: int) -> int:
    while low < high:
        middle = (low + high) // 2
        low, high = (middle + 1, high) if values[middle] < min_value else (low, middle)
    return low
