"""Loaders, which collate a worker's batches ahead of the step."""

from collections import deque
from collections.abc import Callable, Generator, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from typing import Any, Protocol

import numpy as np

from distrec.training.batch_sampler import DistributedBatchSampler

BATCHES_PER_THREAD = 2

# From the indices of a step's examples, and that step's random generator, to the model's batch.
type CollateFunction = Callable[[np.ndarray, np.random.Generator], Any]


class DataLoader(Protocol):
    """Yields a worker's batches. A batch depends only on the seed, the epoch, the step and the worker's data."""

    @property
    def step_count(self) -> int: ...

    @property
    def seed(self) -> int: ...

    def iter_batches(self, epoch: int, first_step: int = 0) -> Generator[Any]: ...


@dataclass(frozen=True)
class InMemoryDataLoader:
    """Examples that are all in memory.

    Attributes:
        sampler: Assigns the examples to steps.
        collate: Builds a batch.
        thread_count: The threads that collate ahead. At 0, the caller's thread collates on demand.
        rank: The worker's rank, so that workers draw different random numbers.
    """

    sampler: DistributedBatchSampler
    collate: CollateFunction
    thread_count: int = 0
    rank: int = 0

    @property
    def step_count(self) -> int:
        return self.sampler.step_count

    @property
    def seed(self) -> int:
        return self.sampler.seed

    def iter_batches(self, epoch: int, first_step: int = 0) -> Generator[Any]:
        return _prefetch_results(self.iter_tasks(epoch, first_step), self.thread_count)

    def iter_tasks(self, epoch: int, first_step: int, step_offset: int = 0) -> Iterator[Callable[[], Any]]:
        """Yield a function per step that collates its batch. `step_offset` is the number of earlier groups' steps."""
        for step, indices in list(enumerate(self.sampler.get_epoch_indices(epoch)))[first_step:]:
            yield partial(self._collate_step, indices, [self.seed, epoch, step_offset + step, self.rank])

    def _collate_step(self, indices: np.ndarray, seed: list[int]) -> Any:
        return self.collate(indices, np.random.default_rng(seed))


@dataclass(frozen=True)
class ShardGroupDataLoader:
    """Loads one group of shards after another, in a new order each epoch. It reads the next while one is trained on."""

    load_group: Callable[[int], InMemoryDataLoader]
    group_step_counts: list[int]
    seed: int
    thread_count: int = 0

    @property
    def step_count(self) -> int:
        return sum(self.group_step_counts)

    def iter_batches(self, epoch: int, first_step: int = 0) -> Generator[Any]:
        return _prefetch_results(self._iter_tasks(epoch, first_step), self.thread_count)

    def _iter_tasks(self, epoch: int, first_step: int) -> Iterator[Callable[[], Any]]:
        groups = np.random.default_rng([self.seed, epoch]).permutation(len(self.group_step_counts))
        ends = np.cumsum(np.take(self.group_step_counts, groups))
        remaining = [(int(group), int(end)) for group, end in zip(groups, ends, strict=True) if end > first_step]
        loaders = _prefetch_results((partial(self.load_group, group) for group, _ in remaining), 1, lookahead=1)
        for loader, (_, end) in zip(loaders, remaining, strict=True):
            start = end - loader.step_count
            yield from loader.iter_tasks(epoch, max(first_step - start, 0), start)


def _prefetch_results(tasks: Iterator[Callable[[], Any]], thread_count: int, lookahead: int = 0) -> Generator[Any]:
    """Yield the results of `tasks` in order, while up to `lookahead` later ones are computed."""
    if not thread_count:
        yield from (task() for task in tasks)
        return
    pool = ThreadPoolExecutor(thread_count, "distrec-loader")
    pending: deque[Future[Any]] = deque()
    try:
        for task in tasks:
            pending.append(pool.submit(task))
            if len(pending) > (lookahead or BATCHES_PER_THREAD * thread_count):
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)
