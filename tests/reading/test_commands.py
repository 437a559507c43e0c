"""Bad input, odd ids and close times, from the command line to the files that come out."""

import csv
import gzip
import json
import os
import subprocess
import sys

import pyarrow.parquet as pq
import pytest

import distrec
from distrec.core import storage
from distrec.data.schema import columns as c
from distrec.data.sequences import UserSequences
from tests.reading.cases import CSV, EVENTS, to_csv, to_json, to_parquet
from tests.reading.support import build_log

QUICK = ("--set", "epochs=1", "--set", "network.width=8", "--set", "rerank=false", "--set", "refit=false")
LONG = build_log(c.TIME, range(100_000, 200_000)).encode()
BAD_FILES = {
    "empty.csv": ("", "is empty"),
    "no-item.csv": ("user,thing\nu,i\n", "has no item_id column"),
    "short.csv.gz": (gzip.compress(CSV.encode())[:-20], "truncated"),
    # These two fail only after the plan is made, when work has begun.
    "long.csv.gz": (gzip.compress(LONG * 5, 1)[:-4], "truncated"),
    "latin-late.csv": (LONG + b"\xe9,x,5\n", "line 100002 is not UTF-8"),
    "short.parquet": (to_parquet(EVENTS)[:-50], "truncated"),
    "latin.csv": (CSV.encode("latin-1"), "line 3 is not UTF-8"),
}


def assert_input_error(outcome, uri, cause):
    code, out, err = outcome
    assert (code, out) == (2, "")
    assert err.startswith(f"error: {uri}")
    assert cause in err
    assert err.count("\n") == 1
    assert not any(os.environ[name] in err for name in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"))


def list_files(directory):
    return sorted(path for path in directory.rglob("*") if path.is_file())


@pytest.mark.parametrize("name", BAD_FILES)
def test_a_bad_file_stops_a_command_and_leaves_nothing(run_command, write_file, tmp_path, name):
    content, cause = BAD_FILES[name]
    path = write_file(content, name)
    before = list_files(tmp_path)
    assert_input_error(run_command("inspect", "--events", path, "--json"), path, cause)
    assert_input_error(run_command("train", "mabsrec", "--events", path, "--out", tmp_path / "run"), path, cause)
    assert list_files(tmp_path) == before
    assert not (tmp_path / "run").exists()


def test_a_bad_item_file_is_the_one_named(run_command, write_file, tmp_path):
    for content, cause in (("sku,title\n10,é\n".encode("cp1252"), "items_encoding"), ("sku\nB00X\n", "'B00X'")):
        data = ("--events", write_file(CSV), "--items", items := write_file(content, "items.csv"))
        assert_input_error(run_command("inspect", *data), items, cause)
        code, _, err = run_command("train", "mabsrec", *data, "--out", tmp_path / "run")
        assert_input_error((code, "", err.splitlines(keepends=True)[-1]), items, cause)
        assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("suffix", "changes", "cause"),
    [
        ("-missing", {}, "the bucket does not exist"),
        ("", {"AWS_SECRET_ACCESS_KEY": "a-wrong-secret"}, "credentials"),
        ("", {"AWS_ACCESS_KEY_ID": "a-wrong-key"}, "credentials"),
    ],
)
def test_a_store_that_refuses(run_command, write_file, bucket, environment, tmp_path, suffix, changes, cause):
    for name, value in changes.items():
        environment.setenv(name, value)
    uri = f"{bucket}{suffix}/events.csv"
    ended = subprocess.run(
        [sys.executable, "-m", "distrec", "inspect", "--events", uri], capture_output=True, text=True
    )
    assert_input_error((ended.returncode, ended.stdout, ended.stderr), uri, cause)
    assert_input_error(run_command("train", "mabsrec", "--events", uri, "--out", tmp_path / "run"), uri, cause)
    assert not list_files(tmp_path)
    out = f"{bucket}{suffix}/run"
    assert_input_error(run_command("train", "mabsrec", "--events", write_file(CSV), "--out", out), out, cause)


def test_a_bad_file_leaves_nothing_in_a_bucket(run_command, bucket):
    content, cause = BAD_FILES["latin-late.csv"]
    storage.write_bytes(uri := f"{bucket}/events.csv", content)
    assert_input_error(run_command("train", "mabsrec", "--events", uri, "--out", f"{bucket}/run"), uri, cause)
    assert [storage.S3 + path for path in storage.get_filesystem(bucket).find(bucket)] == [uri]


@pytest.mark.parametrize("per_second", [1, 1000])
def test_times_that_are_one_float32_keep_their_order(run_command, write_file, tmp_path, per_second):
    """C is first in the file and last in time, so it is the test target, and B that of validation."""
    start = 1_700_000_000 * per_second
    order = {"C": 3, "A": 1, "B": 2, "Y": -per_second, "Z": 0}
    rows = [{c.USER: user, c.ITEM: item, c.TIME: start + step} for user in range(5) for item, step in order.items()]
    assert (
        run_command("train", "mabsrec", "--events", write_file(to_csv(rows)), "--out", tmp_path / "run", *QUICK).code
        == 0
    )
    model = distrec.load(tmp_path / "run")
    stored = UserSequences.from_arrays(model.users.load_shard(0))
    assert "".join(model.item_ids.take(stored.item_ids).to_pylist()) == "YZABC" * 5
    trained_on = {row[c.ITEM] for row in model.recommend("newcomer", k=3).to_pylist()}
    assert trained_on == {"Y", "Z", "A"}
    after_b = run_command("recommend", tmp_path / "run", *(f"--history={item}" for item in "YZAB")).out.splitlines()
    assert [line.split()[0] for line in after_b[1:]] == ["C"]


ITEM_IDS = ["sku-9", "007", "0", "7", "NA", "null", "1234567890123456789", "1234567890123456788", "=1+1", "a,b"]
USER_IDS = ["10", "20", "010", "NA"]


def test_ids_come_back_as_given(run_command, write_file, tmp_path):
    rows = [
        {c.USER: int(user) if user == "10" else user, c.ITEM: ITEM_IDS[(3 * n + step) % 10], c.TIME: step}
        for n, user in enumerate(USER_IDS)
        for step in range(5)
    ]
    run = tmp_path / "run"
    assert (
        run_command("train", "mabsrec", "--events", write_file(to_json(rows), "e.jsonl"), "--out", run, *QUICK).code
        == 0
    )

    readers = {
        "r.parquet": lambda path: pq.read_table(path).to_pylist(),
        "r.csv": lambda path: csv.DictReader(path.read_text().replace("'=1+1", "=1+1").splitlines()),  # Escaped.
        "r.jsonl": lambda path: map(json.loads, path.read_text().splitlines()),
    }
    every_pair = sorted((user, item) for user in USER_IDS for item in ITEM_IDS)
    for name, read in readers.items():
        assert run_command("recommend", run, "-k", 50, "--keep-seen", "--out", tmp_path / name).code == 0
        assert sorted((row[c.USER], row[c.ITEM]) for row in read(tmp_path / name)) == every_pair
    shown = run_command("recommend", run, "--user", "010", "-k", 50, "--keep-seen").out.splitlines()[1:]
    assert sorted(tuple(line.split()[:2]) for line in shown) == [pair for pair in every_pair if pair[0] == "010"]

    model = distrec.load(run)
    by_text = model.recommend("10")
    assert model.recommend(10).equals(by_text)
    assert not any(by_text[c.COLD].to_pylist())
    assert set(by_text[c.ITEM].to_pylist()) == set(ITEM_IDS[5:])
    assert all(model.recommend(0)[c.COLD].to_pylist())
    by_history = model.recommend(history=["sku-9", "007", 0, 7, "NA"])
    assert by_history.drop_columns(c.USER).equals(by_text.drop_columns(c.USER))
