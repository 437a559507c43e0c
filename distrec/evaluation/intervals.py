"""Paired bootstrap confidence intervals."""

from dataclasses import dataclass

import numpy as np

RESAMPLE_COUNT = 2000
DRAWS_PER_BATCH = 100_000
# More users than this are pooled into this many groups, which are resampled. Pooling does not change the variance.
MAX_GROUPS = 20_000


@dataclass(frozen=True)
class ConfidenceInterval:
    mean: float
    low: float
    high: float


def compute_paired_interval(differences: np.ndarray, user_indices: np.ndarray) -> ConfidenceInterval:
    """Return the mean of the per-row `differences` and its 95% interval. A user's rows are resampled together."""
    groups = np.unique(user_indices, return_inverse=True)[1] % MAX_GROUPS
    sums, counts = np.bincount(groups, differences), np.bincount(groups)
    rng = np.random.default_rng(0)
    batches = np.array_split(np.arange(RESAMPLE_COUNT), 1 + RESAMPLE_COUNT * len(sums) // DRAWS_PER_BATCH)
    samples = (rng.integers(len(sums), size=(len(batch), len(sums))) for batch in batches)
    means = np.concatenate([sums[sample].sum(1) / counts[sample].sum(1) for sample in samples])
    low, high = np.quantile(means, [0.025, 0.975])
    return ConfidenceInterval(float(differences.mean()), float(low), float(high))
