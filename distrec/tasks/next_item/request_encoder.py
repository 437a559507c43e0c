"""Encode live requests as windows, with the orders, event types and times that training gave the same events."""

from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa

from distrec.data.schema.columns import SECOND
from distrec.data.sequences import SequenceWindows, UserSequences
from distrec.tasks.next_item import orders
from distrec.tasks.next_item.event_types import EventTypeVocabulary
from distrec.tasks.next_item.log_profile import TimeProfile

# A request that is this long after the last order of its history asks for the next order, and not for the same one.
ORDER_TIMEOUT = 30 * 60 * SECOND


@dataclass(frozen=True)
class RequestEncoder:
    event_types: EventTypeVocabulary
    times: TimeProfile

    def append_history(
        self, stored: UserSequences, item_ids: np.ndarray, timestamps: np.ndarray, type_names: pa.Array, at: int
    ) -> UserSequences:
        """One user's `stored` events, followed by the entries of a request's history.

        Args:
            stored: The sequence of one user, which may be empty.
            item_ids: The catalog index of each entry.
            timestamps: The time of each entry. One that is 0 takes the time of the next entry, or of the request.
            type_names: The normalized type of each entry, or null for the default type.
            at: The time of the request, or 0 for the default.
        """
        encoded = type_names.dictionary_encode(null_encoding="encode")
        distinct_codes = np.array(
            [self.event_types.encode_request_type(name) for name in encoded.dictionary.to_pylist()], int
        )
        codes = distinct_codes[encoded.indices.to_numpy()]
        is_kept = codes >= 0
        if self.times.has_timestamps:
            timestamps = self._fill_timestamps(timestamps, at, stored.timestamps.max(initial=0))
        offsets = np.array([0, is_kept.sum()])
        added = UserSequences(offsets, item_ids[is_kept], timestamps[is_kept], codes[is_kept].astype(np.uint8))
        added = orders.group_orders(
            added, orders.encode_order_times(added, self.event_types.order_mask[added.event_types])
        )
        joined = UserSequences.concatenate([stored, added])
        return self.event_types.remove_leaking_events(replace(joined, offsets=joined.offsets[[0, -1]]))

    def build_windows(self, sequences: UserSequences, at: np.ndarray, has_history: np.ndarray) -> SequenceWindows:
        """One request per user of `sequences`.

        Args:
            sequences: The users' stored events, followed by any history that was sent.
            at: The time of each request, or 0 for the default: this visit if `has_history`, else the next visit.
            has_history: Whether each user's last event was sent with the request.
        """
        windows = replace(sequences, has_real_times=self.times.has_real_times).to_windows()
        has_events = windows.lengths > 0
        last_times, is_order = np.zeros(len(windows), np.int64), np.zeros(len(windows), bool)
        last_times[has_events] = sequences.timestamps[windows.ends[has_events] - 1]
        is_order[has_events] = self.event_types.order_mask[sequences.event_types[windows.ends[has_events] - 1]]
        default_times = np.where(has_history, last_times, self.times.next_visit_time)
        request_times = np.maximum(np.where(at != 0, self._round_down(at), default_times), last_times)
        is_order_open = has_history & is_order & ((request_times - last_times < ORDER_TIMEOUT) | (last_times == 0))
        return replace(windows, request_times=request_times * self.times.has_real_times, is_order_open=is_order_open)

    def _fill_timestamps(self, timestamps: np.ndarray, at: int, min_time: int) -> np.ndarray:
        """Replace zeros, round to the log's resolution, and make the times non-decreasing from `min_time`."""
        extended = np.append(timestamps, at or self.times.next_visit_time)
        known_indices = np.where(extended != 0, np.arange(len(extended)), len(timestamps))
        filled = extended[np.minimum.accumulate(known_indices[::-1])[::-1]][:-1]
        return np.maximum.accumulate(np.maximum(self._round_down(filled), min_time))

    def _round_down(self, timestamps: np.ndarray) -> np.ndarray:
        return timestamps - timestamps % self.times.resolution
