"""The retrievers against dense references, and the device placement of the whole recommend path."""

import numpy as np
import pytest
import torch
from scipy import sparse
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from distrec.inference import retrieval
from distrec.inference.filters import RetrievalFilters, ScoreEntries
from distrec.inference.ivf_index import IvfParameters, IvfRetriever, fit_ivf_parameters
from distrec.inference.retrieval import ExactRetriever, PrecomputedRetriever, SparseRetriever
from distrec.inference.top_k import RecommendOptions, TopKAccumulator, TopKResult
from distrec.tasks.next_item.model import DotProductScorer, ModelConfig, NextItemModel
from distrec.tasks.next_item.reranker.features import FEATURE_GROUPS
from distrec.tasks.next_item.reranker.network import Reranker, RerankerBatch
from distrec.tasks.next_item.top_k_recommender import TopKRecommender
from tests.next_item.support import generate_orders, prepare_test_data, read_statistics

ROW_COUNT, ITEM_COUNT = 7, 500
CPU, META = torch.device("cpu"), torch.device("meta")


def generate_sparse_scores(seed, density=0.05):
    return sparse.random_array((ROW_COUNT, ITEM_COUNT), density=density, format="csr", dtype=np.float32, rng=seed)


def create_retriever(kind):
    """A retriever, its queries, and their dense scores."""
    torch.manual_seed(0)
    queries, embeddings = torch.randn(ROW_COUNT, 8), torch.randn(ITEM_COUNT, 8)
    scores = queries @ embeddings.T
    match kind:
        case "exact":
            return ExactRetriever(embeddings), queries, scores
        case "precomputed":
            return PrecomputedRetriever(ITEM_COUNT, CPU), scores.clone(), scores
        case "ivf":
            centroids = fit_ivf_parameters(embeddings, queries, force=True).centroids_CD
            return IvfRetriever(embeddings, IvfParameters(centroids, np.array(len(centroids)))), queries, scores
    rows = generate_sparse_scores(1) - generate_sparse_scores(2)
    return SparseRetriever(scores[0].numpy()), rows, torch.from_numpy(rows.toarray()) + scores[0]


@pytest.mark.parametrize("kind", ["exact", "precomputed", "sparse", "ivf"])
@pytest.mark.parametrize("extras", ["", "boosts", "bias", "available", "boosts bias available"])
@pytest.mark.parametrize("k", [1, 20, 600])
def test_filtered_top_k_matches_dense_sort(monkeypatch, kind, extras, k):
    monkeypatch.setattr(retrieval, "CPU_CHUNK_SCORE_COUNT", ROW_COUNT * 130)
    retriever, queries, scores = create_retriever(kind)
    excluded, boosts = generate_sparse_scores(3).tocoo(), 5 * generate_sparse_scores(4)
    filters = RetrievalFilters(
        (ScoreEntries.from_exclusions(excluded.row, excluded.col),),
        (ScoreEntries.from_csr(boosts),) * 2 if "boosts" in extras else (),
        torch.rand(ITEM_COUNT) < 0.1 if "available" in extras else None,
        torch.randn(ITEM_COUNT) if "bias" in extras else None,
    )
    unseen = scores.masked_fill(torch.from_numpy(excluded.toarray() > 0), -torch.inf)
    expected = unseen + len(filters.boosts) * torch.from_numpy(boosts.toarray())
    expected += filters.bias_V if "bias" in extras else 0
    expected += filters.available_V.log() if "available" in extras else 0

    items, top_scores, normalizer = retriever.retrieve_top_k(queries, k, filters, normalize="boosts" in extras)
    torch.testing.assert_close(top_scores, expected.topk(min(k, ITEM_COUNT)).values)
    is_valid = top_scores > -torch.inf
    torch.testing.assert_close(expected.gather(1, items)[is_valid], top_scores[is_valid])
    torch.testing.assert_close(retriever.score_items(queries, items), scores.gather(1, items))
    if "boosts" in extras:
        # The index only estimates the sum.
        tolerance = 0.05 if kind == "ivf" else 1e-5
        torch.testing.assert_close(tuple(normalizer), (unseen.amax(1), unseen.logsumexp(1)), atol=tolerance, rtol=0)


@pytest.mark.parametrize("uses_heaps", [True, False])
def test_accumulator_matches_top_k_over_all_chunks(uses_heaps):
    scores = torch.randn(5, 300, generator=torch.Generator().manual_seed(0))
    accumulator = TopKAccumulator(5, 40, CPU)
    accumulator.uses_heaps = uses_heaps
    for start in range(0, 300, 32):
        accumulator.add_chunk(scores[:, start : start + 32], start)
    torch.testing.assert_close(accumulator.get_sorted(), tuple(scores.topk(40)))


def test_scan_holds_one_chunk_of_scores_at_a_time(monkeypatch):
    monkeypatch.setattr(retrieval, "CPU_CHUNK_SCORE_COUNT", 700)
    (retriever, queries, _), ranges = create_retriever("exact"), []
    score_range = retriever.score_range
    retriever.score_range = lambda queries, *bounds: ranges.append(bounds) or score_range(queries, *bounds)
    retriever.retrieve_top_k(queries, 10, RetrievalFilters())
    assert ranges == [(start, start + 100) for start in range(0, ITEM_COUNT, 100)]


class MetaModel(NextItemModel):
    def create_scorer(self):
        return DotProductScorer(
            lambda windows: torch.empty(len(windows), 8, device=META), self.get_normalized_item_embeddings()
        )

    def get_normalized_item_embeddings(self):
        return torch.empty(self.config.features.item_count, 8, device=META)


class DeviceRecorder(TorchDispatchMode):
    """Fails on an operator that mixes devices, and records the operators that run on the host."""

    def __init__(self):
        super().__init__()
        self.host_operators = set()

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor) and leaf.ndim]
        assert len({tensor.device for tensor in tensors}) <= 1, f"{operator} mixes devices"
        if tensors and not tensors[0].is_meta:
            self.host_operators.add(operator.overloadpacket.__name__)
        return operator(*args, **(kwargs or {}))


@pytest.mark.parametrize(("has_reranker", "copy_count"), [(False, 1), (True, 2)])
def test_recommend_path_stays_on_the_model_device(tmp_path, monkeypatch, has_reranker, copy_count):
    """A meta tensor has no data, so any read by the host fails but those of `TopKResult.from_tensors`."""
    data, copies = prepare_test_data(generate_orders(40), None, tmp_path), []
    model = MetaModel(ModelConfig(data.config.network, data.config.graph, data.features, data.dataset.event_types))
    model.set_statistics(read_statistics(data))
    reranker = Reranker(30, list(FEATURE_GROUPS)) if has_reranker else None
    recommender = TopKRecommender(model).with_reranker(reranker, out_of_fold=True)
    windows, item_count = data.dataset.read_shard(0).get_reranker_requests(1), recommender.item_count

    def copy_to_host(items, scores):
        copies.append(items.device)
        return TopKResult(np.indices(items.shape)[1], np.zeros(scores.shape, np.float32))

    monkeypatch.setattr(TopKResult, "from_tensors", copy_to_host)
    monkeypatch.setattr(retrieval, "GPU_CHUNK_SCORE_COUNT", 50 * len(windows))
    with DeviceRecorder() as recorder:
        recommender.recommend_top_k(windows, 40, RecommendOptions(False, np.arange(item_count) > 3, novelty=0.5))
    assert copies == [META] * copy_count
    assert recorder.host_operators <= {"_to_copy", "to", "lift_fresh", "detach_"}


def test_reranker_step_stays_on_its_device():
    reranker = Reranker(30, list(FEATURE_GROUPS)).to(META)
    batch = RerankerBatch(
        torch.empty(9, 30, len(reranker.mean), dtype=torch.float16, device=META),
        torch.empty(9, len(reranker.request_mean), device=META),
        torch.empty(9, 30, dtype=torch.bool, device=META),
        torch.empty(9, 30, device=META),
        torch.empty(9, dtype=torch.int64, device=META),
    )
    with DeviceRecorder():
        reranker(batch[np.arange(4)])[0].backward()
    assert all(parameter.grad.is_meta for parameter in reranker.parameters())
