"""The pointer, retention and forgetting, in a local directory and on S3."""

import contextlib
import itertools
import json
import multiprocessing
import os
import shutil
from functools import partial

import pyarrow as pa
import pytest

import distrec
from distrec.artifacts import forgetting
from distrec.artifacts.registry import ModelRegistry
from distrec.core import storage
from distrec.core.errors import InputError
from distrec.data.simulate import RatingSimulator, SimulationConfig
from distrec.tasks.loading import load_and_verify_model
from distrec.workflows import promotion
from tests.operations.racing import claim_and_promote
from tests.operations.support import get_events_until, read_stored_bytes, run_retrain


@pytest.fixture
def uri(root):
    return f"{root}/registry"


def test_a_rollback_holds_promotion_until_it_is_released(uri, cli):
    for night in range(2):
        run_retrain(uri, get_events_until(night))
    assert "v1 is current" in cli("models", "rollback", uri).out
    assert "no earlier version" in cli("models", "rollback", uri).err
    held = run_retrain(uri, get_events_until(2))
    assert (held.record["verdict"], held.current, held.held) == ("passed", "v1", True)
    assert "ended" in cli("models", "release", uri).out
    assert run_retrain(uri, get_events_until(2)).current == "v3"
    assert cli("models", "promote", uri, "v2", "--from", "v1").code == 1
    assert cli("models", "promote", uri, "../v2").code == 2
    assert cli("models", "promote", uri, "v2").code == 0
    listed = json.loads(cli("models", "list", uri, "--json").out)
    assert (listed["current"], listed["held"], len(listed["versions"])) == ("v2", False, 3)
    assert len(cli("recommend", uri, "--user", "user-1").out.splitlines()) == 11


def test_of_eight_racing_promotions_exactly_one_wins(uri):
    registry, spawn = ModelRegistry.create(uri), multiprocessing.get_context("forkserver")
    spawn.set_forkserver_preload(["tests.operations.racing", "s3fs"])
    with spawn.Manager() as manager, spawn.Pool(8) as pool:
        barrier = manager.Barrier(8)
        for _ in range(3):
            parent = registry.read_pointer().version
            outcomes = dict(pool.starmap(claim_and_promote, [(uri, parent, barrier, dict(os.environ))] * 8, 1))
            assert len(outcomes) == 8
            assert [version for version, won in outcomes.items() if won] == [registry.read_pointer().version]


def test_an_outage_from_any_write_on_leaves_a_loadable_model_and_a_retry_succeeds(bucket, monkeypatch):
    files, events = storage.get_filesystem(bucket), get_events_until(1)
    run_retrain(f"{bucket}/first", get_events_until(0))
    first = {path.partition("/first/")[2]: data for path, data in files.cat(files.find(f"{bucket}/first")).items()}
    currents = []

    def fail_after_writes(original, writes, allowed, target, *rest):
        if "/prepared/" not in target and next(writes) >= allowed:
            raise ConnectionError
        return original(target, *rest)

    for allowed in itertools.count(0, 5):
        uri, writes = f"{bucket}/{allowed}", itertools.count()
        files.pipe({f"{uri}/{name}": data for name, data in first.items()})
        with monkeypatch.context() as patch, contextlib.suppress(ConnectionError):
            for name in ("open_atomic_writer", "compare_and_swap", "delete_path"):
                patch.setattr(storage, name, partial(fail_after_writes, getattr(storage, name), writes, allowed))
            run_retrain(uri, events)
            break
        currents.append(load_and_verify_model(ModelRegistry(uri).open_current_version(), "cpu").version)
        result = run_retrain(uri, events)
        assert (result.promoted, result.record["data"]["events"]) == (True, len(events))
    assert currents == sorted(currents)
    assert allowed > 10


def test_refusals_never_evict_promoted_versions(tmp_path):
    for night in range(3):
        run_retrain(tmp_path, get_events_until(night), registry__keep=2)
    for step in range(2, 6):
        assert run_retrain(tmp_path, get_events_until(3)[::step], registry__keep=2).record["verdict"] == "refused"
    assert ModelRegistry(str(tmp_path)).list_versions() == ["v2", "v3", "v6", "v7"]
    assert promotion.roll_back_version(ModelRegistry(str(tmp_path))) == "v2"


def test_a_corrupt_version_is_never_made_current(registry, cli):
    (part := registry / "versions/v1/model/users/00000.safetensors").write_bytes(part.read_bytes()[:-1] + b"\1")
    for command in (["promote", registry, "v1"], ["rollback", registry]):
        assert "checksum" in cli("models", *command).err
    assert ModelRegistry(str(registry)).read_pointer().version == "v2"


@pytest.mark.parametrize("name", ["work", "metrics.prom"])
def test_a_directory_with_conflicting_entries_is_refused(tmp_path, name):
    (tmp_path / name).touch()
    with pytest.raises(InputError, match=f"has a {name} but is no registry"):
        run_retrain(tmp_path, get_events_until(0))


def test_a_store_that_ignores_conditions_gets_no_registry(bucket, monkeypatch):
    files = storage.get_filesystem(bucket)
    monkeypatch.setattr(files, "pipe_file", lambda uri, data, **_: storage.write_bytes(uri, data))
    with pytest.raises(InputError, match="ignores conditional writes"):
        ModelRegistry.create(bucket)
    assert ModelRegistry.find(bucket) is None


def rename_user(events, user):
    users = ["ada-lovelace" if each == user else each for each in events["user_id"].to_pylist()]
    return events.set_column(0, "user_id", [users])


def test_a_forgotten_user_is_in_no_version_now_or_later(uri, cli, tmp_path):
    user, other = get_events_until(0)["user_id"].unique()[:2].to_pylist()
    for night in range(2):
        run_retrain(uri, rename_user(get_events_until(night), user), data__shard_rows=3000)
    before = distrec.load(uri).recommend([other, "ada-lovelace"])
    assert b"ada-lovelace" in read_stored_bytes(uri)

    (tmp_path / "users.csv").write_text("customer_id\nada-lovelace\nstranger\n")
    assert "Users forgotten: 2; in a stored version: 1" in cli("forget", uri, "--users", tmp_path / "users.csv").out
    assert b"ada-lovelace" not in read_stored_bytes(uri)
    after = distrec.load(uri).recommend([other, "ada-lovelace"])
    assert after[:10] == before[:10]
    assert after["cold"][10].as_py()
    assert run_retrain(uri, rename_user(get_events_until(2), user), data__shard_rows=3000).promoted
    assert b"ada-lovelace" not in read_stored_bytes(uri)
    promotion.roll_back_version(ModelRegistry(uri))
    assert not len(distrec.load(uri).history("ada-lovelace"))


def test_an_interrupted_forget_already_applies_to_readers(registry, monkeypatch):
    user = get_events_until(0)["user_id"][:1].combine_chunks()
    monkeypatch.setattr(forgetting, "_erase_from_registry", None)
    with pytest.raises(TypeError):
        forgetting.forget_users(ModelRegistry(str(registry)), user)
    model = distrec.load(registry)
    assert not len(model.history(user[0].as_py()))
    assert user[0] not in model.recommend(k=1)["user_id"]


def test_a_rating_model_forgets_factors_and_dropped_reviews(tmp_path):
    events = pa.concat_tables(
        RatingSimulator(
            SimulationConfig(user_count=150, item_count=60, rating_count=3000, dishonest_fraction=0.2)
        ).generate_events()
    )
    events = events.select(["user_id", "item_id", "timestamp", "rating", "text"])
    events = events.set_column(0, "user_id", [[f"<{user}>" for user in events["user_id"].to_pylist()]])
    settings = {"sentiment__epochs": 1, "predictor__rank": 2, "combination__mu": 1, "combination__iota": 0.5}
    run_retrain(tmp_path / "registry", events, "sctd", None, **settings)
    version, registry = tmp_path / "registry/versions/v1", ModelRegistry(str(tmp_path / "registry"))
    user = storage.read_table(str(version / "dropped.parquet"))["user_id"][:1].combine_chunks()
    before = distrec.load(shutil.copytree(version, tmp_path / "copy")).predict(events)
    assert forgetting.forget_users(registry, user) == 1
    assert user[0].as_py().encode() not in read_stored_bytes(registry.uri)
    after, gone = distrec.load(version).predict(events), pa.compute.field("user_id") == user[0]
    assert after.filter(~gone) == before.filter(~gone)
    assert set(after.filter(gone)["cold"].to_pylist()) == {True}
