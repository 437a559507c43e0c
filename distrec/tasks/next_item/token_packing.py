"""Kernels that split windows into one segment per view, and pack the segments into rows.

Segment `window * K + view` has the tokens `offsets[segment]` to `offsets[segment + 1]`, in the window's order.
"""

import numpy as np

from distrec.core.jit import jit
from distrec.tasks.next_item.bias_partition import POPULAR, WHOLE
from distrec.tasks.next_item.time_gaps import get_gap_bucket


@jit
def split_segments(
    starts: np.ndarray, ends: np.ndarray, views: np.ndarray, view_starts: np.ndarray, first_view: int, view_count: int
) -> tuple[np.ndarray, np.ndarray]:
    """Return each token's event, and the segments' offsets. A window's bias views begin at `views[view_starts]`."""
    event_count = 0
    for window in range(len(starts)):
        event_count += ends[window] - starts[window]
    token_events = np.empty(event_count * ((first_view == WHOLE) + (first_view + view_count > POPULAR)), np.int64)
    offsets, count = np.zeros(len(starts) * view_count + 1, np.int64), 0
    for window in range(len(starts)):
        for view in range(first_view, first_view + view_count):
            for event in range(starts[window], ends[window]):
                if view == WHOLE or views[view_starts[window] + event - starts[window]] == view:
                    token_events[count] = event
                    count += 1
            offsets[window * view_count + view - first_view + 1] = count
    return token_events, offsets


@jit
def pack_tokens(
    token_events: np.ndarray,
    offsets: np.ndarray,
    sequence_starts: np.ndarray,
    ends: np.ndarray,
    view_count: int,
    min_width: int,
    item_ids: np.ndarray,
    event_types: np.ndarray,
    timestamps: np.ndarray,
    order_starts: np.ndarray,
) -> tuple[np.ndarray, np.ndarray]:
    """Return each token's slot, and the first five fields of a `SequenceBatch` as one array.

    A token at or after its window's end is a label: it takes no slot, and gets -1.
    """
    lengths, width = np.empty(len(offsets) - 1, np.int64), min_width
    for segment in range(len(lengths)):
        length = offsets[segment + 1] - offsets[segment]
        lengths[segment] = length - (length and token_events[offsets[segment + 1] - 1] >= ends[segment // view_count])
        width = max(width, lengths[segment])
    first_slots, row_count = _assign_slots(lengths, width)

    slots, fields = np.empty(len(token_events), np.int64), np.zeros((5, row_count * width), np.int64)
    for segment in range(len(lengths)):
        for position in range(offsets[segment + 1] - offsets[segment]):
            token = offsets[segment] + position
            slot, event = first_slots[segment] + position, token_events[token]
            slots[token] = slot if position < lengths[segment] else -1
            if position < lengths[segment]:
                fields[0, slot], fields[1, slot] = item_ids[event], event_types[event]
                if event > sequence_starts[segment // view_count]:
                    fields[2, slot] = get_gap_bucket(timestamps[event - 1], timestamps[event], not order_starts[event])
                fields[3, slot], fields[4, slot] = position, segment + 1
    return slots, fields.reshape(5, row_count, width)


@jit
def _assign_slots(lengths: np.ndarray, width: int) -> tuple[np.ndarray, int]:
    """First-fit decreasing. Returns each segment's first slot, and the number of rows."""
    # A linked list of the segments of each length.
    heads, successors = np.zeros(width + 1, np.int64), np.empty(len(lengths), np.int64)
    for segment in range(len(lengths)):
        successors[segment], heads[lengths[segment]] = heads[lengths[segment]], segment + 1
    first_slots, used, row_count = np.zeros(len(lengths), np.int64), np.zeros(len(lengths), np.int64), 1
    for length in range(width, 0, -1):
        row, segment = 0, heads[length] - 1
        while segment >= 0:
            while used[row] + length > width:
                row += 1
            first_slots[segment] = row * width + used[row]
            used[row] += length
            row_count, segment = max(row_count, row + 1), successors[segment] - 1
    return first_slots, row_count


@jit
def locate_predictions(
    window_indices: np.ndarray,
    event_indices: np.ndarray,
    request_buckets: np.ndarray,
    group_offsets: np.ndarray,
    token_events: np.ndarray,
    offsets: np.ndarray,
    slots: np.ndarray,
    view_count: int,
) -> tuple[np.ndarray, np.ndarray]:
    """Return `last_tokens_TGK` and `request_buckets_TG` of a `SequenceBatch`."""
    group_count, group_size = len(group_offsets) - 1, 1
    for group in range(group_count):
        group_size = max(group_size, group_offsets[group + 1] - group_offsets[group])
    last_tokens_TGK = np.zeros((group_size, group_count, view_count), np.int64)
    buckets_TG, cursors = np.zeros((group_size, group_count), np.int64), offsets.copy()
    for group in range(group_count):
        for index in range(group_offsets[group + 1] - group_offsets[group]):
            prediction = group_offsets[group] + index
            buckets_TG[index, group] = request_buckets[prediction]
            for view in range(view_count):
                segment = window_indices[prediction] * view_count + view
                token = cursors[segment]
                while token < offsets[segment + 1] and token_events[token] <= event_indices[prediction]:
                    token += 1
                cursors[segment] = token
                if token > offsets[segment]:
                    last_tokens_TGK[index, group, view] = slots[token - 1] + 1
    return last_tokens_TGK, buckets_TG
