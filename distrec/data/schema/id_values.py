"""Parses id columns, and finds the values in them that are not ids."""

import uuid
from collections.abc import Collection

import pyarrow as pa
import pyarrow.compute as pc

from distrec.data.schema.values import (
    MAX_EXACT_FRACTIONAL_ID,
    MAX_ID_BYTES,
    WHOLE_FLOAT,
    get_max_exact_integer,
    is_plain_ascii,
    null_unless,
    parse_optional_text,
    parse_text,
)

# What databases, spreadsheets and trackers write for a missing value.
MISSING_MARKERS = (
    *("NULL", "\\N", "(null)", "(NULL)", "[NULL]", "<null>", "<NA>", "#N/A", "#REF!", "#VALUE!"),
    *("(not set)", "undefined", "00000000-0000-0000-0000-000000000000"),
)
# These may also be ids. They are, unless they are far more frequent than the other ids.
AMBIGUOUS_MARKERS = ("NA", "N/A", "n/a", "null", "Null", "nan", "NaN", "None", "none", "nil", "-")
MIN_MARKER_COUNT = 10
MIN_MARKER_RATIO = 3


def is_float_formatted(values: pa.Array) -> bool:
    """Whether all values are like "7.0", as when a missing value converted integer ids to floats."""
    if values.type != pa.string():
        return False
    return bool(pc.all(pc.match_substring_regex(parse_optional_text(values), WHOLE_FLOAT)).as_py())


def _format_binary_id(value: bytes, is_uuid_type: bool) -> bytes:
    is_uuid = is_uuid_type or (len(value) == 16 and not (value.isascii() and value.decode().isprintable()))
    return str(uuid.UUID(bytes=value)).encode() if is_uuid else value


def parse_ids(values: pa.Array, are_floats: bool = False) -> tuple[pa.Array, pa.Array | None]:
    """Return the ids as text, and a mask of those that a float has rounded, if there are any.

    `are_floats` says that the column is text for which `is_float_formatted` holds.
    """
    is_rounded = None
    if pa.types.is_floating(values.type):
        limit = get_max_exact_integer(f"f{values.type.byte_width}")
        values = values.cast(pa.float64())
        is_whole = pc.equal(pc.floor(values), values)
        is_rounded = pc.greater_equal(pc.abs(values), pc.if_else(is_whole, limit, MAX_EXACT_FRACTIONAL_ID))
        integers = null_unless(pc.and_not(is_whole, is_rounded), values).cast(pa.int64()).cast(pa.string())
        values = pc.coalesce(integers, parse_text(values)) if integers.null_count > values.null_count else integers
    elif pa.types.is_integer(values.type):
        values = values.cast(pa.string())
    elif pa.types.is_decimal(values.type):
        distinct = pc.dictionary_encode(values)
        texts = (f"{number:f}" for number in distinct.dictionary.to_pylist())
        values = pc.replace_substring_regex(pa.array(texts, pa.string()), WHOLE_FLOAT, r"\1").take(distinct.indices)
    else:
        is_uuid_type = values.type in (pa.uuid(), pa.binary(16))
        if is_uuid_type or values.type in (pa.binary(), pa.large_binary(), pa.binary_view()):
            distinct = pc.dictionary_encode(values.cast(pa.binary(16) if is_uuid_type else pa.binary()))
            formatted = (_format_binary_id(value, is_uuid_type) for value in distinct.dictionary.to_pylist())
            values = pa.array(formatted, pa.binary()).take(distinct.indices)
        values = parse_text(values, MAX_ID_BYTES)
        if are_floats or not is_plain_ascii(values):
            long_floats = r"|(9\d{15}|\d{17,})\.0+" if are_floats else ""
            is_rounded = pc.match_substring_regex(values, rf"^-?(\d([.,]\d+)?[eE]\+\d\d{long_floats})$")
        if are_floats:
            values = null_unless(pc.not_equal(pc.ascii_lower(values), "nan"), values)
            values = pc.replace_substring_regex(values, WHOLE_FLOAT, r"\1")
    return values, is_rounded.fill_null(False) if is_rounded is not None and is_rounded.true_count else None


def count_markers(ids: pa.Array, markers: tuple[str, ...]) -> dict[str, int]:
    """Count each of `markers` that occurs in `ids`, which has no empty string."""
    validity, offsets, data = ids.buffers()
    if not data or ids.null_count == len(ids):
        return {}
    # The ranges of the lengths and first bytes rule out most markers, far faster than a hash lookup of every id.
    starts = pa.Array.from_buffers(pa.int32(), len(ids), [validity, offsets], offset=ids.offset)
    first_bytes = pa.Array.from_buffers(pa.uint8(), data.size, [None, data]).take(starts)
    lowest, highest = pc.min_max(first_bytes).as_py().values()
    if candidates := [marker for marker in markers if lowest <= ord(marker[0]) <= highest]:
        shortest, longest = pc.min_max(pc.binary_length(ids)).as_py().values()
        candidates = [marker for marker in candidates if shortest <= len(marker) <= longest]
    found = ids.filter(pc.is_in(ids, pa.array(candidates))).value_counts().to_pylist() if candidates else []
    return {each["values"]: each["counts"] for each in found}


def find_frequent_marker(ids: pa.Array, counts: dict[str, int], candidates: Collection[str]) -> str | None:
    """Return one of `candidates` whose count in `ids` is far above the mean of the other ids."""
    for marker in candidates:
        if counts.get(marker, 0) >= MIN_MARKER_COUNT:
            other_rows, other_ids = pc.count(ids).as_py() - counts[marker], pc.count_distinct(ids).as_py() - 1
            if counts[marker] * other_ids >= MIN_MARKER_RATIO * other_rows:
                return marker
    return None
