import os
import subprocess
import sys
from importlib import metadata

import pytest
import torch

from distrec.core import storage


def parse_statuses(out):
    return {line.split()[1]: line.split()[0] for line in out.splitlines() if line.startswith(("ok", "FAIL"))}


def test_a_working_installation_passes_and_leaves_nothing(run_command, bucket, tmp_path):
    code, out, _ = run_command("doctor", "--store", f"{bucket}/runs", "--store", tmp_path / "new/runs")
    assert parse_statuses(out) == dict.fromkeys(("versions", "devices", "numba", "ray", "deepspeed", "store"), "ok")
    assert code == 0
    assert f"torch {metadata.version('torch')}" in out
    assert not storage.get_filesystem(bucket).find(bucket)
    assert not list(tmp_path.iterdir())


def test_no_store_is_tried_unless_it_is_named(run_command, monkeypatch):
    monkeypatch.setattr(storage, "get_filesystem", pytest.fail)
    code, out, _ = run_command("doctor")
    assert (code, "store" in parse_statuses(out)) == (0, False)


def test_each_store_that_fails_has_its_cause(run_command, bucket, environment, write_file):
    code, out, _ = run_command("doctor", "--store", f"{bucket}-x", "--store", write_file(""))
    assert code == 2
    assert "the bucket does not exist" in out
    assert "is a file, not a directory" in out


def test_wrong_credentials_are_not_shown(run_command, bucket, environment):
    environment.setenv("AWS_SECRET_ACCESS_KEY", "a-wrong-secret")
    code, out, err = run_command("doctor", "--store", bucket)
    assert (code, parse_statuses(out)["store"]) == (2, "FAIL")
    assert "credentials" in out
    assert "a-wrong-secret" not in out + err


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine without a GPU")
def test_a_requested_gpu_that_is_missing(run_command):
    code, out, _ = run_command("doctor", "--set", "device=cuda")
    assert (code, parse_statuses(out)["devices"]) == (1, "FAIL")
    assert "--set device=cpu" in out


def test_a_broken_library_and_an_old_one_hide_nothing_else(write_file, tmp_path):
    write_file("raise ImportError('libtorch_cpu.so is missing')", "torch/__init__.py")
    write_file("Name: ray\nVersion: 2.9.0\n", "ray-2.9.0.dist-info/METADATA")
    ended = subprocess.run(
        [sys.executable, "-m", "distrec", "doctor"],
        env=os.environ | {"PYTHONPATH": str(tmp_path)},
        capture_output=True,
        text=True,
    )
    assert (ended.returncode, ended.stderr) == (1, "")
    found = parse_statuses(ended.stdout)
    assert (found["versions"], found["devices"], found["numba"]) == ("FAIL", "FAIL", "ok")
    for part in ("ray is 2.9.0", "pip install 'ray[", "libtorch_cpu.so is missing", "--force-reinstall torch=="):
        assert part in ended.stdout
