from functools import partial

import pytest

from distrec.core.s3 import RetryingS3FileSystem
from distrec.data.formats import text
from tests.cli.support import run_cli
from tests.reading.cases import write_files


@pytest.fixture
def write_file(tmp_path):
    """Write one file and give its path."""
    return lambda content, name="events.csv": write_files(tmp_path, {name: content})


@pytest.fixture
def small_blocks(monkeypatch):
    """Make a few hundred bytes of text a file of many blocks."""
    monkeypatch.setattr(text, "SAMPLE_BYTES", 200)
    monkeypatch.setattr(text, "BLOCK_BYTES", 37)


@pytest.fixture
def environment(monkeypatch, tmp_path):
    """Clients keep the settings that they were made with, so make new ones before and after."""
    forget = RetryingS3FileSystem.clear_instance_cache
    for name in ("AWS_SHARED_CREDENTIALS_FILE", "AWS_CONFIG_FILE"):
        monkeypatch.setenv(name, str(tmp_path / "none"))
    forget()
    yield monkeypatch
    forget()


@pytest.fixture
def run_command(capsys):
    """Run `distrec` in this process."""
    return partial(run_cli, capsys)
