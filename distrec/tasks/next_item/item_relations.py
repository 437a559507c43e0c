"""Statistics of which items go together and which are repeated, from a bounded sample of the users."""

from dataclasses import dataclass, replace

import numpy as np

from distrec.config.next_item import EaseConfig
from distrec.core import arrays
from distrec.data.sequences import SequenceWindows
from distrec.tasks.next_item.dataset import SequenceDataset
from distrec.tasks.next_item.ease import EaseWeights, accumulate_gram_matrix
from distrec.tasks.next_item.own_items import sum_by_item

# Users are hashed to shards, so the first shards are a random sample.
MAX_SHARD_COUNT = 8


@dataclass(frozen=True)
class ItemRelations:
    """Each attribute is None in a saved model that does not use it.

    Attributes:
        user_counts_V2: Per item, the users with a positive event on it, and those with more than one.
        user_ease: EASE fitted on each user's set of items.
        order_ease: EASE fitted on each order's set of items, in a log with orders.
    """

    user_counts_V2: np.ndarray | None = None
    user_ease: EaseWeights | None = None
    order_ease: EaseWeights | None = None

    @classmethod
    def from_arrays(cls, stored: arrays.NamedArrays) -> ItemRelations:
        user_ease, order_ease = (
            EaseWeights.from_arrays(arrays.select_prefix(key, stored)) for key in ("user_ease", "order_ease")
        )
        return cls(stored.get("user_counts"), user_ease, order_ease)

    def to_arrays(self) -> arrays.NamedArrays:
        stored = {} if self.user_counts_V2 is None else {"user_counts": self.user_counts_V2}
        for key, ease in (("user_ease", self.user_ease), ("order_ease", self.order_ease)):
            stored |= arrays.add_prefix(key, ease.to_arrays()) if ease else {}
        return stored

    def drop_ease(self) -> ItemRelations:
        return replace(self, user_ease=None, order_ease=None)


def write_item_relations(
    dataset: SequenceDataset, include_held_out: bool, popularity: np.ndarray, config: EaseConfig, uri: str
) -> None:
    """Compute `ItemRelations` in one task, with EASE over the `config.items` most popular items."""
    item_count, vocabulary = len(popularity), dataset.event_types
    items_H = np.sort(np.argsort(-popularity, kind="stable")[: min(config.items, np.count_nonzero(popularity))])
    user_counts_V2 = np.zeros((item_count, 2), np.float32)
    gram_matrices = [np.zeros((len(items_H), len(items_H)), np.float32) for _ in range(1 + vocabulary.has_orders)]
    for shard_id in dataset.shard_ids[:MAX_SHARD_COUNT]:
        users = dataset.read_shard(shard_id).get_training_windows(include_held_out)
        is_positive = ~vocabulary.is_negative(users.sequences)
        counts = [sum_by_item(users, is_positive[users.event_indices], item_count)]
        for column in range(2):
            user_counts_V2[:, column] += np.bincount(counts[0].indices, counts[0].data > column, item_count)
        if vocabulary.has_orders:
            orders = _get_order_windows(users)
            counts.append(sum_by_item(orders, is_positive[orders.event_indices], item_count))
        for matrix, gram_HH in zip(counts, gram_matrices, strict=True):
            modeled = matrix[:, items_H].sorted_indices()
            accumulate_gram_matrix(modeled.indptr, modeled.indices, gram_HH)
    eases = (EaseWeights.from_gram_matrix(items_H, gram_HH, config.penalty) for gram_HH in gram_matrices)
    arrays.write_arrays(uri, ItemRelations(user_counts_V2, *eases).to_arrays())


def _get_order_windows(users: SequenceWindows) -> SequenceWindows:
    """One window for each order of `users` that has several lines."""
    sequences = users.sequences
    starts, ends = sequences.get_order_bounds(users.event_indices[sequences.order_starts[users.event_indices]])
    return SequenceWindows(sequences, starts, starts, ends)[ends - starts > 1]
