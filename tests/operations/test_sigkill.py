"""SIGKILL at any write leaves a loadable model, and the same command then finishes.

On S3 only some writes are tried. With DISTREC_TEST_ALL_KILL_POINTS=1, all are.
"""

import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor

import pytest

from distrec.core import storage
from tests.operations import sigkill_scenarios


@pytest.fixture(scope="module")
def process():
    """A process that is safe to fork, unlike this one, which may have Ray's threads."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        yield pool


def get_stride(root, s3_stride):
    return 1 if storage.is_local(root) or os.environ.get("DISTREC_TEST_ALL_KILL_POINTS") else s3_stride


def test_retrain_can_be_killed_at_any_write(process, root):
    current_versions = process.submit(sigkill_scenarios.check_retrain, f"{root}/state", get_stride(root, 16)).result()
    print(f"{len(current_versions)} kill points")
    assert current_versions == sorted(current_versions)
    assert set(current_versions) == {"v2", "v3"}


def test_forget_can_be_killed_at_any_write(process, root):
    was_stored = process.submit(sigkill_scenarios.check_forget, f"{root}/state", get_stride(root, 9)).result()
    print(f"{len(was_stored)} kill points")
    assert was_stored == sorted(was_stored, reverse=True)
    assert was_stored.count(True) > 1
