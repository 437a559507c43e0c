"""A text file gives the same rows, line numbers and errors in splits as it does whole."""

import csv

import pyarrow as pa
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from distrec.core import storage
from distrec.core.errors import InputError
from distrec.data.formats import text
from distrec.data.schema import columns as c
from distrec.data.sources import build_read_plan, file_splitting, read_all, read_split, split_large_files
from distrec.runtime.local_data import LocalDataExecutor
from tests.reading.cases import CSV, EVENT_CASES, to_csv
from tests.reading.support import OPTIONAL, REQUIRED, build_log, build_plan


@pytest.fixture
def read_splits(monkeypatch):
    """The tables of a plan's splits, when a split is about `size` bytes."""

    def read_tables(read_plan, size):
        monkeypatch.setattr(file_splitting, "SPLIT_BYTES", size)
        read_plan = split_large_files(read_plan, LocalDataExecutor().map_tasks)
        return [pa.concat_tables(read_split(read_plan, split)) for split in read_plan.splits]

    return read_tables


@pytest.mark.parametrize("name", EVENT_CASES)
def test_every_case(name, tmp_path, read_splits):
    read_plan = build_read_plan(EVENT_CASES[name].write_input(tmp_path), EVENT_CASES[name].reading, REQUIRED, OPTIONAL)
    assert pa.concat_tables(read_splits(read_plan, 131)).equals(read_all(read_plan))


@settings(max_examples=100, deadline=None, derandomize=True, database=None, suppress_health_check=list(HealthCheck))
@given(
    st.lists(st.tuples(*[st.text('a,"\n', max_size=12)] * 2), min_size=1, max_size=8),
    st.sampled_from([csv.QUOTE_ALL, csv.QUOTE_MINIMAL]),
    st.sampled_from(["\n", "\r\n"]),
    st.integers(3, 30),
)
def test_no_split_begins_inside_a_quoted_value(write_file, read_splits, cells, quoting, line_end, size):
    rows = [{"other": other, c.USER: "u", c.ITEM: str(n), c.TEXT: text} for n, (other, text) in enumerate(cells)]
    read_plan = build_plan(write_file(('A 5" title\n' + to_csv(rows, quoting=quoting)).replace("\n", line_end)))
    table = pa.concat_tables(read_splits(read_plan, size))
    assert table[c.TEXT].to_pylist() == [row[c.TEXT].strip() or None for row in rows]
    assert table.equals(read_all(read_plan))


def test_a_review_that_looks_like_rows_stays_a_review(write_file, read_splits):
    review = "x,y,z\n" * 50 + "end"
    tables = read_splits(build_plan(write_file(build_log(c.TEXT, ["a"] * 20 + [f'"{review}"'] + ["b"] * 20))), 40)
    assert len(tables) > 4
    assert pa.concat_tables(tables)[c.TEXT].to_pylist() == ["a"] * 20 + [review] + ["b"] * 20


def test_a_file_that_is_nearly_all_quoted_lines_is_still_divided(write_file, read_splits):
    review = "x\n" * 40 + "end"
    tables = read_splits(build_plan(write_file(build_log(c.TEXT, [f'"{review}"'] * 20))), 300)
    assert max(map(len, tables)) <= 5
    assert pa.concat_tables(tables)[c.TEXT].to_pylist() == [review] * 20


def test_an_error_in_a_later_split_has_the_files_line(write_file, read_splits, small_blocks):
    with pytest.raises(InputError, match="line 62: rating 'good' is not a number"):
        read_splits(build_plan(write_file(build_log(c.RATING, [4] * 60 + ["good"]))), 40)
    with pytest.raises(InputError, match="line 62: a quote is opened and not closed"):
        read_splits(build_plan(write_file(build_log(c.TEXT, ["a"] * 60 + ['"open'] + ["b"] * 60))), 40)


def test_a_file_with_lines_too_long_to_cut_at_stays_whole(write_file, read_splits, monkeypatch):
    read_plan = build_plan(write_file(build_log(c.TEXT, ["a" * 100] * 5)))
    monkeypatch.setattr(text, "SAMPLE_BYTES", 20)
    assert list(map(len, read_splits(read_plan, 40))) == [5]


def test_a_file_in_a_bucket(bucket, read_splits):
    storage.write_bytes(f"{bucket}/e.csv", CSV.encode())
    read_plan = build_plan(f"{bucket}/e.csv")
    tables = read_splits(read_plan, 200)
    assert len(tables) > 2
    assert pa.concat_tables(tables).equals(read_all(read_plan))
