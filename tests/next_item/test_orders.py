"""Logs of orders and of sessions: how they are recognized, split and scored."""

import numpy as np
import pandas as pd
import pytest

import distrec
from distrec.config.next_item import EventTypesConfig, NetworkConfig
from distrec.config.resolve import resolve_config
from distrec.data import splits
from distrec.tasks.next_item.dataset_builder import MIN_EVENT_CAP
from distrec.tasks.next_item.event_types import EventTypeVocabulary
from distrec.tasks.next_item.labels import build_labels
from distrec.workflows.inspection import inspect_input
from tests.next_item.support import (
    SMALL_MODEL_SETTINGS,
    assert_same_arrays,
    build_sequences,
    generate_interactions,
    generate_orders,
    prepare_test_data,
    read_statistics,
    read_stored_sequences,
)

START = 1_700_000_000


def list_orders(data):
    """Each stored order, as its set of item ids and the set of its lines' split ids."""
    shard, item_ids = data.dataset.read_shard(0), data.catalog["item_id"].to_numpy()
    boundaries = shard.sequences.order_offsets[1:-1]
    items, split_ids = (
        np.split(item_ids[shard.sequences.item_ids], boundaries),
        np.split(shard.split.split_ids, boundaries),
    )
    return [(frozenset(each), set(ids.tolist())) for each, ids in zip(items, split_ids, strict=True)]


def generate_sessions(session_count=400, max_length=6):
    """Clicks seconds apart, in sessions an hour apart. An item is followed by the next one, or clicked again."""
    random, rows = np.random.default_rng(0), []
    for session in range(session_count):
        length = random.integers(1, max_length + 1)
        items = (random.integers(40) + np.cumsum(random.random(length) < 0.8)) % 40
        times = START + 3600 * session + np.cumsum(random.integers(5, 90, length))
        rows += [(f"s{session}", f"i{item}", time) for item, time in zip(items, times, strict=True)]
    return pd.DataFrame(rows, columns=["user_id", "item_id", "timestamp"])


@pytest.mark.parametrize("dropped", [[], ["order_id"]], ids=["order ids", "equal times"])
def test_the_row_order_of_the_file_changes_nothing(tmp_path, dropped):
    events = generate_orders(40).drop(columns=dropped)
    first, second = (
        prepare_test_data(each, None, tmp_path) for each in (events, events.sample(frac=1, random_state=0))
    )
    assert first.dataset.task == "next-order"
    assert_same_arrays(*(each.dataset.read_shard(0).to_arrays() for each in (first, second)))


@pytest.mark.parametrize("method", ["user", "time", "session"])
def test_no_split_divides_an_order_whose_lines_have_different_times(tmp_path, method):
    events = generate_orders(40)
    expected = sorted(map(sorted, events.groupby("order_id")["item_id"].agg(list)))
    events["timestamp"] += np.random.default_rng(0).integers(20 * 86_400, size=len(events))
    duplicate_lines = events[::7].assign(timestamp=events["timestamp"][::7] + 1)
    orders = list_orders(
        prepare_test_data(pd.concat([events, duplicate_lines]), None, tmp_path, **{"split.by": method})
    )
    assert sorted(sorted(items) for items, _ in orders) == expected
    assert {tuple(split_ids) for _, split_ids in orders} == {(0,), (1,), (2,)}


def test_order_ids_without_timestamps_keep_the_order_of_their_first_lines(tmp_path):
    events = pd.DataFrame({"user_id": "u", "item_id": list("abcdefgh"), "order_id": list("99595331")})
    data = prepare_test_data(events, None, tmp_path)
    assert list_orders(data) == [({*"abd"}, {0}), ({*"ce"}, {0}), ({*"fg"}, {1}), ({*"h"}, {2})]


def test_requests_have_a_whole_order_or_the_rest_of_a_cart_as_labels(tmp_path):
    shard = prepare_test_data(generate_orders(40), None, tmp_path).dataset.read_shard(0)
    requests, carts = shard.get_requests(splits.TEST), shard.get_cart_requests(splits.TEST)
    assert set(requests.get_label_windows().lengths) == {5}
    assert set(carts.get_label_windows().lengths) == {1, 2, 3, 4}
    assert carts.is_order_open.all()
    assert not requests.is_order_open.any()
    assert (requests.request_times > shard.sequences.timestamps[requests.ends - 1]).all()


@pytest.mark.parametrize(("setting", "has_orders"), [("auto", False), (True, True)])
def test_reviews_written_on_one_day_are_not_orders_unless_requested(tmp_path, setting, has_orders):
    random = np.random.default_rng(0)
    rows = [(user, item, 86_400 * (19_000 + random.integers(6))) for user in range(60) for item in range(7)]
    events = pd.DataFrame(rows, columns=["user_id", "item_id", "timestamp"])
    dataset = prepare_test_data(events, None, tmp_path, **{"events.orders": setting}).dataset
    assert dataset.read_shard(0).sequences.has_orders == has_orders


def test_the_labels_of_the_network_are_the_next_order_or_the_rest_of_this_one():
    types = EventTypeVocabulary.from_counts({"view": 9, "purchase": 5, "refund": 1}, EventTypesConfig(), ["purchase"])
    sequences = build_sequences(range(1, 9), types=[0, 0, 1, 1, 1, 2, 1, 1])
    sequences.order_starts[[3, 4, 7]] = False
    _, labels, weights = build_labels(sequences.get_prefix_windows(np.array([7])), types, NetworkConfig(ahead=0))
    label_lists = [row[mask].tolist() for row, mask in zip(labels, weights > 0, strict=True)]
    assert label_lists == [[2], [3, 4, 5], [4, 5], [5], [7, 8], [8]]
    assert weights.sum(axis=1).tolist() == [1, 9, 3, 3, 6, 3]


def test_order_ids_can_be_ignored(tmp_path):
    dataset = prepare_test_data(generate_orders(20), None, tmp_path, **{"events.orders": False}).dataset
    assert (dataset.task, dataset.split_method) == ("next-item", "user")


@pytest.mark.parametrize(
    ("path", "expected"),
    [
        ("beauty/events.parquet", ("next-item", "user")),
        ("sports/events.parquet", ("next-item", "user")),
        ("lastfm/events.parquet", ("next-item", "user")),
        ("ml-latest-small/ratings.csv", ("next-item", "user")),
        ("ta-feng/history.parquet", ("next-order", "user")),
        ("diginetica/test.parquet", ("session-prefixes", "time")),
    ],
)
def test_the_task_and_split_of_published_logs(real_data, path, expected):
    found = inspect_input(resolve_config("mabsrec", None, {"data.events": str(real_data / path)}))
    assert (found["task"], found["split"]) == expected


@pytest.fixture(scope="module")
def orders_run(tmp_path_factory):
    directory = tmp_path_factory.mktemp("orders") / "run"
    return distrec.train("mabsrec", generate_orders(), out=directory, set=SMALL_MODEL_SETTINGS, quiet=True)


def test_a_run_on_orders_scores_the_next_order_and_the_secondary_tasks(orders_run):
    metrics = orders_run.metrics
    assert (metrics["task"], metrics["protocol"]) == ("next-order", "time-cut")
    assert metrics["test"]["tasks"].keys() == {"without-request-time", "new-items", "cart-completion"}
    # The pair is random, so at most 3 of an order's 5 items can be predicted. Leaked lines would score higher.
    assert 0.45 < metrics["test"]["recall@10"] < 0.75


def test_two_orderings_of_a_cart_give_one_list(orders_run):
    model, cart = distrec.load(orders_run), ["a1", "r5", "a2", "r9"]
    for user in (None, "u3"):
        assert model.recommend(user, cart) == model.recommend(user, [*cart[::-1], "r5"])


def test_a_cart_is_completed_and_its_own_items_are_not_recommended(orders_run):
    item_ids = distrec.load(orders_run).recommend(history=["a7", "r5"], k=1000)["item_id"].to_pylist()
    assert "b7" in item_ids[:3]
    assert not {"a7", "r5"} & set(item_ids)


def test_a_log_with_one_order_per_user_is_scored_on_cart_completion(tmp_path):
    dataset = prepare_test_data(generate_orders(100, order_count=1), None, tmp_path).dataset
    assert dataset.task == "cart-completion"
    assert dataset.read_shard(0).get_requests(splits.TEST).is_order_open.all()


@pytest.mark.parametrize(("columns", "method"), [(["user_id", "timestamp"], "time"), (["session_id"], "session")])
def test_every_prefix_of_a_held_out_session_is_scored(tmp_path, columns, method):
    events = generate_sessions().eval("session_id = user_id")[[*columns, "item_id"]]
    data = prepare_test_data(events, None, tmp_path)
    assert (data.dataset.task, data.dataset.split_method) == ("session-prefixes", method)
    expected = sum(split_ids[1:].count(splits.TEST) for _, split_ids in read_stored_sequences(data).values())
    assert data.dataset.target_counts["test"] == expected > 50


@pytest.mark.parametrize("columns", [["timestamp"], []], ids=["with times", "without times"])
def test_users_with_one_or_two_events_train_without_a_setting(tmp_path, columns):
    generate_sessions(max_length=2)[["user_id", "item_id", *columns]].to_csv(
        path := tmp_path / "events.csv", index=False
    )
    found = inspect_input(resolve_config("mabsrec", None, {"data.events": str(path)}))
    metrics = distrec.train("pairs", path, out=tmp_path / "run", quiet=True).metrics
    assert found["models"]["mabsrec"]["suits"]
    assert found["task"] == metrics["task"]
    assert metrics["test"]["recall@10"] > 0.5


@pytest.mark.parametrize("settings", [{}, {"split.by": "user"}, {"events.targets": "purchase", "split.by": "user"}])
@pytest.mark.parametrize("event_count", [2, 6])
def test_inspect_and_train_agree(tmp_path, settings, event_count):
    rows = [
        (user, (user + step) % 12, "view" if step % 3 else "purchase", START + 977 * user + 4001 * step**2)
        for user in range(20)
        for step in range(event_count)
    ]
    path = tmp_path / "events.csv"
    pd.DataFrame(rows, columns=["user_id", "item_id", "event_type", "timestamp"]).to_csv(path, index=False)
    found = inspect_input(resolve_config("mabsrec", None, {"data.events": str(path)} | settings))
    try:
        assert prepare_test_data(str(path), None, tmp_path, **settings).dataset.split_method == found["split"]
    except distrec.InputError as error:
        assert found["models"]["mabsrec"] == {
            "suits": False,
            "notes": [str(error), *found["models"]["mabsrec"]["notes"][1:]],
        }
    assert found["models"]["mabsrec"]["suits"] or settings


def test_a_wholesale_customer_is_capped_and_keeps_their_history(tmp_path):
    wholesale = generate_orders(1, order_count=400, seed=1).assign(user_id="wholesale")
    data = prepare_test_data(pd.concat([generate_orders(300, order_count=3), wholesale]), None, tmp_path)
    assert list(data.summary.outlier_users) == ["wholesale"]
    assert data.dataset.read_shard(0).get_training_windows(include_held_out=True).lengths.max() == 435
    assert len(read_stored_sequences(data)["wholesale"][0]) == 2000


@pytest.mark.parametrize(("setting", "is_counted"), [("auto", False), ("cap", True)])
def test_a_crawler_is_excluded_unless_it_is_to_be_capped(tmp_path, setting, is_counted):
    events = generate_interactions(100)[0].to_pandas()
    times = pd.to_numeric(events["timestamp"]).min() + np.arange(2000)
    crawler = pd.DataFrame({"user_id": "bot", "item_id": "crawled", "timestamp": times})
    data = prepare_test_data(pd.concat([events, crawler]), None, tmp_path, **{"events.heavy_users": setting})
    count = read_statistics(data).popularity.popularity[data.catalog["item_id"].to_pylist().index("crawled")]
    assert MIN_EVENT_CAP <= count < 1000 if is_counted else count == 0
