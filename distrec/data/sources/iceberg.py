"""Iceberg tables. `pyiceberg` plans the scan on the driver, and applies deletes and schema evolution in the tasks."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import pyarrow as pa
from pyiceberg.catalog import load_catalog
from pyiceberg.conversions import from_bytes
from pyiceberg.expressions import AlwaysTrue
from pyiceberg.io import PY_IO_IMPL, FileIO, load_file_io
from pyiceberg.io.pyarrow import ArrowScan
from pyiceberg.schema import prune_columns
from pyiceberg.table import FileScanTask, StaticTable, Table
from pyiceberg.table.metadata import TableMetadata
from pyiceberg.table.snapshots import Operation
from pyiceberg.types import PrimitiveType

from distrec.core import storage
from distrec.core.errors import InputError
from distrec.data.formats import columnar
from distrec.data.formats.base import ChunkLoader
from distrec.data.schema.column_resolver import ColumnResolver
from distrec.data.sources.lakehouse import (
    DataFile,
    LakehouseSource,
    TableSnapshot,
    describe_error,
    find_time_column,
    list_metadata_files,
    translate_table_errors,
)
from distrec.data.sources.listing import FileInfo

# s3fs finds credentials and the endpoint as it does for every other input.
S3_PROPERTIES = {PY_IO_IMPL: "pyiceberg.io.fsspec.FsspecFileIO"}


def _get_io_properties(location: str) -> dict[str, str]:
    return S3_PROPERTIES if location.startswith("s3") else {}


@dataclass(frozen=True)
class IcebergSource(LakehouseSource):
    metadata: TableMetadata = field(repr=False)
    io: FileIO = field(repr=False)

    def read_data_file(
        self, data_file: DataFile, names: Sequence[str], row_offset: int, sample: bool
    ) -> Iterator[ChunkLoader]:
        paths, schema = self.get_paths(names), self.metadata.schema()
        projection = prune_columns(schema, {schema.find_field(path[0]).field_id for path in paths.values()})
        limit = columnar.SAMPLE_ROWS if sample else None
        with translate_table_errors(self.file.path, "iceberg"):
            scan = ArrowScan(self.metadata, self.io, projection, AlwaysTrue(), limit=limit)
            for first_row, batch in columnar.slice_batches(row_offset + 1, scan.to_record_batches([data_file.details])):
                yield partial(columnar.load_batch, paths, first_row, batch)


def _load_from_catalog(uri: str) -> Table:
    catalog, _, identifier = uri.removeprefix(storage.ICEBERG).partition("/")
    if "." not in identifier:
        raise InputError(f"{uri}: expected {storage.ICEBERG}CATALOG/NAMESPACE.TABLE")
    try:
        return load_catalog(catalog).load_table(identifier)
    except Exception as error:
        raise InputError(
            f"{uri} cannot be loaded ({describe_error(error)}). Check the table's name, "
            f"and the catalog {catalog!r} in .pyiceberg.yaml or PYICEBERG_CATALOG__{catalog.upper()}__URI"
        ) from None


def get_current_version(uri: str) -> str:
    """Return the location of the table's current metadata file."""
    if uri.startswith(storage.ICEBERG):
        return _load_from_catalog(uri).metadata_location
    if uri.endswith(".metadata.json"):
        return uri
    versions = {
        name: int(match[1]) if (match := re.match(r"v?(\d+)", name)) else -1 for name in list_metadata_files(uri)
    }
    latest = max(versions.values())
    newest = [name for name, version in versions.items() if version == latest]
    if len(newest) > 1:
        raise InputError(
            f"{uri} has {len(newest)} newest metadata files, of which only its catalog knows the committed one: "
            f"give {storage.ICEBERG}CATALOG/NAMESPACE.TABLE, or the path of the metadata file"
        )
    return storage.join(uri, "metadata", newest[0])


def _get_bound(bounds: dict[int, bytes] | None, table: Table, name: str | None, schema: pa.Schema) -> Any:
    column = table.schema().find_field(name) if name else None
    if not (column and isinstance(column.field_type, PrimitiveType) and bounds and column.field_id in bounds):
        return None
    return pa.scalar(from_bytes(column.field_type, bounds[column.field_id]), schema.field(name).type).as_py()


def _get_snapshot_id(table: Table) -> str:
    """Identify the last snapshot that changed the rows. A `replace` operation only rewrites files."""
    snapshot = table.current_snapshot()
    snapshot_id = snapshot.snapshot_id if snapshot else None
    while snapshot and snapshot.summary and snapshot.summary.operation == Operation.REPLACE:
        snapshot_id = snapshot.parent_snapshot_id
        snapshot = table.snapshot_by_id(snapshot_id) if snapshot_id else None
    return f"{table.metadata.table_uuid} {table.metadata.current_schema_id} {snapshot_id}"


def open_source(snapshot: TableSnapshot, resolver: ColumnResolver) -> IcebergSource:
    # A catalog may vend the credentials for the table's files.
    vended = _load_from_catalog(snapshot.name).io.properties if snapshot.name.startswith(storage.ICEBERG) else {}
    properties = _get_io_properties(snapshot.version) | vended
    table = StaticTable.from_metadata(snapshot.version, properties)
    schema = table.schema().as_arrow()
    time_column = find_time_column(schema, resolver)

    def describe_task(task: FileScanTask) -> DataFile:
        data = task.file
        low, high = (
            _get_bound(bounds, table, time_column, schema) for bounds in (data.lower_bounds, data.upper_bounds)
        )
        deleted_count = sum(delete_file.record_count for delete_file in task.delete_files)
        file = FileInfo(data.file_path, data.file_size_in_bytes)
        return DataFile(file, data.record_count, deleted_count, low, high, task)

    # Manifests are listed newest first.
    data_files = tuple(map(describe_task, reversed(list(table.scan().plan_files()))))
    file = FileInfo(table.location().removeprefix("file://"), sum(data_file.file.size for data_file in data_files))
    io = load_file_io(properties, snapshot.version)
    return IcebergSource(
        file, *columnar.describe_schema(schema), _get_snapshot_id(table), data_files, table.metadata, io
    )
