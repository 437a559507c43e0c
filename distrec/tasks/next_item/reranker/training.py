"""Fit the reranker on held-out requests, which neither the model nor its statistics have seen.

Axes: B requests, C candidates, F features.
"""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from distrec.config.next_item import RerankerConfig
from distrec.config.run import OptimizerConfig
from distrec.core import telemetry
from distrec.core.devices import to_device
from distrec.core.distributed import DistributedContext
from distrec.data import ids
from distrec.data.sequences import SequenceWindows
from distrec.inference.batching import map_batches
from distrec.inference.top_k import RecommendOptions
from distrec.tasks.next_item.own_items import sum_by_item
from distrec.tasks.next_item.reranker.base_features import COLUMNS
from distrec.tasks.next_item.reranker.features import list_feature_names
from distrec.tasks.next_item.reranker.network import Reranker, RerankerBatch, assign_folds, is_new_item
from distrec.tasks.next_item.reranker.request_features import REQUEST_FEATURE_NAMES
from distrec.tasks.next_item.top_k_recommender import TopKRecommender
from distrec.training import loop
from distrec.training.batch_sampler import DistributedBatchSampler, LocalRange
from distrec.training.data_loader import InMemoryDataLoader
from distrec.training.trainer import GradientTrainer

# One phase of equal length per learning rate.
LEARNING_RATES = (6e-3, 1.5e-3)
EPOCHS, MIN_STEP_COUNT, MAX_STEP_COUNT = 12, 200, 800
STEPS_PER_EPOCH, MIN_BATCH_SIZE, MAX_BATCH_SIZE = 48, 32, 128
MIN_ROW_COUNT = 50
# A request costs a dot product per item, so a large catalog lowers `ranker.rows`, at most to `MIN_ROW_LIMIT`.
MAX_DOT_PRODUCTS, MIN_ROW_LIMIT = 8 * 10**9, 15_000
# The training requests whose time is hidden.
UNTIMED_FRACTION = 0.5
# `ranker.novelty=auto` for a model that excludes seen items.
UNSEEN_NOVELTY = 0.2


def fit_reranker(
    recommender: TopKRecommender,
    windows: SequenceWindows,
    feature_groups: Sequence[str],
    options: RecommendOptions,
    config: RerankerConfig,
    distributed: DistributedContext,
    seed: int,
) -> Reranker | None:
    """Fit a reranker for the model of `recommender`. Every worker calls this with its own requests.

    Returns None if fewer than `MIN_ROW_COUNT` of the `windows` have a label among their candidates.
    """
    start, total = _get_global_range(len(windows), distributed)
    max_count = min(config.rows, max(MIN_ROW_LIMIT, MAX_DOT_PRODUCTS // recommender.item_count))
    windows = windows[(start + np.arange(len(windows))) * max_count % max(1, total) < max_count]
    own_count = _count_own_candidates(recommender, windows, feature_groups, config, distributed)
    candidate_count = config.candidates + own_count
    hashes = ids.splitmix64(windows.request_times ^ windows.sequences.item_ids[windows.ends - 1])
    windows = replace(windows, request_times=windows.request_times * (hashes % 100 >= 100 * UNTIMED_FRACTION))

    def fit_subset(mask: np.ndarray) -> Reranker | None:
        if _get_global_range(int(mask.sum()), distributed)[1] < MIN_ROW_COUNT:
            return None
        examples = collect_examples(recommender, windows[mask], feature_groups, options, candidate_count)
        return _train_reranker(*examples, candidate_count, feature_groups, config, distributed, seed)

    # With shared weights, carts would cost the next order's NDCG several percent.
    reranker, cart_reranker = fit_subset(~windows.is_order_open), fit_subset(windows.is_order_open)
    if reranker is None:
        return cart_reranker
    reranker.cart = cart_reranker
    return reranker


def _train_reranker(
    examples: RerankerBatch,
    expected_new_count: float,
    candidate_count: int,
    feature_groups: Sequence[str],
    config: RerankerConfig,
    distributed: DistributedContext,
    seed: int,
) -> Reranker | None:
    examples = RerankerBatch(*(column.to(distributed.device) for column in vars(examples).values()))
    is_new_BC = is_new_item(examples.candidate_features_BCF)
    local_counts = (float((examples.labels_BC * is_new_BC).sum()), expected_new_count)
    new_count, expected_new_count = np.sum(distributed.all_gather_object(local_counts), axis=0)
    # From a few labels on items without events, the network would learn only to rank all such items last.
    if new_count < MIN_ROW_COUNT:
        examples.allowed_BC.logical_and_(~is_new_BC)
        examples.labels_BC.mul_(~is_new_BC)
    start, total = _get_global_range(len(examples), distributed)
    if total < MIN_ROW_COUNT:
        return None

    torch.manual_seed(seed)
    reranker = Reranker(candidate_count, feature_groups, total)
    reranker.mean, reranker.scale = _compute_standardization(
        examples.candidate_features_BCF, examples.allowed_BC, distributed
    )
    reranker.request_mean, reranker.request_scale = _compute_standardization(
        examples.request_features_BR[:, None], examples.allowed_BC.any(1, keepdim=True), distributed
    )
    if new_count < MIN_ROW_COUNT:
        reranker.new_item_odds.fill_(float((new_count + 1) / (expected_new_count + 1)))
    # With a mean weight of 1 per request, the penalties mean the same for orders as for single events.
    examples.labels_BC.mul_(total / distributed.all_reduce(examples.labels_BC.sum()).clamp(min=1))
    batch_size = int(np.clip(total // STEPS_PER_EPOCH, MIN_BATCH_SIZE, MAX_BATCH_SIZE))
    local_range = LocalRange(0, total, slice(start, start + len(examples)))
    sampler = DistributedBatchSampler([local_range], total, batch_size, seed)
    loader = InMemoryDataLoader(sampler, lambda rows, _: examples[rows])
    step_count = np.clip(EPOCHS * sampler.step_count, MIN_STEP_COUNT, MAX_STEP_COUNT)
    epoch_count = math.ceil(step_count / sampler.step_count / len(LEARNING_RATES))
    for phase, learning_rate in enumerate(LEARNING_RATES):
        trainer = GradientTrainer(reranker, distributed, OptimizerConfig(learning_rate=learning_rate, average=0.99))
        epochs = range(1 + phase * epoch_count, 1 + (phase + 1) * epoch_count)
        loop.run_epochs(trainer, loader, epochs, "Ranker epoch")
    auto_novelty = 0 if "own_items" in feature_groups else UNSEEN_NOVELTY
    reranker.apply_popularity_penalty(auto_novelty if config.novelty == "auto" else config.novelty)
    return reranker


def collect_examples(
    recommender: TopKRecommender,
    windows: SequenceWindows,
    feature_groups: Sequence[str],
    options: RecommendOptions,
    candidate_count: int,
) -> tuple[RerankerBatch, float]:
    """The `windows` that have a label among their candidates, with their features.

    Also returns the number of labels that the model expects among the candidates without events.
    """
    device, item_count = recommender.device, recommender.item_count
    shape, label_weights = (
        (len(windows), min(candidate_count, item_count)),
        recommender.model.config.types.label_weights,
    )

    def collect_batch(rows: slice) -> tuple[RerankerBatch, Tensor]:
        batch = windows[rows]
        candidates, features = recommender.retrieve_candidates(batch, feature_groups, shape[1], shape[1], options)
        labels, allowed_BC = batch.get_label_windows(), candidates.scores > -np.inf
        # An order of n lines weighs as much as n ** 0.75 single events.
        weights = label_weights[labels.sequences.event_types[labels.event_indices]]
        label_matrix = sum_by_item(labels, weights / labels.lengths[labels.window_indices] ** 0.25, item_count)
        labels_BC = label_matrix[np.arange(len(batch))[:, None], candidates.items].toarray() * allowed_BC
        columns = (to_device(column, device) for column in (allowed_BC, labels_BC, assign_folds(batch)))
        examples = RerankerBatch(features.candidate_BCF.half(), features.request_BR, *columns)
        is_new_BC = is_new_item(features.candidate_BCF) & examples.allowed_BC
        expected_new_count = (features.candidate_BCF[:, :, COLUMNS["score"]].exp() * is_new_BC).sum()
        return examples[np.flatnonzero(labels_BC.any(axis=1))], expected_new_count

    # Allocated for every request. On a CPU, the pages beyond the kept rows are never touched.
    columns = (
        torch.empty(*shape, len(list_feature_names(feature_groups)), dtype=torch.float16, device=device),
        torch.empty(len(windows), len(REQUEST_FEATURE_NAMES), device=device),
        torch.empty(shape, dtype=torch.bool, device=device),
        torch.empty(shape, device=device),
        torch.empty(len(windows), dtype=torch.int64, device=device),
    )
    row_count, expected_new_count = 0, torch.zeros((), device=device)
    with telemetry.track_progress("Finding candidates", len(windows)) as advance:
        for rows, (examples, expected) in map_batches(collect_batch, len(windows), recommender.batch_size):
            for column, values in zip(columns, vars(examples).values(), strict=True):
                column[row_count : row_count + len(examples)] = values
            row_count, expected_new_count = row_count + len(examples), expected_new_count + expected
            advance(rows.stop - rows.start)
    return RerankerBatch(*(column[:row_count] for column in columns)), float(expected_new_count)


def _count_own_candidates(
    recommender: TopKRecommender,
    windows: SequenceWindows,
    feature_groups: Sequence[str],
    config: RerankerConfig,
    distributed: DistributedContext,
) -> int:
    """The candidates that are added for a user's own items: as many as nine in ten `windows` have events."""
    if "own_items" not in feature_groups:
        return 0
    lengths = np.concatenate(distributed.all_gather_object(windows.lengths))
    return min(config.candidates, int(np.quantile(lengths, 0.9))) if len(lengths) else 0


def _get_global_range(count: int, distributed: DistributedContext) -> tuple[int, int]:
    """The index of this worker's first row among all workers' rows, and their total."""
    counts = distributed.all_gather_object(count)
    return sum(counts[: distributed.rank]), sum(counts)


def _compute_standardization(
    features_BCF: Tensor, allowed_BC: Tensor, distributed: DistributedContext
) -> tuple[Tensor, Tensor]:
    """Each feature's mean over the allowed candidates of all workers, and the inverse of its standard deviation."""
    sums_3F = torch.zeros(3, features_BCF.shape[2], dtype=torch.float64, device=features_BCF.device)
    for chunk_BCF, mask_BC in zip(features_BCF.split(64), allowed_BC.split(64), strict=True):
        values_NF, weights_N = chunk_BCF.flatten(0, 1).double(), mask_BC.flatten().double()
        sums_3F += torch.stack(
            [weights_N.sum().expand(sums_3F.shape[1]), weights_N @ values_NF, weights_N @ values_NF.square()]
        )
    count_F, total_F, squares_F = distributed.all_reduce(sums_3F)
    mean_F = total_F / count_F.clamp(min=1)
    deviation_F = (squares_F / count_F.clamp(min=1) - mean_F**2).clamp(min=0).sqrt()
    # The floor keeps a feature that is nearly always 0 from dominating a score when it is not.
    return mean_F.float(), torch.where(deviation_F > 1e-4, 1 / deviation_F.clamp(min=0.05), 0).float()
