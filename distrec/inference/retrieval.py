"""Exact top-k retrieval. Axes: B queries, V items, K ranks, D embedding dimension."""

from abc import ABC, abstractmethod
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from scipy import sparse
from torch import Tensor

from distrec.core.jit import jit
from distrec.inference.filters import RetrievalFilters, merge_entries
from distrec.inference.top_k import TopKAccumulator, replace_heap_root

# The most scores that exist at once. On a CPU they should stay in the cache between the passes over them.
CPU_CHUNK_SCORE_COUNT, GPU_CHUNK_SCORE_COUNT = 1 << 21, 1 << 27


class SoftmaxNormalizer(NamedTuple):
    """The maximum and the log-sum-exp of each query's scores, over the items that are not excluded."""

    max_scores_B: Tensor
    log_sums_B: Tensor


class RetrievedItems(NamedTuple):
    """Best first, by the filtered score. A rank without an allowed item has minus infinity and an arbitrary item."""

    items_BK: Tensor
    scores_BK: Tensor
    normalizer: SoftmaxNormalizer | None = None


class Retriever[Queries: Tensor | sparse.csr_array](ABC):
    """Finds the best items for a batch of queries, on `device` and without waiting for it."""

    def __init__(self, item_count: int, device: torch.device) -> None:
        self.item_count = item_count
        self.device = device

    @abstractmethod
    def score_range(self, queries: Queries, start: int, stop: int) -> Tensor:
        """A new contiguous float32 matrix with the scores of the items from `start` to `stop`."""

    @abstractmethod
    def score_items(self, queries: Queries, items_BK: Tensor) -> Tensor:
        """The unfiltered scores of `items_BK`."""

    def retrieve_top_k(
        self, queries: Queries, k: int, filters: RetrievalFilters, normalize: bool = False
    ) -> RetrievedItems:
        """Scan the catalog in chunks of items, so that memory does not grow with it.

        Args:
            queries: One row per query.
            k: The number of items per query, or all items if there are fewer.
            filters: On any device.
            normalize: Whether to compute the softmax normalizer too.
        """
        row_count, filters = queries.shape[0], filters.to(self.device)
        score_count = CPU_CHUNK_SCORE_COUNT if self.device.type == "cpu" else GPU_CHUNK_SCORE_COUNT
        chunk_size = max(1, score_count // max(1, row_count))
        accumulator = TopKAccumulator(row_count, min(k, self.item_count), self.device)
        maxima, log_sums = [], []
        for start in range(0, self.item_count, chunk_size):
            scores_BV = self.score_range(queries, start, min(start + chunk_size, self.item_count))
            filters.apply_exclusions(scores_BV, start, self.item_count)
            if normalize:
                maxima.append(scores_BV.amax(1))
                shifts_B = maxima[-1].nan_to_num(neginf=0)
                log_sums.append((scores_BV - shifts_B[:, None]).exp_().sum(1).log_() + shifts_B)
            filters.apply_adjustments(scores_BV, start, self.item_count)
            accumulator.add_chunk(scores_BV, start)
        scores_BK, items_BK = accumulator.get_sorted()
        if not normalize:
            return RetrievedItems(items_BK, scores_BK)
        # Where every item is excluded nothing is recommended, but the normalizer must still be finite.
        totals = (torch.stack(maxima).amax(0), torch.stack(log_sums).logsumexp(0))
        return RetrievedItems(items_BK, scores_BK, SoftmaxNormalizer(*(each.nan_to_num(neginf=0) for each in totals)))


class ExactRetriever(Retriever[Tensor]):
    """Scores are the dot products of a query and the item embeddings."""

    def __init__(self, item_embeddings_VD: Tensor) -> None:
        super().__init__(len(item_embeddings_VD), item_embeddings_VD.device)
        self.item_embeddings_VD = item_embeddings_VD.float()

    def score_range(self, queries: Tensor, start: int, stop: int) -> Tensor:
        return multiply_transposed(queries.float(), self.item_embeddings_VD[start:stop])

    def score_items(self, queries: Tensor, items_BK: Tensor) -> Tensor:
        return multiply_gathered(self.item_embeddings_VD, items_BK, queries.float()[:, :, None])[:, :, 0]


class PrecomputedRetriever(Retriever[Tensor]):
    """A query is a row of scores for all items."""

    def score_range(self, queries: Tensor, start: int, stop: int) -> Tensor:
        return queries[:, start:stop].to(self.device, torch.float32, copy=True).contiguous()

    def score_items(self, queries: Tensor, items_BK: Tensor) -> Tensor:
        return queries.to(self.device, torch.float32).gather(1, items_BK)


class SparseRetriever(Retriever[sparse.csr_array]):
    """Scores are a sparse row per query plus `item_scores`. The cost of a query does not grow with the catalog."""

    def __init__(self, item_scores: np.ndarray) -> None:
        super().__init__(len(item_scores), torch.device("cpu"))
        self.item_scores = item_scores

    @cached_property
    def _item_order(self) -> np.ndarray:
        return np.argsort(-self.item_scores, kind="stable")

    def score_range(self, queries: sparse.csr_array, start: int, stop: int) -> Tensor:
        return torch.from_numpy(queries[:, start:stop].toarray() + self.item_scores[start:stop])

    def score_items(self, queries: sparse.csr_array, items_BK: Tensor) -> Tensor:
        items = items_BK.numpy().copy()
        return torch.from_numpy(queries[np.arange(len(items))[:, None], items].toarray() + self.item_scores[items])

    def retrieve_top_k(
        self, queries: sparse.csr_array, k: int, filters: RetrievalFilters, normalize: bool = False
    ) -> RetrievedItems:
        if normalize or filters.boosts:
            return super().retrieve_top_k(queries, k, filters, normalize)
        item_scores, item_order = self.item_scores, self._item_order
        if filters.bias_V is not None:
            item_scores = item_scores + filters.bias_V.cpu().numpy()
            item_order = np.argsort(-item_scores, kind="stable")
        if filters.available_V is not None:
            available = filters.available_V.numpy()
            item_scores, item_order = np.where(available, item_scores, -np.inf), item_order[available[item_order]]
        exclusions = merge_entries(filters.exclusions, queries.shape)
        accumulator = TopKAccumulator(queries.shape[0], min(k, self.item_count), self.device)
        _push_sparse_rows(
            (queries.indptr, queries.indices, queries.data),
            (exclusions.indptr, exclusions.indices),
            item_scores,
            item_order,
            accumulator.scores_BK.numpy(),
            accumulator.items_BK.numpy(),
        )
        scores_BK, items_BK = accumulator.get_sorted()
        return RetrievedItems(items_BK, scores_BK)


def multiply_transposed(left: Tensor, right: Tensor) -> Tensor:
    """`left @ right.T` without a gradient. On AMD processors NumPy's BLAS is twice as fast as PyTorch's."""
    if left.device.type == "cpu" and len(left) > 1:
        return torch.from_numpy(left.detach().numpy() @ right.detach().numpy().T)
    return left @ right.T


def multiply_gathered(table_VD: Tensor, items_BK: Tensor, vectors_BDF: Tensor) -> Tensor:
    """`table_VD[items_BK] @ vectors_BDF`. A CPU gathers few rows at a time, which then stay in its cache."""
    row_count = 16 if table_VD.device.type == "cpu" else len(items_BK)
    chunks = zip(items_BK.split(row_count), vectors_BDF.split(row_count), strict=True)
    return torch.cat([F.embedding(items, table_VD) @ vectors for items, vectors in chunks])


@jit
def _push_sparse_rows(
    queries: tuple[np.ndarray, np.ndarray, np.ndarray],
    exclusions: tuple[np.ndarray, np.ndarray],
    item_scores: np.ndarray,
    item_order: np.ndarray,
    heap_scores: np.ndarray,
    heap_items: np.ndarray,
) -> None:
    """Push each row's entries, and then the best other items, which `item_order` lists first."""
    offsets, query_items, values = queries
    exclusion_offsets, excluded_items = exclusions
    visited_by = np.zeros(len(item_scores), np.int32)
    for row in range(len(heap_scores)):
        heap, items = heap_scores[row], heap_items[row]
        for entry in range(exclusion_offsets[row], exclusion_offsets[row + 1]):
            visited_by[excluded_items[entry]] = row + 1
        for entry in range(offsets[row], offsets[row + 1]):
            item = np.int64(query_items[entry])
            score = np.float32(item_scores[item] + values[entry])
            if visited_by[item] != row + 1 and (score > heap[0] or (score == heap[0] and item < items[0])):
                replace_heap_root(heap, items, len(heap), score, item)
            visited_by[item] = row + 1
        for item in item_order:
            if item_scores[item] < heap[0] or (item_scores[item] == heap[0] and item > items[0]):
                break
            if visited_by[item] != row + 1:
                replace_heap_root(heap, items, len(heap), item_scores[item], item)
