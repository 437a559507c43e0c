"""Successive retraining runs, with healthy and faulty input."""

import json
import re
import time

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import pytest
import torch

import distrec
from distrec.artifacts.registry import ModelRegistry
from distrec.core.errors import InputError
from distrec.data.simulate import RatingSimulator, SimulationConfig
from distrec.tasks.next_item.warm_start import warm_start_from
from distrec.training.trainer import GradientTrainer
from distrec.workflows import promotion, train
from distrec.workflows.gate_model_checks import NON_INFERIORITY_MARGIN
from distrec.workflows.retrain import run_retraining
from tests.next_item.support import build_event_table, build_untrained_model, generate_orders, prepare_test_data
from tests.operations.support import ITEMS, NIGHTS, get_events_until, run_retrain, shuffle_items_after


def test_a_night_starts_warm_and_is_judged_on_events_that_neither_model_has_seen(registry):
    result = run_retrain(registry, get_events_until(2), "mabsrec")
    record, model = result.record, distrec.load(registry / "versions/v3")
    assert (record["version"], record["parent"], record["warm_starts"]) == ("v3", "v2", 2)
    assert record["gate"]["new"] == pytest.approx(record["gate"]["current"], rel=0.05)
    trivial_score = record["gate"].get("trivial", record["gate"]["baseline"])
    margin = NON_INFERIORITY_MARGIN * (record["gate"]["current"] - trivial_score)
    assert result.promoted == (record["gate"]["gain"]["current"]["high"] >= -margin)
    assert 100 < record["gate"]["targets"] <= len(get_events_until(2)) - len(get_events_until(1))
    assert min(record["gate"]["new"], record["gate"]["current"]) > 2 * trivial_score
    assert json.loads((registry / "versions/v3/metrics.json").read_text())["test"]["ndcg@10"] == pytest.approx(
        record["gate"]["new"]
    )
    newest = get_events_until(2).sort_by("timestamp").to_pylist()[-1]
    assert model.history(newest["user_id"])["item_id"][-1].as_py() == newest["item_id"]
    assert not list((registry / "work").iterdir())


def test_the_gate_scores_whole_orders(tmp_path):
    events = generate_orders()
    for fraction in (0.8, 1):
        is_available = events["timestamp"] <= events["timestamp"].quantile(fraction)
        record = run_retrain(tmp_path / "registry", events[is_available], "mabsrec", None, epochs=1).record
    metrics = json.loads((tmp_path / "registry/versions/v2/metrics.json").read_text())
    assert (record["warm_starts"], metrics["task"]) == (1, "next-order")
    # A tenth of the 900 orders is held out. Their lines would be five times as many.
    assert 80 < record["gate"]["targets"] <= 91
    assert record["gate"]["new"] == pytest.approx(record["gate"]["current"], rel=0.25)


def test_the_ranker_is_fitted_again_only_when_much_is_new(registry):
    def read_ranker(version):
        return (registry / f"versions/{version}/model/ranker.safetensors").read_bytes()

    run_retrain(registry, get_events_until(2), "mabsrec")
    promotion.promote_version(ModelRegistry(str(registry)), "v2")
    run_retrain(registry, get_events_until(4), "mabsrec")
    assert read_ranker("v2") == read_ranker("v3") != read_ranker("v4")


def test_unchanged_input_skips_training_and_reports_the_newest_event_age(cli, tmp_path, monkeypatch):
    pq.write_table(get_events_until(0), tmp_path / "events.parquet")
    arguments = ["retrain", "pairs", "--events", tmp_path / "events.parquet", "--registry", tmp_path / "registry"]
    assert "v1 is promoted" in cli(*arguments).out
    monkeypatch.delattr(train, "start_run_context")
    result = cli(*arguments)
    assert result.code == 0
    assert "Nothing has changed since v1" in result.out
    days = int(re.search(r"its age is ([\d,]+) days", result.out)[1].replace(",", ""))
    assert days == pytest.approx((time.time() - NIGHTS[0]) / 86_400, abs=2)


def test_cold_start_on_schedule_on_request_and_after_a_settings_change(tmp_path):
    changes = [{}, {}, {}, {"cold": True}, {"seed": 1}]
    records = [
        run_retrain(tmp_path, get_events_until(night), registry__cold_every=2, **each).record
        for night, each in enumerate(changes)
    ]
    assert [each["warm_starts"] for each in records] == [0, 1, 0, 0, 0]
    assert {each["verdict"] for each in records} == {"passed"}


def test_vectors_are_inherited_by_raw_id(tmp_path):
    def build_model(names, brands):
        events = build_event_table({f"u{user}": np.roll(list(names) * 2, user) for user in range(4)})
        data = prepare_test_data(events, pa.table({"item_id": list(names), "brand": list(brands)}), tmp_path)
        model = build_untrained_model(data)
        return (
            model,
            data.catalog,
            lambda: dict(zip(data.catalog["item_id"].to_pylist(), model.item_encoder(), strict=True)),
        )

    (*old, before), (*new, after) = build_model("ABC", "xyz"), build_model("BCD", "yzw")
    fresh = after()["D"]
    warm_start_from(*new, *old)
    assert after().keys() == {"B", "C", "D"}
    for item, vector in (("B", before()["B"]), ("C", before()["C"]), ("D", fresh)):
        torch.testing.assert_close(after()[item], vector)
    torch.testing.assert_close(new[0].encoder.state_dict(), old[0].encoder.state_dict())


@pytest.mark.parametrize(
    ("events", "settings", "verdict", "reason"),
    [
        (shuffle_items_after(get_events_until(2), 1), {}, "refused", "trivial baseline"),
        (get_events_until(2)[::2], {}, "refused", "below gate.least_size"),
        (get_events_until(2), {"optimiser__learning_rate": 1e-7, "rerank": False}, "refused", "worse than the current"),
        (get_events_until(2), {"gate__least_users": 5000}, "undecided", "gate.least_users is 5,000"),
        (get_events_until(1), {"seed": 1, "rerank": False}, "undecided", "0 users have events"),
    ],
)
def test_refused_and_undecided_versions_are_not_promoted(registry, events, settings, verdict, reason):
    result = run_retrain(registry, events, "mabsrec", **settings)
    assert (result.record["verdict"], result.current) == (verdict, "v2")
    assert reason in result.record["reason"]


@pytest.fixture
def write_partition(tmp_path):
    def write(night):
        directory = tmp_path / f"events/dt=2024-01-0{night + 1}"
        directory.mkdir(parents=True)
        pq.write_table(
            get_events_until(night).filter(pc.field("timestamp") > (NIGHTS[night - 1] if night else 0)),
            directory / "0.parquet",
        )
        return directory

    return write


def test_an_unreadable_file_is_a_verdict_and_the_next_run_starts_cleanly(write_partition, tmp_path, cli):
    arguments = ["retrain", "pairs", "--events", tmp_path / "events", "--registry", tmp_path / "registry"]
    write_partition(0)
    cli(*arguments)
    whole = (file := write_partition(1) / "0.parquet").read_bytes()
    file.write_bytes(whole[:-100])
    result = cli(*arguments)
    assert result.code == 2
    assert str(file) in result.err
    file.write_bytes(whole)
    assert "v3 is promoted" in cli(*arguments).out
    listed = json.loads(cli("models", "list", tmp_path / "registry", "--json").out)
    assert [each["verdict"] for each in listed["versions"]] == ["passed", "failed", "passed"]
    assert str(file) in cli("models", "list", tmp_path / "registry").out


def test_a_retry_keeps_its_files_and_resumes(write_partition, tmp_path, monkeypatch):
    write_partition(0)
    step, steps = GradientTrainer.train_step, []

    def fail_at_step(self, batch):
        steps.append(self.step_count)
        if len(steps) == 40:
            raise KeyboardInterrupt
        return step(self, batch)

    monkeypatch.setattr(GradientTrainer, "train_step", fail_at_step)
    with pytest.raises(KeyboardInterrupt):
        run_retrain(tmp_path / "registry", tmp_path / "events", "mabsrec", rerank=False)
    write_partition(1)
    result = run_retrain(tmp_path / "registry", tmp_path / "events", "mabsrec", rerank=False)
    assert (result.record["data"]["events"], result.promoted) == (len(get_events_until(0)), True)
    assert steps[40] > 0
    assert run_retrain(tmp_path / "registry", tmp_path / "events", "mabsrec", rerank=False).record["data"]["files"] == 2
    assert not list((tmp_path / "registry/work").iterdir())


def test_a_demo_model_never_replaces_a_real_one(tmp_path, cli):
    config = distrec.config.resolve.resolve_config("pairs", None, {"registry.uri": str(tmp_path)})
    demo = train.RunInputs(get_events_until(4), ITEMS, demo=True)
    assert run_retraining(config, demo).promoted
    assert run_retrain(tmp_path, get_events_until(0)).promoted
    with pytest.raises(InputError, match="holds a real model"):
        run_retraining(config, demo)
    for command in (["promote", tmp_path, "v1"], ["rollback", tmp_path]):
        assert "cannot replace a real model" in cli("models", *command).err
    with pytest.raises(InputError, match="use two registries"):
        run_retrain(tmp_path, get_events_until(1), "sctd")


def test_a_rating_model_is_retrained_and_gated(tmp_path):
    events = pa.concat_tables(
        RatingSimulator(
            SimulationConfig(user_count=300, item_count=100, rating_count=8000, missing_fraction=0.2)
        ).generate_events()
    )
    events = events.select(["user_id", "item_id", "timestamp", "rating", "text"]).sort_by("timestamp")
    settings = {"sentiment__epochs": 1, "predictor__rank": 4, "gate__least_day": 0}
    first, second = (run_retrain(tmp_path, events[:rows], "sctd", None, **settings) for rows in (6000, 7000))
    assert first.promoted
    assert (second.promoted, second.record["warm_starts"], second.record["gate"]["metric"]) == (True, 1, "mse")
    assert second.record["gate"]["new"] < second.record["gate"]["baseline"]
    assert not distrec.load(tmp_path).predict(events[6990:7000].drop_null())["cold"].combine_chunks().true_count

    ratings = events["rating"].to_numpy().copy()
    ratings[:7000] = np.random.default_rng(0).permutation(ratings[:7000])
    third = run_retrain(
        tmp_path, events.set_column(3, "rating", pa.array(ratings, from_pandas=True)), "sctd", None, **settings
    )
    assert (third.record["verdict"], third.current) == ("refused", "v2")


@pytest.mark.ray
def test_the_job_continues_from_a_local_run_on_s3(ray_cluster, bucket, monkeypatch, capsys):
    from distrec.cli.job import run_retrain_job
    from distrec.core import storage

    assert run_retrain(f"{bucket}/registry", get_events_until(0), items=None).promoted
    storage.write_table(f"{bucket}/events.parquet", get_events_until(1))
    arguments = ["pairs", "--events", f"{bucket}/events.parquet", "--registry", f"{bucket}/registry"]
    monkeypatch.setattr("sys.argv", ["retrain.py", *arguments])
    with pytest.raises(SystemExit, match="0"):
        run_retrain_job()
    assert "v2 is promoted" in "".join(capsys.readouterr())
    assert distrec.load(f"{bucket}/registry").version == "v2"
