"""User and item features from implicit feedback: which pairs were rated, regardless of the ratings' values."""

import numpy as np
from scipy import sparse

from distrec.core.distributed import DistributedContext
from distrec.tasks.rating.rating_columns import RatingColumns
from distrec.tasks.rating.reductions import all_reduce_bincount, all_reduce_sum

SINGULAR_VECTOR_COUNT = 24
POWER_ITERATIONS = 4


def build_implicit_features(
    rows: RatingColumns, user_count: int, item_count: int, distributed: DistributedContext, seed: int, forecast: bool
) -> tuple[np.ndarray, np.ndarray]:
    """Standardized user features and item features. The last row of each is for an unknown id.

    A user's features are the log of their rating count and their coordinates along the leading singular vectors of the
    interaction matrix. An item's are the log of its rating count and the mean of its raters' features.
    With `forecast`, an item without rows is treated as new rather than unpopular, and gets the mean features.
    """
    user_counts, item_counts = (
        np.bincount(rows.users, minlength=user_count + 1),
        all_reduce_bincount(distributed, rows.items, item_count + 1),
    )
    weights = user_counts[rows.users] ** -0.5
    matrix = sparse.csr_array((weights, (rows.users, rows.items)), shape=(user_count + 1, item_count + 1))
    basis = np.random.default_rng(seed).standard_normal((item_count + 1, SINGULAR_VECTOR_COUNT))
    for _ in range(POWER_ITERATIONS):
        basis = all_reduce_sum(distributed, matrix.T @ (matrix @ basis))
        eigenvalues, eigenvectors = np.linalg.eigh(basis.T @ basis)
        kept = eigenvalues > 1e-10 * eigenvalues[-1]
        basis = basis @ (eigenvectors[:, kept] / np.sqrt(eigenvalues[kept]))[:, ::-1]
    user_features = np.column_stack([np.log(np.maximum(user_counts, 1)), matrix @ basis])
    pairs = sparse.csr_array((np.ones(len(rows)), (rows.items, rows.users)), shape=(item_count + 1, user_count + 1))
    user_features = _standardize_columns(user_features, user_counts > 0, distributed)
    mean_user_features = all_reduce_sum(distributed, pairs @ user_features) / (item_counts[:, None] + 1)
    item_features = np.column_stack([np.log(np.maximum(item_counts, 1)), np.roll(mean_user_features, -1, axis=1)])
    item_features = _standardize_columns(item_features, item_counts > 0, None)
    return user_features * (user_counts > 0)[:, None], item_features * (item_counts > 0)[
        :, None
    ] if forecast else item_features


def _standardize_columns(values: np.ndarray, known: np.ndarray, distributed: DistributedContext | None) -> np.ndarray:
    sums = np.stack([np.full(values.shape[1], known.sum()), known @ values, known @ values**2])
    count, total, squares = all_reduce_sum(distributed, sums)
    variance = squares / count - (total / count) ** 2
    varies = variance > 1e-9 * squares / count
    return (values - total / count) * varies / np.sqrt(np.where(varies, variance, 1))
