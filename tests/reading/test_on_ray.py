"""Every input case gives the same events in Ray's tasks as its Parquet reference does in this process."""

import json
import re
from collections import Counter
from functools import partial

import pyarrow as pa
import pyarrow.compute as pc
import pytest

from distrec.config.reading import ReaderConfig
from distrec.core.errors import InputError
from distrec.data import interactions
from distrec.data.schema import columns as c
from distrec.data.sources import build_read_plan, check_skipped, file_splitting, read_all, read_split
from distrec.runtime.local_data import LocalDataExecutor
from tests.reading.cases import CSV, EVENT_CASES
from tests.reading.export_cases import EXPORT_CASES
from tests.reading.support import OPTIONAL, REQUIRED, build_log

pytestmark = pytest.mark.ray


def build_case_plan(case, uri):
    return build_read_plan(uri, case.reading, REQUIRED, OPTIONAL)


def get_shard_events(_bucket, shard):
    return shard.drop_columns([c.FILE, c.ROW])


def shuffle_events(executor, read_plan):
    summary, shards = interactions.shuffle_and_summarize(executor, read_plan, 10, get_shard_events)
    return summary, pa.concat_tables(shards)


def read_rows(read_plans, task):
    """Yield the rows of one split as JSON, or its error."""
    name, split = task
    try:
        rows = [row for table in read_split(read_plans[name], split) for row in table.to_pylist()]
    except InputError as error:
        rows = [{"error": str(error)}]
    yield pa.table(
        {"case": [name] * len(rows), "row": list(map(json.dumps, rows))}, pa.schema({"case": "str", "row": "str"})
    )


def test_every_case(ray_executor, tmp_path):
    """All cases share one flat_map, as a Ray stage takes a second whatever its size."""
    read_plans = {name: build_case_plan(case, case.write_input(tmp_path / name)) for name, case in EVENT_CASES.items()}
    for name, case in EXPORT_CASES.items():
        try:
            read_plans[name] = case.build_plan(tmp_path / name)
        except InputError as error:  # Planning runs on the driver with either engine.
            assert case.expected in str(error)
    tasks = [(name, split) for name, read_plan in read_plans.items() for split in read_plan.splits]
    results = pa.concat_tables(ray_executor.flat_map(partial(read_rows, read_plans), tasks).map_blocks(lambda x: x))
    for name, read_plan in read_plans.items():
        rows = list(map(json.loads, results.filter(pc.field("case") == name)["row"].to_pylist()))
        if name in EVENT_CASES:
            rows.sort(key=lambda row: (row.pop(c.FILE), row.pop(c.ROW)))
            reference = EVENT_CASES[name].write_reference(tmp_path / name)
            expected = read_all(build_read_plan(reference, ReaderConfig(), REQUIRED, OPTIONAL))
            assert rows == expected.drop_columns([c.FILE, c.ROW]).to_pylist(), name
            assert len(rows) == len(EVENT_CASES[name].rows)
        elif isinstance(EXPORT_CASES[name].expected, dict):
            EXPORT_CASES[name].assert_rows(rows)
        elif "error" in rows[0]:
            assert EXPORT_CASES[name].expected in rows[0]["error"]
        else:
            with pytest.raises(InputError, match=re.escape(EXPORT_CASES[name].expected)):
                check_skipped(read_plan, Counter(filter(None, (row[c.SKIPPED] for row in rows))), len(rows))


@pytest.mark.parametrize("name", ["files-that-differ", "bom-crlf"])
def test_the_shuffle_by_user(ray_executor, tmp_path, monkeypatch, name):
    monkeypatch.setattr(file_splitting, "SPLIT_BYTES", 300)
    case = EVENT_CASES[name]
    on_ray = shuffle_events(ray_executor, build_case_plan(case, case.write_input(tmp_path)))
    assert on_ray == shuffle_events(LocalDataExecutor(), build_case_plan(case, case.write_reference(tmp_path)))


def test_inspect_gives_the_same_statistics_and_errors(ray_cluster, run_command, write_file):
    path = write_file(CSV)
    on_ray = run_command("inspect", "--events", path, "--json", "--set", "engine=ray")
    assert on_ray[:2] == (0, run_command("inspect", "--events", path, "--json").out)
    path = write_file(build_log(c.RATING, [4, "good"]))
    code, _, err = run_command("inspect", "--events", path, "--set", "engine=ray")
    assert code == 2
    assert f"error: {path}, line 3: rating 'good' is not a number" in err


def test_doctor_takes_a_deepspeed_step(ray_cluster, run_command, bucket):
    code, out, _ = run_command("doctor", "--cluster", "--store", bucket)
    assert "ok    cluster    ran an all-reduce, a DeepSpeed step and a write to the store" in out
    assert code == 0
