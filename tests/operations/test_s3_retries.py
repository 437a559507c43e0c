"""Transient S3 errors, injected by a proxy in front of MinIO."""

from types import SimpleNamespace

import pyarrow as pa
import pytest

import distrec
from distrec.artifacts.registry import ModelRegistry
from distrec.core import s3, storage
from distrec.core.errors import InputError
from tests.operations.support import get_small_log, run_retrain
from tests.operations.test_monitoring import read_final_metrics

TABLE = pa.table({"value": range(1000)})


@pytest.fixture(autouse=True)
def delays(monkeypatch):
    """The backoff delays so far. They advance a virtual clock instead of passing."""
    recorded = []

    async def record_delay(seconds):
        recorded.append(seconds)

    monkeypatch.setattr(s3, "asyncio", SimpleNamespace(sleep=record_delay))
    monkeypatch.setattr(s3, "time", SimpleNamespace(monotonic=lambda: sum(recorded)))
    return recorded


def check_exists(bucket):
    assert storage.exists(f"{bucket}/table.parquet")


def check_list(bucket):
    assert storage.list_names(bucket) == ["table.parquet"]


def check_read_bytes(bucket):
    assert storage.read_bytes(f"{bucket}/table.parquet") == storage.serialize_table(TABLE)


def check_read_with_pyarrow(bucket):
    assert storage.read_table(f"{bucket}/table.parquet") == TABLE


def check_write(bucket):
    storage.write_bytes(f"{bucket}/new", b"content")
    assert storage.read_bytes(f"{bucket}/new") == b"content"


def check_multipart_write(bucket):
    content = bytes(range(256)) * 24_000
    with storage.get_filesystem(bucket).open(f"{bucket}/new", "wb", block_size=5 << 20) as file:
        file.write(content)
    assert storage.read_bytes(f"{bucket}/new") == content


def check_compare_and_swap(bucket):
    assert storage.compare_and_swap(f"{bucket}/new", None, b"first")
    assert not storage.compare_and_swap(f"{bucket}/new", None, b"second")


def check_move(bucket):
    storage.move_path(f"{bucket}/table.parquet", f"{bucket}/moved")
    assert storage.list_names(bucket) == ["moved"]


def check_delete(bucket):
    storage.delete_path(f"{bucket}/table.parquet")
    assert not storage.list_names(bucket)


@pytest.mark.parametrize(
    ("check", "pattern", "action"),
    [
        (check_exists, "^HEAD", 503),
        (check_exists, "^HEAD", "reset"),
        (check_list, "list-type", 500),
        (check_list, "list-type", "truncate"),
        (check_read_bytes, "^GET", 502),
        (check_read_bytes, "^GET", "truncate"),
        (check_read_with_pyarrow, "^GET", 503),
        (check_read_with_pyarrow, "^GET", "truncate"),
        (check_write, "^PUT", 500),
        (check_write, "^PUT", "reset"),
        (check_multipart_write, "partNumber", 503),
        (check_compare_and_swap, "^PUT", "lose_response"),
        (check_move, "^PUT", 500),
        (check_delete, "delete", 503),
        (check_delete, "delete", "key_error"),
    ],
)
def test_a_transient_error_is_retried(proxy, bucket, check, pattern, action):
    storage.write_table(f"{bucket}/table.parquet", TABLE)
    fault = proxy.inject_fault(pattern, action, count=4)
    check(bucket)
    assert fault.hits == 4


@pytest.mark.parametrize(
    ("check", "pattern", "action", "cause"),
    [
        (check_exists, "^HEAD", 503, "HTTP status 503"),
        (check_write, "^PUT", 500, "HTTP status 500"),
        (check_read_with_pyarrow, "^GET", 500, "HTTP status 500"),
        (check_delete, "delete", "key_error", "InternalError"),
    ],
)
def test_retries_back_off_for_a_minute_and_then_name_the_cause(proxy, bucket, delays, check, pattern, action, cause):
    storage.write_table(f"{bucket}/table.parquet", TABLE)
    fault = proxy.inject_fault(pattern, action)
    with pytest.raises(InputError, match=f"^{bucket}/.*{cause}"):
        check(bucket)
    assert 60 <= sum(delays) <= 70
    assert delays[:6] == sorted(delays[:6])
    assert fault.hits == len(delays) + 1 < 25


@pytest.mark.parametrize("max_attempts", [1, 30])
@pytest.mark.parametrize(
    ("check", "pattern", "action"),
    [(check_write, "^PUT", 503), (check_read_with_pyarrow, "^GET", 500), (check_delete, "delete", "key_error")],
)
def test_aws_max_attempts_is_the_number_of_requests(proxy, bucket, monkeypatch, max_attempts, check, pattern, action):
    monkeypatch.setenv("AWS_MAX_ATTEMPTS", str(max_attempts))
    storage.write_table(f"{bucket}/table.parquet", TABLE)
    fault = proxy.inject_fault(pattern, action)
    with pytest.raises(InputError):
        check(bucket)
    assert fault.hits == max_attempts


def test_a_permanent_error_is_not_retried(proxy, bucket):
    fault = proxy.inject_fault("^PUT", 403)
    with pytest.raises(InputError, match="denied"):
        check_write(bucket)
    assert fault.hits == 1


def test_retraining_succeeds_through_errors_on_every_kind_of_request(proxy, bucket):
    storage.write_table(f"{bucket}/events.parquet", get_small_log(0))
    requests = [
        ("^HEAD", 503),
        ("^PUT", 500),
        ("list-type", 503),
        ("^GET.*events.parquet", 500),
        ("delete", "key_error"),
    ]
    faults = [proxy.inject_fault(pattern, action, count=5) for pattern, action in requests]
    assert run_retrain(f"{bucket}/registry", f"{bucket}/events.parquet", items=None).promoted
    assert [fault.hits for fault in faults] == [5] * len(faults)
    assert not storage.list_names(f"{bucket}/registry/work")


def test_a_failure_in_clean_up_leaves_the_version_promoted(proxy, bucket, capsys):
    fault = proxy.inject_fault("delete", "key_error")
    storage.write_table(f"{bucket}/events.parquet", get_small_log(0))
    result = distrec.retrain("pairs", f"{bucket}/events.parquet", registry=f"{bucket}/registry")
    assert result.promoted
    assert "Could not delete old versions" in capsys.readouterr().err
    assert ModelRegistry(f"{bucket}/registry").read_record("v1")["verdict"] == "passed"
    metrics = read_final_metrics(f"{bucket}/registry")
    assert [key for key in metrics if key[0] == "retrain_verdict"] == [("retrain_verdict", "passed")]
    assert ("retrain_success_timestamp_seconds",) in metrics

    fault.count = 0
    assert storage.list_names(f"{bucket}/registry/work")
    assert not distrec.retrain("pairs", f"{bucket}/events.parquet", registry=f"{bucket}/registry").changed
    assert not storage.list_names(f"{bucket}/registry/work")
