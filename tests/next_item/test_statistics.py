"""The partition, graph and counts, against examples worked by hand and reference loops."""

from collections import Counter

import numpy as np
import pyarrow as pa
import pytest
import torch
from scipy import sparse

from distrec.config.next_item import GraphConfig, NetworkConfig
from distrec.data.schema.columns import DAY
from distrec.tasks.next_item.bias_partition import OTHER, PERSONAL, POPULAR, VIEW_COUNT, BiasPartitioner
from distrec.tasks.next_item.neighbors import NeighborReader
from tests.next_item.support import (
    build_event_table,
    build_sequences,
    generate_interactions,
    prepare_test_data,
    read_statistics,
)

VIEW_LETTERS = {POPULAR: "P", PERSONAL: "A", OTHER: "D"}


def format_views(history, popularity, categories, **settings):
    partition = BiasPartitioner(
        np.array(popularity), sparse.csr_array(np.array(categories, "f4")), NetworkConfig(**settings)
    )
    return "".join(VIEW_LETTERS[view] for view in partition.assign_views(build_sequences(history).to_windows()))


def test_partition_of_a_whole_history():
    # Categories sum to [3, 2, 1], so affinities are 1, 3, 5/2 and 5/2: items 1 and 2 are personal, and 0 and 1 popular.
    categories = [[0, 0, 1], [1, 0, 0], [1, 1, 0], [1, 1, 0]]
    assert format_views([0, 1, 2, 3], [9, 8, 2, 1], categories, causal=False) == "PDAD"


def test_ties_go_to_the_earlier_position_and_never_to_an_id():
    assert format_views([3, 2, 1, 0], [5] * 4, np.zeros((4, 0)), causal=False) == "PPDD"
    assert format_views([0, 1, 2, 3], [5] * 4, np.zeros((4, 0)), causal=False) == "PPDD"
    assert format_views([3, 2, 1, 0], [4, 3, 2, 1], np.ones((4, 1)), causal=False) == "AAPP"


def test_an_item_with_no_category_has_no_affinity():
    assert format_views([0, 1], [2, 1], [[0], [1]], causal=False) == "PA"


def test_an_event_takes_its_view_on_arrival():
    # Alone, item 0 is first on both counts. Item 1 then leads in popularity only, and item 2 in neither.
    assert format_views([0, 1, 2], [5, 9, 1], [[1, 0], [0, 1], [0, 0]]) == "DPD"


@pytest.mark.parametrize("seed", range(5))
def test_causal_views_are_those_of_each_prefix(seed):
    random = np.random.default_rng(seed)
    history, popularity, categories = random.integers(12, size=30), random.integers(4, size=12), random.random((12, 5))
    arguments = (popularity, categories < 0.3)
    prefixes = (format_views(history[max(0, end - 7) : end], *arguments, causal=False)[-1] for end in range(1, 31))
    assert format_views(history, *arguments, window=7) == "".join(prefixes)


def compute_reference_weights(sequences, window_size):
    """For each ordered pair, the sum over users of the weight of its nearest occurrence."""
    weights_by_pair = Counter()
    for items in sequences:
        nearest = {}
        for steps in range(window_size, 0, -1):
            nearest |= {(a, b): steps for a, b in zip(items, items[steps:], strict=False) if a != b}
        weights_by_pair.update({pair: steps**-0.7 for pair, steps in nearest.items()})
    return weights_by_pair


@pytest.fixture(scope="module")
def repeat_log_statistics(tmp_path_factory):
    random = np.random.default_rng(0)
    events = build_event_table({f"u{user}": random.integers(15, size=random.integers(2, 14)) for user in range(40)})
    data = prepare_test_data(
        events, None, tmp_path_factory.mktemp("graphs"), **{"graph.reach": 3, "data.shard_rows": 100}
    )
    statistics = read_statistics(data)
    partition = BiasPartitioner(
        statistics.popularity.popularity, data.features.get_attribute_matrix(), data.config.network
    )
    by_view = [[] for _ in range(VIEW_COUNT)]
    for shard in data.dataset.shard_ids:
        windows = data.dataset.read_shard(shard).get_training_windows(include_held_out=False)
        for user in range(len(windows)):
            own = windows[user : user + 1]
            for view, sequences in enumerate(by_view):
                sequences.append(own.item_ids[(partition.assign_views(own) == view) | (view == 0)].tolist())
    return statistics, by_view


def test_graphs_and_popularity_match_plain_loops(repeat_log_statistics):
    statistics, by_view = repeat_log_statistics
    graph = statistics.graph
    assert statistics.popularity.popularity.tolist() == np.bincount(np.concatenate(by_view[0])).tolist()
    nodes = np.repeat(np.arange(VIEW_COUNT * 15), np.diff(graph.offsets))
    for view, sequences in enumerate(by_view):
        edges = np.flatnonzero(nodes // 15 == view)
        pairs = list(zip(nodes[edges] % 15, graph.neighbors[edges], strict=True))
        weights_by_pair, direct = compute_reference_weights(sequences, 3), compute_reference_weights(sequences, 1)
        assert set(pairs) == set(weights_by_pair) | {pair[::-1] for pair in weights_by_pair}
        np.testing.assert_allclose(graph.forward[edges], [weights_by_pair[pair] for pair in pairs], rtol=2e-3)
        np.testing.assert_allclose(graph.backward[edges], [weights_by_pair[pair[::-1]] for pair in pairs], rtol=2e-3)
        np.testing.assert_allclose(graph.adjacent_counts[edges], [direct[pair] for pair in pairs])


def test_a_history_reads_only_the_other_users_cooccurrences(repeat_log_statistics):
    statistics, by_view = repeat_log_statistics
    own, *others = sorted(by_view[0], key=len, reverse=True)
    reader = NeighborReader(statistics.graph, GraphConfig(reach=3), range(1))
    means = reader.read_neighbors(np.array(own, np.int32), np.array([0, len(own)]), np.arange(len(own)), (1, len(own)))
    weights_by_pair = compute_reference_weights(others, 3)
    after = np.array([[weights_by_pair[item, other] for other in range(15)] for item in own])
    before = np.array([[weights_by_pair[other, item] for other in range(15)] for item in own])
    weights = np.stack([after, before], axis=1).reshape(-1, 15)
    np.testing.assert_allclose(means @ torch.eye(15), weights / (weights.sum(axis=1, keepdims=True) + 1), atol=1e-3)


def test_the_published_graph_counts_users_with_adjacent_events(tmp_path):
    events = build_event_table({"a": "xyxyzz" + "pq", "b": "yx" + "pq", "c": "zx" + "qp"})
    data = prepare_test_data(events, None, tmp_path, preset="paper", **{"network.views": "whole"})
    graph, names = read_statistics(data).graph, data.catalog["item_id"].to_pylist()
    users = graph.to_csr(graph.user_counts).todok()
    assert {names[a] + names[b]: count for (a, b), count in users.items()} == {
        "xy": 2, "yx": 2, "yz": 1, "zy": 1, "zx": 1, "xz": 1,
    }  # fmt: skip


def test_an_item_keeps_a_bounded_number_of_edges(tmp_path):
    events = build_event_table({f"u{user}": ["hub", f"own{user}", "a", "b"] for user in range(50)})
    graph = read_statistics(prepare_test_data(events, None, tmp_path, **{"graph.kept": 5})).graph
    assert np.diff(graph.offsets).max() == 5


def test_trends_count_the_days_before_and_not_the_day_itself(tmp_path):
    data = prepare_test_data(*generate_interactions(100), tmp_path)
    popularity = read_statistics(data).popularity
    training_windows = data.dataset.read_shard(0).get_training_windows(include_held_out=False)
    days = training_windows.sequences.timestamps[training_windows.event_indices] // DAY
    random = np.random.default_rng(0)
    items, request_days, windows = (
        random.choice(training_windows.item_ids, (20, 6)),
        random.choice(days, 20),
        np.array([1, 7, 45]),
    )
    popularity.count_recent_events(items, request_days, windows, out := np.zeros((20, 6, 3), np.float32))
    age = request_days[:, None, None, None] - days
    expected = ((training_windows.item_ids == items[:, :, None, None]) & (age > 0) & (age <= windows[:, None])).sum(
        axis=3
    )
    assert expected.any()
    np.testing.assert_array_equal(out, expected)


def test_decayed_popularity_favors_recent_events(tmp_path):
    old = build_event_table({f"u{user}": ["old", f"a{user}", f"b{user}", f"c{user}"] for user in range(9)}).to_pydict()
    new = build_event_table({f"v{user}": ["new", f"a{user}", f"b{user}", f"c{user}"] for user in range(4)}).to_pydict()
    new["timestamp"] = [time + 300 * 86_400 for time in new["timestamp"]]
    data = prepare_test_data(pa.table({name: old[name] + new[name] for name in old}), None, tmp_path)
    popularity, names = read_statistics(data).popularity, data.catalog["item_id"].to_pylist()
    assert names[popularity.popularity.argmax()] == "old"
    assert names[popularity.decayed_popularity.argmax()] == "new"
    assert popularity.next_day == new["timestamp"][1] // 86_400 + 1


def test_same_day_edges_count_each_user_once_and_have_no_direction(tmp_path):
    hours = {"a": [0, 1, 2, 30, 99, 199], "b": [0, 50, 51, 52, 99, 199]}
    events = pa.table(
        {
            "user_id": ["a"] * 6 + ["b"] * 6,
            "item_id": list("xyxzpq" + "xzyxpq"),
            "timestamp": 1_700_000_000 + 3600 * np.array(hours["a"] + hours["b"]),
        }
    )
    data = prepare_test_data(events, None, tmp_path)
    graph, names = read_statistics(data).graph, data.catalog["item_id"].to_pylist()
    found = {names[i] + names[j]: n for (i, j), n in graph.to_csr(graph.same_day_counts).todok().items() if n}
    assert found == {"xy": 2, "yx": 2, "xz": 1, "zx": 1, "yz": 1, "zy": 1}
