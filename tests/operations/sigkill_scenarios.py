"""SIGKILL of `retrain` and `forget` at each write. A separate module, so that a new process can import it."""

import itertools
from functools import partial

import pyarrow.compute as pc

from distrec.artifacts.registry import ModelRegistry
from distrec.core import storage
from distrec.tasks.loading import load_and_verify_model
from tests.operations.kill_points import run_until_write
from tests.operations.support import ERASED_USER, forget_user, get_small_log, read_stored_bytes, retrain_small


def kill_at_each_write(root, command, stride):
    """Yield after each kill. Before every attempt, `root` is restored to a registry of two versions with lists."""
    for night in range(2):
        retrain_small(root, night)
    filesystem = storage.get_filesystem(root)
    initial_files = filesystem.cat(filesystem.find(root))
    for write_index in itertools.count(0, stride):
        if not run_until_write(command, write_index):
            return
        yield
        storage.delete_path(root)
        filesystem.pipe(initial_files)


def check_retrain(root, stride):
    """The run promotes a version, prunes one and writes lists. Returns the current version after each kill."""
    registry, command = ModelRegistry(f"{root}/registry"), partial(retrain_small, root, 2, registry__keep=2)
    current_versions = []
    for _ in kill_at_each_write(root, command, stride):
        current_versions.append(load_and_verify_model(registry.open_current_version(), "cpu").version)
        result = command()
        assert result.promoted, result
        assert result.record["data"]["events"] == len(get_small_log(2))
        assert storage.list_names(f"{root}/lists") == ["v2", result.current]
        marker = storage.read_json(f"{root}/lists/{result.current}/_SUCCESS")
        assert marker["model_digest"] == registry.open_current_version().digest
        assert "v1" not in registry.list_versions()
        assert not storage.list_names(registry.get_path("work"))
    return current_versions


def check_forget(root, stride):
    """Returns for each kill whether the user was still stored."""
    registry, was_stored = ModelRegistry(f"{root}/registry"), []
    expected = None
    for _ in kill_at_each_write(root, partial(forget_user, root), stride):
        for version in ("v1", "v2"):
            model = load_and_verify_model(registry.open_version(version), "cpu")
        others = model.recommend().filter(pc.field("user_id") != ERASED_USER)
        expected = expected or others
        assert others == expected
        was_stored.append(ERASED_USER.encode() in read_stored_bytes(root))
        forget_user(root)
        assert ERASED_USER.encode() not in read_stored_bytes(root)
        assert storage.read_json(f"{root}/lists/v2/_SUCCESS")["rows"] == len(expected)
    return was_stored
