"""Scores of the items of a request's own history. Ages count orders, so the order of an order's lines is irrelevant."""

import numpy as np
from scipy import sparse

from distrec.core.arrays import lengths_to_offsets
from distrec.data.sequences import SequenceWindows
from distrec.tasks.next_item.event_types import EventTypeVocabulary

REPEAT_DECAY_RATE = 0.85


def compute_order_ages(windows: SequenceWindows, vocabulary: EventTypeVocabulary) -> tuple[np.ndarray, np.ndarray]:
    """Per token, the number of later orders in its window, and whether it is positive. Negative orders do not count."""
    sequences, events = windows.sequences, windows.event_indices
    is_positive = sequences.event_types[events] < vocabulary.positive_type_count
    order_counts = lengths_to_offsets(sequences.order_starts[events] & is_positive)
    return order_counts[np.cumsum(windows.lengths)][windows.window_indices] - order_counts[1:], is_positive


def sum_by_item(windows: SequenceWindows, weights: np.ndarray, item_count: int) -> sparse.csr_array:
    """One row per window, with the sum of each item's token `weights`. Sums of 0 are not stored."""
    offsets = lengths_to_offsets(windows.lengths).astype(np.int32)
    sums = sparse.csr_array((weights.astype(np.float32), windows.item_ids, offsets), (len(windows), item_count))
    sums.sum_duplicates()
    sums.eliminate_zeros()
    return sums


def compute_repeat_scores(
    windows: SequenceWindows, vocabulary: EventTypeVocabulary, item_count: int
) -> sparse.csr_array:
    """Each item's positive events, weighted by `REPEAT_DECAY_RATE` to the power of their age, but never by 0."""
    ages, is_positive = compute_order_ages(windows, vocabulary)
    return sum_by_item(windows, (REPEAT_DECAY_RATE**ages + 1e-3) * is_positive, item_count)


def compute_recency_weights(
    windows: SequenceWindows, vocabulary: EventTypeVocabulary, decay_rate: float, item_count: int
) -> sparse.csr_array:
    """Each item's positive events, weighted by `decay_rate` to the power of their age."""
    ages, is_positive = compute_order_ages(windows, vocabulary)
    return sum_by_item(windows, decay_rate**ages * is_positive, item_count)
