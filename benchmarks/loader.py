"""The targets a second that the loader collates, with 1 and 2 threads, on a given log and with a million items."""

import argparse
import statistics
import tempfile
import time
from dataclasses import replace
from itertools import islice

import torch
from training_setup import generate_inputs, prepare_data, start_training, with_settings

from distrec.core.distributed import DistributedContext
from distrec.tasks.next_item.preprocessing import PreparedSequenceData
from distrec.workflows import train

ROUND_COUNT, BATCH_SIZE, BATCH_COUNT = 9, 1024, 120


def measure_rates(prepared: PreparedSequenceData) -> dict[int, float]:
    """Return the median rate by thread count. The thread counts take turns."""
    training = start_training(
        with_settings(prepared, "optimiser", batch=BATCH_SIZE), DistributedContext(torch.device("cpu"))
    )
    loader, rates = training.create_loader(include_held_out=False), {1: [], 2: []}
    for epoch in range(ROUND_COUNT):
        for thread_count, values in rates.items():
            batches = replace(loader, thread_count=thread_count).iter_batches(epoch)
            next(batches)
            started_at = time.perf_counter()
            sizes = [len(batch.request_buckets_TG) for batch in islice(batches, BATCH_COUNT)]
            values.append(sum(sizes) / (time.perf_counter() - started_at))
    return {thread_count: statistics.median(values) for thread_count, values in rates.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--events", required=True)
    parser.add_argument("--items")
    options = parser.parse_args()
    logs = {
        "given log": train.RunInputs(options.events, options.items),
        "1,000,000 items": generate_inputs(10**6, 250_000),
    }
    with tempfile.TemporaryDirectory() as directory:
        for name, inputs in logs.items():
            rates = measure_rates(prepare_data(inputs, directory))
            print(
                f"{name}: {rates[1]:,.0f} targets a second on one thread, {rates[2] / rates[1]:.2f} times that on two"
            )


if __name__ == "__main__":
    main()
