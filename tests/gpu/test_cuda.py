"""What only a GPU can show. `make test-gpu` runs these, and then the GPU benchmark."""

from functools import partial

import numpy as np
import pytest
import torch

import distrec
from distrec.core import telemetry
from distrec.core.distributed import DistributedContext
from distrec.tasks.next_item import collator
from distrec.tasks.next_item.training_job import run_training_job
from distrec.training import cuda_graph, static_batch
from tests.conftest import start_ray_executor
from tests.next_item.support import SMALL_MODEL_SETTINGS, generate_interactions, prepare_test_data
from tests.training.support import CPU, STEP_CASES, list_batches, start_training

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")

CUDA = torch.device("cuda")
TABLE = "item_encoder.table"


@pytest.fixture(scope="module")
def prepare_data(tmp_path_factory):
    directory = tmp_path_factory.mktemp("cuda")
    return lambda model, settings: prepare_test_data(*generate_interactions(), directory, model=model, **settings)


def run_epoch(data, distributed):
    """Return each step's loss, the change of the item table, and whether a CUDA graph was replayed to the end."""
    training = start_training(data, distributed)
    trainer, before = training.trainer, training.trainer.state_dict().ema_weights[TABLE]
    losses = torch.stack([trainer.train_step(batch) for batch in list_batches(training)]).cpu()
    uses_graph = bool(trainer.graph_runner and trainer.graph_runner.graphs)
    return losses, trainer.state_dict().ema_weights[TABLE] - before, uses_graph


def assert_same_epoch(expected, actual, tolerance):
    torch.testing.assert_close(actual[0], expected[0], rtol=tolerance, atol=0)
    assert (actual[1] - expected[1]).norm() < 10 * tolerance * expected[1].norm()
    assert actual[2]


def run_steps_without_sync(data, distributed):
    training = start_training(data, distributed)
    batches = list_batches(training)
    for batch in batches:
        training.trainer.train_step(batch)
    torch.cuda.set_sync_debug_mode("error")
    try:
        totals = training.trainer.train_step(batches[-1])
    finally:
        torch.cuda.set_sync_debug_mode("default")
    return bool(totals.isfinite().all() and training.trainer.graph_runner.graphs)


@pytest.mark.parametrize("case", STEP_CASES)
@pytest.mark.parametrize(("precision", "tolerance"), [("float32", 1e-3), ("auto", 2e-2)])
def test_an_epoch_matches_the_cpu(prepare_data, monkeypatch, case, precision, tolerance):
    # With no headroom, longer batches force new captures.
    monkeypatch.setattr(static_batch, "HEADROOM", 1)
    monkeypatch.setattr(collator, "TARGETS_PER_GROUP", 32)
    model, settings = STEP_CASES[case]
    settings = settings | {"network.dropout": 0}
    expected = run_epoch(prepare_data(model, settings), DistributedContext(CPU))
    actual = run_epoch(prepare_data(model, settings | {"precision": precision}), DistributedContext(CUDA))
    assert_same_epoch(expected, actual, tolerance)


@pytest.mark.parametrize("case", STEP_CASES)
def test_a_step_has_no_host_sync(prepare_data, case):
    model, settings = STEP_CASES[case]
    assert run_steps_without_sync(prepare_data(model, settings | {"precision": "auto"}), DistributedContext(CUDA))


def test_replayed_dropout_follows_the_seed_of_the_step(prepare_data):
    training = start_training(prepare_data("mabsrec", {}), DistributedContext(CUDA))
    trainer, [batch] = training.trainer, list_batches(training, 1)
    trainer.train_step(batch)
    state, losses = trainer.state_dict(), []
    for seed in (1, 1, 2):
        trainer.load_state_dict(state)
        cuda_graph.seed_device(CUDA, seed)
        losses.append(trainer.train_step(batch)[0].item())
    assert trainer.graph_runner.graphs
    assert losses[0] == pytest.approx(losses[1], rel=1e-6)
    assert losses[0] != pytest.approx(losses[2], rel=1e-4)


def test_training_continues_eagerly_after_a_failed_capture(prepare_data, monkeypatch):
    training = start_training(prepare_data("sasrec", {}), DistributedContext(CUDA))
    encode_batch = training.encoder.encode_batch
    monkeypatch.setattr(
        training.encoder, "encode_batch", lambda batch, inputs: encode_batch(batch, inputs + 0 * inputs.sum().item())
    )
    with telemetry.use_sink((messages := []).append):
        totals = torch.stack([training.trainer.train_step(batch) for batch in list_batches(training)])
    assert totals.isfinite().all()
    assert ["run eagerly" in message for message in messages] == [True]


@pytest.mark.parametrize("model", ["mabsrec", "cl4srec", "duorec", "dcrec", "maerec", "pairs"])
def test_a_model_trained_on_the_gpu_gives_the_same_lists_on_the_cpu(tmp_path, model):
    settings = SMALL_MODEL_SETTINGS | {"device": "cuda", "precision": "auto"}
    run = distrec.train(model, *generate_interactions(1000), tmp_path / "run", set=settings, quiet=True)
    on_gpu, on_cpu = (distrec.load(run, device=device).recommend() for device in ("cuda", "cpu"))
    np.testing.assert_allclose(on_gpu["score"], on_cpu["score"], atol=1e-3)
    assert np.mean(np.equal(on_gpu["item_id"], on_cpu["item_id"])) > 0.99


def test_a_sharded_table_is_trained_on_the_gpu_and_scored_on_the_host(tmp_path):
    data = prepare_test_data(*generate_interactions(1000), tmp_path, **{"network.sparse": True, "network.dropout": 0})
    sharded = DistributedContext(CUDA)
    sharded.shards_embeddings = True
    trainer = start_training(data, sharded).trainer
    assert trainer.sparse_tables[TABLE].weights.is_cuda
    assert trainer.model.item_encoder.table.weight.is_cpu
    assert run_steps_without_sync(data, sharded)
    actual, expected = (run_training_job(data, each).metrics["test"] for each in (sharded, DistributedContext(CUDA)))
    assert actual["ndcg@10"] == pytest.approx(expected["ndcg@10"], abs=0.01)


def run_zero_stages(data, distributed):
    from distrec.runtime.ray.deepspeed_context import DeepSpeedContext

    epochs = [run_epoch(data, DeepSpeedContext(distributed.device, stage)) for stage in range(4)]
    return torch.distributed.get_backend(), epochs, run_steps_without_sync(data, distributed)


@pytest.mark.ray
def test_deepspeed_and_nccl_match_the_cpu_at_every_zero_stage(prepare_data):
    data = prepare_data("mabsrec", {"network.sparse": True, "network.dropout": 0})
    with start_ray_executor(device="cuda", workers=min(torch.cuda.device_count(), 2)) as executor:
        backend, epochs, has_no_sync = executor.run_training(partial(run_zero_stages, data))
    assert (backend, has_no_sync) == ("nccl", True)
    for epoch in epochs:
        assert_same_epoch(run_epoch(data, DistributedContext(CPU)), epoch, 1e-3)
