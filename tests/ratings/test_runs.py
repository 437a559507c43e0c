"""End-to-end runs: data leakage, outputs, and invariance to the number of workers."""

import json
import re
from dataclasses import replace
from functools import partial

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import pytest
import torch

import distrec
from distrec.core import storage, telemetry
from distrec.data.simulate import RatingSimulator, SimulationConfig
from distrec.tasks.model_registry import get_model_spec, list_model_names
from distrec.tasks.rating.model_specs import RATING_TASK
from distrec.tasks.rating.task import RatingTask
from tests.ratings.support import (
    FAST_SETTINGS,
    ThreadExecutor,
    open_context,
    read_split_rows,
    replace_column,
    simulate_events,
    train_model,
)

FUSION_SETTINGS = {
    "combination__fill": 1,
    "combination__epsilon": 0.2,
    "combination__mu": 1.5,
    "combination__iota": 0.5,
}


def corrupt_column(events, rows, column):
    """`events` with different values of `column` where the mask `rows` is True."""
    values = events[column].to_numpy()
    other = 6 - values if column == "rating" else np.array([f"superb 新 {text[::-1]}" for text in values], object)
    return replace_column(events, column, pa.array(np.where(rows, other, values), from_pandas=True))


def get_model_fingerprint(run):
    """The checksums of the saved model, and the sentiment model's MSE."""
    return distrec.load(run).manifest["parts"], run.metrics["sentiment"]["mse"]


def test_held_out_data_does_not_leak_before_refit(tmp_path):
    events = simulate_events(missing_fraction=0.2, dishonest_fraction=0.1)
    splits = read_split_rows(events, tmp_path)["split"].to_numpy()
    changed = corrupt_column(corrupt_column(events, splits == 2, "rating"), splits > 0, "text")
    runs = [
        train_model(table, tmp_path / name, refit=False) for name, table in (("before", events), ("after", changed))
    ]
    assert get_model_fingerprint(runs[0]) == get_model_fingerprint(runs[1])
    for section in ("validation", "combination", "propensity", "predictor"):
        assert runs[0].metrics[section] == runs[1].metrics[section]
    assert runs[1].metrics["test"]["mse"] > 1.5 * runs[0].metrics["test"]["mse"]

    refitted = [train_model(table, tmp_path / name) for name, table in (("before", events), ("after", changed))]
    assert refitted[0].metrics["test"] == runs[0].metrics["test"]
    assert get_model_fingerprint(refitted[0]) != get_model_fingerprint(refitted[1])


def test_validation_ratings_affect_only_hyperparameters_and_early_stopping(tmp_path):
    events = simulate_events(missing_fraction=0.2, dishonest_fraction=0.1)
    changed = corrupt_column(events, read_split_rows(events, tmp_path)["split"].to_numpy() == 1, "rating")
    fixed = FUSION_SETTINGS | {
        "propensity__strength": 0.5,
        "predictor__regularisation": 1.5,
        "epochs": 1,
        "refit": False,
    }
    runs = [train_model(table, tmp_path / name, **fixed) for name, table in (("before", events), ("after", changed))]
    assert get_model_fingerprint(runs[0]) == get_model_fingerprint(runs[1])
    assert runs[0].metrics["test"] == runs[1].metrics["test"]
    assert runs[0].metrics["validation"] != runs[1].metrics["validation"]


@pytest.mark.parametrize("model", list_model_names(RATING_TASK))
def test_saved_model_reproduces_test_metrics(tmp_path, model):
    events = simulate_events(text=model == "sctd")
    run = train_model(events, tmp_path, model, refit=False)
    pairs = events.filter(pc.equal(read_split_rows(events, tmp_path)["split"], 2))
    saved = distrec.load(run)
    errors = saved.predict(pairs)["prediction"].to_numpy() - pairs["rating"].to_numpy()
    assert np.mean(errors**2) == pytest.approx(run.metrics["test"]["mse"], rel=1e-5)
    assert np.mean(np.abs(errors)) == pytest.approx(run.metrics["test"]["mae"], rel=1e-5)
    if "avg" not in model and "propensity.measure" not in get_model_spec(model).defaults:
        assert run.metrics["test"]["mse"] < run.metrics["baseline"]["test"]["mse"]
    recommendations = saved.recommend(["user-1", "user-2", "nobody"], k=5)
    assert saved.predict(recommendations)["prediction"].to_numpy() == pytest.approx(
        recommendations["score"].to_numpy(), rel=1e-5
    )


def test_reviews_fill_in_ratings_and_expose_dishonest_users(tmp_path):
    events = pa.concat_tables(
        RatingSimulator(SimulationConfig(200, 80, 5000, missing_fraction=0.6, dishonest_fraction=0.1)).generate_events()
    )
    without = train_model(events, tmp_path, sentiment__use=False)
    assert "combination" not in without.metrics and not (tmp_path / "run" / "dropped.parquet").exists()
    run = train_model(events, tmp_path)
    rule = run.metrics["combination"]
    assert run.metrics["test"]["mse"] < without.metrics["test"]["mse"]
    assert rule["filled"] == events["rating"].null_count

    run = train_model(events, tmp_path, **FUSION_SETTINGS)
    rule, audit = run.metrics["combination"], pq.read_table(tmp_path / "run" / "dropped.parquet").to_pandas()
    reviews, users = audit[audit.dropped == "review"], audit[audit.dropped == "user"]
    assert (len(reviews), len(users)) == (rule["dropped_reviews"], rule["dropped_users"])
    assert ((reviews.rating - reviews.sentiment).abs() >= 1.5).all() and (users.dropped_share >= 0.5).all()
    assert len(reviews.merge(events.to_pandas(), on=["user_id", "item_id", "rating", "text"])) == len(reviews)
    dishonest_users = set(events.filter(events["dishonest"])["user_id"].to_pylist())
    assert len(dishonest_users.intersection(users.user_id)) > 0.7 * len(users) > 0
    assert not re.search(r"user-\d|superb", json.dumps(run.metrics))


def test_run_logs_disabled_components(tmp_path):
    messages = []
    with (
        telemetry.use_sink(messages.append),
        open_context(simulate_events().select(["user_id", "item_id", "rating"]), tmp_path, "sctd") as context,
    ):
        result = RatingTask().train_model(context)
    logged_text = " ".join(message for message in messages if isinstance(message, str))
    assert "no times" in logged_text and "no review text" in logged_text
    assert result.metrics["parts"] == {"sentiment": False, "age": False, "propensity": "static"}
    assert not (tmp_path / "run").exists()


def test_five_fold_metrics_are_means_over_folds(tmp_path):
    events = simulate_events(text=False)
    fold_metrics = [train_model(events, tmp_path, "mf", split__fold=fold).metrics["test"] for fold in range(5)]
    metrics = train_model(events, tmp_path, "mf", split__by="folds").metrics
    assert metrics["protocol"] == "five-fold"
    assert [fold["test"] for fold in metrics["folds"]] == fold_metrics
    assert metrics["test"]["mse"] == pytest.approx(np.mean([fold["mse"] for fold in fold_metrics]))
    assert "test" not in train_model(events, tmp_path, "mf", split__by="time", split__test=False).metrics


@pytest.mark.parametrize(("workers", "shard_rows"), [(2, 700), (3, 10_000)])
def test_results_are_invariant_to_workers_and_shards(tmp_path, workers, shard_rows):
    events = simulate_events(missing_fraction=0.2, dishonest_fraction=0.1)
    test = pa.concat_tables(
        [simulate_events(seed=1, user_count=140).slice(0, 500), simulate_events(seed=1, user_count=140)[-100:]]
    )
    pq.write_table(test, tmp_path / "test.parquet")
    settings = FUSION_SETTINGS | {
        "split__test_file": tmp_path / "test.parquet",
        "propensity__measure": "unbiased",
        "epochs": 2,
    }
    results = []
    for count in (1, workers):
        directory = tmp_path / str(count)
        with open_context(events, tmp_path, "sctd", str(directory), data__shard_rows=shard_rows, **settings) as context:
            result = RatingTask().train_model(replace(context, executor=ThreadExecutor(count)))
        audit = pq.read_table(directory / "dropped.parquet").sort_by(
            [("user_id", "ascending"), ("item_id", "ascending")]
        )
        results.append((result, distrec.load(directory).predict(events)["prediction"].to_numpy(), audit))
    (one, one_predicted, one_audit), (many, many_predicted, many_audit) = results
    assert many.metrics["test"]["count"] == 600
    for section in ("validation", "test", "combination"):
        assert many.metrics[section] == pytest.approx(one.metrics[section], rel=1e-6)
    assert np.array_equal(many.user_indices, one.user_indices)
    assert np.sort(many.metric_values) == pytest.approx(np.sort(one.metric_values), abs=1e-5)
    assert many_predicted == pytest.approx(one_predicted, abs=1e-5)
    assert many_audit == one_audit


@pytest.mark.ray
def test_the_job_trains_on_two_workers_from_s3(submit, bucket, tmp_path):
    events = simulate_events(user_count=300, rating_count=5000, missing_fraction=0.3, dishonest_fraction=0.05)
    storage.write_table(f"{bucket}/events.parquet", events)
    # Dropout masks are the only difference between one worker and two.
    settings = FAST_SETTINGS | {"data.shard_rows": 2000, "sentiment.dropout": 0}
    storage.write_json(f"{bucket}/config.yaml", settings | {"workers": 2})
    uris = ("--events", f"{bucket}/events.parquet", "--out", f"{bucket}/run", "--config", f"{bucket}/config.yaml")
    submit("jobs/train_sctd.py", *uris)

    local, metrics = train_model(events, tmp_path, **settings), storage.read_json(f"{bucket}/run/metrics.json")
    assert (metrics["run"]["engine"], metrics["run"]["workers"]) == ("ray", 2)
    for section in ("validation", "test", "sentiment"):
        assert metrics[section]["mse"] == pytest.approx(local.metrics[section]["mse"], rel=0.01)
    names = {path.rpartition("/")[2] for path in storage.get_filesystem(bucket).ls(f"{bucket}/run")}
    assert names == {"config.yaml", "dropped.parquet", "metrics.json", "metrics.prom", "model", "report.html"}
    remote_predictions, local_predictions = (
        distrec.load(run).predict(events)["prediction"].to_numpy() for run in (f"{bucket}/run", local)
    )
    assert np.abs(remote_predictions - local_predictions).mean() < 0.02


def test_large_dataset_approximations_and_threads_preserve_accuracy(tmp_path, monkeypatch, request):
    events = simulate_events(user_count=300, rating_count=9000, text=False)
    reference = train_model(events, tmp_path).metrics["test"]["mse"]
    request.addfinalizer(partial(torch.set_num_threads, torch.get_num_threads()))
    torch.set_num_threads(3)
    monkeypatch.setattr("distrec.tasks.rating.parallel.MIN_ROWS_PER_THREAD", 2000)
    assert train_model(events, tmp_path).metrics["test"]["mse"] == pytest.approx(reference, rel=1e-6)
    monkeypatch.setattr("distrec.tasks.rating.training_data.LARGE_DATASET_RATINGS", 1)
    assert train_model(events, tmp_path).metrics["test"]["mse"] < 1.02 * reference


def test_large_dataset_supports_unbiased_measure(tmp_path, monkeypatch):
    fit = partial(train_model, simulate_events(text=False), tmp_path, propensity__measure="unbiased", refit=False)
    reference = fit().metrics
    monkeypatch.setattr("distrec.tasks.rating.training_data.LARGE_DATASET_RATINGS", 1)
    large = fit().metrics
    assert large["propensity"]["doubly_robust"]
    assert large["test"]["weighted_mse"] < 1.02 * reference["test"]["weighted_mse"]
