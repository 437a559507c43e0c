"""Excel workbooks, parsed by fastexcel."""

import io
import re
import zipfile
import zlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial, reduce
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from distrec.config.reading import ParsingConfig
from distrec.core.errors import InputError
from distrec.data.formats.base import ChunkLoader, FileRange, RawChunk, TableSource
from distrec.data.formats.delimited import MAX_HEADER_LINE
from distrec.data.schema.column_resolver import ColumnResolver, format_setting
from distrec.data.sources.listing import FileInfo

# A sheet is loaded whole, as a dense grid of cells.
MAX_WORKBOOK_BYTES = 2**29
MAX_CELLS = 2**25
CHUNK_ROWS = 2**16
# Excel stores every number as a float and keeps 15 significant digits.
IMPRECISE_NUMBER_PATTERN = r"^-?(\d{16,}|\d{7,}\.\d+)$"


@dataclass(frozen=True)
class ExcelSource(TableSource):
    """One worksheet. Row numbers are those that Excel shows."""

    sheet: str
    row_numbers: pa.Array = field(repr=False)
    cells: tuple[pa.Array, ...] = field(repr=False)

    def format_location(self, row: int) -> str:
        return f"{self.file.path}, sheet {self.sheet!r}, row {row}"

    def estimate_size(self, names: Sequence[str]) -> int:
        return sum(self.cells[self.names.index(name)].nbytes for name in names)

    def read_split(
        self, names: Sequence[str], file_range: FileRange = None, sample: bool = False
    ) -> Iterator[ChunkLoader]:
        for start in range(0, len(self.row_numbers), CHUNK_ROWS):
            yield partial(self._load_chunk, names, slice(start, start + CHUNK_ROWS))

    def _load_chunk(self, names: Sequence[str], rows: slice) -> RawChunk:
        return self.row_numbers[rows], {name: self.cells[self.names.index(name)][rows] for name in names}


def _check_limits(file: FileInfo, content: bytes) -> None:
    with zipfile.ZipFile(io.BytesIO(content)) as archive:
        if sum(member.file_size for member in archive.infolist()) > MAX_WORKBOOK_BYTES:
            raise InputError(f"{file.path} unpacks to over the limit of {MAX_WORKBOOK_BYTES >> 20} MiB: save it as CSV")
        for name in archive.namelist():
            with archive.open(name) as member:
                extent = re.search(rb'dimension ref="[A-Z]+\d+:([A-Z]+)(\d+)"', member.read(4096))
            if extent and reduce(lambda n, letter: 26 * n + letter - 64, extent[1], 0) * int(extent[2]) > MAX_CELLS:
                last_cell = (extent[1] + extent[2]).decode()
                raise InputError(
                    f"{file.path}: a sheet ends at {last_cell}, over the limit of {MAX_CELLS:,} cells: save it as CSV"
                )


def _load_cells(workbook: Any, sheet: str) -> list[pa.Array]:
    """Return the columns of `sheet` as text, with imprecise numbers in scientific notation."""
    load_sheet = partial(workbook.load_sheet, sheet, header_row=None, skip_rows=0)
    columns = load_sheet(dtypes="string").to_arrow().columns
    is_long = [pc.match_substring_regex(column, IMPRECISE_NUMBER_PATTERN) for column in columns]
    if any(mask.true_count for mask in is_long):
        # Read as booleans, text cells are null and numeric cells are not.
        for index, booleans in enumerate(load_sheet(dtypes="boolean").to_arrow().columns):
            if (mask := pc.and_kleene(is_long[index], booleans.is_valid())).true_count:
                numbers = [f"{float(number):.16e}" for number in columns[index].filter(mask).to_pylist()]
                columns[index] = pc.replace_with_mask(columns[index], mask.fill_null(False), pa.array(numbers))
    # A time of day without a date is stored as a time on day 0.
    return [pc.replace_substring_regex(column, r"^1899-12-3[01] ", "") for column in columns]


def _read_sheet(file: FileInfo, workbook: Any, sheet: str, resolver: ColumnResolver, header: str | None) -> ExcelSource:
    cells = _load_cells(workbook, sheet)
    first_rows = zip(*(column[:MAX_HEADER_LINE].fill_null("").to_pylist() for column in cells), strict=True)
    rows = [tuple(cell.strip() for cell in row) for row in first_rows] or [()]
    names = max(rows, key=lambda row: (resolver.count_recognized(row), sum(map(bool, row))))
    start = rows.index(names) + 1
    if header and resolver.count_recognized(names) < len(resolver.required):
        names, start = tuple(name.strip() for name in header.split(","))[: len(cells)], 0
    has_value = np.any([column.is_valid().to_numpy(zero_copy_only=False) for column in cells], axis=0)
    indices = start + np.flatnonzero(np.atleast_1d(has_value)[start:])
    return ExcelSource(file, names, sheet, pa.array(indices + 1), tuple(column.take(indices) for column in cells))


def open_workbook(file: FileInfo, resolver: ColumnResolver, read: ParsingConfig) -> list[TableSource]:
    """Return `read.sheet`, or else the sheets with the most recognized columns, which must have the same header."""
    import fastexcel

    setting = "items_sheet" if resolver.is_catalog else "sheet"
    try:
        _check_limits(file, content := file.read_bytes())
        workbook = fastexcel.read_excel(content)
        if read.sheet and read.sheet not in workbook.sheet_names:
            raise InputError(f"{file.path} has no sheet {read.sheet!r} (read.{setting}), only {workbook.sheet_names}")
        names = [read.sheet] if read.sheet else workbook.sheet_names
        sheets = [_read_sheet(file, workbook, name, resolver, read.header) for name in names]
    except (zipfile.BadZipFile, zlib.error, fastexcel.FastExcelError) as error:
        cause = str(error).partition("\n")[0]
        raise InputError(
            f"{file.path} cannot be read as a workbook, and may be damaged or encrypted: {cause}"
        ) from None
    scores = [resolver.count_recognized(sheet.names) if sheet.names else -1 for sheet in sheets]
    best = [sheet for sheet, score in zip(sheets, scores, strict=True) if score == max(scores)]
    if len({tuple(filter(None, sheet.names)) for sheet in best}) > 1:
        choices = " or ".join(format_setting(setting, sheet.sheet, "read") for sheet in best)
        raise InputError(f"{file.path} has several sheets that could be meant: {choices}")
    return list(best)
