from functools import partial

import pyarrow.parquet as pq
import pytest

import distrec
from tests.cli.support import run_cli
from tests.next_item.support import SMALL_MODEL_SETTINGS, generate_interactions

HOSTILE_TITLE = '<script>document.body.innerHTML = "taken"</script><img src=x>'


@pytest.fixture
def cli(capsys):
    return partial(run_cli, capsys)


@pytest.fixture(scope="package")
def data(tmp_path_factory):
    """The options that name a small log. Every title holds HTML."""
    directory = tmp_path_factory.mktemp("data")
    events, items = generate_interactions()
    titles = [f"{title} {HOSTILE_TITLE}" for title in items["title"].to_pylist()]
    pq.write_table(events, directory / "events.parquet")
    pq.write_table(items.set_column(items.column_names.index("title"), "title", [titles]), directory / "items.parquet")
    return ["--events", directory / "events.parquet", "--items", directory / "items.parquet"]


@pytest.fixture(scope="package")
def run(data, tmp_path_factory):
    return distrec.train(
        "mabsrec", data[1], data[3], tmp_path_factory.mktemp("runs") / "run", set=SMALL_MODEL_SETTINGS, quiet=True
    ).path
