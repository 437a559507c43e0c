import pytest

import distrec
from tests.next_item.support import SMALL_MODEL_SETTINGS, generate_interactions


def test_a_run_is_logged_to_mlflow_and_tensorboard(tmp_path, monkeypatch):
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    monkeypatch.setenv("MLFLOW_ALLOW_FILE_STORE", "true")
    from mlflow import MlflowClient
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    tracking = {"mlflow": (tmp_path / "mlruns").as_uri(), "tensorboard": tmp_path / "boards"}
    run = distrec.train(
        "sasrec", *generate_interactions(60), tmp_path / "run", set=SMALL_MODEL_SETTINGS, tracking=tracking
    )
    losses = [epoch["loss"] for epoch in run.metrics["training"]["history"]]

    client = MlflowClient(tracking["mlflow"])
    [logged] = client.search_runs([client.get_experiment_by_name("distrec").experiment_id])
    assert logged.data.metrics["test/ndcg_at_10"] == run.metrics["test"]["ndcg@10"]
    assert logged.data.params["network.width"] == "16"
    assert [each.value for each in client.get_metric_history(logged.info.run_id, "epoch/loss")] == losses
    board = EventAccumulator(str(tmp_path / "boards/sasrec-run")).Reload()
    assert [each.value for each in board.Scalars("epoch/loss")] == pytest.approx(losses)
    assert "mlruns" not in (tmp_path / "run/config.yaml").read_text()
