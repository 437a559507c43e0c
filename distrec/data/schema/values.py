"""Parsers for text, numbers and booleans, from any stored type."""

import math
import unicodedata
import uuid
from contextlib import suppress
from numbers import Real
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from distrec.core.errors import InputError

MAX_ID_BYTES = 2_048
MAX_TEXT_BYTES = 1_000_000
# A float id with a fraction, such as a Google Analytics client id, has lost digits if it is this large.
MAX_EXACT_FRACTIONAL_ID = 1e6

NUMBER = r"^[+-]?(\d+\.?\d*|\.\d+)([eE][+-]?\d+)?$"
# Common missing-value markers. They do not apply to ids.
MISSING = r"(?i)^(na|n/a|#n/a|#(ref|value|div/0|num)!|<na>|nan|nat|null|none|\\N)$"
WHOLE_FLOAT = r"^(-?\d+)\.0+$"
# An item that can be ordered now and is delivered later counts as available.
YES = (
    r"(true|t|yes|y|available|instock|lowstock|limited(stock|availability)?|(on)?backorder(ed)?|pre(order|sale)|"
    r"madetoorder|onlineonly|active|enabled|publish(ed)?|[0.,]*[1-9][\d,.]*(e[+-]?\d+)?)"
)
NO = (
    r"(false|f|no|n|(un|not)available|outofstock|notinstock|nostock|soldout|discontinued|instoreonly|reserved|"
    r"inactive|disabled|draft|archived|unlisted|private|unpublished|(0[0.,]*|-\d[\d,.]*)(e[+-]?\d+)?)"
)
PADDING = " \t\n\r\0\u00a0\u202f\u3000\ufeff"
ROUNDED_ID = "has been stored as a float, which loses the last digits of so long an id: export the ids as text"


class InvalidValueError(Exception):
    """An invalid value at `index`. The caller, which knows the file and row, converts it to an InputError."""

    def __init__(self, index: int, problem: str) -> None:
        self.index, self.problem = index, problem


def raise_if_any(mask: pa.Array, problem: str) -> None:
    if mask.true_count:
        raise InvalidValueError(pc.index(mask, True).as_py(), problem)


def null_unless(keep: pa.Array, values: pa.Array) -> pa.Array:
    return pc.if_else(keep, values, pa.scalar(None, values.type))


def cast_or_none(values: pa.Array, to: pa.DataType) -> pa.Array | None:
    """Cast `values`, or return None if any value has a format that Arrow does not accept."""
    with suppress(pa.ArrowInvalid):
        values[:16].cast(to)  # A cast that fails is slow to do so.
        return values.cast(to)
    return None


def is_list(data_type: pa.DataType) -> bool:
    return pa.types.is_nested(data_type) and hasattr(data_type, "value_type") and not pa.types.is_map(data_type)


def get_max_exact_integer(float_type: Any) -> float:
    """Return the magnitude from which adjacent integers can round to the same float."""
    return 2.0 ** (np.finfo(float_type).nmant + 1)


def _is_rounded(value: Any) -> bool:
    return isinstance(value, float | np.floating) and math.fabs(value) >= get_max_exact_integer(type(value))


def format_value(value: Any) -> str | None:
    """Format one Python value as text, for columns of mixed types."""
    if isinstance(value, str):
        return value.encode(errors="replace").decode()  # JSON can hold half of a surrogate pair.
    if isinstance(value, float | np.floating):
        if math.isnan(value):
            return None
        if _is_rounded(value):
            return f"{value:.16e}"
        return str(int(value) if value.is_integer() else value)
    return None if value is None else str(value.tolist() if isinstance(value, np.ndarray) else value)


def is_plain_ascii(values: pa.Array) -> bool:
    """Whether all bytes are ASCII above "+", which rules out padding and exponents cheaply."""
    _, offsets, data = values.buffers()
    if not data:
        return True
    start, stop = np.frombuffer(offsets, np.int32)[[values.offset, values.offset + len(values)]]
    return bool(np.frombuffer(data, np.int8)[start:stop].min(initial=127) > ord("+"))


def parse_text(values: pa.Array, limit: int = MAX_TEXT_BYTES) -> pa.Array:
    """Trimmed strings, null where blank."""
    if pa.types.is_floating(values.type):
        values = null_unless(pc.invert(pc.is_nan(values)), values)
    try:
        values = values.cast(pa.string())
    except pa.ArrowInvalid, pa.ArrowNotImplementedError:
        raise_if_any(values.is_valid(), f"is of type {values.type}, not text or a number")
        return pa.nulls(len(values), pa.string())
    if not is_plain_ascii(values):
        values = pc.utf8_trim(values, PADDING)
    lengths = pc.binary_length(values)
    shortest, longest = pc.min_max(lengths).as_py().values()
    if longest and longest > limit:
        raise_if_any(pc.greater(lengths, limit), f"is longer than the limit of {limit:,} bytes")
    return null_unless(pc.greater(lengths, 0), values) if shortest == 0 else values


def parse_optional_text(values: pa.Array) -> pa.Array:
    """Like `parse_text`, with missing-value markers as null."""
    values = parse_text(values)
    return null_unless(pc.invert(pc.match_substring_regex(values, MISSING)), values)


def normalize_label(name: str) -> str:
    """Return `name` in lower case and NFKC form, without a final period."""
    return unicodedata.normalize("NFKC", name).lower().rstrip(".") or name


def parse_labels(values: pa.Array) -> pa.Array:
    distinct = pc.dictionary_encode(parse_text(values))
    return pa.array(map(normalize_label, distinct.dictionary.to_pylist()), pa.string()).take(distinct.indices)


def to_id(value: Any) -> str:
    """Normalize one id as the reader does: 7, 7.0 and "7" are all "7"."""
    if _is_rounded(value):
        raise InputError(f"the id {value!r} {ROUNDED_ID}")
    known = isinstance(value, str | Real | uuid.UUID) and not isinstance(value, bool)
    result = (format_value(value) or "").strip(PADDING) if known else None
    if not result:
        raise InputError(f"{value!r} is not an id: give text or a whole number")
    return result


def _normalize_numbers(values: pa.Array, decimal_comma: bool) -> pa.Array:
    """Rewrite numbers as spreadsheets format them: (3), 3-, 1 500, 1,500.5, 1.500,5 and 4,5."""
    values = pc.replace_substring(pc.utf8_normalize(parse_optional_text(values), "NFKC"), "−", "-")
    values = pc.replace_substring_regex(values, r"^(?:\((.+)\)|([^-]+)-)$", r"-\1\2")
    for mark, decimal_mark in ((",", r"\."), (r"\.", ","), ("[ '’]", "[.,]")):
        # A single comma or point before three digits may be a decimal mark.
        groups = rf"({mark}\d{{3}})" + ("+" if mark.startswith("[") else "{2,}")
        pattern = rf"^[+-]?\d{{1,3}}({groups}|({mark}\d{{3}})+{decimal_mark}\d+)$"
        values = pc.if_else(
            pc.match_substring_regex(values, pattern), pc.replace_substring_regex(values, mark, ""), values
        )
    if not decimal_comma:
        is_ambiguous = pc.match_substring_regex(values, r"^[+-]?[1-9]\d{0,2},\d{3}$")
        raise_if_any(
            is_ambiguous, "could have a decimal comma or a thousands comma: write it with a point, or with neither"
        )
    return pc.replace_substring(values, ",", ".")


def parse_numbers(values: pa.Array, decimal_comma: bool = False) -> pa.Array:
    if pa.types.is_floating(values.type) or pa.types.is_integer(values.type):
        result = values.cast(pa.float64(), safe=False)
    elif pa.types.is_boolean(values.type):
        result = values.cast(pa.float64())
    elif (result := cast_or_none(parse_text(values), pa.float64())) is None:
        distinct = pc.dictionary_encode(parse_text(values))
        try:
            values = _normalize_numbers(distinct.dictionary, decimal_comma)
            raise_if_any(pc.invert(pc.match_substring_regex(values, NUMBER)), "is not a number")
        except InvalidValueError as error:
            raise InvalidValueError(pc.index(distinct.indices, error.index).as_py(), error.problem) from None
        result = values.cast(pa.float64()).take(distinct.indices)
    raise_if_any(pc.is_inf(result), "is not a finite number")
    return null_unless(pc.invert(pc.is_nan(result)), result)


def parse_quantities(values: pa.Array, decimal_comma: bool) -> pa.Array:
    if decimal_comma:
        is_ambiguous = pc.match_substring_regex(parse_text(values), r"^[+-]?[1-9]\d{0,2}\.\d{3}$")
        raise_if_any(
            is_ambiguous, "could have a decimal point or a thousands point: write it with a comma, or with neither"
        )
    return parse_numbers(values, decimal_comma)


def parse_booleans(values: pa.Array) -> pa.Array:
    values = pc.utf8_normalize(parse_optional_text(values), "NFKC")
    values = pc.replace_substring_regex(values, r"^https?://schema\.org/|[ _]|(\pL)-(\pL)", r"\1\2")
    yes, no = (pc.match_substring_regex(values, f"(?i)^{pattern}$") for pattern in (YES, NO))
    raise_if_any(pc.invert(pc.or_(yes, no)), "is not true or false, yes or no, or a number in stock")
    return yes
