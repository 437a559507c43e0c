"""Statistics of an event log. Tasks count, and the driver gathers only counts and the distinct items."""

from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from distrec.data import interactions, sources
from distrec.data.executor import DataExecutor
from distrec.data.schema.columns import ITEM, PROPENSITY, RATING, SKIPPED, TEXT, TIME, USER


@dataclass(frozen=True)
class DatasetProfile:
    summary: interactions.InteractionSummary
    items: pa.Array
    # How many users have each number of events.
    lengths: Counter[int]
    # Events that have a rating, a text or a propensity, that `repeat` an item of their user, or that are `tied` in
    # time with the one before.
    counts: Counter[str]
    # The lowest, mean and highest rating.
    ratings: tuple[float, float, float] | None
    # The result of `sample_shard` for each shard.
    shard_samples: list[Any]

    def get_length_quantile(self, fraction: float) -> int:
        """Return the quantile of the sequence lengths at `fraction`."""
        lengths, users = np.array(sorted(self.lengths.items())).T
        return int(lengths[np.searchsorted(users.cumsum(), fraction * users.sum())])


def compute_profile(
    executor: DataExecutor, plan: sources.ReadPlan, shard_rows: int, sample_shard: Callable[[int, pa.Table], Any]
) -> DatasetProfile:
    plan = sources.split_large_files(plan, executor.map_tasks)
    summary, shards = interactions.shuffle_and_summarize(
        executor, plan, shard_rows, partial(_count_shard, sample_shard)
    )
    lengths, counts, ratings, samples = zip(*shards, strict=True)
    total = sum(counts, Counter[str]())
    scale = None
    if total[RATING]:
        lowest, sums, highest = zip(*filter(None, ratings), strict=True)
        scale = min(lowest), sum(sums) / total[RATING], max(highest)
    # A second pass, since the per-shard item lists together could exceed the driver's memory.
    items = interactions.collect_distinct_items(
        executor.flat_map(partial(_read_split_items, plan), plan.splits), summary.bucket_count
    )
    return DatasetProfile(summary, items, sum(lengths, Counter[int]()), total, scale, list(samples))


def _count_shard(
    sample_shard: Callable[[int, pa.Table], Any], bucket: int, shard: pa.Table
) -> tuple[Counter[int], Counter[str], tuple[float, ...], Any]:
    offsets = interactions.compute_user_offsets(shard)
    lengths, users = np.unique(np.diff(offsets), return_counts=True)
    counts = Counter(
        {n: len(shard) - shard[n].null_count for n in (RATING, TEXT, PROPENSITY) if n in shard.schema.names}
    )
    counts["repeat"] = len(shard) - len(shard.group_by([USER, ITEM], use_threads=False).aggregate([]))
    if TIME in shard.column_names:
        counts["tied"] = int(np.delete(np.diff(shard[TIME].to_numpy()) == 0, offsets[1:-1] - 1).sum())
    ratings = tuple(total(shard[RATING]).as_py() for total in (pc.min, pc.sum, pc.max)) if counts[RATING] else ()
    return (
        Counter(dict(zip(lengths.tolist(), users.tolist(), strict=True))),
        counts,
        ratings,
        sample_shard(bucket, shard),
    )


def _read_split_items(plan: sources.ReadPlan, split: sources.FileSplit) -> Iterator[pa.Table]:
    for table in sources.read_split(plan, split):
        yield pa.table({ITEM: pc.unique(table[ITEM].filter(table[SKIPPED].is_null()))})
