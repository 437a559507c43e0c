"""An event log that grows each night."""

from dataclasses import replace
from functools import cache
from unittest import mock

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

import distrec
from distrec.artifacts import forgetting
from distrec.artifacts.registry import PASSED, ModelRegistry
from distrec.core import storage
from distrec.workflows import batch_inference
from distrec.workflows.retrain import _RetrainAttempt
from tests.next_item.support import SMALL_MODEL_SETTINGS, generate_interactions

EVENTS, ITEMS = generate_interactions(1200)
NIGHTS = np.quantile(EVENTS["timestamp"], [0.6, 0.7, 0.8, 0.9, 1])


def get_events_until(night):
    return EVENTS.filter(pc.field("timestamp") <= NIGHTS[night])


def shuffle_items_after(events, night):
    """Permute the item ids of the events after `night`."""
    order, new = np.arange(len(events)), events["timestamp"].to_numpy() > NIGHTS[night]
    order[new] = np.random.default_rng(0).permutation(order[new])
    return events.set_column(1, "item_id", events["item_id"].take(order))


def run_retrain(registry, events, model="pairs", items=ITEMS, cold=False, **settings):
    settings = SMALL_MODEL_SETTINGS | {key.replace("__", "."): value for key, value in settings.items()}
    return distrec.retrain(model, events, items, registry, cold=cold, set=settings, quiet=True)


# A small log for tests of the registry itself, which repeat `retrain` many times. No ordinary id contains ERASED_USER.
ERASED_USER = "ada-lovelace"


@cache
def get_small_log(night):
    """Return the events of 300 users until `night`, from 0 to 7. The first user is renamed to `ERASED_USER`."""
    events = generate_interactions(300)[0].sort_by("timestamp")
    users = events["user_id"]
    events = events.set_column(0, "user_id", pc.if_else(pc.equal(users, users[0]), ERASED_USER, users))
    return events[: len(events) * (7 + night) // 14]


def retrain_small(root, night, **settings):
    """Retrain `root/registry` on the small log, in a few user shards, with one lists file for each in `root/lists`.

    On so little data the gate's comparison is noise, so every trained version passes.
    """
    finalize_version = _RetrainAttempt._finalize_version

    def finalize_as_passed(attempt, verdict, has_model):
        return finalize_version(attempt, replace(verdict, verdict=PASSED) if has_model else verdict, has_model)

    settings = {"registry__lists": f"{root}/lists", "data__shard_rows": 1500, "gate__least_day": 0} | settings
    with (
        mock.patch.object(_RetrainAttempt, "_finalize_version", finalize_as_passed),
        mock.patch.object(batch_inference, "SLICES_PER_SHARD", 1),
    ):
        return run_retrain(f"{root}/registry", get_small_log(night), items=None, **settings)


def forget_user(root, user=ERASED_USER):
    return forgetting.forget_users(ModelRegistry.open(f"{root}/registry"), pa.array([user]))


def read_stored_bytes(uri):
    """Return the names and contents of all files under `uri`, with Parquet files decoded."""
    files = storage.get_filesystem(uri)
    contents = []
    for path in files.find(uri):
        content = files.cat_file(path)
        if path.endswith(".parquet"):
            content = str(pa.parquet.read_table(pa.BufferReader(content)).to_pydict()).encode()
        contents.append(path.encode() + content)
    return b"".join(contents)
