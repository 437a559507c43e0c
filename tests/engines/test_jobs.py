"""The job script, submitted as the README says."""

import io
import json

import pyarrow.parquet as pq
import pytest

import distrec
from distrec.cli.job import run_train_job
from distrec.core import storage
from distrec.core.errors import InputError
from tests.next_item.support import SMALL_MODEL_SETTINGS, generate_interactions

pytestmark = pytest.mark.ray


def test_the_job_with_no_options_trains_a_marked_demo_in_a_persistent_directory(submit, ray_home):
    output = submit("jobs/train_mabsrec.py")
    assert "using the demo's data" in output
    assert "Epoch 1: loss" in output
    assert "\x1b[?25l" not in output
    (run,) = (ray_home / "distrec-runs").glob("mabsrec-demo-*")
    metrics = json.loads((run / "metrics.json").read_text())
    assert metrics["run"]["engine"] == "ray"
    assert metrics["test"]["ndcg@10"] > 2 * metrics["baselines"]["popular"]["test"]["ndcg@10"]
    assert metrics["test"]["ndcg@10"] > metrics["baseline"]["test"]["ndcg@10"]
    assert distrec.load(run).manifest["demo"]


def test_the_job_trains_on_two_workers_from_s3_to_s3(submit, bucket, tmp_path):
    events, items = generate_interactions()
    for name, table in (("events", events), ("items", items)):
        pq.write_table(table, file := io.BytesIO())
        storage.write_bytes(f"{bucket}/{name}.parquet", file.getvalue())
    settings = SMALL_MODEL_SETTINGS | {"network.dropout": 0, "rerank": False}
    storage.write_json(f"{bucket}/config.yaml", settings | {"workers": 2, "ray.zero": 2})
    uris = ("--events", f"{bucket}/events.parquet", "--items", f"{bucket}/items.parquet", "--out", f"{bucket}/run")
    submit("jobs/train_mabsrec.py", *uris, "--config", f"{bucket}/config.yaml")

    local = distrec.train("mabsrec", events, items, tmp_path / "run", set=settings, quiet=True)
    metrics = storage.read_json(f"{bucket}/run/metrics.json")
    assert metrics["run"]["workers"] == 2
    assert metrics["test"]["ndcg@10"] == pytest.approx(local.metrics["test"]["ndcg@10"], abs=0.002)
    names = {path.rpartition("/")[2] for path in storage.get_filesystem(bucket).ls(f"{bucket}/run")}
    assert names == {"config.yaml", "metrics.json", "metrics.prom", "model", "report.html"}
    remote_recommendations, local_recommendations = (
        distrec.load(run).recommend("user-1", k=3) for run in (f"{bucket}/run", local)
    )
    assert remote_recommendations["item_id"] == local_recommendations["item_id"]


def test_results_are_never_written_to_a_directory_that_ray_deletes(ray_cluster, ray_home):
    out = ray_home / "ray/session_latest/runtime_resources/working_dir_files/package/run"
    with pytest.raises(InputError, match="a directory that Ray deletes"):
        distrec.train("popular", generate_interactions(20)[0], out=out, engine="ray", quiet=True)
    assert not out.exists()


def test_a_local_path_that_a_worker_cannot_see_is_rejected(ray_executor, tmp_path):
    # As on another machine, the file that the driver planned with does not exist when a task checks.
    ray_executor.monitor.task_context.required_paths[str(tmp_path / "events.csv")] = "events.csv"
    with pytest.raises(InputError, match=r"events\.csv is a local path that the Ray node .* cannot see"):
        ray_executor.map_tasks(abs, [1])


def test_the_job_reads_the_config_that_its_variable_names(ray_cluster, tmp_path, monkeypatch, capsys):
    pq.write_table(generate_interactions(50)[0], tmp_path / "events.parquet")
    config = {"data": {"events": str(tmp_path / "events.parquet")}, "out": str(tmp_path / "run")}
    (tmp_path / "config.yaml").write_text(json.dumps(config))
    monkeypatch.setenv("DISTREC_CONFIG", str(tmp_path / "config.yaml"))
    monkeypatch.setattr("sys.argv", ["job"])
    with pytest.raises(SystemExit, match="0"):
        run_train_job("popular")
    assert "demo" not in capsys.readouterr().out
    assert distrec.load(tmp_path / "run").manifest["demo"] is False
