"""Fixtures for real external services. Everything listens on loopback."""

import contextlib
import os
import secrets
import tempfile
import uuid
from functools import partial
from pathlib import Path

import pytest

from distrec.runtime.ray.environment import LOOPBACK_ENVIRONMENT, override_environment
from distrec.runtime.ray.session import share_ray_session
from infra import services

ROOT = services.ROOT
# Before anything imports Ray, which reads these once.
os.environ.update(LOOPBACK_ENVIRONMENT, RAY_AUTH_TOKEN=secrets.token_hex(32))
os.environ.pop("RAY_ADDRESS", None)
# By default Ray's workers yield to any other process, and so the longest tests would wait for all the rest.
os.environ.update(RAY_worker_niceness="0")
# Tests train tiny models beside a Ray cluster, where more threads only get in each other's way.
os.environ.setdefault("OMP_NUM_THREADS", "1")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Of the two test processes, one runs all that needs the shared Ray, which takes longest and so starts first."""
    items.sort(key=lambda item: ("ray_cluster" not in item.fixturenames, not item.get_closest_marker("ray")))
    for item in items:
        item.add_marker(pytest.mark.xdist_group("ray" if "ray_cluster" in item.fixturenames else item.path.stem))


def skip_outside_ci(reason):
    if os.environ.get("CI"):
        pytest.fail(reason)
    pytest.skip(reason)


@pytest.fixture(scope="session")
def real_data():
    """The directory of public data sets."""
    if "DISTREC_TEST_DATA" not in os.environ:
        skip_outside_ci("DISTREC_TEST_DATA is not set")
    return Path(os.environ["DISTREC_TEST_DATA"]).resolve()


@pytest.fixture(scope="session", autouse=True)
def s3_port():
    """Point every S3 client, child processes included, at loopback before any of them starts."""
    port = services.find_free_port()
    os.environ.update(services.get_s3_environment(port))
    return port


@pytest.fixture(scope="session")
def minio(s3_port, tmp_path_factory):
    if services.find_program("minio") is None:
        skip_outside_ci("minio is not installed: run `make tools`")
    with services.run_minio(s3_port, tmp_path_factory.mktemp("minio")):
        yield


@pytest.fixture
def bucket(minio):
    """The URI of a new, empty bucket."""
    from distrec.core import storage

    uri = f"s3://test-{uuid.uuid4().hex[:12]}"
    storage.get_filesystem(uri).mkdir(uri)
    return uri


@pytest.fixture(scope="session")
def ray_home():
    """The home directory of the tests' Ray, and its temporary one. The path is short, as it holds sockets."""
    with tempfile.TemporaryDirectory(prefix="ray-", dir="/tmp", ignore_cleanup_errors=True) as directory:
        yield Path(directory)


@pytest.fixture(scope="session")
def ray_cluster(ray_home, s3_port):
    """A head started as the README says, with this process connected to it. Runs with `engine=ray` use it."""
    import ray

    with override_environment({"RAY_TMPDIR": str(ray_home)}), services.run_ray_head(ray_home, cpu_count=2) as address:
        ray.init(address, log_to_driver=False, logging_level="ERROR")
        # Consecutive tests with the same number of workers use the same processes.
        with share_ray_session():
            yield address
        ray.shutdown()


@pytest.fixture
def ray_executor(ray_cluster):
    """The Ray executor on that cluster. `start_ray_executor(workers=2)` gives one with other settings."""
    with start_ray_executor() as executor:
        yield executor


@contextlib.contextmanager
def start_ray_executor(**settings):
    from distrec.config.resolve import resolve_config
    from distrec.runtime.ray.cluster import connect_to_ray

    with connect_to_ray(resolve_config("mabsrec", None, settings), [], []) as executor:
        yield executor


@pytest.fixture(scope="session")
def submit(ray_cluster, ray_home):
    """`submit("jobs/x.py", *options)` runs `ray job submit -- python jobs/x.py ...`, and returns its output."""
    return partial(services.submit_ray_job, ray_home)
