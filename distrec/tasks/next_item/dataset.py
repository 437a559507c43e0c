"""The prepared form of next-item data: shards of user sequences, with encoded ids and assigned splits."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from distrec.core import arrays, storage
from distrec.data import ids, splits
from distrec.data.sequences import SequenceWindows, UserSequences
from distrec.tasks.next_item.event_types import EventTypeVocabulary
from distrec.tasks.next_item.log_profile import EvaluationTask, LogProfile
from distrec.tasks.next_item.splitting import SequenceSplit

# The stored arrays of a shard that a saved model omits.
_TRAINING_KEYS = ("split_ids", "is_scored", "is_cart_target", "max_training_events")


@dataclass(frozen=True)
class SequenceShard:
    """Whole users, with their split.

    Attributes:
        sequences: The users' events.
        split: The split of each event.
        max_training_events: Per user, how many of the latest events are trained on and counted: 0 for a crawler.
        user_hashes: The hash of each user's id.
    """

    sequences: UserSequences
    split: SequenceSplit
    max_training_events: np.ndarray
    user_hashes: np.ndarray

    @classmethod
    def from_arrays(cls, stored: arrays.NamedArrays, has_real_times: bool) -> SequenceShard:
        split = SequenceSplit(stored["split_ids"], stored["is_scored"], stored["is_cart_target"])
        sequences = UserSequences.from_arrays(stored, has_real_times)
        return cls(sequences, split, stored["max_training_events"], stored["user.hash"])

    def to_arrays(self) -> arrays.NamedArrays:
        columns = (self.split.split_ids, self.split.is_scored, self.split.is_cart_target, self.max_training_events)
        training_arrays = dict(zip(_TRAINING_KEYS, columns, strict=True))
        return self.sequences.to_arrays() | training_arrays | {"user.hash": self.user_hashes}

    @classmethod
    def concatenate(cls, shards: Sequence[SequenceShard]) -> SequenceShard:
        return cls(
            UserSequences.concatenate([shard.sequences for shard in shards]),
            SequenceSplit(*map(np.concatenate, zip(*(shard.split for shard in shards), strict=True))),
            np.concatenate([shard.max_training_events for shard in shards]),
            np.concatenate([shard.user_hashes for shard in shards]),
        )

    def select_users(self, user_indices: np.ndarray) -> SequenceShard:
        if len(user_indices) == len(self.sequences):
            return self
        starts, ends = self.sequences.offsets[user_indices], self.sequences.offsets[user_indices + 1]
        event_indices = arrays.expand_ranges(starts, ends)[0]
        return SequenceShard(
            self.sequences.select_events(event_indices, ends - starts),
            SequenceSplit(*(column[event_indices] for column in self.split)),
            self.max_training_events[user_indices],
            self.user_hashes[user_indices],
        )

    def get_training_windows(self, include_held_out: bool) -> SequenceWindows:
        """One window per user over their latest training events, or over their latest events for the refit."""
        offsets = self.sequences.offsets
        is_training = self.split.split_ids == splits.TRAIN
        lengths = np.diff(offsets if include_held_out else arrays.lengths_to_offsets(is_training)[offsets])
        ends = offsets[:-1] + lengths * (self.max_training_events > 0)
        starts = np.maximum(offsets[:-1], ends - self.max_training_events)
        is_capped = starts > offsets[:-1]
        starts[is_capped] = self.sequences.get_order_bounds(starts[is_capped])[0]
        return SequenceWindows(self.sequences, offsets[:-1], starts, ends)

    def get_requests(self, split_id: int, user_fraction: float = 1.0) -> SequenceWindows:
        """The requests of the primary task in a held-out split, for about `user_fraction` of the users."""
        return self._select_requests(self.split.is_scored, split_id, user_fraction)

    def get_cart_requests(self, split_id: int, user_fraction: float = 1.0) -> SequenceWindows:
        """Requests for the rest of a held-out order, given a random part of it and the user's earlier events."""
        return self._select_requests(self.split.is_cart_target, split_id, user_fraction)

    def get_reranker_requests(self, split_id: int | list[int], user_fraction: float = 1.0) -> SequenceWindows:
        """Both of the above in event order. About half of the carts come without their user's earlier events."""
        event_mask = self.split.is_scored | self.split.is_cart_target
        return drop_history_of_some_carts(self._select_requests(event_mask, split_id, user_fraction))

    def is_user_sampled(self, user_indices: np.ndarray, user_fraction: float) -> np.ndarray:
        """Whether each user is in a sample of `user_fraction` of all users. Smaller samples are subsets of larger."""
        return ids.splitmix64(self.user_hashes[user_indices]) >> 31 < user_fraction * 2**32

    def _select_requests(
        self, event_mask: np.ndarray, split_id: int | list[int], user_fraction: float
    ) -> SequenceWindows:
        event_indices = np.flatnonzero(event_mask & np.isin(self.split.split_ids, split_id))
        user_indices = np.searchsorted(self.sequences.offsets, event_indices, side="right") - 1
        return self.sequences.get_prefix_windows(event_indices[self.is_user_sampled(user_indices, user_fraction)])


@dataclass(frozen=True)
class SequenceDataset:
    """The location and the totals of the prepared shards.

    Attributes:
        directory: The directory of the shard files.
        cache_key: A hash of everything that the shards depend on.
        shard_ids: The shards that have users.
        profile: The meaning of the events.
        split_method: The value of `split.by` that was applied, which is never `auto`.
        target_counts: `train` and `all` count training targets, and `validation` and `test` scored requests.
            `labels` counts the labels of validation, and `repeats` those whose item is in the request's history.
    """

    directory: str
    cache_key: str
    shard_ids: list[int]
    profile: LogProfile
    split_method: str
    target_counts: dict[str, int]

    @property
    def event_types(self) -> EventTypeVocabulary:
        return self.profile.event_types

    @property
    def task(self) -> EvaluationTask:
        return self.profile.task

    def read_shard(self, shard_id: int) -> SequenceShard:
        stored = arrays.read_arrays(get_shard_uri(self.directory, shard_id))
        return SequenceShard.from_arrays(stored, self.profile.times.has_real_times)

    def read_users(self, shard_id: int) -> arrays.NamedArrays:
        """The arrays of a shard that a saved model stores: user ids and whole sequences."""
        stored = arrays.read_arrays(get_shard_uri(self.directory, shard_id))
        return {key: array for key, array in stored.items() if key not in _TRAINING_KEYS}


def get_training_target_indices(training_windows: SequenceWindows, event_types: EventTypeVocabulary) -> np.ndarray:
    """The indices of the events that training predicts: the targets that are not the first event of their window."""
    starts, ends = training_windows.starts, training_windows.ends
    event_indices = arrays.expand_ranges(np.minimum(starts + 1, ends), ends)[0]
    return event_indices[event_types.is_target(training_windows.sequences)[event_indices]]


def drop_history_of_some_carts(requests: SequenceWindows) -> SequenceWindows:
    """Cut about half of the requests for an open order down to its lines."""
    sequences = requests.sequences
    hashes = ids.splitmix64(sequences.timestamps[requests.ends] ^ sequences.item_ids[requests.ends - 1])
    is_anonymous = requests.is_order_open & (hashes % 2 == 0)
    starts = np.where(is_anonymous, sequences.get_order_bounds(requests.ends)[0], requests.starts)
    return replace(requests, sequence_starts=starts, starts=starts)


def find_repeated_labels(requests: SequenceWindows) -> np.ndarray:
    """Per label of `requests`, whether its item occurs in its request's window."""
    return np.isin(requests.get_label_windows().item_keys, requests.item_keys)


def get_shard_uri(directory: str, shard_id: int) -> str:
    return storage.join(directory, f"{shard_id:05}.safetensors")
