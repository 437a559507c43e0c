"""MinIO, Prometheus and a Ray head as child processes on loopback, for `make stack`, the tests and the benchmarks."""

import contextlib
import json
import os
import shutil
import socket
import subprocess
import sys
import time
import urllib.request
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent


def find_free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def find_program(name: str) -> str | None:
    """Search the directory that `make tools` installs to, and then PATH."""
    return shutil.which(name, path=f"{ROOT}/.tools/bin{os.pathsep}{os.environ['PATH']}")


def get_s3_environment(port: int, secret: str = "distrec-test-secret") -> dict[str, str]:
    return {
        "AWS_ENDPOINT_URL": f"http://127.0.0.1:{port}",
        "AWS_ACCESS_KEY_ID": "distrec-test",
        "AWS_SECRET_ACCESS_KEY": secret,
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_EC2_METADATA_DISABLED": "true",
    }


def is_responding(url: str) -> bool:
    with contextlib.suppress(OSError), urllib.request.urlopen(url):
        return True
    return False


@contextlib.contextmanager
def run_process(
    command: Sequence[object], environment: dict[str, str], log_path: Path, is_ready: Callable[[], bool]
) -> Iterator[None]:
    with log_path.open("w") as output:
        process = subprocess.Popen(list(map(str, command)), cwd=ROOT, env=environment, stdout=output, stderr=output)
    try:
        deadline = time.monotonic() + 180
        while not is_ready():
            if process.poll() is not None or time.monotonic() > deadline:
                raise RuntimeError(f"{command[0]} did not start: {log_path.read_text()}")
            time.sleep(0.1)
        yield
    finally:
        process.terminate()
        process.wait()


def run_minio(port: int, home: Path) -> contextlib.AbstractContextManager[None]:
    """Run MinIO with the AWS credentials in the environment as its root user."""
    keys, environment = os.environ, {"HOME": str(home), "MINIO_UPDATE": "off", "MINIO_BROWSER": "off"}
    environment |= {"MINIO_ROOT_USER": keys["AWS_ACCESS_KEY_ID"], "MINIO_ROOT_PASSWORD": keys["AWS_SECRET_ACCESS_KEY"]}
    command = [find_program("minio"), "server", "--quiet", "--address", f"127.0.0.1:{port}", home / "data"]
    return run_process(
        command, environment, home / "minio.log", lambda: is_responding(f"http://127.0.0.1:{port}/minio/health/cluster")
    )


def run_prometheus(
    port: int, home: Path, token: str, server_port: int, job_port: int
) -> contextlib.AbstractContextManager[None]:
    """Run Prometheus with the config in infra/prometheus, scraping `server_port` and `job_port`."""
    source = ROOT / "infra" / "prometheus"
    config = (
        (source / "prometheus.yml").read_text().replace(':8000"', f':{server_port}"').replace(':9108"', f':{job_port}"')
    )
    (home / "prometheus.yml").write_text(config)
    shutil.copyfile(source / "alerts.yaml", home / "alerts.yaml")
    (home / "token").touch(0o600)
    (home / "token").write_text(token)
    options = [f"--config.file={home}/prometheus.yml", f"--storage.tsdb.path={home}/series"]
    command = [find_program("prometheus"), *options, f"--web.listen-address=127.0.0.1:{port}"]
    return run_process(command, {}, home / "prometheus.log", lambda: is_responding(f"http://127.0.0.1:{port}/-/ready"))


def run_ray_node(command: Sequence[object], home: Path, log_path: Path) -> contextlib.AbstractContextManager[None]:
    environment = os.environ | dict.fromkeys(("HOME", "RAY_TMPDIR"), str(home)) | {"PYTHONPATH": str(ROOT)}
    return run_process(command, environment, log_path, lambda: "Ray runtime started" in log_path.read_text())


@contextlib.contextmanager
def run_ray_head(home: Path, cpu_count: int) -> Iterator[str]:
    """Run `distrec head` and yield its address. `home` must be a short path, because it contains Unix sockets."""
    port = find_free_port()
    options = [f"--num-cpus={cpu_count}", f"--port={port}", f"--dashboard-port={find_free_port()}"]
    options.append(f"--dashboard-agent-listen-port={find_free_port()}")
    with run_ray_node([sys.executable, "-m", "distrec", "head", *options], home, home / "head.log"):
        yield f"127.0.0.1:{port}"


def submit_ray_job(home: Path, *command: object, variables: dict[str, str] | None = None) -> str:
    """Run `ray job submit -- python COMMAND` against the head started in `home`, and return its output."""
    options = [f"--runtime-env-json={json.dumps({'env_vars': variables})}"] if variables else []
    result = subprocess.run(
        [Path(sys.executable).with_name("ray"), "job", "submit", *options, "--", "python", *map(str, command)],
        cwd=ROOT,
        env=os.environ | dict.fromkeys(("HOME", "RAY_TMPDIR"), str(home)),
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )
    if result.returncode:
        raise RuntimeError(result.stdout)
    return result.stdout
