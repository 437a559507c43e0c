"""The metrics that a run saves."""

import socket
import time

import pytest

import distrec
from distrec.core import prometheus
from distrec.core.errors import InputError
from tests.next_item.support import SMALL_MODEL_SETTINGS, generate_interactions
from tests.operations.support import NIGHTS, get_events_until, run_retrain


def read_final_metrics(directory):
    samples = (sample for family in prometheus.load_saved_metrics(str(directory)) for sample in family.samples)
    return {(each.name.removeprefix("distrec_"), *each.labels.values()): each.value for each in samples}


def test_a_run_saves_its_final_metrics(tmp_path):
    events, items = generate_interactions()
    run = distrec.train("sasrec", events, items, tmp_path / "run", set=SMALL_MODEL_SETTINGS, quiet=True)
    values, last = read_final_metrics(run.path), run.metrics["training"]["history"][-1]
    assert values["stage_rows", "preparing events"] == len(events)
    assert values["stage_rows", "epoch"] == 2 * (len(events) - 3 * 300)
    assert (values["loss", "epoch"], values["validation", "ndcg@10"]) == (last["loss"], last["ndcg@10"])
    assert values["held_out", "gini@10"] == run.metrics["test"]["gini@10"]
    assert 0 < values["data_wait_seconds", "0"] < values["step_seconds", "0"] < values["stage_seconds", "epoch"]


def test_a_failure_keeps_the_time_of_the_last_success(tmp_path):
    run_retrain(tmp_path, get_events_until(0))
    before = read_final_metrics(tmp_path)
    assert before["retrain_success_timestamp_seconds",] == pytest.approx(time.time(), abs=60)
    assert before["newest_event_timestamp_seconds",] == pytest.approx(NIGHTS[0], abs=86_400)
    with pytest.raises(InputError):
        run_retrain(tmp_path, get_events_until(1).drop_columns("item_id"))
    after = read_final_metrics(tmp_path)
    assert [key for key in after if key[0] == "retrain_verdict"] == [("retrain_verdict", "failed")]
    assert after["retrain_success_timestamp_seconds",] == before["retrain_success_timestamp_seconds",]


def test_a_port_in_use_is_reported(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as listener, pytest.raises(InputError, match=r"monitoring\.port"):
        run_retrain(tmp_path, get_events_until(0), monitoring__port=listener.getsockname()[1])
