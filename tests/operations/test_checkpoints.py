"""An interrupted run resumes, and ends with the weights of an uninterrupted one."""

import json
import os
import signal
import subprocess
import sys
import time
from functools import partial
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import pytest

import distrec
from distrec.core import arrays
from distrec.core.errors import DistrecError
from distrec.training.trainer import GradientTrainer
from tests.next_item.support import SMALL_MODEL_SETTINGS, generate_interactions

EVENTS, ITEMS = generate_interactions()
SETTINGS = SMALL_MODEL_SETTINGS | {"epochs": 3, "rerank": False, "checkpoint.seconds": 0}


class SimulatedTrainingCrash(BaseException):
    pass


def train_model(output_directory, events=EVENTS, **settings):
    return distrec.train("mabsrec", events, ITEMS, output_directory, set=SETTINGS | settings)


def interrupt_training(monkeypatch, output_directory, steps, signal_number=None, **settings):
    step = GradientTrainer.train_step

    def fail_at_step(self, batch):
        if self.step_count == steps:
            if signal_number is None:
                raise SimulatedTrainingCrash
            signal.raise_signal(signal_number)
        return step(self, batch)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt if signal_number else SimulatedTrainingCrash):
        patch.setattr(GradientTrainer, "train_step", fail_at_step)
        train_model(output_directory, **settings)


def assert_same_weights(first, second, tolerance=0.0):
    first, second = (arrays.read_arrays(f"{os.fspath(run)}/model/weights.safetensors") for run in (first, second))
    for name in first:
        np.testing.assert_allclose(first[name], second[name], rtol=0, atol=tolerance, err_msg=name)


def list_checkpoints(output_directory):
    return sorted(output_directory.parent.glob(".distrec/checkpoints/**/[0-9]*.safetensors"))


@pytest.fixture(scope="module")
def uninterrupted_run(tmp_path_factory):
    return train_model(tmp_path_factory.mktemp("whole") / "run")


@pytest.mark.parametrize(("steps", "position"), [(55, "Epoch 2, step 16"), (120, "Refit 4, step 16")])
def test_training_resumes_in_mid_epoch(uninterrupted_run, tmp_path, monkeypatch, capsys, steps, position):
    interrupt_training(monkeypatch, tmp_path / "run", steps)
    assert 1 <= len(list_checkpoints(tmp_path / "run")) <= 5
    resumed = train_model(tmp_path / "run")
    assert f"Resuming from a checkpoint: {position}" in capsys.readouterr().err
    assert_same_weights(resumed, uninterrupted_run)
    assert resumed.metrics["test"] == uninterrupted_run.metrics["test"]
    assert [epoch["loss"] for epoch in resumed.metrics["training"]["history"]] == [
        epoch["loss"] for epoch in uninterrupted_run.metrics["training"]["history"]
    ]
    assert not list_checkpoints(tmp_path / "run")


def test_sigint_saves_a_checkpoint(uninterrupted_run, tmp_path, monkeypatch, capsys, request):
    # A process that was started in the background ignores Ctrl-C.
    request.addfinalizer(
        partial(signal.signal, signal.SIGINT, signal.signal(signal.SIGINT, signal.default_int_handler))
    )
    interrupt_training(monkeypatch, tmp_path / "run", 3, signal.SIGINT, **{"checkpoint.seconds": 600})
    assert_same_weights(train_model(tmp_path / "run"), uninterrupted_run)
    assert "Resuming from a checkpoint: Epoch 1, step 16" in capsys.readouterr().err


def test_a_corrupt_checkpoint_falls_back_to_the_previous_one(uninterrupted_run, tmp_path, monkeypatch):
    interrupt_training(monkeypatch, tmp_path / "run", 55)
    list_checkpoints(tmp_path / "run")[-1].write_bytes(b"")
    assert_same_weights(train_model(tmp_path / "run"), uninterrupted_run)


@pytest.mark.parametrize("change", [{"seed": 1}, {"events": EVENTS[1:]}])
def test_changed_data_or_settings_restart_training_with_a_message(tmp_path, monkeypatch, capsys, change):
    interrupt_training(monkeypatch, tmp_path / "run", 20, epochs=1)
    train_model(tmp_path / "run", epochs=1, **change)
    stderr = capsys.readouterr().err
    assert "training starts from scratch" in stderr
    assert "Resuming" not in stderr


def test_a_loss_that_is_not_finite_stops_the_run(tmp_path):
    with pytest.raises(DistrecError, match="no longer finite"):
        train_model(tmp_path / "run", **{"optimiser.learning_rate": 1e30})


def start_train_process(tmp_path, **settings):
    pq.write_table(EVENTS, tmp_path / "events.parquet")
    pq.write_table(ITEMS, tmp_path / "items.parquet")
    (tmp_path / "config.yaml").write_text(json.dumps(SETTINGS | settings))
    options = "--events events.parquet --items items.parquet --config config.yaml --out run"
    arguments = [sys.executable, "-m", "distrec", "train", "mabsrec", *options.split()]
    return subprocess.Popen(arguments, cwd=tmp_path, stderr=subprocess.PIPE, text=True)


def wait_for_checkpoint(output_directory, process):
    while not list_checkpoints(output_directory):
        assert process.poll() is None, process.stderr.read()
        time.sleep(0.005)


@pytest.mark.parametrize("signal_number", [signal.SIGKILL, signal.SIGTERM])
def test_a_killed_process_is_resumed(uninterrupted_run, tmp_path, capsys, signal_number):
    with start_train_process(tmp_path) as process:
        wait_for_checkpoint(tmp_path / "run", process)
        process.send_signal(signal_number)
        assert ("the same command resumes" in process.stderr.read()) == (signal_number == signal.SIGTERM)
    assert process.returncode == (143 if signal_number == signal.SIGTERM else -9)
    files = [tmp_path / f"{name}.parquet" for name in ("events", "items")]
    assert_same_weights(distrec.train("mabsrec", *files, tmp_path / "run", set=SETTINGS), uninterrupted_run)
    assert "Resuming" in capsys.readouterr().err
    assert not list(Path(tmp_path, "run").glob(".partial*"))
