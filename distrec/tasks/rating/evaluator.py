"""Evaluation of a rating model on the held-out splits, reduced over all workers."""

from dataclasses import asdict
from typing import Any

import numpy as np

from distrec.core.distributed import DistributedContext
from distrec.tasks.rating.hyperparameter_search import HyperparameterSearch
from distrec.tasks.rating.local_dataset import LocalRatingDataset
from distrec.tasks.rating.metrics import compute_error_metrics, compute_propensity_metrics, compute_sentiment_metrics
from distrec.tasks.rating.prepared_data import PreparedRatingData
from distrec.tasks.rating.propensity_weights import NONE, compute_ips_weights
from distrec.tasks.rating.reductions import all_reduce_mean, all_reduce_sum
from distrec.tasks.rating.solver import VariationalMFSolver
from distrec.tasks.rating.training_data import RatingHyperparameters, RatingTrainingData
from distrec.training.loop import FitResult

PRIMARY_METRIC = "mse"


class RatingEvaluator:
    """Evaluates solvers on a worker's held-out ratings. Every method is a collective operation."""

    def __init__(
        self, prepared: PreparedRatingData, local_dataset: LocalRatingDataset, distributed: DistributedContext
    ) -> None:
        self.prepared, self.local_dataset, self.distributed = prepared, local_dataset, distributed
        # The test split if there is one, and otherwise the validation split.
        *_, self.scored_rows = local_dataset.held_out.values()

    def compute_metrics(
        self,
        search: HyperparameterSearch,
        hyperparameters: RatingHyperparameters,
        penalty: float,
        solver: VariationalMFSolver,
        fit_result: FitResult,
    ) -> dict[str, Any]:
        """The sections of `metrics.json` that describe `solver`, which was fitted on `search.training_data`."""
        training_data, prepared = search.training_data, self.prepared
        metrics: dict[str, Any] = self._evaluate_splits(training_data, hyperparameters, solver)
        baseline = self._evaluate_splits(training_data, RatingHyperparameters(), training_data.fit_item_means())
        metrics["baseline"] = {"name": "avg", **baseline}
        if prepared.sentiment_scores:
            training = {"training": prepared.sentiment_scores.training}
            metrics["sentiment"] = compute_sentiment_metrics(training_data) | training
        if prepared.propensity_source.name != NONE:
            metrics["propensity"] = compute_propensity_metrics(
                search, hyperparameters.strength, prepared.has_timestamps
            )
        predictor = {"regularisation": penalty, "factors": solver.factor_count}
        return metrics | {"training": asdict(fit_result), "predictor": predictor}

    def predict_scored_rows(self, training_data: RatingTrainingData, solver: VariationalMFSolver) -> np.ndarray:
        return training_data.predict_ratings(solver, training_data.get_indices(self.scored_rows))

    def gather_squared_errors(self, predictions: np.ndarray) -> np.ndarray:
        """All workers' squared errors, in rank order. `predictions` has one value per row of `scored_rows`."""
        squared_errors = (predictions - self.scored_rows.ratings) ** 2
        return np.concatenate(self.distributed.all_gather_object(squared_errors.astype(np.float32)))

    def gather_user_hashes(self) -> np.ndarray:
        """The user hash for each value of `gather_squared_errors`. All unknown users have the hash -1."""
        user_hashes = np.append(self.local_dataset.user_hashes, -1)[self.scored_rows.users]
        return np.concatenate(self.distributed.all_gather_object(user_hashes))

    def _evaluate_splits(
        self, training_data: RatingTrainingData, hyperparameters: RatingHyperparameters, solver: VariationalMFSolver
    ) -> dict[str, Any]:
        """`weighted_mse` estimates the error on all user-item pairs. It is omitted for `split.test_file`."""
        distributed, propensities, results = self.distributed, training_data.propensities, {}
        user_counts, item_counts = training_data.count_targets(hyperparameters.rule)
        for split, rows in self.local_dataset.held_out.items():
            errors = training_data.predict_ratings(solver, training_data.get_indices(rows)) - rows.ratings
            is_cold = (user_counts[rows.users] == 0) | (item_counts[rows.items] == 0)
            row_count, cold_count = all_reduce_sum(distributed, [len(rows), is_cold.sum()])
            counts = {"count": int(row_count), "cold": int(cold_count)}
            results[split] = compute_error_metrics(errors, distributed) | counts
            if propensities.source.name != NONE and not (split == "test" and self.prepared.dataset.test_directory):
                clip = self.prepared.config.propensity.clip
                weights = compute_ips_weights(propensities.get_propensities(rows), 1.0, clip, distributed)
                results[split]["weighted_mse"] = all_reduce_mean(distributed, errors**2, weights)
        return results
