"""What `forget` and retention do to batch lists, to loaded models and to runs in progress."""

import json
from concurrent.futures import ThreadPoolExecutor

import pyarrow as pa
import pyarrow.compute as pc
import pytest

import distrec
from distrec.artifacts import batch_output, forgotten_users, retention
from distrec.artifacts.registry import ModelRegistry, open_model
from distrec.core import storage
from distrec.core.errors import InputError
from distrec.tasks.loading import load_recommender
from distrec.workflows import batch_inference, candidate
from tests.operations.support import (
    ERASED_USER,
    forget_user,
    get_small_log,
    read_stored_bytes,
    retrain_small,
    run_retrain,
)
from tests.operations.test_monitoring import read_final_metrics

ORDER = [("user_id", "ascending"), ("rank", "ascending")]


def read_lists(root, version):
    """Return a version's batch lists, after checking them against their marker."""
    marker = storage.read_json(f"{root}/lists/{version}/_SUCCESS")
    table = pa.concat_tables(storage.read_table(f"{root}/lists/{version}/{name}") for name in marker["files"])
    assert (marker["users"], marker["rows"]) == (len(table["user_id"].unique()), len(table))
    return table.drop_columns("model_version").sort_by(ORDER)


def is_user_stored(root):
    return ERASED_USER.encode() in read_stored_bytes(root)


def test_forget_reaches_the_lists_of_every_version(root):
    assert [retrain_small(root, night).current for night in range(2)] == ["v1", "v2"]
    before = {version: read_lists(root, version) for version in ("v1", "v2")}
    assert forget_user(root) == 1
    assert not is_user_stored(root)
    for version, lists in before.items():
        assert read_lists(root, version) == lists.filter(pc.field("user_id") != ERASED_USER) != lists


def test_forget_reaches_an_earlier_lists_location_and_one_that_only_a_config_names(tmp_path):
    retrain_small(tmp_path, 0, registry__lists=tmp_path / "unrecorded")
    (tmp_path / "registry" / batch_output.LOCATIONS_FILE).unlink()
    retrain_small(tmp_path, 1, registry__lists=None)
    # These lists are for an existing version, whose config does not name them.
    assert not retrain_small(tmp_path, 1, registry__lists=tmp_path / "earlier").changed
    retrain_small(tmp_path, 2)
    assert all(is_user_stored(f"{tmp_path}/{name}") for name in ("unrecorded", "earlier", "lists"))
    forget_user(tmp_path)
    assert not is_user_stored(str(tmp_path))


def test_an_id_written_as_a_float_is_forgotten_unless_it_is_another_user(tmp_path, cli):
    events = get_small_log(7)
    new_ids = dict(zip(events["user_id"].unique().to_pylist(), ["1", "2", "2.0"], strict=False))
    events = events.set_column(0, "user_id", [[new_ids.get(user, user) for user in events["user_id"].to_pylist()]])
    run_retrain(tmp_path / "registry", events, items=None)
    (tmp_path / "users.csv").write_text("user_id\n1.0\n2.0\nstranger\n")
    for stored_count in (2, 0):
        output = cli("forget", tmp_path / "registry", "--users", tmp_path / "users.csv").out
        assert f"in a stored version: {stored_count}" in output
    assert set(distrec.load(tmp_path / "registry").recommend(k=1)["user_id"].to_pylist()) & {"1", "2", "2.0"} == {"2"}


def test_the_version_after_an_erasure_is_trained_from_scratch(tmp_path):
    retrain_small(tmp_path, 0)
    forget_user(tmp_path, "stranger")
    assert retrain_small(tmp_path, 1).record["warm_starts"] == 1
    forget_user(tmp_path)
    assert [retrain_small(tmp_path, night).record["warm_starts"] for night in (2, 3)] == [0, 1]
    assert not is_user_stored(str(tmp_path))


def test_lists_belong_to_the_model_and_not_to_the_version_name(root):
    for night in range(2):
        retrain_small(root, night)
    old_lists = read_lists(root, "v1")
    storage.delete_path(f"{root}/registry")
    assert retrain_small(root, 5).current == "v1"
    assert storage.list_names(f"{root}/lists") == ["v1"]
    assert read_lists(root, "v1") == distrec.load(f"{root}/registry").recommend().sort_by(ORDER) != old_lists


def test_lists_are_written_again_only_if_they_are_out_of_date(tmp_path):
    marker = tmp_path / "lists/v1/_SUCCESS"
    retrain_small(tmp_path, 0)
    revision = storage.get_revision(str(marker))
    retrain_small(tmp_path, 0)
    assert storage.get_revision(str(marker)) == revision
    retrain_small(tmp_path, 0, registry__list_length=3)
    assert pc.max(read_lists(tmp_path, "v1")["rank"]).as_py() == 3
    # Release 0.1.0 did not record the digest, so its lists may be another model's.
    marker.write_text(json.dumps({"model_version": "v1", "k": 3}))
    retrain_small(tmp_path, 0, registry__list_length=3)
    assert json.loads(marker.read_text())["model_digest"] == open_model(f"{tmp_path}/registry").digest


def test_only_files_that_distrec_wrote_are_deleted(tmp_path):
    retrain_small(tmp_path, 0)
    own_files = ["lists/v1/notes.txt", "lists/v9/_SUCCESS", "lists/v9/part-0.parquet", "registry/work/events/0.csv"]
    for name in own_files:
        storage.write_bytes(f"{tmp_path}/{name}", b"")
    for night in (1, 2):
        retrain_small(tmp_path, night, registry__keep=2)
    forget_user(tmp_path)
    assert storage.list_names(f"{tmp_path}/lists/v1") == ["notes.txt"]
    assert all((tmp_path / name).exists() for name in own_files)


def test_a_failure_to_write_lists_is_an_error_but_not_a_failed_verdict(tmp_path):
    storage.write_bytes(f"{tmp_path}/lists/v1/notes.txt", b"")
    with pytest.raises(InputError, match=r"other files, such as notes\.txt"):
        retrain_small(tmp_path, 0)
    assert distrec.load(tmp_path / "registry").version == "v1"
    metrics = read_final_metrics(tmp_path / "registry")
    assert [key for key in metrics if key[0].startswith("retrain_")] == [("retrain_verdict", "passed")]
    (tmp_path / "lists/v1/notes.txt").unlink()
    assert not retrain_small(tmp_path, 0).changed
    assert len(read_lists(tmp_path, "v1"))


def test_a_loaded_model_survives_forget_and_five_promotions(root):
    uri = f"{root}/registry"
    retrain_small(root, 0)
    expected = distrec.load(uri).recommend().filter(pc.field("user_id") != ERASED_USER)
    unused_model, used_model, lazy_model = distrec.load(uri), distrec.load(f"{uri}/versions/v1"), load_recommender(uri)
    assert len(unused_model.users.shards) > 1
    assert len(used_model.history(ERASED_USER))

    forget_user(root)
    assert set(used_model.recommend(ERASED_USER)["cold"].to_pylist()) == {True}
    assert lazy_model.recommend() == expected

    for night in range(1, 6):
        assert retrain_small(root, night, registry__lists=None).promoted
    assert not storage.exists(f"{uri}/versions/v1")
    assert not storage.exists(f"{root}/lists/v1")
    assert unused_model.recommend() == used_model.recommend() == expected


def test_a_loaded_model_answers_during_an_outage_of_its_registry(proxy, bucket, monkeypatch):
    retrain_small(bucket, 0, registry__lists=None)
    model = distrec.load(f"{bucket}/registry")
    expected = model.recommend(ERASED_USER)
    monkeypatch.setattr(forgotten_users, "REFRESH_INTERVAL_SECONDS", 0)
    monkeypatch.setattr(forgotten_users, "REFRESH_TIMEOUT_SECONDS", 0.5)
    fault = proxy.inject_fault("", 503)
    assert model.recommend(ERASED_USER) == expected
    assert fault.hits
    fault.count = 0
    model.users.artifact.forgotten_users._refresh_thread.join()


def test_a_version_is_not_pruned_while_a_batch_job_reads_it(tmp_path):
    registry = ModelRegistry(f"{tmp_path}/registry")
    retrain_small(tmp_path, 0)
    with retention.protect_from_pruning(registry.open_current_version()):
        for night in (1, 2):
            retrain_small(tmp_path, night, registry__keep=2)
        assert registry.list_versions() == ["v1", "v2", "v3"]
    retrain_small(tmp_path, 2, registry__keep=2)
    assert registry.list_versions() == storage.list_names(f"{tmp_path}/lists") == ["v2", "v3"]


@pytest.mark.parametrize(
    ("owner", "function_name"), [(candidate.Candidate, "create_version"), (batch_inference, "write_tables")]
)
def test_forget_during_a_run_fails_nothing_and_reaches_that_run(tmp_path, monkeypatch, owner, function_name):
    retrain_small(tmp_path, 0)
    original = getattr(owner, function_name)

    def call_and_forget(*arguments):
        result = original(*arguments)
        work_files = storage.list_modification_times(f"{tmp_path}/registry/work")
        forget_user(tmp_path)
        assert storage.list_modification_times(f"{tmp_path}/registry/work") == work_files
        assert not is_user_stored(f"{tmp_path}/registry/versions/v1")
        return result

    monkeypatch.setattr(owner, function_name, call_and_forget)
    assert retrain_small(tmp_path, 1).current == "v2"
    assert not is_user_stored(str(tmp_path))
    assert read_lists(tmp_path, "v2") == distrec.load(tmp_path / "registry").recommend().sort_by(ORDER)


def test_concurrent_forgets_erase_all_their_users(root):
    retrain_small(root, 0, registry__lists=None)
    users = distrec.load(f"{root}/registry").recommend(k=1)["user_id"].to_pylist()
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda user: forget_user(root, user), users[:4]))
    store = distrec.load(f"{root}/registry").users
    assert sum(len(store.load_shard(shard)["user.hash"]) for shard in store.shards) == len(users) - 4
