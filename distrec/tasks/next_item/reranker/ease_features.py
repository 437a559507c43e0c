"""Candidates and features from EASE and from trends.

Axes: P profiles, B requests, C candidates, H modeled items, F features.
"""

from functools import lru_cache
from typing import ClassVar

import numpy as np
import torch
from torch import Tensor

from distrec.core.devices import to_device
from distrec.inference.filters import ScoreEntries
from distrec.inference.top_k import select_top_k
from distrec.tasks.next_item.ease import EaseScorer, EaseWeights, Profiles
from distrec.tasks.next_item.model import NextItemModel
from distrec.tasks.next_item.reranker.context import FORCED_BOOST, CandidateItems, RequestContext

# The most candidates that come from one EASE profile, and from the trend, as fractions of all.
EASE_FRACTION, TREND_FRACTION = 0.25, 0.15
TREND_DAYS = (7, 28)


class UserEaseFeatures:
    """The feature group of EASE fitted on users, for all of a user's items and for them weighted by recency."""

    feature_names: ClassVar[tuple[str, ...]] = tuple(
        f"user_ease_{profile}{scale}" for profile in ("all", "recent") for scale in ("", "_relative")
    )

    def __init__(self, model: NextItemModel, device: torch.device) -> None:
        ease = self.get_weights(model)
        assert ease is not None
        self.items = ease.items_H
        self.scorer = EaseScorer(ease, model.config.features.item_count, device)

    def get_weights(self, model: NextItemModel) -> EaseWeights | None:
        return model.statistics.relations.user_ease

    def build_profiles(self, context: RequestContext) -> list[Profiles]:
        """The profiles to score. The last one also gives candidates."""
        return [Profiles.from_csr(context.repeat_scores, exponent) for exponent in (0, 0.5)]

    def compute_boosts(self, context: RequestContext, candidate_count: int) -> list[ScoreEntries]:
        scores_BK, columns_BK = select_top_k(self._get_scores(context)[-1], round(EASE_FRACTION * candidate_count))
        return [_force_candidates(self.scorer.items_H[columns_BK], scores_BK > 0)]

    def extract_features(self, context: RequestContext, candidates: CandidateItems) -> list[Tensor]:
        scores_PBH = self._get_scores(context)
        scores_PBC = self.scorer.gather_scores(scores_PBH, candidates.items_BC)
        relative_PBC = scores_PBC / (scores_PBH.abs().amax(2, keepdim=True) + 1e-4)
        return [torch.stack([(50 * scores_PBC).asinh(), relative_PBC], dim=1).flatten(0, 1).movedim(0, 2)]

    def _get_scores(self, context: RequestContext) -> Tensor:
        key = self.feature_names[0]
        if key not in context.ease_scores:
            context.ease_scores[key] = self.scorer.score_profiles(self.build_profiles(context))
        return context.ease_scores[key]


class OrderFeatures(UserEaseFeatures):
    """The feature group of a log with orders: EASE fitted on orders, and each item's fraction of the latest events."""

    feature_names: ClassVar[tuple[str, ...]] = (
        *(f"order_ease_{profile}{scale}" for profile in ("recent", "last") for scale in ("", "_relative")),
        *(f"trend_share_{days}" for days in TREND_DAYS),
    )

    def __init__(self, model: NextItemModel, device: torch.device) -> None:
        super().__init__(model, device)
        self.popularity = model.statistics.popularity
        self._get_trend = lru_cache(maxsize=1024)(self._compute_trend)

    def get_weights(self, model: NextItemModel) -> EaseWeights | None:
        return model.statistics.relations.order_ease

    def build_profiles(self, context: RequestContext) -> list[Profiles]:
        ages, is_positive = context.order_ages
        windows, is_last = context.windows, (ages == 0) & is_positive
        lengths = np.bincount(windows.window_indices[is_last], minlength=len(windows))
        last_orders = Profiles(lengths, windows.item_ids[is_last], np.ones(lengths.sum(), np.float32))
        return [Profiles.from_csr(context.repeat_scores, 0.5), last_orders]

    def compute_boosts(self, context: RequestContext, candidate_count: int) -> list[ScoreEntries]:
        fractions_BK, columns_BK = select_top_k(
            self._get_trend_fractions(context).sum(0), round(TREND_FRACTION * candidate_count)
        )
        trending = _force_candidates(self.scorer.items_H[columns_BK], fractions_BK > 0)
        return [*super().compute_boosts(context, candidate_count), trending]

    def extract_features(self, context: RequestContext, candidates: CandidateItems) -> list[Tensor]:
        fractions_BCF = self.scorer.gather_scores(self._get_trend_fractions(context), candidates.items_BC).movedim(0, 2)
        return [*super().extract_features(context, candidates), fractions_BCF.log1p_()]

    def _get_trend_fractions(self, context: RequestContext) -> Tensor:
        if "trend" not in context.ease_scores:
            fractions_FBH = np.stack([self._get_trend(day) for day in context.days.tolist()], axis=1)
            context.ease_scores["trend"] = to_device(fractions_FBH, self.scorer.device)
        return context.ease_scores["trend"]

    def _compute_trend(self, day: int) -> np.ndarray:
        """Each modeled item's events in `TREND_DAYS` before `day`, relative to the mean item's."""
        counts = np.zeros((1, len(self.items), len(TREND_DAYS)), np.float32)
        self.popularity.count_recent_events(self.items[None], np.array([day]), np.array(TREND_DAYS), counts)
        return np.ascontiguousarray((counts[0] / (counts[0].mean(axis=0) + np.float32(0.1))).T)


def _force_candidates(items_BK: Tensor, mask_BK: Tensor) -> ScoreEntries:
    rows_BK = torch.arange(len(items_BK), device=items_BK.device)[:, None].expand_as(items_BK)
    return ScoreEntries(rows_BK.flatten(), items_BK.flatten(), FORCED_BOOST * mask_BK.flatten())
