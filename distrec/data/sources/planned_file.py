"""One source with its resolved columns, which maps its chunks to distrec's column names."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from distrec.core.errors import InputError
from distrec.data.formats import nested, spreadsheet
from distrec.data.formats.base import ChunkLoader, RawChunk, TableSource
from distrec.data.schema import columns as c
from distrec.data.schema import values
from distrec.data.schema.column_resolver import format_setting
from distrec.data.schema.layouts import Layout

OFTEN_MISDETECTED_COLUMNS = (
    *(c.TIME_OF_DAY, c.RATING, c.HEADLINE, c.PROPENSITY, c.ORDER, c.QUANTITY),
    *(c.AVAILABLE, c.RELEASED),
)
# The ROW of an item in a list is its record's number times this, plus its position. The stride is prime, so that
# ROW modulo a bucket count stays uniform.
ROW_STRIDE = 16_777_259


@dataclass(frozen=True)
class PlannedFile:
    source: TableSource
    # The input names of each column. Each row takes the first of them that has a value.
    columns: dict[str, tuple[str, ...]]
    layout: Layout | None = field(default=None, repr=False)
    # The id columns that are written like "7.0". None if no rows were sampled, so that each chunk decides.
    float_ids: tuple[str, ...] | None = ()
    has_item_lists: bool = False

    @cached_property
    def names(self) -> list[str]:
        """The columns to read from the source itself."""
        schema = self.source.get_schema()
        return list(dict.fromkeys(name for names in self.columns.values() for name in names if name in schema))

    @property
    def constants(self) -> dict[str, str | None]:
        """The values that come from a Hive partition directory, by input name."""
        names = (name for names in self.columns.values() for name in names if name not in self.names)
        return {name: self.source.file.partitions[name] for name in names}

    @property
    def has_itemless_rows(self) -> bool:
        """Whether rows without an item, such as a tracker's page views, are expected."""
        is_nested = self.has_item_lists or any("." in name for name in self.columns.get(c.ITEM, ()))
        return is_nested or bool(self.layout and self.layout.has_itemless_rows)

    def load_chunk(self, chunk_loader: ChunkLoader) -> RawChunk:
        """Return a chunk's row numbers, and its unparsed columns under distrec's names, with one item per row."""
        rows, stored = chunk_loader()
        stored = stored | {name: pa.repeat(pa.scalar(x, pa.string()), len(rows)) for name, x in self.constants.items()}
        if self.has_item_lists:
            rows = pc.multiply(rows, ROW_STRIDE)
        if any(values.is_list(stored[name].type) for name in self.columns.get(c.ITEM, ())):
            rows, stored = self._explode_items(rows, stored)
        columns = {}
        for column, names in self.columns.items():
            arrays = [stored[name] for name in names]
            for index, array in enumerate(arrays):
                if column != c.CATEGORIES and values.is_list(array.type):
                    with self.locate_errors(column, (rows, {column: array})):
                        arrays[index] = nested.unwrap_lists(array)
            if len({array.type for array in arrays}) > 1:
                arrays = [self.get_text(column, (rows, {column: array})) for array in arrays]
            columns[column] = pc.coalesce(*arrays) if len(arrays) > 1 else arrays[0]
        if self.layout and self.layout.has_escaped_item_ids and c.ITEM in columns:
            columns[c.ITEM] = spreadsheet.unescape_numeric_ids(columns[c.ITEM])
        return rows, columns

    def _explode_items(self, rows: pa.Array, stored: dict[str, pa.Array]) -> RawChunk:
        root = self.columns[c.ITEM][0].partition(".")[0]
        independent = [name for name in self.columns.get(c.CATEGORIES, ()) if not name.startswith(f"{root}.")]
        try:
            indices, stored = nested.explode_lists(stored, self.columns[c.ITEM], independent)
        except values.InvalidValueError as error:
            raise InputError(f"{self.format_location(rows[error.index].as_py())}: {error.problem}") from None
        positions = np.arange(len(indices)) - np.searchsorted(indices, indices) if self.has_item_lists else 0
        return pa.array(rows.to_numpy()[indices] + positions), stored

    def format_location(self, row: int) -> str:
        return self.source.format_location(row // ROW_STRIDE if self.has_item_lists else row)

    @contextmanager
    def locate_errors(self, column: str, chunk: RawChunk) -> Iterator[None]:
        """Convert an invalid value in `column` of `chunk` to an InputError with its file and row."""
        try:
            yield
        except values.InvalidValueError as error:
            value = repr(chunk[1][column][error.index].as_py())
            value = value if len(value) <= 60 else f"{value[:57]}..."
            location = self.format_location(chunk[0][error.index].as_py())
            hint = f". To leave the column out, {format_setting(column, 'none')}" * (
                column in OFTEN_MISDETECTED_COLUMNS
            )
            raise InputError(f"{location}: {self.columns[column][0]} {value} {error.problem}{hint}") from None

    def get_text(self, column: str, chunk: RawChunk) -> pa.Array:
        with self.locate_errors(column, chunk):
            return values.parse_text(chunk[1][column])
