"""No command replaces an input, or a file that distrec did not write."""

import json
import shutil
from pathlib import Path

import pyarrow.parquet as pq
import pytest
from pyarrow import csv

import distrec
from distrec.workflows import run_directory
from tests.conftest import ROOT
from tests.next_item.support import generate_interactions

EVENTS, _ = generate_interactions(40)


def read_files(directory):
    return {path: path.read_bytes() for path in Path(directory).rglob("*") if path.is_file()}


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    """The working directory, which has `events.csv`."""
    (tmp_path / "project").mkdir()
    monkeypatch.chdir(tmp_path / "project")
    csv.write_csv(EVENTS, "events.csv")


@pytest.fixture
def assert_refused(cli):
    def run_and_check(message, *arguments):
        before = read_files(".")
        result = cli(*arguments)
        assert result.code == 2
        assert message in result.err
        assert "--overwrite" not in result.err
        assert read_files(".") == before

    return run_and_check


def train_popular(out="run", events="events.csv", **settings):
    return distrec.train("popular", events, out=out, quiet=True, **settings)


@pytest.mark.parametrize("command", ["train", "compare"])
@pytest.mark.parametrize("options", [[], ["--overwrite"]])
@pytest.mark.parametrize("path", ["model/events.csv", "model/manifest.json", "model", *run_directory.RUN_FILES])
def test_a_file_of_the_user_is_never_replaced_by_a_run(assert_refused, command, options, path):
    Path(path).parent.mkdir(exist_ok=True)
    shutil.copy("events.csv", path)
    events = path if path.endswith(".csv") else "events.csv"
    message = f"has a {path} that distrec did not write"
    assert_refused(message, command, "popular", "--events", events, "--out", ".", *options)


def test_overwriting_keeps_the_files_that_a_user_added_to_a_run():
    train_popular(".")
    shutil.move("events.csv", "model/events.csv")
    Path(".partial-notes").write_text("notes")
    distrec.train("pairs", "model/events.csv", out=".", overwrite=True, quiet=True)
    manifest = distrec.load(".").manifest
    assert manifest["model"] == "pairs"
    expected = {"manifest.json", "events.csv", *(manifest["files"].get(name, name) for name in manifest["parts"])}
    assert {str(path.relative_to("model")) for path in read_files("model")} == expected
    assert Path(".partial-notes").exists()


@pytest.mark.parametrize("items", ["run/model/catalogue.parquet", "run/model", "run/model/*.parquet", "link.parquet"])
def test_a_run_that_is_an_input_is_not_replaced(assert_refused, items):
    train_popular()
    Path("link.parquet").symlink_to("run/model/catalogue.parquet")
    options = ["--events", "events.csv", "--items", items, "--out", "run", "--overwrite"]
    assert_refused("the input", "train", "popular", *options)


@pytest.mark.parametrize(("input_mode", "denied"), [(0o600, 0o077), (0o640, 0o007), (0o644, 0)])
def test_copies_of_the_events_are_no_more_readable_than_the_input(input_mode, denied):
    Path("events.csv").chmod(input_mode)
    train_popular()
    for directory in ("run/model", ".distrec/prepared"):
        assert Path(directory).stat().st_mode == Path("run").stat().st_mode & ~denied


def test_a_run_of_the_first_release_is_replaced():
    stored = ROOT / "tests/stored"
    shutil.copytree(stored / "format-1/mabsrec/versions/v1/model", "run/model")
    shutil.copy(stored / "format-1/mabsrec/versions/v1/metrics.json", "run")
    shutil.copy(stored / "configs/0.1.0-mabsrec.yaml", "run/config.yaml")
    train_popular(overwrite=True)
    assert distrec.load("run").manifest["model"] == "popular"
    assert len(read_files("run")) == len(read_files(train_popular("expected").path))


def test_a_run_and_a_comparison_replace_each_other(cli):
    train_popular()
    assert cli("compare", "popular", "--events", "events.csv", "--out", "run", "--seeds", 1, "--overwrite").code == 0
    assert {path.name for path in read_files("run")} == {"metrics.json", "report.html"}
    assert train_popular(overwrite=True).metrics == json.loads(Path("run/metrics.json").read_text())


def test_a_second_run_into_one_directory_is_refused_and_leaves_the_first_alone(assert_refused):
    with run_directory.stage_run_directory(str(Path("run").absolute()), overwrite=False) as staging:
        Path(staging, "report.html").write_text("first")
        assert_refused("another distrec process", "train", "popular", "--events", "events.csv", "--out", "run")
    assert Path("run/report.html").read_text() == "first"


@pytest.mark.parametrize(
    ("events", "out"),
    [("events.csv", "./events.csv"), ("events.csv", "link/events.csv"), ("log", "log/a.csv"), ("log/*", "log/a.csv")],
)
def test_recommendations_are_not_written_to_the_input_of_the_run(assert_refused, events, out):
    Path("log").mkdir()
    Path("link").symlink_to(".")
    shutil.copy("events.csv", "log")
    train_popular(events=events)
    for model in ("run", "run/model"):
        assert_refused("the input", "recommend", model, "--out", out)


@pytest.mark.parametrize("name", ["a.csv", "a.parquet", "a.jsonl"])
def test_recommendations_replace_only_earlier_results(cli, assert_refused, name):
    train_popular()
    Path(name).touch()
    for options in ([], ["--history", "unknown", "--explain"], []):
        assert cli("recommend", "run", "--out", name, *options).code == 0
    assert_refused("is the input", "recommend", "run", "--available", name, "--out", name)
    pq.write_table(EVENTS, name)
    assert_refused("is not an earlier output", "recommend", "run", "--out", name)
    shutil.copy("events.csv", name)
    assert_refused("is not an earlier output", "recommend", "run", "--out", name)


def test_simulate_and_predict_replace_only_their_own_output(cli, assert_refused):
    simulate = ["simulate", "--users", 40, "--items", 30, "--out", "."]
    for _ in range(2):
        assert cli(*simulate, "--overwrite").code == 0
    distrec.train("avg", "events.parquet", out="run", quiet=True)
    for _ in range(2):
        assert cli("predict", "run", "--pairs", "truth.parquet", "--out", "a.csv").code == 0
    assert_refused("is the input", "predict", "run", "--pairs", "a.csv", "--out", "a.csv")
    pq.write_table(EVENTS, "items.parquet")
    assert_refused("is not an earlier output", *simulate, "--overwrite")


def test_a_report_replaces_only_a_report(cli, assert_refused):
    train_popular()
    for _ in range(2):
        assert cli("report", "run", "--out", "index.html").code == 0
    Path("index.html").write_text("<title>Our shop</title>")
    assert_refused("is not an earlier output", "report", "run", "--out", "index.html")


@pytest.mark.parametrize("name", ["best.yaml", "trials.json"])
def test_a_search_does_not_replace_a_file_of_the_user(assert_refused, name):
    Path(name).write_text("epochs: 3")
    assert_refused("is not an earlier output", "tune", "sasrec", "--events", "events.csv", "--out", ".", "--overwrite")
