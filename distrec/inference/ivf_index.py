"""Approximate retrieval by an inverted file (IVF): items are clustered, and a query probes the nearest clusters.

Axes: B queries, V items, C clusters, K ranks, S shortlisted items, D embedding dimension.
"""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from distrec.core.arrays import NamedArrays
from distrec.core.jit import jit
from distrec.inference.filters import RetrievalFilters, merge_entries
from distrec.inference.retrieval import ExactRetriever, RetrievedItems, SoftmaxNormalizer, multiply_transposed
from distrec.inference.top_k import select_top_k

# With `network.index=auto`, the smallest catalog that gets an index.
MIN_INDEXED_ITEM_COUNT = 200_000
# The probed clusters hold this fraction of the exact top 10. Beyond MAX_PROBE_FRACTION, an exact scan is as fast.
TARGET_RECALL, MAX_PROBE_FRACTION = 0.98, 0.2
MAX_ITEMS_PER_CENTROID = 40
# Items fetched beyond k, to replace the excluded and unavailable ones.
OVERFETCH_COUNT = 100
# The sample that estimates the softmax normalizer over the items that the index does not return.
NORMALIZER_SAMPLE_SIZE = 2048


@dataclass(frozen=True)
class IvfParameters:
    """The stored part of an index. The inverted lists are rebuilt on first use."""

    centroids_CD: np.ndarray
    probe_count: np.ndarray

    def to_arrays(self) -> NamedArrays:
        return {"centres_CD": self.centroids_CD, "searched": self.probe_count}

    @classmethod
    def from_arrays(cls, arrays: NamedArrays) -> IvfParameters:
        return cls(arrays["centres_CD"], arrays["searched"])


def fit_ivf_parameters(item_embeddings_VD: Tensor, queries_BD: Tensor, force: bool) -> IvfParameters | None:
    """Cluster the items on their device, and choose the probe count that reaches `TARGET_RECALL` for `queries_BD`.

    Returns None if that exceeds `MAX_PROBE_FRACTION` of the clusters, unless `force` is set.
    """
    item_embeddings_VD, queries_BD = item_embeddings_VD.float(), queries_BD.to(item_embeddings_VD.device).float()
    centroids_CD = _fit_centroids(item_embeddings_VD, math.isqrt(len(item_embeddings_VD)))
    items_BK = ExactRetriever(item_embeddings_VD).retrieve_top_k(queries_BD, 10, RetrievalFilters()).items_BK
    clusters_BK, similarities_BC = (
        (item_embeddings_VD[items_BK] @ centroids_CD.T).argmax(2),
        queries_BD @ centroids_CD.T,
    )
    ranks_BK = (similarities_BC[:, None] >= similarities_BC.gather(1, clusters_BK)[:, :, None]).sum(2)
    probe_count = np.quantile(ranks_BK.cpu().numpy(), TARGET_RECALL, method="higher")
    if force or probe_count <= MAX_PROBE_FRACTION * len(centroids_CD):
        return IvfParameters(centroids_CD.cpu().numpy(), np.array(probe_count))
    return None


def _fit_centroids(item_embeddings_VD: Tensor, cluster_count: int, iteration_count: int = 10) -> Tensor:
    """Spherical k-means on a sample. It needs no FAISS, so a GPU host can fit an index for a CPU server."""
    order = torch.randperm(len(item_embeddings_VD), generator=torch.Generator().manual_seed(0))
    sample_SD = item_embeddings_VD[order[: cluster_count * MAX_ITEMS_PER_CENTROID].to(item_embeddings_VD.device)]
    centroids_CD = torch.nn.functional.normalize(sample_SD[:cluster_count])
    for _ in range(iteration_count):
        clusters_S = torch.cat([multiply_transposed(chunk, centroids_CD).argmax(1) for chunk in sample_SD.split(4096)])
        # The small term keeps the centroid of an empty cluster.
        centroids_CD = torch.nn.functional.normalize((1e-6 * centroids_CD).index_add_(0, clusters_S, sample_SD))
    return centroids_CD


class IvfRetriever(ExactRetriever):
    """Searches a FAISS index on the CPU, and scores its results and the boosted items exactly.

    A batch with a bias, and a query whose filters leave fewer than k results, fall back to the exact scan.
    """

    def __init__(self, item_embeddings_VD: Tensor, parameters: IvfParameters) -> None:
        super().__init__(item_embeddings_VD)
        self.parameters = parameters
        self.sample_SD = self.item_embeddings_VD[:: self.item_count // NORMALIZER_SAMPLE_SIZE + 1].contiguous()

    def retrieve_top_k(
        self, queries: Tensor, k: int, filters: RetrievalFilters, normalize: bool = False
    ) -> RetrievedItems:
        if filters.bias_V is not None:
            return super().retrieve_top_k(queries, k, filters, normalize)
        k, shape, queries = min(k, self.item_count), (len(queries), self.item_count), queries.float().contiguous()
        hits_BS = self._faiss_index.search(queries.numpy(), k + OVERFETCH_COUNT)[1]
        adjustments = merge_entries(filters.exclusions + filters.boosts, shape)
        shortlist = _score_shortlist(
            queries.numpy(),
            self.item_embeddings_VD.numpy(),
            hits_BS,
            (adjustments.indptr, adjustments.indices, adjustments.data),
        )
        items_BS, scores_BS, boosts_BS = map(torch.from_numpy, shortlist)
        hit_scores_BS = scores_BS[:, : hits_BS.shape[1]]
        normalizer = self._estimate_normalizer(queries, hit_scores_BS) if normalize else None
        if filters.available_V is not None:
            scores_BS.masked_fill_(~filters.available_V[items_BS], -torch.inf)
        scores_BK, columns_BK = select_top_k(scores_BS + boosts_BS, k)
        result = RetrievedItems(items_BS.gather(1, columns_BK), scores_BK, normalizer)

        if len(rows := np.flatnonzero((hit_scores_BS.numpy() != -np.inf).sum(axis=1) < k)):
            exact = super().retrieve_top_k(queries[rows], k, filters.select_rows(rows, shape), normalize)
            result.items_BK[rows], result.scores_BK[rows] = exact.items_BK, exact.scores_BK
            for estimates_B, exact_B in zip(normalizer or (), exact.normalizer or (), strict=True):
                estimates_B[rows] = exact_B
        return result

    def _estimate_normalizer(self, queries_BD: Tensor, hit_scores_BS: Tensor) -> SoftmaxNormalizer:
        sample_scores_BS = multiply_transposed(queries_BD, self.sample_SD)
        lowest_hits_B = hit_scores_BS.nan_to_num(neginf=torch.inf).amin(1)
        sample_scores_BS.masked_fill_(sample_scores_BS >= lowest_hits_B[:, None], -torch.inf)
        sample_scores_BS += math.log(self.item_count / len(self.sample_SD))
        return SoftmaxNormalizer(hit_scores_BS.amax(1), torch.cat([hit_scores_BS, sample_scores_BS], 1).logsumexp(1))

    @cached_property
    def _faiss_index(self) -> Any:
        import faiss

        cluster_count, embedding_dim = self.parameters.centroids_CD.shape
        embeddings, quantizer = self.item_embeddings_VD.numpy(), faiss.IndexFlatIP(embedding_dim)
        quantizer.add(self.parameters.centroids_CD)
        # One byte per value: a search is bound by memory, and its results are scored again exactly.
        index = faiss.IndexIVFScalarQuantizer(
            quantizer, embedding_dim, cluster_count, faiss.ScalarQuantizer.QT_8bit, faiss.METRIC_INNER_PRODUCT, False
        )
        index.train(embeddings)
        index.add(embeddings)
        index.nprobe = int(self.parameters.probe_count)
        return index


@jit
def _score_shortlist(
    queries: np.ndarray,
    embeddings: np.ndarray,
    hits: np.ndarray,
    adjustments: tuple[np.ndarray, np.ndarray, np.ndarray],
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Each row's `hits` followed by its other boosted items, their dot products, and their boosts.

    Padding, a hit of -1 and an item whose adjustment is minus infinity have the dot product minus infinity.
    """
    offsets, adjusted_items, values = adjustments
    width = hits.shape[1]
    for row in range(len(hits)):
        width = max(width, hits.shape[1] + (values[offsets[row] : offsets[row + 1]] > -np.inf).sum())
    items, boosts = np.zeros((len(hits), width), np.int64), np.zeros((len(hits), width), np.float32)
    scores = np.full((len(hits), width), -np.inf, np.float32)
    # Column + 1 of each item of the current row. The last entry is for -1.
    columns = np.zeros(len(embeddings) + 1, np.int32)
    for row in range(len(hits)):
        for column, item in enumerate(hits[row]):
            if item >= 0:
                items[row, column], columns[item] = item, column + 1
                scores[row, column] = np.dot(queries[row], embeddings[item])
        count = hits.shape[1]
        for entry in range(offsets[row], offsets[row + 1]):
            other, column = adjusted_items[entry], columns[adjusted_items[entry]] - 1
            if values[entry] == -np.inf:
                if column >= 0:
                    scores[row, column] = -np.inf
                continue
            if column < 0:
                column, count = count, count + 1
                items[row, column], scores[row, column] = other, np.dot(queries[row], embeddings[other])
            boosts[row, column] = values[entry]
        for item in hits[row]:
            columns[item] = 0
    return items, scores, boosts
