"""A new version that has the current version's weights and users, with the item file's latest attributes."""

import pyarrow as pa
import pyarrow.compute as pc

from distrec.artifacts import model_artifact
from distrec.artifacts.model_artifact import AUDIT_FILE, CATALOG_FILE, MODEL_DIRECTORY
from distrec.artifacts.registry import ModelRegistry
from distrec.core import storage
from distrec.data.catalog import get_availability
from distrec.data.schema.columns import AVAILABLE, ITEM
from distrec.workflows.run_directory import CONFIG_FILE, METRICS_JSON_FILE, REPORT_FILE


def align_catalog(catalog: pa.Table, item_ids: pa.ChunkedArray) -> pa.Table:
    """Return the rows of `catalog` in the order of a model's `item_ids`. An item that it lacks is unavailable."""
    indices = pc.index_in(item_ids, catalog[ITEM])
    columns = {name: catalog[name].take(indices) for name in catalog.column_names} | {ITEM: item_ids}
    if indices.null_count:
        columns[AVAILABLE] = pa.array(get_availability(catalog)).take(indices).fill_null(False)
    return pa.table(columns)


def copy_version(registry: ModelRegistry, source_version: str, directory: str, catalog: pa.Table) -> None:
    """Copy the run of `source_version` to `directory`, with `catalog` in place of its own."""
    # The lock keeps `forget` from replacing a user shard during the copy.
    with registry.hold_update_lock():
        manifest = dict(registry.open_version(source_version).manifest)
        model_files = [manifest.get("files", {}).get(name, name) for name in manifest["parts"] if name != CATALOG_FILE]
        run_files = [CONFIG_FILE, METRICS_JSON_FILE, REPORT_FILE, AUDIT_FILE]
        for name in [f"{MODEL_DIRECTORY}/{file}" for file in model_files] + run_files:
            if (content := storage.read_if_exists(registry.get_version_path(source_version, name))) is not None:
                storage.write_bytes(storage.join(directory, name), content)
    model_directory = storage.join(directory, MODEL_DIRECTORY)
    checksums = manifest.pop("parts") | model_artifact.write_artifact(model_directory, CATALOG_FILE, catalog)
    del manifest["version"]
    # The remaining keys include `format`, so the copy is migrated on load as its source is.
    model_artifact.write_manifest(model_directory, manifest.pop("model"), checksums, **manifest)
