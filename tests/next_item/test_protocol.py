"""Splits, leaks, metrics and the prepared-data cache."""

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch

import distrec
from distrec.core import telemetry
from distrec.core.errors import DistrecError, InputError
from distrec.inference.top_k import RecommendOptions, select_allowed_top_k
from distrec.tasks.next_item.evaluator import (
    LabelRanks,
    compute_accuracy_metrics,
    compute_target_ranks,
    evaluate_ranking,
)
from distrec.tasks.next_item.local_dataset import LocalSequenceDataset
from distrec.tasks.next_item.metric_breakdown import compute_gini, compute_popularity_deciles
from distrec.tasks.next_item.statistics import ItemStatistics
from distrec.tasks.next_item.top_k_recommender import TopKRecommender
from distrec.training.batch_sampler import DistributedBatchSampler, LocalRange, get_shard_slices
from tests.next_item.support import (
    SMALL_MODEL_SETTINGS,
    assert_same_arrays,
    build_event_table,
    build_sequences,
    build_untrained_model,
    generate_interactions,
    prepare_test_data,
    read_stored_sequences,
)
from tests.ratings.support import ThreadExecutor


def replace_target_items(events, items, from_end):
    """Replace the item of each user's event at offset `from_end` from the end."""
    frame = events.to_pandas()
    users = frame.groupby("user_id")
    mask = (users.cumcount(ascending=False) == from_end) & (users["item_id"].transform("size") >= 4)
    frame.loc[mask, "item_id"] = np.random.default_rng(0).choice(items["item_id"].to_pylist(), mask.sum())
    return frame


def test_test_items_change_nothing_that_is_fitted_before_the_refit(tmp_path):
    events, items = generate_interactions()
    runs = [
        distrec.train("mabsrec", each, items, tmp_path / name, set=SMALL_MODEL_SETTINGS, refit=False, quiet=True)
        for name, each in (("a", events), ("b", replace_target_items(events, items, 0)))
    ]
    first, second = (distrec.load(run).manifest["parts"] for run in runs)
    assert {name for name in first if first[name] != second[name]} == {"users/00000.safetensors"}
    assert "ranker.safetensors" in first
    assert runs[0].metrics["validation"] == runs[1].metrics["validation"]
    assert runs[0].metrics["test"]["ndcg@10"] > 3 * runs[1].metrics["test"]["ndcg@10"]


def test_validation_items_change_no_graph_or_count_until_the_refit(tmp_path):
    events, items = generate_interactions()
    first, second = (
        prepare_test_data(each, items, tmp_path, saving=True)
        for each in (events, replace_target_items(events, items, 1))
    )
    assert first.statistics_uri != second.statistics_uri
    assert_same_arrays(*(ItemStatistics.from_directory(each.statistics_uri).to_arrays() for each in (first, second)))
    first_refit, second_refit = (
        ItemStatistics.from_directory(each.refit_statistics_uri).popularity.popularity for each in (first, second)
    )
    assert first_refit.sum() == len(events)
    assert (first_refit != second_refit).any()


def test_leave_last_out_and_short_histories(tmp_path):
    events = build_event_table({"long": "abcde", "three": "abc", "two": "ab", "one": "a"})
    parts = {user: part for user, (_, part) in read_stored_sequences(prepare_test_data(events, None, tmp_path)).items()}
    assert parts == {"long": [0, 0, 0, 1, 2], "three": [0, 1, 2], "two": [0, 0], "one": [0]}
    without_test = prepare_test_data(events, None, tmp_path, **{"split.test": False})
    assert read_stored_sequences(without_test)["long"][1] == [0, 0, 0, 0, 1]


def test_a_time_split_is_global_and_keeps_equal_times_together(tmp_path):
    events, items = generate_interactions()
    events = events.set_column(2, "timestamp", [events["timestamp"].to_numpy() // 864_000 * 864_000])
    shard = prepare_test_data(events, items, tmp_path, **{"split.by": "time"}).dataset.read_shard(0)
    times = [shard.sequences.timestamps[shard.split.split_ids == part] for part in range(3)]
    assert times[0].max() < times[1].min() <= times[1].max() < times[2].min()
    assert len(times[0]) / len(events) == pytest.approx(0.8, abs=0.05)


def test_ties_keep_file_order_unless_shuffled(tmp_path):
    events = pa.table({"user_id": ["u"] * 8, "item_id": list("hgfedcba"), "timestamp": [1_700_000_000] * 8})
    assert read_stored_sequences(prepare_test_data(events, None, tmp_path))["u"][0] == list("hgfedcba")
    shuffled = read_stored_sequences(prepare_test_data(events, None, tmp_path, **{"split.ties": "shuffle"}))["u"][0]
    assert sorted(shuffled) == list("abcdefgh")
    assert shuffled not in (list("hgfedcba"), list("abcdefgh"))


def test_too_little_data_says_what_is_needed(tmp_path):
    with pytest.raises(InputError, match="at least 4 events"):
        prepare_test_data(build_event_table({"a": "xy", "b": "yz"}), None, tmp_path)


def compute_single_label_metrics(ranks):
    return compute_accuracy_metrics(LabelRanks(ranks, np.ones(len(ranks), int)))


def compute_ranks(scores, history, targets, exclude_seen):
    seen = build_sequences(*[history] * len(targets)).to_windows()
    return compute_target_ranks(
        select_allowed_top_k(scores.repeat(len(targets), 1), seen, 21, RecommendOptions(exclude_seen)),
        np.array(targets),
    )


def test_seen_items_are_excluded_or_kept():
    scores = torch.tensor([5.0, 4, 3, 2, 1])
    assert compute_ranks(scores, [0, 1, 2, 3], [4], exclude_seen=True) == [1]
    assert compute_ranks(scores, [0, 1, 2, 3], [4], exclude_seen=False) == [5]
    assert compute_single_label_metrics(compute_ranks(scores, [0, 1, 2, 3], [2], exclude_seen=True))["recall@20"] == 0


def test_tied_scores_rank_the_target_last():
    assert (
        compute_single_label_metrics(compute_ranks(torch.zeros(100), [0], range(100), exclude_seen=False))["recall@20"]
        == 0
    )
    assert compute_ranks(torch.tensor([1.0, 2, 1, 1, 0]), [0], range(5), exclude_seen=False).tolist() == [4, 1, 4, 4, 5]


def test_nan_scores_are_an_error():
    with pytest.raises(DistrecError, match="not finite"):
        compute_ranks(torch.zeros(1000).index_fill(0, torch.tensor(777), torch.nan), [0], [1], exclude_seen=True)


def test_metrics_worked_by_hand():
    metrics = compute_single_label_metrics(np.array([1, 3, 7, 21], np.uint8))
    assert [metrics[f"recall@{k}"] for k in (1, 5, 10, 20)] == [0.25, 0.5, 0.75, 0.75]
    assert metrics["ndcg@10"] == pytest.approx((1 + 1 / 2 + 1 / 3) / 4)
    assert metrics["mrr@5"] == pytest.approx((1 + 1 / 3) / 4)
    assert compute_gini(np.array([5, 5, 5, 5])) == 0
    assert compute_gini(np.array([0, 0, 0, 8])) == 0.75


def test_metrics_of_requests_with_several_labels():
    ranks = LabelRanks(np.array([3, 21, 1, 21, *range(1, 13)], np.uint8), np.array([3, 1, 12]))
    metrics = compute_accuracy_metrics(ranks)
    assert metrics["recall@10"] == pytest.approx((2 / 3 + 0 + 10 / 12) / 3)
    assert metrics["ndcg@10"] == pytest.approx(((1 + 1 / 2) / (1 + 1 / np.log2(3) + 1 / 2) + 0 + 1) / 3)
    assert metrics["mrr@10"] == pytest.approx(2 / 3)
    assert ranks.select_labels(ranks.values < 4).label_counts.tolist() == [2, 3]


@pytest.mark.parametrize("workers", [2, 3, 4, 9])
def test_a_step_s_batch_is_the_same_at_any_worker_count(workers):
    sizes = {0: 700, 2: 1, 5: 299}

    def list_batches(rank, size):
        held = [
            LocalRange(each.shard, sizes[each.shard], each.to_slice(sizes[each.shard]))
            for each in get_shard_slices([*sizes], rank, size)
        ]
        names = [(each.shard, row) for each in held for row in range(each.total)[each.examples]]
        return [
            [names[number] for number in step]
            for step in DistributedBatchSampler(held, 1000, 32, seed=1).get_epoch_indices(3)
        ]

    alone = list_batches(0, 1)
    assert len({name for step in alone for name in step}) == sum(map(len, alone)) == 1000
    together = zip(*(list_batches(rank, workers) for rank in range(workers)), strict=True)
    assert [[name for own in step for name in own] for step in together] == alone


def test_prepared_data_is_reused_and_changed_input_is_not_mistaken_for_it(tmp_path):
    path = tmp_path / "events.parquet"

    def prepare_data(events, items=None, **settings):
        if events is not None:
            pq.write_table(events, path)
        with telemetry.use_sink((notes := []).append):
            data = prepare_test_data(str(path), items, tmp_path, **settings)
        return data, {note.removeprefix("Reusing prepared ") for note in notes if str(note).startswith("Reusing")}

    assert prepare_data(build_event_table({"u": "abcde"}))[1] == set()
    assert prepare_data(None)[1] == {"events", "items", "log profile", "histories", "graphs"}
    assert prepare_data(None, **{"split.test": False})[1] == {"events", "items", "log profile"}
    described = pa.table({"item_id": list("abcde"), "categories": list("xxyyz")})
    assert prepare_data(None, described)[1] == {"events", "items", "log profile", "histories"}
    size = path.stat().st_size
    data, reused = prepare_data(build_event_table({"u": "abced"}))
    assert path.stat().st_size == size
    assert not reused
    assert read_stored_sequences(data)["u"][0] == list("abced")


@pytest.mark.parametrize(("users", "workers"), [(7, 2), (7, 3), (101, 4), (1, 2)])
def test_each_target_counts_once_at_any_worker_count(tmp_path, users, workers):
    data = prepare_test_data(*generate_interactions(users), tmp_path, model="pairs")

    def evaluate_shard(distributed):
        shard = LocalSequenceDataset(data.dataset, data.config, distributed).evaluation_shard
        columns = vars(
            evaluate_ranking(
                TopKRecommender(build_untrained_model(data)),
                shard.get_requests(1),
                RecommendOptions(True),
                distributed,
            )
        )
        return columns | {"ranks": columns["ranks"].values}

    alone = ThreadExecutor(1).run_training(evaluate_shard)
    assert len(alone["ranks"]) == users
    assert_same_arrays(ThreadExecutor(workers).run_training(evaluate_shard), alone)


def test_items_with_no_events_do_not_push_the_others_into_the_head():
    assert compute_popularity_deciles(np.array([*range(1, 11), *[0] * 90])).tolist() == [*range(10), *[0] * 90]
