"""Kernels that find, for each pair of items in a sequence, their minimum distance in both directions."""

import numpy as np

from distrec.core.jit import jit

# The weight of a co-occurrence by distance, in fixed point so that sums are associative.
# Distance 0 means no co-occurrence.
WEIGHT_SCALE = 1024
DISTANCE_WEIGHTS = np.concatenate([[0], np.round(WEIGHT_SCALE * np.arange(1, 256) ** -0.7)]).astype(np.int64)


@jit
def index_occurrences(items: np.ndarray, offsets: np.ndarray, item_count: int) -> tuple[np.ndarray, np.ndarray]:
    """For each token, the first and the next (or -1) token of the same item in its segment."""
    first_occurrences = np.empty(len(items), np.int64)
    next_occurrences = np.empty(len(items), np.int64)
    latest = np.zeros(item_count, np.int64)
    for segment in range(len(offsets) - 1):
        for token in range(offsets[segment], offsets[segment + 1]):
            previous = latest[items[token]] - 1
            latest[items[token]] = token + 1
            first_occurrences[token], next_occurrences[token] = token, -1
            if previous >= offsets[segment]:
                first_occurrences[token], next_occurrences[previous] = first_occurrences[previous], token
    return first_occurrences, next_occurrences


@jit
def collect_neighbors(
    items: np.ndarray,
    next_occurrences: np.ndarray,
    token: int,
    low: int,
    high: int,
    window_size: int,
    distances: np.ndarray,
    neighbor_buffer: np.ndarray,
) -> int:
    """Fill `neighbor_buffer` with the items within `window_size` of any occurrence from `token` on; return the count.

    `distances[item]` receives the minimum distances after and before. The caller must reset it to 0.
    """
    count = 0
    while token >= 0:
        for position in range(max(low, token - window_size), min(high, token + window_size + 1)):
            other = items[position]
            if other == items[token]:
                continue
            if distances[other, 0] == 0 and distances[other, 1] == 0:
                neighbor_buffer[count] = other
                count += 1
            side, steps = (0, position - token) if position > token else (1, token - position)
            if distances[other, side] == 0 or steps < distances[other, side]:
                distances[other, side] = steps
        token = next_occurrences[token]
    return count
