import gzip
import lzma
import time

import pydantic
import pytest

from distrec.config.reading import ReaderConfig
from distrec.data.formats.text import MAX_RECORD_BYTES
from distrec.data.schema import columns as c
from distrec.data.schema.values import MAX_ID_BYTES, MAX_TEXT_BYTES
from tests.reading.cases import CSV, EVENTS, PLAIN, to_json, to_parquet, to_zip
from tests.reading.support import build_log, get_error_message, read_events

LONG = build_log(c.TIME, range(100_000, 300_000)).encode()
PARQUET = to_parquet(EVENTS)
BAD_FILES = {
    "empty.csv": ("", "is empty"),
    "blank.csv": ("\n \n", "is empty"),
    "empty.jsonl.gz": (gzip.compress(b""), "is empty"),
    "empty.parquet": ("", "it is empty"),
    "header.csv": ("user,item\n", "has no rows"),
    "no-item.csv": ("user,thing\nu,i\n", "no item_id column. Its columns are 'user', 'thing'"),
    "time-of-day.csv": ("user,item,day,time\nu,i,2021-03-04,9:30:00 PM\n", "--set columns.time_of_day=TIME"),
    "minutes.csv": ("user,item,date,time\nu,i,2021-03-04,1530\n", "times of day like 1530 is ambiguous"),
    "no-header.csv": ("u,i\nu,j\n", "read.header=user_id,item_id"),
    "short.csv.gz": (gzip.compress(CSV.encode())[:-20], "truncated"),
    "long.csv.gz": (gzip.compress(LONG, 1)[:-4], "truncated"),
    "short.csv.xz": (lzma.compress(CSV.encode())[:-20], "truncated"),
    "plain.csv.gz": (CSV, "cannot be decompressed"),
    "short.parquet": (PARQUET[:-50], "truncated"),
    "damaged.parquet": (PARQUET[:4] + bytes(200) + PARQUET[204:], "damaged"),
    "short.jsonl": (to_json(EVENTS)[:-20], "line 24 is not valid JSON"),
    "lists.jsonl": (to_json([EVENTS[0], [1, 2]]), "line 2 is not a JSON object"),
    "nested.parquet": (to_parquet([{c.USER: {"key": 1}, c.ITEM: 1}]), "Its columns are 'user_id.key', 'item_id'"),
    "nested.jsonl": (to_json([{c.USER: 1, c.ITEM: 1}, {c.USER: {"id": 1}, c.ITEM: 1}]), "line 2: user_id is nested"),
    "two-users.jsonl": (to_json([{c.USER: [1, 2], c.ITEM: 1}]), "line 1: user_id [1, 2] has several values"),
    "latin.csv": (CSV.encode("latin-1"), "line 3 is not UTF-8 text"),
    "latin-late.csv": (LONG + b"\xe9,x,5\n", "line 200002 is not UTF-8 text"),
    "wide.csv": (CSV.encode("utf-16"), "read.encoding=utf-16"),
    "extra.csv": (PLAIN + "u,i,4,5,6\n", "line 26: 5 values for 4 columns"),
    "packed.csv": (gzip.compress(CSV.encode()), "end its name in .gz"),
    "book.csv": (to_zip(CSV), "a spreadsheet or a zip archive"),
    "book.xlsx": ("PK", "cannot be read as a workbook"),
    "book.xls": ("", "save it as CSV"),
}


@pytest.mark.parametrize("name", BAD_FILES)
def test_a_bad_file_is_named_with_the_cause(write_file, name):
    content, cause = BAD_FILES[name]
    path = write_file(content, name)
    message = get_error_message(path)
    assert message.startswith(path)
    assert cause in message


def test_nothing_there(write_file, tmp_path):
    assert "missing.csv: no such file" in get_error_message(tmp_path / "missing.csv")
    assert "no file was found" in get_error_message(tmp_path / "*.csv")
    assert "no file was found" in get_error_message(tmp_path)
    assert "https:// is not supported" in get_error_message("https://localhost/events.csv")
    assert "a list cannot be read" in get_error_message([1, 2])
    write_file("{}", "_delta_log/0.json")
    assert "cannot be read as a table in the Delta format" in get_error_message(tmp_path)


def test_a_wrong_or_unknown_encoding(write_file):
    assert "is not ASCII text" in get_error_message(write_file(CSV), encoding="ascii")
    with pytest.raises(pydantic.ValidationError, match="not a text encoding"):
        ReaderConfig(read={"encoding": "ansi-9"})


@pytest.mark.parametrize(("column", "limit"), [(c.TEXT, MAX_TEXT_BYTES), (c.ITEM, MAX_ID_BYTES)])
def test_the_limits_on_values(write_file, column, limit):
    assert read_events(write_file(build_log(column, ["a" * limit])))[column] == ["a" * limit]
    message = get_error_message(write_file(build_log(column, ["a", "a" * (limit + 1)])))
    assert f"line 3: {column} 'aaa" in message
    assert message.endswith(f"longer than the limit of {limit:,} bytes")
    assert len(message) < 400


def test_an_endless_line_is_rejected_without_reading_it_all(write_file):
    endless = gzip.compress(b"user,item\nu,i\nu,") + gzip.compress(b"a" * MAX_RECORD_BYTES) * 500
    start = time.process_time()
    assert "line 3: a record is longer than the limit of 16 MiB" in get_error_message(write_file(endless, "e.csv.gz"))
    assert time.process_time() - start < 3
