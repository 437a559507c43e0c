"""SIGKILL of a worker, of the driver and of a whole private cluster, and resuming on other numbers of workers."""

import contextlib
import time
from functools import partial

import psutil
import pytest
import torch

from distrec.core import storage, telemetry
from distrec.core.distributed import DistributedContext
from distrec.training import loop
from distrec.training.checkpoint import CheckpointManager
from tests.conftest import start_ray_executor
from tests.next_item.support import prepare_test_data
from tests.operations.test_checkpoints import EVENTS, ITEMS, assert_same_weights, start_train_process, train_model
from tests.training.support import start_training

pytestmark = pytest.mark.ray
# Without dropout, any number of workers computes the same, to within rounding.
SETTINGS = {"network.dropout": 0, "epochs": 6, "patience": 6}


def kill_processes(processes):
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.kill()


def test_a_run_resumes_after_losing_a_worker_the_driver_and_the_cluster(ray_cluster, bucket, tmp_path):
    settings = SETTINGS | {"engine": "ray", "ray.zero": 2, "data.cache": f"{bucket}/cache"}

    def wait_for_epoch(process, epoch):
        """Wait for a checkpoint from the middle of that epoch, or of a later one."""
        while True:
            assert process.poll() is None, process.stderr.read()
            # If the first file arrives during the call, s3fs may return the directory itself.
            found = storage.get_filesystem(bucket).find(f"{bucket}/cache/checkpoints")
            paths = [path for path in found if path.endswith(".safetensors")]
            positions = [path.rpartition("/")[2].removesuffix(".safetensors").split("-") for path in paths]
            if any(int(saved) >= epoch and int(step) for saved, step in positions):
                return
            time.sleep(0.15)

    with start_train_process(tmp_path, **settings) as process:
        wait_for_epoch(process, 1)
        kill_processes([psutil.Process(process.pid), *psutil.Process(process.pid).children(recursive=True)])

    with start_train_process(tmp_path, **settings, workers=2, **{"ray.address": ray_cluster}) as process:
        wait_for_epoch(process, 2)
        # Older workers belong to this process, and are idle.
        start_time = psutil.Process(process.pid).create_time()
        new_processes = [each for each in psutil.Process().children(recursive=True) if each.create_time() > start_time]
        kill_processes([next(each for each in new_processes if "RayTrainWorker" in get_command_line(each))])
        assert any("the workers start again" in line for line in process.stderr)
        assert any("Resuming from a checkpoint" in line for line in process.stderr)
        wait_for_epoch(process, 4)
        process.kill()

    with start_train_process(tmp_path, **settings, **{"ray.address": ray_cluster}) as process:
        stderr = process.stderr.read()
    assert process.returncode == 0, stderr
    assert "Resuming from a checkpoint" in stderr
    assert "Epoch 2:" not in stderr
    assert_same_weights(tmp_path / "run", train_model(tmp_path / "whole", **SETTINGS), tolerance=2e-3)


def get_command_line(process):
    with contextlib.suppress(psutil.Error):
        return " ".join(process.cmdline())
    return ""


def train_until_epoch(data, directory, epoch, distributed):
    training = start_training(data, distributed)
    trainer, data_loader = training.trainer, training.create_loader(include_held_out=False)
    loop.run_epochs(trainer, data_loader, range(1, epoch + 1), "Epoch", directory and CheckpointManager(directory, 600))
    return trainer.state_dict()


def train_at_zero_stages(data, directory, epoch, distributed):
    from distrec.runtime.ray.deepspeed_context import DeepSpeedContext

    return [
        train_until_epoch(data, f"{directory}/{zero}", epoch, DeepSpeedContext(distributed.device, zero))
        for zero in (0, 2)
    ]


def test_a_checkpoint_of_two_workers_resumes_on_one_and_on_three(ray_cluster, bucket, tmp_path):
    data = prepare_test_data(EVENTS, ITEMS, tmp_path, **SETTINGS, refit=False, **{"optimiser.batch": 64})
    expected = train_until_epoch(data, None, 2, DistributedContext(torch.device("cpu")))
    with start_ray_executor(workers=2) as executor:
        executor.run_training(partial(train_at_zero_stages, data, f"{bucket}/2", 1))
    # Later tests reuse the last worker group, and need one worker.
    for workers in (3, 1):
        storage.get_filesystem(bucket).copy(f"{bucket}/2/", f"{bucket}/{workers}/", recursive=True)
        messages = []
        with telemetry.use_sink(messages.append), start_ray_executor(workers=workers) as executor:
            states = executor.run_training(partial(train_at_zero_stages, data, f"{bucket}/{workers}", 2))
        assert messages.count("Resuming from a checkpoint: Epoch 2, step 0") == 2
        for state in states:
            assert state.step == expected.step
            torch.testing.assert_close(state.weights, expected.weights, rtol=0, atol=2e-3)
            torch.testing.assert_close(state.second_moments, expected.second_moments, rtol=0.02, atol=1e-8)
