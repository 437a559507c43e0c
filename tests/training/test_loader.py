"""Collation, prefetching, shard groups and the default batch size."""

import threading
import time

import numpy as np
import pytest
import torch

from distrec.config.run import OptimizerConfig
from distrec.core import telemetry
from distrec.core.devices import iter_tensors
from distrec.core.distributed import DistributedContext
from distrec.tasks.next_item import collator
from distrec.tasks.next_item.bias_partition import WHOLE
from distrec.tasks.next_item.local_dataset import LocalSequenceDataset
from distrec.training import loop
from distrec.training.batch_sampler import DistributedBatchSampler, LocalRange
from distrec.training.data_loader import InMemoryDataLoader, ShardGroupDataLoader
from tests.next_item.support import build_untrained_model, generate_interactions, prepare_test_data
from tests.training.support import CPU, list_batches, start_training


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    settings = {"network.samples": 32, "network.window": 6, "data.shard_rows": 500, "data.rows_at_once": 2000}
    return prepare_test_data(*generate_interactions(), tmp_path_factory.mktemp("loader"), **settings)


def create_loader(collate, thread_count=0):
    return InMemoryDataLoader(DistributedBatchSampler([LocalRange(0, 8, slice(0, 8))], 8, 2, 0), collate, thread_count)


def test_each_prediction_reads_its_views_up_to_its_event(data):
    model = build_untrained_model(data)
    windows = data.dataset.read_shard(data.dataset.shard_ids[0]).get_training_windows(False).take_last(6)
    batch = model.collator.collate_queries(windows)
    items, positions = batch.item_ids_RW.flatten(), batch.positions_RW.flatten()
    for index, last_tokens in enumerate(batch.last_tokens_TGK[:, 0].tolist()):
        window = windows[[index]]
        views = model.collator.partitioner.assign_views(window)
        for view, end in enumerate(last_tokens):
            actual = items[end - 1 - positions[end - 1] : end].tolist() if end else []
            assert actual == window.item_ids[(views == view) | (view == WHOLE)].tolist()
    assert (batch.segment_ids_RW == 0).float().mean() < 0.1


def test_a_training_prediction_equals_that_for_the_prefix_alone(data):
    model = build_untrained_model(data)
    histories = data.dataset.read_shard(data.dataset.shard_ids[0]).get_training_windows(False)
    first = histories.starts[histories.lengths > 5][0]
    model.collator.neighbor_reader = None
    windows = histories.sequences.get_prefix_windows(first + np.arange(1, 6))
    training_batch = model.collator.bind_dataset(windows, 5)(np.array([4]), np.random.default_rng(0))
    with torch.no_grad():
        expected = model.encode_batch(model.collator.collate_queries(windows), model.item_encoder())
        torch.testing.assert_close(model.encode_batch(training_batch, model.item_encoder()), expected)
    labels = training_batch.targets.candidate_ids_CG[training_batch.targets.labels_TGL[:, 0, 0], 0]
    assert labels.tolist() == histories.sequences.item_ids[first + 1 : first + 6].tolist()


def test_groups_cover_every_target_once(data, monkeypatch):
    monkeypatch.setattr(collator, "TARGETS_PER_GROUP", 20)
    targets = [batch.targets for batch in list_batches(start_training(data))]
    assert {each.labels_TGL.shape[1] for each in targets} == {3}
    assert sum(each.label_weights_TGL.sum() for each in targets) == pytest.approx(data.dataset.target_counts["train"])


def test_batches_do_not_depend_on_the_thread_count(data):
    training = start_training(data)

    def collate_epoch(thread_count):
        loader = training.local_dataset.create_loader(
            False, lambda windows: training.encoder.collator.bind_dataset(windows, 64), thread_count
        )
        return [tensor for batch in loader.iter_batches(1) for tensor in iter_tensors(batch)]

    torch.testing.assert_close(collate_epoch(3), collate_epoch(0), rtol=0, atol=0)


def test_the_next_batches_and_the_next_shard_group_are_prepared_ahead():
    collated, loaded = threading.Semaphore(0), threading.Semaphore(0)

    def load_group(_group):
        loaded.release()
        return create_loader(lambda *_: collated.release())

    batches = ShardGroupDataLoader(load_group, [4, 4, 4], seed=0, thread_count=1).iter_batches(1)
    next(batches)
    assert all(semaphore.acquire(timeout=30) for semaphore in (collated, collated, collated, loaded, loaded))
    batches.close()
    assert not loaded.acquire(blocking=False)


def test_a_collation_error_reaches_the_caller():
    with pytest.raises(ZeroDivisionError):
        list(create_loader(lambda *_: 1 / 0, thread_count=2).iter_batches(1))


def test_the_reported_data_wait_includes_collation(data):
    training = start_training(data)
    [batch] = list_batches(training, 1)
    with telemetry.use_sink((messages := []).append):
        loop.run_epochs(training.trainer, create_loader(lambda *_: time.sleep(0.02) or batch), range(1), "Epoch")
    waits = [each.values["data_wait_seconds"] for each in messages if "worker" in getattr(each, "labels", ())]
    assert min(waits) >= 0.02


def test_a_long_log_is_read_in_groups_that_cover_it_once_at_any_worker_count(data):
    def list_label_times(rank, world_size, first_step=0):
        distributed, group_sizes = DistributedContext(CPU), []
        distributed.rank, distributed.world_size = rank, world_size

        def bind_windows(windows):
            group_sizes.append(len(windows.sequences.item_ids))
            return lambda indices, _: windows.sequences.timestamps[windows[indices].event_indices + 1].tolist()

        loader = LocalSequenceDataset(data.dataset, data.config, distributed).create_loader(False, bind_windows)
        batches = list(loader.iter_batches(1, first_step))
        assert len(batches) == loader.step_count - first_step
        assert max(group_sizes) < 1500 / world_size
        return batches

    expected = list_label_times(0, 1)
    assert sum(map(len, expected)) == data.dataset.target_counts["train"]
    by_step = zip(list_label_times(0, 2), list_label_times(1, 2), strict=True)
    assert [sorted(first + second) for first, second in by_step] == list(map(sorted, expected))
    assert list_label_times(0, 1, first_step=20) == expected[20:]


@pytest.mark.parametrize(
    ("settings", "target_count", "expected"),
    [
        ({}, 100, (1024, 0.002)),
        ({}, 500_000, (1024, 0.002)),
        ({}, 1_100_000, (4096, 0.004)),
        ({}, 10**10, (65_536, 0.008)),
        ({"batch": 4096}, 100, (4096, 0.004)),
        ({"batch": 256, "learning_rate": 0.01}, 10**10, (256, 0.01)),
    ],
)
def test_the_default_batch_and_learning_rate_grow_with_the_log(settings, target_count, expected):
    resolved = OptimizerConfig(**settings).resolve_for(target_count)
    assert (resolved.batch, resolved.learning_rate) == expected
