import gc
import os
import time

import numpy as np
import pyarrow as pa
import pytest
from botocore.exceptions import ConnectionClosedError

from distrec.artifacts import model_artifact
from distrec.core import storage
from distrec.core.errors import InputError
from distrec.data.schema import columns as c
from distrec.data.sources import compute_fingerprint
from distrec.data.writing import write_tables
from distrec.workflows import run_directory
from infra.services import find_free_port
from tests.reading.cases import EVENT_CASES
from tests.reading.support import build_log, build_plan, get_error_message, read_events


@pytest.mark.parametrize("name", ["spark-directory", "hive-partitions", "gzip", "zip", "json-lines", "utf-16"])
def test_a_directory_reads_as_it_does_on_disk(bucket, tmp_path, name):
    case = EVENT_CASES[name]
    for path, content in case.files.items():
        storage.write_bytes(f"{bucket}/log/{path}", content.encode() if isinstance(content, str) else content)
    storage.write_bytes(f"{bucket}/log-old/e.csv", b"not this")
    read = case.reading.read.model_dump()
    assert read_events(f"{bucket}/log/", **read) == read_events(case.write_input(tmp_path), **read)


def test_files_globs_and_fingerprints(bucket):
    for name in ("a.csv", "b.csv", "c.txt"):
        storage.write_bytes(f"{bucket}/{name}", build_log(c.ITEM, [name]).encode())
    assert read_events(f"{bucket}/*.csv")[c.ITEM] == ["a.csv", "b.csv"]
    assert read_events(bucket)[c.ITEM] == ["a.csv", "b.csv", "c.txt"]
    before = compute_fingerprint(build_plan(f"{bucket}/a.csv"))
    storage.write_bytes(f"{bucket}/a.csv", build_log(c.ITEM, ["a.csv"]).encode())
    assert compute_fingerprint(build_plan(f"{bucket}/a.csv")) == before
    storage.write_bytes(f"{bucket}/a.csv", build_log(c.ITEM, ["z.csv"]).encode())
    assert compute_fingerprint(build_plan(f"{bucket}/a.csv")) != before


@pytest.mark.parametrize("name", ["r.parquet", "r.csv", "r.jsonl"])
def test_results_appear_whole_or_not_at_all(bucket, name):
    table = pa.table({c.USER: ["007"], c.ITEM: ["i"]})

    def iter_failing_tables():
        yield table
        raise RuntimeError

    with pytest.raises(RuntimeError):
        write_tables(f"{bucket}/{name}", iter_failing_tables())
    gc.collect()
    assert not storage.exists(f"{bucket}/{name}")
    write_tables(f"{bucket}/{name}", [table, table])
    assert read_events(f"{bucket}/{name}")[c.USER] == ["007", "007"]


def test_a_failed_upload_in_parts_leaves_nothing(bucket):
    fs = storage.get_filesystem(bucket)
    with pytest.raises(RuntimeError), storage.open_atomic_writer(f"{bucket}/large") as file:
        file.write(np.zeros(file.blocksize + 1, np.uint8).data)
        assert fs.list_multipart_uploads(bucket.removeprefix(storage.S3))
        raise RuntimeError
    assert not fs.list_multipart_uploads(bucket.removeprefix(storage.S3))
    assert not storage.exists(f"{bucket}/large")


def test_an_upload_that_cannot_be_called_off_is_not_completed(bucket, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(RuntimeError), storage.open_atomic_writer(f"{bucket}/a") as file:
        patch.setattr(type(file), "discard", lambda _: 1 / 0)
        file.write(b"a part")
        raise RuntimeError
    del file
    gc.collect()
    assert not storage.exists(f"{bucket}/a")


def test_a_name_with_brackets_is_not_a_pattern(bucket):
    storage.write_bytes(f"{bucket}/run1/model/a", b"another run's")
    for name in ("a", "b"):
        with run_directory.stage_run_directory(f"{bucket}/run[1]", overwrite=True) as staging:
            storage.write_bytes(f"{staging}/model/{name}", b"content")
            model_artifact.write_manifest(f"{staging}/model", "popular", {name: "checksum"})
    expected = {"run1/model/a", "run[1]/model/b", "run[1]/model/manifest.json"}
    assert storage.list_modification_times(bucket).keys() == expected


def test_a_directory_is_deleted_in_batches_and_a_file_that_stays_is_an_error(bucket, monkeypatch):
    for name in ("a/1", "a/2", "a/b/3", "a-b"):
        storage.write_bytes(f"{bucket}/{name}", b"a")
    monkeypatch.setattr(storage, "KEYS_PER_DELETE", 2)
    storage.delete_path(f"{bucket}/a")
    assert storage.list_names(bucket) == ["a-b"]
    refused = {"Errors": [{"Key": "a-b", "Code": "AccessDenied"}]}
    monkeypatch.setattr(storage.get_filesystem(bucket), "call_s3", lambda *_, **__: refused)
    with pytest.raises(InputError, match=f"^{bucket}/a-b: .*AccessDenied"):
        storage.delete_path(f"{bucket}/a-b")


def test_a_directory_made_in_a_console_is_empty(bucket):
    storage.get_filesystem(bucket).call_s3("put_object", Bucket=bucket.removeprefix(storage.S3), Key="lists/")
    assert storage.list_names(bucket) == ["lists"]
    assert storage.list_names(f"{bucket}/lists") == []


def test_a_lost_connection_is_explained():
    with pytest.raises(InputError, match="stopped answering"), storage.translate_errors("s3://a/b"):
        raise ConnectionClosedError(endpoint_url="")


def test_a_local_path_that_cannot_be_looked_at_is_not_called_absent(tmp_path):
    with pytest.raises(InputError, match="too long"):
        storage.exists(str(tmp_path / ("a" * 300)))


def test_a_missing_bucket_or_key(bucket):
    assert get_error_message(f"{bucket}-x/events.csv") == f"{bucket}-x/events.csv: the bucket does not exist"
    assert get_error_message(f"{bucket}/events.csv") == f"{bucket}/events.csv: no such file or directory"
    for uri in ("s3://", "s3:///events.csv"):
        assert get_error_message(uri) == f"{uri} names no bucket"
    assert "not a valid bucket name" in get_error_message("s3://my bucket/events.csv")
    with pytest.raises(InputError, match="the bucket does not exist"):
        storage.write_bytes(f"{bucket}-x/a", b"a")


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"AWS_SECRET_ACCESS_KEY": "a-wrong-secret"}, "credentials"),
        ({"AWS_ACCESS_KEY_ID": "a-wrong-key"}, "credentials"),
        ({"AWS_ACCESS_KEY_ID": "", "AWS_SECRET_ACCESS_KEY": ""}, "no credentials were found"),
        ({"AWS_ENDPOINT_URL": f"http://127.0.0.1:{find_free_port()}"}, "cannot be reached"),
    ],
)
def test_a_store_that_refuses_is_explained_at_once_and_without_secrets(bucket, environment, changes, cause):
    for name, value in changes.items():
        environment.setenv(name, value)
    uri = f"{bucket}/events.csv"
    for attempt in (build_plan, storage.exists, lambda uri: storage.write_bytes(uri, b"a")):
        start = time.monotonic()
        with pytest.raises(InputError, match=f"^{uri}: .*{cause}") as caught:
            attempt(uri)
        assert time.monotonic() - start < 10
        for secret in filter(None, map(os.getenv, ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"))):
            assert secret not in str(caught.value)


def test_credentials_in_a_uri_are_rejected_and_not_repeated():
    message = get_error_message("s3://key:hunter2@bucket/events.csv")
    assert "cannot hold credentials" in message
    assert "hunter2" not in message
