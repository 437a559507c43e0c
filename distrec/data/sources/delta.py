"""Delta tables. `deltalake` replays the log and decodes deletion vectors, and the tasks read the data files."""

import json
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple
from urllib.parse import unquote

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from deltalake import DeltaTable

from distrec.core import storage
from distrec.core.errors import InputError
from distrec.data.formats import columnar
from distrec.data.formats.base import ChunkLoader, RawChunk
from distrec.data.formats.nested import FieldPath
from distrec.data.schema.column_resolver import ColumnResolver
from distrec.data.sources.lakehouse import DataFile, LakehouseSource, TableSnapshot, find_time_column
from distrec.data.sources.listing import FileInfo

SUPPORTED_READER_FEATURES = {
    *("columnMapping", "deletionVectors", "timestampNtz", "typeWidening"),
    *("v2Checkpoint", "vacuumProtocolCheck", "variantType"),
}
# These commits rewrite or remove files and leave the rows unchanged.
MAINTENANCE_OPERATIONS = {"OPTIMIZE", "REORG", "VACUUM START", "VACUUM END", "SET TBLPROPERTIES"}


class _FileDetails(NamedTuple):
    partition_values: dict[str, Any]
    deleted_rows: np.ndarray | tuple[()]  # Row numbers in the file, from 1.


@dataclass(frozen=True)
class DeltaSource(LakehouseSource):
    # The path of each column in the data files, which differs from its name if the table has column mapping.
    physical_paths: dict[str, FieldPath] = field(repr=False)

    def read_data_file(
        self, data_file: DataFile, names: Sequence[str], row_offset: int, sample: bool
    ) -> Iterator[ChunkLoader]:
        paths = {name: self.physical_paths[name] for name in names}
        for first_row, batch in columnar.read_parquet(data_file.file, paths.values(), sample=sample):
            yield partial(_load_batch, data_file.details, paths, row_offset, first_row, batch)


def _load_batch(
    details: _FileDetails, paths: dict[str, FieldPath], row_offset: int, first_row: int, batch: pa.RecordBatch
) -> RawChunk:
    rows, columns = columnar.load_batch(paths, row_offset + first_row, batch)
    for name in paths.keys() & details.partition_values:
        columns[name] = pa.repeat(details.partition_values[name], len(rows))
    if not len(details.deleted_rows):
        return rows, columns
    is_kept = pa.array(np.isin(rows.to_numpy() - row_offset, details.deleted_rows, invert=True))
    return rows.filter(is_kept), {name: values.filter(is_kept) for name, values in columns.items()}


def _load_table(uri: str, version: int | None = None) -> DeltaTable:
    endpoint = os.environ.get("AWS_ENDPOINT_URL_S3") or os.environ.get("AWS_ENDPOINT_URL", "")
    options = {"endpoint": endpoint, "allow_http": "true"} if endpoint and not storage.is_local(uri) else {}
    return DeltaTable(uri, version, storage_options=options)


def get_current_version(uri: str) -> str:
    return str(_load_table(uri).version())


def _get_physical_path(data_type: Any, path: FieldPath) -> FieldPath:
    if not path:
        return ()
    while data_type["type"] == "array":
        data_type = data_type["elementType"]
    child = next(each for each in data_type["fields"] if each["name"] == path[0])
    name = child["metadata"].get("delta.columnMapping.physicalName", path[0])
    return name, *_get_physical_path(child["type"], path[1:])


def _resolve_path(root: str, path: str) -> str:
    path = unquote(path).replace("s3a://", storage.S3)
    return path.removeprefix("file://") if "://" in path else storage.join(root, path)


def _list_data_files(root: str, table: DeltaTable, time_column: str | None) -> Iterator[DataFile]:
    deleted_rows = {}
    if "deletionVectors" in (table.protocol().reader_features or ()):
        for batch in pa.RecordBatchReader.from_stream(table.deletion_vectors()):
            for path, is_kept in zip(batch["filepath"].to_pylist(), batch["selection_vector"], strict=True):
                mask = is_kept.values.to_numpy(zero_copy_only=False)
                deleted_rows[path.rpartition("/")[2]] = np.flatnonzero(~mask) + 1
    partition_columns = table.metadata().partition_columns
    actions = pa.table(table.get_add_actions(flatten=True))
    needed = {"path", "size_bytes", "modification_time", "num_records", f"min.{time_column}", f"max.{time_column}"}
    actions = actions.select([name for name in actions.column_names if name in needed or name.startswith("partition.")])
    for action in sorted(actions.to_pylist(), key=lambda action: (action["modification_time"], action["path"])):
        file = FileInfo(_resolve_path(root, action["path"]), action["size_bytes"])
        if (row_count := action.get("num_records")) is None:
            with columnar.open_parquet(file) as stream:
                row_count = pq.read_metadata(stream).num_rows
        values = {name: action[f"partition.{name}"] for name in partition_columns}
        low, high = (action.get(f"{bound}.{time_column}", values.get(time_column or "")) for bound in ("min", "max"))
        deleted = deleted_rows.pop(action["path"].rpartition("/")[2], ())
        yield DataFile(file, row_count, len(deleted), low, high, _FileDetails(values, deleted))
    if deleted_rows:
        raise InputError(f"{root} has a deletion vector for the unknown file {next(iter(deleted_rows))}")


def open_source(snapshot: TableSnapshot, resolver: ColumnResolver) -> DeltaSource:
    root, version = snapshot.name, int(snapshot.version)
    table = _load_table(root, version)
    if unsupported := set(table.protocol().reader_features or ()) - SUPPORTED_READER_FEATURES:
        raise InputError(
            f"{root} uses the Delta features {sorted(unsupported)}, which are not read: export it as Parquet"
        )
    schema = pa.schema(table.schema().to_arrow())
    names, paths = columnar.describe_schema(schema)
    physical_paths = dict(zip(names, paths, strict=True))
    if table.metadata().configuration.get("delta.columnMapping.mode", "none") != "none":
        delta_schema = json.loads(table.schema().to_json())
        physical_paths = {name: _get_physical_path(delta_schema, path) for name, path in physical_paths.items()}
    data_files = tuple(_list_data_files(root, table, find_time_column(schema, resolver)))
    operations = ((commit["version"], commit.get("operation")) for commit in table.history())
    for commit_version, operation in operations:
        if commit_version < version or (commit_version == version and operation not in MAINTENANCE_OPERATIONS):
            break
        version -= commit_version == version
    file = FileInfo(root, sum(data_file.file.size for data_file in data_files))
    return DeltaSource(file, names, paths, f"{table.metadata().id} {version}", data_files, physical_paths)
