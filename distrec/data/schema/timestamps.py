"""Times as nanoseconds since 1970 UTC, from numbers, timestamps and text."""

import re
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import product

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from distrec.config.reading import ParsingConfig
from distrec.core.errors import InputError
from distrec.data.schema import columns as c
from distrec.data.schema.column_resolver import format_setting
from distrec.data.schema.values import (
    NUMBER,
    InvalidValueError,
    cast_or_none,
    null_unless,
    parse_optional_text,
    parse_text,
    raise_if_any,
)

UNITS = {"s": c.SECOND, "ms": 1_000_000, "us": 1_000, "ns": 1, "days": c.DAY}
# The next finer unit starts at each of these. Read in that unit, each is March 1973.
UNIT_BOUNDS = np.array([10**11, 10**14, 10**17])
SPREADSHEET_1970 = 25_569
# Before 1748 a time is a placeholder such as 0001-01-01, or a year of two digits that %Y has taken as it stands.
MIN_TIMESTAMP = -7 * 10**18
MAX_TIMESTAMP = 9 * 10**18  # The year 2255. Later times are clipped to it, as they would overflow.

TIME_OF_DAY_PATTERN = (
    r"(?i)(?:T|[\s,:_]+(?:at )?)(?P<hour>[01]?\d|2[0-3]):(?P<minute>[0-5]\d)"
    r"(?::(?P<second>[0-5]\d|60)(?:[.,](?P<fraction>\d{1,9})\d*)?)?[\s\x{202f}]*(?P<half>[ap]m)?\s*(?:Z|UTC|GMT)?\s*"
    r"(?:(?P<sign>[+-])(?P<zone_hour>[01]?\d):?(?P<zone_minute>[0-5]\d)?)?(?: UTC)?(?:\s|$)"
)
# Date formats apply once punctuation has become spaces.
DATE_FORMATS = ("%Y %m %d", "%d %b %Y", "%b %d %Y", "%Y %b %d", "%d %b %y", "%b %d %y", "%Y%m%d")
TIME_OF_DAY_FORMATS = ("", " %H:%M:%S", " %H:%M", " %I:%M:%S %p", " %I:%M %p")
DATE_ORDERS = {"%d/%m/%Y": ("%d %m %Y", "%d %m %y"), "%m/%d/%Y": ("%m %d %Y", "%m %d %y"), "%y/%m/%d": ("%y %m %d",)}
GROUPED_DIGITS_PATTERN = r"^\d{1,3}([,.'\s\x{a0}\x{202f}]\d{3}){2,}$"  # As in 1,614,816,000.
AMBIGUOUS_DATE_PATTERN = r"^\d\d? \d\d? (\d\d|\d{4})$"
_DAY_DIGITS = r"(19|20)\d\d(0[1-9]|1[0-2])(0[1-9]|[12]\d|3[01])"
DIGIT_FORMATS = {"%Y%m%d": _DAY_DIGITS, "%Y%m%d%H%M": _DAY_DIGITS + r"\d{4}", "%Y%m%d%H%M%S": _DAY_DIGITS + r"\d{6}"}
CLOCK_TIME_PATTERN = r"(?i)\d\d?:\d\d(:\d\d([.,]\d+)?)?[\s\x{202f}]*([ap]m)?\s*(Z|UTC|GMT)?([+-][\d:]+)?"
DATE_ORDER_HINT = "give the format, as in --set read.time_format=%d/%m/%Y or --set read.time_format=%m/%d/%Y"


@dataclass(frozen=True)
class TimestampFormat:
    """Column-level properties that cannot be inferred from a single value."""

    unit: str | None = None
    digits: str | None = None  # The format of dates that look like numbers.
    format: str | None = None
    order: str | None = None


def _scale_to_nanoseconds(counts: np.ndarray, unit: int | np.ndarray) -> np.ndarray:
    whole = np.clip(counts, -(MAX_TIMESTAMP // unit), MAX_TIMESTAMP // unit)
    if counts.dtype.kind != "f":
        return whole * unit
    # A float64 holds a present-day time to the microsecond; the digits below that are noise.
    return np.floor(whole).astype(np.int64) * unit + np.rint(whole % 1 * unit / 1000).astype(np.int64) * 1000


def _from_counts(values: pa.Array, unit: str | None) -> pa.Array:
    if pa.types.is_floating(values.type):
        values = null_unless(pc.is_finite(values), values)
    elif unit and unit != "days":
        earliest, latest = pc.min_max(values).as_py().values()
        if earliest is None or MIN_TIMESTAMP <= earliest * UNITS[unit] <= latest * UNITS[unit] <= MAX_TIMESTAMP:
            return values if unit == "ns" else pc.multiply(values, UNITS[unit])
    counts = (values.fill_null(0) if values.null_count else values).to_numpy()
    if unit is not None:
        result = _scale_to_nanoseconds(counts - SPREADSHEET_1970 if unit == "days" else counts, UNITS[unit])
    else:
        low, high = np.searchsorted(UNIT_BOUNDS, [counts.min(initial=MAX_TIMESTAMP), counts.max(initial=0)], "right")
        finer = low if low == high else np.searchsorted(UNIT_BOUNDS, counts, "right")
        result = _scale_to_nanoseconds(counts, c.SECOND // 1000**finer)
    if not values.null_count and result.min(initial=0) >= MIN_TIMESTAMP:
        return pa.array(result)
    return pa.array(result, mask=values.is_null().to_numpy(zero_copy_only=False) | (result < MIN_TIMESTAMP))


def _strptime(values: pa.Array, formats: Iterable[str]) -> pa.Array:
    """Parse each value with the first of `formats` that matches it."""
    readings = (pc.strptime(values, format, "s", error_is_null=True).cast(pa.int64()) for format in formats)
    return pc.coalesce(*(_from_counts(seconds, "s") for seconds in readings))


def _extract_dates(values: pa.Array) -> pa.Array:
    """Return the date part of each value, as tokens separated by single spaces."""
    dates = pc.replace_substring_regex(values, TIME_OF_DAY_PATTERN, " ", max_replacements=1)
    distinct = pc.dictionary_encode(dates)
    bare = pc.replace_substring_regex(
        distinct.dictionary, r"(?i)^(?:mon|tue|wed|thu|fri|sat|sun)[a-z]*|(\d)(?:st|nd|rd|th)\b|(sep)t\b", r"\1\2"
    )
    return pc.utf8_trim_whitespace(pc.replace_substring_regex(bare, r"[-/.,\s]+", " ")).take(distinct.indices)


def _parse_times_of_day(values: pa.Array) -> np.ndarray:
    """Nanoseconds from the date's midnight in UTC; 0 for a date alone."""
    groups = pc.extract_regex(values, TIME_OF_DAY_PATTERN)

    def get_group(name: str) -> pa.Array:
        return pc.struct_field(groups, name).fill_null("")

    def get_number(name: str) -> np.ndarray:
        return pc.utf8_lpad(get_group(name), 1, "0").cast(pa.int64()).to_numpy()

    def has_value(name: str, value: str) -> np.ndarray:
        return pc.equal(pc.ascii_lower(get_group(name)), value).to_numpy(zero_copy_only=False)

    hours = np.where(has_value("half", ""), get_number("hour"), get_number("hour") % 12 + 12 * has_value("half", "pm"))
    zone = np.where(has_value("sign", "-"), -1, 1) * (get_number("zone_hour") * 60 + get_number("zone_minute"))
    seconds = (hours * 60 + get_number("minute") - zone) * 60 + get_number("second")
    return seconds * c.SECOND + pc.utf8_rpad(get_group("fraction"), 9, "0").cast(pa.int64()).to_numpy()


def _from_dates(values: pa.Array, time_format: TimestampFormat) -> pa.Array:
    dates = _extract_dates(values)
    if time_format.order is None:
        raise_if_any(
            pc.match_substring_regex(dates, AMBIGUOUS_DATE_PATTERN),
            f"could have its day or its month first: {DATE_ORDER_HINT}",
        )
    distinct = pc.dictionary_encode(dates)
    days = _strptime(distinct.dictionary, (*DATE_ORDERS.get(time_format.order or "", ()), *DATE_FORMATS))
    return pc.add(days.take(distinct.indices), _parse_times_of_day(values))


def _contains_substring(values: pa.Array, substring: str) -> bool:
    return pc.match_substring(values, substring).true_count > 0


def _from_iso(values: pa.Array) -> pa.Array | None:
    if _contains_substring(values[:16], " UTC"):
        values = pc.replace_substring(values, " UTC", "Z")
    for iso in (pa.timestamp("ns"), pa.timestamp("ns", "UTC")):
        if (timestamps := cast_or_none(values, iso)) is not None:
            return _from_counts(timestamps.cast(pa.int64()), "ns")
    return None


def _from_text(values: pa.Array, time_format: TimestampFormat) -> pa.Array:
    """Parse with one cast if all values have the same format, and otherwise per value, with the same result."""
    if (counts := cast_or_none(values, pa.int64())) is not None:
        return _from_counts(counts, time_format.unit)
    if time_format.format:
        given = _strptime(values, [time_format.format])
        if given.null_count == values.null_count:
            return given
        return pc.coalesce(given, _from_text(null_unless(given.is_null(), values), replace(time_format, format=None)))
    if (timestamps := _from_iso(values)) is not None:
        return timestamps
    counts = cast_or_none(values, pa.float64())
    if counts is not None and (pc.max(counts).as_py() or 0) < 2**53 and not _contains_substring(values, "E"):
        return _from_counts(counts, time_format.unit)
    rounded = pc.match_substring_regex(values, r"^\d([.,]\d{1,5})?E\+\d+$")
    raise_if_any(rounded, "has been rounded by a spreadsheet: export the times in full, or as dates")
    if (grouped := pc.match_substring_regex(values, GROUPED_DIGITS_PATTERN)).true_count:
        values = pc.if_else(grouped, pc.replace_substring_regex(values, r"\D", ""), values)
    pointed = pc.replace_substring(values, ",", ".")
    numeric = pc.match_substring_regex(pointed, NUMBER)
    whole = pc.match_substring_regex(values, r"^-?[1-8]?\d{1,18}$")
    return pc.coalesce(
        _from_counts(null_unless(whole, values).cast(pa.int64()), time_format.unit),
        _from_counts(null_unless(numeric, pointed).cast(pa.float64()), time_format.unit),
        _from_dates(null_unless(pc.invert(numeric), values), time_format),
    )


def parse_timestamps(values: pa.Array, time_format: TimestampFormat) -> pa.Array:
    """Return int64 nanoseconds, null where a value is blank or invalid. A time without an offset is in UTC."""
    if pa.types.is_date(values.type):
        values = values.cast(pa.timestamp("s"))
    if pa.types.is_timestamp(values.type):
        return _from_counts(values.cast(pa.int64()), values.type.unit)
    if time_format.digits:
        digits = pc.replace_substring_regex(parse_text(values), r"\.0+$", "")
        if time_format.digits == "%Y":
            return _strptime(pc.binary_join_element_wise(digits, "1 1", " "), ["%Y %m %d"])
        return _strptime(digits, [time_format.digits])
    if values.type == pa.float32():
        raise_if_any(
            pc.greater(values, 2**24), "is a float32, too coarse to keep events in order: export the times as int64"
        )
    if pa.types.is_integer(values.type) or pa.types.is_floating(values.type):
        wide = pa.int64() if pa.types.is_integer(values.type) else pa.float64()
        return _from_counts(values.cast(wide, safe=False), time_format.unit)
    return _from_text(parse_text(values), time_format)


def is_time_of_day(sample: pa.Array) -> bool:
    """Whether most of `sample`, which is text, has the form HH:MM[:SS] or HHMMSS."""
    matches = pc.match_substring_regex(parse_optional_text(sample), rf"^({CLOCK_TIME_PATTERN}|\d{{1,6}}(\.0+)?)$")
    return matches.true_count > matches.false_count


def check_time_of_day(location: str, sample: pa.Array) -> None:
    """Raise if the numbers in `sample` are not clearly HHMMSS."""
    numbers = sample.filter(pc.match_substring_regex(sample, r"^\d+(\.0+)?$")).cast(pa.float64()).to_numpy()
    if numbers.any() and not (10_000 <= numbers.max() < 240_000 and (numbers % 100 < 60).all()):
        raise InputError(
            f"{location}: the unit of times of day like {numbers.max():.0f} is ambiguous. Write them as HH:MM:SS, or "
            f"to use the date alone, {format_setting(c.TIME_OF_DAY, 'none')} with {format_setting(c.TIME, 'NAME')}"
        )


def add_time_of_day(dates: pa.Array, values: pa.Array) -> pa.Array:
    """Add each time of day in `values` to its date. The result is null where the time of day is invalid.

    A date without a time of day, or with one of its own, is unchanged.
    """
    distinct = pc.dictionary_encode(parse_optional_text(values).fill_null("0"))
    padded = pc.utf8_lpad(pc.replace_substring_regex(distinct.dictionary, r"^(\d+)\.0+$", r"\1"), 6, "0")
    is_clock_time = pc.match_substring(distinct.dictionary, ":")
    texts = pc.if_else(
        is_clock_time, distinct.dictionary, pc.replace_substring_regex(padded, r"^(..)(..)(..)$", r"\1:\2:\3")
    )
    texts = pc.binary_join_element_wise(" ", texts, "")
    offsets = null_unless(
        pc.match_substring_regex(texts, f"^{TIME_OF_DAY_PATTERN}$"), pa.array(_parse_times_of_day(texts))
    )
    is_midnight = dates.fill_null(0).to_numpy() % c.DAY == 0
    return pc.if_else(is_midnight, pc.add(dates, offsets.take(distinct.indices)), dates)


def _get_date_order(format: str) -> str | None:
    fields = "".join(re.findall(r"%([dmyY])", format)).lower()
    return {"dmy": "%d/%m/%Y", "mdy": "%m/%d/%Y", "ymd": "%y/%m/%d"}.get(fields)


def _find_ambiguous_dates(values: pa.Array) -> pa.Array:
    """The distinct dates that could have the day or the month first."""
    values = parse_text(values).drop_null()
    # The first word is nearly always the date, and there are few distinct ones to look at.
    words = pc.dictionary_encode(pc.list_element(pc.split_pattern(values, " ", max_splits=1), 0))
    dates = _extract_dates(words.dictionary)
    others = values.filter(pc.invert(pc.match_substring_regex(dates, AMBIGUOUS_DATE_PATTERN)).take(words.indices))
    dates = pa.concat_arrays([dates, _extract_dates(others)]).unique()
    return dates.filter(pc.match_substring_regex(dates, AMBIGUOUS_DATE_PATTERN))


def _add_fast_format(time_format: TimestampFormat, sample: pa.Array) -> TimestampFormat:
    """Add a strptime format that parses most of `sample` identically, since a single format is much faster."""
    sample = sample[:50]
    if not len(sample) or _from_iso(sample) is not None or cast_or_none(sample, pa.float64()) is not None:
        return time_format
    with suppress(InvalidValueError):  # Raised again during the read, with its row number.
        expected = _from_text(sample, time_format)
        for date, mark, clock in product(
            (*DATE_ORDERS.get(time_format.order or "", ()), *DATE_FORMATS), "/.- ", TIME_OF_DAY_FORMATS
        ):
            read = _strptime(sample, [format := date.replace(" ", mark) + clock])
            if read.null_count < len(sample) / 2 and not pc.not_equal(read, expected).true_count:
                return replace(time_format, format=format)
    return time_format


def _format_example(dates: pa.Array) -> str:
    return dates[0].as_py().replace(" ", "/")


def _infer_date_order(location: str, dates: pa.Array) -> str:
    """Return the only day and month order that parses every parsable date."""
    readings = {order: _strptime(dates, formats) for order, formats in DATE_ORDERS.items()}
    if (pc.max(readings["%y/%m/%d"]).as_py() or MAX_TIMESTAMP) > time.time_ns():
        del readings["%y/%m/%d"]
    readable = pc.coalesce(*readings.values()).is_valid()
    fitting = [order for order, days in readings.items() if days.is_valid().equals(readable)]
    if not fitting:
        misfits = (dates.filter(pc.and_(readable, days.is_null())) for days in readings.values())
        examples = " and ".join(sorted({_format_example(misfit) for misfit in misfits}))
        raise InputError(f"{location} has dates in more than one order, such as {examples}: write them all one way")
    for other in fitting[1:]:
        if len(differing := dates.filter(pc.not_equal(readings[fitting[0]], readings[other]))):
            choices = " or ".join(f"--set read.time_format={order}" for order in fitting)
            raise InputError(
                f"{location}: the order of day and month is ambiguous in {_format_example(differing)}: {choices}"
            )
    return fitting[0]


def infer_time_format(
    location: str, sample: pa.Array, read_column: Callable[[], Iterable[pa.Array]], read: ParsingConfig, years: bool
) -> TimestampFormat:
    """Infer a column's format from `sample`, and from `read_column()` if the day and month order is ambiguous."""
    sample = pc.replace_substring_regex(parse_optional_text(sample).drop_null(), r"\.0+$", "")

    def is_mostly(pattern: str) -> bool:
        return pc.match_substring_regex(sample, f"^({pattern})$").true_count > 0.9 * len(sample)

    if years and is_mostly(r"(1[89]|20)\d\d"):
        return TimestampFormat(digits="%Y")
    if read.time_format and re.fullmatch("(%[YymdHMS])+", read.time_format) and is_mostly(r"\d+"):
        return TimestampFormat(digits=read.time_format)
    if not (years or read.time_format) and is_mostly(CLOCK_TIME_PATTERN):
        hint = f"Name both columns: {format_setting(c.TIME, 'DATE')} {format_setting(c.TIME_OF_DAY, 'TIME')}"
        raise InputError(f"{location} has times of day without dates, such as {sample[0]}. {hint}")
    if read.time_unit is None:
        for format, pattern in DIGIT_FORMATS.items():
            if is_mostly(pattern):
                return TimestampFormat(digits=format)
        if is_mostly(r"[34]\d{4}([.,]\d+)?"):
            raise InputError(
                f"{location}: {sample[0]} could be a spreadsheet's count of days, or seconds: "
                "--set read.time_unit=days or --set read.time_unit=s"
            )
    if read.time_format:
        time_format = TimestampFormat(read.time_unit, format=read.time_format, order=_get_date_order(read.time_format))
        # A format for the date alone also serves dates that have a time of day.
        fits = _strptime(sample, [read.time_format]).null_count < len(sample)
        return time_format if fits or read.time_format.count("%") != 3 else _add_fast_format(time_format, sample)
    if len(sample) and not len(_find_ambiguous_dates(sample)):
        return _add_fast_format(TimestampFormat(read.time_unit), sample)
    dates = pa.chunked_array(map(_find_ambiguous_dates, read_column()), pa.string()).unique()
    return _add_fast_format(
        TimestampFormat(read.time_unit, order=_infer_date_order(location, dates) if len(dates) else None), sample
    )
