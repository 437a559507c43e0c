"""Retraining from Delta and Iceberg tables on S3."""

import pyarrow as pa
import pyarrow.compute as pc
import pytest

import distrec
from distrec.artifacts.registry import ModelRegistry
from distrec.workflows import input_snapshot, train
from tests.operations.support import NIGHTS, get_events_until, read_stored_bytes, run_retrain
from tests.reading.tables import TABLE_WRITERS

DELETED_USER = "deleted-customer"


def get_night(night):
    """The events of one night, with some of the first user's copied to `DELETED_USER` on the first."""
    events = get_events_until(night)
    events = events.set_column(0, "user_id", events["user_id"].cast(pa.string()))
    if night:
        return events.filter(pc.field("timestamp") > NIGHTS[night - 1])
    return pa.concat_tables([events, events[:6].set_column(0, "user_id", [[DELETED_USER] * 6])])


@pytest.mark.parametrize("table_format", TABLE_WRITERS)
def test_retraining_follows_appends_a_compaction_and_a_delete(table_format, bucket, tmp_path, monkeypatch):
    writer, registry = TABLE_WRITERS[table_format](f"{bucket}/events", tmp_path), tmp_path / "registry"
    for night in (0, 1):
        writer.append_rows(get_night(night))
        record = run_retrain(registry, writer.root).record
        assert (record["version"], record["data"]["events"]) == (f"v{night + 1}", len(get_events_until(night)) + 6)
    assert len(distrec.load(registry / "versions/v2").history(DELETED_USER)) == 6

    writer.compact_files()
    with monkeypatch.context() as patch:
        patch.delattr(train, "start_run_context")
        assert run_retrain(registry, writer.root).record["version"] == "v2"

    writer.delete_user(DELETED_USER)
    writer.append_rows(get_night(2))
    record = run_retrain(registry, writer.root).record
    assert (record["has_model"], record["data"]["events"]) == (True, len(get_events_until(2)))
    assert DELETED_USER.encode() in read_stored_bytes(str(registry / "versions/v2"))
    assert DELETED_USER.encode() not in read_stored_bytes(str(registry / "versions/v3"))


@pytest.mark.parametrize("table_format", TABLE_WRITERS)
def test_a_retry_keeps_its_snapshot_through_an_append_but_not_a_delete(table_format, tmp_path):
    writer = TABLE_WRITERS[table_format](tmp_path / "events", tmp_path)
    registry = ModelRegistry(str(tmp_path / "registry"))
    writer.append_rows(get_night(0))
    first = input_snapshot.pin_input_files(writer.root, registry, "key")
    writer.append_rows(get_night(1))
    assert input_snapshot.pin_input_files(writer.root, registry, "key") == first
    writer.delete_user(DELETED_USER)
    assert input_snapshot.pin_input_files(writer.root, registry, "key") != first
