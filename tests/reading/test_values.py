import uuid
from datetime import datetime

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

from distrec.config.reading import ReaderConfig
from distrec.core.errors import InputError
from distrec.data.schema import columns as c
from distrec.data.sources import read_items, to_id
from tests.reading.cases import to_json, to_parquet
from tests.reading.support import build_log, get_error_message, read_events

IDS = ["7", "007", "7.0", "1234567890123456789", "1234567890123456788", "NA", "null", "nan", "sku-9", "0", "1e5"]
MARCH_4 = 1_614_816_000


def build_table(column, values):
    return pa.table({c.USER: ["u"] * len(values), c.ITEM: ["i"] * len(values)} | {column: values})


def test_ids_stay_distinct_and_unchanged(write_file):
    rows = [{c.USER: value, c.ITEM: "i"} for value in IDS]
    for source in (
        write_file(build_log(c.USER, IDS)),
        write_file(to_json(rows), "e.jsonl"),
        write_file(to_parquet(rows), "e.parquet"),
    ):
        assert read_events(source)[c.USER] == IDS
    assert [to_id(value) for value in IDS] == IDS


def test_long_integer_ids_keep_every_digit(write_file):
    numbers = [2**63 - 1, 2**64 - 1, 7]
    sources = (
        write_file(to_json({c.USER: number, c.ITEM: 1} for number in numbers), "e.jsonl"),
        build_table(c.USER, pa.array(numbers, pa.uint64())),
        pd.DataFrame({c.USER: pd.Series([*numbers[:2], 7.0], dtype=object), c.ITEM: 1}),
    )
    for source in sources:
        assert read_events(source)[c.USER] == ["9223372036854775807", "18446744073709551615", "7"]


def test_integer_ids_survive_becoming_floats(write_file):
    frame = pd.DataFrame({c.USER: [7, None, 123456789012345], c.ITEM: 1})
    sources = (
        frame,
        write_file(frame.to_csv()),
        write_file(frame.to_csv(na_rep="NaN"), "nan.csv"),
        write_file(frame.to_parquet(), "e.parquet"),
        write_file(frame.to_json(orient="records", lines=True), "e.jsonl"),
        write_file(to_json(frame.to_dict("records")), "nan.jsonl"),
    )
    for source in sources:
        assert read_events(source)[c.USER] == ["7", None, "123456789012345"]


def test_ids_that_a_float_has_rounded_are_rejected(write_file):
    sources = (
        build_table(c.USER, [7.0, 2.0**53 + 2]),
        build_table(c.USER, pa.array([7.0, 2.0**24 + 2], pa.float32())),
        write_file(build_log(c.USER, ["7", "1.23457E+18"]), "excel.csv"),
        write_file(build_log(c.USER, [7.0, 1.2345678901234568e18]), "pandas.csv"),
        write_file(build_log(c.USER, [7.0, 2.0**53 + 2]), "pandas-short.csv"),
        write_file(to_json([{c.USER: "a", c.ITEM: 1}, {c.USER: 1e18, c.ITEM: 1}]), "e.jsonl"),
    )
    for source in sources:
        assert "stored as a float" in get_error_message(source)


def test_uuid_and_binary_ids():
    key = uuid.UUID(int=7)
    assert read_events(build_table(c.USER, pa.array([key.bytes], pa.uuid())))[c.USER] == [str(key)] == [to_id(key)]
    assert read_events(build_table(c.USER, [b"abc"]))[c.USER] == ["abc"]


def test_one_id():
    assert {to_id(value) for value in (7, 7.0, "7", " 7 ", np.int64(7), np.float32(7))} == {"7"}
    assert to_id(0) == "0"
    for bad in (None, "", True, float("nan"), 2.0**60, [7]):
        with pytest.raises(InputError):
            to_id(bad)


@pytest.mark.parametrize("per_second", [1, 1000])
def test_times_that_are_one_float32_keep_their_order(write_file, per_second):
    times = [1_700_000_000 * per_second + n for n in (3, 1, 2)]
    rows = [{c.USER: "u", c.ITEM: item, c.TIME: time} for item, time in zip("CAB", times, strict=True)]
    for source in (
        write_file(build_log(c.TIME, times)),
        write_file(to_json(rows), "e.jsonl"),
        write_file(to_parquet(rows), "e.parquet"),
    ):
        assert read_events(source)[c.TIME] == [time * c.SECOND // per_second for time in times]
    assert "float32" in get_error_message(build_table(c.TIME, pa.array(times).cast(pa.float32(), safe=False)))


@pytest.mark.parametrize(
    ("spelling", "after_midnight"),
    [
        ("1614816000.123456", 123_456_000),
        ("1614816000123.5", 123_500_000),
        ("1614816000000000001", 1),
        ("2021-03-04T00:00:00.000000001Z", 1),
        ("2021-03-04 05:30:00.5 +05:30", c.SECOND // 2),
        ("2021-03-03 16:00-08", 0),
        ("4 March 2021 12:05 AM", 300 * c.SECOND),
        ("March 4th 2021 at 12:05pm", 43_500 * c.SECOND),
        ("Thu Mar 04 2021 01:00:00 GMT+0100", 0),
    ],
)
def test_time_spellings(write_file, spelling, after_midnight):
    exact = MARCH_4 * c.SECOND + after_midnight
    assert read_events(write_file(build_log(c.TIME, [spelling])))[c.TIME] == [exact]
    assert read_events(write_file(build_log(c.TIME, [spelling, 5, "1 Jan 1970"])))[c.TIME] == [exact, 5 * c.SECOND, 0]


@pytest.mark.parametrize("spelling", ["2021-02-30", "2021-03-04 25:00", "2021-03-04 10:00 EST", "10:30", "soon"])
def test_what_is_no_time_is_not_guessed(write_file, spelling):
    message = get_error_message(write_file(build_log(c.TIME, ["2021-03-04", spelling])))
    assert f"line 3 ({spelling!r})" in message
    assert "read.time_format" in message


@pytest.mark.parametrize(("decider", "first"), [("13/01/2021", MARCH_4), ("01/13/2021", MARCH_4 + 30 * 86_400)])
def test_the_last_date_of_the_last_file_determines_the_order(write_file, tmp_path, small_blocks, decider, first):
    write_file(build_log(c.TIME, ["04/03/2021"] * 50), "a.csv")
    write_file(build_log(c.TIME, ["04/03/2021"] * 50 + [decider]), "b.csv")
    assert read_events(tmp_path)[c.TIME][:100] == [first * c.SECOND] * 100


def test_an_order_that_cannot_be_inferred_is_asked_for(write_file, small_blocks):
    path = write_file(build_log(c.TIME, ["01/01/2021", "04/03/2021"]))
    assert "04/03/2021: --set read.time_format=%d/%m/%Y or --set read.time_format=%m/%d/%Y" in get_error_message(path)
    assert read_events(path, time_format="%d/%m/%Y")[c.TIME][1] == MARCH_4 * c.SECOND
    assert read_events(path, time_format="%e/%m/%Y")[c.TIME][1] == MARCH_4 * c.SECOND
    assert "01/13/2021 and 13/01/2021" in get_error_message(write_file(build_log(c.TIME, ["13/01/2021", "01/13/2021"])))
    assert "%y/%m/%d" in get_error_message(write_file(build_log(c.TIME, ["21/03/04"])))
    assert "line 52: timestamp '04/03/2021'" in get_error_message(
        write_file(build_log(c.TIME, ["2021-03-04"] * 50 + ["04/03/2021"]))
    )


def test_numbers_that_are_not_epoch_times(write_file):
    assert "read.time_unit=days" in get_error_message(write_file(build_log(c.TIME, [44259.5])))
    assert read_events(write_file(build_log(c.TIME, [44259.5])), time_unit="days")[c.TIME] == [
        (MARCH_4 + 43_200) * c.SECOND
    ]
    assert read_events(write_file(build_log(c.TIME, [1500])), time_unit="ms")[c.TIME] == [1_500_000_000]
    assert "rounded by a spreadsheet" in get_error_message(write_file(build_log(c.TIME, ["1.61482E+12"])))


def test_a_placeholder_date_is_no_time(write_file):
    for source in (build_table(c.TIME, [datetime.min]), write_file(build_log(c.TIME, ["0001-01-01"]))):
        assert "1 with an unreadable time" in get_error_message(source)


def test_ratings(write_file):
    read = read_events(write_file(build_log(c.RATING, ["4.5", "", "NA", "nan", '"3,5"', " 2 ", "−1"])))
    assert read[c.RATING] == [4.5, None, None, None, 3.5, 2, -1]
    assert read[c.SKIPPED] == [None] * 7
    assert "line 3: rating 'good' is not a number" in get_error_message(write_file(build_log(c.RATING, [4, "good"])))
    assert "not a finite number" in get_error_message(write_file(build_log(c.RATING, ["inf"])))
    assert "thousands" in get_error_message(write_file(build_log(c.RATING, ['"1,234"'])))
    assert read_events(write_file("user;item;rating\nu;i;1,234\n"))[c.RATING] == [1.234]


def test_event_types_are_in_lower_case(write_file):
    assert read_events(write_file(build_log(c.EVENT_TYPE, ["View", " PURCHASE", ""])))[c.EVENT_TYPE] == [
        "view",
        "purchase",
        None,
    ]
    assert read_events(write_file(build_log(c.EVENT_TYPE, ["ｖｉｅｗ", "View.", "vue\u0301"])))[c.EVENT_TYPE] == [
        "view",
        "view",
        "vué",
    ]


def test_spellings_of_one_brand_or_category_are_one(write_file):
    path = write_file("sku,brand,genres\na,Café Inc.,Drama|drama\nb,NULL,N/A\nc,CAFE\u0301 INC,War|DRAMA\nd,Cafe,\n")
    items = read_items(path, ReaderConfig()).to_pydict()
    assert items[c.BRAND] == ["Café Inc.", None, "Café Inc.", "Cafe"]
    assert items[c.CATEGORIES] == [["Drama"], [], ["War", "Drama"], []]
