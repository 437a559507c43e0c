"""Batch recommendations on disk: a directory of Parquet files with a success marker.

With `registry.lists`, a registry has one such directory for each version, named after it. The marker holds the digest
of the model that the files came from, because version names repeat when a registry is created again.
"""

import contextlib
import json
import re
from collections.abc import Iterator
from typing import Any

import numpy as np
import pyarrow.compute as pc
import yaml

from distrec.artifacts.model_artifact import ModelArtifact
from distrec.artifacts.registry import VERSION_PATTERN, ModelRegistry
from distrec.core import storage, telemetry
from distrec.data import ids
from distrec.data.schema.columns import USER

SUCCESS_MARKER = "_SUCCESS"
OUTPUT_FILE_PATTERN = re.compile(r"lists-\d+-\d+\.parquet")
# In a registry: every `registry.lists` that it has written to.
LOCATIONS_FILE = "list_locations.json"


def read_marker(directory: str) -> dict[str, Any] | None:
    """Return the content of the success marker, or None if there is none or another tool wrote it."""
    with contextlib.suppress(ValueError):
        marker = json.loads(storage.read_if_exists(storage.join(directory, SUCCESS_MARKER)) or b"")
        if isinstance(marker, dict) and "model_version" in marker:
            return marker
    return None


def delete_output(directory: str) -> None:
    """Delete the marker and then the Parquet files. Other files in `directory` are left alone."""
    names = storage.list_names(directory)
    if SUCCESS_MARKER in names and read_marker(directory):
        storage.delete_path(storage.join(directory, SUCCESS_MARKER))
    for name in filter(OUTPUT_FILE_PATTERN.fullmatch, names):
        storage.delete_path(storage.join(directory, name))
    storage.delete_partial_files(directory)


def register_location(registry: ModelRegistry, location: str) -> None:
    """Record `location` before anything is written there, so that `forget` and retention find it."""
    if location not in (locations := _read_locations(registry)):
        storage.write_json(registry.get_path(LOCATIONS_FILE), [*locations, location])
        storage.fsync_path(registry.get_path(LOCATIONS_FILE))


def prune_outputs(registry: ModelRegistry, current_location: str | None) -> None:
    """Delete the outputs whose model is not in `registry`. The caller holds both of the registry's locks.

    Args:
        registry: The registry whose outputs to prune.
        current_location: The present `registry.lists`. In any other location, only outputs that name this registry
            are deleted, because another registry may have taken the location over.
    """
    for location in {*_read_locations(registry), *filter(None, [current_location])}:
        for version, directory in _list_outputs(location):
            marker = read_marker(directory) or {}
            is_own = marker.get("model_uri", "").startswith(registry.get_version_path(version, ""))
            if not (is_own or location == current_location) or marker.get("model_version", version) != version:
                continue
            model = ModelArtifact.find(registry.get_version_path(version)) if registry.read_record(version) else None
            if model is None or marker.get("model_digest", model.digest) != model.digest:
                delete_output(directory)
                storage.delete_empty_directory(directory)


def find_outputs(registry: ModelRegistry) -> Iterator[str]:
    """Yield the directory of every output, complete or not, in the locations that `registry` has written to."""
    for location in sorted({*_read_locations(registry), *_read_configured_locations(registry)}):
        if not storage.exists(location):
            telemetry.log_message(f"The lists directory {location} does not exist here, so it is skipped")
        for _, directory in _list_outputs(location):
            yield directory


def erase_users(directory: str, hashes: np.ndarray) -> None:
    """Remove the rows of the users with the id `hashes`, file by file, and update the marker's counts."""
    marker, user_count, row_count = read_marker(directory), 0, 0
    for name in filter(OUTPUT_FILE_PATTERN.fullmatch, storage.list_names(directory)):
        uri = storage.join(directory, name)
        users = storage.read_table(uri, [USER])[USER]
        if (is_forgotten := np.isin(ids.hash_ids(users), hashes)).any():
            storage.write_table(uri, storage.read_table(uri).filter(~is_forgotten))
            storage.fsync_path(uri)
            users = users.filter(~is_forgotten)
        user_count, row_count = user_count + pc.count_distinct(users).as_py(), row_count + len(users)
    if marker and marker["rows"] != row_count:
        storage.write_json(storage.join(directory, SUCCESS_MARKER), marker | {"users": user_count, "rows": row_count})


def _list_outputs(location: str) -> list[tuple[str, str]]:
    versions = filter(VERSION_PATTERN.fullmatch, storage.list_names(location))
    return [(version, storage.join(location, version)) for version in versions]


def _read_locations(registry: ModelRegistry) -> list[str]:
    return json.loads(storage.read_if_exists(registry.get_path(LOCATIONS_FILE)) or b"[]")


def _read_configured_locations(registry: ModelRegistry) -> Iterator[str]:
    """Yield `registry.lists` of each version's config, which is the only record of it that release 0.1.0 kept."""
    for version in registry.list_versions():
        stored = storage.read_if_exists(registry.get_version_path(version, "config.yaml"))
        if stored and (location := yaml.safe_load(stored).get("registry", {}).get("lists")):
            yield storage.resolve_uri(location)
