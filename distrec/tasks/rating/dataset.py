"""The preprocessed ratings: shards of rows with catalog indices for items and a split id for each row."""

from collections import Counter
from dataclasses import asdict, dataclass, fields
from functools import partial
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from distrec.config.run import Config
from distrec.core import arrays, storage, telemetry
from distrec.core.errors import InputError, InsufficientDataError
from distrec.data import cache, ids, sources
from distrec.data.executor import DataExecutor
from distrec.data.hot_keys import count_values
from distrec.data.interactions import ShardedInteractions, compute_user_offsets
from distrec.data.schema.columns import FILE, ITEM, PROPENSITY, RATING, ROW, SKIPPED, TEXT, TIME, USER
from distrec.data.sequences import UserSequences
from distrec.data.splits import HELD_OUT_SPLITS, TEST, TRAIN
from distrec.tasks.rating import input_checks, scale, splitting
from distrec.tasks.rating.rating_columns import RatingColumns
from distrec.tasks.rating.scale import RatingScale


@dataclass(frozen=True)
class RatingShard:
    # `bytes`, `offsets` and `hash` of the users' ids.
    user_ids: arrays.NamedArrays
    rows: RatingColumns

    @property
    def user_count(self) -> int:
        return len(self.user_ids["hash"])

    def to_sequences(self) -> UserSequences:
        offsets = arrays.lengths_to_offsets(np.bincount(self.rows.users, minlength=self.user_count))
        return UserSequences(offsets, self.rows.items, self.rows.times, np.zeros(len(self.rows), np.uint8))


@dataclass(frozen=True)
class RatingDataset:
    """The location of the shards, and their aggregate statistics."""

    events: ShardedInteractions
    directory: str
    key: str
    # The number of ratings in each split, of `superseded`, `unrated` and duplicate (`copies`) rows, and of the
    # training split's `reviews` and `rated_reviews`.
    counts: dict[str, int]
    # The scale of the training split, and of all splits.
    scale: RatingScale
    full_scale: RatingScale
    # The directory of the shards of `split.test_file`, and the indices of its non-empty shards.
    test_directory: str | None
    test_shards: list[int]

    @property
    def shards(self) -> list[int]:
        return self.events.summary.shards

    def read_shard(self, shard: int) -> RatingShard:
        return _read_shard(self.directory, shard)

    def read_test_shard(self, shard: int) -> RatingColumns | None:
        """The ratings of `split.test_file` that belong to `shard`, or None if there are none."""
        if self.test_directory is None or shard not in self.test_shards:
            return None
        return RatingColumns(**arrays.read_arrays(get_shard_uri(self.test_directory, shard)))

    def read_texts(self, shard: int, rows: RatingColumns) -> pa.Array:
        return (
            self.events.read_shard(shard, [TEXT])[TEXT].cast(pa.large_string()).take(rows.event_rows).combine_chunks()
        )


def prepare_dataset(
    executor: DataExecutor,
    events: ShardedInteractions,
    item_ids: pa.Array,
    test_plan: sources.ReadPlan | None,
    split_timestamps: list[int],
    config: Config,
    cache_directory: str,
) -> RatingDataset:
    declared_scale = config.rating.scale
    catalog_key = int(np.bitwise_xor.reduce(ids.hash_ids(item_ids)))
    settings = config.split.model_dump(include={"fold", "share", "seed"}) | {
        "test": splitting.has_test_split(config.split)
    }
    # Shards are stored under the field names of `RatingColumns`, so the cache key includes them.
    column_names = [column.name for column in fields(RatingColumns)]
    key = cache.compute_key(events.key, catalog_key, declared_scale, split_timestamps, settings, column_names)

    def build_shards(directory: str) -> dict[str, object]:
        reports = executor.map_tasks(
            partial(_prepare_shard, events, item_ids, config, split_timestamps, directory), events.summary.shards
        )
        counts = {name: sum(report[0][name] for report in reports) for name in reports[0][0]}
        _check_split_sizes(counts, config)
        values = [np.concatenate([report[index] for report in reports]) for index in (1, 2)]
        return {"counts": counts, "scales": [asdict(RatingScale.from_values(each, declared_scale)) for each in values]}

    directory, summary = cache.get_or_build(cache_directory, "ratings", key, build_shards)
    scales = [RatingScale(**each) for each in summary["scales"]]
    if test_plan is None:
        return RatingDataset(events, directory, key, summary["counts"], scales[0], scales[1], None, [])

    def build_test_shards(test_directory: str) -> dict[str, object]:
        blocks = executor.flat_map(partial(sources.read_split, test_plan), test_plan.splits)
        write = partial(_write_test_shard, events, item_ids, declared_scale, directory, test_directory)
        reports = blocks.group_by_key(partial(_assign_shards, events), events.summary.bucket_count, write)
        skipped = dict(sum((report.skipped for report in reports), Counter[str]()))
        sources.check_skipped(test_plan, skipped, blocks.count_rows())
        input_checks.check_scans(
            test_plan, [report.scan for report in reports], declared_scale, check_propensities=False
        )
        if not (rating_count := sum(report.rating_count for report in reports)):
            raise InputError(f"{test_plan.name}: no row has a rating to test on")
        return {
            "shards": [report.shard for report in reports],
            "count": rating_count,
            "left_out": blocks.count_rows() - rating_count,
        }

    test_directory, test_summary = cache.get_or_build(
        cache_directory,
        "test ratings",
        cache.compute_key(key, sources.compute_fingerprint(test_plan)),
        build_test_shards,
    )
    if test_summary["left_out"]:
        telemetry.log_message(
            f"Left out {test_summary['left_out']:,} rows of the test file that lack a rating, an id or a time"
        )
    counts = summary["counts"] | {"test": test_summary["count"]}
    return RatingDataset(events, directory, key, counts, scales[0], scales[1], test_directory, test_summary["shards"])


def get_shard_uri(directory: str, shard: int) -> str:
    return storage.join(directory, f"{shard:05}.safetensors")


def _read_shard(directory: str, shard: int) -> RatingShard:
    stored = arrays.read_arrays(get_shard_uri(directory, shard))
    return RatingShard(arrays.select_prefix("user", stored), RatingColumns(**arrays.select_prefix("rows", stored)))


def _to_rating_columns(
    table: pa.Table, users: np.ndarray, item_ids: pa.Array, declared_scale: tuple[float, float] | None
) -> RatingColumns:
    """The rows of `table`, all assigned to the test split."""
    row_count, names = len(table), table.column_names
    missing = np.full(row_count, np.nan, np.float32)
    return RatingColumns(
        users=users.astype(np.int32),
        items=ids.lookup_indices(table[ITEM], item_ids),
        times=table[TIME].to_numpy().copy() if TIME in names else np.zeros(row_count, np.int64),
        ratings=scale.mask_placeholders(table[RATING].to_numpy(), declared_scale),
        splits=np.full(row_count, TEST, np.uint8),
        duplicate_counts=np.ones(row_count, np.int32),
        propensities=table[PROPENSITY].to_numpy().astype(np.float32) if PROPENSITY in names else missing,
        scores=missing,
        event_rows=np.arange(row_count, dtype=np.int32),
    )


def _prepare_shard(
    events: ShardedInteractions,
    item_ids: pa.Array,
    config: Config,
    split_timestamps: list[int],
    directory: str,
    shard_index: int,
) -> tuple[Counter[str], np.ndarray, np.ndarray]:
    table = events.read_shard(shard_index)
    offsets = compute_user_offsets(table)
    user_ids = table[USER].take(offsets[:-1])
    all_rows = _to_rating_columns(
        table, np.repeat(np.arange(len(user_ids)), np.diff(offsets)), item_ids, config.rating.scale
    )
    rows = all_rows[splitting.find_latest_rows(all_rows.users, all_rows.items, all_rows.rated)]
    hashes, texts = ids.hash_ids(user_ids), table[TEXT].take(rows.event_rows) if TEXT in table.column_names else None
    duplicates = splitting.DuplicateReviews.from_rows(
        hashes[rows.users], ids.hash_ids(item_ids)[rows.items], rows.times, texts
    )
    rows.duplicate_counts[:] = duplicates.count_duplicates()
    if config.split.by == "time":
        rows.splits[:] = np.searchsorted(split_timestamps, rows.times, side="right")
    else:
        rows.splits[:] = splitting.assign_random_splits(duplicates, rows.rated, config.split)
    is_outlier_user = ids.lookup_indices(user_ids, pa.array(list(events.summary.outlier_users), pa.string())) >= 0
    rows.splits[is_outlier_user[rows.users]] = splitting.EXCLUDED
    user_arrays = arrays.add_prefix("user", {**ids.to_arrays(user_ids), "hash": hashes})
    arrays.write_arrays(get_shard_uri(directory, shard_index), user_arrays | arrays.add_prefix("rows", vars(rows)))

    training = rows.splits == TRAIN
    reviewed = training & (False if texts is None else texts.is_valid().to_numpy())
    masks = {
        name: rows.rated & (rows.splits == split) for name, split in ({"train": TRAIN} | HELD_OUT_SPLITS).items()
    } | {
        "unrated": ~rows.rated,
        "copies": rows.duplicate_counts > 1,
        "reviews": reviewed,
        "rated_reviews": reviewed & rows.rated,
        "propensities": ~np.isnan(rows.propensities),
    }
    counts = Counter(
        {name: int(mask.sum()) for name, mask in masks.items()} | {"superseded": len(all_rows) - len(rows)}
    )
    return (
        counts,
        scale.get_representative_values(rows.ratings[training]),
        scale.get_representative_values(rows.ratings),
    )


def _assign_shards(events: ShardedInteractions, table: pa.Table) -> np.ndarray:
    """Each row's shard. A user whose shard is empty is unknown, so any shard can evaluate their rows."""
    buckets = ids.hash_ids(table[USER]) % events.summary.bucket_count
    return np.where(np.isin(buckets, events.summary.shards), buckets, events.summary.shards[0])


class _TestShardReport(NamedTuple):
    shard: int
    rating_count: int
    skipped: Counter[str]
    scan: input_checks.RatingScan


def _write_test_shard(
    events: ShardedInteractions,
    item_ids: pa.Array,
    declared_scale: tuple[float, float] | None,
    directory: str,
    test_directory: str,
    shard: int,
    raw_table: pa.Table,
) -> _TestShardReport:
    table = raw_table.filter(raw_table[SKIPPED].is_null()).sort_by([(FILE, "ascending"), (ROW, "ascending")])
    rows = _to_rating_columns(
        table,
        ids.lookup_indices(table[USER], ids.from_arrays(_read_shard(directory, shard).user_ids)),
        item_ids,
        declared_scale,
    )
    if TIME not in table.column_names and events.summary.time_quantiles:
        # As in `predict`, a rating without a timestamp gets the newest timestamp of the events.
        rows.times[:] = events.get_time_quantile(1)
    rows = rows[rows.rated]
    arrays.write_arrays(get_shard_uri(test_directory, shard), vars(rows[np.argsort(rows.users, kind="stable")]))
    return _TestShardReport(
        shard, len(rows), count_values(raw_table[SKIPPED]), input_checks.RatingScan.from_table(table, declared_scale)
    )


def _check_split_sizes(counts: dict[str, int], config: Config) -> None:
    required_splits = {"train": "training", "validation": "validation"}
    for split, name in (required_splits | ({"test": "test"} if splitting.has_test_split(config.split) else {})).items():
        if not counts[split]:
            total = sum(counts[each] for each in ("train", *HELD_OUT_SPLITS))
            raise InsufficientDataError(
                f"too little data: of {total:,} ratings, the {name} split has none; "
                "try another split.share or split.by, or provide more ratings"
            )
