"""`train`, `recommend` and `demo`, as a user meets them."""

import json
import os
import pty
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pandas as pd
import pytest

import distrec
from distrec.tasks.next_item import task
from distrec.tasks.next_item.top_k_recommender import TopKRecommender
from tests.cli.support import FAST_OPTIONS, spawn_cli
from tests.conftest import ROOT


def test_a_run_holds_what_the_manual_says(run):
    table = (ROOT / "docs/usage.md").read_text().partition("| in the run's folder")[2].partition("\n\n")[0]
    assert {path.name for path in Path(run).iterdir()} == set(re.findall(r"(?m)^\| `([\w.]+)", table))
    assert {path.suffix for path in Path(run, "model").rglob("*.*")} == {".json", ".parquet", ".safetensors"}
    metrics = json.loads(Path(run, "metrics.json").read_text())
    assert metrics["protocol"] == "leave-last-out"
    assert metrics["views"].keys() == {"whole", "popular", "personal", "other"}
    for part in ("validation", "test"):
        assert {f"{name}@{k}" for name in ("recall", "ndcg") for k in (1, 5, 10, 20)} < metrics[part].keys()


def test_train_needs_no_out_shows_the_baseline_and_says_what_comes_next(cli, data, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    lines = cli("train", "popular", *data).out.splitlines()
    assert lines[2].startswith("test, pairs (baseline): recall@10 0.")
    following = shlex.split(lines[-1].removeprefix("Next: distrec"))
    assert Path(following[1]) == next((tmp_path / "runs").glob("popular-*"))
    assert "nothing to go on for 'ID', so" in cli(*following, "--user", "user-3").err


def test_the_refit_adds_the_held_out_events(run, data):
    assert distrec.load(run).top_k_recommender.model.statistics.popularity.popularity.sum() == len(
        pd.read_parquet(data[1])
    )


@pytest.mark.parametrize(
    ("name", "read"),
    [("a.parquet", pd.read_parquet), ("a.csv", pd.read_csv), ("a.jsonl", lambda path: pd.read_json(path, lines=True))],
)
def test_recommend_writes_what_python_returns(cli, run, tmp_path, name, read):
    assert cli("recommend", run, "-k", 3, "--out", tmp_path / name).code == 0
    pd.testing.assert_frame_equal(
        read(tmp_path / name), distrec.load(run).recommend(k=3).to_pandas(), check_dtype=False
    )


def test_users_are_scored_in_batches(run, monkeypatch):
    sizes, lists = [], TopKRecommender.recommend_top_k
    monkeypatch.setattr(
        TopKRecommender,
        "recommend_top_k",
        lambda self, windows, *rest: sizes.append(len(windows)) or lists(self, windows, *rest),
    )
    distrec.load(run).recommend([f"user-{number}" for number in range(1000)])
    assert sizes == [128] * 7 + [104]


def test_a_copy_of_the_model_recommends_in_a_new_process_without_ray(cli, run, tmp_path):
    shutil.copytree(f"{run}/model", tmp_path / "model")
    arguments = ["--user", "user-3", "--history", "sku-1001", "--explain"]
    result = spawn_cli("recommend", tmp_path / "model", *arguments, env=os.environ | {"PYTHONPROFILEIMPORTTIME": "1"})
    assert result.out == cli("recommend", run, *arguments).out
    assert len(result.out.splitlines()) == 11
    imported = {line.rpartition("|")[2].strip() for line in result.err.splitlines()}
    assert "torch" in imported
    assert not imported & {"ray", "deepspeed"}


def test_help_imports_nothing_heavy():
    result = spawn_cli("--help", env=os.environ | {"PYTHONPROFILEIMPORTTIME": "1"})
    imported = {line.rpartition("|")[2].strip() for line in result.err.splitlines()}
    assert "typer" in imported
    assert not imported & {"torch", "ray", "numpy", "pyarrow", "numba", "pydantic"}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["mabsrek"], "Did you mean 'mabsrec'?"),
        (["mabsrec", "--set", "learning_rte=1"], "Did you mean 'optimiser.learning_rate'?"),
        (["mabsrec", "--set", "epochs=0"], "epochs=0: Input should be greater than or equal to 1"),
        (["mabsrec", "--set", "network.heads=3"], "must divide network.width"),
        (["mabsrec", "--set", "engine=local", "--set", "workers=2"], "needs engine=ray"),
        (["mabsrec", "--set", "columns.user_id=shopper"], "shopper"),
        (["mabsrec", "--config", "absent.yaml"], "no such config file"),
    ],
)
def test_bad_settings_exit_2_with_one_message_and_write_nothing(cli, data, tmp_path, arguments, message):
    result = cli("train", *arguments, *data, "--out", tmp_path / "run")
    assert (result.code, result.out, len(result.err.splitlines())) == (2, "", 1)
    assert message in result.err
    assert not list(tmp_path.iterdir())


def test_a_finished_run_is_replaced_only_with_overwrite_and_only_by_a_finished_one(cli, data, tmp_path, monkeypatch):
    out = tmp_path / "run"
    assert cli("train", "popular", *data, "--out", out).code == 0
    (out / "notes.txt").write_text("mine")
    before = {path: path.read_bytes() for path in out.rglob("*.*")}
    refused = cli("train", "pairs", *data, "--out", out)
    assert refused.code == 2
    assert "--overwrite" in refused.err
    with monkeypatch.context() as patch:
        patch.setattr(task, "run_training_job", lambda *_: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            cli("train", "pairs", *data, "--out", out, "--overwrite")
    assert {path: path.read_bytes() for path in out.rglob("*.*")} == before
    assert cli("train", "pairs", *data, "--out", out, "--overwrite").code == 0
    assert distrec.load(out).manifest["model"] == "pairs"
    assert (out / "notes.txt").read_text() == "mine"


def test_a_damaged_or_newer_model_is_refused(cli, run, tmp_path):
    model = Path(shutil.copytree(f"{run}/model", tmp_path / "model"))
    weights = bytearray((model / "weights.safetensors").read_bytes())
    weights[-1] ^= 1
    (model / "weights.safetensors").write_bytes(weights)
    assert "weights.safetensors: corrupt" in cli("recommend", model).err
    (model / "manifest.json").write_text(json.dumps(json.loads((model / "manifest.json").read_text()) | {"format": 99}))
    assert "format 99" in cli("recommend", model).err


def test_a_loss_that_is_not_finite_stops_the_run(cli, data, tmp_path):
    result = cli(
        "train", "sasrec", *data, *FAST_OPTIONS, "--set", "optimiser.learning_rate=1e30", "--out", tmp_path / "run"
    )
    assert result.code == 1
    assert "finite" in result.err
    assert not (tmp_path / "run").exists()


def test_the_demo_shows_progress_on_a_terminal_and_marks_its_models(tmp_path):
    master_fd, slave_fd = pty.openpty()
    command = [sys.executable, "-m", "distrec", "demo"]
    with subprocess.Popen(
        command, cwd=tmp_path, stdout=slave_fd, stderr=slave_fd, env=os.environ | {"TERM": "xterm"}
    ) as demo:
        os.close(slave_fd)
        output = b""
        with open(master_fd, "rb", buffering=0) as terminal, pytest.raises(OSError):
            while True:
                output += terminal.read(65536)
    text = output.decode()
    assert demo.returncode == 0, text
    assert "\x1b[?25l" in text and " left" in text and "report.html" in text
    assert "Warning" not in text
    assert distrec.load(tmp_path / "runs/demo/mabsrec").manifest["demo"]


def test_numba_caches_when_the_package_and_home_are_read_only(tmp_path):
    # Files in the way stand in for missing rights, which root would not be stopped by.
    shutil.copytree(ROOT / "distrec", tmp_path / "distrec", ignore=shutil.ignore_patterns("__pycache__"))
    (tmp_path / "distrec/data/__pycache__").touch()
    (tmp_path / "home").touch()
    environment = {"HOME": str(tmp_path / "home"), "TMPDIR": str(tmp_path)}
    code = (
        "from distrec.data import ids; ids.hash_ids(ids.pa.array(['a'])); print(len(ids._hash_fnv1a.stats.cache_hits))"
    )
    hits = [subprocess.check_output([sys.executable, "-c", code], cwd=tmp_path, env=environment) for _ in range(2)]
    assert hits == [b"0\n", b"1\n"]
