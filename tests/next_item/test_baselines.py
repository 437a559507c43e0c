"""The simple baselines against plain references, and their role in a run."""

import numpy as np
import pandas as pd
import pytest

import distrec
from distrec.tasks.next_item.baselines.counting import create_baseline
from tests.next_item.support import (
    SMALL_MODEL_SETTINGS,
    build_event_table,
    build_untrained_model,
    generate_orders,
    prepare_test_data,
)

ALL_BASELINES = {"popular", "trending", "repeat", "recent", "pairs", "itemknn", "ease"}


@pytest.fixture(scope="module")
def order_data(tmp_path_factory):
    settings = {"ease.items": 100, "ease.penalty": 20, "graph.reach": 100, "graph.kept": 1000, "data.shard_rows": 1500}
    return prepare_test_data(generate_orders(), None, tmp_path_factory.mktemp("orders"), model="popular", **settings)


def list_orders(windows):
    """Each window's orders, as lists of items."""
    sequences = windows.sequences
    return [
        np.split(sequences.item_ids[start:end], np.flatnonzero(sequences.order_starts[start:end])[1:])
        for start, end in zip(windows.starts, windows.ends, strict=True)
    ]


def to_binary_matrix(item_lists, item_count):
    return np.array([np.bincount(items, minlength=item_count) > 0 for items in item_lists], float)


def list_training_orders(data):
    shards = map(data.dataset.read_shard, data.dataset.shard_ids)
    return [user for shard in shards for user in list_orders(shard.get_training_windows(include_held_out=False))]


def score_requests(data, name, windows):
    """The scores without the popularity that breaks ties."""
    return create_baseline(name, build_untrained_model(data)).create_scorer().encode_queries(windows).toarray()


def test_repeat_and_recent_count_ages_in_orders(order_data):
    windows = order_data.dataset.read_shard(0).get_requests(1)
    repeat, recent = (score_requests(order_data, name, windows) for name in ("repeat", "recent"))
    for row, orders in enumerate(list_orders(windows)):
        is_in_order = to_binary_matrix(orders[::-1], repeat.shape[1])
        np.testing.assert_allclose(repeat[row], 0.85 ** np.arange(len(orders)) @ is_in_order, atol=0.01)
        ages = np.where(is_in_order.any(axis=0), is_in_order.argmax(axis=0), len(orders))
        np.testing.assert_array_equal(np.sign(recent[row] - recent[row, :, None]), np.sign(ages[:, None] - ages))


@pytest.mark.parametrize("is_cart", [False, True])
def test_ease_is_a_ridge_regression_of_each_item_on_the_others(order_data, is_cart):
    assert len(order_data.dataset.shard_ids) > 1
    shard, item_count = order_data.dataset.read_shard(0), order_data.features.item_count
    users, windows = list_training_orders(order_data), (shard.get_cart_requests if is_cart else shard.get_requests)(1)
    rows = [order for orders in users for order in orders] if is_cart else map(np.concatenate, users)
    profiles = [orders[-1] if is_cart else np.concatenate(orders) for orders in list_orders(windows)]
    matrix, profiles = to_binary_matrix(rows, item_count), to_binary_matrix(profiles, item_count)
    modeled = build_untrained_model(order_data).statistics.relations.user_ease.items_H
    expected = np.zeros_like(profiles)
    for item in modeled:
        inputs = modeled[modeled != item]
        gram = matrix[:, inputs].T @ matrix[:, inputs] + 20 * np.eye(len(inputs))
        expected[:, item] = profiles[:, inputs] @ np.linalg.solve(gram, matrix[:, inputs].T @ matrix[:, item])
    assert len(modeled) == 100 < item_count
    np.testing.assert_allclose(score_requests(order_data, "ease", windows), expected, atol=2e-3)


def test_itemknn_is_the_shrunk_cosine_of_two_items_users(order_data):
    item_count, windows = order_data.features.item_count, order_data.dataset.read_shard(0).get_requests(1)
    matrix = to_binary_matrix(map(np.concatenate, list_training_orders(order_data)), item_count)
    gram = matrix.T @ matrix
    similarities = gram / (np.sqrt(np.outer(gram.diagonal(), gram.diagonal())) + 10) * (1 - np.eye(item_count))
    profiles = [0.8 ** np.arange(len(each)) @ to_binary_matrix(each[::-1], item_count) for each in list_orders(windows)]
    np.testing.assert_allclose(score_requests(order_data, "itemknn", windows), profiles @ similarities, atol=1e-4)


@pytest.mark.parametrize("name", ["repeat", "recent"])
def test_returned_item_is_not_recommended(tmp_path, name):
    events = generate_orders(30).assign(quantity=1)
    last_line = events[events.user_id == "u0"].tail(1)
    returned = last_line.assign(quantity=-1, timestamp=last_line.timestamp + 60, order_id="return")
    model = distrec.load(distrec.train(name, pd.concat([events, returned]), out=tmp_path / "run", quiet=True))
    own_items = set(events.item_id[events.user_id == "u0"]) - set(returned.item_id)
    assert set(model.recommend("u0", k=len(own_items))["item_id"].to_pylist()) == own_items


def test_run_names_the_best_baseline_on_validation(tmp_path):
    metrics = distrec.train("popular", generate_orders(), out=tmp_path / "run", quiet=True).metrics
    scores = {name: splits["validation"]["ndcg@10"] for name, splits in metrics["baselines"].items()}
    assert scores.keys() == ALL_BASELINES
    assert metrics["baseline"]["name"] == max(scores, key=scores.get) == "repeat"
    assert metrics["baseline"]["test"]["ndcg@10"] > 2 * metrics["test"]["ndcg@10"]
    assert "fallback" not in metrics


def test_default_run_serves_the_baseline_that_beats_it(tmp_path):
    # Too few users for a ranker, each of whom alternates between two items of their own.
    events = build_event_table({f"u{user}": [f"a{user}", f"b{user}"] * 3 for user in range(40)})
    settings = SMALL_MODEL_SETTINGS | {"epochs": 1}
    run = distrec.train("mabsrec", events, out=tmp_path / "run", set=settings, quiet=True)
    metrics, name = run.metrics, run.metrics["fallback"]["name"]
    assert metrics["fallback"]["validation"]["ndcg@10"] < metrics["validation"]["ndcg@10"]
    assert metrics["validation"]["ndcg@10"] == max(
        each["validation"]["ndcg@10"] for each in metrics["baselines"].values()
    )
    baseline = distrec.train(name, events, out=tmp_path / "baseline", quiet=True)
    assert distrec.load(run).recommend() == distrec.load(baseline).recommend()
    assert f"baseline {name}" in (tmp_path / "run" / "report.html").read_text()
