"""Without an address, the Ray executor starts a private cluster that stays on loopback and compiles nothing."""

import json
import os
import shutil
import subprocess

import pyarrow.parquet as pq
import pytest

from distrec.runtime.ray.environment import LOOPBACK_ENVIRONMENT
from tests.cli.support import FAST_OPTIONS, spawn_cli
from tests.conftest import skip_outside_ci
from tests.next_item.support import generate_interactions

pytestmark = pytest.mark.ray

# The namespace has loopback only, so each attempt on any other address counts as OutNoRoutes.
NETWORK_NAMESPACE_COMMAND = [
    "unshare",
    "--net",
    "--map-root-user",
    "sh",
    "-c",
    'ip link set lo up; "$@" && cat /proc/net/snmp >snmp',
    "-",
]


def test_a_private_ray_stays_on_loopback_and_writes_nothing_to_the_home_directory(tmp_path):
    if not shutil.which("ip") or subprocess.run([*NETWORK_NAMESPACE_COMMAND, "true"], cwd=tmp_path).returncode:
        skip_outside_ci("network namespaces are not available")
    pq.write_table(generate_interactions(100)[0], tmp_path / "events.parquet")
    (home := tmp_path / "home").mkdir()
    environment = {
        name: value for name, value in os.environ.items() if name not in LOOPBACK_ENVIRONMENT and "RAY_" not in name
    }
    arguments = ["mabsrec", "--events", "events.parquet", "--out", "run", *FAST_OPTIONS, "--set", "rerank=false"]
    arguments += ["--set", "workers=2", "--set", "ray.zero=3"]
    result = spawn_cli(
        "train", *arguments, prefix=NETWORK_NAMESPACE_COMMAND, cwd=tmp_path, env=environment | {"HOME": str(home)}
    )

    assert result.code == 0, result.err
    assert json.loads((tmp_path / "run/metrics.json").read_text())["run"]["engine"] == "ray"
    names, values = (line.split() for line in (tmp_path / "snmp").read_text().splitlines()[:2])
    assert dict(zip(names, values, strict=True))["OutNoRoutes"] == "0"
    assert not [path for path in home.rglob("*") if path.is_file()]
    assert "WARNING" not in result.err + result.out
