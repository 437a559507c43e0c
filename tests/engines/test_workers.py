"""Two DeepSpeed workers do what one process does. One worker group serves every check, as it is slow to start."""

from dataclasses import replace
from functools import partial

import numpy as np
import pytest
import torch

from distrec.core.distributed import DistributedContext
from distrec.inference.top_k import RecommendOptions
from distrec.tasks.next_item.evaluator import evaluate_ranking
from distrec.tasks.next_item.local_dataset import LocalSequenceDataset
from distrec.tasks.next_item.top_k_recommender import TopKRecommender
from distrec.tasks.next_item.training_job import run_training_job
from tests.conftest import start_ray_executor
from tests.next_item.support import build_untrained_model, generate_interactions, prepare_test_data
from tests.training.support import CPU, assert_same_states, list_batches, start_training

pytestmark = pytest.mark.ray

ZERO_STAGES = range(4)
SINGLE_PROCESS = DistributedContext(CPU)


def collect_states(data, distributed, idle_rank=None):
    """Return the state after three steps, and after a new trainer's fourth. `idle_rank` has no example in step 2."""
    training = start_training(data, distributed)
    batches = list_batches(training, 4)
    if distributed.rank == idle_rank:
        batches[1] = training.create_loader(False).collate(np.zeros(0, np.int64), np.random.default_rng(0))
    for batch in batches[:3]:
        training.trainer.train_step(batch)
    resumed = start_training(data, distributed).trainer
    resumed.load_state_dict(state := training.trainer.state_dict())
    resumed.train_step(batches[3])
    return state, resumed.state_dict()


def evaluate_single_target(data, distributed):
    """One target leaves a second worker with none."""
    torch.manual_seed(0)
    shard = LocalSequenceDataset(data.dataset, data.config, distributed).evaluation_shard
    requests = shard.get_requests(1)[: int(distributed.rank == 0)]
    return evaluate_ranking(TopKRecommender(build_untrained_model(data)), requests, RecommendOptions(True), distributed)


def with_sparse_table(data):
    config = data.config.with_section("network", sparse=True)
    return replace(data, config=config.model_copy(update={"epochs": 1, "rerank": False}))


def run_all_checks(data, distributed):
    from distrec.runtime.ray.deepspeed_context import DeepSpeedContext

    sparse_data, contexts = (
        with_sparse_table(data),
        [DeepSpeedContext(distributed.device, each) for each in ZERO_STAGES],
    )
    [sharded] = start_training(sparse_data, contexts[3]).trainer.sparse_tables.values()
    return {
        "dense": [collect_states(data, context) for context in contexts],
        "sparse": [collect_states(sparse_data, contexts[stage]) for stage in (0, 3)],
        "idle": [collect_states(sparse_data, contexts[stage], idle_rank=1) for stage in (0, 3)],
        "rows": (distributed.all_gather_object(len(sharded.weights)), len(sharded.host_ema_weights)),
        "sharded run": run_training_job(sparse_data, contexts[3]),
        "single target": evaluate_single_target(data, distributed),
        "run": run_training_job(data, distributed),
    }


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    settings = {"network.dropout": 0, "data.shard_rows": 1200, "refit": False}
    return prepare_test_data(*generate_interactions(301), tmp_path_factory.mktemp("workers"), **settings)


@pytest.fixture(scope="module")
def two_worker_results(ray_cluster, data):
    with start_ray_executor(workers=2) as executor:
        return executor.run_training(partial(run_all_checks, data))


@pytest.mark.parametrize("stage", ZERO_STAGES)
def test_one_and_two_workers_make_the_same_update(data, two_worker_results, stage):
    for expected, actual in zip(collect_states(data, SINGLE_PROCESS), two_worker_results["dense"][stage], strict=True):
        assert_same_states(expected, actual)


def test_zero_3_shards_a_row_sparse_table_and_changes_no_result(data, two_worker_results):
    local_row_counts, row_count = two_worker_results["rows"]
    assert local_row_counts == [(row_count + 1) // 2, row_count // 2]
    expected_states = collect_states(with_sparse_table(data), SINGLE_PROCESS)
    for expected, replicated, sharded in zip(expected_states, *two_worker_results["sparse"], strict=True):
        assert_same_states(expected, replicated)
        assert_same_states(expected, sharded)
    for replicated, sharded in zip(*two_worker_results["idle"], strict=True):
        assert_same_states(replicated, sharded)
    expected_values = run_training_job(with_sparse_table(data), SINGLE_PROCESS).metric_values
    assert (two_worker_results["sharded run"].metric_values == expected_values).mean() > 0.98


def test_a_worker_with_no_evaluation_rows_changes_nothing(data, two_worker_results):
    actual = two_worker_results["single target"]
    assert len(actual.ranks) == 1
    for name, column in vars(evaluate_single_target(data, SINGLE_PROCESS)).items():
        np.testing.assert_array_equal(getattr(actual, name), column)


def test_each_evaluation_row_counts_once_with_and_without_the_reranker(data, two_worker_results):
    expected, actual = run_training_job(data, SINGLE_PROCESS), two_worker_results["run"]
    assert len(data.dataset.shard_ids) == 3
    assert actual.metrics["test"]["targets"] == len(actual.metric_values) == data.dataset.target_counts["test"]
    np.testing.assert_array_equal(actual.user_indices, expected.user_indices)
    assert (actual.without_reranker.metric_values == expected.without_reranker.metric_values).mean() > 0.98
    assert actual.metrics["ranker"]["used"]
    assert actual.metrics["test"]["ndcg@10"] == pytest.approx(expected.metrics["test"]["ndcg@10"], abs=0.01)
