"""The scale, the checks of ratings and propensities, and the split."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pytest

from distrec import InputError
from distrec.config.resolve import resolve_config
from distrec.config.variants import parse_variant
from distrec.core import telemetry
from distrec.tasks.rating.task import RatingTask
from tests.next_item.support import build_context
from tests.ratings.support import read_split_rows, replace_column, simulate_events, train_model


def write_ratings_csv(directory, values, name="ratings.csv", column="rating", header="user_id,item_id,rating"):
    """A CSV file whose ratings cycle from 1 to 5. `values` maps line numbers to replacement values."""
    lines = [f"u{n % 20},i{n // 20},{n % 5 + 1}{',0.5' * (column != 'rating')}" for n in range(300)]
    for line, value in values.items():
        lines[line - 2] = f"{lines[line - 2].rpartition(',')[0]},{value}"
    (directory / name).write_text("\n".join([header, *lines]) + "\n")
    return directory / name


@pytest.mark.parametrize(
    ("values", "scale"),
    [([1, 2, 3, 4, 5], [1, 5]), ([0.5, 1, 4.5, 5], [0.5, 5]), ([0, 1], [0, 1]), ([-1, 0, 1], [-1, 1]),
     (range(-10, 11), [-10, 10]), (np.linspace(1, 100, 300), [1, 100]), ([3], [3, 3])],
)  # fmt: skip
def test_the_scale_is_inferred(tmp_path, values, scale):
    events = simulate_events(text=False)
    run = train_model(replace_column(events, "rating", np.resize(np.float64(values), len(events))), tmp_path)
    assert run.metrics["data"]["scale"] == scale
    assert np.isfinite(run.metrics["test"]["mse"])


@pytest.mark.parametrize(("values", "is_warned"), [([1], True), ([1, 2], False)])
def test_constant_ratings_get_a_warning_that_suggests_mabsrec(tmp_path, values, is_warned):
    events = simulate_events(text=False)
    events = replace_column(events, "rating", np.resize(np.float64(values), len(events)))
    with telemetry.use_sink((messages := []).append):
        RatingTask().prepare_data(build_context(events, None, tmp_path, model="sctd"))
    assert any("every rating is the same" in str(each) and "mabsrec" in each for each in messages) == is_warned


@pytest.mark.parametrize("placeholder", [0, -1])
def test_possible_placeholder_requires_declared_scale(tmp_path, placeholder):
    events = write_ratings_csv(tmp_path, {40: placeholder, 90: placeholder})
    with pytest.raises(InputError, match=rf"ratings.csv, line 40: .*rating.scale={placeholder},5.*rating.scale=1,5"):
        train_model(events, tmp_path)
    assert train_model(events, tmp_path, rating__scale="1,5").metrics["data"]["unrated"] == 2
    assert train_model(events, tmp_path, rating__scale=f"{placeholder}-5").metrics["data"]["unrated"] == 0


@pytest.mark.parametrize(
    ("value", "settings", "cause"),
    [("five", {}, "is not a number"), (99, {}, "far from all others"), (6, {"rating__scale": [1, 5]}, "outside")],
)
def test_a_bad_rating_names_its_row(tmp_path, value, settings, cause):
    with pytest.raises(InputError, match=f"ratings.csv, line 77: .*{cause}"):
        train_model(write_ratings_csv(tmp_path, {77: value}), tmp_path, **settings)


def test_a_test_file_is_checked_too(tmp_path):
    with pytest.raises(InputError, match=r"test\.csv, line 9: the rating 0 could"):
        train_model(
            write_ratings_csv(tmp_path, {}), tmp_path, split__test_file=write_ratings_csv(tmp_path, {9: 0}, "test.csv")
        )


@pytest.mark.parametrize(("value", "cause"), [(0, "0 is not above 0"), (1.5, "1.5 is not"), ("", "is missing")])
def test_a_bad_propensity_names_its_row_where_propensities_are_used(tmp_path, value, cause):
    events = write_ratings_csv(tmp_path, {12: value}, column="propensity", header="user_id,item_id,rating,propensity")
    with pytest.raises(InputError, match=f"line 12: the propensity {cause}"):
        train_model(events, tmp_path)
    assert "propensity" not in train_model(events, tmp_path, "mf").metrics


@pytest.mark.parametrize(("ratings", "cause"), [([4.0, 5.0], "too little data"), ([None, None], "no row has a rating")])
def test_too_few_ratings_are_refused(tmp_path, ratings, cause):
    events = pa.table({"user_id": ["a", "b"], "item_id": ["x", "y"], "rating": pa.array(ratings, pa.float64())})
    with pytest.raises(InputError, match=cause):
        train_model(events, tmp_path)


@pytest.mark.parametrize(
    ("model", "settings", "cause"),
    [
        ("mabsrec", {"split.by": "folds"}, "for rating models"),
        ("mabsrec", {"split.test_file": "test.csv"}, "for rating models"),
        ("sctd", {"split.by": "user"}, "for next-item models"),
        ("sctd", {"combination.iota": "2"}, "expected auto, off or a number"),
        ("sctd", {"rating.scale": "5,1"}, "lowest rating comes first"),
    ],
)
def test_settings_that_cannot_apply_are_refused(model, settings, cause):
    with pytest.raises(InputError, match=cause):
        resolve_config(model, None, settings)


def test_a_rule_that_drops_every_user_is_refused(tmp_path):
    rule = {"combination__mu": 1e-6, "combination__iota": 0.01, "combination__least_reviews": 1}
    with pytest.raises(InputError, match="every user with a training rating is dropped"):
        train_model(simulate_events(user_count=30, rating_count=300), tmp_path, **rule)


def test_comparison_entries_cannot_override_the_scale():
    with pytest.raises(InputError, match=r"rating\.scale must be the same in every run"):
        parse_variant("sctd:rating.scale=0-5")


def test_only_latest_rating_of_a_pair_is_kept(tmp_path):
    events = simulate_events(text=False)
    times = events["timestamp"].cast(pa.int64())
    earlier = replace_column(replace_column(events, "rating", np.ones(len(events))), "timestamp", pc.subtract(times, 9))
    unrated = replace_column(
        replace_column(events, "rating", pa.nulls(len(events), pa.float64())), "timestamp", pc.add(times, 9)
    )
    rows = read_split_rows(pa.concat_tables([replace_column(events, "timestamp", times), earlier, unrated]), tmp_path)
    assert rows["rating"] == events["rating"]


def test_folds_are_disjoint_and_keep_duplicates_together(tmp_path):
    events = simulate_events()
    duplicates = replace_column(events, "item_id", pc.binary_join_element_wise(events["item_id"], "large", " "))
    splits = np.array(
        [
            read_split_rows(pa.concat_tables([events, duplicates]), tmp_path, split__fold=fold)["split"]
            for fold in range(5)
        ]
    )
    assert (splits[:, : len(events)] == splits[:, len(events) :]).all()
    assert ((splits > 0).sum(0) == 1).all()
    for split_id in (1, 2):
        assert (splits == split_id).mean(1) == pytest.approx(0.1, abs=0.025)


def test_the_split_ignores_the_order_of_rows_and_the_number_of_shards(tmp_path):
    events = simulate_events()
    backwards = read_split_rows(events[::-1], tmp_path, data__shard_rows=500)
    assert backwards["split"].to_pylist()[::-1] == read_split_rows(events, tmp_path)["split"].to_pylist()


def test_a_time_split_holds_out_the_newest_ratings(tmp_path):
    rows = read_split_rows(simulate_events(), tmp_path, split__by="time").sort_by("timestamp")
    splits = rows["split"].to_numpy().astype(int)
    assert (np.diff(splits) >= 0).all()
    assert np.bincount(splits) / len(splits) == pytest.approx([0.8, 0.1, 0.1], abs=0.005)
