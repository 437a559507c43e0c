"""The collectives of a training process. This class is a single process; the Ray runtime extends it to a group."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Protocol

import torch
from torch import Tensor

from distrec.core import interrupts

# A loss summed over a batch, and the number of its terms.
LossOutput = tuple[Tensor, int | Tensor]


class DenseOptimizer(Protocol):
    """Updates one weight tensor in place. Moments go in and out whole, however they are partitioned."""

    def step(self, gradient: Tensor) -> None:
        """Apply the sum of all workers' `gradient`."""
        ...

    def get_moments(self) -> tuple[Tensor, Tensor]: ...

    def load_state(self, weights: Tensor, moments: tuple[Tensor, Tensor], step: int) -> None: ...


class DistributedContext:
    """A worker's identity and its collectives. Every worker must make the same calls in the same order.

    Attributes:
        rank: This worker's index.
        world_size: The number of workers.
        device: The device that this worker trains on.
        shards_embeddings: Whether row-sparse embedding tables are sharded by row over the workers.
        optimizer_factory: Creates the optimizer of the dense weights from them and the learning rate, if the runtime
            supplies one.
    """

    rank = 0
    world_size = 1
    shards_embeddings = False
    optimizer_factory: Callable[[Tensor, float], DenseOptimizer] | None = None

    def __init__(self, device: torch.device) -> None:
        self.device = device

    def all_reduce(self, tensor: Tensor) -> Tensor:
        """Sum `tensor` over all workers, in place."""
        return tensor

    def all_gather(self, tensor: Tensor) -> Tensor:
        """Concatenate all workers' `tensor` in rank order. The shapes must be equal."""
        return tensor

    def reduce_scatter(self, tensor: Tensor) -> Tensor:
        """Sum `tensor` over all workers, and return the `rank`-th of `world_size` equal slices of the first axis."""
        return tensor

    def all_reduce_max_on_host(self, values: list[int]) -> list[int]:
        """Return the elementwise maximum of `values` over all workers. It does not wait for the device."""
        return values

    def all_gather_object[Value](self, value: Value) -> list[Value]:
        """Return every worker's `value` in rank order. It pickles, so it is not for use within a step."""
        return [value]

    def defer_stop_requests(self) -> AbstractContextManager[Callable[[], bool]]:
        """Within the block, a stop request does not interrupt. The yielded function reports whether one arrived."""
        return interrupts.defer_signals()
