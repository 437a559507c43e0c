"""Checks that a command's output neither changes an input nor replaces a file that distrec did not write."""

import contextlib
import csv
import fnmatch
import json
import os
import posixpath
import re
from collections.abc import Callable, Iterable
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from distrec.config.resolve import flatten_settings, read_config_file
from distrec.config.run import Config
from distrec.core import storage
from distrec.core.errors import InputError
from distrec.data.schema.columns import COLD, ITEM, PREDICTION, RANK, SCORE

CONFIG_FILE = "config.yaml"
_INPUT_SETTINGS = ("data.events", "data.items", "split.test_file", "propensity.sample")
# CSV and JSON Lines have no metadata, so a result is recognized by containing one of these sets of columns.
_RESULT_COLUMNS = ({ITEM, RANK, SCORE}, {ITEM, PREDICTION, COLD})
_WRITER_METADATA = {b"writer": b"distrec"}
_HEAD_BYTES = 65_536


def check_not_input(uri: str, input_uris: Iterable[str | None]) -> None:
    """Raise if a file at `uri` is read as one of `input_uris`, which may be files, directories or globs."""
    path = _resolve_links(uri)
    for input_uri in filter(None, input_uris):
        pattern = _resolve_links(input_uri)
        # The reader skips hidden names under a directory.
        relative_path = path.removeprefix(pattern)
        is_under_input = path.startswith(f"{pattern}/") and not re.search(r"/[._]", relative_path)
        if path == pattern or is_under_input or _matches_glob(path, pattern):
            relation = "is" if path == pattern else "is in"
            raise InputError(f"{uri} {relation} the input {input_uri}, which distrec never writes to; change --out")


def check_replaceable(uri: str, is_own_output: Callable[[str], bool]) -> None:
    """Raise if `uri` is a non-empty file for which `is_own_output` is false."""
    uri = storage.resolve_uri(uri)
    if storage.exists(uri) and read_head(uri) and not is_own_output(uri):
        raise InputError(f"{uri} exists and is not an earlier output of this command; move it, or change --out")


def list_config_inputs(config: Config) -> list[str]:
    """Return the URIs of all input files that `config` names."""
    settings = dict(flatten_settings(config.model_dump()))
    return [settings[key] for key in _INPUT_SETTINGS if settings[key]]


def list_training_inputs(model_directory: str) -> list[str]:
    """Return the inputs recorded in the config of the run that contains `model_directory`, if there is one."""
    with contextlib.suppress(InputError):
        settings = read_config_file(storage.join(posixpath.dirname(model_directory), CONFIG_FILE))
        return [settings[key] for key in _INPUT_SETTINGS if isinstance(settings.get(key), str)]
    return []


def mark_as_output(table: pa.Table) -> pa.Table:
    """Add the Parquet metadata that `is_marked_output` tests, for an output whose columns resemble an input's."""
    return table.replace_schema_metadata((table.schema.metadata or {}) | _WRITER_METADATA)


def is_marked_output(uri: str) -> bool:
    return _WRITER_METADATA.items() <= (_read_parquet_schema(uri).metadata or {}).items()


def is_result_table(uri: str) -> bool:
    """Return whether `uri` holds recommendations or predictions."""
    column_names = read_column_names(uri)
    return any(columns <= column_names for columns in _RESULT_COLUMNS)


def is_report(uri: str) -> bool:
    return b"<title>distrec: " in read_head(uri)


def read_column_names(uri: str) -> set[str]:
    """Return the columns of a file in the format that its extension selects, or none if it has another format."""
    extension = posixpath.splitext(uri)[1].lower()
    if extension == ".parquet":
        return set(_read_parquet_schema(uri).names)
    with contextlib.suppress(ValueError, TypeError, csv.Error):
        first_line = read_head(uri).partition(b"\n")[0].decode()
        return set(next(csv.reader([first_line])) if extension == ".csv" else json.loads(first_line))
    return set()


def read_json_object(uri: str) -> dict[str, Any]:
    """Return the JSON object at `uri`, or an empty one if the file is absent or has other content."""
    with contextlib.suppress(ValueError):
        content = json.loads(storage.read_if_exists(uri) or b"")
        return content if isinstance(content, dict) else {}
    return {}


def read_head(uri: str) -> bytes:
    with storage.translate_errors(uri), storage.get_filesystem(uri).open(uri, cache_type="none") as file:
        return file.read(_HEAD_BYTES)


def _read_parquet_schema(uri: str) -> pa.Schema:
    with storage.translate_errors(uri), storage.get_filesystem(uri).open(uri) as file:
        try:
            return pq.read_schema(file)
        except pa.ArrowInvalid:
            return pa.schema([])


def _resolve_links(uri: str) -> str:
    uri = storage.resolve_uri(uri)
    return os.path.realpath(uri) if storage.is_local(uri) else uri


def _matches_glob(path: str, pattern: str) -> bool:
    return fnmatch.fnmatchcase(path, pattern) and ("**" in pattern or path.count("/") == pattern.count("/"))
