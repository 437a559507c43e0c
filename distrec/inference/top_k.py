"""Exact top-k selection from rows of scores. Axes: B rows, V items, K ranks."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from distrec.core.errors import DistrecError
from distrec.core.jit import jit
from distrec.data.sequences import SequenceWindows
from distrec.inference.filters import RetrievalFilters, ScoreEntries


@dataclass(frozen=True)
class RecommendOptions:
    """The options that all requests of a batch share.

    Attributes:
        exclude_seen: Whether the items of a request's history are excluded.
        available: Per item, whether it may be recommended. None allows all.
        novelty: Subtracted from a score for each unit of the item's log-popularity.
        point_in_time: Whether a request without a time is answered as of its last event, rather than as of the newest
            data. For held-out targets from all over the past.
    """

    exclude_seen: bool
    available: np.ndarray | None = None
    novelty: float = 0.0
    point_in_time: bool = False

    def build_filters(self, windows: SequenceWindows) -> RetrievalFilters:
        """The filters for `exclude_seen` and `available`."""
        return RetrievalFilters(
            (ScoreEntries.from_exclusions(windows.window_indices, windows.item_ids),) if self.exclude_seen else (),
            available_V=None if self.available is None else torch.tensor(self.available),
        )


@dataclass(frozen=True)
class TopKResult:
    """Best first. Where fewer than k items are allowed, the rest of a row has the score minus infinity."""

    items: np.ndarray
    scores: np.ndarray

    @classmethod
    def from_tensors(cls, items_BK: Tensor, scores_BK: Tensor) -> TopKResult:
        """Copy to the host in one transfer."""
        items, scores = torch.stack([items_BK.int(), scores_BK.view(torch.int32)]).cpu().numpy()
        scores = scores.view(np.float32)
        # NaN is selected before every number, so a row that has one has it here.
        if not (scores < np.inf).all():
            raise DistrecError("the model's scores are not finite; train it again with a lower optimiser.learning_rate")
        return cls(items.astype(np.int64), scores)


class TopKAccumulator:
    """The k best columns of each row, over chunks of columns."""

    def __init__(self, row_count: int, k: int, device: torch.device) -> None:
        self.scores_BK = torch.full((row_count, k), -torch.inf, device=device)
        self.items_BK = torch.zeros((row_count, k), dtype=torch.int64, device=device)
        # On a CPU, each row is a heap with its worst entry first. Most scores cost one comparison with that entry.
        self.uses_heaps = device.type == "cpu"

    def add_chunk(self, scores_BV: Tensor, start: int = 0) -> None:
        """Consider `scores_BV`, whose columns are the items from `start`."""
        if self.uses_heaps:
            _push_rows(scores_BV.contiguous().numpy(), start, self.scores_BK.numpy(), self.items_BK.numpy())
            return
        k = self.items_BK.shape[1]
        scores_BK, columns_BK = scores_BV.topk(min(k, scores_BV.shape[1]), sorted=False)
        self.scores_BK, order_BK = torch.cat([self.scores_BK, scores_BK], 1).topk(k)
        self.items_BK = torch.cat([self.items_BK, columns_BK + start], 1).gather(1, order_BK)

    def get_sorted(self) -> tuple[Tensor, Tensor]:
        """The scores and the items, best first. Call it once, after the last chunk."""
        if self.uses_heaps:
            _sort_heaps(self.scores_BK.numpy(), self.items_BK.numpy())
        return self.scores_BK, self.items_BK


def select_top_k(scores_BV: Tensor, k: int) -> tuple[Tensor, Tensor]:
    """The `k` best float32 scores of each row and their columns, best first."""
    accumulator = TopKAccumulator(len(scores_BV), min(k, scores_BV.shape[1]), scores_BV.device)
    accumulator.add_chunk(scores_BV)
    return accumulator.get_sorted()


def select_allowed_top_k(scores_BV: Tensor, seen: SequenceWindows, k: int, options: RecommendOptions) -> TopKResult:
    """The `k` best items that `options` allow. Overwrites the scores of the others."""
    filters = options.build_filters(seen).to(scores_BV.device)
    filters.apply_exclusions(scores_BV, 0, scores_BV.shape[1])
    filters.apply_adjustments(scores_BV, 0, scores_BV.shape[1])
    scores_BK, items_BK = select_top_k(scores_BV, k)
    return TopKResult.from_tensors(items_BK, scores_BK)


@jit
def replace_heap_root(
    scores: np.ndarray, items: np.ndarray, size: int, score: np.float32, item: int | np.int64
) -> None:
    """Replace the worst entry of a heap of `size`. Of two equal scores, that of the higher item is the worse."""
    parent = 0
    while 2 * parent + 1 < size:
        left = 2 * parent + 1
        right = min(left + 1, size - 1)
        is_right_worse = (scores[right] < scores[left]) | (
            (scores[right] == scores[left]) & (items[right] > items[left])
        )
        child = right if is_right_worse else left
        if score < scores[child] or (score == scores[child] and item > items[child]):
            break
        scores[parent], items[parent], parent = scores[child], items[child], child
    scores[parent], items[parent] = score, item


@jit
def _push_rows(scores: np.ndarray, start: int, heap_scores: np.ndarray, heap_items: np.ndarray) -> None:
    for row in range(len(scores)):
        values, heap, items = scores[row], heap_scores[row], heap_items[row]
        threshold = heap[0]
        for column in range(len(values)):
            if not values[column] <= threshold:
                score = np.float32(np.inf) if np.isnan(values[column]) else np.float32(values[column])
                replace_heap_root(heap, items, len(heap), score, start + column)
                threshold = heap[0]


@jit
def _sort_heaps(heap_scores: np.ndarray, heap_items: np.ndarray) -> None:
    for row in range(len(heap_scores)):
        scores, items = heap_scores[row], heap_items[row]
        for size in range(len(scores) - 1, 0, -1):
            score, item = scores[size], items[size]
            scores[size], items[size] = scores[0], items[0]
            replace_heap_root(scores, items, size, score, item)
