"""No row vanishes, and each can be found again."""

import csv

import pyarrow as pa
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from distrec.data.formats import columnar
from distrec.data.schema import columns as c
from distrec.data.sources import ANONYMOUS, FUTURE, read_all, read_split
from tests.reading.cases import EVENTS, to_csv, to_json, to_parquet
from tests.reading.support import build_log, build_plan, get_error_message, read_events


def test_each_unusable_row_has_its_reason(write_file):
    rows = ["u,i,5,", ",i,5,", "u, ,5,", "u,i,,", "u,i,NULL,", "u,i,soon,", "u,i,9999-12-31,", ",,,remark", "u"]
    table = read_all(build_plan(write_file("user,item,time,other\n" + "\n".join(rows))))
    assert table[c.SKIPPED].to_pylist() == [
        *(None, ANONYMOUS, "no item", "no time", "no time", "an unreadable time", FUTURE, "no item", "no item")
    ]


def test_a_session_stands_in_for_a_user_without_becoming_one(write_file):
    read = read_events(write_file("user_id,session_id,item_id\n7,1,a\n,7,b\n,,c\n"))
    assert read[c.USER] == ["7", "session:7", None]
    assert read[c.SKIPPED] == [None, None, ANONYMOUS]


def test_faulty_rows_stop_a_run_beyond_one_in_a_hundred(write_file):
    assert read_events(write_file(build_log(c.TIME, [5] * 99 + [""])))[c.SKIPPED].count("no time") == 1
    message = get_error_message(write_file(build_log(c.TIME, [5] * 98 + ["", ""])))
    assert "2 with no time, of 100" in message
    assert "events.csv, line 100" in message


def test_anonymous_and_future_rows_stop_a_run_only_if_nothing_is_left(write_file):
    assert read_events(write_file(build_log(c.USER, ["u", "", ""])))[c.SKIPPED] == [None, ANONYMOUS, ANONYMOUS]
    assert read_events(write_file(build_log(c.TIME, [5, 9_000_000_000])))[c.SKIPPED] == [None, FUTURE]
    assert "no row can be used: 1 with a time in the future" in get_error_message(
        write_file(build_log(c.TIME, [9_000_000_000]))
    )


def test_a_column_that_one_file_lacks_is_blank_there(write_file, tmp_path):
    write_file(build_log(c.RATING, [4]), "a.csv")
    write_file(build_log(c.TEXT, ["fine"]), "b.csv")
    read = read_events(tmp_path)
    assert (read[c.RATING], read[c.TEXT]) == ([4, None], [None, "fine"])


def test_rows_are_numbered_as_an_editor_does(write_file, small_blocks):
    path = write_file('Title\r\nuser,item,text,other\r\nu,a,"1\r\n2",\r\n\r\nu,b,,"1\n2\n3"\r\nu,c,,\r\n')
    assert read_events(path)[c.ROW] == [3, 6, 9]
    assert build_plan(path).format_location(0, 9) == f"{path}, line 9"
    assert read_events(write_file("\n" + to_json(EVENTS[:2]).replace("}\n", "}\n\n"), "e.jsonl"))[c.ROW] == [2, 4]


@settings(max_examples=150, deadline=None, database=None, suppress_health_check=list(HealthCheck))
@given(st.lists(st.tuples(*[st.text('a,"\n', max_size=12)] * 2), min_size=1, max_size=20), st.booleans())
def test_blocks_are_never_cut_inside_a_quoted_value(write_file, small_blocks, cells, quote_all):
    rows = [{"other": other, c.USER: "u", c.ITEM: str(n), c.TEXT: text} for n, (other, text) in enumerate(cells)]
    read = read_events(write_file(to_csv(rows, quoting=csv.QUOTE_ALL if quote_all else csv.QUOTE_MINIMAL)))
    assert read[c.ITEM] == [row[c.ITEM] for row in rows]
    assert read[c.TEXT] == [row[c.TEXT].strip() or None for row in rows]


@pytest.mark.parametrize("later", [[], ["fine"] * 9, ["fine", '"Good, really"', "fine"], ['a 5" screen', "fine"]])
def test_a_stray_quote_does_not_swallow_rows(write_file, later):
    texts = ["fine", '"Best ever', *later]
    assert "line 3: a quote is opened and not closed" in get_error_message(write_file(build_log(c.TEXT, texts)))


def test_small_files_that_are_parsed_together_keep_their_lines(write_file, tmp_path):
    for name, texts in {"a": ["1", '"2\n2"', "3"], "b": [], "c": ["4\n", "5"]}.items():
        write_file(build_log(c.TEXT, texts), f"{name}.csv")
    events = read_events(tmp_path)
    assert (events[c.FILE], events[c.ROW]) == ([0, 0, 0, 2, 2], [2, 3, 5, 2, 4])
    write_file(build_log(c.TEXT, ["a"] * 9 + ['"open']), "b.csv")
    write_file(build_log(c.TEXT, ['closed"']), "c.csv")
    assert "b.csv, line 11: a quote is opened" in get_error_message(tmp_path)


def test_quotes_can_be_plain_text(write_file, small_blocks):
    texts = ['a 5" screen', "fine"] * 9
    assert read_events(write_file(build_log(c.TEXT, texts)))[c.TEXT] == texts
    assert read_events(write_file(build_log(c.TEXT, ['"Best ever', "fine"])), quotes=False)[c.TEXT] == [
        '"Best ever',
        "fine",
    ]


def test_a_large_parquet_file_is_read_in_splits_of_bounded_tables(write_file, monkeypatch):
    monkeypatch.setattr(columnar, "SPLIT_BYTES", 1)
    monkeypatch.setattr(columnar, "CHUNK_ROWS", 3)
    read_plan = build_plan(write_file(to_parquet(EVENTS), "e.parquet"))
    tables = [table for split in read_plan.splits for table in read_split(read_plan, split)]
    assert (len(read_plan.splits), max(map(len, tables))) == (5, 3)
    assert pa.concat_tables(tables)[c.ROW].to_pylist() == list(range(1, 25))
    assert pa.concat_tables(tables)[c.ITEM].to_pylist() == [row[c.ITEM] for row in EVENTS]
