"""Ridge regression on TF-IDF n-grams. Its prediction is an input feature of the sentiment model.

A network must be trained on out-of-fold ridge predictions, and neither model may be trained on the fold that the
network scores. So there is one regression for each pair of folds, fitted on all other folds.
"""

from dataclasses import dataclass
from itertools import combinations

import numpy as np
from scipy import sparse

from distrec.core.distributed import DistributedContext
from distrec.data import ids
from distrec.tasks.rating.reductions import all_reduce_bincount, all_reduce_sum

HASH_BUCKETS = 2**21
MAX_NGRAMS = 300_000
PENALTY = 1.0
ITERATIONS = 20
# A review's first tokens, which hold its headline if it has one, are also separate features, with this weight.
PREFIX_TOKENS, PREFIX_WEIGHT = 8, 0.5


def count_ngrams(tokens: np.ndarray, offsets: np.ndarray) -> sparse.csr_array:
    """Each review's counts of hashed unigrams and bigrams.

    The n-grams of the first `PREFIX_TOKENS` tokens are counted again in the upper half of the hash buckets.
    """
    tokens = tokens.astype(np.int64)
    previous_tokens = np.roll(tokens, 1)
    previous_tokens[offsets[:-1][np.diff(offsets) > 0]] = 0
    hashes = ids.splitmix64(np.column_stack([tokens, (previous_tokens + 1) << 32 | tokens]).ravel()) % (
        HASH_BUCKETS // 2
    )
    rows = np.repeat(np.arange(len(offsets) - 1), 2 * np.diff(offsets))
    in_prefix = np.arange(len(rows)) - 2 * offsets[rows] < 2 * PREFIX_TOKENS
    coordinates = (np.append(rows, rows[in_prefix]), np.append(hashes, hashes[in_prefix] + HASH_BUCKETS // 2))
    return sparse.csr_array(
        (np.ones(len(coordinates[0]), np.float32), coordinates), shape=(len(offsets) - 1, HASH_BUCKETS)
    )


@dataclass(frozen=True)
class NgramRidge:
    # The hash buckets that are used as features, ascending, and the inverse document frequency of each.
    hashes: np.ndarray
    idf: np.ndarray
    # Per regression: the two folds that it excludes, a column of weights, and an intercept.
    fold_pairs: np.ndarray
    weights: np.ndarray
    intercepts: np.ndarray

    @classmethod
    def fit(
        cls,
        counts: sparse.csr_array,
        ratings: np.ndarray,
        sample_weights: np.ndarray,
        folds: np.ndarray,
        fold_count: int,
        distributed: DistributedContext,
    ) -> NgramRidge:
        """`sample_weights` is 0 for an unrated review. `folds` has each review's fold, from 0 to `fold_count - 1`."""
        document_counts = all_reduce_bincount(distributed, counts.indices, HASH_BUCKETS)
        hashes = np.flatnonzero(document_counts > 1)
        hashes = np.sort(hashes[np.argsort(-document_counts[hashes], kind="stable")[:MAX_NGRAMS]])
        idf = 1 + np.log((1 + all_reduce_sum(distributed, [len(folds)])) / (1 + document_counts[hashes]))
        fold_pairs, rated = np.array(list(combinations(range(fold_count), 2))), sample_weights > 0
        row_weights = sample_weights[rated, None] * (folds[rated, None, None] != fold_pairs).all(2)
        solved = _solve_ridge(_to_tfidf(counts[rated], hashes, idf), ratings[rated], row_weights, distributed)
        return cls(hashes, idf, fold_pairs, *solved)

    def predict_out_of_fold(self, counts: sparse.csr_array, folds: np.ndarray) -> np.ndarray:
        """Per review and network: the mean of the regressions that exclude both the review's and the network's fold."""
        predictions = _to_tfidf(counts, self.hashes, self.idf) @ self.weights + self.intercepts
        excludes_fold = (self.fold_pairs[:, :, None] == np.arange(self.fold_pairs.max() + 1)).any(1).astype(float)
        usable = excludes_fold.T[folds]
        return ((predictions * usable) @ excludes_fold / (usable @ excludes_fold)).astype(np.float32)


def _to_tfidf(counts: sparse.csr_array, hashes: np.ndarray, idf: np.ndarray) -> sparse.csr_array:
    """TF-IDF rows. The features of the whole review and those of its prefix are L2-normalized separately."""
    matrix = counts[:, hashes]
    matrix.data = (1 + np.log(matrix.data)) * idf[matrix.indices]
    in_prefix = hashes[matrix.indices] >= HASH_BUCKETS // 2
    halves = np.repeat(2 * np.arange(matrix.shape[0]), np.diff(matrix.indptr)) + in_prefix
    matrix.data *= np.where(in_prefix, PREFIX_WEIGHT, 1) / np.sqrt(np.bincount(halves, matrix.data**2)[halves])
    return matrix


def _solve_ridge(
    features: sparse.csr_array, ratings: np.ndarray, row_weights: np.ndarray, distributed: DistributedContext
) -> tuple[np.ndarray, np.ndarray]:
    """Weights and intercepts for each column of `row_weights`, by the conjugate gradient method."""
    totals = np.maximum(all_reduce_sum(distributed, row_weights.sum(0)), 1e-9)

    def compute_means(values: np.ndarray) -> np.ndarray:
        return all_reduce_sum(distributed, (row_weights * values).sum(0)) / totals

    def compute_correlations(values: np.ndarray) -> np.ndarray:
        return all_reduce_sum(distributed, features.T @ (row_weights * (values - compute_means(values))))

    def compute_dot_products(first: np.ndarray, second: np.ndarray) -> np.ndarray:
        return np.maximum(np.einsum("fp,fp->p", first, second), 1e-300)

    residual = compute_correlations(ratings[:, None])
    weights, direction, squared_norm = (
        np.zeros_like(residual),
        residual.copy(),
        compute_dot_products(residual, residual),
    )
    for _ in range(ITERATIONS):
        image = compute_correlations(features @ direction) + PENALTY * direction
        step = squared_norm / compute_dot_products(direction, image)
        weights += step * direction
        residual -= step * image
        squared_norm, previous_norm = compute_dot_products(residual, residual), squared_norm
        direction = residual + squared_norm / previous_norm * direction
    return weights, compute_means(ratings[:, None] - features @ weights)
