"""A Ray head on this machine, for `ray job submit`."""

import contextlib
import os
import signal
import subprocess
import sys
import sysconfig
from pathlib import Path

import psutil

from distrec.runtime.ray.environment import LOOPBACK_ENVIRONMENT, create_daemon_home


def run_head(options: list[str]) -> int:
    """Run `ray start --head` with additional `options` until a termination signal arrives. Return the exit code."""
    ray_command = [sys.executable, "-m", "ray.scripts.scripts"]
    # `python` in a job's entrypoint must resolve to the interpreter that has distrec.
    path = os.pathsep.join([sysconfig.get_path("scripts"), os.environ.get("PATH", "")])
    environment = {**os.environ, **LOOPBACK_ENVIRONMENT, "PATH": path}
    if "RAY_AUTH_TOKEN" not in environment:
        # Writes Ray's default token file, which `ray job submit` reads. An existing token is kept.
        subprocess.run([*ray_command, "get-auth-token", "--generate"], env=environment, check=True, capture_output=True)
        environment.setdefault("RAY_AUTH_TOKEN_PATH", str(Path.home() / ".ray" / "auth_token"))
    with create_daemon_home() as home_variables:
        command = [*ray_command, "start", "--head", "--block", "--disable-usage-stats", *options]
        head = subprocess.Popen(command, env=environment | home_variables, start_new_session=True)
        received_signals = []

        def terminate_head(signal_number: int, _frame: object) -> None:
            received_signals.append(signal_number)
            head.terminate()

        for signal_number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            signal.signal(signal_number, terminate_head)
        exit_code = head.wait()
        _kill_session(head.pid)
    return 0 if received_signals else exit_code


def _kill_session(session_id: int) -> None:
    """Kill the processes in the head's POSIX session. A worker that hangs while exiting survives Ray's shutdown."""
    for pid in psutil.pids():
        with contextlib.suppress(OSError):
            if os.getsid(pid) == session_id:
                os.kill(pid, signal.SIGKILL)
