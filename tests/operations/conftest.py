import os
import shutil
from functools import partial

import pytest

from distrec.artifacts.registry import ModelRegistry
from distrec.core.s3 import RetryingS3FileSystem
from distrec.workflows import promotion
from tests.cli.support import run_cli
from tests.operations.fault_proxy import run_fault_proxy
from tests.operations.support import get_events_until, run_retrain


@pytest.fixture
def cli(capsys):
    return partial(run_cli, capsys)


@pytest.fixture(params=["local", "s3"])
def root(request, tmp_path):
    """The URI of an empty local directory, or of an empty bucket."""
    return request.getfixturevalue("bucket") if request.param == "s3" else str(tmp_path)


@pytest.fixture
def proxy(bucket, monkeypatch):
    """A fault-injecting proxy in front of MinIO, through which all new S3 clients go."""
    with run_fault_proxy(os.environ["AWS_ENDPOINT_URL"]) as server:
        monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{server.server_port}")
        monkeypatch.delenv("AWS_MAX_ATTEMPTS", raising=False)
        RetryingS3FileSystem.clear_instance_cache()
        yield server
        RetryingS3FileSystem.clear_instance_cache()


@pytest.fixture(scope="package")
def two_version_registry(tmp_path_factory):
    directory = tmp_path_factory.mktemp("nights") / "registry"
    for night in range(2):
        run_retrain(directory, get_events_until(night), "mabsrec")
    # So small a network may be level with the night before's, and is refused now and then by chance.
    promotion.promote_version(ModelRegistry(str(directory)), "v2")
    return directory


@pytest.fixture
def registry(two_version_registry, tmp_path):
    """MABSRec's v1, and v2 as current."""
    return shutil.copytree(two_version_registry, tmp_path / "registry")
