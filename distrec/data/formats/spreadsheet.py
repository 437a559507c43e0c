"""Escaping of CSV cells that a spreadsheet would evaluate or convert. A leading apostrophe makes a cell text."""

import pyarrow as pa
import pyarrow.compute as pc

# A value that already starts with apostrophes gets one more, so that removing one restores every value.
_FORMULA_START = r"'*(?:\s*[=+\-@]|[\t\r])"
_NEGATIVE_NUMBER = r"^-\d+(?:\.\d+)?$"
_NUMBER_DATE_OR_BOOLEAN = r"(?i:\d[\s\d.,:/%e-]*|true|false)$"


def escape_text(values: pa.ChunkedArray) -> pa.ChunkedArray:
    """Escape the values that a spreadsheet would take for a formula, a number, a date or a boolean."""
    pattern = f"^({_FORMULA_START}|{_NUMBER_DATE_OR_BOOLEAN})"
    return pc.replace_substring_regex(values, pattern, r"'\1", max_replacements=1)


def escape_ids(values: pa.ChunkedArray) -> pa.ChunkedArray:
    """Escape formulas only, so that numeric ids can be joined with other tables."""
    escaped = pc.replace_substring_regex(values, f"^({_FORMULA_START})", r"'\1", max_replacements=1)
    return pc.if_else(pc.match_substring_regex(values, _NEGATIVE_NUMBER), values, escaped)


def unescape_formulas(values: pa.Array) -> pa.Array:
    """Invert `escape_ids`."""
    if not pc.starts_with(values, "'").true_count:
        return values
    return pc.replace_substring_regex(values, f"^'({_FORMULA_START})", r"\1", max_replacements=1)


def unescape_numeric_ids(values: pa.Array) -> pa.Array:
    """Remove an apostrophe before a leading digit. Values that are not text are returned unchanged."""
    is_text = values.type in (pa.string(), pa.large_string())
    return pc.replace_substring_regex(values, r"^'(\d)", r"\1") if is_text else values
