"""Results as Parquet, CSV or JSON Lines, written batch by batch."""

import json
import os
from collections.abc import Callable, Iterable, Iterator
from itertools import chain
from typing import BinaryIO

import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import csv, parquet

from distrec.core import storage
from distrec.core.errors import InputError
from distrec.data.formats import spreadsheet


def _write_parquet(file: BinaryIO, schema: pa.Schema, tables: Iterable[pa.Table]) -> None:
    with parquet.ParquetWriter(file, schema) as writer:
        for table in tables:
            writer.write_table(table)


def _escape_cells(table: pa.Table) -> pa.Table:
    """Join lists, and prefix an apostrophe to text that a spreadsheet would evaluate or convert."""
    cells = {}
    for name, values in zip(table.column_names, table.columns, strict=True):
        if pa.types.is_list(values.type):
            values = pc.binary_join(values, "|")
        if values.type in (pa.string(), pa.large_string()):
            values = spreadsheet.escape_ids(values) if name.endswith("_id") else spreadsheet.escape_text(values)
        cells[name] = values
    return pa.table(cells)


def _write_csv(file: BinaryIO, schema: pa.Schema, tables: Iterable[pa.Table]) -> None:
    with csv.CSVWriter(file, _escape_cells(schema.empty_table()).schema) as writer:
        for table in tables:
            writer.write_table(_escape_cells(table))


def _write_json_lines(file: BinaryIO, schema: pa.Schema, tables: Iterable[pa.Table]) -> None:
    # Arrow has no JSON writer, and that of pandas rounds floats and turns integers beside a null into floats.
    encode = json.JSONEncoder(ensure_ascii=False, allow_nan=False, default=str).encode
    for table in tables:
        for batch in table.to_batches(max_chunksize=65_536):
            file.write("".join(encode(row) + "\n" for row in batch.to_pylist()).encode())


TableWriter = Callable[[BinaryIO, pa.Schema, Iterable[pa.Table]], None]
WRITERS: dict[str, TableWriter] = {
    ".parquet": _write_parquet,
    ".csv": _write_csv,
    ".jsonl": _write_json_lines,
    ".ndjson": _write_json_lines,
    ".json": _write_json_lines,
}


def _get_writer(uri: str) -> TableWriter:
    writer = WRITERS.get(os.path.splitext(uri)[1].lower())
    if writer is None:
        raise InputError(f"{uri}: the extension selects the format, and must be .parquet, .csv or .jsonl")
    return writer


def check_output(uri: str | os.PathLike[str]) -> None:
    """Raise if results cannot be written to `uri`. Called before any work is done."""
    uri = storage.resolve_uri(uri)
    _get_writer(uri)
    if os.path.isdir(uri):
        raise InputError(f"{uri} is a directory: give a file path")


def write_tables(uri: str | os.PathLike[str], tables: Iterable[pa.Table]) -> int:
    """Write tables of one schema atomically to one file. Returns the row count."""
    check_output(uri)
    uri = storage.resolve_uri(uri)
    tables = iter(tables)
    first = next(tables, pa.table({}))
    row_count = 0

    def count_rows() -> Iterator[pa.Table]:
        nonlocal row_count
        for table in chain([first], tables):
            row_count += len(table)
            yield table

    with storage.open_atomic_writer(uri) as file:
        _get_writer(uri)(file, first.schema, count_rows())
    return row_count
