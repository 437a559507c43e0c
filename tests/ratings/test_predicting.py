"""A saved rating model: `predict` and `recommend`."""

import shutil
import subprocess
import sys

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
import pytest

import distrec
from distrec import InputError
from distrec.cli.predict import predict_ratings
from distrec.data.simulate import RatingSimulator, SimulationConfig
from tests.ratings.support import replace_column, simulate_events, train_model

RENAMED = {"user-1": "10", "user-2": "20", "item-1": "sku-9", "item-2": "007", "item-3": "0"}


@pytest.fixture(scope="module")
def events():
    table = simulate_events(text=False)
    for name in ("user_id", "item_id"):
        table = replace_column(table, name, [RENAMED.get(value, value) for value in table[name].to_pylist()])
    return table


@pytest.fixture(scope="module")
def run(events, tmp_path_factory):
    return train_model(events, tmp_path_factory.mktemp("ratings"), data__shard_rows=700)


def test_new_users_and_items_are_predicted_scored_and_counted_as_cold(events, tmp_path):
    (tmp_path / "test.csv").write_text("user_id,item_id,rating\n10,007,4\nnew,007,2\n10,new,5\n")
    run = train_model(events, tmp_path, "mf", split__test_file=tmp_path / "test.csv", refit=False)
    predicted = distrec.load(run).predict(tmp_path / "test.csv")
    values = predicted["prediction"].to_numpy()
    assert predicted["cold"].to_pylist() == [False, True, True]
    assert ((values >= 1) & (values <= 5)).all()
    assert (run.metrics["test"]["count"], run.metrics["test"]["cold"]) == (3, 2)
    assert run.metrics["test"]["rmse"] == pytest.approx(np.sqrt(np.mean((values - [4, 2, 5]) ** 2)), rel=1e-5)


def test_integer_and_string_ids_are_equivalent(run):
    model = distrec.load(run)
    numbers, texts = (
        model.predict(pa.table({"user_id": users, "item_id": ["007"] * 3}))
        for users in ([10, 20, 0], ["10", "20", "0"])
    )
    assert numbers == texts
    assert numbers["cold"].to_pylist() == [False, False, True]
    assert len(set(numbers["prediction"].to_pylist())) == 3
    assert model.predict(pa.table({"user_id": ["10"], "item_id": ["7"]}))["cold"].to_pylist() == [True]


def test_pairs_keep_their_order_and_repeats(run, events):
    model, order = distrec.load(run), np.random.default_rng(0).integers(len(events), size=3000)
    assert model.predict(events.take(order)) == model.predict(events).take(order)


def test_a_pair_may_lack_its_user_or_time_but_not_its_item(run, tmp_path):
    pairs = tmp_path / "pairs.csv"
    pairs.write_text("user_id,item_id,timestamp\n10,007,\n,007,2010-01-01\n10,007,2090-01-01\n")
    predicted = distrec.load(run).predict(pairs)
    assert predicted["cold"].to_pylist() == [False, True, False]
    assert np.isfinite(predicted["prediction"]).all()
    pairs.write_text("user_id,item_id\n10,007\n10,\n")
    with pytest.raises(InputError, match=r"pairs\.csv, line 3: the pair has no item"):
        distrec.load(run).predict(pairs)


def test_recommendations_exclude_rated_items_and_rank_by_prediction(run, events):
    model = distrec.load(run)
    rated = set(events.filter(pc.field("user_id") == "10")["item_id"].to_pylist())
    others = sorted(set(events["item_id"].to_pylist()) - rated)
    predicted = model.predict(pa.table({"user_id": ["10"] * len(others), "item_id": others}))
    best = predicted.sort_by([("prediction", "descending")])["item_id"].to_pylist()
    assert model.recommend("10", k=1000)["item_id"].to_pylist() == best
    assert model.recommend("10", history=best[:2], k=3)["item_id"].to_pylist() == best[2:5]
    assert len(model.recommend(k=2)) == 2 * pc.count_distinct(events["user_id"]).as_py()
    assert model.recommend(history=["007"], k=1)["cold"].to_pylist() == [True]


def test_model_directory_is_self_contained(run, tmp_path):
    shutil.copytree(f"{run.path}/model", tmp_path / "model")
    (tmp_path / "pairs.csv").write_text("who;item\n10;sku-9\n20;007\n10;0\n")
    command = ["predict", tmp_path / "model", "--pairs", tmp_path / "pairs.csv", "--out", tmp_path / "out.csv"]
    subprocess.run([sys.executable, "-m", "distrec", *command, "--set", "columns.user_id=who"], check=True)
    texts = pyarrow.csv.ConvertOptions(column_types={"user_id": pa.string(), "item_id": pa.string()})
    written = pyarrow.csv.read_csv(tmp_path / "out.csv", convert_options=texts)
    assert written["item_id"].to_pylist() == ["sku-9", "007", "0"]
    assert written == distrec.load(run).predict(written)
    with pytest.raises(InputError, match="takes only"):
        predict_ratings(run.path, str(tmp_path / "pairs.csv"), sets=["epochs=3"])


def test_a_new_item_is_predicted_as_an_average_one(tmp_path):
    """In this data the least rated items have the lowest ratings, which must not affect a new item."""
    events = pa.concat_tables(
        RatingSimulator(
            SimulationConfig(user_count=300, item_count=100, rating_count=8000, text=False)
        ).generate_events()
    )
    model = distrec.load(distrec.train("sctd", events, out=tmp_path / "run", quiet=True))
    items = events["item_id"].unique().to_pylist()
    pairs = {"user_id": ["new"] * (len(items) + 1), "item_id": ["new", *items], "timestamp": [1] * (len(items) + 1)}
    new, *known = model.predict(pa.table(pairs))["prediction"].to_pylist()
    assert new == pytest.approx(np.mean(known), abs=0.1)
