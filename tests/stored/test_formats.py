"""Registries stored by an earlier release load, and return their stored recommendations.

`format-1/` has a registry of each kind, made from generated data. Never regenerate it: add a directory per format.
"""

import json
import shutil
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest

import distrec
from distrec.artifacts.registry import ModelRegistry
from distrec.workflows import promotion

FORMAT_1_DIRECTORY = Path(__file__).parent / "format-1"


@pytest.mark.parametrize("name", ["mabsrec", "sctd"])
def test_a_registry_of_format_1_returns_its_stored_recommendations(name, tmp_path):
    uri = shutil.copytree(FORMAT_1_DIRECTORY / name, tmp_path / name)
    expected = pa.Table.from_pydict(json.loads((FORMAT_1_DIRECTORY / f"{name}.json").read_text()))
    model = distrec.load(uri)
    recommendations = model.recommend(expected["user_id"].unique(), k=3)
    assert recommendations["item_id"] == expected["item_id"]
    np.testing.assert_allclose(recommendations["score"], expected["score"], atol=1e-3)
    assert promotion.describe_versions(ModelRegistry.open(str(uri)))["current"] == model.version == "v1"
    promotion.promote_version(ModelRegistry.open(str(uri)), "v1")
