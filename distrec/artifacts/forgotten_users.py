"""The set of users who were erased from a registry, as a reader sees it."""

import contextlib
import threading
import time
from typing import Any

import numpy as np

from distrec.core import arrays, storage

FORGOTTEN_DIRECTORY = "forgotten"
# A reader of an S3 registry checks for changes at most this often, and `forget` waits this long before it returns.
REFRESH_INTERVAL_SECONDS = 1.0
# A read waits this long for the check. During an outage of the store it goes on with the last known set.
REFRESH_TIMEOUT_SECONDS = 5.0


class ForgottenUsers:
    """The id hashes of a registry's forgotten users, which follow later calls of `forget`.

    Args:
        pointer_uri: The registry's pointer, which `forget` rewrites after it has added hashes. None for a model
            outside a registry, which has no forgotten users.

    Attributes:
        auto_refresh: Whether `get_hashes` checks for changes. A server turns it off, and polls with `refresh_hashes`.
    """

    def __init__(self, pointer_uri: str | None = None) -> None:
        self.pointer_uri = pointer_uri
        self.auto_refresh = True
        self._hashes = np.zeros(0, np.int64)
        self._loaded_files: frozenset[str] = frozenset()
        self._pointer_revision: object = None
        self._refresh_thread: threading.Thread | None = None
        self._refresh_started = time.monotonic()
        self._mutex = threading.Lock()
        self.refresh_hashes()

    def get_hashes(self) -> np.ndarray:
        """Return the sorted hashes, which include those of every `forget` that has returned."""
        if self.pointer_uri and self.auto_refresh:
            if storage.is_local(self.pointer_uri):
                self._try_refresh()
            else:
                self._refresh_with_timeout()
        return self._hashes

    def refresh_hashes(self) -> None:
        """Add the hashes that were stored since the last call. Hashes are never removed."""
        if self.pointer_uri is None:
            return
        with self._mutex:
            if (revision := storage.get_revision(self.pointer_uri)) == self._pointer_revision:
                return
            directory = storage.join(self.pointer_uri.rpartition("/")[0], FORGOTTEN_DIRECTORY)
            names = {name for name in storage.list_names(directory) if not name.startswith(".")} - self._loaded_files
            if names:
                added = (arrays.read_arrays(storage.join(directory, name))["hashes"] for name in names)
                self._hashes = np.unique(np.concatenate([self._hashes, *added]))
            self._loaded_files, self._pointer_revision = self._loaded_files | names, revision

    def _try_refresh(self) -> None:
        # A loaded model keeps working while its registry is unreadable.
        with contextlib.suppress(Exception):
            self.refresh_hashes()

    def _refresh_with_timeout(self) -> None:
        thread, now = self._refresh_thread, time.monotonic()
        if now - self._refresh_started >= REFRESH_INTERVAL_SECONDS and not (thread and thread.is_alive()):
            thread = threading.Thread(target=self._try_refresh, name="forgotten-users", daemon=True)
            thread.start()
            self._refresh_thread, self._refresh_started = thread, now
        if thread:
            thread.join(self._refresh_started + REFRESH_TIMEOUT_SECONDS - now)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_refresh_thread": None, "_mutex": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        # Monotonic times do not carry over to another host.
        vars(self).update(state, _mutex=threading.Lock(), _refresh_started=-float("inf"))
