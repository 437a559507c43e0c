"""Each fast operation against a plain float64 one, gradients included."""

from functools import partial

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from scipy import sparse

from distrec.config.next_item import EventTypesConfig, GraphConfig, NetworkConfig
from distrec.inference.batching import map_batches
from distrec.inference.top_k import select_top_k
from distrec.nn import softmax_loss
from distrec.nn.dropout import Dropout
from distrec.nn.negative_sampler import NegativeSampler
from distrec.nn.sparse import CsrMatrix
from distrec.nn.transformer import Transformer
from distrec.tasks.next_item.encoders.mabsrec import VIEW_SETS, ViewFusion
from distrec.tasks.next_item.event_types import EventTypeVocabulary
from distrec.tasks.next_item.graph_propagation import normalize_adjacency, propagate_embeddings
from distrec.tasks.next_item.labels import build_labels
from distrec.training.adam import AdamW
from tests.next_item.support import build_sequences


@pytest.fixture(autouse=True)
def seed_torch():
    torch.manual_seed(0)


def assert_matches(fast, plain, *inputs, tolerance=1e-4):
    """Outputs, then each input's gradient under the same random upstream gradient."""
    low, high = (
        [each.detach().to(dtype).requires_grad_() for each in inputs] for dtype in (torch.float32, torch.float64)
    )
    actual, expected = fast(*low), plain(*high)
    upstream = torch.randn_like(expected)
    results = zip(
        (actual, *torch.autograd.grad(actual, low, upstream.float())),
        (expected, *torch.autograd.grad(expected, high, upstream)),
        strict=True,
    )
    for actual_tensor, expected_tensor in results:
        assert (actual_tensor.double() - expected_tensor).abs().max() <= tolerance * expected_tensor.abs().max()


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-4), (torch.bfloat16, 2e-2)])
@pytest.mark.parametrize(("target_count", "group_count"), [(1, 1), (32, 1), (75, 1), (40, 3)])
@pytest.mark.parametrize("chunk_size", [1, 10**6])
def test_fused_softmax_loss(monkeypatch, dtype, tolerance, target_count, group_count, chunk_size):
    monkeypatch.setattr(softmax_loss, "CPU_CHUNK_SIZE", chunk_size)
    labels, weights = torch.randint(40, (target_count, group_count, 3)), torch.rand(target_count, group_count, 3)
    weights[1::5] = 0
    inverse_probabilities = 1 + torch.rand(40, group_count)
    is_certain = torch.rand(target_count, group_count, 40) < 0.2 * (group_count > 1)
    pairs = is_certain.nonzero() + torch.tensor([0, 0, 1]) if group_count > 1 else None
    targets = softmax_loss.SoftmaxTargets(None, inverse_probabilities, labels, weights, pairs)

    def compute_reference(queries, candidates):
        logits = torch.einsum("tgd,cgd->tgc", queries, candidates) + inverse_probabilities.T.log() * ~is_certain
        return -(logits.log_softmax(2).gather(2, labels) * weights).sum()

    inputs = torch.randn(target_count, group_count, 8) / 2, torch.randn(40, group_count, 8) / 2
    compute_loss = partial(softmax_loss.compute_softmax_loss, targets=targets, dtype=dtype)
    assert_matches(compute_loss, compute_reference, *inputs, tolerance=tolerance)


def test_labels_look_ahead_in_long_histories_and_within_their_window():
    types, config = EventTypeVocabulary.from_counts({"": 1}, EventTypesConfig()), NetworkConfig(ahead=0.5)
    windows = build_sequences(range(60), [8, 9]).get_prefix_windows(np.array([58, 61])).take_last(3)
    _, labels, weights = build_labels(windows, types, config)
    assert np.where(weights, labels, -1).tolist() == [[56, 57, 58], [57, 58, -1], [58, -1, -1], [9, -1, -1]]
    np.testing.assert_allclose(weights, [[4 / 7, 2 / 7, 1 / 7], [2 / 3, 1 / 3, 0], [1, 0, 0], [1, 0, 0]], rtol=1e-6)
    assert build_labels(build_sequences(range(5)).get_prefix_windows(np.array([4])), types, config)[2][0, 0] > 0.98


def test_corrected_samples_estimate_the_whole_catalog():
    rng = np.random.default_rng(0)
    popularity = 2000 // np.arange(1, 3001)
    sampler, weights, estimates = NegativeSampler(popularity, 200), np.exp(rng.normal(size=3000)), []
    for labels in rng.choice(3000, (300, 100, 1), p=popularity / popularity.sum()):
        targets = sampler.build_targets(labels, np.ones((100, 1), "f4"), np.arange(100), np.array([0, 100]), rng)
        items = targets.candidate_ids_CG[:, 0].numpy()
        assert items[targets.labels_TGL[:, 0]].tolist() == labels.tolist()
        assert len(set(items)) == len(items) <= 300
        assert items.max() < 2000
        estimates.append(weights[items] @ targets.inverse_probabilities_CG[:, 0].numpy())
    assert np.mean(estimates) == pytest.approx(weights[:2000].sum(), rel=0.04)


def test_the_labels_of_a_window_are_certain_for_its_targets():
    labels, windows = np.array([[5], [6], [5], [7], [5]]), np.array([0, 0, 0, 1, 2])
    targets = NegativeSampler(np.ones(100), 4).build_targets(
        labels, np.ones((5, 1), "f4"), windows, np.array([0, 4, 5]), np.random.default_rng(0)
    )
    pairs = [
        (group, target, targets.candidate_ids_CG[candidate - 1, group].item())
        for target, group, candidate in targets.certain_pairs_P3.tolist()
    ]
    assert sorted(pairs) == [*((0, target, item) for target in range(3) for item in (5, 6)), (0, 3, 7), (1, 0, 5)]


def test_sparse_product():
    matrix = sparse.random_array((30, 20), density=0.1, format="csr", dtype=np.float32, rng=0)
    dense, rows = torch.from_numpy(matrix.toarray()).double(), torch.tensor([7, 3, 7, 29])
    assert_matches(CsrMatrix.from_scipy(matrix).__matmul__, dense.matmul, torch.randn(20, 8))
    assert_matches(CsrMatrix.from_scipy(matrix).select_rows(rows).__matmul__, dense[rows].matmul, torch.randn(20, 8))


@pytest.mark.parametrize("keep_own", [False, True])
def test_propagation(keep_own):
    edges = sparse.random_array((20, 20), density=0.1, format="csr", dtype=np.float32, rng=0)
    edges = sparse.csr_array(edges + edges.T)

    def compute_reference(table):
        linked = torch.from_numpy(edges.toarray()).double() + torch.eye(20)
        adjacency = linked / linked.sum(1).outer(linked.sum(1)).sqrt()
        return torch.stack([adjacency.matrix_power(power) @ table for power in range(1 - keep_own, 4)]).mean(0)

    settings = GraphConfig(layers=3, keep_own=keep_own)
    adjacency = CsrMatrix.from_scipy(normalize_adjacency(edges))
    assert_matches(
        lambda table: propagate_embeddings(adjacency, table, settings, True), compute_reference, torch.randn(20, 8)
    )


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize(("causal", "pre_norm"), [(True, False), (False, False), (True, True)])
def test_packed_transformer_against_pytorch_s_layers(causal, pre_norm, training):
    fast = Transformer(NetworkConfig(width=8, heads=2, window=9, causal=causal, dropout=0), pre_norm).train(training)
    for parameter in fast.parameters():
        torch.nn.init.normal_(parameter, std=0.3)
    segment_ids = torch.tensor([[1] * 9, [2] * 4 + [3] * 4 + [4], [5] * 3 + [6] * 2 + [0] * 4])
    positions = torch.tensor([[*range(9)], [0, 1, 2, 3, 0, 1, 2, 3, 0], [0, 1, 2, 0, 1, 0, 0, 0, 0]])
    layers = []
    for block in fast.blocks:
        activation = "relu" if pre_norm else "gelu"
        layer = torch.nn.TransformerEncoderLayer(8, 2, 8, 0, activation, batch_first=True, norm_first=pre_norm)
        names = {"qkv_proj.": "self_attn.in_proj_", "out_proj": "self_attn.out_proj", "linear1": "linear1"}
        names |= {"linear2": "linear2", "attention_norm": "norm1", "output_norm": "norm2"}
        state = block.state_dict()
        layer.load_state_dict({key.replace(a, b): state[key] for key in state for a, b in names.items() if a in key})
        layers.append(layer.double())

    def apply_norm(hidden):
        return F.layer_norm(hidden, (8,), fast.norm.weight.double(), fast.norm.bias.double())

    def encode_sequence(tokens):
        positions = fast.position_embeddings[: len(tokens)].double()
        hidden = tokens + (positions if causal else positions.flip(0))
        hidden = hidden * 8**0.5 if pre_norm else apply_norm(hidden)
        for layer in layers:
            hidden = layer(hidden[None], torch.ones(len(tokens), len(tokens)).triu(1).bool() if causal else None)[0]
        return apply_norm(hidden) if pre_norm else hidden

    def compute_reference(tokens):
        return torch.cat([encode_sequence(sequence) for sequence in tokens[:23].split([9, 4, 4, 1, 3, 2])])

    assert_matches(
        lambda tokens: fast(tokens, segment_ids, positions, torch.arange(23)), compute_reference, torch.randn(27, 8)
    )


def test_fusion_reads_the_seven_sums():
    fusion = ViewFusion(VIEW_SETS["bias"], 8)
    for parameter in fusion.parameters():
        torch.nn.init.normal_(parameter, std=0.2)
    first, first_bias, second, second_bias = (parameter.double() for parameter in fusion.parameters())

    def compute_reference(views):
        p, a, d = views.unbind(1)
        sums = torch.cat([p, a, d, p + a, p + d, a + d, p + a + d], dim=1)
        return ((sums @ first.T + first_bias).relu() @ second.T + second_bias).sigmoid()

    assert_matches(fusion, compute_reference, torch.randn(5, 3, 8))


@pytest.mark.parametrize(("items", "k"), [(5, 10), (100, 1), (1003, 21), (5000, 150)])
def test_top_k(items, k):
    scores = torch.randn(7, items)
    scores[0, : items - 2] = -torch.inf
    scores[1] = scores[1].round()
    values, columns = select_top_k(scores, k)
    assert values.equal(scores.double().sort(descending=True).values[:, :k].float())
    assert values.equal(scores.gather(1, columns))
    # A rank without an allowed item has the score minus infinity, and is never listed.
    for row, is_listed in zip(columns, values > -torch.inf, strict=True):
        assert len(row[is_listed].unique()) == is_listed.sum()


def test_adamw():
    weights = torch.randn(50)
    expected = weights.double().requires_grad_()
    optimizer, reference = AdamW(weights, 0.01, 0.1), torch.optim.AdamW([expected], lr=0.01, weight_decay=0.1)
    for gradient in torch.randn(5, 50):
        expected.grad = gradient.double()
        optimizer.step(gradient)
        reference.step()
    torch.testing.assert_close(weights, expected.float())


def test_dropout_and_edge_dropout_drop_their_fraction_and_keep_the_mean():
    identity = CsrMatrix.from_scipy(sparse.eye_array(200_000, format="csr", dtype=np.float32))
    ones = torch.ones(200_000, 1)
    for values in (Dropout(0.4)(ones), propagate_embeddings(identity, ones, GraphConfig(layers=1, dropout=0.4), True)):
        assert (values == 0).float().mean() == pytest.approx(0.4, abs=0.01)
        assert values.mean() == pytest.approx(1, abs=0.01)


def test_batches_come_back_in_order_and_leave_the_threads_as_they_were(request):
    request.addfinalizer(partial(torch.set_num_threads, torch.get_num_threads()))
    torch.set_num_threads(3)
    results = list(map_batches(lambda at: (list(range(100)[at]), torch.get_num_threads()), 100, 7))
    assert [row for _, (rows, _) in results for row in rows] == list(range(100))
    assert [threads for _, (_, threads) in results] == [3] + [1] * 14
    assert torch.get_num_threads() == 3
