"""The first stage of every task: read the events, partition them by user, sort by time and deduplicate."""

import math
from collections import Counter
from collections.abc import Callable
from dataclasses import asdict, dataclass
from functools import partial

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from distrec.core import storage, telemetry
from distrec.core.errors import InputError
from distrec.data import cache, hot_keys, ids, sources
from distrec.data.executor import BlockDataset, DataExecutor
from distrec.data.hot_keys import count_values
from distrec.data.schema.columns import DAY, EVENT_TYPE, FILE, ITEM, ROW, SKIPPED, TIME, USER

QUANTILE_COUNT = 1000
MAX_REPORTED_USERS = 100


@dataclass(frozen=True)
class InteractionSummary:
    """Statistics of the input, small enough for the driver."""

    bucket_count: int
    shards: list[int]
    row_count: int
    skipped: dict[str, int]
    duplicate_count: int
    event_count: int
    user_count: int
    event_types: dict[str, int]
    # Evenly spaced from the first time to the last; empty without times.
    time_quantiles: list[int]
    # Users with an implausible fraction of the events, and their event counts.
    outlier_users: dict[str, int]

    def get_counts(self) -> dict[str, object]:
        """Return the counts that a run records, under their stored keys. They contain no ids."""
        return {
            "rows": self.row_count,
            "events": self.event_count,
            "users": self.user_count,
            "duplicates": self.duplicate_count,
            "skipped": self.skipped,
            "crawlers": len(self.outlier_users),
        }

    def get_split_timestamps(self, fraction: float, split_count: int) -> list[int]:
        """Return the start time of each of the last `split_count` splits, each with `fraction` of the events."""
        if not self.time_quantiles:
            raise InputError("a cut by time needs a timestamp column; name it with --set columns.timestamp=NAME")
        fractions = (1 - remaining * fraction for remaining in range(split_count, 0, -1))
        return [self.time_quantiles[round(each * QUANTILE_COUNT)] for each in fractions]


@dataclass(frozen=True)
class ShardedInteractions:
    """Events sharded by user. In a shard, users are in hash order and their rows in time order, then file order."""

    directory: str
    key: str
    summary: InteractionSummary

    def read_shard(self, shard: int, columns: list[str] | None = None) -> pa.Table:
        return storage.read_table(_get_shard_uri(self.directory, shard), columns)

    def get_time_quantile(self, fraction: float) -> int:
        """Return the approximate time quantile at `fraction` of the events."""
        return self.summary.time_quantiles[round(fraction * QUANTILE_COUNT)]

    def get_split_timestamps(self, fraction: float, split_count: int) -> list[int]:
        return self.summary.get_split_timestamps(fraction, split_count)


def partition_by_user(
    executor: DataExecutor, plan: sources.ReadPlan, root: str, shard_rows: int
) -> ShardedInteractions:
    key = cache.compute_key(sources.compute_fingerprint(plan), shard_rows)
    today = plan.max_timestamp // DAY

    def write_shards(directory: str) -> dict[str, object]:
        try:
            return asdict(shuffle_and_summarize(executor, plan, shard_rows, partial(_write_shard, directory))[0]) | {
                "day": today
            }
        except InputError:
            storage.delete_path(directory)
            raise

    directory, stored = cache.get_or_build(root, "events", key, write_shards)
    if sources.FUTURE in stored["skipped"] and stored["day"] != today:
        # Rows that were in the future when the entry was written may be valid now.
        key = cache.compute_key(key, today)
        directory, stored = cache.get_or_build(root, "events", key, write_shards)
    del stored["day"]
    summary = InteractionSummary(**stored)
    for line in describe_summary(summary):
        telemetry.log_message(line)
    return ShardedInteractions(directory, key, summary)


def shuffle_and_summarize(
    executor: DataExecutor, plan: sources.ReadPlan, shard_rows: int, process_shard: Callable[[int, pa.Table], object]
) -> tuple[InteractionSummary, list]:
    """Shuffle the input and call `process_shard` on each shard. Returns the summary and the calls' results."""
    plan = sources.split_large_files(plan, executor.map_tasks)
    blocks = executor.flat_map(partial(sources.read_split, plan), plan.splits)
    row_count = blocks.count_rows()
    telemetry.record_metric({"stage": "Preparing events"}, stage_rows=row_count)
    bucket_count = max(1, math.ceil(row_count / shard_rows))
    hot_users = hot_keys.find_hot_keys(blocks, row_count)
    for user, count in hot_users.items():
        telemetry.log_message(f"User {user!r} has {count:,} rows, too many for one person or one task: left out")
    reports = blocks.group_by_key(
        partial(_compute_user_key, [*hot_users]), bucket_count, partial(_reduce_bucket, [*hot_users], process_shard)
    )
    skipped = sum((report.skipped for report in reports), Counter[str]())
    sources.check_skipped(plan, dict(skipped), row_count)
    reports = [report for report in reports if report.event_count]
    event_count, user_count = (
        sum(report.event_count for report in reports),
        sum(report.user_count for report in reports),
    )
    summary = InteractionSummary(
        bucket_count=bucket_count,
        shards=[report.bucket for report in reports],
        row_count=row_count,
        skipped=dict(sorted(skipped.items())),
        duplicate_count=row_count - skipped.total() - event_count,
        event_count=event_count,
        user_count=user_count,
        event_types=dict(sorted(sum((report.event_types for report in reports), Counter[str]()).items())),
        time_quantiles=_merge_quantiles(reports) if TIME in plan.columns else [],
        outlier_users=_find_outlier_users(
            sum((report.longest_sequences for report in reports), Counter[str]()), event_count, user_count
        ),
    )
    return summary, [report.result for report in reports]


def describe_summary(summary: InteractionSummary) -> list[str]:
    lines = [f"Read {summary.event_count:,} events of {summary.user_count:,} users"]
    if summary.duplicate_count:
        lines.append(f"Left out {summary.duplicate_count:,} rows that repeat another row")
    lines += [f"Left out {count:,} rows: {reason}" for reason, count in summary.skipped.items()]
    lines += [
        f"User {user!r} has {count:,} events ({count / summary.event_count:.1%}), far more than the other users"
        for user, count in summary.outlier_users.items()
    ]
    return lines


def compute_user_offsets(shard: pa.Table) -> np.ndarray:
    """Return the first row of each user in `shard`, followed by the row count."""
    users = shard[USER]
    if not len(users):
        return np.zeros(1, np.int64)
    changes = np.flatnonzero(pc.not_equal(users[1:], users[:-1]).to_numpy()) + 1
    return np.concatenate([[0], changes, [len(users)]])


def collect_distinct_items(blocks: BlockDataset, bucket_count: int) -> pa.Array:
    """Return the distinct values of the item column of `blocks`."""
    return pa.concat_arrays(blocks.group_by_key(_compute_item_key, bucket_count, _get_distinct_items))


def _compute_item_key(table: pa.Table) -> np.ndarray:
    return ids.hash_ids(table[ITEM])


def _get_distinct_items(_bucket: int, table: pa.Table) -> pa.Array:
    return pc.unique(table[ITEM])


@dataclass
class _ShardReport:
    bucket: int
    skipped: Counter[str]
    event_count: int
    user_count: int
    event_types: Counter[str]
    times: np.ndarray
    longest_sequences: Counter[str]
    result: object


def _compute_user_key(hot_users: list[str], table: pa.Table) -> np.ndarray:
    table = hot_keys.mark_skipped(table, hot_users)
    # Skipped rows are only counted. They are spread over all buckets, since they may exceed one task's memory.
    return np.where(table[SKIPPED].is_null().to_numpy(), ids.hash_ids(table[USER]), table[ROW].to_numpy())


def _reduce_bucket(
    hot_users: list[str], process_shard: Callable[[int, pa.Table], object], bucket: int, table: pa.Table
) -> _ShardReport:
    table = hot_keys.mark_skipped(table, hot_users)
    skipped = count_values(table[SKIPPED])
    if skipped:
        table = table.filter(table[SKIPPED].is_null())
    shard = sort_and_deduplicate(table.drop_columns(SKIPPED))
    offsets = compute_user_offsets(shard)
    lengths = np.diff(offsets)
    longest = np.argsort(-lengths, kind="stable")[:MAX_REPORTED_USERS]
    times = np.sort(shard[TIME].to_numpy()) if TIME in shard.column_names and len(shard) else np.zeros(1, np.int64)
    return _ShardReport(
        bucket=bucket,
        skipped=skipped,
        event_count=len(shard),
        user_count=len(lengths),
        event_types=count_values(shard[EVENT_TYPE]) if EVENT_TYPE in shard.column_names else Counter(),
        times=times[np.linspace(0, len(times) - 1, QUANTILE_COUNT + 1).astype(np.int64)],
        longest_sequences=Counter(
            dict(zip(shard[USER].take(offsets[longest]).to_pylist(), lengths[longest].tolist(), strict=True))
        ),
        result=process_shard(bucket, shard) if len(shard) else None,
    )


def sort_and_deduplicate(table: pa.Table) -> pa.Table:
    """Sort rows, and keep the first of those that are equal in every mapped column."""
    users = table[USER].combine_chunks().dictionary_encode()
    user_rank = np.argsort(ids.argsort_by_hash(users.dictionary))[users.indices.to_numpy()]
    keys = {USER: user_rank} | {name: table[name] for name in (TIME, FILE, ROW) if name in table.column_names}
    order = pc.sort_indices(pa.table(keys), [(name, "ascending") for name in keys]).to_numpy()
    table = table.take(order)
    # Only rows with the same user and time as a neighbor can be duplicates.
    tied = np.diff(user_rank[order]) == 0
    if TIME in table.column_names:
        tied &= np.diff(table[TIME].to_numpy()) == 0
    candidates = np.flatnonzero(np.append(tied, False) | np.append(False, tied))
    mapped = [name for name in table.column_names if name not in (FILE, ROW)]
    numbered = table.select(mapped).take(candidates).append_column(ROW, [candidates])
    firsts = numbered.group_by(mapped, use_threads=False).aggregate([(ROW, "min")])[f"{ROW}_min"]
    kept = np.ones(len(table), bool)
    kept[candidates], kept[firsts.to_numpy()] = False, True
    return table if kept.all() else table.filter(kept)


def _merge_quantiles(reports: list[_ShardReport]) -> list[int]:
    times = np.concatenate([report.times for report in reports])
    weights = np.repeat([report.event_count for report in reports], QUANTILE_COUNT + 1)
    order = np.argsort(times, kind="stable")
    before = np.cumsum(weights[order]) - weights[order]
    target_ranks = np.arange(QUANTILE_COUNT + 1) * before[-1] // QUANTILE_COUNT
    return times[order][np.searchsorted(before, target_ranks)].tolist()


def _find_outlier_users(longest: Counter[str], event_count: int, user_count: int) -> dict[str, int]:
    """Find users with 20 times the mean length and 5% of the events, 100 times and 1%, or 1,000 times."""
    ranked = sorted(longest.items(), key=lambda entry: (-entry[1], entry[0]))
    heavy = [count for _, count in ranked if count >= 200 and (count >= event_count / 20 or count >= 10_000)]
    if len(heavy) * 2 >= user_count:
        return {}
    mean_length = (event_count - sum(heavy)) / (user_count - len(heavy))
    threshold = min(
        max(200, 20 * mean_length, event_count / 20),
        max(200, 100 * mean_length, event_count / 100),
        max(10_000, 1000 * mean_length),
    )
    return {user: count for user, count in ranked if count >= threshold}


def _get_shard_uri(directory: str, shard: int) -> str:
    return storage.join(directory, f"{shard:05}.parquet")


def _write_shard(directory: str, bucket: int, shard: pa.Table) -> None:
    repeating = [name for name in shard.column_names if name not in (TIME, ROW)]
    storage.write_bytes(_get_shard_uri(directory, bucket), storage.serialize_table(shard, use_dictionary=repeating))
