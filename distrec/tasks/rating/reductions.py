"""All-reduce operations on NumPy arrays. Every worker must make the same calls in the same order."""

from collections.abc import Sequence

import numpy as np
import torch

from distrec.core.distributed import DistributedContext


def all_reduce_sum(distributed: DistributedContext | None, values: np.ndarray | Sequence[float]) -> np.ndarray:
    """The float64 sum of `values` over all workers. Pass `distributed=None` if `values` is replicated already."""
    if distributed is None or distributed.world_size == 1:
        return np.asarray(values, np.float64)
    return distributed.all_reduce(torch.tensor(values, dtype=torch.float64, device=distributed.device)).cpu().numpy()


def all_reduce_bincount(
    distributed: DistributedContext, indices: np.ndarray, bin_count: int, weights: np.ndarray | None = None
) -> np.ndarray:
    return all_reduce_sum(distributed, np.bincount(indices, weights, bin_count))


def all_reduce_mean(distributed: DistributedContext, values: np.ndarray, weights: np.ndarray | None = None) -> float:
    """The weighted mean of all workers' `values`, or 0 if the total weight is 0."""
    weights = np.ones(len(values)) if weights is None else weights
    total, total_weight = all_reduce_sum(distributed, [values @ weights, weights.sum()])
    return float(total / total_weight) if total_weight else 0.0


def all_reduce_min(distributed: DistributedContext, values: np.ndarray) -> np.ndarray:
    return np.minimum.reduce(distributed.all_gather_object(values))


def all_reduce_max(distributed: DistributedContext, values: np.ndarray) -> np.ndarray:
    return np.maximum.reduce(distributed.all_gather_object(values))
