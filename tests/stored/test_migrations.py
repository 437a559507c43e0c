"""The migration framework, on a stored model of format 1."""

import json
import shutil

import numpy as np
import pyarrow as pa
import pytest

from distrec.artifacts import forgetting
from distrec.artifacts.migrations import Migration, migrate_artifact
from distrec.artifacts.model_artifact import FORMAT_VERSION, write_manifest
from distrec.artifacts.registry import ModelRegistry, open_model
from distrec.core.errors import InputError
from tests.stored.test_formats import FORMAT_1_DIRECTORY

SHARD = "users/00000.safetensors"
MIGRATIONS = [
    Migration(1, "manifest.json", lambda manifest, _: manifest | {"fill": 7}),
    Migration(1, "users/*", lambda shard, model: shard | {"new": np.full(len(shard["items"]), model.manifest["fill"])}),
    Migration(1, "users/*", lambda shard, _: shard | {"new": shard["new"] + 1}),
    Migration(1, "catalogue.parquet", lambda table, _: table.append_column("new", pa.nulls(len(table)))),
]


@pytest.fixture
def uri(tmp_path):
    return str(shutil.copytree(FORMAT_1_DIRECTORY / "mabsrec", tmp_path / "registry"))


def test_migrations_apply_in_order_and_only_once(uri):
    stored = open_model(uri)
    migrated = migrate_artifact(migrate_artifact(stored, MIGRATIONS), MIGRATIONS)
    assert (stored.manifest["format"], migrated.manifest["format"]) == (1, FORMAT_VERSION)
    assert set(migrated.read_arrays(SHARD)["new"]) == {8}
    assert migrated.read_table("catalogue.parquet").column_names.count("new") == 1
    assert "new" not in stored.read_arrays(SHARD) | migrated.read_arrays("weights.safetensors")
    assert migrated.has_same_files(stored)


def test_forget_keeps_the_stored_format(uri):
    migrated = migrate_artifact(open_model(uri), MIGRATIONS)
    event_count = len(migrated.read_arrays(SHARD)["items"])
    user = json.loads((FORMAT_1_DIRECTORY / "mabsrec.json").read_text())["user_id"][0]
    assert forgetting.forget_users(ModelRegistry(uri), pa.array([user])) == 1
    assert open_model(uri).manifest["format"] == 1
    shard = migrated.read_arrays(SHARD)
    assert len(shard["new"]) == len(shard["items"]) < event_count


def test_the_current_format_is_written_and_a_newer_one_is_refused(tmp_path):
    write_manifest(str(tmp_path), "pairs", {})
    model = open_model(str(tmp_path))
    assert model.manifest["format"] == 2
    assert migrate_artifact(model, MIGRATIONS) is model
    (tmp_path / "manifest.json").write_text(json.dumps(model.manifest | {"format": 3}))
    with pytest.raises(InputError, match="has format 3, and this distrec reads formats 1 to 2; upgrade distrec"):
        open_model(str(tmp_path))
