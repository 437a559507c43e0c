"""Delta and Iceberg tables."""

import base64
import json
import os
import pickle
import sys
from datetime import UTC, datetime
from pathlib import Path

import pyarrow as pa
import pyiceberg.catalog
import pytest
from pyiceberg.manifest import DataFileContent
from pyiceberg.utils.config import Config
from pyroaring import BitMap64

from distrec.config.resolve import resolve_config
from distrec.data import sources
from distrec.data.schema import columns as c
from distrec.data.sources import lakehouse
from tests.reading.cases import to_json
from tests.reading.support import OPTIONAL, REQUIRED, build_plan, get_error_message, read_events
from tests.reading.tables import TABLE_WRITERS, DeltaWriter, IcebergWriter


def build_day(day, users="ab"):
    times = [datetime(2024, 3, day, 12, tzinfo=UTC)] * len(users)
    return pa.table({c.USER: list(users), c.ITEM: [str(day)] * len(users), c.TIME: times})


@pytest.fixture(params=TABLE_WRITERS)
def writer(request, tmp_path):
    """A table with one data file for each of three days."""
    writer = TABLE_WRITERS[request.param](tmp_path / "table", tmp_path)
    for day in (1, 2, 3):
        writer.append_rows(build_day(day))
    return writer


def list_data_files(writer):
    return [Path(data_file.file.path) for data_file in build_plan(writer.root).files[0].source.data_files]


def test_data_files_are_read_in_order_and_split_across_tasks(writer, monkeypatch):
    monkeypatch.setattr(lakehouse, "SPLIT_BYTES", 1)
    plan = build_plan(writer.root)
    tables = [pa.concat_tables(sources.read_split(plan, split)) for split in plan.splits]
    assert [table[c.ITEM].to_pylist() for table in tables] == [["1", "1"], ["2", "2"], ["3", "3"]]
    assert plan.format_location(0, tables[1][c.ROW][1].as_py()) == f"{list_data_files(writer)[1]}, row 2"


@pytest.mark.parametrize("period", [{"since": "2024-03-03"}, {"window": 1}])
def test_files_outside_the_time_range_are_not_opened(writer, period):
    list_data_files(writer)[1].unlink()
    plan = sources.plan_events(writer.root, resolve_config("mabsrec", {"data": period}), REQUIRED, OPTIONAL)
    assert sources.read_all(plan)[c.ITEM].to_pylist() == ["3", "3"]
    assert str(writer.root) in get_error_message(writer.root)


def test_a_snapshot_pins_the_rows_and_keys_the_cache(writer):
    snapshot = lakehouse.find_snapshot(writer.root)
    fingerprint = sources.compute_fingerprint(build_plan(writer.root))
    writer.compact_files()
    assert sources.compute_fingerprint(build_plan(writer.root)) == fingerprint
    writer.delete_user("a")
    assert sources.compute_fingerprint(build_plan(writer.root)) != fingerprint
    assert read_events(writer.root)[c.USER] == ["b"] * 3
    assert read_events(snapshot)[c.USER] == ["a", "b"] * 3
    assert sources.compute_fingerprint(build_plan(snapshot)) == fingerprint


def test_a_damaged_table_exits_with_the_cause(writer, run_command):
    max(Path(writer.root).rglob("*.json"), key=os.path.basename).write_text('{"add": ')
    code, _, err = run_command("inspect", "--events", writer.root)
    assert code == 2
    assert err.startswith(f"error: {writer.root} cannot be read as a table")


def test_a_missing_extra_is_named(writer, monkeypatch):
    for name in ("delta", "iceberg"):
        monkeypatch.delitem(sys.modules, f"distrec.data.sources.{name}", raising=False)
    monkeypatch.setitem(sys.modules, "deltalake", None)
    monkeypatch.setitem(sys.modules, "pyiceberg.catalog", None)
    assert "pip install '.[lakehouse]'" in get_error_message(writer.root)


@pytest.mark.parametrize("table_format", TABLE_WRITERS)
def test_nested_columns(table_format, tmp_path):
    writer = TABLE_WRITERS[table_format](tmp_path / "table", tmp_path)
    writer.append_rows(pa.Table.from_pylist([{"user": {"id": 7}, "items": [{"sku": "a"}, {"sku": "b"}]}]))
    events = read_events(writer.root)
    assert (events[c.USER], events[c.ITEM]) == (["7", "7"], ["a", "b"])


def test_delta_deletion_vectors(tmp_path):
    """deltalake does not write them, so commit an inline one as the protocol describes it."""
    writer = DeltaWriter(tmp_path, tmp_path, configuration={"delta.enableDeletionVectors": "true"})
    writer.append_rows(build_day(1, "abcd"))
    before = lakehouse.find_snapshot(writer.root)
    commit = map(json.loads, (tmp_path / f"_delta_log/{0:020}.json").read_text().splitlines())
    add = next(action["add"] for action in commit if "add" in action)
    bitmap = (1_681_511_377).to_bytes(4, "little") + BitMap64([0, 2]).serialize()
    inline = base64.z85encode(bitmap + bytes(-len(bitmap) % 4)).decode()
    vector = {"storageType": "i", "pathOrInlineDv": inline, "sizeInBytes": len(bitmap), "cardinality": 2}
    actions = [{"remove": {"path": add["path"], "dataChange": True}}, {"add": add | {"deletionVector": vector}}]
    (tmp_path / f"_delta_log/{1:020}.json").write_text(to_json(actions))
    assert read_events(writer.root)[c.USER] == ["b", "d"]
    assert not lakehouse.find_snapshot(writer.root).extends_version(before.version)
    assert sources.compute_fingerprint(build_plan(before)) != sources.compute_fingerprint(build_plan(writer.root))


@pytest.mark.parametrize("writer", ["iceberg"], indirect=True)
def test_iceberg_positional_deletes(writer):
    first, second, third = list_data_files(writer)
    before = lakehouse.find_snapshot(writer.root)
    # The first file, which is the one sampled, loses all its rows. One position is in both delete files.
    writer.delete_positions([(first, 0), (second, 0)])
    writer.delete_positions([(first, 0), (first, 1), (third, 1)])
    plan = build_plan(writer.root)
    for each in (plan, pickle.loads(pickle.dumps(plan))):
        assert sources.read_all(each).select([c.USER, c.ITEM]).to_pydict() == {c.USER: ["b", "a"], c.ITEM: ["2", "3"]}
    assert read_events(before)[c.USER] == ["a", "b"] * 3
    assert sources.compute_fingerprint(build_plan(before)) != sources.compute_fingerprint(plan)
    assert not lakehouse.find_snapshot(writer.root).extends_version(before.version)
    after = lakehouse.find_snapshot(writer.root)
    writer.append_rows(build_day(4))
    assert lakehouse.find_snapshot(writer.root).extends_version(after.version)
    assert read_events(writer.root)[c.ITEM] == ["2", "3", "4", "4"]


@pytest.mark.parametrize("writer", ["iceberg"], indirect=True)
def test_iceberg_equality_deletes_are_rejected(writer):
    writer.delete_positions([(list_data_files(writer)[0], 0)], DataFileContent.EQUALITY_DELETES)
    assert "equality deletes" in get_error_message(writer.root)


@pytest.mark.parametrize("configuration", [{}, {"delta.columnMapping.mode": "name"}])
def test_delta_partitions_and_column_mapping(tmp_path, configuration):
    writer = DeltaWriter(tmp_path / "my table", tmp_path, partition_by=["action"], configuration=configuration)
    writer.append_rows(build_day(1, "abc").append_column("action", [["add to cart/1%"] * 3]))
    writer.delete_user("b")
    events = read_events(writer.root)
    assert (events[c.USER], events[c.EVENT_TYPE]) == (["a", "c"], ["add to cart/1%"] * 2)
    if not configuration:
        partition = next(Path(writer.root).glob("action=*"))
        assert f"give the table's root, {writer.root}" in get_error_message(partition)


def test_an_iceberg_table_by_its_name_in_a_catalog(tmp_path, monkeypatch, run_command):
    writer = IcebergWriter(tmp_path / "table", tmp_path)
    writer.append_rows(build_day(1).rename_columns({c.USER: "who"}))
    with writer.table.update_schema() as update:
        update.rename_column("who", "customer_id")
    monkeypatch.setenv("PYICEBERG_CATALOG__SHOP__URI", writer.catalog_uri)
    monkeypatch.setattr(pyiceberg.catalog, "_ENV_CONFIG", Config())
    assert read_events("iceberg://shop/logs.events")[c.USER] == ["a", "b"]
    writer.append_rows(pa.concat_tables(build_day(day) for day in range(2, 7)).rename_columns({c.USER: "customer_id"}))
    train = ("train", "popular", "--events", "iceberg://shop/logs.events", "--out")
    assert run_command(*train, tmp_path / "run").code == 0
    assert "names a table to read" in run_command(*train, "iceberg://shop/logs.results").err
    assert "NoSuchTableError" in get_error_message("iceberg://shop/logs.other")
    assert "PYICEBERG_CATALOG__OTHER__URI" in get_error_message("iceberg://other/logs.events")
    newest = Path(writer.table.metadata_location)
    newest.with_name(f"{newest.name[:5]}-uncommitted.metadata.json").write_text("{}")
    assert "only its catalog knows" in get_error_message(writer.root)
    assert read_events(newest)[c.USER] == ["a", "b"] * 6
