"""Kernels that sum, over a history, how each of its items relates to each candidate.

Histories are flat `items` with `offsets`, and `weights[token, rate]` is a token's weight under each decay rate.
No cost here grows with the catalog.
"""

import numpy as np

from distrec.core.jit import jit


@jit
def index_candidates(candidates: np.ndarray, columns: np.ndarray) -> None:
    """Set `columns[item]` to 1 + the item's first index in `candidates`, whose padding may repeat an item."""
    for column in range(len(candidates) - 1, -1, -1):
        columns[candidates[column]] = column + 1


@jit
def accumulate_edge_features(
    items: np.ndarray,
    offsets: np.ndarray,
    weights: np.ndarray,
    candidates: np.ndarray,
    edge_offsets: np.ndarray,
    neighbors: np.ndarray,
    edge_values: np.ndarray,
    own_features: np.ndarray,
    out: np.ndarray,
) -> None:
    """Add each edge from a token to a candidate to `out[row, candidate, rate * kind_count + kind]`.

    A token whose item is a candidate also adds its weights to the features from `own_features[token]`.
    """
    columns = np.zeros(len(edge_offsets) - 1, np.int32)
    rate_count, kind_count = weights.shape[1], edge_values.shape[1]
    for row in range(len(candidates)):
        index_candidates(candidates[row], columns)
        for token in range(offsets[row], offsets[row + 1]):
            item = items[token]
            if columns[item]:
                for rate in range(rate_count):
                    out[row, columns[item] - 1, own_features[token] + rate] += weights[token, rate]
            for edge in range(edge_offsets[item], edge_offsets[item + 1]):
                column = columns[neighbors[edge]] - 1
                if column >= 0:
                    for rate in range(rate_count):
                        for kind in range(kind_count):
                            out[row, column, rate * kind_count + kind] += weights[token, rate] * edge_values[edge, kind]
        for item in candidates[row]:
            columns[item] = 0


@jit
def compute_similarity_features(
    items: np.ndarray,
    offsets: np.ndarray,
    weights: np.ndarray,
    candidates: np.ndarray,
    attribute_offsets: np.ndarray,
    attributes: np.ndarray,
    values: np.ndarray,
    attribute_count: int,
    out: np.ndarray,
) -> None:
    """Set `out[row, candidate, rate]` to the dot product of the candidate's sparse vector and the history's sum.

    There are three rates. Summing them in three variables rather than an array halves the time.
    """
    profile = np.zeros((attribute_count, 3), np.float32)
    for row in range(len(candidates)):
        for token in range(offsets[row], offsets[row + 1]):
            for entry in range(attribute_offsets[items[token]], attribute_offsets[items[token] + 1]):
                for rate in range(3):
                    profile[attributes[entry], rate] += weights[token, rate] * values[entry]
        for column in range(candidates.shape[1]):
            item = candidates[row, column]
            first = second = third = np.float32(0)
            for entry in range(attribute_offsets[item], attribute_offsets[item + 1]):
                attribute, value = attributes[entry], values[entry]
                first += profile[attribute, 0] * value
                second += profile[attribute, 1] * value
                third += profile[attribute, 2] * value
            out[row, column, 0], out[row, column, 1], out[row, column, 2] = first, second, third
        for item in items[offsets[row] : offsets[row + 1]]:
            for entry in range(attribute_offsets[item], attribute_offsets[item + 1]):
                for rate in range(3):
                    profile[attributes[entry], rate] = 0
