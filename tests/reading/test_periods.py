"""Which days a run reads."""

from datetime import UTC, datetime

import pytest

from distrec.config.resolve import resolve_config
from distrec.core.errors import InputError
from distrec.data import sources
from distrec.data.sources import periods
from distrec.data.sources.listing import list_files

LAYOUTS = ["dt=2024-03-0{}/a.csv", "2024/03/0{}/a.csv", "year=2024/month=3/day={}/h=1/a.csv", "log_2024030{}.csv"]


def write_partitions(directory, layout, days=range(1, 6)):
    for day in days:
        (file := directory / layout.format(day)).parent.mkdir(parents=True, exist_ok=True)
        with file.open("a") as text:
            text.write("user_id,item_id,timestamp\n" * (not text.tell()) + f"u,{day},2024-03-0{day}T12:00:00Z\n")


def read_days(directory, **data):
    plan = sources.plan_events(
        directory, resolve_config("mabsrec", {"data": data}), ("user_id", "item_id"), ("timestamp",)
    )
    table = sources.read_all(plan)
    return "".join(table.filter(table["skipped"].is_null())["item_id"].to_pylist()), len(plan.files)


@pytest.mark.parametrize("layout", [*LAYOUTS, "export_2031-01-01.csv"])
def test_since_until_and_window(tmp_path, layout):
    write_partitions(tmp_path, layout)
    cases = {
        "234": {"since": "2024-03-02", "until": "2024-03-04"},
        "45": {"window": "2d"},
        "23": {"window": 2, "until": "2024-03-03"},
    }
    for days, data in cases.items():
        assert read_days(tmp_path, **data) == (days, len(days) if layout in LAYOUTS else 1)
    assert read_days(tmp_path, until="2024-03-02T13:00+02:00")[0] == "1"


def test_a_period_without_data_or_sense_is_rejected(tmp_path):
    write_partitions(tmp_path, LAYOUTS[0])
    with pytest.raises(InputError, match="none of its daily partitions lies in the period"):
        read_days(tmp_path, since="2025-01-01")
    with pytest.raises(InputError, match=r"data\.since=03/04/2024: expected a day"):
        read_days(tmp_path, since="03/04/2024")


@pytest.mark.parametrize(
    ("extra", "finished"),
    [
        ([], 5),
        (["dt=2024-03-05/_temporary/0/b.csv"], 4),
        (["dt=2024-03-05/b.csv.tmp"], 4),
        ([f"dt=2024-03-0{day}/_SUCCESS" for day in (2, 3, 4)], 4),
        ([f"dt={datetime.now(UTC):%F}/a.csv"], 5),
    ],
)
def test_a_partition_that_is_being_written_is_ignored(tmp_path, extra, finished):
    write_partitions(tmp_path, LAYOUTS[0])
    for name in extra:
        write_partitions(tmp_path, name, [1])
    assert [file.path[-7] for file in periods.drop_incomplete_partitions(list_files(str(tmp_path))).files] == list(
        "12345"[:finished]
    )
