"""The reranker's role in a run: the data that it is fitted on, and whether the saved model uses it."""

from dataclasses import replace

import numpy as np

from distrec.core import telemetry
from distrec.data import splits
from distrec.data.schema.columns import ITEM
from distrec.inference.top_k import RecommendOptions
from distrec.tasks.next_item.baselines.comparison import BaselineComparison
from distrec.tasks.next_item.dataset import drop_history_of_some_carts, get_training_target_indices
from distrec.tasks.next_item.evaluator import compute_accuracy_metrics
from distrec.tasks.next_item.model_specs import PRIMARY_METRIC
from distrec.tasks.next_item.recommender import NextItemRecommender
from distrec.tasks.next_item.reranker.network import Reranker
from distrec.tasks.next_item.reranker.training import fit_reranker
from distrec.tasks.next_item.split_evaluator import SplitEvaluator
from distrec.tasks.next_item.splitting import select_cart_targets
from distrec.tasks.next_item.top_k_recommender import TopKRecommender
from distrec.tasks.results import TrainingResult

# EASE feeds the reranker if its validation score is at least this fraction of the model's.
MIN_EASE_SCORE_FRACTION = 0.7
# With orders and fewer validation requests than this, the refit adds the test requests to the reranker's.
MAX_REQUESTS_FOR_REFIT = 5000


def select_feature_groups(evaluator: SplitEvaluator, baselines: BaselineComparison, model_score: float) -> list[str]:
    """The keys of `FEATURE_GROUPS` that suit the log."""
    has_orders = evaluator.prepared.dataset.event_types.has_orders
    is_used = {
        "base": True,
        "own_items": not evaluator.options.exclude_seen,
        "user_ease": has_orders or baselines.get_validation_score("ease") >= MIN_EASE_SCORE_FRACTION * model_score,
        "orders": has_orders,
    }
    return [name for name in is_used if is_used[name]]


def select_reranker(
    evaluator: SplitEvaluator, recommender: TopKRecommender, baselines: BaselineComparison, base_result: TrainingResult
) -> tuple[Reranker | None, TrainingResult]:
    """Fit a reranker on the validation split, and keep it if it improves on `base_result` for out-of-fold users."""
    shard, config = evaluator.local_dataset.evaluation_shard, evaluator.config
    base_score = base_result.metrics["validation"][PRIMARY_METRIC]
    windows, groups = (
        shard.get_reranker_requests(splits.VALIDATION),
        select_feature_groups(evaluator, baselines, base_score),
    )
    reranker = fit_reranker(
        recommender, windows, groups, evaluator.options, config.ranker, evaluator.distributed, config.seed
    )
    if reranker is None:
        telemetry.log_message("The ranker is not used: too few validation targets to fit it on")
        metrics = base_result.metrics | {"ranker": {"used": False}}
        return None, replace(base_result, metrics=metrics, without_reranker=base_result)

    validation = evaluator.evaluate_split(recommender.with_reranker(reranker, out_of_fold=True), "validation")
    accuracy = compute_accuracy_metrics(validation.ranks)
    score = accuracy[PRIMARY_METRIC]
    reranker_metrics = {"ranker": {"used": score > base_score, "validation": accuracy}}
    telemetry.log_message(
        f"The ranker {'helps' if score > base_score else 'is not used'}: "
        f"validation {PRIMARY_METRIC} {score:.4f} with it, {base_score:.4f} without"
    )
    if score <= base_score:
        return None, replace(base_result, metrics=base_result.metrics | reranker_metrics, without_reranker=base_result)
    result = evaluator.build_result(recommender.with_reranker(reranker), validation, reranker_metrics)
    base_metrics = {name: base_result.metrics[name] for name in evaluator.split_names}
    metrics = base_result.metrics | result.metrics | {"without_ranker": base_metrics}
    return reranker, replace(result, metrics=metrics, without_reranker=base_result)


def add_test_requests(evaluator: SplitEvaluator, recommender: TopKRecommender, reranker: Reranker) -> Reranker:
    """After evaluation, fit a reranker with few validation requests again, on those of both held-out splits."""
    dataset, config = evaluator.prepared.dataset, evaluator.config
    has_few_orders = dataset.event_types.has_orders and dataset.target_counts["validation"] < MAX_REQUESTS_FOR_REFIT
    if not (has_few_orders and evaluator.prepared.refit_statistics_uri and "test" in evaluator.split_names):
        return reranker
    windows = evaluator.local_dataset.evaluation_shard.get_reranker_requests([splits.VALIDATION, splits.TEST])
    arguments = (reranker.feature_groups, evaluator.options, config.ranker, evaluator.distributed, config.seed)
    return fit_reranker(recommender, windows, *arguments) or reranker


def refit_reranker(evaluator: SplitEvaluator, base_model: NextItemRecommender, seen_until: int) -> Reranker | None:
    """Fit on the training events after `seen_until`, with features from `base_model`, which has not seen them."""
    prepared, config = evaluator.prepared, evaluator.config
    training_windows = evaluator.local_dataset.evaluation_shard.get_training_windows(include_held_out=False)
    sequences, event_types = training_windows.sequences, prepared.dataset.event_types
    targets = get_training_target_indices(training_windows, event_types)
    targets = targets[(sequences.timestamps[targets] > seen_until) & sequences.order_starts[targets]]
    is_new_target = np.zeros(len(sequences.item_ids), bool)
    is_new_target[targets] = True
    targets = np.union1d(targets, select_cart_targets(sequences, is_new_target * splits.VALIDATION, is_new_target))
    windows = drop_history_of_some_carts(sequences.get_prefix_windows(targets))
    windows, item_ids = base_model.translate_windows(windows, prepared.catalog[ITEM], event_types)
    assert base_model.reranker is not None
    return fit_reranker(
        base_model.top_k_recommender if not base_model.manifest["fallback"] else TopKRecommender(base_model.model),
        windows[(item_ids >= 0) & (windows.lengths > 0)],
        base_model.reranker.feature_groups,
        RecommendOptions(prepared.exclude_seen),
        config.ranker,
        evaluator.distributed,
        config.seed,
    )
