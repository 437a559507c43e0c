"""The best simple baseline of a run, and the fallback to it where validation shows the model to be worse."""

from dataclasses import dataclass, replace
from typing import Any

from distrec.core import telemetry
from distrec.tasks.next_item.baselines.counting import create_baseline
from distrec.tasks.next_item.evaluator import RankingResults, compute_accuracy_metrics
from distrec.tasks.next_item.model import NextItemModel
from distrec.tasks.next_item.model_specs import PRIMARY_METRIC
from distrec.tasks.next_item.split_evaluator import EPOCH_BUDGET, SplitEvaluator, get_sample_fraction
from distrec.tasks.next_item.top_k_recommender import TopKRecommender
from distrec.tasks.results import TrainingResult

# Of two baselines with equal validation scores, the earlier one is the best.
SIMPLE_BASELINES = ("popular", "trending", "repeat", "recent", "pairs", "itemknn", "ease")
# Where seen items are excluded, these are the same as `trending`.
OWN_ITEM_BASELINES = ("repeat", "recent")


@dataclass(frozen=True)
class BaselineComparison:
    """The simple baselines' results.

    Attributes:
        sample_metrics: By baseline and split, the accuracy on the sample of users that each epoch is validated on.
        name: The baseline with the best validation score on that sample.
        recommender: That baseline.
        results: Its results by split, on the same requests as the model's.
    """

    sample_metrics: dict[str, dict[str, dict[str, float]]]
    name: str
    recommender: TopKRecommender
    results: dict[str, RankingResults]

    def get_validation_score(self, name: str) -> float:
        return self.sample_metrics[name]["validation"][PRIMARY_METRIC]

    def to_metrics(self) -> dict[str, Any]:
        accuracy = {split_name: compute_accuracy_metrics(each.ranks) for split_name, each in self.results.items()}
        return {"baseline": {"name": self.name, **accuracy}, "baselines": self.sample_metrics}


def compare_baselines(model: NextItemModel, evaluator: SplitEvaluator) -> BaselineComparison:
    """Evaluate `SIMPLE_BASELINES` on the statistics of `model`."""
    names = [name for name in SIMPLE_BASELINES if not (evaluator.options.exclude_seen and name in OWN_ITEM_BASELINES)]
    recommenders = {name: TopKRecommender(create_baseline(name, model)) for name in names}
    results = {
        name: {split: evaluator.evaluate_split(recommender, split, EPOCH_BUDGET) for split in evaluator.split_names}
        for name, recommender in recommenders.items()
    }
    metrics = {
        name: {split: compute_accuracy_metrics(each.ranks) for split, each in results[name].items()} for name in names
    }
    best = max(names, key=lambda name: metrics[name]["validation"][PRIMARY_METRIC])
    for split in evaluator.split_names:
        if get_sample_fraction(evaluator.prepared, split, EPOCH_BUDGET) != get_sample_fraction(
            evaluator.prepared, split
        ):
            results[best][split] = evaluator.evaluate_split(recommenders[best], split)
    return BaselineComparison(metrics, best, recommenders[best], results[best])


def apply_fallback(
    evaluator: SplitEvaluator, baselines: BaselineComparison, result: TrainingResult
) -> TrainingResult | None:
    """The result of serving the best baseline in place of the model, or None unless it is better on validation."""
    score = result.metrics["validation"][PRIMARY_METRIC]
    baseline_score = result.metrics["baseline"]["validation"][PRIMARY_METRIC]
    if score >= baseline_score:
        return None
    telemetry.log_message(
        f"The saved model recommends by the baseline {baselines.name}: "
        f"its validation {PRIMARY_METRIC} is {baseline_score:.4f}, and that of {evaluator.config.model} {score:.4f}"
    )
    fallback = evaluator.build_result(baselines.recommender, baselines.results["validation"], {})
    replaced = {split: result.metrics[split] for split in evaluator.split_names}
    metrics = result.metrics | fallback.metrics | {"fallback": {"name": baselines.name, **replaced}}
    if "ranker" in metrics:
        metrics["ranker"] = metrics["ranker"] | {"used": False}
    return replace(fallback, metrics=metrics, without_reranker=result.without_reranker)
