"""Parses category columns: lists, printed lists, and names joined by list and path separators."""

import ast
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from distrec.data.schema import columns as c
from distrec.data.schema.layouts import NO_CATEGORY
from distrec.data.schema.values import InvalidValueError, is_list, parse_optional_text, parse_text

BRACKETED = r"^(\[(?s:.*)\]|\{(?s:.*)\})$"
LIST_SEPARATOR = "\x1f"
PATH_SEPARATOR = ">"


def infer_separators(cells: pa.Array, candidates: str) -> tuple[str, ...]:
    """Return the first of `candidates` that occurs in `cells`, with the path separator if both are in use."""
    present = [mark for mark in candidates if pc.match_substring(cells, mark).true_count]
    if PATH_SEPARATOR not in present or present[0] != PATH_SEPARATOR:
        return (*present[:1], *{PATH_SEPARATOR}.intersection(present))
    # A comma may belong to a name, as in "Food, Beverages > Tea". It separates paths if a root category follows it.
    paths = [[path.partition(PATH_SEPARATOR)[0].strip() for path in cell.split(",")] for cell in cells.to_pylist()]
    roots = {names[0] for names in paths}
    return (",", PATH_SEPARATOR) if any(roots.intersection(names[1:]) for names in paths) else (PATH_SEPARATOR,)


def _flatten_names(value: Any) -> Iterator[str]:
    if isinstance(value, list | tuple):
        for element in value:
            yield from _flatten_names(element)
    elif value is not None:
        yield str(value).strip()


def _split_cell(cell: str, separators: Sequence[str]) -> list[str]:
    """Return the distinct categories of `cell`, which is a printed list or names joined by `separators`."""
    is_text = LIST_SEPARATOR not in separators
    names: Any = [cell]
    if is_text and re.match(BRACKETED, cell):
        cell = cell[1:-1]
        names = [name.strip('" ') for name in cell.split(",")]
    elif separators:
        # WooCommerce escapes a comma in a name with a backslash.
        names = re.split("|".join(r"(?<!\\)," if mark == "," else re.escape(mark) for mark in separators), cell)
        names = [name.replace("\\,", ",") for name in names]
    if is_text and cell.startswith(("'", '"', "[")):
        with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            # NumPy prints no commas, and Python would then join the strings.
            names = ast.literal_eval("[" + re.sub(r"(?<=['\"])\s+(?=['\"])", ",", cell) + "]")
    return [name for name in dict.fromkeys(_flatten_names(names)) if name not in NO_CATEGORY]


def parse_categories(values: pa.Array, separators: Sequence[str] = ()) -> pa.Array:
    """Return lists of distinct names, empty where there are none. Python splits each distinct cell once."""
    if is_list(values.type):
        values, separators = join_lists(values, LIST_SEPARATOR), [LIST_SEPARATOR]
    distinct = pc.dictionary_encode(parse_optional_text(values).fill_null(""))
    lists = [_split_cell(cell, separators) for cell in distinct.dictionary.to_pylist()]
    return pa.array(lists, c.TYPES[c.CATEGORIES]).take(distinct.indices)


def join_lists(lists: pa.Array, separator: str) -> pa.Array:
    elements = lists.flatten()
    try:
        elements = join_lists(elements, separator) if is_list(elements.type) else parse_text(elements)
    except InvalidValueError as error:
        raise InvalidValueError(pc.list_parent_indices(lists)[error.index].as_py(), error.problem) from None
    offsets = np.r_[0, pc.list_value_length(lists).fill_null(0).to_numpy().cumsum()]
    return pc.binary_join(pa.ListArray.from_arrays(offsets, elements.fill_null("")), separator)
