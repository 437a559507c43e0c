"""Build a `SequenceDataset` from shuffled events, with the first split method that leaves every split a target."""

from collections import Counter
from collections.abc import Callable
from dataclasses import asdict, dataclass
from functools import partial

import numpy as np
import pyarrow as pa

from distrec.config.run import Config, SplitConfig
from distrec.core import arrays, telemetry
from distrec.core.errors import InsufficientDataError
from distrec.data import cache, ids, splits
from distrec.data.executor import DataExecutor
from distrec.data.interactions import InteractionSummary, ShardedInteractions, compute_user_offsets
from distrec.data.schema.columns import ITEM, ORDER, TIME, USER
from distrec.data.sequences import UserSequences
from distrec.tasks.next_item import orders, splitting
from distrec.tasks.next_item.dataset import (
    SequenceDataset,
    SequenceShard,
    find_repeated_labels,
    get_shard_uri,
    get_training_target_indices,
)
from distrec.tasks.next_item.log_profile import EvaluationTask, LogProfile, count_log_features, read_event_types

# A capped user trains on this multiple of the mean sequence length, and on at least `MIN_EVENT_CAP` events.
EVENT_CAP_MULTIPLE, MIN_EVENT_CAP = 20, 200
# With `split.by=auto`, leave-last-out must score this fraction of the users who have something to predict.
MIN_SCORED_USER_FRACTION = 0.2


@dataclass(frozen=True)
class ShardBuilder:
    """Converts a table of whole users into a `SequenceShard`.

    Attributes:
        profile: The meaning of the events.
        summary: The totals of the whole log.
        heavy_users: `events.heavy_users`.
        split_config: The split settings, in which `by` is not `auto`.
        split_timestamps: For a time split, the start of each held-out split.
    """

    profile: LogProfile
    summary: InteractionSummary
    heavy_users: str
    split_config: SplitConfig
    split_timestamps: list[int]

    def build_shard(self, table: pa.Table, item_ids: pa.Array) -> tuple[pa.ChunkedArray, SequenceShard]:
        """Returns the user ids and the shard. `item_ids` is the catalog."""
        offsets = compute_user_offsets(table)
        user_ids = table[USER].take(offsets[:-1])
        user_hashes = ids.hash_ids(user_ids)
        sequences, has_order_id = self._encode_sequences(table, offsets, item_ids, user_hashes)
        max_training_events = self._limit_training_events(sequences, user_ids, has_order_id)
        is_included = np.repeat(max_training_events > 0, np.diff(sequences.offsets))
        split = self._split_sequences(
            sequences, self.profile.event_types.is_target(sequences) & is_included, user_hashes
        )
        return user_ids, SequenceShard(sequences, split, max_training_events, user_hashes)

    def count_targets(self, shard: SequenceShard) -> Counter[str]:
        """The shard's part of `SequenceDataset.target_counts`."""
        sequences, event_types = shard.sequences, self.profile.event_types
        is_repeat = find_repeated_labels(shard.get_requests(splits.VALIDATION))
        order_counts = np.diff(arrays.lengths_to_offsets(sequences.order_starts)[sequences.offsets])
        is_over_limit = np.diff(sequences.offsets) > shard.max_training_events
        return Counter(
            train=len(get_training_target_indices(shard.get_training_windows(False), event_types)),
            all=len(get_training_target_indices(shard.get_training_windows(True), event_types)),
            labels=len(is_repeat),
            repeats=int(is_repeat.sum()),
            multi_order_users=int((order_counts > 1).sum()),
            capped_users=int((is_over_limit & (shard.max_training_events > 0)).sum()),
            excluded_users=int((shard.max_training_events == 0).sum()),
            **{name: len(shard.get_requests(split_id)) for name, split_id in splits.HELD_OUT_SPLITS.items()},
        )

    @property
    def event_cap(self) -> int:
        return max(MIN_EVENT_CAP, EVENT_CAP_MULTIPLE * self.summary.event_count // self.summary.user_count)

    def _encode_sequences(
        self, table: pa.Table, offsets: np.ndarray, item_ids: pa.Array, user_hashes: np.ndarray
    ) -> tuple[UserSequences, np.ndarray]:
        """Also returns, per user, whether any of their rows has an order id."""
        event_types, types = self.profile.event_types, read_event_types(table)
        codes = event_types.encode_types(types.dictionary)[types.indices.to_numpy()]
        timestamps = table[TIME].to_numpy() if TIME in table.column_names else np.zeros(len(table), np.int64)
        item_indices, has_real_times = ids.lookup_indices(table[ITEM], item_ids), self.profile.times.has_real_times
        sequences = UserSequences(
            offsets, item_indices, timestamps, codes.astype(np.uint8), has_real_times=has_real_times
        )
        sequences = sequences.filter_events(codes >= 0)
        has_order_ids = ORDER in table.column_names
        order_keys = orders.encode_order_ids(table[ORDER]) if has_order_ids else np.full(len(table), orders.NO_ORDER)
        has_order_id = np.logical_or.reduceat(order_keys != orders.NO_ORDER, offsets[:-1])
        if self.profile.has_order_ids:
            sequences = orders.group_orders(sequences, order_keys[codes >= 0], sort_by_key=TIME in table.column_names)
        elif event_types.has_orders:
            is_order_line = event_types.order_mask[sequences.event_types]
            sequences = orders.group_orders(sequences, orders.encode_order_times(sequences, is_order_line))
        if self.split_config.ties == "shuffle":
            sequences = _shuffle_ties(sequences, user_hashes ^ self.split_config.seed)
        return event_types.remove_leaking_events(sequences), has_order_id

    def _limit_training_events(
        self, sequences: UserSequences, user_ids: pa.ChunkedArray, has_order_id: np.ndarray
    ) -> np.ndarray:
        """Cap the users who have purchased, and exclude the other outliers as crawlers."""
        purchase_counts = arrays.lengths_to_offsets(self.profile.event_types.purchase_mask[sequences.event_types])
        is_customer = has_order_id | (np.diff(purchase_counts[sequences.offsets]) > 0)
        is_outlier = ids.lookup_indices(user_ids, pa.array(list(self.summary.outlier_users), pa.string())) >= 0
        limits = np.where(is_customer | is_outlier, self.event_cap, np.iinfo(np.int32).max).astype(np.int32)
        if self.heavy_users != "cap":
            limits[is_outlier & (~is_customer | (self.heavy_users == "exclude"))] = 0
        return limits

    def _split_sequences(
        self, sequences: UserSequences, is_target: np.ndarray, user_hashes: np.ndarray
    ) -> splitting.SequenceSplit:
        config, task = self.split_config, self.profile.task
        if config.by == "time":
            split_ids = splitting.split_by_time(sequences, self.split_timestamps)
        elif config.by == "session":
            split_ids = splitting.split_by_session(sequences, user_hashes ^ config.seed, config.share, 1 + config.test)
        else:
            split_ids = splitting.split_leave_last_out(sequences, is_target, 1 + config.test)
        is_scored, is_cart_target = np.zeros((2, len(split_ids)), bool)
        is_cart_target[splitting.select_cart_targets(sequences, split_ids, is_target)] = True
        if task is EvaluationTask.CART_COMPLETION:
            return splitting.SequenceSplit(split_ids, is_cart_target, is_cart_target)
        is_session = task is EvaluationTask.SESSION_PREFIXES
        max_per_user = splitting.MAX_REQUESTS_PER_SESSION if is_session else splitting.MAX_REQUESTS_PER_USER
        is_scored[splitting.select_next_order_targets(sequences, split_ids, is_target, max_per_user)] = True
        return splitting.SequenceSplit(split_ids, is_scored, is_cart_target)


def prepare_dataset(
    executor: DataExecutor,
    interactions: ShardedInteractions,
    item_ids: pa.Array,
    user_column: str,
    split_timestamps: list[int],
    config: Config,
    cache_directory: str,
) -> SequenceDataset:
    """Profile the log and write its shards, or reuse them from `cache_directory`.

    Args:
        executor: Runs one task per shard.
        interactions: The shuffled events.
        item_ids: The catalog.
        user_column: The input's own name for the column of user ids.
        split_timestamps: The start times of the held-out splits, or empty to derive them from `split.share`.
        config: The run's settings.
        cache_directory: The root of the prepared data.
    """
    summary = interactions.summary

    def count_features(_directory: str) -> Counter[str]:
        return sum(executor.map_tasks(partial(_count_shard_features, interactions), summary.shards), Counter[str]())

    features = cache.get_or_build(cache_directory, "log profile", cache.compute_key(interactions.key), count_features)[
        1
    ]
    profile = LogProfile.from_counts(Counter(features), summary, user_column, config.events)
    for message in profile.describe_inferences():
        telemetry.log_message(message)
    catalog_key = int(np.bitwise_xor.reduce(ids.hash_ids(item_ids)))
    datasets = []

    def write_shards(builder: ShardBuilder, directory: str) -> Counter[str]:
        shard_counts = executor.map_tasks(
            partial(_write_shard, interactions, builder, item_ids, directory), summary.shards
        )
        telemetry.record_metric({"stage": "Preparing histories"}, stage_rows=summary.event_count)
        return sum(shard_counts, Counter[str]())

    def build_dataset(builder: ShardBuilder) -> Counter[str]:
        split_settings = builder.split_config.model_dump(exclude={"scored"})
        key = cache.compute_key(
            interactions.key,
            catalog_key,
            asdict(profile),
            builder.heavy_users,
            split_settings,
            builder.split_timestamps,
        )
        directory, counts = cache.get_or_build(cache_directory, "histories", key, partial(write_shards, builder))
        datasets.append(
            SequenceDataset(directory, key, summary.shards, profile, builder.split_config.by, Counter(counts))
        )
        return Counter(counts)

    builder, counts = select_split(profile, summary, config, split_timestamps, build_dataset)
    for message in describe_heavy_users(builder, counts):
        telemetry.log_message(message)
    return datasets[-1]


def select_split(
    profile: LogProfile,
    summary: InteractionSummary,
    config: Config,
    split_timestamps: list[int],
    count_targets: Callable[[ShardBuilder], Counter[str]],
) -> tuple[ShardBuilder, Counter[str]]:
    """Return the builder and the target counts of the first split method that suits the log.

    `count_targets` is called once for each method that is tried.

    Raises:
        InsufficientDataError: Every method leaves a split without a target.
    """
    required_splits = ["train", "validation", "test"][: 2 + config.split.test]
    is_auto, fallback = config.split.by == "auto", None
    for method in _list_split_methods(profile) if is_auto else [config.split.by]:
        timestamps = []
        if method == "time":
            timestamps = split_timestamps or summary.get_split_timestamps(config.split.share, 1 + config.split.test)
        split_config = config.split.model_copy(update={"by": method})
        builder = ShardBuilder(profile, summary, config.events.heavy_users, split_config, timestamps)
        counts = count_targets(builder)
        if all(counts[name] for name in required_splits):
            scores_few_users = counts["validation"] < MIN_SCORED_USER_FRACTION * counts["multi_order_users"]
            if not (is_auto and method == "user" and scores_few_users):
                return builder, counts
            fallback = builder
    if fallback:
        return fallback, count_targets(fallback)
    empty_split = next(name for name in required_splits if not counts[name])
    raise InsufficientDataError(_explain_empty_split(empty_split, profile, config.split))


def describe_heavy_users(builder: ShardBuilder, counts: Counter[str]) -> list[str]:
    messages = []
    if count := counts["capped_users"]:
        messages.append(f"Heavy users who train on their latest {builder.event_cap:,} events only: {count:,}")
    if count := counts["excluded_users"]:
        messages.append(
            f"Crawlers kept out of training, graphs and counts: {count:,}; events.heavy_users=cap keeps them"
        )
    return messages


def _list_split_methods(profile: LogProfile) -> list[str]:
    """The values of `split.by` that `auto` tries, in order."""
    by_time = ["time"] if profile.is_chronological else []
    match profile.task:
        case EvaluationTask.NEXT_ITEM:
            return ["user", *by_time, "session"]
        case EvaluationTask.NEXT_ORDER:
            return [*by_time, "user", "session"]
        case _:
            return [*by_time, "session", "user"]


def _explain_empty_split(split_name: str, profile: LogProfile, split_config: SplitConfig) -> str:
    event_types = profile.event_types
    unit = "orders" if profile.task is EvaluationTask.NEXT_ORDER else "events"
    user_rule = f"some users need at least {3 + split_config.test} {unit}"
    rule = {
        "auto": f"{user_rule}, or many users at least 2",
        "user": f"with split.by=user, {user_rule}; split.by=auto also tries other splits",
        "time": "each side of the cut needs a user with an earlier event; try another split.share or split.by",
        "session": f"each split needs a user with at least 2 {unit}; try another split.share or split.by",
    }[split_config.by]
    if event_types.target_type_count < event_types.positive_type_count:
        target_names = ", ".join(map(repr, event_types.names[: event_types.target_type_count]))
        rule += f"; only {target_names} events count (events.targets)"
    return f"too little data: the {split_name.replace('train', 'training')} split has nothing to predict; {rule}"


def _count_shard_features(interactions: ShardedInteractions, shard_id: int) -> Counter[str]:
    return count_log_features(interactions.read_shard(shard_id))


def _write_shard(
    interactions: ShardedInteractions, builder: ShardBuilder, item_ids: pa.Array, directory: str, shard_id: int
) -> Counter[str]:
    user_ids, shard = builder.build_shard(interactions.read_shard(shard_id), item_ids)
    arrays.write_arrays(
        get_shard_uri(directory, shard_id), arrays.add_prefix("user", ids.to_arrays(user_ids)) | shard.to_arrays()
    )
    return builder.count_targets(shard)


def _shuffle_ties(sequences: UserSequences, user_seeds: np.ndarray) -> UserSequences:
    """Permute a user's orders that have equal timestamps. Events of one item keep their relative order."""
    user_indices = sequences.get_user_indices()
    first_items = sequences.item_ids[sequences.get_order_bounds(np.arange(len(user_indices)))[0]]
    hashes = ids.splitmix64(ids.splitmix64(user_seeds)[user_indices] ^ first_items)
    return sequences.select_events(np.lexsort([hashes, sequences.timestamps, user_indices]), np.diff(sequences.offsets))
