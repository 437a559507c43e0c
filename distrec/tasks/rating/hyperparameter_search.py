"""Selection of the label fusion config, the IPS strength and the regularization on the validation split.

Validation splits are small and ratings are noisy, so the best of many candidates is often best by chance. The default
is therefore derived from the training rows, and a candidate replaces it only if it lowers the MSE significantly.
"""

import copy
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from itertools import product
from typing import Any

import numpy as np
from scipy.special import bdtrc

from distrec.core.distributed import DistributedContext
from distrec.tasks.rating.label_fusion import LabelFusionConfig
from distrec.tasks.rating.propensity_weights import NONE, SAMPLE, SUPPLIED, compute_ips_weights
from distrec.tasks.rating.rating_columns import RatingColumns
from distrec.tasks.rating.reductions import all_reduce_mean, all_reduce_sum
from distrec.tasks.rating.solver import VariationalMFSolver
from distrec.tasks.rating.training_data import BIAS_SWEEPS, FACTOR_SWEEPS, RatingHyperparameters, RatingTrainingData

FILLS = (None, 0.5, 1.0)
EPSILONS = (None, 0.2, 0.5)
# Fractions of the rating scale's span.
MUS = (0.25, 0.375, 0.5)
IOTAS = (0.5, 0.75)
STRENGTHS = (0.0, 0.5, 1.0)
PENALTIES = (0.4, 0.7, 1.5, 2.5)
# Sentiment scores are used by default if their regression slope on the ratings is at least this.
MIN_SCORE_SLOPE = 0.1
# Users are dropped by default if that affects this fraction of them, and this multiple of the count expected by chance.
MIN_DROPPED_USER_FRACTION, MIN_RATIO_TO_CHANCE = 0.01, 5
# The required MSE reduction in standard errors: among many candidates, and among two or three dissimilar ones.
STRICT_Z_THRESHOLD, LOOSE_Z_THRESHOLD = 2.5, 0.5
LARGE_DATASET_TRIAL_SWEEPS = 2


class HyperparameterSearch:
    def __init__(self, training_data: RatingTrainingData, validation: RatingColumns) -> None:
        self.training_data, self.ratings, self.indices = (
            training_data,
            validation.ratings,
            training_data.get_indices(validation),
        )
        settings, source = training_data.config.propensity, training_data.propensities.source.name
        corrects_bias = source in (SUPPLIED, SAMPLE) or settings.strength not in ("auto", 0)
        self.unbiased = source != NONE and (
            corrects_bias if settings.measure == "auto" else settings.measure == "unbiased"
        )
        self.weights = compute_ips_weights(
            training_data.propensities.get_propensities(validation),
            float(self.unbiased),
            settings.clip,
            training_data.distributed,
        )
        self.doubly_robust = self.unbiased and settings.robust and training_data.config.predictor.kind == "factors"
        self._bias_errors: dict[RatingHyperparameters, np.ndarray] = {}

    def compute_errors(self, solver: VariationalMFSolver, penalty: float = 1.0) -> np.ndarray:
        """The validation errors of `solver` after finalization with `penalty`. `solver` is not modified."""
        finalized = self.training_data.finalize_solver(
            solver if penalty == 1 else copy.copy(solver), penalty, self.doubly_robust
        )
        return self.training_data.predict_ratings(finalized, self.indices) - self.ratings

    def select_hyperparameters(self) -> RatingHyperparameters:
        """Fusion configs are compared with bias-only models, as are IPS strengths unless the measure is unbiased."""
        training_data, configured = self.training_data, self.training_data.config.propensity.strength
        if training_data.propensities.source.name == NONE:
            configured = 0.0
        # Estimated propensities derive from counts that are model features too, so the doubly robust correction
        # may suffice.
        robust_default = 0.5 if training_data.propensities.source.name in (SUPPLIED, SAMPLE) else 0.0
        strength = (
            configured if configured != "auto" else robust_default if self.doubly_robust else float(self.unbiased)
        )
        hyperparameters = RatingHyperparameters(self._select_fusion_config(strength), strength)
        candidates = (replace(hyperparameters, strength=each) for each in STRENGTHS if configured == "auto")
        if self.unbiased:
            return self._select_best(
                hyperparameters,
                candidates,
                lambda each: self.compute_errors(training_data.create_solver(each).run_sweeps(FACTOR_SWEEPS)),
                LOOSE_Z_THRESHOLD,
            )
        return self._select_best(hyperparameters, candidates, self._get_bias_errors)

    def needs_factors(self, hyperparameters: RatingHyperparameters, solver: VariationalMFSolver) -> bool:
        """Whether `solver` beats the bias-only model on validation. Factors may fit nothing but a few outliers."""
        return self._select_best(
            False,
            [True],
            lambda use_factors: self.compute_errors(solver) if use_factors else self._get_bias_errors(hyperparameters),
            LOOSE_Z_THRESHOLD,
        )

    def select_penalty(self, solver: VariationalMFSolver) -> float:
        """The multiplier for the solver's learned L2 penalties."""
        if (configured := self.training_data.config.predictor.regularisation) != "auto":
            return configured
        candidates = PENALTIES if solver.settings.kind != "mean" else ()
        return self._select_best(1.0, candidates, lambda each: self.compute_errors(solver, each))

    def _select_fusion_config(self, strength: float) -> LabelFusionConfig:
        training_data = self.training_data
        rows, configured = training_data.rows, training_data.config.combination.model_dump(exclude={"least_reviews"})
        reviews, unrated = all_reduce_sum(
            training_data.distributed, [rows.scored.sum(), np.sum(rows.scored & ~rows.rated)]
        )
        if not reviews:
            return LabelFusionConfig()
        fixed = {name: None if value == "off" else value for name, value in configured.items() if value != "auto"}

        def search_grid(rule: LabelFusionConfig, **grid: Sequence[float | None]) -> LabelFusionConfig:
            changes = (dict(zip(grid, values, strict=True)) | fixed for values in product(*grid.values()))
            candidates = (replace(rule, **change) for change in changes)
            return self._select_best(
                rule, candidates, lambda each: self._get_bias_errors(RatingHyperparameters(each, strength))
            )

        mus, informative = (
            [fraction * training_data.scale.span for fraction in MUS],
            training_data.score_slope >= MIN_SCORE_SLOPE,
        )
        initial = LabelFusionConfig(mu=mus[1], iota=IOTAS[1])
        if not self._has_clustered_disagreement(initial):
            initial = LabelFusionConfig(epsilon=EPSILONS[1] if informative else None)
        rule = replace(initial, **{"fill": 1.0 if unrated and informative else None} | fixed)
        rule = search_grid(rule, fill=FILLS if unrated else ())
        rule = search_grid(search_grid(rule, mu=[None], iota=[None]), mu=mus, iota=IOTAS)
        return search_grid(rule, epsilon=EPSILONS, mu=[rule.mu] if rule.iota and rule.mu else [None, mus[1]])

    def _has_clustered_disagreement(self, rule: LabelFusionConfig) -> bool:
        """Whether `rule` drops far more users than it would if dropped reviews were independent of the user."""
        training_data = self.training_data
        fused_labels = training_data.get_fused_labels(rule)
        reviews = fused_labels.review_counts[
            fused_labels.review_counts >= training_data.config.combination.least_reviews
        ].round()
        drop_rate = all_reduce_mean(
            training_data.distributed, fused_labels.dropped_fractions, fused_labels.review_counts
        )
        drop_probabilities = bdtrc(np.ceil(reviews * (rule.iota or 1)) - 1, reviews.astype(np.int64), drop_rate)
        dropped_count, expected_count, user_count = all_reduce_sum(
            training_data.distributed, [fused_labels.dropped_users.sum(), drop_probabilities.sum(), len(reviews)]
        )
        return bool(
            dropped_count > max(MIN_DROPPED_USER_FRACTION * user_count, MIN_RATIO_TO_CHANCE * expected_count, 2)
        )

    def _get_bias_errors(self, hyperparameters: RatingHyperparameters) -> np.ndarray:
        if hyperparameters not in self._bias_errors:
            # On a large dataset the drift terms dominate a sweep's cost, and are not needed to rank the candidates.
            sweeps, overrides = (
                (LARGE_DATASET_TRIAL_SWEEPS, {"drift": False}) if self.training_data.is_large else (BIAS_SWEEPS, {})
            )
            self._bias_errors[hyperparameters] = self.compute_errors(
                self.training_data.create_solver(hyperparameters, rank=0, **overrides).run_sweeps(sweeps)
            )
        return self._bias_errors[hyperparameters]

    def _select_best[Candidate](
        self,
        default: Candidate,
        candidates: Iterable[Candidate],
        compute_errors: Callable[[Candidate], np.ndarray],
        z_threshold: float = STRICT_Z_THRESHOLD,
    ) -> Candidate:
        best: Any = default
        candidates = [each for each in dict.fromkeys(candidates) if each != default]
        default_errors, best_reduction = (
            compute_errors(default) if candidates else self.ratings,
            1e-9 * self.training_data.scale.span**2,
        )
        for candidate in candidates:
            reduction, standard_error = compute_mse_reduction(
                default_errors, compute_errors(candidate), self.weights, self.training_data.distributed
            )
            if reduction > max(best_reduction, z_threshold * standard_error):
                best, best_reduction = candidate, reduction
        return best


def compute_mse_reduction(
    errors_before: np.ndarray, errors_after: np.ndarray, weights: np.ndarray, distributed: DistributedContext
) -> tuple[float, float]:
    """The decrease in weighted MSE from `errors_before` to `errors_after`, and its standard error."""
    reductions = errors_before**2 - errors_after**2
    mean = all_reduce_mean(distributed, reductions, weights)
    squares, total_weight = all_reduce_sum(distributed, [np.sum((weights * (reductions - mean)) ** 2), weights.sum()])
    return mean, float(squares**0.5 / total_weight)
