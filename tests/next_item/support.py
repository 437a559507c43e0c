"""Small event logs, and helpers that run single stages of training."""

import numpy as np
import pandas as pd
import pyarrow as pa

from distrec.config.resolve import resolve_config
from distrec.core import arrays
from distrec.core.arrays import lengths_to_offsets
from distrec.data import demo, ids, sources
from distrec.data.sequences import UserSequences
from distrec.runtime.local import LocalExecutor
from distrec.tasks.base import get_task
from distrec.tasks.context import RunContext
from distrec.tasks.model_registry import get_model_spec
from distrec.tasks.next_item.model import ModelConfig
from distrec.tasks.next_item.statistics import ItemStatistics
from distrec.tasks.next_item.task import NextItemTask

SMALL_MODEL_SETTINGS = {"network.width": 16, "network.blocks": 1, "epochs": 2, "precision": "float32"}


def generate_interactions(user_count=300, seed=0):
    events, items = demo.generate_interactions(user_count, seed)
    return events.select(["user_id", "item_id", "timestamp"]), items


def build_event_table(items_by_user):
    """A table from each user's item ids, a day apart."""
    rows = [(user, str(item), day) for user, items in items_by_user.items() for day, item in enumerate(items)]
    users, items, days = zip(*rows, strict=True)
    return pa.table({"user_id": users, "item_id": items, "timestamp": 1_700_000_000 + 86_400 * np.array(days)})


def build_sequences(*item_lists, types=None):
    items = np.concatenate([np.array(each, np.int32) for each in item_lists])
    types = np.zeros(len(items), np.uint8) if types is None else np.array(types, np.uint8)
    return UserSequences(
        lengths_to_offsets([len(each) for each in item_lists]), items, np.zeros(len(items), np.int64), types
    )


def build_context(events, items, directory, executor=None, model="mabsrec", saving=False, **settings):
    config = resolve_config(model, None, SMALL_MODEL_SETTINGS, settings)
    task = get_task(model)
    plan = sources.build_read_plan(events, config, task.required_columns, task.optional_columns)
    item_plan = None if items is None else sources.plan_items(items, config)
    item_metadata = sources.read_planned_items(item_plan) if item_plan else None
    out = str(directory / "run") if saving else None
    return RunContext(
        config, executor or LocalExecutor("cpu"), plan, item_metadata, item_plan, str(directory / "cache"), out
    )


def prepare_test_data(*arguments, **settings):
    return NextItemTask().prepare_data(build_context(*arguments, **settings))


def read_statistics(data):
    return ItemStatistics.from_directory(data.statistics_uri)


def build_untrained_model(data):
    config = data.config
    model = get_model_spec(config.model).create_model(
        ModelConfig(config.network, config.graph, data.features, data.dataset.event_types, config.precision)
    )
    model.set_statistics(read_statistics(data))
    return model.eval()


def read_stored_sequences(data):
    """Each user's item ids, and the split id of each event."""
    result = {}
    for shard_id in data.dataset.shard_ids:
        shard = data.dataset.read_shard(shard_id)
        users = ids.from_arrays(arrays.select_prefix("user", data.dataset.read_users(shard_id))).to_pylist()
        items = data.catalog["item_id"].take(shard.sequences.item_ids).to_pylist()
        for user, start, end in zip(users, shard.sequences.offsets, shard.sequences.offsets[1:], strict=False):
            result[user] = (items[start:end], shard.split.split_ids[start:end].tolist())
    return result


def assert_same_arrays(first, second):
    assert first.keys() == second.keys()
    for name in first:
        np.testing.assert_array_equal(first[name], second[name], err_msg=name)


def generate_orders(user_count=150, order_count=6, seed=0):
    """Orders on random days. Each has 3 of its user's 6 regular items, and both items of one of 30 random pairs."""
    random, rows = np.random.default_rng(seed), []
    for user in range(user_count):
        regular_items = random.choice(100, 6, replace=False)
        for number, second in enumerate(np.sort(random.integers(200 * 86_400, size=order_count))):
            pair = random.integers(30)
            items = [*(f"r{item}" for item in random.choice(regular_items, 3, replace=False)), f"a{pair}", f"b{pair}"]
            rows += [(f"u{user}", item, 1_700_000_000 + second, f"{user}-{number}") for item in items]
    return pd.DataFrame(rows, columns=["user_id", "item_id", "timestamp", "order_id"])
