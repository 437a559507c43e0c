"""A run directory. Its files are written to a staging directory, and published when the run succeeds.

Publishing replaces only files that distrec wrote. The new model's files are moved in under unused names, and one
atomic write of the manifest then switches readers from the old model to the new one, locally and on S3 alike.
Before any of this, a journal in the staging directory lists the affected files, so that the next run can replace what
an interrupted publication left.
"""

import contextlib
import os
import posixpath
import re
import time
import uuid
from collections.abc import Iterator, Sequence

from distrec.artifacts.model_artifact import AUDIT_FILE, MANIFEST_FILE, MODEL_DIRECTORY
from distrec.core import locks, storage
from distrec.core.errors import InputError
from distrec.core.prometheus import METRICS_FILE
from distrec.workflows import output_files, permissions
from distrec.workflows.output_files import CONFIG_FILE

METRICS_JSON_FILE = "metrics.json"
REPORT_FILE = "report.html"
# The files beside `model/`, in the order of publication. `metrics.json` marks a finished run.
RUN_FILES = (AUDIT_FILE, METRICS_FILE, REPORT_FILE, CONFIG_FILE, METRICS_JSON_FILE)
_MANIFEST_PATH = f"{MODEL_DIRECTORY}/{MANIFEST_FILE}"
_STAGING_PREFIX = ".partial-"
_STAGING_NAME = re.compile(rf"{re.escape(_STAGING_PREFIX)}[0-9a-f]{{12}}")
_JOURNAL_FILE, _LOCK_FILE = "journal.json", "lock"


def resolve_output_directory(output_directory: str) -> str:
    return storage.resolve_uri(output_directory.replace("{time}", time.strftime("%Y%m%d-%H%M%S", time.gmtime())))


def get_default_cache_directory(output_directory: str) -> str:
    is_bucket = not storage.is_local(output_directory) and output_directory.count("/") == 2
    return storage.join(output_directory if is_bucket else posixpath.dirname(output_directory), ".distrec")


@contextlib.contextmanager
def stage_run_directory(output_directory: str, overwrite: bool, input_uris: Sequence[str] = ()) -> Iterator[str]:
    """Yield a hidden staging directory in `output_directory`, whose files are published if the block succeeds.

    Args:
        output_directory: The absolute URI of the run directory.
        overwrite: Whether a finished run may be replaced.
        input_uris: The run's inputs, none of which may be among the replaced files.

    Raises:
        InputError: If publishing would replace an input or a user's file, or if another process is writing there.
    """
    _list_replaceable_files(output_directory, overwrite, input_uris)
    existed = storage.exists(output_directory)
    staging = storage.join(output_directory, f"{_STAGING_PREFIX}{uuid.uuid4().hex[:12]}")
    try:
        # Creating the lock also makes an unwritable store fail before training.
        with locks.hold_lock(storage.join(staging, _LOCK_FILE)) as lock:
            abandoned = [uri for uri in _list_staging_directories(output_directory) if uri != staging]
            if any(locks.is_locked(storage.join(uri, _LOCK_FILE)) for uri in abandoned):
                raise InputError(f"another distrec process is writing to {output_directory}; wait, or change --out")
            yield staging
            lock.verify_ownership()
            _publish_run(staging, output_directory, _list_replaceable_files(output_directory, overwrite, input_uris))
    except BaseException:
        with contextlib.suppress(InputError, OSError):
            if not storage.exists(storage.join(staging, _JOURNAL_FILE)):
                storage.delete_path(staging)
            if not existed and storage.is_local(output_directory):
                os.rmdir(output_directory)
        raise
    for uri in (*abandoned, staging):
        storage.delete_path(uri)


def _list_replaceable_files(directory: str, overwrite: bool, input_uris: Sequence[str]) -> set[str]:
    """Return the relative paths of distrec's files in `directory`. Raise if a run cannot be published there."""
    if storage.is_local(directory) and os.path.isfile(directory):
        raise InputError(f"{directory} is a file; --out names a directory")
    names = storage.list_names(directory)
    if not names:
        return set()
    model_paths = _list_model_files(directory) if MODEL_DIRECTORY in names else set()
    existing = model_paths | {name for name in RUN_FILES if name in names}
    journaled = {
        path
        for name in filter(_STAGING_NAME.fullmatch, names)
        for path in output_files.read_json_object(storage.join(directory, name, _JOURNAL_FILE)).get("paths", ())
    }
    owned = existing and existing & (journaled | _list_recorded_files(directory))
    # A user's files may stay in a `model/` that distrec created, but a model is not written into a user's `model/`.
    foreign = existing - owned - (model_paths - {_MANIFEST_PATH} if model_paths & owned else set())
    if MODEL_DIRECTORY in names and os.path.isfile(storage.join(directory, MODEL_DIRECTORY)):
        foreign.add(MODEL_DIRECTORY)
    if foreign:
        raise InputError(f"{directory} has a {min(foreign)} that distrec did not write; choose another --out")
    for path in owned:
        output_files.check_not_input(storage.join(directory, path), input_uris)
    if not overwrite and (METRICS_JSON_FILE in owned or owned - journaled):
        content = "a finished run" if METRICS_JSON_FILE in owned else "a model"
        raise InputError(f"{directory} holds {content}; choose another --out, or pass --overwrite to replace it")
    return owned


def _list_recorded_files(directory: str) -> set[str]:
    """Return the relative paths that the `metrics.json` and the manifest in `directory` identify as distrec's."""
    paths = set()
    metrics = output_files.read_json_object(storage.join(directory, METRICS_JSON_FILE))
    if {"protocol", "entries", "seeds"} <= metrics.keys():
        paths |= {METRICS_JSON_FILE, REPORT_FILE}
    elif {"protocol", "model", "run"} <= metrics.keys():
        paths |= {METRICS_JSON_FILE, REPORT_FILE, CONFIG_FILE, METRICS_FILE}
        audit_uri = storage.join(directory, AUDIT_FILE)
        if storage.exists(audit_uri) and {"reason", "sentiment"} <= output_files.read_column_names(audit_uri):
            paths.add(AUDIT_FILE)
    manifest = output_files.read_json_object(storage.join(directory, _MANIFEST_PATH))
    if {"format", "model", "parts", "version"} <= manifest.keys():
        file_names = manifest.get("files", {})
        paths |= {_MANIFEST_PATH, *(f"{MODEL_DIRECTORY}/{file_names.get(name, name)}" for name in manifest["parts"])}
    return paths


def _publish_run(staging: str, directory: str, old_paths: set[str]) -> None:
    staged_names = storage.list_names(staging)
    targets = _plan_model_files(staging, directory) if MODEL_DIRECTORY in staged_names else {}
    targets |= {name: name for name in RUN_FILES if name in staged_names}
    storage.write_json(storage.join(staging, _JOURNAL_FILE), {"paths": sorted({*old_paths, *targets.values()})})
    storage.fsync_path(staging)
    # The files with users' events keep the access limits of the staging directory.
    denied = permissions.get_denied_permissions([staging])
    for name, parent in ((MODEL_DIRECTORY, directory), (AUDIT_FILE, staging)):
        if name in staged_names:
            permissions.remove_permissions(storage.join(parent, name), denied)

    def move_file(path: str) -> None:
        source, target = storage.join(staging, path), storage.join(directory, targets[path])
        filesystem = storage.get_filesystem(directory)
        with storage.translate_errors(target):
            # S3 has no rename. The sources are deleted later, in one request.
            (filesystem.mv if storage.is_local(directory) else filesystem.cp_file)(source, target)

    for path in targets.keys() - {_MANIFEST_PATH, *RUN_FILES}:
        move_file(path)
    storage.delete_path(storage.join(directory, METRICS_JSON_FILE))
    for path in (_MANIFEST_PATH, *RUN_FILES):
        if path in targets:
            move_file(path)
        elif path in old_paths - {METRICS_JSON_FILE}:
            storage.delete_path(storage.join(directory, path))
    for path in old_paths - {*targets.values(), _MANIFEST_PATH, *RUN_FILES}:
        storage.delete_path(storage.join(directory, path))


def _plan_model_files(staging: str, directory: str) -> dict[str, str]:
    """Return the target path of each staged model file, and record the changed names in the staged manifest.

    If a file's name is in use, its checksum is inserted, so an existing file can only be replaced by equal content.
    """
    manifest_uri = storage.join(staging, _MANIFEST_PATH)
    manifest, existing = storage.read_json(manifest_uri), _list_model_files(directory)
    targets, file_names = {_MANIFEST_PATH: _MANIFEST_PATH}, {}
    for name, checksum in manifest["parts"].items():
        path = targets[f"{MODEL_DIRECTORY}/{name}"] = f"{MODEL_DIRECTORY}/{name}"
        if path in existing:
            stem, extension = posixpath.splitext(name)
            file_names[name] = f"{stem}.{checksum[:12]}{extension}"
            targets[path] = f"{MODEL_DIRECTORY}/{file_names[name]}"
    if file_names:
        storage.write_json(manifest_uri, manifest | {"files": file_names})
    return targets


def _list_model_files(directory: str) -> set[str]:
    model_directory = storage.join(directory, MODEL_DIRECTORY)
    return {f"{MODEL_DIRECTORY}/{path}" for path in storage.list_modification_times(model_directory)}


def _list_staging_directories(directory: str) -> list[str]:
    return [storage.join(directory, name) for name in storage.list_names(directory) if _STAGING_NAME.fullmatch(name)]
