"""The reranker's candidates and features, by feature group. Axes: B requests, C candidates, F and R features."""

from collections.abc import Sequence
from typing import ClassVar, NamedTuple, Protocol

import torch
from torch import Tensor

from distrec.core.devices import to_device
from distrec.inference.filters import ScoreEntries
from distrec.tasks.next_item.model import NextItemModel
from distrec.tasks.next_item.reranker.base_features import BaseFeatures
from distrec.tasks.next_item.reranker.context import CandidateItems, RequestContext
from distrec.tasks.next_item.reranker.ease_features import OrderFeatures, UserEaseFeatures
from distrec.tasks.next_item.reranker.own_item_features import OwnItemFeatures
from distrec.tasks.next_item.reranker.request_features import compute_request_features


class FeatureGroup(Protocol):
    feature_names: ClassVar[tuple[str, ...]]

    def __init__(self, model: NextItemModel, device: torch.device) -> None: ...

    def compute_boosts(self, context: RequestContext, candidate_count: int) -> list[ScoreEntries]:
        """What retrieval adds to the model's scores, so that the best `candidate_count` include this group's items."""
        ...

    def extract_features(self, context: RequestContext, candidates: CandidateItems) -> list[Tensor]:
        """Tensors on the device that concatenate to `feature_names` along their third axis."""
        ...


# The keys are stored in a model's manifest.
FEATURE_GROUPS: dict[str, type[FeatureGroup]] = {
    "base": BaseFeatures,
    "own_items": OwnItemFeatures,
    "user_ease": UserEaseFeatures,
    "orders": OrderFeatures,
}


class RerankerFeatures(NamedTuple):
    candidate_BCF: Tensor
    request_BR: Tensor


def list_feature_names(group_names: Sequence[str]) -> list[str]:
    return [name for group_name in group_names for name in FEATURE_GROUPS[group_name].feature_names]


class FeatureExtractor:
    """Sparse counts are collated on the calling thread, and everything dense is computed on `device`."""

    def __init__(self, model: NextItemModel, group_names: Sequence[str], device: torch.device) -> None:
        self.group_names, self.device = tuple(group_names), device
        self.groups = [FEATURE_GROUPS[name](model, device) for name in group_names]

    def compute_boosts(self, context: RequestContext, candidate_count: int) -> tuple[ScoreEntries, ...]:
        return tuple(boost for group in self.groups for boost in group.compute_boosts(context, candidate_count))

    def extract_features(self, context: RequestContext, candidates: CandidateItems) -> RerankerFeatures:
        features = [tensor for group in self.groups for tensor in group.extract_features(context, candidates)]
        return RerankerFeatures(torch.cat(features, dim=2), to_device(compute_request_features(context), self.device))
