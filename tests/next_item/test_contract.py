"""The contract of all next-item models. A new model gets these tests by being registered."""

import shutil

import numpy as np
import pyarrow.compute as pc
import pytest

import distrec
from distrec.config.resolve import resolve_config
from distrec.tasks.model_registry import list_model_names
from distrec.tasks.next_item.model_specs import NEXT_ITEM_TASK
from tests.next_item.support import SMALL_MODEL_SETTINGS, generate_interactions

EVENTS, ITEMS = generate_interactions()
# These events have no repeats, so seen items are excluded, and `repeat` and `recent` equal `trending`.
NON_PERSONALIZED_MODELS = ("popular", "trending", "repeat", "recent")
CASES = {name: (name, {}) for name in list_model_names(NEXT_ITEM_TASK)} | {
    "paper": ("mabsrec", {"preset": "paper"}),
    "no ranker": ("mabsrec", {"rerank": False}),
    "neither": (
        "mabsrec",
        {"graph.kind": "none", "network.fusion": "mean", "network.window": 4, "network.samples": 64},
    ),
}


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    return tmp_path_factory.mktemp("contract")


@pytest.fixture(scope="module", params=CASES)
def run(request, directory):
    name, settings = CASES[request.param]
    settings = SMALL_MODEL_SETTINGS | {"epochs": 3, "optimiser.learning_rate": 0.02, "refit": False} | settings
    return distrec.train(name, EVENTS, ITEMS, directory / request.param, set=settings, quiet=True)


@pytest.fixture(scope="module")
def model(run, directory):
    """From `model/` alone."""
    return distrec.load(shutil.copytree(f"{run.path}/model", f"{run.path} copy"))


def get_history(user):
    return EVENTS.filter(pc.field("user_id") == user)["item_id"].to_pylist()


def test_it_does_far_better_than_chance(run):
    personal = run.metrics["model"] not in NON_PERSONALIZED_MODELS
    assert run.metrics["test"]["recall@10"] > (3 if personal else 1.5) * 10 / len(ITEMS)
    losses = [epoch["loss"] for epoch in run.metrics["training"]["history"]]
    assert losses == sorted(losses, reverse=True)


def test_its_config_reads_back(run):
    config = resolve_config(run.metrics["model"], f"{run.path}/config.yaml")
    assert (config.network.width, config.out, config.refit) == (16, run.path, False)


def test_every_user_gets_ten_unseen_items_best_first(model):
    recommendations = model.recommend()
    assert recommendations.column_names == ["user_id", "item_id", "rank", "score"]
    assert recommendations["rank"].to_pylist() == list(range(1, 11)) * 300
    assert len(recommendations.group_by(["user_id", "item_id"]).aggregate([])) == 3000
    assert (np.diff(recommendations["score"].to_numpy().reshape(300, 10)) <= 0).all()
    assert not len(recommendations.join(EVENTS, ["user_id", "item_id"], join_type="inner"))


def test_a_user_their_history_and_a_batch_give_one_list(model):
    history = EVENTS.filter(pc.field("user_id") == "user-7").drop_columns("user_id").to_pylist()
    at = pc.max(EVENTS["timestamp"]).as_py() + 86_400
    by_user, by_history = model.recommend("user-7"), model.recommend(history=history, at=at)
    assert by_user.drop_columns("user_id") == by_history.drop_columns("user_id")
    in_batch = model.recommend().filter(pc.field("user_id") == "user-7")
    np.testing.assert_allclose(in_batch["score"], by_user["score"], atol=1e-4)


def test_a_longer_list_starts_with_the_shorter_one(model):
    long = model.recommend("user-7", k=1000)
    assert len(set(long["item_id"].to_pylist())) == len(long) == len(ITEMS) - len(get_history("user-7"))
    np.testing.assert_allclose(long["score"][:10], model.recommend("user-7")["score"], atol=1e-4)
    assert (np.diff(long["score"]) <= 0).all()


def test_an_unknown_user_or_history_gets_what_is_popular_and_is_marked(model):
    recommendations = model.recommend(["stranger", "user-1"], k=3)
    assert recommendations["cold"].to_pylist() == [True] * 3 + [False] * 3
    assert model.recommend(history=["no such item"], k=3)["item_id"] == recommendations["item_id"][:3]
    counts = EVENTS.group_by("item_id").aggregate([([], "count_all")]).sort_by([("count_all", "descending")])
    assert recommendations["item_id"][0] in counts["item_id"][:5]
    assert len(model.recommend([])) == 0


def test_k_available_items_come_back(model):
    available = model.recommend("user-7", k=1000)["item_id"][-12:].to_pylist()
    recommended = model.recommend("user-7", available=available)["item_id"].to_pylist()
    assert len(recommended) == 10
    assert set(recommended) < set(available)
    assert len(model.recommend("user-7", available=available[:3])) == 3


def test_explanations_name_items_of_the_history(model):
    recommendations = model.recommend(
        ["stranger", *(f"user-{user}" for user in range(1, 11))], k=2, explain=True
    ).to_pylist()
    assert recommendations[0]["because_1"] is None
    for row in recommendations[2:]:
        assert {row[f"because_{position}"] for position in (1, 2, 3)} <= {*get_history(row["user_id"]), None}
    explained = np.mean([row["because_1"] is not None for row in recommendations[2:]])
    assert explained > 0.5 or model.manifest["model"] in NON_PERSONALIZED_MODELS
