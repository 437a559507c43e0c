"""Transitions between groups of items, such as brands. A rare item has few edges of its own, and its group many."""

import numpy as np
from scipy import sparse

from distrec.core.arrays import lengths_to_offsets
from distrec.core.jit import jit
from distrec.data import ids


class GroupTransitions:
    """Items with the same set of `attributes` form a group, and so do those with none."""

    def __init__(self, attributes: sparse.csr_array, edges: sparse.csr_array, event_counts: np.ndarray) -> None:
        hashes = np.diff(lengths_to_offsets(ids.splitmix64(attributes.indices + 1) >> 24)[attributes.indptr])
        self.group_indices = groups = np.unique(hashes, return_inverse=True)[1].astype(np.int32)
        members = sparse.csr_array((np.ones(len(groups), np.float32), groups, np.arange(len(groups) + 1)))
        self.transitions = sparse.csr_array(members.T @ (edges @ members))
        self.out_weights = self.transitions.sum(axis=1)
        self.in_fractions = self.transitions.sum(axis=0) / max(self.out_weights.sum(), 1e-9)
        # Per item, the event count of its group, or 0 without attributes.
        self.popularity = (np.bincount(groups, event_counts)[groups] * (hashes > 0)).astype(np.float32)

    def compute_lifts(
        self, items: np.ndarray, offsets: np.ndarray, weights: np.ndarray, candidates: np.ndarray
    ) -> np.ndarray:
        """How much more often than by chance each candidate's group follows those of a history, per decay rate.

        The arguments are those of the kernels in `history_features`.
        """
        matrix, groups = self.transitions, self.group_indices
        transitions = (matrix.indptr, matrix.indices, matrix.data, self.out_weights, self.in_fractions)
        return _compute_lifts(groups[items], offsets, weights, groups[candidates], *transitions)


@jit
def _compute_lifts(
    groups: np.ndarray,
    offsets: np.ndarray,
    weights: np.ndarray,
    candidates: np.ndarray,
    transition_offsets: np.ndarray,
    successors: np.ndarray,
    values: np.ndarray,
    out_weights: np.ndarray,
    in_fractions: np.ndarray,
) -> np.ndarray:
    lifts = np.empty((*candidates.shape, weights.shape[1]), np.float32)
    observed = np.empty(len(out_weights), np.float32)
    for row in range(len(candidates)):
        for rate in range(weights.shape[1]):
            observed.fill(0)
            total = 0.0
            for token in range(offsets[row], offsets[row + 1]):
                group, weight = groups[token], weights[token, rate]
                if weight:
                    total += weight * out_weights[group]
                    for entry in range(transition_offsets[group], transition_offsets[group + 1]):
                        observed[successors[entry]] += weight * values[entry]
            for column, group in enumerate(candidates[row]):
                lifts[row, column, rate] = (observed[group] + 0.5) / (total * in_fractions[group] + 0.5)
    return lifts
