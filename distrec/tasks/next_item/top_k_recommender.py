"""The one path from requests to top-k items: retrieval, filters and reranking.

Axes: B requests, C candidates, K ranks, V items.
"""

import copy
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

import numpy as np
import torch
from scipy import sparse

from distrec.core.devices import to_device
from distrec.data.sequences import SequenceWindows
from distrec.inference.batching import GPU_BATCH_SIZE, MAX_BATCH_SIZE, get_batch_size
from distrec.inference.filters import RetrievalFilters, ScoreEntries
from distrec.inference.ivf_index import IvfParameters, IvfRetriever
from distrec.inference.retrieval import (
    ExactRetriever,
    PrecomputedRetriever,
    Retriever,
    SoftmaxNormalizer,
    SparseRetriever,
)
from distrec.inference.top_k import RecommendOptions, TopKResult, select_top_k
from distrec.tasks.next_item.baselines.counting import SparseScorer
from distrec.tasks.next_item.model import DotProductScorer, NextItemModel
from distrec.tasks.next_item.reranker.context import CandidateItems, RequestContext
from distrec.tasks.next_item.reranker.features import FeatureExtractor, RerankerFeatures
from distrec.tasks.next_item.reranker.network import Reranker, assign_folds


class TopKRecommender:
    """Recommends with a model's current weights, on the model's device.

    Args:
        model: Gives the scores.
        reranker: Rescores the best candidates.
        ivf_parameters: The index of the model's item embeddings. A GPU ignores it, as its exact scan is faster.
    """

    encode_queries: Callable[[SequenceWindows], Any]
    retriever: Retriever[Any]

    def __init__(
        self, model: NextItemModel, reranker: Reranker | None = None, ivf_parameters: IvfParameters | None = None
    ) -> None:
        self.model, self.out_of_fold = model, False
        self.log_popularity = np.log1p(model.statistics.popularity.popularity, dtype=np.float32)
        self.item_count, self.batch_size = len(self.log_popularity), MAX_BATCH_SIZE
        match scorer := model.create_scorer():
            case DotProductScorer():
                embeddings_VD, self.encode_queries = scorer.item_embeddings_VD, scorer.encode_queries
                if embeddings_VD.device.type != "cpu":
                    self.batch_size, ivf_parameters = GPU_BATCH_SIZE, None
                self.retriever = (
                    IvfRetriever(embeddings_VD, ivf_parameters) if ivf_parameters else ExactRetriever(embeddings_VD)
                )
            case SparseScorer():
                self.encode_queries, self.retriever = scorer.encode_queries, SparseRetriever(scorer.item_scores)
            case _:
                self.encode_queries, self.batch_size = scorer, get_batch_size(self.item_count)
                self.retriever = PrecomputedRetriever(self.item_count, torch.device("cpu"))
        self.device = self.retriever.device
        self.reranker = reranker and reranker.to(self.device)
        self._feature_extractors: dict[tuple[str, ...], FeatureExtractor] = {}

    def with_reranker(self, reranker: Reranker | None, out_of_fold: bool = False) -> TopKRecommender:
        """A recommender that shares this one's index and feature tables.

        With `out_of_fold`, a request is scored by the member of `reranker` that was not fitted on its user.
        """
        recommender = copy.copy(self)
        recommender.reranker, recommender.out_of_fold = reranker and reranker.to(self.device), out_of_fold
        return recommender

    @torch.inference_mode()
    def recommend_top_k(self, windows: SequenceWindows, k: int, options: RecommendOptions) -> TopKResult:
        """The best `k` items for each window. An empty window gets the trending items."""
        k, is_empty = min(k, self.item_count), windows.lengths == 0
        groups = [(is_empty, self._recommend_trending)] + [
            (rows & ~is_empty, partial(self._rerank_top_k, reranker) if reranker else self._retrieve_top_k)
            for rows, reranker in self._group_by_reranker(windows)
        ]
        result = TopKResult(np.empty((len(windows), k), np.int64), np.empty((len(windows), k), np.float32))
        for rows, function in groups:
            if rows.any():
                partial_result = function(windows[rows], k, options)
                result.items[rows], result.scores[rows] = partial_result.items, partial_result.scores
        return result

    @torch.inference_mode()
    def score_items(self, windows: SequenceWindows, items: np.ndarray, options: RecommendOptions) -> np.ndarray:
        """The scores of one row of `items` per non-empty window, whether or not they would be recommended."""
        queries, items_BK = self.encode_queries(windows), to_device(items, self.device)
        if self.reranker is None:
            return self.retriever.score_items(queries, items_BK).cpu().numpy()
        filters = RetrievalFilters(self._build_filters(windows, options).exclusions)
        normalizer = self.retriever.retrieve_top_k(queries, 1, filters, normalize=True).normalizer
        features = self._get_feature_extractor(self.reranker.feature_groups).extract_features(
            self._create_context(windows, options), self._score_candidates(queries, items, normalizer)
        )
        scores = np.empty(items.shape, np.float32)
        for rows, reranker in self._group_by_reranker(windows):
            assert reranker is not None
            scores[rows] = reranker.score_candidates(features).cpu().numpy()[rows]
        return scores

    @torch.no_grad()
    def retrieve_candidates(
        self,
        windows: SequenceWindows,
        feature_groups: Sequence[str],
        k: int,
        candidate_count: int,
        options: RecommendOptions,
    ) -> tuple[TopKResult, RerankerFeatures]:
        """The best `k` items by boosted score for non-empty `windows`, and features of the first `candidate_count`."""
        extractor, context = self._get_feature_extractor(feature_groups), self._create_context(windows, options)
        queries = self.encode_queries(windows)
        filters = self._build_filters(windows, options)
        filters = replace(filters, boosts=extractor.compute_boosts(context, candidate_count))
        items_BK, scores_BK, normalizer = self.retriever.retrieve_top_k(queries, k, filters, normalize=True)
        # The sparse features need the candidates on the host.
        retrieved = TopKResult.from_tensors(items_BK, scores_BK)
        items = np.ascontiguousarray(retrieved.items[:, :candidate_count])
        return retrieved, extractor.extract_features(context, self._score_candidates(queries, items, normalizer))

    def _group_by_reranker(self, windows: SequenceWindows) -> list[tuple[np.ndarray, Reranker | None]]:
        """Masks that partition `windows`, each with the reranker of its requests."""
        if self.reranker and self.reranker.cart:
            return [(~windows.is_order_open, self.reranker), (windows.is_order_open, self.reranker.cart)]
        return [(np.ones(len(windows), bool), self.reranker)]

    def _retrieve_top_k(self, windows: SequenceWindows, k: int, options: RecommendOptions) -> TopKResult:
        filters = self._build_filters(windows, options)
        return TopKResult.from_tensors(*self.retriever.retrieve_top_k(self.encode_queries(windows), k, filters)[:2])

    def _recommend_trending(self, windows: SequenceWindows, k: int, options: RecommendOptions) -> TopKResult:
        """One row, which applies to all of the empty `windows`."""
        queries = sparse.csr_array((1, self.item_count), dtype=np.float32)
        filters = self._build_filters(windows[:1], options)
        return TopKResult.from_tensors(*self._trending_retriever.retrieve_top_k(queries, k, filters)[:2])

    def _rerank_top_k(
        self, reranker: Reranker, windows: SequenceWindows, k: int, options: RecommendOptions
    ) -> TopKResult:
        """Ranks beyond the candidates follow in retrieval order, so a larger `k` only extends a list."""
        count = min(reranker.candidate_count, self.item_count)
        retrieved, features = self.retrieve_candidates(windows, reranker.feature_groups, max(k, count), count, options)
        items_BK, retrieval_scores_BK = (to_device(array, self.device) for array in (retrieved.items, retrieved.scores))
        allowed_BK = retrieval_scores_BK > -torch.inf

        folds_B = to_device(assign_folds(windows), self.device) if self.out_of_fold else None
        scores_BK = reranker.score_candidates(features, folds_B)
        scores_BK = reranker.calibrate_new_items(scores_BK, features.candidate_BCF, allowed_BK[:, :count])
        if options.novelty:
            scores_BK -= to_device(options.novelty * self.log_popularity[retrieved.items[:, :count]], self.device)
        if k > count:
            shifts_B1 = scores_BK.amin(1, True) - 1 - retrieval_scores_BK[:, count - 1, None].nan_to_num(neginf=0)
            scores_BK = torch.cat([scores_BK, retrieval_scores_BK[:, count:] + shifts_B1], dim=1)
        scores_BK, columns_BK = select_top_k(scores_BK.masked_fill_(~allowed_BK, -torch.inf), k)
        return TopKResult.from_tensors(items_BK.gather(1, columns_BK), scores_BK)

    def _score_candidates(
        self, queries: Any, items: np.ndarray, normalizer: SoftmaxNormalizer | None
    ) -> CandidateItems:
        assert normalizer is not None
        items_BC = to_device(items, self.device)
        log_probabilities_BC = self.retriever.score_items(queries, items_BC) - normalizer.log_sums_B[:, None]
        return CandidateItems(items, items_BC, log_probabilities_BC, normalizer.max_scores_B - normalizer.log_sums_B)

    def _build_filters(self, windows: SequenceWindows, options: RecommendOptions) -> RetrievalFilters:
        filters = options.build_filters(windows)
        if not options.exclude_seen and (is_blocked := self.model.config.types.get_blocked_mask(windows)).any():
            blocked = ScoreEntries.from_exclusions(windows.window_indices[is_blocked], windows.item_ids[is_blocked])
            filters = replace(filters, exclusions=(blocked,))
        if options.novelty:
            filters = replace(filters, bias_V=torch.from_numpy(-options.novelty * self.log_popularity))
        return filters

    def _create_context(self, windows: SequenceWindows, options: RecommendOptions) -> RequestContext:
        return RequestContext(windows, self.model.config.types, self.model.statistics.popularity, options.point_in_time)

    def _get_feature_extractor(self, feature_groups: Sequence[str]) -> FeatureExtractor:
        key = tuple(feature_groups)
        if key not in self._feature_extractors:
            self._feature_extractors[key] = FeatureExtractor(self.model, key, self.device)
        return self._feature_extractors[key]

    @cached_property
    def _trending_retriever(self) -> SparseRetriever:
        return SparseRetriever(self.model.statistics.popularity.decayed_popularity)
