"""Retention in the cache of prepared data."""

import os
import signal
import subprocess
import sys
import time
from functools import partial

import pytest

import distrec
from distrec.config.resolve import resolve_config
from distrec.core import storage
from distrec.data import cache
from distrec.tasks.next_item.task import NextItemTask
from distrec.workflows.train import RunInputs, open_run_context
from tests.next_item.support import generate_interactions


def prepare_cache_entry(root, name):
    def build_entry(directory):
        storage.write_bytes(f"{directory}/0.parquet", b"events")
        return {}

    return cache.get_or_build(str(root), name, cache.compute_key(name), build_entry)[0].rpartition("/")[2]


def test_only_entries_unused_for_a_week_are_pruned(tmp_path):
    key = cache.compute_key()
    others = ["results/notes.json", f"results/{key}.csv", "checkpoints/best/model.pt", f"{key}/a"]
    for path in (*others, f"checkpoints/{key}/a/1.safetensors", f"results/{key}.json", f"results/{key}.rows"):
        storage.write_bytes(f"{tmp_path}/{path}", b"a")
    for name in ("events", "test ratings"):
        prepare_cache_entry(tmp_path, name)
    for path in tmp_path.rglob("*"):
        os.utime(path, (time.time() - 8 * 86_400,) * 2)
    kept = [prepare_cache_entry(tmp_path, name) for name in ("events", "items")]
    cache.prune_cache(str(tmp_path))
    assert storage.list_names(f"{tmp_path}/prepared") == kept
    paths = storage.list_modification_times(str(tmp_path))
    assert {path for path in paths if not path.startswith(("prepared/", "."))} == set(others)


def test_the_cache_is_pruned_on_s3(bucket, monkeypatch):
    kept = prepare_cache_entry(bucket, "events")
    cache.prune_cache(bucket)
    assert storage.list_names(f"{bucket}/prepared") == [kept]
    monkeypatch.setattr(cache, "RETENTION_DAYS", -1)
    cache.prune_cache(bucket)
    assert not storage.list_names(f"{bucket}/prepared")


@pytest.mark.parametrize("store", ["tmp_path", "bucket"])
def test_the_data_of_a_paused_run_is_not_pruned_until_the_run_is_killed(request, store, monkeypatch):
    root = str(request.getfixturevalue(store))
    entry = prepare_cache_entry(root, "events")
    monkeypatch.setattr(cache, "RETENTION_DAYS", -1)
    code = (
        "import signal, sys; from distrec.data import cache\n"
        "with cache.use_cache(sys.argv[1]): signal.raise_signal(signal.SIGSTOP)"
    )
    with subprocess.Popen([sys.executable, "-c", code, root]) as run:
        try:
            assert os.WSTOPSIG(os.waitpid(run.pid, os.WUNTRACED)[1]) == signal.SIGSTOP
            cache.prune_cache(root)
            assert storage.list_names(f"{root}/prepared") == [entry]
        finally:
            run.kill()
    cache.prune_cache(root)
    assert not storage.list_names(f"{root}/prepared")


def test_a_run_keeps_its_data_while_another_run_on_the_same_cache_finishes(tmp_path, monkeypatch):
    monkeypatch.setattr(cache, "RETENTION_DAYS", -1)
    events, _ = generate_interactions(40)
    config = resolve_config("popular")
    with open_run_context(config, RunInputs(events), f"{tmp_path}/first", None) as context:
        context.get_interactions()
        distrec.train("popular", events[:-1], out=tmp_path / "second", quiet=True)
        assert NextItemTask().train_model(context).metrics["data"]["events"] == len(events)
    assert not storage.list_names(f"{tmp_path}/.distrec/prepared")


def test_concurrent_runs_of_one_command_have_separate_checkpoints(tmp_path):
    reserve_directory = partial(cache.reserve_checkpoint_directory, str(tmp_path), "runs/{time}")
    with reserve_directory() as first, reserve_directory() as second:
        assert first != second
    with reserve_directory() as resumed:
        assert resumed == first
