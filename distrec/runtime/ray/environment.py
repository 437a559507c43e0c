"""Environment variables that confine a Ray cluster started by distrec to loopback. Does not import Ray."""

import contextlib
import os
import sys
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path

# Ray's daemons get a temporary HOME. This variable holds the user's home directory, for tasks to restore.
USER_HOME_VARIABLE = "DISTREC_HOME"

LOOPBACK_ENVIRONMENT = {
    # Makes the node's address 127.0.0.1. Otherwise Ray looks up the route to a public address.
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    "RAY_USAGE_STATS_ENABLED": "0",
    # A head posts one report even with usage statistics disabled. An invalid URL prevents that.
    "RAY_USAGE_STATS_REPORT_URL": "disabled",
    "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
    "NCCL_SOCKET_IFNAME": "lo",
    # Starting a Python worker costs more than most stages do, so idle ones are kept.
    "RAY_idle_worker_killing_time_threshold_ms": "600000",
    "RAY_GRACEFUL_SHUTDOWN_DRAIN_TIMEOUT_S": "0",
    # One machine is never preempted, and the watcher is an additional process.
    "RAY_TRAIN_ENABLE_PREEMPTION_WATCHER": "0",
    "RAY_TRAIN_HEALTH_CHECK_INTERVAL_S": "0.5",
}


@contextlib.contextmanager
def create_daemon_home() -> Iterator[dict[str, str]]:
    """Yield the environment variables that give Ray's daemons a temporary home directory.

    A head queries three cloud metadata services, unless its home directory has a `ray_bootstrap_config.yaml`.
    """
    # Ray's Unix sockets may be created here, and their path length is limited.
    with tempfile.TemporaryDirectory(
        prefix="distrec-", dir=os.environ.get("RAY_TMPDIR", "/tmp"), ignore_cleanup_errors=True
    ) as home:
        Path(home, "ray_bootstrap_config.yaml").write_text("{}\n")
        yield {"HOME": home, USER_HOME_VARIABLE: str(Path.home())}


def restore_home() -> None:
    """In a Ray worker process, reset HOME to the user's home directory, which has their credentials and caches."""
    if USER_HOME_VARIABLE in os.environ:
        os.environ["HOME"] = os.environ[USER_HOME_VARIABLE]


@contextlib.contextmanager
def override_environment(values: Mapping[str, str]) -> Iterator[None]:
    previous_values = {name: os.environ.get(name) for name in values}
    os.environ.update(values)
    try:
        yield
    finally:
        for name, value in previous_values.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value
