"""Each way to install, in a new environment: a wheel, a git URL, and the Dockerfiles' steps. No image is built."""

import json
import os
import re
import shutil
import subprocess
import sys

import httpx
import pytest

from infra import services
from tests.conftest import ROOT

pytestmark = pytest.mark.installs


@pytest.fixture(scope="module")
def bin_directory(tmp_path_factory):
    """One environment serves the wheel and the git URL, as PyTorch takes minutes to install."""
    subprocess.run([sys.executable, "-m", "venv", directory := tmp_path_factory.mktemp("python")], check=True)
    return directory / "bin"


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_an_install_trains_and_recommends_from_an_empty_directory(bin_directory, source, tmp_path, tmp_path_factory):
    """It installs the last commit, with the newest libraries that it allows."""
    environment = {name: value for name, value in os.environ.items() if not re.match("RAY_|PYTHON|OMP_", name)}

    def run_program(program, *arguments):
        command = [bin_directory / program, *arguments]
        result = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
        assert result.returncode == 0, result.stderr
        assert program == "pip" or "warn" not in (result.stdout + result.stderr).lower()
        return result.stdout

    requirement = f"git+file://{ROOT}"
    if source == "wheel":
        run_program("pip", "wheel", "--no-deps", "--wheel-dir", built := tmp_path_factory.mktemp("wheel"), requirement)
        [requirement] = built.glob("distrec-*.whl")
    run_program("pip", "uninstall", "--yes", "distrec")
    run_program("pip", "install", requirement)

    run_program("distrec", "simulate", "--out", "log", "--users", "200", "--items", "100", "--ratings", "4000")
    for model in ("mabsrec", "sctd"):
        for executor in ("local", "ray"):
            out, settings = f"{model}-{executor}", [f"--set=engine={executor}", "--set=epochs=2"]
            run_program("distrec", "train", model, "--events", "log/events.parquet", "--out", out, *settings)
            assert json.loads((tmp_path / out / "metrics.json").read_text())["run"]["engine"] == executor
            assert "<svg" in (tmp_path / out / "report.html").read_text()
            assert run_program("distrec", "recommend", out, "--user", "user-1", "-k", "3").count("user-1") == 3


def install_from_dockerfile(name, directory):
    for included_path in re.findall(r"^!(.+)", (ROOT / ".dockerignore").read_text(), re.MULTILINE):
        (target := directory / "app" / included_path).parent.mkdir(parents=True, exist_ok=True)
        (shutil.copytree if (ROOT / included_path).is_dir() else shutil.copy)(ROOT / included_path, target)
    subprocess.run([sys.executable, "-m", "venv", directory / "python"], check=True)
    [step] = re.findall(r"^RUN (infra/.+)", (ROOT / f"infra/{name}.Dockerfile").read_text(), re.MULTILINE)
    path = f"{directory}/python/bin{os.pathsep}{os.environ['PATH']}"
    subprocess.run(step.split(), cwd=directory / "app", env=os.environ | {"PATH": path}, check=True)
    shutil.rmtree(directory / "app")
    return directory / "python/bin"


def test_the_training_image_trains_the_demo_and_the_serving_image_responds_without_ray(tmp_path):
    subprocess.run(
        [install_from_dockerfile("training", tmp_path / "training") / "distrec", "demo"], cwd=tmp_path, check=True
    )
    bin_directory, port = install_from_dockerfile("serving", tmp_path / "serving"), services.find_free_port()
    assert not re.search(
        r"(?m)^(ray|deepspeed)==", subprocess.check_output([bin_directory / "pip", "freeze"], text=True)
    )
    for model in ("mabsrec", "sctd"):
        serve, url = (
            [bin_directory / "distrec", "serve", tmp_path / "runs/demo" / model, f"--port={port}"],
            f"http://127.0.0.1:{port}",
        )
        with services.run_process(serve, {}, tmp_path / "log", lambda url=url: services.is_responding(f"{url}/readyz")):
            assert len(httpx.post(f"{url}/v1/recommend", json={"user_id": "user-1"}).json()["items"]) == 10
