"""Event types: views, carts, purchases, impressions and returns."""

import json
import re
from dataclasses import replace

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

import distrec
from distrec.config.next_item import EventTypesConfig
from distrec.core.errors import InputError
from distrec.tasks.next_item.event_types import EventKind, EventTypeVocabulary, classify_event_type
from tests.cli.support import run_cli
from tests.next_item.support import (
    SMALL_MODEL_SETTINGS,
    build_event_table,
    build_sequences,
    generate_interactions,
    prepare_test_data,
    read_stored_sequences,
)

HOUR = 3600


def build_typed_events(rows):
    users, items, types, times = zip(*rows, strict=True)
    return pa.table(
        {"user_id": users, "item_id": items, "event_type": types, "timestamp": 1_700_000_000 + np.array(times)}
    )


def generate_visits(user_count, choose_items):
    """Each week a user views one item, then views, carts and buys another."""
    random = np.random.default_rng(0)
    rows = []
    for user in range(user_count):
        for week in range(5):
            viewed, bought = choose_items(random)
            steps = [(viewed, "view"), (bought, "view"), (bought, "cart"), (bought, "purchase")]
            rows += [
                (f"u{user}", f"i{item}", type, week * 168 * HOUR + step) for step, (item, type) in enumerate(steps)
            ]
    return build_typed_events(rows)


def build_funnel_events():
    rows = [("a", "view", 0), ("b", "View", 100), ("c", "view", 101), ("b", "cart", 102), ("d", "scroll", 103)]
    rows += [("b", "purchase", 104), ("a", "purchase", 105), ("e", "purchase", 106), ("f", "view", 107)]
    return build_typed_events([("u", item, type, hour * HOUR) for item, type, hour in rows])


def test_every_positive_type_is_a_target_and_purchases_weigh_more(tmp_path):
    data = prepare_test_data(build_funnel_events(), None, tmp_path, **{"events.ignore": "scroll"})
    event_types = data.dataset.event_types
    assert dict(zip(event_types.names, event_types.label_weights, strict=True)) == {"view": 1, "purchase": 3, "cart": 1}
    assert read_stored_sequences(data)["u"][0] == list("abcbbaef")


def test_lead_hours_drops_the_input_events_that_announce_a_target(tmp_path):
    settings = {"events.ignore": "scroll", "events.targets": "purchase", "events.lead_hours": 24}
    data = prepare_test_data(build_funnel_events(), None, tmp_path, **settings)
    assert read_stored_sequences(data)["u"][0] == list("acbaef")
    shard = data.dataset.read_shard(0)
    assert [shard.get_requests(split_id).ends.tolist() for split_id in (1, 2)] == [[3], [4]]


@pytest.fixture(scope="module")
def funnel_run(tmp_path_factory):
    events = generate_visits(150, lambda random: random.integers(100) + np.array([100, 0]))
    settings = SMALL_MODEL_SETTINGS | {"epochs": 4, "optimiser.learning_rate": 0.02, "split.by": "session"}
    return distrec.train("mabsrec", events, out=tmp_path_factory.mktemp("funnel") / "run", set=settings, quiet=True)


def test_each_type_is_scored_from_the_events_that_a_live_request_has(funnel_run):
    by_type = funnel_run.metrics["test"]["by_event_type"]
    assert by_type.keys() == {"view", "cart", "purchase"}
    assert by_type["purchase"]["ndcg@10"] > 0.9 > by_type["view"]["ndcg@10"]


def test_a_history_entry_has_the_most_frequent_type_by_default(funnel_run):
    model = distrec.load(funnel_run)
    viewed, bought = (
        model.recommend(history=[{"item_id": "i107", "event_type": type}]) for type in ("view", "purchase")
    )
    assert "i7" in viewed["item_id"][:3].to_pylist()
    assert model.recommend(history=["i107"]) == viewed != bought
    with pytest.raises(InputError, match="unknown event_type 'wish'"):
        model.recommend(history=[{"item_id": "i107", "event_type": "wish"}])


def test_the_history_option_takes_a_type_unless_the_whole_argument_is_an_item(funnel_run, capsys, tmp_path):
    outputs = [
        run_cli(capsys, "recommend", funnel_run.path, "--history", entry).out
        for entry in ("i7", "i7:view", "i7:purchase")
    ]
    assert outputs[0] == outputs[1] != outputs[2]
    events = build_event_table({f"u{user}": ["a", "b", "a:view", "c", "d"] for user in range(5)})
    run = distrec.train("popular", events, out=tmp_path / "run", quiet=True)
    run_cli(capsys, "recommend", run.path, "--history", "a:view", "--out", path := tmp_path / "lists.csv")
    assert set(pd.read_csv(path)["item_id"]) == set("abcd")


def test_an_impression_is_never_a_target(tmp_path):
    clicks = generate_interactions(100)[0].to_pandas().assign(event_type="click")
    banners = [clicks.assign(item_id=f"banner{number}", event_type="Impression") for number in range(5)]
    with_banners, without = (
        distrec.train("pairs", each, out=tmp_path / name, quiet=True)
        for name, each in (("a", pd.concat([clicks, *banners])), ("b", clicks))
    )
    assert with_banners.metrics["test"]["recall@1"] == without.metrics["test"]["recall@1"]
    assert not any("banner" in item for item in distrec.load(with_banners).recommend()["item_id"].to_pylist())


@pytest.mark.parametrize(
    ("kind", "names"),
    [
        (EventKind.PURCHASE, ["purchase", "order completed", "orders", "transaction_item"]),
        (EventKind.NEGATIVE, ["refund", "remove_from_cart", "product removed", "order cancelled", "returned"]),
        (EventKind.IMPRESSION, ["impression", "ad-impression", "view_item_list", "list_view", "product list viewed"]),
        (EventKind.IMPRESSION, ["product list filtered", "promotion viewed", "view_promotion"]),
        (EventKind.OTHER, ["view", "add_to_cart", "list_click", "returning_visit", ""]),
    ],
)
def test_the_usual_names_of_event_types(kind, names):
    assert set(map(classify_event_type, names)) == {kind}


@pytest.mark.parametrize(
    ("purchase", "undo"),
    [
        ({"quantity": 2}, {"quantity": -2}),
        ({"event_type": "purchase"}, {"event_type": "refund"}),
        ({"event_type": "add_to_cart"}, {"event_type": "remove_from_cart"}),
    ],
)
def test_a_return_is_no_target_and_counts_against_its_item(tmp_path, capsys, purchase, undo):
    purchases = generate_interactions(100)[0].to_pandas().drop_duplicates(["user_id", "item_id"]).assign(**purchase)
    last = purchases.sort_values("timestamp").groupby("user_id").tail(1)
    pd.concat([purchases, last.assign(**undo, timestamp=last["timestamp"] + 60)]).to_csv(
        path := tmp_path / "e.csv", index=False
    )
    assert json.loads(run_cli(capsys, "inspect", "--json", "--events", path).out)["returns"] == 100
    run = distrec.train("popular", path, out=tmp_path / "run", quiet=True)
    assert run.metrics["exclude_seen"] is True
    lists = distrec.load(run).recommend(k=10_000, exclude_seen=False).to_pandas()
    assert len(lists.merge(purchases, on=["user_id", "item_id"])) == len(purchases) - 100
    assert lists.merge(last, on=["user_id", "item_id"]).empty


def test_returning_a_small_part_of_a_purchase_does_not_count_against_the_item(tmp_path):
    events = build_event_table({"u": "abcabcdefg"}).append_column("quantity", [[48, 2, 1, -2, -1, 6, -1, 1, 1, 1]])
    data = prepare_test_data(events, None, tmp_path)
    assert read_stored_sequences(data)["u"][0] == list("abcbcdefg")
    assert np.flatnonzero(data.dataset.event_types.is_negative(data.dataset.read_shard(0).sequences)).tolist() == [3, 5]


def test_blocked_items_are_those_of_an_open_order_or_with_a_negative_last_event():
    event_types = EventTypeVocabulary.from_counts({"purchase": 9, "refund": 1}, EventTypesConfig())
    sequences = build_sequences([1, 2, 1, 2, 2, 3, 4], [1, 5], types=[0, 0, 1, 1, 0, 0, 0, 0, 0])
    sequences.order_starts[[6, 8]] = False
    windows = replace(sequences.to_windows(), is_order_open=np.array([True, False]))
    assert np.flatnonzero(event_types.get_blocked_mask(windows)).tolist() == [2, 5, 6]


def test_an_error_escapes_the_control_characters_of_a_type(tmp_path):
    events = build_typed_events([("u", "a", "\x1b[31mview\nx", 0)])
    with pytest.raises(InputError, match=re.escape(r"'\x1b[31mview")):
        prepare_test_data(events, None, tmp_path, **{"events.targets": "buy"})


def test_an_unknown_target_type_names_the_known_ones(tmp_path):
    with pytest.raises(InputError, match="'buy'; the types are 'cart', 'purchase', 'view'"):
        prepare_test_data(generate_visits(5, lambda random: (0, 1)), None, tmp_path, **{"events.targets": "buy"})


def test_seen_items_stay_where_targets_often_repeat_and_metrics_are_split(tmp_path):
    random = np.random.default_rng(0)
    events = build_event_table({f"u{user}": random.choice(random.integers(200, size=6), 10) for user in range(200)})
    run = distrec.train("mabsrec", events, out=tmp_path / "run", set=SMALL_MODEL_SETTINGS, quiet=True)
    subsets = run.metrics["test"]["subsets"]
    assert subsets["new"]["targets"] + subsets["repeat"]["targets"] == subsets["later"]["targets"] == 200
    assert subsets["repeat"]["recall@10"] > 0.9 > 0.2 > subsets["new"]["recall@10"]
    model = distrec.load(run)
    assert run.metrics["exclude_seen"] is model.manifest["exclude_seen"] is False
    own = set(model.history("u1")["item_id"].to_pylist())
    assert own & set(model.recommend("u1")["item_id"].to_pylist())
    assert not own & set(model.recommend("u1", exclude_seen=True)["item_id"].to_pylist())
