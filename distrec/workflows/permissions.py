"""File modes of local outputs that contain users' events. They are never more readable than the input."""

import contextlib
import os
import stat
from collections.abc import Iterable

from distrec.core import storage


def get_denied_permissions(input_uris: Iterable[str]) -> int:
    """Return the mode bits of the group, of others, or of both, if they may not read one of the local `input_uris`."""
    denied = 0
    for path in filter(storage.is_local, input_uris):
        mode = os.stat(path).st_mode
        denied |= (0 if mode & stat.S_IRGRP else stat.S_IRWXG) | (0 if mode & stat.S_IROTH else stat.S_IRWXO)
    return denied


def remove_permissions(uri: str, denied: int) -> None:
    """Clear the mode bits `denied` of a local `uri`, which is created as a directory if it does not exist."""
    if denied and storage.is_local(uri):
        # Only the owner can change a mode, and some mounted file systems have none.
        with contextlib.suppress(OSError):
            if not os.path.exists(uri):
                os.makedirs(uri)
            os.chmod(uri, os.stat(uri).st_mode & ~denied)
