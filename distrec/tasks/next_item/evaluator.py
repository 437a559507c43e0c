"""Rank the labels of held-out requests among all items, and compute accuracy metrics from the ranks."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from distrec.core import telemetry
from distrec.core.arrays import expand_ranges, lengths_to_offsets
from distrec.core.distributed import DistributedContext
from distrec.data.sequences import SequenceWindows
from distrec.inference.batching import map_batches
from distrec.inference.top_k import RecommendOptions, TopKResult
from distrec.tasks.next_item.dataset import find_repeated_labels
from distrec.tasks.next_item.event_types import EventTypeVocabulary
from distrec.tasks.next_item.recommender import NextItemRecommender
from distrec.tasks.next_item.top_k_recommender import TopKRecommender

CUTOFFS = (1, 5, 10, 20)
MISS_RANK = max(CUTOFFS) + 1
COVERAGE_CUTOFF = 10


@dataclass(frozen=True)
class LabelRanks:
    """The ranks of the labels of several requests.

    Attributes:
        values: The rank of each label, from 1 to `MISS_RANK`, grouped by request.
        label_counts: The number of labels of each request, which is at least 1.
    """

    values: np.ndarray
    label_counts: np.ndarray

    def __len__(self) -> int:
        return len(self.label_counts)

    @classmethod
    def concatenate(cls, chunks: Sequence[LabelRanks]) -> LabelRanks:
        return cls(
            np.concatenate([each.values for each in chunks]), np.concatenate([each.label_counts for each in chunks])
        )

    def select_labels(self, label_mask: np.ndarray) -> LabelRanks:
        """Keep the labels in `label_mask`, and the requests that have any."""
        counts = np.diff(lengths_to_offsets(label_mask)[lengths_to_offsets(self.label_counts)])
        return LabelRanks(self.values[label_mask], counts[counts > 0])

    def select_requests(self, request_mask: np.ndarray) -> LabelRanks:
        return self.select_labels(np.repeat(request_mask, self.label_counts))


@dataclass(frozen=True)
class RankingResults:
    """The results of all workers' requests, in the same order at any worker count. A user's requests are adjacent.

    Attributes:
        ranks: The rank of each label.
        label_item_ids: The item of each label.
        is_repeat: Per label, whether its item is in the request's history.
        is_first_of_user: Per request, whether it is its user's first.
        history_lengths: Per request, the number of events in its history.
        is_same_time: Per request, whether its labels have the timestamp of the previous event.
        event_types: Per request, the type code of its labels.
        recommendation_counts: Per item, the number of requests that have it in their top `COVERAGE_CUTOFF`.
    """

    ranks: LabelRanks
    label_item_ids: np.ndarray
    is_repeat: np.ndarray
    is_first_of_user: np.ndarray
    history_lengths: np.ndarray
    is_same_time: np.ndarray
    event_types: np.ndarray
    recommendation_counts: np.ndarray


def evaluate_ranking(
    recommender: TopKRecommender, requests: SequenceWindows, options: RecommendOptions, distributed: DistributedContext
) -> RankingResults:
    """Every worker passes its own `requests`, which may be empty, and receives the results of all workers."""
    sequences, labels = requests.sequences, requests.get_label_windows()
    ranks, recommendation_counts = _rank_labels(recommender, requests, labels.item_ids, labels.lengths, options)
    local_columns = (
        labels.item_ids,
        find_repeated_labels(requests),
        np.diff(requests.sequence_starts, prepend=-1) > 0,
        requests.lengths.astype(np.int32),
        sequences.timestamps[requests.ends] == sequences.timestamps[requests.ends - 1],
        sequences.event_types[requests.ends],
    )
    gathered = distributed.all_gather_object((ranks, *local_columns, recommendation_counts))
    worker_ranks, *columns, worker_counts = zip(*gathered, strict=True)
    telemetry.record_metric({"stage": "Scoring"}, stage_rows=sum(map(len, worker_ranks)))
    return RankingResults(
        LabelRanks.concatenate(worker_ranks), *[*map(np.concatenate, columns), np.sum(worker_counts, axis=0)]
    )


def rank_with_saved_model(
    saved_model: NextItemRecommender,
    item_ids: pa.Array,
    event_types: EventTypeVocabulary,
    requests: SequenceWindows,
    distributed: DistributedContext,
) -> LabelRanks:
    """The ranks that `saved_model` gives the labels of all workers' `requests`. An item that it lacks is a miss.

    `item_ids` and `event_types` are the catalog and the vocabulary that `requests` are encoded with.
    """
    labels = requests.get_label_windows()
    label_item_ids = saved_model.lookup_item_indices(item_ids)[labels.item_ids]
    translated = saved_model.translate_windows(requests, item_ids, event_types)[0]
    options = RecommendOptions(saved_model.manifest["exclude_seen"])
    ranks = _rank_labels(saved_model.top_k_recommender, translated, label_item_ids, labels.lengths, options)[0]
    return LabelRanks.concatenate(distributed.all_gather_object(ranks))


def _rank_labels(
    recommender: TopKRecommender,
    requests: SequenceWindows,
    label_item_ids: np.ndarray,
    label_counts: np.ndarray,
    options: RecommendOptions,
) -> tuple[LabelRanks, np.ndarray]:
    """Also returns how often each item is recommended."""
    ranks, offsets = np.empty(len(label_item_ids), np.uint8), lengths_to_offsets(label_counts)
    recommendation_counts = np.zeros(recommender.item_count, np.int64)

    def recommend_batch(rows: slice) -> TopKResult:
        return recommender.recommend_top_k(requests[rows], MISS_RANK, options)

    with telemetry.track_progress("Scoring", len(requests)) as advance:
        for batch, top_k in map_batches(recommend_batch, len(requests), recommender.batch_size):
            label_indices, rows = expand_ranges(offsets[:-1][batch], offsets[1:][batch])
            label_top_k = TopKResult(top_k.items[rows], top_k.scores[rows])
            ranks[label_indices] = compute_target_ranks(label_top_k, label_item_ids[label_indices])
            is_valid = top_k.scores[:, :COVERAGE_CUTOFF] > -np.inf
            np.add.at(recommendation_counts, top_k.items[:, :COVERAGE_CUTOFF][is_valid], 1)
            advance(batch.stop - batch.start)
    return LabelRanks(ranks, label_counts), recommendation_counts


def compute_target_ranks(top_k: TopKResult, item_ids: np.ndarray) -> np.ndarray:
    """The rank of `item_ids[i]` in row `i` of `top_k`. An item ranks behind every other item with an equal score."""
    scores = np.where(top_k.items == item_ids[:, None], top_k.scores, -np.inf).max(axis=1)
    return np.where(scores > -np.inf, (top_k.scores >= scores[:, None]).sum(axis=1), MISS_RANK)


def compute_per_target_metric(ranks: LabelRanks, metric: str) -> np.ndarray:
    """Each request's value of `metric`, which is `recall@K`, `ndcg@K` or `mrr@K`."""
    name, cutoff = metric.split("@")
    is_hit, starts = ranks.values <= int(cutoff), lengths_to_offsets(ranks.label_counts)[:-1]
    if name == "recall":
        return np.add.reduceat(is_hit, starts, dtype=float) / ranks.label_counts
    if name == "mrr":
        return np.maximum.reduceat(is_hit / ranks.values, starts)
    ideal_gains = np.cumsum(1 / np.log2(np.arange(int(cutoff)) + 2))[np.minimum(ranks.label_counts, int(cutoff)) - 1]
    return np.add.reduceat(is_hit / np.log2(ranks.values + 1.0), starts) / ideal_gains


def compute_accuracy_metrics(ranks: LabelRanks) -> dict[str, float]:
    metrics = [f"{name}@{cutoff}" for name in ("recall", "ndcg", "mrr") for cutoff in CUTOFFS]
    return {metric: float(compute_per_target_metric(ranks, metric).mean()) for metric in metrics}
