"""Propensities, and the simulator that knows the true ones."""

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from distrec import InputError
from distrec.cli.simulate import simulate_ratings
from distrec.data import simulate as simulator
from distrec.data.simulate import RatingSimulator, SimulationConfig
from distrec.tasks.rating.item_age import UNKNOWN_RELEASE_TIME, ItemAges
from distrec.tasks.rating.propensity import PropensityEstimator
from distrec.tasks.rating.propensity_weights import compute_ips_weights
from tests.ratings.support import SINGLE_PROCESS, build_rating_columns, train_model


@pytest.fixture(scope="module")
def simulated(tmp_path_factory):
    directory = tmp_path_factory.mktemp("simulated")
    simulate_ratings(str(directory), users=1000, items=500, text=False)
    return directory


def test_simulator_matches_its_ground_truth(monkeypatch):
    monkeypatch.setattr(simulator, "RATINGS_PER_TABLE", 20_000)
    rating_simulator = RatingSimulator(SimulationConfig(missing_fraction=0.2, dishonest_fraction=0.1))
    events = pa.concat_tables(rating_simulator.generate_events()).to_pandas()
    assert len(events) == pytest.approx(60_000, rel=0.15)
    assert not events.duplicated(["user_id", "item_id"]).any()
    assert (1 / events.true_propensity).sum() == pytest.approx(
        2000 * np.count_nonzero(rating_simulator.probabilities), rel=0.08
    )
    assert events.rating.isna().mean() == pytest.approx(0.2, abs=0.01)
    honest_ratings = events.rating.where(~events.dishonest, 6 - events.rating)
    assert (honest_ratings - events.true_rating).mean() == pytest.approx(0, abs=0.01)
    dishonest_flags = [
        table.groupby("user_id").dishonest.first()
        for table in (events, pa.concat_tables(rating_simulator.generate_ground_truth()).to_pandas())
    ]
    assert dishonest_flags[0].mean() == pytest.approx(0.1, abs=0.02)
    assert (dishonest_flags[0] ^ dishonest_flags[1])[
        dishonest_flags[0].index.intersection(dishonest_flags[1].index)
    ].sum() == 0


def test_simulate_requires_overwrite_flag(simulated):
    with pytest.raises(InputError, match="--overwrite"):
        simulate_ratings(str(simulated))


def test_bucket_cell_counts_match_enumeration():
    random = np.random.default_rng(0)
    users, items = np.nonzero(random.random((30, 20)) < np.linspace(0.1, 0.6, 20))
    rows = build_rating_columns(users, items, users * 0, times=random.integers(items * 50, 2400))
    ages = ItemAges.from_rows(rows, np.full(20, UNKNOWN_RELEASE_TIME), SINGLE_PROCESS)
    estimator = PropensityEstimator(rows, 30, ages, True, SINGLE_PROCESS)
    user, item, period = (axis.ravel() for axis in np.indices((30, 20, estimator.period_count)))
    cells = build_rating_columns(user, item, user * 0, times=ages.first_time + period * estimator.period_length)
    cells = cells[(cells.times + estimator.period_length > ages.release_times[item]) & np.isin(user, users)]
    assert len(cells) == estimator.cell_counts.sum()
    assert estimator.estimate_propensities(cells).sum() == pytest.approx(estimator.cell_counts @ estimator.calibrated)


def test_weights_are_clipped_and_have_mean_one():
    propensities = np.random.default_rng(0).random(1000) ** 3
    weights = compute_ips_weights(propensities, 1.0, 20, SINGLE_PROCESS)
    assert (weights.mean(), weights.max()) == pytest.approx((1, 20), rel=1e-4)
    unclipped = weights < 19.99
    assert weights[unclipped] * propensities[unclipped] == pytest.approx((weights * propensities)[unclipped][0])


def test_dynamic_weights_beat_static_ones_which_beat_none(simulated, tmp_path):
    def train_and_get_metrics(model, **settings):
        files = {name: simulated / f"{name}.parquet" for name in ("events", "items", "truth")}
        return train_model(
            files["events"], tmp_path, model, files["items"], split__test_file=files["truth"], refit=False, **settings
        ).metrics

    runs = [
        train_and_get_metrics("mf"),
        train_and_get_metrics("mf-staticips"),
        train_and_get_metrics("mf-dancer"),
        train_and_get_metrics("mf-dancer", columns__propensity="true_propensity"),
    ]
    none, static, dynamic, true = (metrics["test"]["mse"] for metrics in runs)
    assert dynamic < static < none
    assert none - dynamic > (none - true) / 2 > 0
    report = runs[2]["propensity"]
    assert report["calibration"] == pytest.approx(1, abs=0.1)
    assert report["effective_sample_size"] < report["ratings"] / 2
    assert report["by_age"][0]["propensity"] > 2 * report["by_age"][-2]["propensity"]
    assert [metrics["parts"]["propensity"] for metrics in runs] == ["none", "static", "dynamic", "supplied"]


def test_random_sample_corrects_selection_bias(tmp_path):
    random = np.random.default_rng(0)
    users, items = (axis.ravel() for axis in np.indices((200, 100)))
    ratings = np.rint(random.normal(2.5, 0.9, len(users)) + random.normal(0, 0.5, 100)[items]).clip(1, 5)
    all_pairs = pa.table({"user_id": users, "item_id": items, "rating": ratings})
    sampled = random.permutation(len(users))
    pq.write_table(all_pairs.take(sampled[:400]).select(["rating"]), tmp_path / "sample.parquet")
    pq.write_table(all_pairs.take(sampled[400:4000]), tmp_path / "test.parquet")
    events = all_pairs.filter(random.random(len(users)) < 0.02 * 2**ratings)
    without_sample, with_sample = (
        train_model(events, tmp_path, split__test_file=tmp_path / "test.parquet", **settings).metrics["test"]["mse"]
        for settings in ({"propensity__measure": "unbiased"}, {"propensity__sample": tmp_path / "sample.parquet"})
    )
    assert with_sample < 0.85 * without_sample


def test_coat_with_its_propensities(real_data, tmp_path):
    coat = real_data / "coat"
    metrics = train_model(coat / "train.csv", tmp_path, split__test_file=coat / "test.csv", predictor__rank=16).metrics
    assert metrics["test"]["count"] == 4640
    assert metrics["test"]["mse"] <= 1.09
