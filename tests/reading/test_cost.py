"""One very long history, or one item in every history, costs no more than its rows. Work is counted, not timed."""

import tracemalloc
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pytest
from torch.utils.flop_counter import FlopCounterMode

import distrec
from distrec.config.resolve import resolve_config
from distrec.data.schema import columns as c
from distrec.runtime.local import LocalExecutor
from distrec.tasks.next_item.task import NextItemTask
from distrec.workflows import train

ROWS, ITEMS = 20_000, 2_000
SETTINGS = {"epochs": 1, "network.width": 8, "network.blocks": 1, "refit": False}


def generate_log(shape):
    """Logs of one size, whose rows are spread differently."""
    rows = np.arange(ROWS)
    items = np.random.default_rng(0).integers(ITEMS, size=ROWS)
    if shape == "one item in every history":
        items[::10] = 0
    others = {"a crawler": 100, "a long history that counts": 2_000}
    users = np.where(rows < ROWS - 4_000, 0, rows // others[shape]) if shape in others else rows // 100
    return pa.table({c.USER: users, c.ITEM: items, c.TIME: 1_500_000_000 + rows})


def measure_peak_bytes(work):
    """The most memory that NumPy and Python hold at once."""
    tracemalloc.start()
    try:
        return work(), tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def measure_preparation_cost(shape, directory):
    shuffled = []

    class Counting(LocalExecutor):
        def flat_map(self, function, tasks):
            blocks = super().flat_map(function, tasks)
            shuffled.append(blocks.count_rows())
            return blocks

    config = resolve_config("mabsrec", SETTINGS)
    with train.open_run_context(config, train.RunInputs(generate_log(shape)), str(directory / "run"), None) as context:
        prepared, peak = measure_peak_bytes(
            lambda: NextItemTask().prepare_data(replace(context, executor=Counting("cpu")))
        )
    assert bool(prepared.summary.outlier_users) == (shape == "a crawler")
    written = sum(path.stat().st_size for path in directory.rglob("*") if path.is_file())
    return np.array([sum(shuffled), written, peak])


@pytest.fixture(scope="module")
def even_cost(tmp_path_factory):
    measure_preparation_cost("even", tmp_path_factory.mktemp("warm-up"))  # Compiling takes memory too.
    return measure_preparation_cost("even", tmp_path_factory.mktemp("even"))


@pytest.mark.parametrize("shape", ["a crawler", "a long history that counts", "one item in every history"])
def test_preparing_shuffles_writes_and_holds_about_as_much_as_for_an_even_log(even_cost, tmp_path, shape):
    assert (measure_preparation_cost(shape, tmp_path) < 1.5 * even_cost).all()


def test_recommending_encodes_one_window_of_a_long_history(tmp_path):
    settings = SETTINGS | {"rerank": False}  # With the reranker, a random log falls back to a model with no network.
    model = distrec.load(
        distrec.train(events=generate_log("a crawler"), out=tmp_path / "run", set=settings, quiet=True)
    )
    short, long = str(ROWS // 100 - 1), "0"
    model.recommend(short)

    def measure_cost(user):
        with FlopCounterMode(display=False) as counter:
            recommendations, peak = measure_peak_bytes(lambda: model.recommend(user, exclude_seen=False))
        assert len(recommendations) == 10
        return counter.get_total_flops(), peak

    (short_flops, short_peak), (long_flops, long_peak) = measure_cost(short), measure_cost(long)
    assert 0 < long_flops < 1.5 * short_flops
    assert long_peak < short_peak + 100 * ROWS
