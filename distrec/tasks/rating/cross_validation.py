"""Aggregation of the results of `split.by=folds`."""

from typing import Any

import numpy as np

from distrec.data.splits import HELD_OUT_SPLITS
from distrec.tasks.results import TrainingResult


def average_folds(runs: list[TrainingResult], saved_fold: TrainingResult) -> TrainingResult:
    """Average the errors and sum the counts of `runs`. All other metrics are those of `saved_fold`."""

    def aggregate_metrics(folds: list[dict[str, Any]]) -> dict[str, Any]:
        return {
            split_name: {
                name: sum(fold[split_name][name] for fold in folds)
                if isinstance(value, int)
                else float(np.mean([fold[split_name][name] for fold in folds]))
                for name, value in folds[0][split_name].items()
            }
            for split_name in HELD_OUT_SPLITS
            if split_name in folds[0]
        }

    folds = [run.metrics for run in runs]
    metrics: dict[str, Any] = saved_fold.metrics | aggregate_metrics(folds) | {"protocol": "five-fold"}
    metrics["baseline"] = saved_fold.metrics["baseline"] | aggregate_metrics([fold["baseline"] for fold in folds])
    metrics["folds"] = [
        {split_name: fold[split_name] for split_name in HELD_OUT_SPLITS if split_name in fold} for fold in folds
    ]
    values, users = (np.concatenate([getattr(run, name) for run in runs]) for name in ("metric_values", "user_indices"))
    return TrainingResult(metrics, saved_fold.primary_metric, values, users)
