"""MinIO, Prometheus, a Ray head and the server on loopback, until Ctrl-C. Only these processes are ever stopped."""

import argparse
import contextlib
import os
import secrets
import shlex
import signal
import socket
import sys
import tempfile
from pathlib import Path

from distrec.core import storage
from distrec.runtime.ray.environment import LOOPBACK_ENVIRONMENT
from infra import services

REGISTRY = "s3://distrec/registry"
PORTS = {"s3": 9000, "prometheus": 9090, "server": 8000, "job": 9108}


def start_services(stack: contextlib.ExitStack, home: Path, ports: dict[str, int]) -> None:
    home.mkdir(0o700, parents=True, exist_ok=True)
    ray_home = stack.enter_context(tempfile.TemporaryDirectory(dir="/tmp", ignore_cleanup_errors=True))
    token = secrets.token_hex(16)
    variables = services.get_s3_environment(ports["s3"], secrets.token_hex(16))
    variables |= {"DISTREC_TOKEN": token, "RAY_AUTH_TOKEN": secrets.token_hex(32), "RAY_TMPDIR": ray_home}
    os.environ.update(LOOPBACK_ENVIRONMENT | variables)

    stack.enter_context(services.run_minio(ports["s3"], home))
    storage.get_filesystem(REGISTRY).makedirs("s3://distrec", exist_ok=True)
    stack.enter_context(services.run_prometheus(ports["prometheus"], home, token, ports["server"], ports["job"]))
    serve = [sys.executable, "-m", "distrec", "serve", REGISTRY, "--wait", "--drain=0", f"--port={ports['server']}"]
    health = f"http://127.0.0.1:{ports['server']}/healthz"
    stack.enter_context(
        services.run_process(serve, dict(os.environ), home / "server.log", lambda: services.is_responding(health))
    )
    stack.enter_context(services.run_ray_head(Path(ray_home), os.process_cpu_count() or 1))
    (home / "env").touch(0o600)
    (home / "env").write_text("".join(f"export {name}={shlex.quote(value)}\n" for name, value in variables.items()))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--home", type=Path, default=Path("runs/stack"), help="for MinIO and Prometheus data")
    for name, port in PORTS.items():
        parser.add_argument(f"--{name}-port", type=int, default=port, dest=name)
    options = parser.parse_args()
    ports, home = {name: getattr(options, name) for name in PORTS}, options.home.resolve()
    for name, port in ports.items():
        try:
            socket.create_server(("127.0.0.1", port)).close()
        except OSError:
            sys.exit(f"port {port} is in use; choose another with ARGS=--{name}-port=N")

    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with contextlib.suppress(KeyboardInterrupt), contextlib.ExitStack() as stack:
        start_services(stack, home, ports)
        print(
            f"Prometheus is on http://127.0.0.1:{ports['prometheus']}, and the server on port {ports['server']}.\n"
            f"In another terminal, with .venv active:\n\n  . {shlex.quote(str(home / 'env'))}\n"
            f"  ray job submit -- python jobs/retrain.py mabsrec --registry {REGISTRY} "
            f"--set monitoring.port={ports['job']}\n\nCtrl-C stops them.",
            flush=True,
        )
        while True:
            signal.pause()


if __name__ == "__main__":
    main()
