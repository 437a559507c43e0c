"""The probability that a user rates an item in a calendar period, estimated in time linear in the ratings.

`p = 1 - exp(-activity(u, c) * item_fraction(i, c))`, with leave-one-out counts, followed by isotonic calibration.
A cell is a (user, item, period) triple. It is at risk from the period of the item's release onward.
"""

from dataclasses import dataclass

import numpy as np
from scipy.optimize import isotonic_regression

from distrec.core.distributed import DistributedContext
from distrec.tasks.rating.item_age import UNKNOWN_RELEASE_TIME, ItemAges
from distrec.tasks.rating.rating_columns import RatingColumns
from distrec.tasks.rating.reductions import all_reduce_bincount, all_reduce_sum

CALENDAR_PERIODS = 24
# The width of a bucket of log activity or log item fraction, and the number of buckets on each side of 0.
BUCKET_WIDTH, MAX_BUCKET_OFFSET = 0.25, 128
# Candidate weights of the prior temporal profile, as numbers of ratings.
PSEUDOCOUNTS = 2.0 ** np.arange(-2, 13)


@dataclass(frozen=True)
class SmoothedPeriodCounts:
    """Rating counts by entity (user or item) and period, smoothed toward a prior temporal profile."""

    counts: np.ndarray
    prior_profile: np.ndarray
    pseudocount: float

    @classmethod
    def from_counts(
        cls, counts: np.ndarray, prior_profile: np.ndarray, distributed: DistributedContext | None
    ) -> SmoothedPeriodCounts:
        """Selects the pseudocount that maximizes the leave-one-out likelihood of the ratings' periods."""
        entities, periods = np.nonzero(counts)
        entity_counts, totals, expected = (
            counts[entities, periods],
            counts.sum(1)[entities],
            prior_profile[entities, periods],
        )
        log_likelihoods = np.array(
            [
                entity_counts @ np.log((entity_counts - 1 + each * expected) / (totals - 1 + each))
                for each in PSEUDOCOUNTS
            ]
        )
        return cls(counts, prior_profile, PSEUDOCOUNTS[np.argmax(all_reduce_sum(distributed, log_likelihoods))])

    def estimate_counts(self, entities: np.ndarray, periods: np.ndarray, left_out: int) -> np.ndarray:
        totals = self.counts.sum(1)[entities] - left_out
        temporal_profile = (
            self.counts[entities, periods] - left_out + self.pseudocount * self.prior_profile[entities, periods]
        )
        return (totals + 1) * temporal_profile / (totals + self.pseudocount)


class PropensityEstimator:
    def __init__(
        self, rows: RatingColumns, user_count: int, ages: ItemAges, dynamic: bool, distributed: DistributedContext
    ) -> None:
        self.period_count = CALENDAR_PERIODS if dynamic and ages.last_time > ages.first_time else 1
        self.first_time, self.period_length = (
            ages.first_time,
            (ages.last_time - ages.first_time) // self.period_count + 1,
        )
        periods, item_count = self._get_periods(rows.times), len(ages.release_times)
        counts = np.bincount(
            rows.users.astype(np.int64) * self.period_count + periods, minlength=(user_count + 1) * self.period_count
        )
        by_item = all_reduce_bincount(
            distributed, rows.items.astype(np.int64) * self.period_count + periods, item_count * self.period_count
        )
        by_user, by_item = counts.reshape(-1, self.period_count), by_item.reshape(-1, self.period_count)
        self.period_totals = np.maximum(by_item.sum(0), 1)
        release_periods = np.where(
            ages.release_times == UNKNOWN_RELEASE_TIME,
            self.period_count,
            np.floor((ages.release_times - float(self.first_time)) / self.period_length),
        )
        lags = np.arange(self.period_count) - release_periods[:, None]
        at_risk = (lags >= 0) | (by_item > 0)
        self.user_counts = SmoothedPeriodCounts.from_counts(
            by_user, np.broadcast_to(self.period_totals / self.period_totals.sum(), by_user.shape), distributed
        )
        self.item_counts = SmoothedPeriodCounts.from_counts(
            by_item, _fit_temporal_profiles(by_item, np.maximum(lags, 0), at_risk), None
        )

        self.cell_counts = self._count_cells(np.flatnonzero(by_user.any(1)), at_risk, distributed)
        activity, item_fraction = self._estimate_rates(rows, left_out=1)
        self.uncalibrated = -np.expm1(-activity * item_fraction)
        self.buckets = _to_buckets(activity) + _to_buckets(item_fraction)
        observed = all_reduce_bincount(distributed, self.buckets, len(self.cell_counts))
        used = self.cell_counts + observed > 0
        trials = np.maximum(self.cell_counts, observed)[used]
        isotonic = isotonic_regression(observed[used] / trials, weights=trials).x
        self.calibrated = np.interp(np.arange(len(used)), np.flatnonzero(used)[isotonic > 0], isotonic[isotonic > 0])

    def get_training_propensities(self) -> np.ndarray:
        """The leave-one-out propensities of the rows that the estimator was fitted on."""
        return self.calibrated[self.buckets]

    def estimate_propensities(self, rows: RatingColumns) -> np.ndarray:
        activity, item_fraction = self._estimate_rates(rows, left_out=0)
        return self.calibrated[_to_buckets(activity) + _to_buckets(item_fraction)]

    def _get_periods(self, times: np.ndarray) -> np.ndarray:
        return np.clip((times - self.first_time) // self.period_length, 0, self.period_count - 1)

    def _estimate_rates(self, rows: RatingColumns, left_out: int) -> tuple[np.ndarray, np.ndarray]:
        periods = self._get_periods(rows.times)
        item_fraction = self.item_counts.estimate_counts(rows.items, periods, left_out) / self.period_totals[periods]
        return self.user_counts.estimate_counts(rows.users, periods, left_out), item_fraction

    def _count_cells(self, users: np.ndarray, at_risk: np.ndarray, distributed: DistributedContext) -> np.ndarray:
        """The number of cells at risk per bucket, as the convolution of the user and the item bucket histograms."""
        all_periods = np.arange(self.period_count)
        user_buckets = _to_buckets(self.user_counts.estimate_counts(users[:, None], all_periods, 0))
        item_buckets = _to_buckets(
            self.item_counts.estimate_counts(np.arange(len(at_risk))[:, None], all_periods, 0) / self.period_totals
        )
        cells = np.zeros(4 * MAX_BUCKET_OFFSET + 1)
        for period in all_periods:
            halves = (user_buckets[:, period], item_buckets[at_risk[:, period], period])
            first, second = (np.bincount(half, minlength=2 * MAX_BUCKET_OFFSET + 1).astype(float) for half in halves)
            cells += np.convolve(first, second)
        return all_reduce_sum(distributed, cells)


def _to_buckets(rates: np.ndarray) -> np.ndarray:
    return (
        np.clip(
            np.rint(np.log(np.maximum(rates, 1e-300)) / BUCKET_WIDTH), -MAX_BUCKET_OFFSET, MAX_BUCKET_OFFSET
        ).astype(np.int16)
        + MAX_BUCKET_OFFSET
    )


def _fit_temporal_profiles(counts: np.ndarray, lags: np.ndarray, at_risk: np.ndarray) -> np.ndarray:
    """Each item's expected distribution of ratings over periods, under `count = item * period * age curve`."""
    # The age curve is piecewise constant: one step per period up to an age of 8 periods, and logarithmic steps after.
    steps = np.where(lags < 8, lags, 4 * np.log2(np.maximum(lags, 8)) - 4).astype(np.int64)
    by_step, by_item, by_period = np.bincount(steps.ravel(), counts.ravel()), counts.sum(1), counts.sum(0)
    fitted = at_risk.astype(float)
    for _ in range(8):
        fitted *= ((by_item + 1e-6) / (fitted.sum(1) + 1e-6))[:, None]
        fitted *= ((by_step + 0.5) / (np.bincount(steps.ravel(), fitted.ravel()) + 0.5))[steps]
        fitted *= (by_period + 0.5) / (fitted.sum(0) + 0.5)
    return fitted / np.maximum(fitted.sum(1, keepdims=True), 1e-300)
