"""Propensities from any source, their calibration metrics, and inverse propensity (IPS) weights."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from distrec.core.distributed import DistributedContext
from distrec.tasks.rating.item_age import AGE_PERIOD_COUNT, UNKNOWN_RELEASE_TIME, ItemAges
from distrec.tasks.rating.propensity import PropensityEstimator
from distrec.tasks.rating.rating_columns import RatingColumns
from distrec.tasks.rating.reductions import all_reduce_bincount, all_reduce_mean, all_reduce_sum
from distrec.tasks.rating.scale import RatingScale

SUPPLIED, SAMPLE, NONE = "supplied", "sample", "none"
CALIBRATION_BINS = 10


@dataclass(frozen=True)
class PropensitySource:
    # `dynamic`, `static`, `supplied`, `sample` or `none`.
    name: str
    # For the source `sample`: the ratings of randomly exposed items.
    sample: np.ndarray | None = None


class PropensityModel:
    """Propensities for the training rows and for held-out rows."""

    def __init__(
        self,
        source: PropensitySource,
        rows: RatingColumns,
        user_count: int,
        ages: ItemAges,
        scale: RatingScale,
        distributed: DistributedContext,
    ) -> None:
        self.source, self.distributed, self.scale = source, distributed, scale
        self.estimator = None
        if source.name in ("dynamic", "static"):
            self.estimator = PropensityEstimator(rows, user_count, ages, source.name == "dynamic", distributed)
            self.cell_count = float(self.estimator.cell_counts.sum())
            self.training_propensities = self.estimator.get_training_propensities()
            return
        rater_count, count = all_reduce_sum(distributed, [len(np.unique(rows.users)), len(rows)])
        self.cell_count = float(rater_count * np.sum(ages.release_times != UNKNOWN_RELEASE_TIME))
        self.mean_propensity = count / self.cell_count
        if source.sample is not None:
            # Naive Bayes: p(observed | r) = p(r | observed) p(observed) / p(r).
            class_count = len(scale.classes)
            observed = (
                all_reduce_bincount(distributed, scale.find_nearest_classes(rows.ratings[rows.rated]), class_count) + 1
            )
            sampled = np.bincount(scale.find_nearest_classes(source.sample), minlength=class_count) + 1
            self.by_class = np.minimum(
                self.mean_propensity * (observed / observed.sum()) / (sampled / sampled.sum()), 1
            )
        elif source.name == SUPPLIED:
            self.mean_propensity = 1 / all_reduce_mean(
                distributed, 1 / rows.propensities[rows.rated].astype(np.float64)
            )
        self.training_propensities = self.get_propensities(rows)

    def get_propensities(self, rows: RatingColumns) -> np.ndarray:
        """A row without the rating or the supplied propensity that the source needs gets `mean_propensity`."""
        if self.estimator is not None:
            return self.estimator.estimate_propensities(rows)
        if self.source.name == SAMPLE:
            return np.where(
                rows.rated, self.by_class[self.scale.find_nearest_classes(rows.ratings)], self.mean_propensity
            )
        if self.source.name == SUPPLIED:
            return np.nan_to_num(rows.propensities.astype(np.float64), nan=self.mean_propensity)
        return np.full(len(rows), self.mean_propensity)

    def compute_metrics(self, periods: np.ndarray, labels: list[str]) -> dict[str, Any]:
        """`calibration` is the sum of uncalibrated 1/p divided by the number of cells at risk. Ideally it is 1.

        It is omitted for supplied propensities with timestamps, whose period length, and so cell count, is unknown.
        """
        distributed = self.distributed
        raw = self.estimator.uncalibrated if self.estimator else self.training_propensities
        count, inverse = all_reduce_sum(distributed, [len(raw), np.sum(1 / raw)])
        ratings, sums = (
            all_reduce_bincount(distributed, periods, AGE_PERIOD_COUNT, each)
            for each in (None, self.training_propensities)
        )
        calibration = {
            "cells": int(self.cell_count),
            "calibration": inverse / self.cell_count,
            "by_estimate": self._compute_calibration_bins(),
        }
        return {
            "ratings": int(count),
            **({} if self.source.name == SUPPLIED and labels else calibration),
            "by_age": [
                {"label": label, "ratings": int(ratings[period]), "propensity": sums[period] / ratings[period]}
                for period, label in enumerate(labels)
                if ratings[period]
            ],
        }

    def _compute_calibration_bins(self) -> list[dict[str, float]]:
        """For each decile of the ratings: the estimated propensity, and the observed fraction of rated cells."""
        if self.estimator is None:
            return []
        estimator = self.estimator
        ratings = all_reduce_bincount(self.distributed, estimator.buckets, len(estimator.cell_counts))
        bins = np.minimum((np.cumsum(ratings) - ratings) * CALIBRATION_BINS // ratings.sum(), CALIBRATION_BINS - 1)
        inverse = all_reduce_bincount(
            self.distributed, estimator.buckets, len(estimator.cell_counts), 1 / estimator.uncalibrated
        )
        sums = zip(
            *(np.bincount(bins.astype(int), each) for each in (ratings, inverse, estimator.cell_counts)), strict=True
        )
        return [
            {"ratings": int(count), "estimated": count / inverse, "observed": count / max(cells, count)}
            for count, inverse, cells in sums
            if count
        ]


def compute_ips_weights(
    propensities: np.ndarray, strength: float, clip: float, distributed: DistributedContext
) -> np.ndarray:
    """`propensities ** -strength`, normalized to mean 1 and clipped at `clip`."""
    weights = propensities**-strength
    upper_bound = np.inf
    # Clipping lowers the mean and therefore the upper bound, so iterate to a fixed point.
    for _ in range(100):
        mean = all_reduce_mean(distributed, np.minimum(weights, upper_bound))
        if clip * mean >= upper_bound * (1 - 1e-6):
            break
        upper_bound = clip * mean
    return np.minimum(weights / mean, clip)
