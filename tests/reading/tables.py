"""Writers of Delta tables, Iceberg tables and Excel workbooks."""

import io
import os
from datetime import datetime, time
from unittest import mock
from uuid import uuid4

import pyarrow as pa
import pyarrow.parquet as pq
import xlsxwriter
from deltalake import DeltaTable, write_deltalake
from pyiceberg.catalog.sql import SqlCatalog
from pyiceberg.manifest import DataFile, DataFileContent, FileFormat, ManifestContent, ManifestWriterV2
from pyiceberg.table.snapshots import Operation
from pyiceberg.typedef import Record


def to_xlsx(**sheets):
    """Each sheet is a list of rows."""
    with xlsxwriter.Workbook(sink := io.BytesIO(), {"in_memory": True}) as workbook:
        date_format = workbook.add_format({"num_format": "yyyy-mm-dd hh:mm"})
        for name, rows in sheets.items():
            sheet = workbook.add_worksheet(name)
            for row_index, row in enumerate(rows):
                for index, value in enumerate(row):
                    sheet.write(row_index, index, value, date_format if isinstance(value, datetime | time) else None)
    return sink.getvalue()


class DeltaWriter:
    def __init__(self, root, _directory, **options):
        self.root, self.options = str(root), options
        self.storage_options = {"allow_http": "true"}

    def load_table(self):
        return DeltaTable(self.root, storage_options=self.storage_options)

    def append_rows(self, table):
        write_deltalake(self.root, table, mode="append", storage_options=self.storage_options, **self.options)

    def delete_user(self, user):
        self.load_table().delete(f"user_id = '{user}'")

    def compact_files(self):
        assert self.load_table().optimize.compact()["numFilesRemoved"] > 1


class IcebergWriter:
    """The catalog is an SQLite file in `directory`."""

    def __init__(self, root, directory):
        os.makedirs(directory, exist_ok=True)
        self.root, self.catalog_uri, self.table = str(root), f"sqlite:///{directory}/catalog.db", None
        properties = {"py-io-impl": "pyiceberg.io.fsspec.FsspecFileIO"}
        self.catalog = SqlCatalog("shop", uri=self.catalog_uri, **properties)
        self.catalog.create_namespace("logs")

    def append_rows(self, table):
        self.table = self.table or self.catalog.create_table("logs.events", table.schema, location=self.root)
        self.table.append(table)

    def delete_user(self, user):
        self.table.delete(f"user_id = '{user}'")

    def delete_positions(self, positions, content=DataFileContent.POSITION_DELETES):
        """Commit a delete file of (data file path, row index) pairs. pyiceberg has no public API that writes one."""
        path = f"{self.root}/data/{uuid4()}-deletes.parquet"
        schema = pa.schema({"file_path": pa.string(), "pos": pa.int64()})
        pq.write_table(pa.Table.from_pylist([{"file_path": str(x), "pos": n} for x, n in positions], schema), path)
        delete_file = DataFile.from_args(
            content=content,
            file_path=path,
            file_format=FileFormat.PARQUET,
            partition=Record(),
            record_count=len(positions),
            file_size_in_bytes=os.path.getsize(path),
        )
        delete_file.spec_id = 0
        with (
            mock.patch.object(ManifestWriterV2, "content", return_value=ManifestContent.DELETES),
            self.table.transaction() as transaction,
            transaction.update_snapshot().fast_append() as update,
        ):
            update.append_data_file(delete_file)

    def compact_files(self):
        """pyiceberg cannot compact, so commit a rewrite whose snapshots have, like Spark's, the operation `replace`."""
        earlier = {snapshot.snapshot_id for snapshot in self.table.snapshots()}
        with self.table.transaction() as transaction:
            transaction.overwrite(self.table.scan().to_arrow())
            for update in transaction._updates:
                if hasattr(update, "snapshot") and update.snapshot.snapshot_id not in earlier:
                    object.__setattr__(update.snapshot.summary, "operation", Operation.REPLACE)
        assert self.table.current_snapshot().summary.operation == Operation.REPLACE


TABLE_WRITERS = {"delta": DeltaWriter, "iceberg": IcebergWriter}
