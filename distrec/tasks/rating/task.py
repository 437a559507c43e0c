"""The rating task: the driver prepares the data and scores the reviews, and the workers fit the predictor."""

from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa
import torch

from distrec.artifacts.model_artifact import ModelArtifact
from distrec.core import telemetry
from distrec.data import demo
from distrec.tasks.base import Task
from distrec.tasks.context import RunContext, WarmStartOptions
from distrec.tasks.rating.cross_validation import average_folds
from distrec.tasks.rating.evaluator import PRIMARY_METRIC
from distrec.tasks.rating.fine_tuning import fine_tune
from distrec.tasks.rating.prepared_data import PreparedRatingData
from distrec.tasks.rating.preprocessing import OPTIONAL_COLUMNS, REQUIRED_COLUMNS, prepare_rating_data
from distrec.tasks.rating.recommender import RatingRecommender
from distrec.tasks.rating.splitting import FOLD_COUNT
from distrec.tasks.rating.training_job import run_training_job
from distrec.tasks.results import TrainingResult


class RatingTask(Task):
    required_columns = REQUIRED_COLUMNS
    optional_columns = OPTIONAL_COLUMNS
    primary_metric = PRIMARY_METRIC
    higher_is_better = False

    def prepare_data(self, context: RunContext) -> PreparedRatingData:
        return prepare_rating_data(context)

    def train_model(self, context: RunContext) -> TrainingResult:
        split = context.config.split
        if split.by != "folds":
            return _reindex_users(self._train_fold(context))
        results = []
        for fold in range(FOLD_COUNT):
            telemetry.log_message(f"Fold {fold + 1} of {FOLD_COUNT}")
            config = context.config.with_section("split", fold=fold)
            output_directory = context.output_directory if fold == split.fold else None
            results.append(self._train_fold(replace(context, config=config, output_directory=output_directory)))
        return _reindex_users(average_folds(results, results[split.fold]))

    def fine_tune_model(self, context: RunContext, options: WarmStartOptions) -> TrainingResult:
        if not any(options.base_model.manifest["chosen"]["rule"].values()):
            context = replace(context, config=context.config.with_section("sentiment", use=False))
        prepared = self.prepare_data(context)
        result = context.executor.run_training(partial(fine_tune, prepared, options))
        return _reindex_users(_add_run_metadata(prepared, result))

    def load_recommender(self, artifact: ModelArtifact, device: torch.device) -> RatingRecommender:
        return RatingRecommender(artifact, device)

    def generate_demo_data(self) -> tuple[pa.Table, pa.Table]:
        return demo.generate_reviews()

    def _train_fold(self, context: RunContext) -> TrainingResult:
        prepared = self.prepare_data(context)
        return _add_run_metadata(prepared, context.executor.run_training(partial(run_training_job, prepared)))


def _add_run_metadata(prepared: PreparedRatingData, result: TrainingResult) -> TrainingResult:
    config, data, metrics = prepared.config, prepared.dataset, result.metrics
    _log_hyperparameters(metrics)
    protocol = "time-cut" if config.split.by == "time" else "random"
    metadata = {
        "protocol": "test-file" if config.split.test_file else protocol,
        "parts": {
            "sentiment": config.sentiment.use,
            "age": config.predictor.age,
            "propensity": prepared.propensity_source.name,
        },
        "data": data.events.summary.get_counts()
        | {"items": len(prepared.catalog), "scale": [data.scale.low, data.scale.high]}
        | {name: data.counts[name] for name in ("train", "superseded", "unrated", "copies")},
    }
    return replace(result, metrics=metadata | metrics)


def _log_hyperparameters(metrics: dict[str, Any]) -> None:
    if rule := metrics.get("combination"):
        selected = ", ".join(f"{name} {rule[name] or 'off'}" for name in ("fill", "epsilon", "mu", "iota"))
        telemetry.log_message(
            f"Combination: {selected}; {rule['filled']:,} ratings filled in, "
            f"{rule['dropped_reviews']:,} reviews and {rule['dropped_users']:,} users dropped"
        )
    if weights := metrics.get("propensity"):
        if weights["strength"] or weights["doubly_robust"]:
            size = f"{weights['effective_sample_size']:,.0f} of {weights['ratings']:,}"
            telemetry.log_message(f"Weighted by inverse propensities: the effective sample size is {size} ratings")
        elif weights["measure"] == "logged":
            telemetry.log_message(
                "No weights, as they do not help on logged ratings; "
                "to be accurate on all pairs instead, --set propensity.measure=unbiased"
            )


def _reindex_users(result: TrainingResult) -> TrainingResult:
    """Replace the rows' user hashes with indices, in an order that does not depend on the worker count."""
    order = np.argsort(result.user_indices, kind="stable")
    return replace(
        result,
        metric_values=result.metric_values[order],
        user_indices=np.unique(result.user_indices[order], return_inverse=True)[1],
        reference_values={name: values[order] for name, values in result.reference_values.items()},
    )
