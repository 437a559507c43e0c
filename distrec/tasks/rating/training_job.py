"""Training of a rating model on one worker. All workers make the same calls in the same order."""

from typing import Any

import numpy as np

from distrec.core import telemetry
from distrec.core.distributed import DistributedContext
from distrec.core.errors import InputError
from distrec.data.schema.columns import RELEASED
from distrec.tasks.rating.evaluator import PRIMARY_METRIC, RatingEvaluator
from distrec.tasks.rating.hyperparameter_search import HyperparameterSearch
from distrec.tasks.rating.item_age import UNKNOWN_RELEASE_TIME
from distrec.tasks.rating.local_dataset import LocalRatingDataset
from distrec.tasks.rating.metrics import compute_error_metrics, compute_fusion_metrics
from distrec.tasks.rating.prepared_data import PreparedRatingData
from distrec.tasks.rating.reductions import all_reduce_mean
from distrec.tasks.rating.saving import save_model
from distrec.tasks.rating.solver import VariationalMFSolver
from distrec.tasks.rating.solver_trainer import FULL_BATCH_LOADER, SolverTrainer
from distrec.tasks.rating.training_data import RatingHyperparameters, RatingTrainingData
from distrec.tasks.results import TrainingResult
from distrec.training import loop


def run_training_job(prepared: PreparedRatingData, distributed: DistributedContext) -> TrainingResult:
    """Select hyperparameters, fit, evaluate, refit on all ratings and save."""
    job, config = RatingTrainingJob(prepared, distributed), prepared.config
    training_data, evaluator = job.build_training_data(include_held_out=False), job.evaluator
    search = HyperparameterSearch(training_data, job.local_dataset.held_out["validation"])
    with telemetry.track_progress("Choosing settings"):
        hyperparameters = search.select_hyperparameters()
    rank = config.predictor.rank
    solver, fit_result = job.fit_solver(search, training_data.create_solver(hyperparameters))
    selects_rank = config.predictor.kind == "factors" and config.predictor.regularisation == "auto"
    if selects_rank and solver.factor_count and not search.needs_factors(hyperparameters, solver):
        telemetry.log_message("The latent factors do not lower the validation error; fitting the biases only")
        rank = 0
        solver, fit_result = job.fit_solver(search, training_data.create_solver(hyperparameters, rank=rank))
    with telemetry.track_progress("Choosing the regularisation"):
        penalty = search.select_penalty(solver)

    solver = training_data.finalize_solver(solver, penalty, search.doubly_robust)
    metrics = evaluator.compute_metrics(search, hyperparameters, penalty, solver, fit_result)
    squared_errors = evaluator.gather_squared_errors(evaluator.predict_scored_rows(training_data, solver))

    if prepared.output_directory and config.refit:
        training_data = job.build_training_data(include_held_out=True)
        trainer = SolverTrainer(training_data.create_solver(hyperparameters, rank=rank), training_data.is_large)
        history = loop.run_epochs(trainer, FULL_BATCH_LOADER, range(1, fit_result.best_epoch + 1), "Refit")
        telemetry.log_message(f"Refit on all ratings: loss {history[-1]['loss']:.4f}")
        solver = training_data.finalize_solver(trainer.solver, penalty, search.doubly_robust)
    metrics |= job.write_outputs(training_data, solver, hyperparameters, penalty)
    return TrainingResult(metrics, PRIMARY_METRIC, squared_errors, evaluator.gather_user_hashes())


class RatingTrainingJob:
    """A worker's ratings, and the steps that training from scratch and fine-tuning have in common."""

    def __init__(self, prepared: PreparedRatingData, distributed: DistributedContext) -> None:
        self.prepared, self.config, self.distributed = prepared, prepared.config, distributed
        scores_directory = prepared.sentiment_scores.directory if prepared.sentiment_scores else None
        self.local_dataset = LocalRatingDataset(prepared.dataset, scores_directory, distributed)
        self.evaluator = RatingEvaluator(prepared, self.local_dataset, distributed)

    def build_training_data(self, include_held_out: bool) -> RatingTrainingData:
        prepared, catalog = self.prepared, self.prepared.catalog
        release_times = np.full(len(catalog), UNKNOWN_RELEASE_TIME)
        if prepared.has_timestamps and RELEASED in catalog.column_names:
            release_times = catalog[RELEASED].fill_null(UNKNOWN_RELEASE_TIME).to_numpy()
        with telemetry.track_progress("Counting exposure"):
            return RatingTrainingData(
                self.local_dataset.get_training_rows(include_held_out),
                self.local_dataset.user_count,
                release_times,
                prepared.dataset.full_scale if include_held_out else prepared.dataset.scale,
                prepared.propensity_source,
                self.config,
                self.distributed,
                forecast=include_held_out or self.config.split.by == "time",
            )

    def fit_solver(
        self, search: HyperparameterSearch, solver: VariationalMFSolver
    ) -> tuple[VariationalMFSolver, loop.FitResult]:
        """Train with early stopping. Returns the solver of the best epoch."""
        if not solver.total_weight:
            raise InputError("every user with a training rating is dropped; raise combination.mu or combination.iota")
        trainer = SolverTrainer(solver, search.training_data.is_large)

        def validate_epoch(_epoch: int) -> loop.Metrics:
            errors = search.compute_errors(trainer.solver)
            metrics = compute_error_metrics(errors, self.distributed)
            if search.unbiased:
                metrics["weighted_mse"] = all_reduce_mean(self.distributed, errors**2, search.weights)
            return metrics

        metric = "weighted_mse" if search.unbiased else PRIMARY_METRIC
        early_stopping = loop.EarlyStopping(validate_epoch, metric, False, self.config.epochs, self.config.patience)
        fit_result = loop.fit_model(trainer, FULL_BATCH_LOADER, early_stopping)
        return trainer.solver, fit_result

    def write_outputs(
        self,
        training_data: RatingTrainingData,
        solver: VariationalMFSolver,
        hyperparameters: RatingHyperparameters,
        penalty: float,
    ) -> dict[str, Any]:
        """Save the final model, if the run has an output directory. Returns the metrics of its label fusion."""
        if self.prepared.output_directory:
            save_model(self.prepared, self.local_dataset, training_data, solver, hyperparameters, penalty)
        if not self.prepared.sentiment_scores:
            return {}
        return {"combination": compute_fusion_metrics(training_data, hyperparameters.rule)}
