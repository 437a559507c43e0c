"""The candidates of the softmax loss: all items that have events, or the batch's labels and a sample of negatives.

Axes: T targets, L labels of a target, G groups of targets, C candidates of a group, S samples of a group.
"""

import math

import numpy as np
import torch

from distrec.core.arrays import ScratchArrays
from distrec.core.jit import jit, prefetch_element
from distrec.nn.softmax_loss import SoftmaxTargets


class NegativeSampler:
    """Samples items by the square root of their popularity. An item with no events could only be pushed away, so it
    is never a candidate.

    Args:
        popularity: The event count of each item.
        sample_count: Negatives per group of targets. At 0, or if it is half of the items or more, all are candidates.
    """

    def __init__(self, popularity: np.ndarray, sample_count: int) -> None:
        self.observed_items = np.flatnonzero(popularity)
        self.sample_count = sample_count if 2 * sample_count < len(self.observed_items) else 0
        sample_probabilities = np.sqrt(popularity) / np.sqrt(popularity).sum()
        self._probabilities_V2 = np.column_stack([popularity / popularity.sum(), sample_probabilities]).astype("f4")
        # The sample is stratified, which repeats fewer items than independent draws do.
        self._cumulative = np.cumsum(sample_probabilities)
        self._cumulative[self.observed_items[-1] :] = np.inf
        # A guide table, from which the inverse of the cumulative distribution is a step or two away.
        self._guide = np.searchsorted(self._cumulative, np.linspace(0, 1, len(popularity) + 1), "right").astype(
            np.int32
        )
        self._scratch = ScratchArrays(len(popularity), np.int32)

    def build_targets(
        self,
        label_ids_TL: np.ndarray,
        weights_TL: np.ndarray,
        window_indices_T: np.ndarray,
        group_offsets: np.ndarray,
        rng: np.random.Generator,
    ) -> SoftmaxTargets:
        """Choose each group's candidates. Group g has the targets `group_offsets[g]` to `group_offsets[g + 1]`."""
        *fields, certain_pairs_P3 = _build_targets(
            label_ids_TL,
            weights_TL,
            window_indices_T,
            group_offsets,
            rng.random((len(group_offsets) - 1, self.sample_count)),
            self.observed_items[:0] if self.sample_count else self.observed_items,
            self._cumulative,
            self._guide,
            self._probabilities_V2,
            self._scratch.array,
        )
        pairs = torch.from_numpy(certain_pairs_P3) if self.sample_count else None
        return SoftmaxTargets._make([*map(torch.from_numpy, fields), pairs])


@jit
def _build_targets(
    label_ids_TL: np.ndarray,
    weights_TL: np.ndarray,
    window_indices_T: np.ndarray,
    group_offsets: np.ndarray,
    jitter_GS: np.ndarray,
    fixed_candidates: np.ndarray,
    cumulative: np.ndarray,
    guide: np.ndarray,
    probabilities_V2: np.ndarray,
    positions_V: np.ndarray,
) -> tuple[np.ndarray, ...]:
    """`positions_V` holds each item's index among the group's candidates, plus 1. It is all 0 before and after."""
    (group_count, sample_count), label_count = jitter_GS.shape, label_ids_TL.shape[1]
    group_size = 1
    for group in range(group_count):
        group_size = max(group_size, group_offsets[group + 1] - group_offsets[group])
    pair_capacity = window_size = 0
    for target in range(len(window_indices_T) if sample_count else 0):
        window_size = window_size + 1 if target and window_indices_T[target] == window_indices_T[target - 1] else 1
        pair_capacity += (2 * window_size - 1) * label_count

    capacity = len(fixed_candidates) + sample_count + group_size * label_count
    candidate_ids_CG = np.zeros((capacity, group_count), np.int64)
    inverse_probabilities_CG = np.zeros((capacity, group_count), np.float32)
    labels_TGL = np.zeros((group_size, group_count, label_count), np.int64)
    weights_TGL = np.zeros((group_size, group_count, label_count), np.float32)
    pairs_P3, last_windows_C = np.empty((pair_capacity, 3), np.int64), np.zeros(capacity, np.int64)
    points_S, guesses_S = np.empty(sample_count), np.empty(sample_count, np.int64)
    max_count = pair_count = 0
    for group in range(group_count):
        low, high, ids_C = group_offsets[group], group_offsets[group + 1], candidate_ids_CG[:, group]
        count = draw_count = 0
        for item in fixed_candidates:
            count = _insert_candidate(item, count, ids_C, positions_V)
        # Two passes, so that the cache misses of a large catalog overlap.
        for stratum in range(sample_count):
            points_S[stratum] = (stratum + jitter_GS[group, stratum]) / sample_count
            guesses_S[stratum] = guide[int(points_S[stratum] * (len(guide) - 1))]
            prefetch_element(cumulative, guesses_S[stratum])
            prefetch_element(positions_V, guesses_S[stratum])
        for stratum in range(sample_count):
            item = guesses_S[stratum]
            while cumulative[item] <= points_S[stratum]:
                item += 1
            count = _insert_candidate(item, count, ids_C, positions_V)
        for position in range(count):
            prefetch_element(probabilities_V2, 2 * ids_C[position])

        window_start = window_end = low
        for target in range(low, high):
            if target == window_end:
                window_start = target
                while window_end < high and window_indices_T[window_end] == window_indices_T[target]:
                    window_end += 1
            for label in range(label_count):
                if weights_TL[target, label] > 0:
                    count = _insert_candidate(label_ids_TL[target, label], count, ids_C, positions_V)
                    position = positions_V[label_ids_TL[target, label]] - 1
                    labels_TGL[target - low, group, label] = position
                    weights_TGL[target - low, group, label] = weights_TL[target, label]
                    if sample_count and last_windows_C[position] != window_end:
                        last_windows_C[position], draw_count = window_end, draw_count + 1
                        for other in range(window_start, window_end):
                            pair = pairs_P3[pair_count]
                            pair[0], pair[1], pair[2], pair_count = other - low, group, position + 1, pair_count + 1

        for position in range(count):
            item, miss_probability = ids_C[position], 0.0
            if sample_count:
                miss_probability = max(1 - sample_count * probabilities_V2[item, 1], 0.0)
                miss_probability *= math.exp(-draw_count * probabilities_V2[item, 0])
            inverse_probabilities_CG[position, group], positions_V[item] = 1 / (1 - miss_probability), 0
        max_count = max(max_count, count)
    candidates = candidate_ids_CG[:max_count], inverse_probabilities_CG[:max_count]
    return candidates[0], candidates[1], labels_TGL, weights_TGL, pairs_P3[:pair_count]


@jit
def _insert_candidate(item: int, count: int, ids_C: np.ndarray, positions_V: np.ndarray) -> int:
    """Append `item` to the first `count` of `ids_C` unless it is among them, and return the new count."""
    if positions_V[item]:
        return count
    ids_C[count], positions_V[item] = item, count + 1
    return count + 1
