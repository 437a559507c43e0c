"""The data that all solvers on one set of rows share, and a solver factory for the hyperparameter search."""

import copy
from dataclasses import dataclass, field, replace

import numpy as np

from distrec.config.run import Config
from distrec.core.distributed import DistributedContext
from distrec.tasks.rating import implicit_feedback, terms
from distrec.tasks.rating.item_age import AGE_PERIOD_COUNT, ItemAges
from distrec.tasks.rating.label_fusion import FusedLabels, LabelFusionConfig, fuse_labels
from distrec.tasks.rating.propensity_weights import PropensityModel, PropensitySource, compute_ips_weights
from distrec.tasks.rating.rating_columns import RatingColumns
from distrec.tasks.rating.reductions import all_reduce_bincount, all_reduce_mean, all_reduce_sum
from distrec.tasks.rating.scale import RatingScale
from distrec.tasks.rating.solver import RegressionTargets, TableLayout, VariationalMFSolver
from distrec.tasks.rating.terms import AGE, ALL, ITEM, ITEM_AGE, USER, USER_DAY, TableIndices, UserDayIndex

# The sweeps that a bias-only model needs to converge, and those that factors need to converge or be pruned.
BIAS_SWEEPS, FACTOR_SWEEPS = 8, 25
# The sweeps that a solver needs to converge again after its penalties are multiplied.
PENALTY_SWEEPS = 4
# From this many ratings, validation ranks candidates reliably long before they converge.
LARGE_DATASET_RATINGS = 1_000_000


@dataclass(frozen=True)
class RatingHyperparameters:
    rule: LabelFusionConfig = field(default_factory=LabelFusionConfig)
    # The exponent of the inverse propensities.
    strength: float = 0.0


class RatingTrainingData:
    """`release_times` has one value per item. `forecast` is True if predictions are for times after `rows`."""

    def __init__(
        self,
        rows: RatingColumns,
        user_count: int,
        release_times: np.ndarray,
        scale: RatingScale,
        source: PropensitySource,
        config: Config,
        distributed: DistributedContext,
        forecast: bool = False,
    ) -> None:
        self.user_count, self.scale, self.config, self.distributed = user_count, scale, config, distributed
        item_count = len(release_times)
        self.ages = ItemAges.from_rows(rows, release_times, distributed)
        features = {}
        if config.predictor.implicit:
            features[USER], features[ITEM] = implicit_feedback.build_implicit_features(
                rows, user_count, item_count, distributed, config.seed, forecast
            )
        usable = rows.rated | rows.scored
        self.rows = rows = rows if usable.all() else rows[usable]
        self.is_large = all_reduce_sum(distributed, [len(rows)])[0] >= LARGE_DATASET_RATINGS
        self._ips_weights: dict[float, np.ndarray] = {}
        self._cached_labels: tuple[LabelFusionConfig, FusedLabels] | None = None
        self.score_slope = self._compute_score_slope()
        self.days = UserDayIndex(rows.users, rows.times)
        self.propensities = PropensityModel(source, rows, user_count, self.ages, scale, distributed)
        days, item_ages = (
            np.append(self.days.users, user_count),
            np.arange(item_count * AGE_PERIOD_COUNT + 1) // AGE_PERIOD_COUNT,
        )
        self.layout = TableLayout(
            indices=self.get_indices(rows),
            sizes={
                ALL: 1,
                USER: user_count + 1,
                ITEM: item_count + 1,
                AGE: AGE_PERIOD_COUNT,
                ITEM_AGE: len(item_ages),
                USER_DAY: len(days),
            },
            parents={USER_DAY: days, ITEM_AGE: item_ages},
            features=features,
        )

    def _compute_score_slope(self) -> float:
        """The regression slope of the sentiment scores on the ratings, clipped to [0, 1]."""
        both = self.rows[self.rows.rated & self.rows.scored]
        centered = both.ratings - all_reduce_mean(self.distributed, both.ratings)
        return float(
            np.clip(
                all_reduce_mean(self.distributed, centered * both.scores)
                / (all_reduce_mean(self.distributed, centered**2) or 1),
                0,
                1,
            )
        )

    def get_indices(self, rows: RatingColumns) -> TableIndices:
        periods = self.ages.get_periods(rows.items, rows.times)
        return terms.build_indices(rows.users, rows.items, periods, self.days.find_indices(rows.users, rows.times))

    def get_fused_labels(self, rule: LabelFusionConfig) -> FusedLabels:
        if self._cached_labels is None or self._cached_labels[0] != rule:
            self._cached_labels = (
                rule,
                fuse_labels(self.rows, self.user_count, rule, self.config.combination.least_reviews),
            )
        return self._cached_labels[1]

    def get_ips_weights(self, strength: float) -> np.ndarray:
        if strength not in self._ips_weights:
            clip = self.config.propensity.clip
            self._ips_weights[strength] = compute_ips_weights(
                self.propensities.training_propensities, strength, clip, self.distributed
            )
        return self._ips_weights[strength]

    def compute_effective_sample_size(self, strength: float) -> float:
        """Kish's effective sample size of the IPS weights."""
        weights = self.get_ips_weights(strength)
        total, squares = all_reduce_sum(self.distributed, [weights.sum(), weights @ weights])
        return float(total**2 / squares)

    def create_solver(self, hyperparameters: RatingHyperparameters, **overrides: object) -> VariationalMFSolver:
        """A new, untrained solver. `overrides` replace fields of `config.predictor`."""
        fused_labels = self.get_fused_labels(hyperparameters.rule)
        target_slope = 1 - (1 - self.score_slope) * all_reduce_mean(
            self.distributed, fused_labels.score_weights, fused_labels.sample_weights
        )
        weights = self.get_ips_weights(hyperparameters.strength)
        targets = RegressionTargets(
            fused_labels.targets, fused_labels.sample_weights, weights, fused_labels.dropped_users, target_slope
        )
        return VariationalMFSolver(
            self.config.predictor.model_copy(update=overrides), self.layout, targets, self.distributed, self.config.seed
        )

    def fit_item_means(self) -> VariationalMFSolver:
        """The baseline model, which predicts each item's mean rating."""
        return self.create_solver(RatingHyperparameters(), kind="mean", age=False).run_sweeps(1)

    def finalize_solver(self, solver: VariationalMFSolver, penalty: float, doubly_robust: bool) -> VariationalMFSolver:
        """Run sweeps with the learned penalties fixed and multiplied by `penalty`, then correct if `doubly_robust`."""
        solver.run_sweeps(PENALTY_SWEEPS if penalty != 1 else 0, learn=False, penalty=penalty)
        return self.apply_doubly_robust_correction(solver) if doubly_robust else solver

    def apply_doubly_robust_correction(self, solver: VariationalMFSolver) -> VariationalMFSolver:
        """`solver` imputes the unobserved ratings, and a bias-only model is fitted to its IPS-weighted residuals.

        The correction is regularized like the biases, so it adds little variance if there is no selection bias.
        """
        targets = replace(
            solver.targets, values=solver.residuals, ips_weights=self.get_ips_weights(1.0), target_slope=1.0
        )
        biases = solver.settings.model_copy(update={"rank": 0})
        correction = VariationalMFSolver(
            biases, self.layout, targets, self.distributed, self.config.seed, prior_pseudocount=0
        ).run_sweeps(BIAS_SWEEPS)
        result = copy.copy(solver)
        for table, values in correction.values.items():
            result.values[table][0] += values[0]
        result.residuals = correction.residuals
        return result

    def predict_ratings(self, solver: VariationalMFSolver, indices: TableIndices) -> np.ndarray:
        return np.clip(terms.evaluate_terms(solver.terms, solver.values, indices), self.scale.low, self.scale.high)

    def count_targets(self, rule: LabelFusionConfig) -> tuple[np.ndarray, np.ndarray]:
        """The number of targets per user and per item. The last entry of each is for an unknown id."""
        rows, has_target, sizes = self.rows, self.get_fused_labels(rule).sample_weights > 0, self.layout.sizes
        return np.bincount(rows.users, has_target, sizes[USER]), all_reduce_bincount(
            self.distributed, rows.items, sizes[ITEM], has_target
        )
