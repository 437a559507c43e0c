"""Assign events to the training, validation and test splits. No split divides an order."""

from typing import NamedTuple

import numpy as np

from distrec.core.arrays import lengths_to_offsets
from distrec.data import ids
from distrec.data.sequences import UserSequences
from distrec.data.splits import TRAIN

# The most scored requests per user and split, so that a few active users do not decide a metric.
MAX_REQUESTS_PER_USER, MAX_REQUESTS_PER_SESSION = 10, 100


class SequenceSplit(NamedTuple):
    """Per-event arrays. A user's training events precede all their other events.

    Attributes:
        split_ids: uint8 `TRAIN`, `VALIDATION` or `TEST`.
        is_scored: Whether the event is the first label of a request of the primary task.
        is_cart_target: Whether the event is the first label of a cart completion request.
    """

    split_ids: np.ndarray
    is_scored: np.ndarray
    is_cart_target: np.ndarray


def split_leave_last_out(sequences: UserSequences, is_target: np.ndarray, held_out_count: int) -> np.ndarray:
    """The split ids that hold out each user's last `held_out_count` target orders, if the user has at least three."""
    user_indices = sequences.get_user_indices()
    is_target_order = is_target & sequences.order_starts
    cumulative_targets = lengths_to_offsets(is_target_order)
    later_target_counts = cumulative_targets[sequences.offsets[1:]][user_indices] - cumulative_targets[1:]
    cumulative_orders = lengths_to_offsets(sequences.order_starts)
    earlier_order_counts = cumulative_orders[:-1] - cumulative_orders[sequences.offsets[user_indices]]
    is_first_held_out = is_target_order & (later_target_counts == held_out_count - 1)
    is_split_user = np.zeros(len(sequences), bool)
    is_split_user[user_indices[is_first_held_out & (earlier_order_counts + held_out_count >= 3)]] = True
    return (np.clip(held_out_count - later_target_counts, 0, None) * is_split_user[user_indices]).astype(np.uint8)


def split_by_time(sequences: UserSequences, split_timestamps: list[int]) -> np.ndarray:
    """The split ids under which validation starts at `split_timestamps[0]`, and the test at `split_timestamps[1]`."""
    return np.searchsorted(split_timestamps, sequences.timestamps, side="right").astype(np.uint8)


def split_by_session(
    sequences: UserSequences, user_seeds: np.ndarray, fraction: float, held_out_count: int
) -> np.ndarray:
    """The split ids that put all events of about `fraction` of the users in each of `held_out_count` splits."""
    quantiles = ids.splitmix64(ids.splitmix64(user_seeds) + 1) / 2**63
    split_ids = np.clip(held_out_count - quantiles // fraction, 0, None).astype(np.uint8)
    return np.repeat(split_ids, np.diff(sequences.offsets))


def select_next_order_targets(
    sequences: UserSequences, split_ids: np.ndarray, is_target: np.ndarray, max_per_user: int
) -> np.ndarray:
    """The index of the first event of each held-out target order that follows an earlier event of its user."""
    is_eligible = is_target & sequences.order_starts & (split_ids > TRAIN)
    is_eligible[sequences.offsets[:-1][np.diff(sequences.offsets) > 0]] = False
    return _subsample_per_user(sequences, split_ids, np.flatnonzero(is_eligible), max_per_user)


def select_cart_targets(sequences: UserSequences, split_ids: np.ndarray, is_target: np.ndarray) -> np.ndarray:
    """A pseudo-random event index inside each held-out target order of several lines. The lines before are the cart."""
    starts = sequences.order_offsets[:-1]
    starts = starts[(np.diff(sequences.order_offsets) > 1) & is_target[starts] & (split_ids[starts] > TRAIN)]
    starts = _subsample_per_user(sequences, split_ids, starts, MAX_REQUESTS_PER_USER)
    line_counts = sequences.get_order_bounds(starts)[1] - starts
    return starts + 1 + ids.splitmix64(sequences.timestamps[starts] ^ sequences.item_ids[starts]) % (line_counts - 1)


def _subsample_per_user(
    sequences: UserSequences, split_ids: np.ndarray, event_indices: np.ndarray, max_count: int
) -> np.ndarray:
    """At most `max_count` pseudo-random elements of the ascending `event_indices` for each user and split."""
    user_indices = np.searchsorted(sequences.offsets, event_indices, side="right")
    group_keys = user_indices * 3 + split_ids[event_indices]
    ranks = np.arange(len(event_indices)) - np.searchsorted(group_keys, group_keys)
    hashes = ids.splitmix64(sequences.timestamps[event_indices] + ranks)
    return np.sort(event_indices[np.lexsort([hashes, group_keys])][ranks < max_count])
