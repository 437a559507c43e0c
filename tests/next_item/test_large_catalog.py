"""The path whose step does not grow with the catalog."""

import numpy as np
import pyarrow as pa
import pytest

import distrec
from distrec.core import telemetry
from distrec.data import hot_keys
from distrec.inference.ivf_index import IvfRetriever
from distrec.tasks.next_item import cooccurrence_graph, popularity
from distrec.tasks.next_item.task import NextItemTask
from distrec.tasks.next_item.top_k_recommender import TopKRecommender
from tests.next_item.support import (
    SMALL_MODEL_SETTINGS,
    build_context,
    build_event_table,
    generate_interactions,
    prepare_test_data,
    read_statistics,
)


def test_a_sample_of_users_is_the_same_however_the_log_is_cut(tmp_path):
    results = [
        NextItemTask().train_model(
            build_context(
                *generate_interactions(600), tmp_path, model="pairs", **{"split.scored": 200, "data.shard_rows": rows}
            )
        )
        for rows in (10**6, 1500)
    ]
    assert 150 < results[0].metrics["test"]["targets"] < 250
    assert sorted(results[0].metric_values) == sorted(results[1].metric_values)


def test_graphs_and_daily_counts_stay_within_their_bounds(tmp_path, monkeypatch):
    whole = read_statistics(prepare_test_data(*generate_interactions(), tmp_path / "whole"))
    monkeypatch.setattr(popularity, "MAX_ITEM_DAY_PAIRS", 1000)
    cut = read_statistics(
        data := prepare_test_data(*generate_interactions(), tmp_path / "cut", **{"graph.edges": 16_000})
    )
    assert len(cut.graph.neighbors) <= 16_000 < len(whole.graph.neighbors)
    assert (data.config.graph.kept, data.config.graph.reach) == (10, 3)
    assert len(cut.popularity.counts) < 1100 < len(whole.popularity.counts)
    assert cut.popularity.next_day == whole.popularity.next_day
    np.testing.assert_array_equal(cut.popularity.popularity, whole.popularity.popularity)


def test_an_item_in_every_history_has_its_edges_from_a_sample(tmp_path, monkeypatch):
    monkeypatch.setattr(cooccurrence_graph, "MAX_EVENTS_PER_ITEM", 1001)
    data = prepare_test_data(
        build_event_table({f"u{user}": ["hub", user % 4, "y", "z"] for user in range(4000)}), None, tmp_path
    )
    built, names = read_statistics(data).graph, data.catalog["item_id"].to_pylist()
    users, hub, other = built.to_csr(built.user_counts).toarray(), names.index("hub"), names.index("0")
    assert users[other, hub] == 1000
    assert users[hub, other] == pytest.approx(1000, rel=0.2)
    assert not (users[hub] % 4).any()


def test_a_hot_key_is_named_and_skipped(tmp_path, monkeypatch):
    monkeypatch.setattr(hot_keys, "MAX_ROWS_PER_KEY", 5000)
    (events, items), notes = generate_interactions(), []
    flooded = pa.concat_tables(
        [
            events,
            pa.table(build_event_table({"guest": range(5001)}).to_pydict() | {"timestamp": [1_700_000_000] * 5001}),
        ]
    )
    with telemetry.use_sink(notes.append):
        data = prepare_test_data(flooded, items, tmp_path, **{"data.shard_rows": 1000})
    assert (data.summary.skipped, data.summary.event_count) == ({hot_keys.SKIP_REASON: 5001}, len(events))
    assert any("'guest' has 5,001 rows" in str(note) for note in notes)


@pytest.fixture(scope="module")
def indexed_models(tmp_path_factory):
    """A model with an index, and the same one without."""
    settings = SMALL_MODEL_SETTINGS | {"network.index": True, "epochs": 4, "ranker.candidates": 20}
    run = distrec.train(
        "mabsrec", *generate_interactions(1500), tmp_path_factory.mktemp("index") / "run", set=settings, quiet=True
    )
    model, exact = distrec.load(run, "cpu"), distrec.load(run, "cpu")
    assert isinstance(model.top_k_recommender.retriever, IvfRetriever)
    parameters = model.top_k_recommender.retriever.parameters
    assert parameters.probe_count < len(parameters.centroids_CD)
    exact.top_k_recommender = TopKRecommender(model.top_k_recommender.model, model.top_k_recommender.reranker)
    return model, exact


@pytest.mark.parametrize("ranked", [True, False])
def test_the_index_finds_nearly_the_exact_lists(indexed_models, monkeypatch, ranked):
    assert indexed_models[0].top_k_recommender.reranker
    for model in () if ranked else indexed_models:
        monkeypatch.setattr(model.top_k_recommender, "reranker", None)
    found, exact = (model.recommend() for model in indexed_models)
    both = found.join(exact, ["user_id", "item_id"], join_type="inner", right_suffix="_exact")
    assert 0.96 * len(exact) < len(both) <= len(found) == len(exact)
    assert np.median(np.abs(both["score"].to_numpy() - both["score_exact"].to_numpy())) < (0.1 if ranked else 1e-5)
    assert not len(found.join(generate_interactions(1500)[0], ["user_id", "item_id"], join_type="inner"))


@pytest.mark.parametrize(
    "options", [{"novelty": 1}, {"k": 1000}, {"available": generate_interactions()[1]["item_id"][:15].to_pylist()}]
)
def test_what_the_index_cannot_answer_is_exact(indexed_models, options):
    found, exact = (model.recommend(["user-1", "stranger", "user-2"], **options) for model in indexed_models)
    assert found == exact
