"""Exclusive locks between processes, at a local path or an `s3://` URI. A holder that is killed blocks nobody.

A local lock is an `flock`, which the kernel releases. On S3 it is a lease, which a thread of the holder renews. A lease
is taken over when its holder is a dead process on this host, or when it has not been renewed for the lease timeout.
That interval is measured on the contender's monotonic clock, so the hosts' clocks need not agree.
"""

import contextlib
import fcntl
import itertools
import json
import os
import socket
import threading
import time
import uuid
from collections.abc import Iterator
from typing import Any, Protocol

import psutil

from distrec.core import storage, telemetry
from distrec.core.errors import DistrecError

LEASE_TIMEOUT_SECONDS = 60.0
RENEWAL_INTERVAL_SECONDS = 10.0
POLL_INTERVAL_SECONDS = 0.2

# The tokens of the leases that this process holds.
_active_tokens: set[str] = set()


class LockLostError(DistrecError):
    """Another process took over a lease that this process did not renew in time."""


class Lock(Protocol):
    def try_acquire(self) -> bool:
        """Acquire the lock and return True, unless a live process holds it."""

    def verify_ownership(self) -> None:
        """Raise `LockLostError` if the lock was taken over. Call it before a write that the lock protects."""

    def release(self) -> None: ...


@contextlib.contextmanager
def try_lock(uri: str, delete_file: bool = False) -> Iterator[Lock | None]:
    """Hold the lock at `uri` for the block. Yields None if a live process holds it.

    With `delete_file`, the lock's file is deleted on release.
    """
    lock = _FileLock(uri) if storage.is_local(uri) else _S3Lease(uri)
    if not lock.try_acquire():
        yield None
        return
    try:
        yield lock
    finally:
        if delete_file:
            with contextlib.suppress(DistrecError):
                lock.verify_ownership()
                storage.delete_path(uri)
        lock.release()


@contextlib.contextmanager
def hold_lock(uri: str, delete_file: bool = False) -> Iterator[Lock]:
    """Wait for the lock at `uri`, and hold it for the block. Locks are not reentrant."""
    for attempt in itertools.count():
        with try_lock(uri, delete_file) as lock:
            if lock:
                yield lock
                return
        if attempt == 0:
            telemetry.log_message(f"Waiting for another distrec process to release {uri}")
        time.sleep(POLL_INTERVAL_SECONDS)


def is_locked(uri: str) -> bool:
    """Return whether a live process holds the lock at `uri`. The check acquires a free lock for a moment."""
    with try_lock(uri) as lock:
        return lock is None


class _FileLock:
    def __init__(self, path: str) -> None:
        self.path = path

    def try_acquire(self) -> bool:
        with storage.translate_errors(self.path), contextlib.ExitStack() as stack:
            self._file = stack.enter_context(storage.get_filesystem(self.path).open(self.path, "ab"))
            try:
                fcntl.flock(self._file.fileno(), fcntl.LOCK_EX | fcntl.LOCK_NB)
                # The previous holder may have deleted the file after this process opened it.
                if not os.path.samestat(os.fstat(self._file.fileno()), os.stat(self.path)):
                    return False
            except BlockingIOError, FileNotFoundError:
                return False
            stack.pop_all()
        return True

    def verify_ownership(self) -> None:
        """An `flock` is never taken over."""

    def release(self) -> None:
        # Closing alone would leave the lock with any forked child that shares the descriptor.
        fcntl.flock(self._file.fileno(), fcntl.LOCK_UN)
        self._file.close()


class _S3Lease:
    """A JSON object whose `holder` is null when it is free. Each write has a new `revision`."""

    def __init__(self, uri: str) -> None:
        self.uri = uri
        self._token = uuid.uuid4().hex
        process = psutil.Process()
        self._holder = {
            "token": self._token,
            "host": _get_host_id(),
            "pid": process.pid,
            "started": process.create_time(),
        }
        self._released = threading.Event()
        self._write_mutex = threading.Lock()

    def try_acquire(self) -> bool:
        stored = storage.read_if_exists(self.uri)
        started, is_logged = time.monotonic(), False
        while (holder := _decode_holder(stored)) and (status := _get_process_status(holder)) != psutil.STATUS_DEAD:
            # A suspended process does not renew its lease, but still uses what the lock protects.
            if status in (psutil.STATUS_STOPPED, psutil.STATUS_TRACING_STOP):
                return False
            if (elapsed := time.monotonic() - started) > LEASE_TIMEOUT_SECONDS:
                break
            if elapsed > 2 * RENEWAL_INTERVAL_SECONDS and not is_logged:
                telemetry.log_message(f"Waiting up to {LEASE_TIMEOUT_SECONDS:.0f} s for the lease {self.uri} to expire")
                is_logged = True
            time.sleep(POLL_INTERVAL_SECONDS)
            previous, stored = stored, storage.read_if_exists(self.uri)
            if stored != previous and _decode_holder(stored):
                return False
        _active_tokens.add(self._token)
        is_acquired = False
        try:
            is_acquired = storage.compare_and_swap(self.uri, stored, _encode_lease(self._holder))
        finally:
            if not is_acquired:
                _active_tokens.discard(self._token)
        if is_acquired:
            threading.Thread(target=self._renew_periodically, name="lease-renewal", daemon=True).start()
        return is_acquired

    def verify_ownership(self) -> None:
        if not self._write_if_owned(self._holder):
            raise LockLostError(
                f"{self.uri}: another process took over the lock, "
                f"because this one did not renew it for {LEASE_TIMEOUT_SECONDS:.0f} s"
            )

    def release(self) -> None:
        self._released.set()
        try:
            # A lease that cannot be released expires.
            with contextlib.suppress(Exception):
                self._write_if_owned(None)
        finally:
            _active_tokens.discard(self._token)

    def _renew_periodically(self) -> None:
        while not self._released.wait(RENEWAL_INTERVAL_SECONDS):
            with contextlib.suppress(Exception):
                self._write_if_owned(self._holder)

    def _write_if_owned(self, holder: dict[str, Any] | None) -> bool:
        with self._write_mutex:
            while _decode_holder(stored := storage.read_if_exists(self.uri)) == self._holder:
                if storage.compare_and_swap(self.uri, stored, _encode_lease(holder)):
                    return True
        return False


def _encode_lease(holder: dict[str, Any] | None) -> bytes:
    return json.dumps({"holder": holder, "revision": uuid.uuid4().hex}).encode()


def _decode_holder(stored: bytes | None) -> dict[str, Any] | None:
    return json.loads(stored)["holder"] if stored else None


def _get_host_id() -> str:
    """Return a string that two processes share only if they see the same process ids."""
    namespace = "/proc/self/ns/pid"
    return f"{socket.gethostname()} {psutil.boot_time()} {os.readlink(namespace) if os.path.islink(namespace) else ''}"


def _get_process_status(holder: dict[str, Any]) -> str | None:
    """Return the psutil status of a lease's holder, or None if it cannot be determined from this host."""
    if holder["host"] != _get_host_id():
        return None
    if holder["pid"] == os.getpid() and holder["token"] not in _active_tokens:
        return psutil.STATUS_DEAD
    try:
        process = psutil.Process(holder["pid"])
        is_dead = process.create_time() != holder["started"] or process.status() == psutil.STATUS_ZOMBIE
        return psutil.STATUS_DEAD if is_dead else process.status()
    except psutil.NoSuchProcess:
        return psutil.STATUS_DEAD
    except psutil.AccessDenied:
        return None
