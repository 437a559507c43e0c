"""Generated logs and ready trainers, for the benchmarks of the loader and the step."""

from dataclasses import replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from distrec.config.resolve import resolve_config
from distrec.core.distributed import DistributedContext
from distrec.tasks.next_item.encoder_training import EncoderTraining
from distrec.tasks.next_item.preprocessing import PreparedSequenceData
from distrec.tasks.next_item.task import NextItemTask
from distrec.tasks.next_item.training_job import NextItemTrainingJob
from distrec.workflows import train


def generate_inputs(item_count: int, user_count: int) -> train.RunInputs:
    """Histories of 5 to 15 items, half of them popular and half close to the item before.

    Each item has three categories and a title of six words.
    """
    rng = np.random.default_rng(0)

    def sample_skewed(value_count: int, shape: tuple[int, ...]) -> np.ndarray:
        return (value_count * rng.random(shape) ** 3).astype(np.int64)

    items = sample_skewed(item_count, (user_count, 15))
    for step in range(1, 15):
        nearby = (items[:, step - 1] + rng.integers(1, 30, user_count)) % item_count
        items[:, step] = np.where(rng.random(user_count) < 0.5, nearby, items[:, step])
    users, steps = np.nonzero(np.arange(15) < rng.integers(5, 16, (user_count, 1)))
    events = pa.table({"user_id": users, "item_id": items[users, steps], "timestamp": 1_700_000_000 + steps * 86_400})

    def sample_attributes(value_count: int, per_item: int) -> pa.Array:
        texts = pa.array(sample_skewed(value_count, (item_count * per_item,))).cast(pa.string())
        return pa.ListArray.from_arrays(np.arange(item_count + 1, dtype=np.int32) * per_item, texts)

    titles = pc.binary_join(sample_attributes(item_count // 5, 6), " ")
    metadata = pa.table({"item_id": np.arange(item_count), "categories": sample_attributes(1000, 3), "title": titles})
    return train.RunInputs(events, metadata)


def prepare_data(inputs: train.RunInputs, directory: str, model: str = "mabsrec") -> PreparedSequenceData:
    with train.open_run_context(
        resolve_config(model, {"engine": "local"}), inputs, f"{directory}/run", None
    ) as context:
        return NextItemTask().prepare_data(context)


def with_settings(prepared: PreparedSequenceData, section: str, **settings: object) -> PreparedSequenceData:
    return replace(prepared, config=prepared.config.with_section(section, **settings))


def start_training(prepared: PreparedSequenceData, distributed: DistributedContext) -> EncoderTraining:
    training = NextItemTrainingJob(prepared, distributed).training
    training.trainer.train()
    return training
