"""Results as a file, or as a table on standard output."""

import sys
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

from distrec.core.errors import escape_control_characters

if TYPE_CHECKING:
    import pyarrow as pa


def write_or_print_tables(tables: Iterable[pa.Table], out: str | None) -> None:
    if out is None:
        print_tables(tables)
        return
    from distrec.core import telemetry
    from distrec.data.writing import write_tables

    with telemetry.report_to_stderr():
        row_count = write_tables(out, tables)
    print(f"Wrote {row_count:,} rows to {out}")


def print_tables(tables: Iterable[pa.Table]) -> None:
    """Print aligned columns. The first table sets their widths."""
    widths: list[int] = []
    for table in tables:
        columns = [[_format_cell(value) for value in column.to_pylist()] for column in table.columns]
        rows = list(zip(*columns, strict=True))
        if not widths:
            rows.insert(0, tuple(table.column_names))
            widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        sys.stdout.writelines("  ".join(map(str.ljust, row, widths, strict=True)).rstrip() + "\n" for row in rows)


def _format_cell(value: Any) -> str:
    if isinstance(value, float):
        return f"{value:.4f}"
    return "" if value is None else escape_control_characters(str(value))
