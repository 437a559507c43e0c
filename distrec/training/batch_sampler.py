"""The assignment of examples to steps and workers.

A step's global batch depends only on the seed, the epoch and the step. Workers only partition it.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from distrec.core.arrays import lengths_to_offsets


@dataclass(frozen=True)
class ShardSlice:
    """The users of one shard from the fraction `low / denominator` to `high / denominator`."""

    shard: int
    low: int
    high: int
    denominator: int

    def to_slice(self, count: int) -> slice:
        return slice(count * self.low // self.denominator, count * self.high // self.denominator)


def get_shard_slices(shards: Sequence[int], rank: int, world_size: int) -> list[ShardSlice]:
    """Give each worker an equal, contiguous range of the concatenated shards, so that it reads few of them."""
    low, high = rank * len(shards), (rank + 1) * len(shards)
    return [
        ShardSlice(shard, max(low - index * world_size, 0), min(high - index * world_size, world_size), world_size)
        for index, shard in enumerate(shards)
        if index * world_size < high and (index + 1) * world_size > low
    ]


@dataclass(frozen=True)
class LocalRange:
    """The `examples` that a worker holds, of the `total` in a shard."""

    shard: int
    total: int
    examples: slice


class DistributedBatchSampler:
    """Assigns examples to steps. Every worker gets the same number of steps.

    Args:
        local_ranges: This worker's examples. Their local indices run through the ranges in order.
        target_count: The targets of an epoch, over all workers.
        batch_size: The targets of a step, over all workers.
        seed: The seed of the assignment.
    """

    def __init__(self, local_ranges: Sequence[LocalRange], target_count: int, batch_size: int, seed: int) -> None:
        self.local_ranges = local_ranges
        self.step_count = max(1, math.ceil(target_count / batch_size))
        self.seed = seed

    def get_epoch_indices(self, epoch: int) -> list[np.ndarray]:
        """Return the local indices of this worker's examples for each step."""
        steps = np.concatenate([self._assign_steps(each, epoch)[each.examples] for each in self.local_ranges])
        offsets = lengths_to_offsets(np.bincount(steps, minlength=self.step_count))
        return np.split(np.argsort(steps, kind="stable"), offsets[1:-1])

    def _assign_steps(self, local_range: LocalRange, epoch: int) -> np.ndarray:
        # Each run of `step_count` examples is a permutation of the steps, so any range spreads evenly over them.
        # NumPy sorts integers of up to 16 bits in linear time.
        steps = np.arange(self.step_count, dtype=np.min_scalar_type(self.step_count))
        runs = np.tile(steps, (math.ceil(local_range.total / self.step_count), 1))
        return np.random.default_rng([self.seed, epoch, local_range.shard]).permuted(runs, axis=1).ravel()
