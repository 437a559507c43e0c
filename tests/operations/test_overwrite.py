"""`train --overwrite` is atomic."""

import itertools
from functools import partial

import pyarrow as pa

import distrec
from distrec.artifacts.model_artifact import ModelArtifact, write_artifact, write_manifest
from distrec.core import storage
from distrec.workflows.run_directory import stage_run_directory
from tests.next_item.support import generate_interactions
from tests.operations.kill_points import run_until_write

EVENTS, _ = generate_interactions(20)


def get_recommendations(uri):
    return distrec.load(uri).recommend(k=3)


def assert_atomic_replacement(out, write_old_run, write_new_run, read_model):
    """Kill `write_new_run` at each write. The old or the new model must load, and a second call must finish."""
    write_new_run()
    new = read_model(out)
    storage.delete_path(out)
    write_old_run()
    old, file_count = read_model(out), len(storage.list_modification_times(out))
    assert old != new
    outcomes = []
    while run_until_write(write_new_run, len(outcomes)):
        outcomes.append([old, new].index(read_model(f"{out}/model")))
        write_new_run()
        assert read_model(out) == new
        assert len(storage.list_modification_times(out)) == file_count
        storage.delete_path(out)
        write_old_run()
    assert outcomes == sorted(outcomes)
    assert outcomes.count(0) > 5 and outcomes.count(1) > 3


def test_a_kill_at_any_write_of_training_leaves_the_old_or_the_new_model(tmp_path):
    out = f"{tmp_path}/run"
    train_model = partial(distrec.train, events=EVENTS, out=out, overwrite=True, quiet=True)
    assert_atomic_replacement(out, partial(train_model, "popular"), partial(train_model, "pairs"), get_recommendations)


def test_a_kill_at_any_write_to_s3_leaves_the_old_or_the_new_model(bucket):
    out = f"{bucket}/run"

    def publish_run(model_name):
        with stage_run_directory(out, overwrite=True) as staging:
            checksums = write_artifact(f"{staging}/model", "a.parquet", pa.table({"name": [model_name]}))
            write_manifest(f"{staging}/model", model_name, checksums)
            storage.write_json(f"{staging}/metrics.json", {"protocol": "time-cut", "model": model_name, "run": {}})

    def read_model(uri):
        return ModelArtifact.open(uri).read_table("a.parquet")

    assert_atomic_replacement(out, partial(publish_run, "popular"), partial(publish_run, "pairs"), read_model)


def test_a_first_run_that_is_killed_while_publishing_needs_no_overwrite(tmp_path):
    out = tmp_path / "run"
    train_model = partial(distrec.train, "popular", EVENTS, out=out, quiet=True)
    expected = get_recommendations(train_model())
    for write_index in itertools.count():
        storage.delete_path(str(out))
        assert run_until_write(train_model, write_index)
        if (out / "metrics.json").exists():
            break
        if (out / "model").exists():
            train_model()
            assert get_recommendations(out) == expected


def test_a_loaded_model_keeps_working_after_its_run_is_overwritten(tmp_path):
    out = tmp_path / "run"
    expected = get_recommendations(distrec.train("popular", EVENTS, out=out, quiet=True))
    model = distrec.load(out)
    distrec.train("pairs", EVENTS[:-5], out=out, overwrite=True, quiet=True)
    assert model.recommend(k=3) == expected
