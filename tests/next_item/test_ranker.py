"""The reranker's features against plain references, and when a run uses it."""

from dataclasses import replace

import numpy as np
import pyarrow as pa
import pytest
import torch

import distrec
from distrec.data.schema.columns import DAY, SECOND
from distrec.inference.top_k import RecommendOptions
from distrec.tasks.next_item.item_features import compute_tf_idf
from distrec.tasks.next_item.reranker.base_features import COLUMNS, DECAY_RATES
from distrec.tasks.next_item.reranker.context import CandidateItems, RequestContext
from distrec.tasks.next_item.reranker.features import FeatureExtractor, RerankerFeatures, list_feature_names
from distrec.tasks.next_item.reranker.network import ENSEMBLE_SIZE, Reranker, RerankerBatch
from distrec.tasks.next_item.reranker.request_features import REQUEST_FEATURE_NAMES
from distrec.tasks.next_item.task import NextItemTask
from distrec.tasks.next_item.top_k_recommender import TopKRecommender
from tests.next_item.support import (
    SMALL_MODEL_SETTINGS,
    build_context,
    build_event_table,
    build_sequences,
    build_untrained_model,
    generate_interactions,
    generate_orders,
    prepare_test_data,
)


def extract_features(model, group_names, windows, items):
    """The features of `items`, by name."""
    context = RequestContext(windows, model.config.types, model.statistics.popularity, point_in_time=False)
    candidates = CandidateItems(items, torch.from_numpy(items), torch.zeros(items.shape), torch.zeros(len(items)))
    features = FeatureExtractor(model, group_names, torch.device("cpu")).extract_features(context, candidates)
    names = [*list_feature_names(group_names), *REQUEST_FEATURE_NAMES]
    return dict(
        zip(names, [*features.candidate_BCF.numpy().transpose(2, 0, 1), *features.request_BR.numpy().T], strict=True)
    )


def test_base_features_match_dense_sums(tmp_path):
    data = prepare_test_data(*generate_interactions(), tmp_path, model="popular")
    model, item_count = build_untrained_model(data), data.features.item_count
    graph, random = model.statistics.graph, np.random.default_rng(0)
    sequences = [random.integers(item_count, size=length) for length in (1, 6, 70)]
    types = random.integers(2, size=77)
    candidates = np.stack([random.permutation(item_count) for _ in sequences])
    vectors = torch.nn.functional.normalize(torch.randn(item_count, 8))
    model.get_normalized_item_embeddings = lambda: vectors
    model.config = replace(model.config, types=replace(model.config.types, names=["purchase", "view"]))
    features = extract_features(model, ["base"], build_sequences(*sequences, types=types).to_windows(), candidates)

    titles, categories = (
        compute_tf_idf(each).toarray().astype(np.float64) for each in (data.features.words, data.features.categories)
    )
    relations = {
        "next": graph.to_csr(graph.adjacent_counts).toarray(),
        "after": graph.to_csr(graph.forward).toarray(),
        "before": graph.to_csr(graph.backward).toarray(),
        "same_day": graph.to_csr(graph.same_day_counts).toarray(),
        "title": titles @ titles.T,
        "categories": categories @ categories.T,
        "target_events": np.eye(item_count),
        "other_events": np.eye(item_count),
    }
    for row, (history, own_types) in enumerate(zip(sequences, np.split(types, [1, 7]), strict=True)):
        last = features["embedding_0.0"][row]
        np.testing.assert_allclose(last, vectors[candidates[row]].double() @ vectors[history[-1]].double(), atol=1e-5)
        nearest = (vectors[candidates[row]].double() @ vectors[history[-10:]].double().T).amax(1)
        np.testing.assert_allclose(features["nearest_embedding"][row], nearest, atol=1e-5)
        brands = data.features.brands.toarray().astype(np.float64)
        links = brands.T @ (0.7 * relations["after"] + 0.3 * relations["before"]) @ brands
        sent, received = brands[history[-1]] @ links, brands[candidates[row]] @ links.sum(0) / links.sum()
        lifts = np.log((brands[candidates[row]] @ sent + 0.5) / (sent.sum() * received + 0.5))
        np.testing.assert_allclose(features["brand_lift_0.0"][row], lifts, atol=1e-4)
        for name, relation in relations.items():
            counted = {"target_events": own_types == 0, "other_events": own_types == 1}.get(name, own_types >= 0)[::-1][
                :50
            ]
            for decay in DECAY_RATES:
                expected = (decay ** np.arange(len(counted)) * counted) @ relation[history[::-1][:50]]
                actual = features[f"{name}_{decay}"][row]
                np.testing.assert_allclose(actual, np.log1p(expected[candidates[row]]), atol=1e-5, err_msg=name)


def test_own_item_and_request_features_cover_the_whole_history(tmp_path):
    model = build_untrained_model(prepare_test_data(generate_orders(40), None, tmp_path, model="popular"))
    # Item 0 is in the orders of days 0 and 20, which 60 lines of day 30 follow. Item 1 is in a cart of day 40.
    orders = {0: [0, 2], 20: [0], 30: range(3, 63), 40: [1]}
    days = np.repeat(list(orders), [len(items) for items in orders.values()])
    sequences = replace(
        build_sequences(np.concatenate(list(orders.values()))),
        timestamps=(20_000 + days) * DAY,
        order_starts=np.diff(days, prepend=-1) > 0,
    )
    windows = replace(sequences.to_windows(), request_times=np.array([20_040 * DAY]), is_order_open=np.array([True]))
    features = extract_features(model, ["own_items"], windows, np.array([[0, 3, 1, 70]]))
    expected = {
        "own_count": [2, 1, 0, 0],
        "own_last_order": [0, 1, 0, 0],
        "own_orders_0.9": [0.9 + 0.81, 1, 0, 0],
        "own_half_life_20_days": [0.5 + 0.25, 0.5**0.5, 0, 0],
        "orders_since_last": [2, 1, 0, 0],
        "days_since_last": [20, 10, 0, 0],
        "order_rate": [20 / 3, 10 / 3, 0, 0],
        "mean_interval_days": [20, 0, 0, 0],
    }
    for name, values in expected.items():
        np.testing.assert_allclose(np.expm1(features[name][0]), values, atol=1e-4, err_msg=name)
    expected = {
        "gap_decay_day": 1,
        "is_cart": 1,
        "is_cart_only": 0,
        "log_order_count": np.log(5),
        "repeat_rate": 1 / 64,
    }
    assert {name: features[name][0] for name in expected} == pytest.approx(expected)
    assert features["log_last_gap_days"][0] == pytest.approx(np.log(11))


def test_own_item_is_a_candidate_however_old_and_unpopular(tmp_path):
    data = prepare_test_data(*generate_interactions(), tmp_path, model="popular")
    recommender = TopKRecommender(build_untrained_model(data))
    rare_item, *_, popular_item = np.argsort(recommender.log_popularity)
    windows = build_sequences([rare_item] + [popular_item] * 5000).to_windows()
    candidates = {
        len(groups): recommender.retrieve_candidates(windows, groups, 20, 20, RecommendOptions(False))[0].items
        for groups in (["base"], ["base", "own_items"])
    }
    assert rare_item in candidates[2]
    assert rare_item not in candidates[1]


def test_reranker_learns_next_orders_and_carts(tmp_path):
    events = generate_orders(300)
    run = distrec.train("mabsrec", events, out=tmp_path / "run", set=SMALL_MODEL_SETTINGS | {"epochs": 1}, quiet=True)
    assert run.metrics["ranker"]["used"]
    model = distrec.load(run)
    counts = events[events.user_id == "u0"].item_id.value_counts()
    regular_items = {item for item in counts.index[counts > 1] if item.startswith("r")}
    assert regular_items <= set(model.recommend("u0")["item_id"].to_pylist())
    cart = ["r3", "a7", "r40"]
    assert model.recommend(history=cart, k=1)["item_id"].to_pylist() == ["b7"]
    assert model.recommend(history=cart) == model.recommend(history=cart[::-1])


def generate_features(row_count, candidate_count):
    request_features = torch.randn(row_count, len(REQUEST_FEATURE_NAMES))
    return RerankerFeatures(torch.randn(row_count, candidate_count, len(COLUMNS)), request_features)


def test_a_member_learns_nothing_from_its_own_fold():
    torch.manual_seed(0)
    reranker = Reranker(20, row_count=10**12)
    reranker.scale.fill_(1)
    features, folds = generate_features(6, 20), torch.full((6,), 2)
    reranker(RerankerBatch(*features, torch.ones(6, 20, dtype=torch.bool), torch.eye(6, 20), folds))[0].backward()
    assert (reranker.linear.grad.abs().sum(1) > 1e-6).tolist() == [member != 2 for member in range(ENSEMBLE_SIZE)]
    before = reranker.score_candidates(features, folds), reranker.score_candidates(features)
    reranker.linear.data -= reranker.linear.grad
    torch.testing.assert_close(reranker.score_candidates(features, folds), before[0])
    assert not torch.allclose(reranker.score_candidates(features), before[1])


@pytest.mark.parametrize(
    "missing", [(), ("title",), ("categories", "brand"), ("timestamp", "title", "categories", "brand")]
)
def test_reranker_helps_without_optional_columns(tmp_path, missing):
    events, items = (
        table.drop_columns([name for name in missing if name in table.column_names])
        for table in generate_interactions(500)
    )
    metrics = NextItemTask().train_model(build_context(events, items, tmp_path, epochs=1)).metrics
    assert metrics["ranker"]["used"]
    assert metrics["test"]["ndcg@10"] > metrics["without_ranker"]["test"]["ndcg@10"]


def test_reranker_is_unused_where_it_does_not_help(tmp_path):
    # Every user walks one ring, which the model alone gets right every time.
    events = build_event_table({f"u{user}": (user + np.arange(8)) % 30 for user in range(120)})
    run = distrec.train("pairs", events, out=tmp_path / "run", rerank=True, quiet=True)
    assert run.metrics["validation"]["ndcg@10"] == 1
    assert run.metrics["ranker"]["used"] is False
    assert "ranker.safetensors" not in distrec.load(run).manifest["parts"]


def test_reranker_is_unused_with_too_few_targets(tmp_path):
    assert NextItemTask().train_model(build_context(*generate_interactions(20), tmp_path, epochs=1)).metrics[
        "ranker"
    ] == {"used": False}


@pytest.fixture(scope="module")
def model_with_new_items(tmp_path_factory):
    """One new tent and one new guitar tuner, and a withdrawn best seller."""
    events, items = generate_interactions(600)
    new = {"item_id": ["new-tent", "new-tuner"], "title": ["Oak Tent", "Oak Tuner"], "brand": ["Oak", "Oak"]}
    items = pa.concat_tables(
        [items, pa.table(new | {"categories": [["Camping"], ["Guitar"]]}).select(items.column_names)]
    )
    counts = events.group_by("item_id").aggregate([([], "count_all")]).sort_by([("count_all", "descending")])
    withdrawn = counts["item_id"][0].as_py()
    items = items.append_column("available", [[item != withdrawn for item in items["item_id"].to_pylist()]])
    out = tmp_path_factory.mktemp("new") / "run"
    return (
        distrec.load(distrec.train("mabsrec", events, items, out, set=SMALL_MODEL_SETTINGS, epochs=5, quiet=True)),
        items,
        withdrawn,
    )


def test_an_item_with_no_events_is_recommended_from_its_description(model_with_new_items):
    model, items, _ = model_with_new_items
    for department, liked, other in (("Camping", "new-tent", "new-tuner"), ("Guitar", "new-tuner", "new-tent")):
        history = [
            row["item_id"]
            for row in items.to_pylist()[:-2]
            if row["categories"] == [department] and row["brand"] == "Oak"
        ]
        listed = model.recommend(history=history, k=500)["item_id"].to_pylist()
        assert listed.index(liked) < min(20, listed.index(other))


def test_an_unavailable_item_is_never_listed(model_with_new_items, tmp_path):
    model, _, withdrawn = model_with_new_items
    assert (
        withdrawn not in model.recommend()["item_id"].to_pylist() + model.recommend("stranger")["item_id"].to_pylist()
    )
    (tmp_path / "stock.csv").write_text(f"sku,in_stock\n{withdrawn},yes\nnew-tent,no\n")
    assert model.recommend("stranger", available=tmp_path / "stock.csv")["item_id"].to_pylist() == [withdrawn]


def test_novelty_lists_less_popular_items(model_with_new_items):
    model = model_with_new_items[0]
    popularity = dict(zip(model.item_ids.to_pylist(), model.top_k_recommender.log_popularity, strict=True))
    means = [
        np.mean([popularity[item] for item in model.recommend(novelty=n)["item_id"].to_pylist()]) for n in (0, 0.5, 1)
    ]
    assert means[0] > means[1] > means[2]


def test_explanations_give_the_views_shares_and_the_event_that_counts_most(model_with_new_items):
    model, items, _ = model_with_new_items
    named = dict(zip(items["title"].to_pylist()[:-2], items["item_id"].to_pylist(), strict=False))
    lists = model.recommend(history=[named["Elm Easel"], named["Cedar Kettle"]], explain=True).to_pylist()
    row = next(row for row in lists if row["item_id"] == named["Cedar Filter Papers"])
    assert row["because_1"] == named["Cedar Kettle"]
    assert sum(abs(row[f"share_{view}"]) for view in ("whole", "popular", "personal", "other")) == pytest.approx(1)


def test_novelty_is_subtracted_for_each_unit_of_log_popularity():
    reranker, features = Reranker(5), generate_features(3, 5)
    reranker.scale.uniform_(0.5, 2)
    before = reranker.score_candidates(features)
    reranker.apply_popularity_penalty(0.3)
    torch.testing.assert_close(
        reranker.score_candidates(features), before - 0.3 * features.candidate_BCF[:, :, COLUMNS["popularity"]]
    )


def test_evaluation_scores_the_lists_that_recommend_gives(tmp_path):
    events, items = generate_interactions(500)
    settings = SMALL_MODEL_SETTINGS | {"split.by": "time", "refit": False}
    run = distrec.train("mabsrec", events, items, tmp_path / "run", set=settings, quiet=True)
    assert run.metrics["ranker"]["used"]
    data, model, gains = prepare_test_data(events, items, tmp_path, **settings), distrec.load(run), []
    shard, names = data.dataset.read_shard(0), data.catalog["item_id"]
    windows = shard.get_requests(2)
    for start, end in zip(windows.starts, windows.ends, strict=True):
        *history, target = names.take(shard.sequences.item_ids[start : end + 1]).to_pylist()
        *times, request_time = (shard.sequences.timestamps[start : end + 1] // SECOND).tolist()
        history = [{"item_id": item, "timestamp": time} for item, time in zip(history, times, strict=True)]
        listed = model.recommend(history=history, at=request_time)["item_id"].to_pylist()
        gains.append(1 / np.log2(listed.index(target) + 2) if target in listed else 0)
    assert np.mean(gains) == pytest.approx(run.metrics["test"]["ndcg@10"], abs=1e-3)
