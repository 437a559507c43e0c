"""Warm-start training of a saved rating model on one worker."""

import numpy as np
import pyarrow as pa

from distrec.core.distributed import DistributedContext
from distrec.data.schema.columns import ITEM, PREDICTION, TIME, USER
from distrec.tasks.context import WarmStartOptions
from distrec.tasks.rating import terms
from distrec.tasks.rating.evaluator import PRIMARY_METRIC
from distrec.tasks.rating.hyperparameter_search import HyperparameterSearch
from distrec.tasks.rating.label_fusion import LabelFusionConfig
from distrec.tasks.rating.prepared_data import PreparedRatingData
from distrec.tasks.rating.recommender import RatingRecommender
from distrec.tasks.rating.solver import VariationalMFSolver
from distrec.tasks.rating.solver_trainer import FULL_BATCH_LOADER, SolverTrainer
from distrec.tasks.rating.training_data import RatingHyperparameters, RatingTrainingData
from distrec.tasks.rating.training_job import RatingTrainingJob
from distrec.tasks.results import TrainingResult
from distrec.training import loop

FINE_TUNING_SWEEPS = 10


def fine_tune(
    prepared: PreparedRatingData, options: WarmStartOptions, distributed: DistributedContext
) -> TrainingResult:
    """Train with the hyperparameters of `options.base_model`, starting from its item factors."""
    job = RatingTrainingJob(prepared, distributed)
    evaluator, base_model = job.evaluator, RatingRecommender(options.base_model, distributed.device)
    selected, item_ids = base_model.manifest["chosen"], prepared.catalog[ITEM]
    hyperparameters = RatingHyperparameters(LabelFusionConfig(**selected["rule"]), selected["strength"])
    training_data = job.build_training_data(include_held_out=False)
    search = HyperparameterSearch(training_data, evaluator.scored_rows)

    def fit_from_factors(
        data: RatingTrainingData, item_factors: np.ndarray, is_known_item: np.ndarray
    ) -> tuple[VariationalMFSolver, list[loop.Metrics]]:
        solver = data.create_solver(hyperparameters, rank=len(item_factors))
        trainer = SolverTrainer(solver.warm_start_from(item_factors, is_known_item), data.is_large)
        epochs = range(1, FINE_TUNING_SWEEPS // trainer.sweeps_per_epoch + 1)
        history = loop.run_epochs(trainer, FULL_BATCH_LOADER, epochs, "Epoch")
        return data.finalize_solver(trainer.solver, selected["penalty"], search.doubly_robust), history

    base_indices = np.append(base_model.lookup_item_indices(item_ids), -1)
    base_factors = _get_item_factors(base_model.terms, base_model.values)[:, base_indices]
    solver, history = fit_from_factors(training_data, base_factors, base_model.item_counts[base_indices] > 0)
    fit_result = loop.FitResult(len(history), history)
    metrics = evaluator.compute_metrics(search, hyperparameters, selected["penalty"], solver, fit_result)

    predictions = {
        "new": evaluator.predict_scored_rows(training_data, solver),
        "baseline": evaluator.predict_scored_rows(training_data, training_data.fit_item_means()),
    }
    if options.current_model:
        rows = evaluator.scored_rows
        pairs = {USER: job.local_dataset.user_ids.take(rows.users), ITEM: item_ids.take(rows.items), TIME: rows.times}
        current_model = RatingRecommender(options.current_model, distributed.device)
        predictions["current"] = current_model.predict_table(pa.table(pairs))[PREDICTION].to_numpy()
    # The promotion gate compares errors under the weights that the hyperparameters were selected with.
    weights = np.concatenate(distributed.all_gather_object(search.weights))
    errors = {name: evaluator.gather_squared_errors(values) * weights for name, values in predictions.items()}

    if prepared.config.refit:
        is_known_item = training_data.count_targets(hyperparameters.rule)[1] > 0
        training_data = job.build_training_data(include_held_out=True)
        solver, _ = fit_from_factors(training_data, _get_item_factors(solver.terms, solver.values), is_known_item)
    metrics |= job.write_outputs(training_data, solver, hyperparameters, selected["penalty"])
    return TrainingResult(
        metrics, PRIMARY_METRIC, errors.pop("new"), evaluator.gather_user_hashes(), reference_values=errors
    )


def _get_item_factors(active_terms: list[terms.Term], values: terms.TableValues) -> np.ndarray:
    """The item factors that have not been pruned."""
    return values[terms.ITEM][[row for _, row in active_terms if row]]
