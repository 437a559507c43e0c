"""The predictions of a training batch and their labels. Axes: T predictions, L labels of a prediction."""

from typing import NamedTuple

import numpy as np

from distrec.config.next_item import NetworkConfig
from distrec.core.jit import jit
from distrec.data.sequences import SequenceWindows
from distrec.tasks.next_item.event_types import EventTypeVocabulary
from distrec.tasks.next_item.time_gaps import SAME_ORDER, UNKNOWN_GAP, get_gap_bucket

LOOKAHEAD_LABEL_COUNT = 3
# The most lines of an order that are labels of one prediction.
ORDER_LABEL_COUNT = 8
# From this many earlier events on, the look-ahead labels have their full weight.
LONG_HISTORY_LENGTH = 50
# The fraction of predictions that are trained without the time of their request, which a caller may not know.
REQUEST_TIME_DROPOUT = 0.5


class Predictions(NamedTuple):
    """Sorted by window and event. Each is made after the event `event_indices_T`, from the tokens up to it."""

    window_indices_T: np.ndarray
    event_indices_T: np.ndarray
    request_buckets_T: np.ndarray


def build_labels(
    windows: SequenceWindows, types: EventTypeVocabulary, config: NetworkConfig
) -> tuple[Predictions, np.ndarray, np.ndarray]:
    """Return the predictions, their label items, and the labels' weights, whose sum is the prediction's weight.

    A causal network predicts after every event that a target follows, and any other only after a window's last. The
    first label is that target. In a long history the exact order says less, so the window's next few targets count
    too, each up to `config.ahead` times as much as the one before.

    If the target is a line of an order, the labels are that line and the order's next ones instead: a uniform sample
    of the rest of the order, because lines are stored shuffled. No label lies beyond the event after the window, for
    which `NeighborReader` could not subtract the sequence's own co-occurrences.
    """
    sequences = windows.sequences
    starts = windows.starts if config.causal else windows.ends - 1
    *predictions, label_ids_TL, weights_TL = _build_labels(
        sequences.item_ids,
        sequences.event_types,
        sequences.real_timestamps,
        sequences.order_starts,
        windows.sequence_starts,
        starts,
        windows.ends,
        types.label_weights,
        types.order_mask,
        float(config.ahead),
        ORDER_LABEL_COUNT if types.has_orders else LOOKAHEAD_LABEL_COUNT if config.ahead else 1,
    )
    return Predictions(*predictions), label_ids_TL, weights_TL


@jit
def _build_labels(
    item_ids: np.ndarray,
    event_types: np.ndarray,
    timestamps: np.ndarray,
    order_starts: np.ndarray,
    sequence_starts: np.ndarray,
    starts: np.ndarray,
    ends: np.ndarray,
    type_weights: np.ndarray,
    is_order_type: np.ndarray,
    ahead: float,
    label_count: int,
) -> tuple[np.ndarray, ...]:
    capacity = 0
    for window in range(len(starts)):
        capacity += ends[window] - starts[window]
    windows_T, events_T, buckets_T = np.empty((3, capacity), np.int64)
    label_ids_TL, weights_TL = (
        np.zeros((capacity, label_count), np.int64),
        np.zeros((capacity, label_count), np.float32),
    )
    count = 0
    for window in range(len(starts)):
        first = count
        for event in range(starts[window], ends[window]):
            if type_weights[event_types[event + 1]] > 0:
                bucket = get_gap_bucket(timestamps[event], timestamps[event + 1], not order_starts[event + 1])
                is_dropped = (
                    bucket != SAME_ORDER and _hash_event(timestamps[event], item_ids[event]) < REQUEST_TIME_DROPOUT
                )
                windows_T[count], events_T[count] = window, event
                buckets_T[count] = UNKNOWN_GAP if is_dropped else bucket
                count += 1
        for target in range(first, count):
            event = events_T[target] + 1
            is_order, type_weight = is_order_type[event_types[event]], type_weights[event_types[event]]
            ratio = 1.0 if is_order else ahead * min((event - sequence_starts[window]) / LONG_HISTORY_LENGTH, 1.0)
            weight, total = 1.0, 0.0
            for label in range(min(label_count, count - target, label_count if is_order else LOOKAHEAD_LABEL_COUNT)):
                if is_order and label and order_starts[event + label]:
                    break
                label_ids_TL[target, label], weights_TL[target, label] = item_ids[events_T[target + label] + 1], weight
                weight, total = weight * ratio, total + weight
            # An order has one prediction from before it and many from within, so the former weighs 1 per label.
            scale = type_weight if is_order and order_starts[event] else type_weight / total
            for label in range(label_count):
                weights_TL[target, label] *= scale
    return windows_T[:count], events_T[:count], buckets_T[:count], label_ids_TL[:count], weights_TL[:count]


@jit
def _hash_event(timestamp: int, item_id: int) -> float:
    """Return a pseudo-random number below 1 that is the same on whichever worker holds the event."""
    bits = (np.uint64(timestamp) + np.uint64(item_id)) * np.uint64(0x9E3779B97F4A7C15)
    return float((bits ^ bits >> np.uint64(32)) * np.uint64(0xBF58476D1CE4E5B9) >> np.uint64(40)) / 2**24
