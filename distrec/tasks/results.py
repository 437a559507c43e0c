"""The output of a task's training."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np


@dataclass(frozen=True)
class TrainingResult:
    """Aggregate and per-row metrics. Runs on one split have the same rows, which allows paired comparisons.

    Attributes:
        metrics: The content of `metrics.json`.
        primary_metric: The name of the metric in `metric_values`.
        metric_values: That metric for each row of the last held-out split.
        user_indices: The index of each row's user.
        without_reranker: The result that `rerank=false` would have given, if `rerank` was true.
        reference_values: After fine-tuning, the `metric_values` of the `baseline` and of the `current` model.
    """

    metrics: dict[str, Any]
    primary_metric: str
    metric_values: np.ndarray
    user_indices: np.ndarray
    without_reranker: TrainingResult | None = None
    reference_values: dict[str, np.ndarray] = field(default_factory=dict)
