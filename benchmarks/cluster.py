"""Do the jobs, on 2 workers from S3, give the local result? On one Ray node, and on three that share nothing but S3.

Each worker node gets a mount namespace, with its own Ray, home and temporary directories.
"""

import argparse
import contextlib
import os
import secrets
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import distrec
from distrec.config.resolve import parse_assignments
from distrec.core import storage
from distrec.runtime.ray.environment import LOOPBACK_ENVIRONMENT
from infra import services

# PyTorch's TCP store would ask DNS about the loopback address.
HOSTS = "127.0.0.1 localhost\n::ffff:127.0.0.1 localhost\n"
_MOUNT_NAMESPACE_SCRIPT = 'mount --bind "$0" /etc/hosts && mount -t tmpfs none "$HOME" && TMPDIR="$HOME" exec "$@"'


@contextlib.contextmanager
def start_cluster(node_count: int, scratch: Path) -> Iterator[Path]:
    (home := scratch / str(node_count)).mkdir()
    (scratch / "hosts").write_text(HOSTS)
    with contextlib.ExitStack() as stack:
        address = stack.enter_context(services.run_ray_head(home, 2 if node_count == 1 else 0))
        for node in range(1, node_count):
            unshare_command = [
                "unshare",
                "--map-root-user",
                "--mount",
                "sh",
                "-c",
                _MOUNT_NAMESPACE_SCRIPT,
                scratch / "hosts",
            ]
            command = [*unshare_command, sys.executable, Path(__file__).with_name("node.py"), address]
            stack.enter_context(services.run_ray_node(command, home, scratch / f"node-{node}.log"))
        yield home


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--events", type=Path, help="for MABSRec")
    parser.add_argument("--items", type=Path)
    parser.add_argument("--reviews", type=Path, help="for SCTD")
    parser.add_argument("--nodes", type=int, nargs="+", choices=(1, 3), default=(1, 3))
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE", help="for MABSRec")
    options, port = parser.parse_args(), services.find_free_port()
    os.environ.update(LOOPBACK_ENVIRONMENT | services.get_s3_environment(port), RAY_AUTH_TOKEN=secrets.token_hex(32))
    with tempfile.TemporaryDirectory(dir="/tmp") as scratch, services.run_minio(port, Path(scratch)):
        storage.get_filesystem("s3://").mkdir("s3://bench")
        jobs = []
        for model, metric, files, settings in (
            ("mabsrec", "ndcg@10", {"events": options.events, "items": options.items}, options.set),
            ("sctd", "mse", {"events": options.reviews}, []),
        ):
            if files["events"]:
                uris = {name: f"s3://bench/{model}/{file.name}" for name, file in files.items() if file}
                for name, uri in uris.items():
                    storage.write_bytes(uri, files[name].read_bytes())
                local = distrec.train(
                    model, **uris, out=f"{scratch}/{model}", set=parse_assignments(settings), quiet=True
                )
                print(f"{model}, local: test {metric} {local.metrics['test'][metric]:.4f}", flush=True)
                arguments = [f"--{name}={uri}" for name, uri in uris.items()]
                jobs.append((model, metric, arguments + [f"--set={each}" for each in ("workers=2", *settings)]))
        for nodes in options.nodes:
            with start_cluster(nodes, Path(scratch)) as home:
                for model, metric, arguments in jobs:
                    out, started = f"s3://bench/on-{nodes}/{model}", time.monotonic()
                    services.submit_ray_job(home, f"jobs/train_{model}.py", *arguments, f"--out={out}")
                    result, seconds = (
                        storage.read_json(f"{out}/metrics.json")["test"][metric],
                        time.monotonic() - started,
                    )
                    print(f"{model}, nodes={nodes}: test {metric} {result:.4f}, in {seconds:.0f} s", flush=True)


if __name__ == "__main__":
    main()
