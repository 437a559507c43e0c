"""Group events into orders. An order is a set, so its stored form does not depend on the order of its lines."""

from dataclasses import replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from distrec.data import ids
from distrec.data.sequences import UserSequences

# The order key of an event that is not part of an order.
NO_ORDER = -1


def encode_order_ids(order_ids: pa.ChunkedArray) -> np.ndarray:
    """An integer key per order id, or `NO_ORDER` for null. Keys of numeric ids are in numeric order."""
    encoded = order_ids.combine_chunks().dictionary_encode()
    distinct = pa.table({"length": pc.binary_length(encoded.dictionary), "id": encoded.dictionary})
    ranks = np.argsort(pc.sort_indices(distinct, [("length", "ascending"), ("id", "ascending")]).to_numpy())
    return np.append(ranks, NO_ORDER)[encoded.indices.fill_null(-1).to_numpy()]


def encode_order_times(sequences: UserSequences, is_order_line: np.ndarray) -> np.ndarray:
    """Order keys under which the events in `is_order_line` that have equal timestamps form one order."""
    is_new_time = np.ones(len(is_order_line), bool)
    is_new_time[1:] = sequences.timestamps[1:] != sequences.timestamps[:-1]
    return np.where(is_order_line, np.cumsum(is_new_time), NO_ORDER)


def group_orders(sequences: UserSequences, order_keys: np.ndarray, sort_by_key: bool = False) -> UserSequences:
    """Make one order of each user's events that have the same key and event type.

    An order takes the position and timestamp of its first line, and keeps one line per item. Its lines are sorted by
    a hash of the item and of the order's set of items, so that their positions carry no information.

    Args:
        sequences: Events in time order.
        order_keys: A non-negative integer per event, or `NO_ORDER`.
        sort_by_key: Sort orders that have equal timestamps by key and event type, instead of by their first lines.
    """
    is_line = order_keys != NO_ORDER
    if not is_line.any():
        return sequences
    user_indices, item_ids, event_types = sequences.get_user_indices(), sequences.item_ids, sequences.event_types
    group_keys = np.where(is_line, order_keys, -1 - np.arange(len(is_line)))
    lines = np.lexsort([item_ids, event_types, group_keys, user_indices])
    is_first = _mark_changes(user_indices[lines], group_keys[lines], event_types[lines])
    first_events = np.minimum.reduceat(lines, np.flatnonzero(is_first))
    is_distinct = is_first | _mark_changes(item_ids[lines])
    lines, is_first = lines[is_distinct], is_first[is_distinct]

    order_indices, item_hashes = np.cumsum(is_first) - 1, ids.splitmix64(item_ids[lines].astype(np.int64))
    set_hashes = np.bitwise_xor.reduceat(item_hashes, np.flatnonzero(is_first))
    line_hashes = ids.splitmix64(item_hashes + 1 ^ set_hashes[order_indices])
    time_groups = np.cumsum(_mark_changes(user_indices, sequences.timestamps))
    # Under one key, the types with higher codes come last, so a return follows its purchase.
    tie_breakers = [event_types * is_line, order_keys] if sort_by_key else []
    order_ranks = np.argsort(np.lexsort([first_events, *(key[first_events] for key in (*tie_breakers, time_groups))]))
    permutation = np.lexsort([line_hashes, order_ranks[order_indices]])
    order_indices = order_indices[permutation]
    grouped = sequences.select_events(lines[permutation], np.bincount(user_indices[lines], minlength=len(sequences)))
    timestamps = sequences.timestamps[first_events[order_indices]]
    return replace(grouped, timestamps=timestamps, order_starts=_mark_changes(order_indices))


def _mark_changes(*columns: np.ndarray) -> np.ndarray:
    """Whether each row differs from the previous one in any of `columns`. The first row does."""
    return np.append(True, np.any([column[1:] != column[:-1] for column in columns], axis=0))
