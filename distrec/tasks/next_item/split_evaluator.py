"""Evaluation of a run on its held-out splits, and the resulting content of `metrics.json`."""

from dataclasses import asdict, replace
from typing import Any, NamedTuple

import numpy as np

from distrec.core import telemetry
from distrec.core.distributed import DistributedContext
from distrec.data import splits
from distrec.data.sequences import SequenceWindows
from distrec.inference.top_k import RecommendOptions
from distrec.tasks.next_item import metric_breakdown
from distrec.tasks.next_item.evaluator import (
    RankingResults,
    compute_accuracy_metrics,
    compute_per_target_metric,
    evaluate_ranking,
)
from distrec.tasks.next_item.local_dataset import LocalSequenceDataset
from distrec.tasks.next_item.log_profile import EvaluationTask
from distrec.tasks.next_item.model import NextItemModel
from distrec.tasks.next_item.model_specs import PRIMARY_METRIC
from distrec.tasks.next_item.preprocessing import PreparedSequenceData
from distrec.tasks.next_item.top_k_recommender import TopKRecommender
from distrec.tasks.results import TrainingResult
from distrec.training.loop import FitResult


class EvaluationBudget(NamedTuple):
    """Limits the evaluated targets, each of which costs one dot product per item. `min_targets` takes precedence."""

    max_dot_products: float
    min_targets: int


RESULT_BUDGET = EvaluationBudget(4e9, 10_000)
EPOCH_BUDGET = EvaluationBudget(1e8, 5_000)
# The names in `metrics.json` of each value of `split.by`, and of the primary task with unknown request times.
PROTOCOL_NAMES = {"user": "leave-last-out", "time": "time-cut", "session": "held-out-sessions"}
WITHOUT_REQUEST_TIME = "without-request-time"


def list_split_names(prepared: PreparedSequenceData) -> list[str]:
    """Return the names of the held-out splits that have targets."""
    return [name for name in splits.HELD_OUT_SPLITS if prepared.dataset.target_counts[name]]


def get_sample_fraction(
    prepared: PreparedSequenceData, split_name: str, budget: EvaluationBudget = RESULT_BUDGET
) -> float:
    """Return the fraction of the users whose targets in `split_name` are evaluated."""
    max_targets = max(budget.min_targets, budget.max_dot_products / len(prepared.catalog))
    if requested := prepared.config.split.scored:
        max_targets = min(max_targets, requested) if budget == EPOCH_BUDGET else requested
    return min(1, max_targets / prepared.dataset.target_counts[split_name])


def get_loaded_fraction(prepared: PreparedSequenceData) -> float:
    """Return the fraction of the users that must be in memory for evaluation and for fitting the reranker."""
    reranker_fraction = prepared.config.ranker.rows / prepared.dataset.target_counts["validation"]
    return max(reranker_fraction, *(get_sample_fraction(prepared, name) for name in list_split_names(prepared)))


class SplitEvaluator:
    """Evaluates recommenders on this worker's users. Every worker receives the results of all workers."""

    def __init__(
        self, prepared: PreparedSequenceData, local_dataset: LocalSequenceDataset, distributed: DistributedContext
    ) -> None:
        self.prepared = prepared
        self.config = prepared.config
        self.local_dataset = local_dataset
        self.distributed = distributed
        self.split_names = list_split_names(prepared)
        # Availability is not applied: it describes the present, and the held-out events are in the past.
        # Timestamps that only count each user's own events give no common past, so trends stay as in serving.
        point_in_time = prepared.dataset.split_method != "time" and prepared.dataset.profile.is_chronological
        self.options = RecommendOptions(prepared.exclude_seen, point_in_time=point_in_time)
        if (fraction := get_sample_fraction(prepared, self.split_names[-1])) < 1:
            telemetry.log_message(f"Scoring a sample of {fraction:.1%} of the users; split.scored sets its size")

    @property
    def has_same_epoch_sample(self) -> bool:
        """Whether each epoch is validated on the same users as the final result."""
        epoch_fraction = get_sample_fraction(self.prepared, "validation", EPOCH_BUDGET)
        return epoch_fraction == get_sample_fraction(self.prepared, "validation")

    def get_requests(self, split_name: str, budget: EvaluationBudget = RESULT_BUDGET) -> SequenceWindows:
        """Return this worker's evaluated requests of the primary task."""
        fraction = get_sample_fraction(self.prepared, split_name, budget)
        return self.local_dataset.evaluation_shard.get_requests(splits.HELD_OUT_SPLITS[split_name], fraction)

    def get_validation_windows(self) -> SequenceWindows:
        return self.get_requests("validation")

    def evaluate_split(
        self, recommender: TopKRecommender, split_name: str, budget: EvaluationBudget = RESULT_BUDGET
    ) -> RankingResults:
        return evaluate_ranking(recommender, self.get_requests(split_name, budget), self.options, self.distributed)

    def add_secondary_tasks(self, result: TrainingResult, recommender: TopKRecommender) -> TrainingResult:
        """Add the metrics of the other tasks that apply to the log, under `tasks` of the last held-out split."""
        split_name, profile = self.split_names[-1], self.prepared.dataset.profile
        requests, ranks = self.get_requests(split_name), {}
        if profile.times.has_real_times:
            untimed = evaluate_ranking(recommender, requests.drop_request_times(), self.options, self.distributed)
            ranks[WITHOUT_REQUEST_TIME] = untimed.ranks
        if not self.options.exclude_seen:
            unseen = evaluate_ranking(recommender, requests, replace(self.options, exclude_seen=True), self.distributed)
            ranks[EvaluationTask.NEW_ITEMS.value] = unseen.ranks.select_labels(~unseen.is_repeat)
        if profile.event_types.has_orders and profile.task is not EvaluationTask.CART_COMPLETION:
            fraction = get_sample_fraction(self.prepared, split_name)
            carts = self.local_dataset.evaluation_shard.get_cart_requests(splits.HELD_OUT_SPLITS[split_name], fraction)
            ranks[EvaluationTask.CART_COMPLETION.value] = evaluate_ranking(
                recommender, carts, self.options, self.distributed
            ).ranks
        tasks = {
            name: compute_accuracy_metrics(each) | {"targets": len(each)} for name, each in ranks.items() if len(each)
        }
        return replace(result, metrics=result.metrics | {split_name: result.metrics[split_name] | {"tasks": tasks}})

    def build_result(
        self, recommender: TopKRecommender, validation: RankingResults, extra_metrics: dict[str, Any]
    ) -> TrainingResult:
        """Evaluate the splits after `validation`, and merge the metrics of all splits with `extra_metrics`."""
        prepared = self.prepared
        results = {"validation": validation}
        results |= {name: self.evaluate_split(recommender, name) for name in self.split_names[1:]}
        popularity = recommender.model.statistics.popularity.popularity
        profile = prepared.dataset.profile
        last = results[self.split_names[-1]]
        metrics = {
            "protocol": PROTOCOL_NAMES[prepared.dataset.split_method],
            "task": profile.task.value,
            "exclude_seen": prepared.exclude_seen,
            **{name: metric_breakdown.summarize_results(results[name], popularity, profile) for name in results},
            "most_listed": metric_breakdown.get_most_recommended(last, prepared.catalog),
        }
        metric_values = compute_per_target_metric(last.ranks, PRIMARY_METRIC)
        user_indices = np.cumsum(last.is_first_of_user) - 1
        return TrainingResult(metrics | extra_metrics, PRIMARY_METRIC, metric_values, user_indices)

    def summarize_run(self, model: NextItemModel, fit_result: FitResult) -> dict[str, Any]:
        """Return the metrics that do not depend on the reranker."""
        metrics = {
            "data": self.prepared.summary.get_counts() | {"items": len(self.prepared.catalog)},
            "training": asdict(fit_result),
        }
        windows = self.local_dataset.evaluation_shard.get_requests(splits.VALIDATION)
        return metrics | model.compute_extra_metrics(windows, self.distributed)
