"""Baselines without gradient training. Each scores by a sparse row per request plus one score per item."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
import torch
from scipy import sparse
from torch import Tensor

from distrec.data.sequences import SequenceWindows
from distrec.tasks.model_registry import get_model_spec
from distrec.tasks.next_item.ease import EaseScorer, Profiles
from distrec.tasks.next_item.model import NextItemModel
from distrec.tasks.next_item.own_items import (
    compute_order_ages,
    compute_recency_weights,
    compute_repeat_scores,
    sum_by_item,
)

type SparseEncoder = Callable[[SequenceWindows], sparse.csr_array]


@dataclass(frozen=True)
class SparseScorer:
    """A scorer whose scores are `encode_queries(windows) + item_scores`. No row has an item twice."""

    encode_queries: SparseEncoder
    item_scores: np.ndarray

    def __call__(self, windows: SequenceWindows) -> Tensor:
        return torch.from_numpy(self.encode_queries(windows).toarray() + self.item_scores)


def create_baseline(name: str, model: NextItemModel) -> NextItemModel:
    """The baseline `name`, with the configuration and the statistics of `model`."""
    baseline: NextItemModel = get_model_spec(name).create_model(model.config)
    baseline.set_statistics(model.statistics)
    return baseline


class PopularBaseline(NextItemModel):
    """The items with the most events. In the subclasses, popularity only breaks ties."""

    POPULARITY_WEIGHT = 1.0

    @property
    def item_count(self) -> int:
        return self.config.features.item_count

    def create_scorer(self) -> SparseScorer:
        return SparseScorer(self.create_encoder(), self.compute_item_scores())

    def create_encoder(self) -> SparseEncoder:
        return lambda windows: sparse.csr_array((len(windows), self.item_count), dtype=np.float32)

    def compute_item_scores(self) -> np.ndarray:
        return self.POPULARITY_WEIGHT * np.log1p(self.statistics.popularity.popularity, dtype=np.float32)


class TrendingBaseline(PopularBaseline):
    """The items with the most events, with a half-life of 30 days."""

    def compute_item_scores(self) -> np.ndarray:
        return self.POPULARITY_WEIGHT * self.statistics.popularity.decayed_popularity


class RepeatBaseline(TrendingBaseline):
    """The user's own items, by their number of events weighted by recency. The trend breaks ties."""

    POPULARITY_WEIGHT = 2e-5

    def create_encoder(self) -> SparseEncoder:
        return lambda windows: compute_repeat_scores(windows, self.config.types, self.item_count)


class RecentBaseline(TrendingBaseline):
    """The user's own items, the latest first. The trend breaks ties."""

    POPULARITY_WEIGHT = 1e-4

    def create_encoder(self) -> SparseEncoder:
        def encode_queries(windows: SequenceWindows) -> sparse.csr_array:
            ages, is_positive = compute_order_ages(windows, self.config.types)
            tokens = np.flatnonzero(is_positive)[::-1]
            latest_tokens = tokens[np.unique(windows.item_keys[tokens], return_index=True)[1]]
            scores = np.zeros(len(ages), np.float32)
            scores[latest_tokens] = 20 - np.log1p(ages[latest_tokens])
            return sum_by_item(windows, scores, self.item_count)

        return encode_queries


class PairsBaseline(PopularBaseline):
    """The items that other users have near the latest events of the history."""

    POPULARITY_WEIGHT, DECAY_RATE, FORWARD_WEIGHT = 0.01, 0.7, 0.7

    def create_encoder(self) -> SparseEncoder:
        similarities, length = self.compute_similarities(), self.config.network.window
        return lambda windows: (
            compute_recency_weights(windows.take_last(length), self.config.types, self.DECAY_RATE, self.item_count)
            @ similarities
        )

    def compute_similarities(self) -> sparse.csr_array:
        graph = self.statistics.graph
        return graph.to_csr(np.sqrt(self.FORWARD_WEIGHT * graph.forward + (1 - self.FORWARD_WEIGHT) * graph.backward))


class ItemKnnBaseline(PairsBaseline):
    """Item-based nearest neighbors: the cosine between two items' users, along the edges of the item graph."""

    POPULARITY_WEIGHT, DECAY_RATE, SHRINKAGE = 1e-5, 0.8, 10.0

    def compute_similarities(self) -> sparse.csr_array:
        graph, user_counts_V2 = self.statistics.graph, self.statistics.relations.user_counts_V2
        assert user_counts_V2 is not None
        similarities, norms = graph.to_csr(graph.user_counts), np.sqrt(user_counts_V2[:, 0])
        similarities.data /= (
            np.repeat(norms, np.diff(similarities.indptr)) * norms[similarities.indices] + self.SHRINKAGE
        )
        return similarities


class EaseBaseline(PopularBaseline):
    """EASE over the user's items, or for a cart, EASE fitted on orders over the cart's items."""

    POPULARITY_WEIGHT = 1e-6

    def create_encoder(self) -> SparseEncoder:
        relations, vocabulary = self.statistics.relations, self.config.types
        user_scorer, order_scorer = (
            EaseScorer(ease, self.item_count, torch.device("cpu")) if ease else None
            for ease in (relations.user_ease, relations.order_ease)
        )
        assert user_scorer is not None

        def encode_queries(windows: SequenceWindows) -> sparse.csr_array:
            profiles = Profiles.from_csr(compute_repeat_scores(windows, vocabulary, self.item_count), 0)
            scores_BH = user_scorer.score_profiles([profiles])[0].numpy()
            if order_scorer and windows.is_order_open.any():
                carts = windows[windows.is_order_open]
                carts = replace(carts, starts=carts.sequences.get_order_bounds(carts.ends - 1)[0])
                profiles = Profiles.from_csr(compute_repeat_scores(carts, vocabulary, self.item_count), 0)
                scores_BH[windows.is_order_open] = order_scorer.score_profiles([profiles])[0].numpy()
            items = np.tile(user_scorer.items_H.numpy().astype(np.int32), len(windows))
            offsets = np.arange(len(windows) + 1, dtype=np.int32) * scores_BH.shape[1]
            return sparse.csr_array((scores_BH.ravel(), items, offsets), (len(windows), self.item_count))

        return encode_queries
