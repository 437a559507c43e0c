"""Join a Ray cluster, or start a private one."""

import contextlib
import logging
import os
import secrets
from collections.abc import Iterator
from typing import TYPE_CHECKING

from distrec.config.run import Config
from distrec.core import storage, telemetry
from distrec.core.errors import InputError
from distrec.runtime.ray.environment import LOOPBACK_ENVIRONMENT, create_daemon_home, override_environment
from distrec.runtime.ray.session import RaySession, share_ray_session
from distrec.tasks.model_registry import find_registered_spec

if TYPE_CHECKING:
    from distrec.runtime.ray.train import RayExecutor


@contextlib.contextmanager
def connect_to_ray(config: Config, input_uris: list[str], output_uris: list[str]) -> Iterator[RayExecutor]:
    """Yield an executor whose tasks can read the files `input_uris` and write to the directories `output_uris`."""
    with share_ray_session() as session:
        _ensure_connected(config, session)
        from distrec.runtime.ray.monitor import start_monitor
        from distrec.runtime.ray.train import RayExecutor

        for uri in output_uris:
            _check_output_is_persistent(uri)
        with start_monitor(session, input_uris, output_uris, find_registered_spec(config.model)) as monitor:
            yield RayExecutor(config, monitor, session)


def _ensure_connected(config: Config, session: RaySession) -> None:
    """Connect to Ray until the session ends. An existing connection is reused and left open."""
    import ray

    if ray.is_initialized():
        return
    with telemetry.track_progress("Starting Ray"):
        if address := config.ray.address or os.environ.get("RAY_ADDRESS"):
            _join_cluster(address)
        else:
            session.exit_stack.enter_context(_start_private_cluster())
    session.exit_stack.callback(ray.shutdown)


def _join_cluster(address: str) -> None:
    import ray

    try:
        ray.init(address, log_to_driver=False, logging_level=logging.ERROR)
    except (ConnectionError, ValueError, ray.exceptions.AuthenticationError) as error:
        raise InputError(f"cannot join the Ray cluster at {address}: {str(error).splitlines()[0]}") from None


@contextlib.contextmanager
def _start_private_cluster() -> Iterator[None]:
    import ray
    from ray._private import ray_constants

    # Ray reads the environment variable for this constant on import, which may have happened before this call.
    ray_constants.ENABLE_RAY_CLUSTER = False
    token = {} if "RAY_AUTH_TOKEN" in os.environ else {"RAY_AUTH_TOKEN": _PRIVATE_CLUSTER_TOKEN}
    with create_daemon_home() as home_variables, override_environment(LOOPBACK_ENVIRONMENT | token):
        with override_environment(home_variables):
            ray.init(
                "local",
                include_dashboard=False,
                log_to_driver=False,
                logging_level=logging.ERROR,
                _temp_dir=home_variables["HOME"],
            )
        yield


# Ray keeps the first token that a process loads, so every private cluster of this process has the same.
_PRIVATE_CLUSTER_TOKEN = secrets.token_hex(32)


def _check_output_is_persistent(uri: str) -> None:
    """A job's `--working-dir` is unpacked in Ray's session directory, and deleted when the job ends."""
    import ray

    node = ray._private.worker.global_worker.node
    if storage.is_local(uri) and node is not None:
        session_directory = os.path.realpath(node.get_session_dir_path())
        if os.path.realpath(uri).startswith(session_directory + os.sep):
            raise InputError(
                f"{uri} is in a directory that Ray deletes after the job; give --out an absolute path or an s3:// URI"
            )
