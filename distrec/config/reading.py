"""Settings for reading input files."""

import io
from typing import Literal

from pydantic import field_validator

from distrec.config.base import ConfigSection


class ColumnsConfig(ConfigSection):
    """The input's name for each column, where distrec does not find it by itself. `none` leaves a column out."""

    user_id: str | None = None
    session_id: str | None = None
    """Used as the user id in rows that have none."""
    item_id: str | None = None
    catalogue_id: str | None = None
    """The id column of the item file, where it has another name than in the events."""
    timestamp: str | None = None
    time_of_day: str | None = None
    """Is added to a `timestamp` that is only a date."""
    event_type: str | None = None
    rating: str | None = None
    text: str | None = None
    headline: str | None = None
    """A review's title, which is read as the first line of its text."""
    propensity: str | None = None
    order_id: str | None = None
    """Identifies the rows of one order."""
    quantity: str | None = None
    """A negative quantity is a return."""
    categories: str | None = None
    brand: str | None = None
    title: str | None = None
    available: str | None = None
    released: str | None = None


class ParsingConfig(ConfigSection):
    """How values are parsed, where the file does not determine it."""

    time_format: str | None = None
    """A strptime format such as `%d/%m/%Y`."""
    time_unit: Literal["s", "ms", "us", "ns", "days"] | None = None
    """The unit of times that are numbers, where their size does not tell. `days` are a spreadsheet's."""
    encoding: str | None = None
    """The encoding of the events, where it is not UTF-8: `cp1252`, `utf-16` or any other that Python knows."""
    items_encoding: str | None = None
    """The same for the item file."""
    header: str | None = None
    """The column names of a delimited file that has none, with commas between."""
    items_header: str | None = None
    """The same for the item file."""
    sheet: str | None = None
    """The worksheet of an `.xlsx` file. By default those with the most recognized columns."""
    items_sheet: str | None = None
    """The same for the item file."""
    quotes: bool | None = None
    """Whether a quote at the start of a delimited value encloses it. By default it does, unless it encloses rows."""
    escape: Literal["double", "backslash"] | None = None
    """How a quote inside a quoted value is escaped. By default the first rows decide."""
    null_ids: Literal["auto", "missing", "literal"] = "auto"
    """Whether ids such as `NULL`, `NA` and `None` are missing values. `auto` goes by spelling and frequency."""
    category_separator: str | None = None
    """The separator of an item's categories. By default the first of `|`, `;`, `>` and `,` that the column has."""

    @field_validator("encoding", "items_encoding")
    @classmethod
    def _check_encoding(cls, encoding: str | None) -> str | None:
        try:
            io.TextIOWrapper(io.BytesIO(), encoding or "utf-8")
        except LookupError:
            raise ValueError(f"{encoding!r} is not a text encoding; try utf-8, cp1252 or utf-16") from None
        return encoding


class ReaderConfig(ConfigSection):
    """The config sections that the reader needs."""

    columns: ColumnsConfig = ColumnsConfig()
    read: ParsingConfig = ParsingConfig()
