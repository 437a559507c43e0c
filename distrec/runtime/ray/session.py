"""The Ray connection and processes that consecutive executors share. Does not import Ray."""

import contextlib
from collections.abc import Iterator
from contextvars import ContextVar
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from distrec.runtime.ray.worker_group import WorkerGroup


@dataclass
class RaySession:
    """Each resource is started on first use, and released by `exit_stack`."""

    exit_stack: contextlib.ExitStack
    message_queue: Any = None
    worker_group: WorkerGroup | None = None

    def stop_worker_group(self) -> None:
        worker_group, self.worker_group = self.worker_group, None
        if worker_group:
            worker_group.stop()


_current_session: ContextVar[RaySession] = ContextVar("ray_session")


@contextlib.contextmanager
def share_ray_session() -> Iterator[RaySession]:
    """Keep whatever a Ray executor starts inside the context until the outermost such context ends."""
    if session := _current_session.get(None):
        yield session
        return
    with contextlib.ExitStack() as exit_stack, _current_session.set(session := RaySession(exit_stack)):
        yield session
