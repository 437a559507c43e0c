"""The interface of every next-item model. Axes: B windows, V items, D embedding dimension."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from distrec.config.next_item import GraphConfig, NetworkConfig
from distrec.core.distributed import DistributedContext
from distrec.data.sequences import SequenceWindows
from distrec.tasks.next_item.event_types import EventTypeVocabulary
from distrec.tasks.next_item.item_features import ItemFeatures
from distrec.tasks.next_item.statistics import ItemStatistics

# From non-empty windows to float32 scores of every item as the next one.
Scorer = Callable[[SequenceWindows], Tensor]


@dataclass(frozen=True)
class ModelConfig:
    """All that a model is built from."""

    network: NetworkConfig
    graph: GraphConfig
    features: ItemFeatures
    types: EventTypeVocabulary
    precision: str = "auto"


@dataclass(frozen=True)
class DotProductScorer:
    """A `Scorer` whose scores are the inner products of a query per window and an embedding per item."""

    encode_queries: Callable[[SequenceWindows], Tensor]
    item_embeddings_VD: Tensor

    def __call__(self, windows: SequenceWindows) -> Tensor:
        return self.encode_queries(windows) @ self.item_embeddings_VD.T


class NextItemModel(nn.Module):
    """A model that scores items. One with trainable weights is a `SequenceEncoder`."""

    statistics: ItemStatistics

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.config = config

    def set_statistics(self, statistics: ItemStatistics) -> None:
        """Set the popularity and the graph. They change between the scored fit and the refit."""
        self.statistics = statistics

    def create_scorer(self) -> Scorer:
        """Return a scorer for the current weights, with all that does not depend on the window precomputed."""
        raise NotImplementedError

    def get_normalized_item_embeddings(self) -> Tensor:
        """Return a unit vector per item, such that similar items have similar vectors. Zeros if the model has none."""
        return torch.zeros(self.config.features.item_count, 1)

    def compute_score_contributions(self, windows: SequenceWindows, items_BK: np.ndarray) -> dict[str, np.ndarray]:
        """Return each named component's signed fraction of the scores of `items_BK`, or 0 for an empty window."""
        return {}

    def compute_extra_metrics(self, windows: SequenceWindows, distributed: DistributedContext) -> dict[str, Any]:
        """Return the model's own entries of `metrics.json`. Each worker passes its validation `windows`."""
        return {}
