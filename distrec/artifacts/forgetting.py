"""Erase users from a registry: from its versions, its batch recommendations and its prepared data."""

import contextlib
import time
import uuid

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from distrec.artifacts import batch_output, forgotten_users, model_artifact, retention
from distrec.artifacts.registry import ModelRegistry
from distrec.core import arrays, storage, telemetry
from distrec.core.errors import CorruptModelError
from distrec.data import ids
from distrec.data.schema.columns import USER
from distrec.data.schema.values import WHOLE_FLOAT

# Exists from the start of a `forget` until nothing in the registry holds a forgotten user.
PENDING_ERASURE_FILE = "pending_erasure.json"
# The arrays of a user shard that have one row per event, even where the shard has as many events as users.
_PER_EVENT_ARRAYS = ("items", "times", "types", "order_starts", "day_bias")


def forget_users(registry: ModelRegistry, users: pa.Array) -> int:
    """Erase `users`, and return how many of them were stored in any version. Idempotent.

    The files of a retraining run in progress are left to that run, which erases the users when it ends.
    """
    hashes = np.union1d(ids.hash_ids(users), _hash_integer_spellings(registry, users))
    if len(new_hashes := np.setdiff1d(hashes, registry.read_forgotten_hashes())):
        uri = registry.get_path(forgotten_users.FORGOTTEN_DIRECTORY, f"{uuid.uuid4().hex}.safetensors")
        arrays.write_arrays(uri, {"hashes": new_hashes})
        storage.fsync_path(uri)
    # A new pointer revision makes open readers load the hashes, and so treat these users as unknown.
    registry.update_pointer(lambda pointer: pointer)
    readers_refreshed_at = time.monotonic() + forgotten_users.REFRESH_INTERVAL_SECONDS
    with registry.hold_update_lock():
        storage.write_json(registry.get_path(PENDING_ERASURE_FILE), {"started": time.time()})
        with registry.try_run_lock() as run_lock:
            erased_hashes = _erase_from_registry(registry, is_run_active=run_lock is None)
    if run_lock is None:
        telemetry.log_message("A retraining run is in progress. It erases these users from its own files when it ends")
    if not storage.is_local(registry.uri):
        time.sleep(max(0, readers_refreshed_at - time.monotonic()))
    return len(erased_hashes.intersection(hashes.tolist()))


def complete_pending_erasure(registry: ModelRegistry) -> None:
    """Finish a `forget` that was killed or that overlapped a run. The caller holds both of the registry's locks."""
    if storage.exists(registry.get_path(PENDING_ERASURE_FILE)):
        _erase_from_registry(registry, is_run_active=False)


def _hash_integer_spellings(registry: ModelRegistry, users: pa.Array) -> np.ndarray:
    """Return the hash of `12381` for each id such as `12381.0`, unless that is a user of its own, as lookups do."""
    floats = users.filter(pc.match_substring_regex(users, WHOLE_FLOAT))
    if not len(floats):
        return np.zeros(0, np.int64)
    hashes = ids.hash_ids(floats)
    is_known = np.isin(hashes, registry.read_forgotten_hashes())
    with contextlib.suppress(CorruptModelError):
        if version := registry.read_pointer().version:
            model = registry.open_version(version)
            for name in _list_user_shards(model):
                is_known |= np.isin(hashes, model.read_arrays(name)["user.hash"])
    return ids.hash_ids(pc.replace_substring_regex(floats, WHOLE_FLOAT, r"\1"))[~is_known]


def _list_user_shards(model: model_artifact.ModelArtifact) -> list[str]:
    return [name for name in model.manifest["parts"] if name.startswith("users/")]


def _erase_from_registry(registry: ModelRegistry, is_run_active: bool) -> set[int]:
    """Erase all forgotten users, and return the hashes of those that a version contained."""
    hashes, erased_hashes = registry.read_forgotten_hashes(), set[int]()
    for version in registry.list_versions():
        if (record := registry.read_record(version)) or not is_run_active:
            has_model = bool(record and record["has_model"])
            erased_hashes.update(_erase_from_version(registry.get_version_path(version), has_model, hashes))
    # Servers load the rewritten shards, and so drop the erased users from memory.
    registry.update_pointer(lambda pointer: pointer)
    if not is_run_active:
        retention.delete_work(registry)
    for directory in batch_output.find_outputs(registry):
        batch_output.erase_users(directory, hashes)
        if not is_run_active:
            storage.delete_partial_files(directory)
    if not is_run_active:
        storage.delete_path(registry.get_path(PENDING_ERASURE_FILE))
    return erased_hashes


def _erase_from_version(directory: str, has_model: bool, hashes: np.ndarray) -> list[int]:
    storage.delete_partial_files(directory)
    try:
        if has_model:
            return _erase_from_model(directory, hashes)
    except CorruptModelError as error:
        telemetry.log_message(f"Deleting all users of {directory}, which can no longer be loaded: {error}")
    for name in (f"{model_artifact.MODEL_DIRECTORY}/users", model_artifact.AUDIT_FILE, ".dropped"):
        storage.delete_path(storage.join(directory, name))
    return []


def _erase_from_model(directory: str, hashes: np.ndarray) -> list[int]:
    model, erased_hashes = model_artifact.ModelArtifact.open(directory), []
    for name in _list_user_shards(model):
        shard = model.read_arrays(name)
        if (is_forgotten := np.isin(shard["user.hash"], hashes)).any():
            erased_hashes += shard["user.hash"][is_forgotten].tolist()
            model = model.replace_file(name, _select_users(shard, np.flatnonzero(~is_forgotten)))
    model.delete_unreferenced_files()
    if storage.exists(audit_uri := storage.join(directory, model_artifact.AUDIT_FILE)):
        table = storage.read_table(audit_uri)
        if (is_forgotten := np.isin(ids.hash_ids(table[USER]), hashes)).any():
            storage.write_table(audit_uri, table.filter(~is_forgotten))
    return erased_hashes


def _select_users(shard: arrays.NamedArrays, user_rows: np.ndarray) -> arrays.NamedArrays:
    """Select rows of a user shard. Apart from the ids and offsets, an array has one row per event or per user."""
    offsets = shard["offsets"]
    starts, ends = offsets[user_rows], offsets[user_rows + 1]
    event_rows = arrays.expand_ranges(starts, ends)[0]
    id_arrays = ids.to_arrays(ids.from_arrays(arrays.select_prefix("user", shard)).take(user_rows))
    selected = arrays.add_prefix("user", id_arrays) | {"offsets": arrays.lengths_to_offsets(ends - starts)}
    rows_by_length = {offsets[-1]: event_rows, len(offsets) - 1: user_rows}
    for name in shard.keys() - selected:
        selected[name] = shard[name][event_rows if name in _PER_EVENT_ARRAYS else rows_by_length[len(shard[name])]]
    return selected
