"""Model specs, and the configs that are resolved from them."""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import httpx
import pytest
import yaml

import distrec
from benchmarks.load import run_server
from distrec.config.resolve import flatten_settings, resolve_config
from distrec.config.search_space import parse_search_space
from distrec.config.variants import expand_variants
from distrec.core.errors import InputError
from distrec.runtime.ray.cluster import connect_to_ray
from distrec.tasks import model_registry
from distrec.tasks.model_registry import ModelSpec, get_model_spec, register_model
from distrec.tasks.next_item.model_specs import NEXT_ITEM_TASK
from tests.conftest import ROOT


@pytest.mark.parametrize("model", ["mabsrec", "sctd"])
def test_a_config_written_by_the_first_release_keeps_its_values(model):
    path = ROOT / f"tests/stored/configs/0.1.0-{model}.yaml"
    expected = dict(flatten_settings(yaml.safe_load(path.read_text())))
    actual = dict(flatten_settings(resolve_config(model, path).model_dump(mode="json")))
    assert {key: actual[key] for key in expected} == expected


def test_resolving_a_config_does_not_import_torch():
    code = (
        "import sys; from distrec.config.resolve import resolve_config; "
        "resolve_config('mabsrec'); resolve_config('sctd'); print({'torch', 'numba', 'ray'} & sys.modules.keys())"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"


@pytest.fixture
def install_package(tmp_path, monkeypatch):
    """Returns a function that installs `external_model.py` with an entry point, for this process and its children."""
    site_directory = tmp_path / "site-packages"
    site_directory.mkdir()
    shutil.copy(Path(__file__).with_name("external_model.py"), site_directory)
    monkeypatch.syspath_prepend(site_directory)
    monkeypatch.setenv("PYTHONPATH", str(site_directory), prepend=os.pathsep)
    monkeypatch.setattr(model_registry, "_registered_specs", {})

    def write_distribution(entry_point, name="external"):
        metadata_directory = site_directory / f"{name}-1.0.dist-info"
        metadata_directory.mkdir()
        (metadata_directory / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {name}\nVersion: 1.0\n")
        (metadata_directory / "entry_points.txt").write_text(f"[distrec.models]\n{entry_point}\n")
        return metadata_directory

    yield write_distribution
    sys.modules.pop("external_model", None)


def test_a_model_from_another_package_is_trained_and_served(install_package, cli, data, tmp_path):
    metadata_directory, out = install_package("last-item = external_model:SPEC"), tmp_path / "run"
    result = cli("train", "last-item", *data, "--set", "epochs=6", "--out", out)
    assert result.code == 0, result.err
    metrics = json.loads((out / "metrics.json").read_text())
    chance_recall = 10 / metrics["data"]["items"]
    assert metrics["test"]["recall@10"] > 5 * chance_recall
    assert yaml.safe_load((out / "config.yaml").read_text())["network"]["width"] == 24
    assert expand_variants(["last-item"], ablations=True) == ["last-item", "last-item:narrow"]
    assert parse_search_space("last-item", [], {}) == {"network.width": ["8", "16"]}

    with run_server(str(out)) as (_, port):
        response = httpx.post(f"http://127.0.0.1:{port}/v1/recommend", json={"user_id": "user-3"}).json()
    expected = distrec.load(out).recommend("user-3")["item_id"].to_pylist()
    assert [item["item_id"] for item in response["items"]] == expected

    shutil.rmtree(metadata_directory)
    model_registry._registered_specs.clear()
    assert "install the package that provides it" in cli("recommend", out).err


@pytest.mark.parametrize(
    ("entry_points", "message"),
    [
        (["mine = absent:SPEC"], "cannot be loaded: No module named 'absent'"),
        (["mine = external_model:SPEC"], "must refer to a ModelSpec named 'mine'"),
        (["mine = a:SPEC", "mine = b:SPEC"], "several packages declare the model 'mine'"),
        (["mines = absent:SPEC"], "Did you mean 'mines'?"),
    ],
)
def test_an_invalid_entry_point_affects_only_its_own_model(install_package, entry_points, message):
    for index, entry_point in enumerate(entry_points):
        install_package(entry_point, f"package{index}")
    with pytest.raises(InputError, match=re.escape(message)):
        resolve_config("mine")
    assert resolve_config("sasrec").model == "sasrec"


@pytest.mark.parametrize(("name", "message"), [("sasrec", "a built-in model"), ("a:b", "invalid model name")])
def test_a_reserved_or_invalid_name_is_not_registered(name, message):
    with pytest.raises(InputError, match=message):
        register_model(ModelSpec(name, NEXT_ITEM_TASK))


@pytest.mark.ray
def test_a_model_registered_on_the_driver_is_found_in_ray_workers(ray_cluster, monkeypatch):
    monkeypatch.setattr(model_registry, "_registered_specs", {})
    register_model(ModelSpec("doubler", NEXT_ITEM_TASK, factory=lambda value: 2 * value))
    with connect_to_ray(resolve_config("doubler"), [], []) as executor:
        assert list(executor.map_tasks(lambda value: get_model_spec("doubler").create_model(value), [21])) == [42]
