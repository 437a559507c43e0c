import json
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest

from distrec.data.schema import columns as c
from tests.reading.cases import CSV, to_csv

LOG = """\
Customer ID,sku,date,action,stars,review,shop
a,1,2021-03-01,view,,,x
a,1,2021-03-02,Purchase,4,Fine,x
a,1,2021-03-02,purchase,4,Fine,y
a,2,2021-03-02,view,,,x
a,3,2021-03-04T10:00:00+01:00,view,,,x
b,3,2021-03-03,purchase,1,,x
,9,2020-01-01,view,,,x
b,8,2200-01-01,view,5,,x
"""
ITEMS = "sku,category,in_stock,price\n1,Pots|Pans,yes,2\n2,,no,3\n7,Pots,yes,4\n"


@pytest.fixture
def run_inspect(run_command):
    def inspect_as_json(*arguments):
        code, out, err = run_command("inspect", "--json", *arguments)
        assert code == 0, err
        return json.loads(out)

    return inspect_as_json


def test_columns_that_feed_another_are_named(run_inspect, write_file):
    found = run_inspect("--events", write_file("user,visit_id,item,review,summary\nu,s,i,Good,Yes\n"))
    assert found["columns"].items() >= {c.SESSION: "visit_id", c.HEADLINE: "summary"}.items()


def test_every_statistics_of_a_small_log(run_inspect, write_file):
    assert run_inspect("--events", write_file(LOG), "--items", write_file(ITEMS, "items.csv")) == {
        "files": 1,
        "columns": {
            c.USER: "Customer ID",
            c.ITEM: "sku",
            c.TIME: "date",
            c.EVENT_TYPE: "action",
            c.RATING: "stars",
            c.TEXT: "review",
        },
        "ignored_columns": ["shop"],
        "rows": 8,
        "skipped": {"a time in the future": 1, "no user": 1},
        "duplicates": 1,
        "events": 5,
        "users": 2,
        "items": 3,
        "first_time": "2021-03-01T00:00:00+00:00",
        "last_time": "2021-03-04T09:00:00+00:00",
        "history_lengths": {"min": 1, "median": 1, "p90": 4, "p99": 4, "max": 4},
        "repeats": 1,
        "tied_times": 1,
        "event_types": {"purchase": 2, "view": 3},
        "returns": 0,
        "task": "next-item",
        "split": "user",
        "ratings": 2,
        "min_rating": 1,
        "mean_rating": 2.5,
        "max_rating": 4,
        "reviews": 1,
        "propensities": 0,
        "crawlers": {},
        "item_file": {
            "columns": {c.ITEM: "sku", c.CATEGORIES: "category", c.AVAILABLE: "in_stock"},
            "ignored_columns": ["price"],
            "items": 3,
            "matched": 2,
            "filled": {c.CATEGORIES: 2, c.AVAILABLE: 3},
            "categories": 2,
            "unavailable": 1,
        },
        "models": {
            "mabsrec": {"suits": True, "notes": []},
            "sctd": {"suits": True, "notes": ["ratings: 2"]},
        },
    }


def test_the_text_shows_them_too(run_command, write_file):
    out = run_command("inspect", "--events", write_file(LOG), "--items", write_file(ITEMS, "items.csv")).out
    for part in (
        "user_id from 'Customer ID'",
        "1 with no user",
        "mean 2.500",
        "'view' 3 (60.0%)",
        "2 of the events' 3",
    ):
        assert part in out


@pytest.mark.parametrize("shard_rows", [200, 10**6])
def test_statistics_agree_with_pandas_at_any_shard_size(run_inspect, write_file, shard_rows):
    random = np.random.default_rng(0)
    limits = {c.USER: 150, c.ITEM: 400, c.TIME: 30, c.RATING: 3}
    frame = pd.DataFrame({name: random.zipf(1.1, 2_000) % limit for name, limit in limits.items()})
    found = run_inspect("--events", write_file(frame.to_csv(index=False)), "--set", f"data.shard_rows={shard_rows}")
    frame = frame.drop_duplicates()
    lengths = frame[c.USER].value_counts()
    assert (found["events"], found["users"], found["items"]) == (len(frame), len(lengths), frame[c.ITEM].nunique())
    assert found["repeats"] == frame.duplicated([c.USER, c.ITEM]).sum()
    assert found["tied_times"] == frame.duplicated([c.USER, c.TIME]).sum()
    assert found["mean_rating"] == pytest.approx(frame[c.RATING].mean())
    assert [*found["history_lengths"].values()] == [
        *np.quantile(lengths, [0, 0.5, 0.9, 0.99, 1], method="inverted_cdf")
    ]
    assert [found["first_time"][17:19], found["last_time"][17:19]] == ["00", "29"]


def test_a_log_that_suits_no_model(run_inspect, run_command, write_file):
    found = run_inspect("--events", path := write_file("user,item\nu,i\n"))
    assert (found["first_time"], found["last_time"], found["mean_rating"], found["item_file"]) == (None,) * 4
    assert [model["suits"] for model in found["models"].values()] == [False, False]
    assert "does not suit; no event has a rating" in run_command("inspect", "--events", path).out


@pytest.mark.parametrize(("users", "length", "named"), [(300, 200, True), (3_000, 500, True), (3_000, 300, False)])
def test_an_id_with_an_implausible_fraction_is_named(run_inspect, write_file, users, length, named):
    rows = [{c.USER: user, c.ITEM: n} for user in range(users) for n in range(4)]
    rows += [{c.USER: "guest", c.ITEM: n} for n in range(length)]
    assert run_inspect("--events", write_file(to_csv(rows)))["crawlers"] == ({"guest": length} if named else {})


def test_a_files_control_codes_do_not_reach_the_terminal(run_command, write_file):
    out = run_command("inspect", "--events", write_file("user,item,action,\x1b[2J\nu,i,\x1b[31m,x\n")).out
    assert "\x1b" not in out
    assert out.count(r"\x1b") == 2


def test_a_training_config_serves_too(run_inspect, run_command, write_file):
    config = write_file(
        f"workers: 8\ndevice: cuda\ndata:\n  events: {write_file(LOG)}\ncolumns:\n  rating: none\n", "c.yaml"
    )
    assert run_inspect("--config", config)["mean_rating"] is None
    assert run_inspect("--config", config, "--set", "columns.rating=stars")["mean_rating"] == 2.5
    assert run_command("inspect") == (2, "", "error: no events to inspect: pass --events URI\n")


def test_it_imports_neither_pytorch_nor_ray(write_file):
    arguments = [sys.executable, "-X", "importtime", "-m", "distrec", "inspect", "--events", write_file(CSV)]
    ended = subprocess.run(arguments, capture_output=True, text=True, check=True)
    imported = {line.split()[-1] for line in ended.stderr.splitlines()}
    assert imported & {"pyarrow", "torch", "ray"} == {"pyarrow"}


def test_a_published_set(run_inspect, real_data):
    found = run_inspect("--events", real_data / "beauty/events.parquet", "--items", real_data / "beauty/items.parquet")
    assert (found["users"], found["items"], found["events"]) == (22_363, 12_101, 198_502)
    assert (found["item_file"]["matched"], found["crawlers"]) == (12_101, {})
