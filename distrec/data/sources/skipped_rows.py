"""Decides whether the skipped rows of an input are an error, and finds the setting that would recover them."""

import re
from contextlib import suppress
from dataclasses import replace
from typing import NoReturn

import pyarrow as pa
import pyarrow.compute as pc

from distrec.core import telemetry
from distrec.core.errors import InputError
from distrec.data.schema import columns as c
from distrec.data.schema import values
from distrec.data.schema.column_resolver import TIME_LIKE, format_setting
from distrec.data.schema.timestamps import TimestampFormat
from distrec.data.sources.planned_file import PlannedFile
from distrec.data.sources.planning import ReadPlan
from distrec.data.sources.split_reader import (
    ANONYMOUS,
    BAD_TIME,
    FAULTS,
    FUTURE,
    ITEMLESS,
    NO_ITEM,
    NO_TIME,
    ROUNDED_ID,
    convert_chunk,
)

MAX_FAULT_FRACTION = 0.01
HINTS = {
    BAD_TIME: " Give the format, as in --set read.time_format=%d/%m/%Y.",
    NO_TIME: " To take the rows in file order, --set columns.timestamp=none.",
    FUTURE: " If the times are in another unit, say which, as in --set read.time_unit=ms.",
    ROUNDED_ID: f" It {values.ROUNDED_ID}.",
}
ITEM_LIKE = re.compile(r"(?i)sku|(item|product|article|variant)s?[ ._]*(id|code)")
# For each reason, the column that another input column could replace, and a pattern for that one's name.
REPLACEMENTS = {
    ANONYMOUS: (c.SESSION, re.compile(r"(?i)anon|pseudo|cookie|device|visitor|session|client|customer|user|e-?mail")),
    NO_ITEM: (c.ITEM, ITEM_LIKE),
    ITEMLESS: (c.ITEM, ITEM_LIKE),
    NO_TIME: (c.TIME, TIME_LIKE),
    BAD_TIME: (c.TIME, TIME_LIKE),
}
MAX_TRIED_FILES = 3
MAX_TRIED_COLUMNS = 8


def _describe_first_skipped(plan: ReadPlan, reason: str) -> str:
    """Describe the location of the first row skipped for `reason`, with its time if that is the cause."""
    for index, file in enumerate(plan.files):
        for chunk in map(file.load_chunk, file.source.read_split(file.names)):
            if (at := pc.index(convert_chunk(plan, file, chunk, index)[c.SKIPPED], reason).as_py()) >= 0:
                details = file.format_location(chunk[0][at].as_py())
                if reason in (BAD_TIME, FUTURE):
                    times = (chunk[1][name][at : at + 1] for name in (c.TIME, c.TIME_OF_DAY) if name in chunk[1])
                    details += f" ({' '.join(str(time.cast(pa.string())[0])[:60] for time in times)!r})"
                return f" The first with {reason} is {details}."
    return ""


def _count_sample_reasons(plan: ReadPlan, file: PlannedFile, reason: str) -> tuple[int, int]:
    """Count the usable rows in the first chunk of `file`, and those skipped for `reason`."""
    if (chunk_loader := next(file.source.read_split(file.names, sample=True), None)) is None:
        return 0, 0
    reasons = convert_chunk(plan, file, file.load_chunk(chunk_loader), 0)[c.SKIPPED].combine_chunks()
    return reasons.null_count, pc.equal(reasons, reason).true_count


def _suggest_column(plan: ReadPlan, reason: str) -> str:
    """Suggest the ignored column that recovers the most rows skipped for `reason`, if it recovers half of a sample."""
    if reason not in REPLACEMENTS:
        return ""
    column, pattern = REPLACEMENTS[reason]
    trial_plan = (
        replace(plan, time_formats=plan.time_formats | {c.TIME: TimestampFormat()}) if column == c.TIME else plan
    )
    key = "catalogue_id" if column == c.ITEM and c.USER not in plan.columns else column
    for file in plan.files[:MAX_TRIED_FILES]:
        names = [name for name in file.source.get_schema() if name not in file.names and pattern.search(name)]
        usable_count, skipped_count = _count_sample_reasons(plan, file, reason) if names else (0, 0)
        counts = {}
        for name in names[:MAX_TRIED_COLUMNS] if skipped_count else ():
            with suppress(InputError):
                trial = replace(file, columns=file.columns | {column: (name,)})
                counts[name] = _count_sample_reasons(trial_plan, trial, reason)[0]
        if counts and counts[best := max(counts, key=counts.__getitem__)] >= usable_count + skipped_count / 2:
            return f" Rows with {reason} have a value in {best!r}: to read it, {format_setting(key, best)}"
    return ""


def check_skipped(plan: ReadPlan, skipped: dict[str, int], row_count: int) -> None:
    """Raise if too many rows are faulty or none is usable. `row_count` includes the skipped rows."""
    if not row_count:
        raise InputError(f"{plan.name} has no rows")
    counts = {reason: skipped[reason] for reason in FAULTS if skipped.get(reason)}
    if sum(counts.values()) > MAX_FAULT_FRACTION * row_count:
        raise_skipped(plan, f"over {MAX_FAULT_FRACTION:.0%} of the rows cannot be used", counts, row_count)
    if sum(skipped.values()) >= row_count:
        raise_skipped(plan, "no row can be used", {reason: n for reason, n in skipped.items() if n}, row_count)
    for reason in (ANONYMOUS, ITEMLESS):
        if skipped.get(reason, 0) > MAX_FAULT_FRACTION * row_count and (hint := _suggest_column(plan, reason)):
            telemetry.log_message(hint.strip())


def raise_skipped(plan: ReadPlan, verdict: str, counts: dict[str, int], row_count: int) -> NoReturn:
    """Raise an error with the `counts` of skipped rows by reason, the first row of the commonest, and its fix."""
    tally = ", ".join(f"{count:,} with {reason}" for reason, count in counts.items())
    worst = max(counts, key=counts.__getitem__)
    details = _describe_first_skipped(plan, worst) + (_suggest_column(plan, worst) or HINTS.get(worst, ""))
    raise InputError(f"{plan.name}: {verdict}: {tally}, of {row_count:,}.{details}")
