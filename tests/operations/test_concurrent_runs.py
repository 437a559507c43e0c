"""Locks, and two `retrain` runs on one registry."""

import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from distrec.artifacts import retention
from distrec.artifacts.registry import ModelRegistry
from distrec.core import locks, storage
from distrec.core.errors import DistrecError
from distrec.workflows import candidate
from tests.operations.support import retrain_small
from tests.operations.test_monitoring import read_final_metrics

HOLD_LOCK = """
import sys
from distrec.core import locks

with locks.hold_lock(sys.argv[1]):
    print(flush=True)
    sys.stdin.read()
"""


@pytest.fixture(autouse=True)
def short_intervals(monkeypatch):
    monkeypatch.setattr(locks, "RENEWAL_INTERVAL_SECONDS", 0.3)
    monkeypatch.setattr(locks, "POLL_INTERVAL_SECONDS", 0.05)


def write_remote_lease(uri):
    """Store the lease of a process on another host, which does not renew it."""
    holder = {"token": "remote", "host": "another host", "pid": 1, "started": 0}
    storage.write_json(uri, {"holder": holder, "revision": "1"})


def test_a_lock_excludes_other_holders(root):
    storage.write_json(f"{root}/counter", 0)

    def increment_counter(_):
        with locks.hold_lock(f"{root}/lock"):
            storage.write_json(f"{root}/counter", storage.read_json(f"{root}/counter") + 1)

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(increment_counter, range(12)))
    assert storage.read_json(f"{root}/counter") == 12


def test_a_suspended_holder_keeps_its_lock_and_a_killed_one_loses_it(root, monkeypatch):
    command = [sys.executable, "-c", HOLD_LOCK, f"{root}/lock"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as holder:
        try:
            assert holder.stdout.readline()
            holder.send_signal(signal.SIGSTOP)
            monkeypatch.setattr(locks, "LEASE_TIMEOUT_SECONDS", 1)
            assert locks.is_locked(f"{root}/lock")
        finally:
            holder.kill()
    # Waiting for the lease to expire would raise a TypeError.
    monkeypatch.setattr(locks, "LEASE_TIMEOUT_SECONDS", None)
    assert not locks.is_locked(f"{root}/lock")


def test_a_lease_from_another_host_holds_while_it_is_renewed_and_then_expires(bucket, monkeypatch):
    with locks.hold_lock(f"{bucket}/lock"):
        monkeypatch.setattr(locks, "_get_host_id", lambda: "another host")
        assert locks.is_locked(f"{bucket}/lock")
    monkeypatch.undo()
    monkeypatch.setattr(locks, "LEASE_TIMEOUT_SECONDS", 0.3)
    write_remote_lease(f"{bucket}/registry/.run.lock")
    assert retrain_small(bucket, 0, registry__lists=None).promoted


def test_a_second_run_ends_with_a_message_and_changes_nothing(root, monkeypatch):
    registry, create_version = ModelRegistry(f"{root}/registry"), candidate.Candidate.create_version

    def train_and_start_second_run(*arguments):
        result = create_version(*arguments)
        work_files = storage.list_modification_times(registry.get_path("work"))
        with pytest.raises(DistrecError, match="another retraining run is in progress"):
            retrain_small(root, 1)
        assert storage.list_modification_times(registry.get_path("work")) == work_files != {}
        assert not read_final_metrics(registry.uri)
        return result

    # However long the first run has lasted.
    monkeypatch.setattr(retention, "CLAIM_TIMEOUT_SECONDS", 0)
    monkeypatch.setattr(candidate.Candidate, "create_version", train_and_start_second_run)
    assert retrain_small(root, 0, registry__lists=None).promoted
    assert registry.list_versions() == ["v1"]


def test_a_run_that_lost_its_lease_records_and_deletes_nothing(bucket, monkeypatch):
    registry, create_version = ModelRegistry(f"{bucket}/registry"), candidate.Candidate.create_version
    other_work = registry.get_path("work", "0" * 32, "file")

    def train_and_lose_lease(*arguments):
        write_remote_lease(registry.get_path(".run.lock"))
        storage.write_bytes(other_work, b"in use")
        return create_version(*arguments)

    monkeypatch.setattr(candidate.Candidate, "create_version", train_and_lose_lease)
    with pytest.raises(locks.LockLostError, match="took over the lock"):
        retrain_small(bucket, 0)
    assert (registry.read_records(), registry.read_pointer().version) == ([], None)
    assert storage.exists(other_work)
    assert storage.read_json(registry.get_path(".run.lock"))["holder"]["token"] == "remote"
