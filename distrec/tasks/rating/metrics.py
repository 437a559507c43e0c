"""Sections of a rating run's `metrics.json`. They contain no ids and no review text."""

from dataclasses import asdict
from typing import Any

import numpy as np

from distrec.core.distributed import DistributedContext
from distrec.tasks.rating.hyperparameter_search import HyperparameterSearch
from distrec.tasks.rating.label_fusion import LabelFusionConfig
from distrec.tasks.rating.reductions import all_reduce_bincount, all_reduce_mean, all_reduce_sum
from distrec.tasks.rating.terms import AGE
from distrec.tasks.rating.training_data import RatingTrainingData

HISTOGRAM_BINS = 1000


def compute_error_metrics(errors: np.ndarray, distributed: DistributedContext) -> dict[str, float]:
    mse = all_reduce_mean(distributed, errors**2)
    return {"mse": mse, "rmse": mse**0.5, "mae": all_reduce_mean(distributed, np.abs(errors))}


def compute_propensity_metrics(search: HyperparameterSearch, strength: float, has_timestamps: bool) -> dict[str, Any]:
    training_data = search.training_data
    age_labels = training_data.ages.get_period_labels() if has_timestamps else []
    return {
        "source": training_data.propensities.source.name,
        "measure": "unbiased" if search.unbiased else "logged",
        "strength": strength,
        "doubly_robust": search.doubly_robust,
        "effective_sample_size": training_data.compute_effective_sample_size(1.0 if search.doubly_robust else strength),
        "effective_sample_size_at_full_strength": training_data.compute_effective_sample_size(1.0),
        **training_data.propensities.compute_metrics(training_data.layout.indices[AGE], age_labels),
    }


def compute_sentiment_metrics(training_data: RatingTrainingData) -> dict[str, Any]:
    """Metrics over the rated training reviews. `mean_mse` is the MSE of predicting their mean rating."""
    distributed, scale = training_data.distributed, training_data.scale
    rows = training_data.rows[training_data.rows.rated & training_data.rows.scored]
    scores, classes, class_count = (
        rows.scores.astype(np.float64),
        scale.find_nearest_classes(rows.ratings),
        len(scale.classes),
    )
    bins = np.clip((scores - scale.low) / scale.span * HISTOGRAM_BINS, 0, HISTOGRAM_BINS - 1).astype(np.int64)
    cumulative = (
        all_reduce_bincount(distributed, classes * HISTOGRAM_BINS + bins, class_count * HISTOGRAM_BINS)
        .reshape(class_count, HISTOGRAM_BINS)
        .cumsum(1)
    )
    by_rating = []
    for rating, counts, total in zip(
        scale.classes, cumulative, all_reduce_bincount(distributed, classes, class_count, scores), strict=True
    ):
        if counts[-1]:
            bin_indices = np.searchsorted(counts, counts[-1] * np.array([0.25, 0.5, 0.75]))
            quartiles = dict(
                zip(("q1", "median", "q3"), scale.low + (bin_indices + 0.5) / HISTOGRAM_BINS * scale.span, strict=True)
            )
            by_rating.append({"rating": rating, "count": int(counts[-1]), "mean": total / counts[-1], **quartiles})
    return {
        "reviews": int(cumulative[:, -1].sum()),
        "mse": all_reduce_mean(distributed, (scores - rows.ratings) ** 2),
        "mean_mse": all_reduce_mean(distributed, (rows.ratings - all_reduce_mean(distributed, rows.ratings)) ** 2),
        "by_rating": by_rating,
    }


def compute_fusion_metrics(training_data: RatingTrainingData, rule: LabelFusionConfig) -> dict[str, Any]:
    """The fields of `rule`, null where disabled, and the numbers of filled and dropped rows."""
    fused_labels = training_data.get_fused_labels(rule)
    masks = {
        "filled": fused_labels.filled,
        "dropped_reviews": fused_labels.dropped_reviews,
        "dropped_users": fused_labels.dropped_users,
    }
    counts = all_reduce_sum(training_data.distributed, [mask.sum() for mask in masks.values()])
    return asdict(rule) | {name: int(count) for name, count in zip(masks, counts, strict=True)}
