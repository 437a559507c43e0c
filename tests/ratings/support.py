"""Small simulated rating datasets, and helpers that expose a run's intermediate data."""

import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pyarrow as pa
import torch

import distrec
from distrec.config.resolve import resolve_config
from distrec.core.distributed import DistributedContext
from distrec.data.simulate import RatingSimulator, SimulationConfig
from distrec.runtime.local import LocalExecutor
from distrec.tasks.rating.rating_columns import RatingColumns
from distrec.tasks.rating.task import RatingTask
from distrec.workflows import train as run

SINGLE_PROCESS = DistributedContext(torch.device("cpu"))
FAST_SETTINGS = {"sentiment.epochs": 1, "sentiment.folds": 3, "sentiment.width": 4, "predictor.rank": 4}


def simulate_events(**settings):
    simulator = RatingSimulator(
        SimulationConfig(**{"user_count": 120, "item_count": 80, "rating_count": 2000} | settings)
    )
    return pa.concat_tables(simulator.generate_events()).select(
        ["user_id", "item_id", "timestamp", "rating", *["text"] * simulator.config.text]
    )


def train_model(events, directory, model="sctd", items=None, **settings):
    """A double underscore in a keyword is replaced by a dot."""
    dotted = {key.replace("__", "."): value for key, value in settings.items()}
    return distrec.train(
        model, events, items, directory / "run", set=FAST_SETTINGS | dotted, overwrite=True, quiet=True
    )


def open_context(events, directory, model="mf", staging=None, **settings):
    config = resolve_config(
        model, None, FAST_SETTINGS, {key.replace("__", "."): value for key, value in settings.items()}
    )
    return run.open_run_context(config, run.RunInputs(events), str(directory / "run"), staging)


def read_split_rows(events, directory, **settings):
    """The deduplicated rows, with a `split` column. `row` is the 1-based row number in the input."""
    with open_context(events, directory, **settings) as context:
        data = RatingTask().prepare_data(context).dataset
    shards = {number: data.read_shard(number).rows for number in data.shards}
    tables = [
        data.events.read_shard(n).take(rows.event_rows).append_column("split", [rows.splits])
        for n, rows in shards.items()
    ]
    return pa.concat_tables(tables).sort_by("row")


def replace_column(table, name, values):
    return table.set_column(table.column_names.index(name), name, [values])


def build_rating_columns(users, items, ratings, **columns):
    count = len(users)
    defaults = {
        "times": np.zeros(count, np.int64),
        "splits": np.zeros(count, np.uint8),
        "duplicate_counts": np.ones(count, np.int32),
        "propensities": np.full(count, np.nan, np.float32),
        "scores": np.full(count, np.nan, np.float32),
        "event_rows": np.arange(count, dtype=np.int32),
    }
    return RatingColumns(np.int32(users), np.int32(items), ratings=np.float64(ratings), **defaults | columns)


class _ThreadContext(DistributedContext):
    def __init__(self, rank, slots, barrier):
        super().__init__(torch.device("cpu"))
        self.rank, self.world_size, self.slots, self.barrier = rank, len(slots), slots, barrier

    def all_gather_object(self, value):
        self.slots[self.rank] = value
        self.barrier.wait()
        values = list(self.slots)
        self.barrier.wait()
        return values

    def all_reduce(self, tensor):
        return tensor.copy_(sum(self.all_gather_object(tensor.clone())))


class ThreadExecutor(LocalExecutor):
    """Runs workers as threads, which tests several world sizes without the cost of starting Ray."""

    def __init__(self, workers):
        super().__init__("cpu")
        self.world_size = workers

    def run_training(self, function):
        slots, barrier = [None] * self.world_size, threading.Barrier(self.world_size, timeout=30)
        with ThreadPoolExecutor(self.world_size) as pool:
            futures = [pool.submit(function, _ThreadContext(rank, slots, barrier)) for rank in range(self.world_size)]
        errors = [future.exception() for future in futures if future.exception()]
        if errors:
            raise min(errors, key=lambda error: isinstance(error, threading.BrokenBarrierError))
        return futures[0].result()
