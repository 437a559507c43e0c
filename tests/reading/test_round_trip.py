"""Random events, written in any supported dialect, are read back unchanged or rejected, and never as other events."""

import csv
import gzip
import itertools
import json
import re
from datetime import UTC, datetime

import pyarrow as pa
import pytest
from hypothesis import HealthCheck, example, given, settings
from hypothesis import strategies as st

from distrec.core.errors import InputError
from distrec.data.schema import columns as c
from tests.reading.cases import map_columns, to_csv, to_json, to_parquet, write_files
from tests.reading.export_cases import format_time, serialize_parquet
from tests.reading.support import read_events
from tests.reading.tables import TABLE_WRITERS, to_xlsx

IDS = st.sampled_from(["7", "007", "1234567890123456789", "1.10", "NA", "a b", 'a"', '"a', "a,b", "a\\", "é;|"])
TEXTS = st.lists(st.sampled_from([*'a1 ,;|\t\n"\\', "é"]), max_size=8).map(lambda parts: "".join(parts).strip() or None)
EVENTS = st.lists(
    st.tuples(IDS, TEXTS, IDS, st.integers(1_500_000_000, 1_700_000_000)).map(
        lambda values: dict(zip((c.USER, c.TEXT, c.ITEM, c.TIME), values, strict=True))
    ),
    min_size=1,
    max_size=6,
)
PLAIN_EVENTS = [{c.USER: "7", c.TEXT: "a", c.ITEM: "007", c.TIME: 1_710_346_500}]


def to_spark_csv(rows):
    def format_cell(value):
        text = "" if value is None else str(value)
        return '"' + re.sub(r'(["\\])', r"\\\1", text) + '"' if re.search(r'[",\n]', text) else text

    return "".join(",".join(map(format_cell, row)) + "\n" for row in [rows[0], *(row.values() for row in rows)])


def to_unquoted_tsv(rows):
    return "".join("\t".join(str(x or "") for x in row) + "\n" for row in [rows[0], *(row.values() for row in rows)])


def split_time(rows, date_format, time_format):
    times = ({"date": format_time(x[c.TIME], date_format), "time": format_time(x[c.TIME], time_format)} for x in rows)
    return [row | time for row, time in zip(map_columns(rows, timestamp=None), times, strict=True)]


def nest_events(rows):
    groups = itertools.groupby(rows, lambda row: row[c.USER])
    return [{"user": {"id": user}, "events": map_columns(group, user_id=None)} for user, group in groups]


def to_workbook(rows):
    rows = map_columns(rows, timestamp=lambda seconds: datetime.fromtimestamp(seconds, UTC).replace(tzinfo=None))
    return to_xlsx(Events=[list(rows[0]), *(row.values() for row in rows)])


# The file name, the writer and the settings that its user would know.
DIALECTS = {
    **{
        f"delimiter-{ord(x)}": ("e.csv", lambda rows, x=x: to_csv(rows, delimiter=x, lineterminator="\r\n"), {})
        for x in ",;\t|"
    },
    "all-quoted": ("e.csv.gz", lambda rows: gzip.compress(to_csv(rows, quoting=csv.QUOTE_ALL).encode()), {}),
    "backslash": ("e.csv", to_spark_csv, {"escape": "backslash"}),
    "unquoted": ("e.tsv", to_unquoted_tsv, {"quotes": False}),
    "utf-16": ("e.csv", lambda rows: to_csv(rows).encode("utf-16"), {"encoding": "utf-16"}),
    "day-first": ("e.csv", lambda rows: to_csv(split_time(rows, "%d/%m/%Y", "%I:%M:%S %p")), {}),
    "digits": ("e.csv", lambda rows: to_csv(split_time(rows, "%Y%m%d", "%H%M%S")), {}),
    "json-lines": ("e.jsonl", to_json, {}),
    "json-document": ("e.json", lambda rows: json.dumps({"events": rows}, indent=1), {}),
    "json-nested": ("e.jsonl", lambda rows: to_json(nest_events(rows)), {}),
    "parquet": ("e.parquet", to_parquet, {}),
    "parquet-nested": ("e.parquet", lambda rows: serialize_parquet(pa.Table.from_pylist(nest_events(rows))), {}),
    "xlsx": ("e.xlsx", to_workbook, {}),
}
run_seeded = settings(deadline=None, derandomize=True, database=None, suppress_health_check=list(HealthCheck))


def assert_round_trip(rows, uri, **read):
    try:
        events = read_events(uri, **read)
    except InputError:
        assert rows != PLAIN_EVENTS
        return
    assert events[c.SKIPPED] == [None] * len(rows)
    expected = map_columns(rows, timestamp=lambda seconds: seconds * c.SECOND)
    assert {name: events[name] for name in rows[0]} == {name: [row[name] for row in expected] for name in rows[0]}


@pytest.mark.parametrize("dialect", DIALECTS)
@settings(run_seeded, max_examples=25)
@given(rows=EVENTS)
@example(rows=PLAIN_EVENTS)
def test_files(tmp_path, dialect, rows):
    name, serialize, read = DIALECTS[dialect]
    if dialect == "unquoted":
        rows = map_columns(rows, text=lambda text: text and re.sub(r"[\t\n]", " ", text))
    assert_round_trip(rows, write_files(tmp_path, {name: serialize(rows)}), **read)


@pytest.mark.parametrize("table_format", TABLE_WRITERS)
@settings(run_seeded, max_examples=4)
@given(rows=EVENTS)
@example(rows=PLAIN_EVENTS)
def test_tables(tmp_path_factory, table_format, rows):
    directory = tmp_path_factory.mktemp(table_format)
    writer = TABLE_WRITERS[table_format](directory / "table", directory)
    schema = pa.schema((name, c.TYPES[name]) for name in rows[0])
    writer.append_rows(pa.Table.from_pylist([PLAIN_EVENTS[0] | {c.USER: "deleted"}, *rows], schema))
    writer.delete_user("deleted")
    assert_round_trip(rows, writer.root)
