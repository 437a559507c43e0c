import csv
import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from distrec.config.reading import ReaderConfig
from distrec.core.errors import InputError
from distrec.data import sources
from distrec.data.schema import columns as c
from distrec.data.writing import check_output, write_tables

IDS = ["007", "-1", "=1+247", "1234567890123456789", "NA", 'a,"b"']
TITLES = ["=1+1", "@home", "1984", "3/4", "Café\nnoir", None]
RESULTS = pa.table({c.USER: IDS, c.ITEM: IDS, c.RANK: range(6), c.SCORE: [-0.1] * 6, c.TITLE: TITLES})
HALVES = (RESULTS[:2], RESULTS[2:])


def test_parquet_and_json_lines_hold_the_values_as_they_are(tmp_path):
    assert write_tables(tmp_path / "new/r.parquet", iter(HALVES)) == 6
    assert pq.read_table(tmp_path / "new/r.parquet").equals(RESULTS)
    write_tables(tmp_path / "r.jsonl", HALVES)
    assert list(map(json.loads, (tmp_path / "r.jsonl").read_bytes().splitlines())) == RESULTS.to_pylist()


def test_csv_escapes_formulas_in_ids_and_keeps_titles_as_text(tmp_path):
    write_tables(tmp_path / "r.csv", HALVES)
    with open(tmp_path / "r.csv", newline="", encoding="utf-8") as file:
        rows = list(csv.DictReader(file))
    assert [row[c.USER] for row in rows] == [row[c.ITEM] for row in rows] == [*IDS[:2], "'=1+247", *IDS[3:]]
    assert [row[c.TITLE] for row in rows] == ["'=1+1", "'@home", "'1984", "'3/4", "Café\nnoir", ""]
    assert rows[0][c.SCORE] == "-0.1"


@pytest.mark.parametrize("name", ["r.csv", "r.parquet", "r.jsonl"])
def test_ids_that_resemble_formulas_are_read_back_unchanged(tmp_path, name):
    ids = ["=1+247", "+1-555", "-2+3", "@SUM(A1)", "'=1+247", "''@a", "'-1", "-1", "'quoted'", "a=b"]
    write_tables(tmp_path / name, [pa.table({c.USER: ids})])
    assert sources.read_users(str(tmp_path / name), ReaderConfig()).to_pylist() == ids
    if name == "r.csv":
        cells = [row[0] for row in csv.reader((tmp_path / name).read_text().splitlines())]
        assert [cell for cell in cells if cell[0] in "=+-@"] == ["-1"]


@pytest.mark.parametrize("name", ["r.parquet", "r.csv", "r.jsonl"])
def test_a_failure_leaves_the_old_file_and_nothing_else(tmp_path, name):
    def iter_failing_tables():
        yield RESULTS
        raise KeyboardInterrupt

    (tmp_path / name).write_text("old")
    with pytest.raises(KeyboardInterrupt):
        write_tables(tmp_path / name, iter_failing_tables())
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {name: "old"}


def test_bad_destinations(write_file, tmp_path):
    with pytest.raises(InputError, match=r"r\.xlsx.*\.parquet, \.csv or \.jsonl"):
        check_output(tmp_path / "r.xlsx")
    with pytest.raises(InputError, match="is a file, not a directory"):
        write_tables(f"{write_file('', 'taken')}/r.csv", HALVES)
