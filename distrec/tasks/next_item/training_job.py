"""One worker's part of a next-item run. All workers make the same calls in the same order."""

import torch

from distrec.core.distributed import DistributedContext
from distrec.inference.ivf_index import IvfParameters
from distrec.tasks.model_registry import get_model_spec
from distrec.tasks.next_item.baselines.comparison import apply_fallback, compare_baselines
from distrec.tasks.next_item.encoder_training import EncoderTraining
from distrec.tasks.next_item.evaluator import RankingResults, compute_accuracy_metrics
from distrec.tasks.next_item.indexing import fit_index
from distrec.tasks.next_item.local_dataset import LocalSequenceDataset
from distrec.tasks.next_item.model import ModelConfig, NextItemModel
from distrec.tasks.next_item.preprocessing import PreparedSequenceData
from distrec.tasks.next_item.recommender import NextItemRecommender
from distrec.tasks.next_item.reranker.network import Reranker
from distrec.tasks.next_item.reranker.selection import add_test_requests, select_reranker
from distrec.tasks.next_item.saving import save_trained_model
from distrec.tasks.next_item.sequence_encoder import SequenceEncoder
from distrec.tasks.next_item.split_evaluator import EPOCH_BUDGET, SplitEvaluator, get_loaded_fraction
from distrec.tasks.next_item.statistics import ItemStatistics
from distrec.tasks.next_item.top_k_recommender import TopKRecommender
from distrec.tasks.next_item.warm_start import warm_start_from
from distrec.tasks.results import TrainingResult
from distrec.training import loop

# The refit after training from scratch runs as many epochs as fine-tuning on this fraction of new events.
REFIT_FRACTION = 0.1


def run_training_job(prepared: PreparedSequenceData, distributed: DistributedContext) -> TrainingResult:
    """Train from scratch, evaluate, select the reranker, refit on all events and save."""
    job = NextItemTrainingJob(prepared, distributed)
    fit_result, validation = job.fit_model()
    recommender = job.create_recommender()
    evaluator, baselines = job.evaluator, compare_baselines(job.model, job.evaluator)
    run_metrics = evaluator.summarize_run(job.model, fit_result) | baselines.to_metrics()
    result = evaluator.build_result(recommender, validation, run_metrics)
    reranker = fallback = None
    if prepared.config.rerank:
        reranker, result = select_reranker(evaluator, recommender, baselines, result)
        recommender = recommender.with_reranker(reranker, out_of_fold=not prepared.config.split.test)
        if fallback_result := apply_fallback(evaluator, baselines, result):
            result, recommender, reranker, fallback = fallback_result, baselines.recommender, None, baselines.name
    result = evaluator.add_secondary_tasks(result, recommender)
    reranker = reranker and add_test_requests(evaluator, recommender, reranker)
    # Frees the feature tables and the index before the refit.
    del recommender, baselines
    job.refit_model(fit_result.best_epoch + 1, fit_result.best_epoch, REFIT_FRACTION)
    save_trained_model(prepared, distributed, job.model, reranker, fallback, job.ivf_parameters, fit_result.best_epoch)
    return result


class NextItemTrainingJob:
    """A worker's data, model and index. `base_model`, if given, initializes the weights."""

    def __init__(
        self,
        prepared: PreparedSequenceData,
        distributed: DistributedContext,
        base_model: NextItemRecommender | None = None,
    ) -> None:
        self.prepared = prepared
        self.distributed = distributed
        self.config = config = prepared.config
        self.local_dataset = LocalSequenceDataset(prepared.dataset, config, distributed, get_loaded_fraction(prepared))
        self.evaluator = SplitEvaluator(prepared, self.local_dataset, distributed)
        self.ivf_parameters: IvfParameters | None = None
        torch.manual_seed(config.seed)
        self.model = self._create_model(config.model, ItemStatistics.from_directory(prepared.statistics_uri))
        if base_model:
            warm_start_from(self.model, prepared.catalog, base_model.model, base_model.catalogue)
        # A model that only counts has no parameters to train.
        self.training = None
        if isinstance(self.model, SequenceEncoder):
            self.training = EncoderTraining(self.model, prepared, self.local_dataset, distributed)
        self.trainer = self.training and self.training.trainer

    def fit_model(self) -> tuple[loop.FitResult, RankingResults]:
        """Train with early stopping, fit the index, and also return the best epoch's validation results."""
        evaluator = self.evaluator
        if self.training is None:
            return loop.FitResult(0, []), evaluator.evaluate_split(TopKRecommender(self.model), "validation")
        results_by_epoch: dict[int, RankingResults] = {}

        def validate_epoch(epoch: int) -> loop.Metrics:
            results_by_epoch[epoch] = evaluator.evaluate_split(TopKRecommender(self.model), "validation", EPOCH_BUDGET)
            return compute_accuracy_metrics(results_by_epoch[epoch].ranks)

        fit_result = self.training.fit_encoder(validate_epoch)
        self.ivf_parameters = fit_index(self.training.encoder, evaluator)
        if evaluator.has_same_epoch_sample and fit_result.best_epoch in results_by_epoch and not self.ivf_parameters:
            return fit_result, results_by_epoch[fit_result.best_epoch]
        return fit_result, evaluator.evaluate_split(self.create_recommender(), "validation")

    def continue_training(
        self, include_held_out: bool, first_epoch: int, cold_start_epochs: int, unseen_fraction: float
    ) -> list[loop.Metrics]:
        """Call `EncoderTraining.run_epochs`, and fit the index to the updated weights."""
        if self.training is None:
            return []
        history = self.training.run_epochs(include_held_out, first_epoch, cold_start_epochs, unseen_fraction)
        self.ivf_parameters = fit_index(self.training.encoder, self.evaluator)
        return history

    def refit_model(self, first_epoch: int, cold_start_epochs: int, unseen_fraction: float) -> None:
        """Add the held-out events to the statistics and train on all events, if the run refits."""
        if self.prepared.refit_statistics_uri:
            self.model.set_statistics(ItemStatistics.from_directory(self.prepared.refit_statistics_uri))
            self.continue_training(True, first_epoch, cold_start_epochs, unseen_fraction)

    def create_recommender(self, reranker: Reranker | None = None) -> TopKRecommender:
        """Return the recommender that the saved model would use."""
        return TopKRecommender(self.model, reranker, self.ivf_parameters)

    def _create_model(self, name: str, statistics: ItemStatistics) -> NextItemModel:
        config, prepared = self.config, self.prepared
        model = get_model_spec(name).create_model(
            ModelConfig(config.network, config.graph, prepared.features, prepared.dataset.event_types, config.precision)
        )
        model.set_statistics(statistics)
        return model
