"""Users' event sequences as a jagged array, and windows over them."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from scipy import sparse

from distrec.core.arrays import NamedArrays, expand_ranges, lengths_to_offsets

_EVENT_COLUMNS = ("item_ids", "timestamps", "event_types", "order_starts")


@dataclass(frozen=True)
class UserSequences:
    """The events of user `u` have the indices `offsets[u]` to `offsets[u + 1]`, oldest first.

    An order is a contiguous run of events with one timestamp, one event type and distinct items. In a log without
    orders, every event is an order of its own.

    Attributes:
        offsets: int64, one per user and one more.
        item_ids: int32 row indices of the catalog.
        timestamps: int64 nanoseconds since 1970, or 0 where unknown.
        event_types: uint8 codes of an `EventTypeVocabulary`.
        order_starts: Whether each event is the first of its order. Defaults to all True.
        has_real_times: False where the timestamps are absent or only encode positions.
    """

    offsets: np.ndarray
    item_ids: np.ndarray
    timestamps: np.ndarray
    event_types: np.ndarray
    order_starts: np.ndarray = None  # type: ignore[assignment]
    has_real_times: bool = True

    def __post_init__(self) -> None:
        if self.order_starts is None:
            object.__setattr__(self, "order_starts", np.ones(len(self.item_ids), bool))

    def __len__(self) -> int:
        return len(self.offsets) - 1

    @classmethod
    def create_empty(cls) -> UserSequences:
        """One user with no events."""
        return cls(np.zeros(2, np.int64), np.zeros(0, np.int32), np.zeros(0, np.int64), np.zeros(0, np.uint8))

    @classmethod
    def from_arrays(cls, arrays: NamedArrays, has_real_times: bool = True) -> UserSequences:
        sequences = cls(
            arrays["offsets"], arrays["items"], arrays["times"], arrays["types"], has_real_times=has_real_times
        )
        return replace(sequences, order_starts=arrays["order_starts"]) if "order_starts" in arrays else sequences

    def to_arrays(self) -> NamedArrays:
        """`order_starts` is omitted where it is all True."""
        arrays = {"offsets": self.offsets, "items": self.item_ids, "times": self.timestamps, "types": self.event_types}
        return arrays | {"order_starts": self.order_starts} if self.has_orders else arrays

    @classmethod
    def concatenate(cls, chunks: Sequence[UserSequences]) -> UserSequences:
        if len(chunks) == 1:
            return chunks[0]
        offsets = lengths_to_offsets(np.concatenate([np.diff(chunk.offsets) for chunk in chunks]))
        columns = {name: np.concatenate([getattr(chunk, name) for chunk in chunks]) for name in _EVENT_COLUMNS}
        return cls(offsets, **columns, has_real_times=all(chunk.has_real_times for chunk in chunks))

    @cached_property
    def has_orders(self) -> bool:
        """Whether any order has more than one event."""
        return not self.order_starts.all()

    @cached_property
    def real_timestamps(self) -> np.ndarray:
        """The timestamps to compute time gaps from: all 0 unless `has_real_times`."""
        return self.timestamps if self.has_real_times else np.zeros_like(self.timestamps)

    @cached_property
    def order_offsets(self) -> np.ndarray:
        """The index of the first event of each order, followed by the event count."""
        return np.flatnonzero(np.append(self.order_starts, True))

    def get_user_indices(self) -> np.ndarray:
        """The user index of each event."""
        return np.repeat(np.arange(len(self)), np.diff(self.offsets))

    def get_order_bounds(self, event_indices: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The start and end indices of the order of each of `event_indices`."""
        if not self.has_orders:
            return event_indices, event_indices + 1
        next_orders = np.searchsorted(self.order_offsets, event_indices, side="right")
        return self.order_offsets[next_orders - 1], self.order_offsets[next_orders]

    def select_events(self, event_indices: np.ndarray, lengths: np.ndarray) -> UserSequences:
        """Sequences of the given `lengths`, made of `event_indices`. Selected orders must be complete."""
        columns = {name: getattr(self, name)[event_indices] for name in _EVENT_COLUMNS}
        return UserSequences(lengths_to_offsets(lengths), **columns, has_real_times=self.has_real_times)

    def select_users(self, user_indices: np.ndarray) -> UserSequences:
        starts, ends = self.offsets[user_indices], self.offsets[user_indices + 1]
        return self.select_events(expand_ranges(starts, ends)[0], ends - starts)

    def filter_events(self, keep_mask: np.ndarray) -> UserSequences:
        """Keep the events in `keep_mask`. Every user is kept, even with no remaining event."""
        filtered = self.select_events(np.flatnonzero(keep_mask), np.diff(lengths_to_offsets(keep_mask)[self.offsets]))
        return replace(filtered, order_starts=np.diff(np.cumsum(self.order_starts)[keep_mask], prepend=0) > 0)

    def to_windows(self) -> SequenceWindows:
        """One window per user, over their whole sequence."""
        return SequenceWindows(self, self.offsets[:-1], self.offsets[:-1], self.offsets[1:])

    def get_prefix_windows(self, event_indices: np.ndarray) -> SequenceWindows:
        """For each of `event_indices`, the request that predicts it: its user's earlier events, at its time."""
        starts = self.offsets[np.searchsorted(self.offsets, event_indices, side="right") - 1]
        request_times, is_order_open = self.real_timestamps[event_indices], ~self.order_starts[event_indices]
        return SequenceWindows(self, starts, starts, event_indices, request_times, is_order_open)


@dataclass(frozen=True)
class SequenceWindows:
    """Ranges of events, each within one user's sequence. A window is the input of one request.

    Attributes:
        sequences: The events that the indices refer to.
        sequence_starts: The index of the first event of each window's sequence.
        starts: The index of each window's first event.
        ends: The index after each window's last event.
        request_times: int64 nanoseconds since 1970, or 0 (the default) where unknown.
        is_order_open: Whether the request continues the window's last order, as for a cart. Defaults to all False.
    """

    sequences: UserSequences
    sequence_starts: np.ndarray
    starts: np.ndarray
    ends: np.ndarray
    request_times: np.ndarray = None  # type: ignore[assignment]
    is_order_open: np.ndarray = None  # type: ignore[assignment]

    def __post_init__(self) -> None:
        for name, dtype in (("request_times", np.int64), ("is_order_open", bool)):
            if getattr(self, name) is None:
                object.__setattr__(self, name, np.zeros(len(self.ends), dtype))

    def __len__(self) -> int:
        return len(self.ends)

    def __getitem__(self, index: np.ndarray | slice) -> SequenceWindows:
        columns = (self.sequence_starts, self.starts, self.ends, self.request_times, self.is_order_open)
        return SequenceWindows(self.sequences, *(column[index] for column in columns))

    def take_last(self, max_length: int) -> SequenceWindows:
        return replace(self, starts=np.maximum(self.starts, self.ends - max_length))

    def drop_request_times(self) -> SequenceWindows:
        return replace(self, request_times=np.zeros_like(self.request_times))

    def get_label_windows(self) -> SequenceWindows:
        """The labels of held-out requests: the events from each window's end to the end of that event's order."""
        label_ends = self.sequences.get_order_bounds(self.ends)[1]
        return SequenceWindows(self.sequences, self.sequence_starts, self.ends, label_ends)

    @property
    def lengths(self) -> np.ndarray:
        return self.ends - self.starts

    @cached_property
    def _token_indices(self) -> tuple[np.ndarray, np.ndarray]:
        return expand_ranges(self.starts, self.ends)

    @property
    def event_indices(self) -> np.ndarray:
        """The event index of each token. The tokens are the events of all windows, concatenated."""
        return self._token_indices[0]

    @property
    def window_indices(self) -> np.ndarray:
        """The window index of each token."""
        return self._token_indices[1]

    @property
    def item_ids(self) -> np.ndarray:
        """The item of each token."""
        return self.sequences.item_ids[self.event_indices]

    @property
    def item_keys(self) -> np.ndarray:
        """An int64 per token that is equal for tokens of the same window and item."""
        return self.window_indices.astype(np.int64) << 32 | self.item_ids

    def build_recency_weights(self, decay_rate: float, item_count: int) -> sparse.csr_array:
        """One row per window, in which a token has the weight `decay_rate ** (the number of later tokens)`."""
        ages = self.ends[self.window_indices] - 1 - self.event_indices
        weights = np.float32(decay_rate) ** ages.astype(np.float32)
        offsets = lengths_to_offsets(self.lengths).astype(np.int32)
        return sparse.csr_array((weights, self.item_ids, offsets), (len(self), item_count))
