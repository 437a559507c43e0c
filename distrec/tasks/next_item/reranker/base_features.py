"""Features from the item graph, item attributes, trends and the model's embeddings, over the latest events.

Axes: B requests, N tokens, C candidates, V items, D embedding dimension, F features.
"""

from typing import ClassVar

import numpy as np
import torch
import torch.nn.functional as F
from scipy import sparse
from torch import Tensor

from distrec.core.arrays import lengths_to_offsets
from distrec.core.devices import to_device
from distrec.data.sequences import SequenceWindows
from distrec.inference.filters import ScoreEntries
from distrec.inference.retrieval import multiply_gathered
from distrec.tasks.next_item.item_features import compute_tf_idf, divide_rows
from distrec.tasks.next_item.model import NextItemModel
from distrec.tasks.next_item.own_items import compute_order_ages, compute_recency_weights
from distrec.tasks.next_item.reranker.context import CandidateItems, RequestContext
from distrec.tasks.next_item.reranker.group_features import GroupTransitions
from distrec.tasks.next_item.reranker.history_features import accumulate_edge_features, compute_similarity_features

RECENT_EVENT_COUNT = 50
# An event's weight is a rate to the power of its age in orders: only the last order, the recent ones, nearly all.
DECAY_RATES = (0.0, 0.6, 0.95)
TREND_DAYS = (3, 14, 45, 120, 365)
EDGE_KINDS = ("next", "after", "before", "cosine", "transition", "edge", "same_day")
SIMILARITY_KINDS = ("categories", "brand", "title", "neighborhood")
GROUP_KINDS = ("categories", "brand")
NEIGHBOR_COUNT = 24
# Given for the candidate and for the history's last item.
ITEM_FEATURES = ("popularity", "same_day_rate", *(f"{group}_popularity" for group in GROUP_KINDS), "age")
# The latest events whose embeddings are compared with a candidate's one by one.
COMPARED_EVENT_COUNT = 10
# These are transformed by log(1 + x).
_COUNT_FEATURES = (
    *(f"{kind}_{rate}" for rate in DECAY_RATES for kind in EDGE_KINDS),
    *(f"{kind}_{rate}" for kind in (*SIMILARITY_KINDS, "target_events", "other_events") for rate in DECAY_RATES),
    *(f"trend_{days}" for days in TREND_DAYS),
    *ITEM_FEATURES,
    *(f"last_item_{name}" for name in ITEM_FEATURES),
    "history_length",
    "history_popularity",
)
BASE_FEATURE_NAMES = (
    *_COUNT_FEATURES,
    *(f"{group}_lift_{rate}" for rate in DECAY_RATES[:2] for group in GROUP_KINDS),
    *(f"{kind}_{rate}" for kind in ("embedding", "neighbor_embedding") for rate in DECAY_RATES),
    "second_last_embedding",
    "nearest_embedding",
    "last_two_similarity",
    "history_coherence",
    "max_score",
    "score",
)
COLUMNS = {name: column for column, name in enumerate(BASE_FEATURE_NAMES)}

# The retrieval boost reads fewer events, and only the words that few items have.
BOOST_EVENT_COUNT = 6
BOOST_MAX_ITEMS_PER_WORD = 128
BOOST_FORWARD_WEIGHT, BOOST_BACKWARD_WEIGHT, BOOST_TITLE_WEIGHT = 0.7, 0.3, 3.0

_DECAY_WEIGHTS = np.power(DECAY_RATES, np.arange(RECENT_EVENT_COUNT)[:, None]).astype(np.float32)


class BaseFeatures:
    """The feature group that every reranker has. Its features come first."""

    feature_names: ClassVar[tuple[str, ...]] = BASE_FEATURE_NAMES

    def __init__(self, model: NextItemModel, device: torch.device) -> None:
        graph, items, self.device = model.statistics.graph, model.config.features, device
        self.event_counts = model.statistics.popularity.popularity.astype(np.float32)
        after = graph.to_csr(graph.forward)
        self.edges = (after.indptr, after.indices)

        def to_csr(values: np.ndarray) -> sparse.csr_array:
            return sparse.csr_array((values, after.indices, after.indptr), after.shape)

        forward, backward, adjacent, same_day = (
            values[: after.nnz]
            for values in (graph.forward, graph.backward, graph.adjacent_counts, graph.same_day_counts)
        )
        norms, both = np.sqrt(self.event_counts + 1), to_csr(forward + backward)
        cosine = 5 * both.data / (np.repeat(norms, np.diff(after.indptr)) * norms[after.indices])
        transition = 5 * divide_rows(both, both.sum(axis=1) + 1).data
        self.edge_values = np.stack(
            [adjacent, forward, backward, cosine, transition, np.ones_like(cosine), same_day], 1
        )
        self.boost_edges = to_csr(BOOST_FORWARD_WEIGHT * forward + BOOST_BACKWARD_WEIGHT * backward)

        self.groups = [
            GroupTransitions(attributes, self.boost_edges, self.event_counts)
            for attributes in (items.categories, items.brands)
        ]
        same_day_rates = to_csr(same_day).sum(axis=1) / (self.event_counts + 2)
        group_counts = (group.popularity for group in self.groups)
        self.item_features_VF = np.stack([self.event_counts, same_day_rates, *group_counts], axis=1)

        embeddings_VD = model.get_normalized_item_embeddings().to(device, torch.float32)
        neighbor_sums_VD = self._sum_embeddings(embeddings_VD, after.indices, after.indptr, cosine)
        self.embeddings = (embeddings_VD, F.normalize(neighbor_sums_VD))
        neighborhoods = graph.to_csr(cosine, NEIGHBOR_COUNT)
        neighborhoods = divide_rows(neighborhoods, np.sqrt(neighborhoods.power(2).sum(axis=1)))
        words = compute_tf_idf(items.words)
        self.similarity_matrices = (compute_tf_idf(items.categories), items.brands, words, neighborhoods)
        self.rare_words = words[:, items.words.sum(axis=0) <= BOOST_MAX_ITEMS_PER_WORD]
        self.items_by_word = self.rare_words.T.tocsr() * np.float32(BOOST_TITLE_WEIGHT)

    def compute_boosts(self, context: RequestContext, candidate_count: int) -> list[ScoreEntries]:
        """Boost the neighbors of the latest items, and the items with similar titles."""
        latest = compute_recency_weights(
            context.windows.take_last(BOOST_EVENT_COUNT), context.vocabulary, DECAY_RATES[1], len(self.event_counts)
        )
        neighbors = latest @ self.boost_edges
        neighbors.data = np.log1p(neighbors.data)
        boosts = [neighbors, latest @ self.rare_words @ self.items_by_word] if self.rare_words.nnz else [neighbors]
        return [ScoreEntries.from_csr(boost) for boost in boosts]

    def extract_features(self, context: RequestContext, candidates: CandidateItems) -> list[Tensor]:
        recent, items_BC = context.windows.take_last(RECENT_EVENT_COUNT), candidates.items
        ages_N, is_positive_N = compute_order_ages(recent, context.vocabulary)
        weights_NF = _DECAY_WEIGHTS[ages_N] * is_positive_N[:, None]
        items_N, offsets = recent.item_ids, lengths_to_offsets(recent.lengths)
        history = (items_N, offsets, weights_NF, items_BC)
        counts_BCF = np.zeros((*items_BC.shape, len(_COUNT_FEATURES)), np.float32)

        def get_columns(first_name: str) -> np.ndarray:
            return counts_BCF[:, :, COLUMNS[first_name] :]

        is_input_only_N = recent.sequences.event_types[recent.event_indices] >= context.vocabulary.target_type_count
        own_columns_N = np.where(is_input_only_N, COLUMNS["other_events_0.0"], COLUMNS["target_events_0.0"])
        accumulate_edge_features(*history, *self.edges, self.edge_values, own_columns_N, counts_BCF)
        for name, matrix in zip(SIMILARITY_KINDS, self.similarity_matrices, strict=True):
            if matrix.nnz:
                attributes = (matrix.indptr, matrix.indices, matrix.data, matrix.shape[1])
                compute_similarity_features(*history, *attributes, get_columns(f"{name}_0.0"))

        popularity, days = context.popularity, context.days
        popularity.count_recent_events(items_BC, days, np.array(TREND_DAYS), get_columns(f"trend_{TREND_DAYS[0]}"))
        for name, items in (("popularity", items_BC), ("last_item_popularity", items_N[offsets[1:, None] - 1])):
            get_columns(name)[:, :, : len(ITEM_FEATURES) - 1] = self.item_features_VF[items]
            get_columns(name)[:, :, len(ITEM_FEATURES) - 1] = np.maximum(
                days[:, None] - popularity.first_days[items], 0
            )
        total_weights_B = np.add.reduceat(weights_NF[:, -1], offsets[:-1]).clip(1e-6)
        popularity_B = np.add.reduceat(weights_NF[:, -1] * self.event_counts[items_N], offsets[:-1]) / total_weights_B
        get_columns("history_length")[:, :, 0] = context.windows.lengths[:, None]
        get_columns("history_popularity")[:, :, 0] = popularity_B[:, None]

        lifts = [group.compute_lifts(items_N, offsets, weights_NF[:, :2], items_BC) for group in self.groups]
        return [
            to_device(counts_BCF, self.device).add_(1).log_(),
            to_device(np.stack(lifts, axis=3), self.device).flatten(2).log_(),
            *self._compute_embedding_features(recent, candidates.items_BC, weights_NF, total_weights_B),
            candidates.max_log_probabilities_B[:, None, None].expand(*items_BC.shape, 1),
            candidates.log_probabilities_BC[:, :, None],
        ]

    def _compute_embedding_features(
        self, windows: SequenceWindows, items_BC: Tensor, weights_NF: np.ndarray, total_weights_B: np.ndarray
    ) -> list[Tensor]:
        """The cosines of the candidates' embeddings to the history's, and of the history's to one another."""
        embeddings_VD, neighbor_embeddings_VD = self.embeddings
        rate_count = len(DECAY_RATES)
        offsets = lengths_to_offsets(np.tile(windows.lengths, rate_count))
        bags = (np.tile(windows.item_ids, rate_count), offsets, weights_NF.T.ravel())
        sums_BDF, neighbor_sums_BDF = (
            self._sum_embeddings(table_VD, *bags).unflatten(0, (rate_count, -1)).movedim(0, 2)
            for table_VD in self.embeddings
        )
        latest_events = np.maximum(windows.ends[:, None] - 1 - np.arange(COMPARED_EVENT_COUNT), windows.starts[:, None])
        latest_BDF = F.embedding(to_device(windows.sequences.item_ids[latest_events], self.device), embeddings_VD).mT
        cosines_BCF = multiply_gathered(embeddings_VD, items_BC, torch.cat([F.normalize(sums_BDF), latest_BDF], dim=2))
        to_sums_BCF, to_events_BCF = cosines_BCF.split([rate_count, COMPARED_EVENT_COUNT], dim=2)
        last_two_B = (latest_BDF[:, :, 0] * latest_BDF[:, :, 1]).sum(1)
        coherence_B = sums_BDF[:, :, -1].norm(dim=1) / to_device(total_weights_B, self.device)
        return [
            to_sums_BCF,
            multiply_gathered(neighbor_embeddings_VD, items_BC, F.normalize(neighbor_sums_BDF)),
            to_events_BCF[:, :, 1:2],
            to_events_BCF.amax(2, keepdim=True),
            torch.stack([last_two_B, coherence_B], dim=1)[:, None].expand(*items_BC.shape, 2),
        ]

    def _sum_embeddings(self, table_VD: Tensor, items: np.ndarray, offsets: np.ndarray, weights: np.ndarray) -> Tensor:
        items_N, offsets_B, weights_N = (
            to_device(array, self.device) for array in (items, offsets[:-1].astype(items.dtype), weights)
        )
        return F.embedding_bag(items_N, table_VD, offsets_B, mode="sum", per_sample_weights=weights_N)
