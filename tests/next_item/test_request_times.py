"""The time of a request, and the encoding of a request's history."""

from datetime import UTC, datetime

import numpy as np
import pandas as pd
import pytest

import distrec
from distrec.core.errors import InputError
from distrec.data.schema.columns import DAY, SECOND
from distrec.inference.recommender import parse_request_time, to_id_array
from tests.next_item.support import build_event_table, generate_orders, prepare_test_data

LATER = 1_720_000_000


def load_window(model, user=None, history=None, at=None):
    user_ids = to_id_array([user or "unknown"])
    return model.load_windows(user_ids, {0: history} if history else {}, np.array([parse_request_time(at)]))


@pytest.fixture(scope="module")
def orders_model(tmp_path_factory):
    directory = tmp_path_factory.mktemp("times") / "run"
    return distrec.load(distrec.train("pairs", generate_orders(40), out=directory, quiet=True))


def test_a_stored_user_is_asked_a_day_after_the_newest_event(orders_model):
    window = load_window(orders_model, "u1")
    assert window.request_times == generate_orders(40)["timestamp"].max() * SECOND + DAY
    assert not window.is_order_open


@pytest.mark.parametrize("at", [LATER, str(LATER), "2024-07-03T09:46:40Z", datetime.fromtimestamp(LATER, UTC)])
def test_at_sets_the_request_time(orders_model, at):
    assert load_window(orders_model, "u1", at=at).request_times == LATER * SECOND


def test_an_unreadable_time_is_an_input_error(orders_model):
    with pytest.raises(InputError, match="tomorrow"):
        orders_model.recommend("u1", at="tomorrow")


@pytest.mark.parametrize("at", [None, LATER])
def test_bare_item_ids_are_an_open_order_at_the_request_time(orders_model, at):
    window = load_window(orders_model, "u1", ["a1", "a2"], at)
    assert window.is_order_open
    assert window.sequences.order_starts[-2:].tolist() == [True, False]
    assert window.sequences.timestamps[-3] < window.sequences.timestamps[-1] == window.request_times


@pytest.mark.parametrize(("at", "is_open"), [(None, True), (LATER + 60, True), (LATER + 86_400, False)])
def test_an_order_is_closed_once_the_request_is_much_later(orders_model, at, is_open):
    history = [{"item_id": "r1", "timestamp": LATER - 9999}, "a1", {"item_id": "a2", "timestamp": LATER}]
    window = load_window(orders_model, None, history, at)
    assert window.sequences.order_starts.tolist() == [True, True, False]
    assert window.is_order_open == is_open
    assert window.request_times == (at or LATER) * SECOND


def test_request_times_are_rounded_to_the_days_of_a_log_of_dates(tmp_path):
    events = generate_orders(40).eval("timestamp = timestamp // 86_400 * 86_400")
    model = distrec.load(distrec.train("popular", events, out=tmp_path / "run", quiet=True))
    assert load_window(model, "u1", at=LATER).request_times == LATER * SECOND // DAY * DAY


@pytest.mark.parametrize("columns", [["timestamp"], []], ids=["positions", "no times"])
def test_a_log_without_real_times_has_no_request_times(tmp_path, columns):
    events = build_event_table({f"u{user}": range(user, user + 6) for user in range(20)}).to_pandas()
    events = pd.DataFrame(events, columns=["user_id", "item_id", *columns])
    requests = prepare_test_data(events, None, tmp_path).dataset.read_shard(0).get_requests(1)
    model = distrec.load(distrec.train("pairs", events, out=tmp_path / "run", quiet=True))
    for windows in (requests, load_window(model, "u1", ["3"], LATER)):
        assert not windows.request_times.any()
        assert not windows.sequences.real_timestamps.any()
