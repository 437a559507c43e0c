import pickle

import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

from distrec.config.reading import ReaderConfig
from distrec.data.schema import columns as c
from distrec.data.sources import build_read_plan, read_all, read_items, read_split
from tests.reading.cases import EVENT_CASES, EVENTS, ITEM_CASES, map_columns
from tests.reading.support import OPTIONAL, REQUIRED, build_plan, read_events


def read_rows(read_plan):
    read_plan = pickle.loads(pickle.dumps(read_plan))
    table = pa.concat_tables(table for split in read_plan.splits for table in read_split(read_plan, split))
    assert table.equals(read_all(read_plan))
    assert table.schema.types == [c.TYPES[name] for name in table.column_names]
    assert table[c.SKIPPED].null_count == len(table)
    locations = [(row[c.FILE], row[c.ROW]) for row in table.to_pylist()]
    assert locations == sorted(set(locations))
    return table.select(list(read_plan.columns)).to_pylist()


def get_expected_rows(rows):
    return map_columns(rows, timestamp=lambda t: t * c.SECOND, released=lambda t: t * c.SECOND)


@pytest.mark.parametrize("name", EVENT_CASES)
def test_a_case_gives_the_events_of_its_parquet_reference(name, tmp_path, request):
    case = EVENT_CASES[name]
    assert read_rows(
        build_read_plan(case.write_reference(tmp_path), ReaderConfig(), REQUIRED, OPTIONAL)
    ) == get_expected_rows(case.rows)
    assert read_rows(
        build_read_plan(case.write_input(tmp_path), case.reading, REQUIRED, OPTIONAL)
    ) == get_expected_rows(case.rows)
    request.getfixturevalue("small_blocks")
    assert read_rows(
        build_read_plan(case.write_input(tmp_path), case.reading, REQUIRED, OPTIONAL)
    ) == get_expected_rows(case.rows)


@pytest.mark.parametrize("name", ITEM_CASES)
def test_a_case_gives_the_items_of_its_parquet_reference(name, tmp_path):
    case = ITEM_CASES[name]
    assert read_items(case.write_reference(tmp_path), ReaderConfig()).to_pylist() == get_expected_rows(case.rows)
    assert read_items(case.write_input(tmp_path), case.reading).to_pylist() == get_expected_rows(case.rows)


TABLES = {
    "arrow": lambda: pa.concat_tables([pa.Table.from_pylist(EVENTS[:5]), pa.Table.from_pylist(EVENTS[5:])]),
    "pandas": lambda: pd.DataFrame(EVENTS).astype({"item_id": "category"}).assign(other=object()),
    "pandas-index": lambda: pd.DataFrame(EVENTS).set_index("user_id"),
    "pandas-mixed": lambda: pd.DataFrame(EVENTS[:9] + map_columns(EVENTS[9:], user_id=int, item_id=float)),
    "pandas-times": lambda: pd.DataFrame(map_columns(EVENTS, timestamp=lambda t: pd.Timestamp(t, unit="s", tz="CET"))),
    "polars": lambda: pl.DataFrame(EVENTS).cast({"item_id": pl.Categorical}),
}


@pytest.mark.parametrize("name", TABLES)
def test_tables_in_memory(name):
    assert read_rows(build_plan(TABLES[name]())) == get_expected_rows(EVENTS)


@pytest.mark.parametrize("frame", [pd.DataFrame, pl.DataFrame])
def test_items_in_memory(frame):
    rows = ITEM_CASES["bars"].rows
    assert read_items(frame(rows), ReaderConfig()).to_pylist() == rows


@pytest.mark.parametrize(
    ("path", "rows", "first"),
    [
        ("beauty/events.parquet", 198_502, ("A1YJEY40YUW4SE", "B004756YJA", 1318896000)),
        ("ml-latest-small/ratings.csv", 100_836, ("1", "1", 964982703)),
        ("lastfm/events.parquet", 52_551, ("1", "1", 0)),
        ("reviews/reviews_Musical_Instruments_5.json.gz", 10_261, ("A2IBPI20UZIR0U", "1384719342", 1393545600)),
        ("reviews/Gift_Cards_5.json.gz", 2_972, ("A31UBHTUUIFJUT", "B004LLIKVU", 1529193600)),
    ],
)
def test_published_events(real_data, path, rows, first):
    read = read_events(real_data / path)
    assert read[c.SKIPPED] == [None] * rows
    assert (read[c.USER][0], read[c.ITEM][0], read[c.TIME][0] // c.SECOND) == first


@pytest.mark.parametrize(
    ("path", "rows", "column", "first"),
    [
        ("amazon-meta/2014_meta_Amazon_Instant_Video.json.gz", 500, c.CATEGORIES, ["Amazon Instant Video"]),
        ("amazon-meta/2018_meta_Gift_Cards.json.gz", 1_547, c.CATEGORIES, ["Gift Cards"]),
        ("amazon-meta/2023_meta_Subscription_Boxes.jsonl.gz", 200, c.BRAND, "Loved Again Media"),
        ("ml-latest-small/movies.csv", 9_742, c.TITLE, "Toy Story (1995)"),
    ],
)
def test_published_items(real_data, path, rows, column, first):
    items = read_items(real_data / path, ReaderConfig())
    assert (len(items), items[column][0].as_py()) == (rows, first)
