"""One worker's part of fine-tuning a saved next-item model on new events."""

from dataclasses import replace

from distrec.core.distributed import DistributedContext
from distrec.data.schema.columns import ITEM
from distrec.tasks.context import WarmStartOptions
from distrec.tasks.next_item.baselines.comparison import apply_fallback, compare_baselines
from distrec.tasks.next_item.baselines.counting import create_baseline
from distrec.tasks.next_item.evaluator import compute_per_target_metric, rank_with_saved_model
from distrec.tasks.next_item.model_specs import PRIMARY_METRIC
from distrec.tasks.next_item.preprocessing import PreparedSequenceData
from distrec.tasks.next_item.recommender import NextItemRecommender
from distrec.tasks.next_item.reranker.selection import refit_reranker
from distrec.tasks.next_item.saving import save_trained_model
from distrec.tasks.next_item.top_k_recommender import TopKRecommender
from distrec.tasks.next_item.training_job import NextItemTrainingJob
from distrec.tasks.results import TrainingResult
from distrec.training import loop

# The reranker is refitted if at least this fraction of the events is new to the base model.
RERANKER_REFIT_FRACTION = 0.03


def fine_tune(
    prepared: PreparedSequenceData, options: WarmStartOptions, distributed: DistributedContext
) -> TrainingResult:
    base_model = NextItemRecommender(options.base_model, distributed.device)
    reranker, cold_start_epochs = base_model.reranker, base_model.manifest["epochs"]
    job = NextItemTrainingJob(prepared, distributed, base_model)
    evaluator = job.evaluator
    if reranker and "orders" in reranker.feature_groups and not prepared.dataset.event_types.has_orders:
        reranker = None
    if reranker and options.unseen_fraction >= RERANKER_REFIT_FRACTION:
        reranker = refit_reranker(evaluator, base_model, options.seen_until) or reranker
    history = job.continue_training(False, 1, cold_start_epochs, options.unseen_fraction)
    recommender = job.create_recommender(reranker)
    baselines, fallback = compare_baselines(job.model, evaluator), None
    run_metrics = evaluator.summarize_run(job.model, loop.FitResult(len(history), history)) | baselines.to_metrics()
    result = evaluator.build_result(recommender, evaluator.evaluate_split(recommender, "validation"), run_metrics)
    if prepared.config.rerank and (fallback_result := apply_fallback(evaluator, baselines, result)):
        result, recommender, fallback = fallback_result, baselines.recommender, baselines.name
    result = evaluator.add_secondary_tasks(result, recommender)

    trivial = evaluator.evaluate_split(TopKRecommender(create_baseline("trending", job.model)), "validation")
    reference_ranks = {"baseline": baselines.results["validation"].ranks, "trivial": trivial.ranks}
    if options.current_model:
        windows = evaluator.get_validation_windows()
        current_model = NextItemRecommender(options.current_model, distributed.device)
        reference_ranks["current"] = rank_with_saved_model(
            current_model, prepared.catalog[ITEM], prepared.dataset.event_types, windows, distributed
        )
    job.refit_model(len(history) + 1, cold_start_epochs, options.held_out_fraction)
    save_trained_model(prepared, distributed, job.model, reranker, fallback, job.ivf_parameters, cold_start_epochs)
    values = {name: compute_per_target_metric(ranks, PRIMARY_METRIC) for name, ranks in reference_ranks.items()}
    return replace(result, reference_values=values)
