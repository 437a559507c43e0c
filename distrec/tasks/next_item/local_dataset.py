"""A worker's slice of the prepared sequences, as training windows and held-out targets. Its memory is bounded."""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import cached_property, partial

import numpy as np

from distrec.config.run import Config
from distrec.core.arrays import expand_ranges, lengths_to_offsets
from distrec.core.distributed import DistributedContext
from distrec.data.sequences import SequenceWindows
from distrec.tasks.next_item.dataset import SequenceDataset, SequenceShard, get_training_target_indices
from distrec.tasks.next_item.event_types import EventTypeVocabulary
from distrec.training.batch_sampler import DistributedBatchSampler, LocalRange, get_shard_slices
from distrec.training.data_loader import CollateFunction, DataLoader, InMemoryDataLoader, ShardGroupDataLoader

# A small log gets at least this many steps of at least this many targets, or an epoch would hardly move the weights.
MIN_STEP_COUNT, MIN_BATCH_SIZE = 32, 64


class LocalSequenceDataset:
    """`scored_fraction` is the fraction of the users whose held-out targets are needed."""

    def __init__(
        self, dataset: SequenceDataset, config: Config, distributed: DistributedContext, scored_fraction: float = 1.0
    ) -> None:
        self.dataset, self.config, self.distributed = dataset, config, distributed
        self.scored_fraction = scored_fraction
        self.optimizer_config = config.optimiser.resolve_for(dataset.target_counts["train"])
        shard_ids, capacity = dataset.shard_ids, max(1, config.data.rows_at_once // config.data.shard_rows)
        # Two groups are in memory at once: the one in use and the next.
        group_count = 1 if len(shard_ids) <= capacity else math.ceil(len(shard_ids) / max(1, capacity // 2))
        self.shard_groups = [shard_ids[first::group_count] for first in range(group_count)]

    @cached_property
    def evaluation_shard(self) -> SequenceShard:
        """This worker's scored users."""
        shards = []
        for shard_slice in get_shard_slices(self.dataset.shard_ids, self.distributed.rank, self.distributed.world_size):
            shard = self.dataset.read_shard(shard_slice.shard)
            users = np.arange(len(shard.sequences))[shard_slice.to_slice(len(shard.sequences))]
            shards.append(shard.select_users(users[shard.is_user_sampled(users, self.scored_fraction)]))
        return SequenceShard.concatenate(shards)

    def count_steps(self, include_held_out: bool) -> int:
        return sum(self._create_sampler(shard_ids, [], include_held_out).step_count for shard_ids in self.shard_groups)

    def get_batch_size(self, include_held_out: bool) -> int:
        """Return the targets per step, over all workers."""
        limit = max(MIN_BATCH_SIZE, self._count_targets(include_held_out) // MIN_STEP_COUNT)
        return min(int(self.optimizer_config.batch), limit)

    def create_loader(
        self, include_held_out: bool, bind_windows: Callable[[SequenceWindows], CollateFunction], thread_count: int = 0
    ) -> DataLoader:
        """`bind_windows` takes the training windows of a shard group, and returns the function that collates them."""
        load_group = partial(self._load_group, include_held_out, bind_windows, thread_count)
        if len(self.shard_groups) == 1:
            return load_group(0)
        step_counts = [self._create_sampler(ids, [], include_held_out).step_count for ids in self.shard_groups]
        return ShardGroupDataLoader(load_group, step_counts, self.config.seed, thread_count)

    def _load_group(
        self,
        include_held_out: bool,
        bind_windows: Callable[[SequenceWindows], CollateFunction],
        thread_count: int,
        group: int,
    ) -> InMemoryDataLoader:
        local_ranges, shards, shard_ids = [], [], self.shard_groups[group]
        for shard_slice in get_shard_slices(shard_ids, self.distributed.rank, self.distributed.world_size):
            shard = self.dataset.read_shard(shard_slice.shard)
            users, ends = shard_slice.to_slice(len(shard.sequences)), self._cut_windows(shard, include_held_out).ends
            low, high = np.searchsorted(ends, shard.sequences.offsets[[users.start, users.stop]])
            local_ranges.append(LocalRange(shard_slice.shard, len(ends), slice(low, high)))
            shards.append(shard.select_users(np.arange(users.start, users.stop)))
        collate = bind_windows(self._cut_windows(SequenceShard.concatenate(shards), include_held_out))
        sampler = self._create_sampler(shard_ids, local_ranges, include_held_out)
        return InMemoryDataLoader(sampler, collate, thread_count, self.distributed.rank)

    def _count_targets(self, include_held_out: bool) -> int:
        return self.dataset.target_counts["all" if include_held_out else "train"]

    def _create_sampler(
        self, shard_ids: list[int], local_ranges: list[LocalRange], include_held_out: bool
    ) -> DistributedBatchSampler:
        target_count = self._count_targets(include_held_out) * len(shard_ids) // len(self.dataset.shard_ids)
        batch_size = self.get_batch_size(include_held_out)
        return DistributedBatchSampler(local_ranges, target_count, batch_size, self.config.seed)

    def _cut_windows(self, shard: SequenceShard, include_held_out: bool) -> SequenceWindows:
        network = self.config.network
        cut_windows = cut_causal_windows if network.causal else cut_prefix_windows
        return cut_windows(shard.get_training_windows(include_held_out), self.dataset.event_types, network.window)


def cut_prefix_windows(histories: SequenceWindows, types: EventTypeVocabulary, max_length: int) -> SequenceWindows:
    """Return one window per target, with the events before it."""
    return histories.sequences.get_prefix_windows(get_training_target_indices(histories, types)).take_last(max_length)


def cut_causal_windows(histories: SequenceWindows, types: EventTypeVocabulary, max_length: int) -> SequenceWindows:
    """Cut the histories into windows from their ends, so that each target follows exactly one token."""
    input_lengths = np.maximum(histories.lengths - 1, 0)
    steps_from_end, users = expand_ranges(1 - -(-input_lengths // max_length), np.ones_like(input_lengths))
    windows = replace(histories[users], ends=histories.ends[users] - 1 + steps_from_end * max_length).take_last(
        max_length
    )
    target_offsets = lengths_to_offsets(types.is_target(histories.sequences))
    return windows[target_offsets[windows.ends + 1] > target_offsets[windows.starts + 1]]
