"""The cost of a CPU training step of the default network, by catalog, engine and workers. Each worker has one core.

A machine's speed drifts, so all that is compared takes turns within one group of Ray workers. `local` is the local
engine's step, which rank 0 takes while the others wait. `independent` is that step on all workers at once, with no
communication, which shows what the machine's cores allow.
"""

import argparse
import statistics
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from itertools import islice

import ray.cloudpickle
import torch
import training_setup
from training_setup import generate_inputs, prepare_data, start_training, with_settings

from distrec.config.resolve import resolve_config
from distrec.core.distributed import DistributedContext
from distrec.tasks.next_item.preprocessing import PreparedSequenceData
from distrec.workflows import train

SMALL_ITEM_COUNT, TARGETS_PER_WORKER, ROUND_COUNT, STEPS_PER_ROUND = 12_000, 1024, 9, 6


def create_step_timer(prepared: PreparedSequenceData, distributed: DistributedContext) -> Callable[[], float]:
    """Return a function that takes a few steps, and returns the milliseconds of one."""
    batch_size = TARGETS_PER_WORKER * distributed.world_size
    training = start_training(with_settings(prepared, "optimiser", batch=batch_size), distributed)
    batches = training.create_loader(include_held_out=False).iter_batches(1)

    def time_steps() -> float:
        started_at = time.perf_counter()
        for batch in islice(batches, STEPS_PER_ROUND):
            training.trainer.train_step(batch)
        return 1000 * (time.perf_counter() - started_at) / STEPS_PER_ROUND

    return time_steps


def time_cases(cases: dict[str, PreparedSequenceData], distributed: DistributedContext) -> dict[tuple[str, str], float]:
    from distrec.runtime.ray.deepspeed_context import DeepSpeedContext

    torch.set_num_threads(1)
    timers, times, single_process = {}, defaultdict(list), DistributedContext(distributed.device)
    for name, prepared in cases.items():
        timers[name, "local"] = float if distributed.rank else create_step_timer(prepared, single_process)
        timers[name, "independent"] = create_step_timer(prepared, single_process)
        timers[name, "Ray"] = create_step_timer(prepared, distributed)
        if prepared.config.network.sparse:
            timers[name, "Ray, sharded"] = create_step_timer(prepared, DeepSpeedContext(distributed.device, 3))
    for _ in range(ROUND_COUNT):
        for key, timer in timers.items():
            distributed.all_gather_object(None)
            times[key].append(timer())
    return {key: statistics.median(values[1:]) for key, values in times.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--items", type=int, default=1_000_000)
    parser.add_argument("--workers", type=int, nargs="+", default=[1, 2])
    options = parser.parse_args()
    ray.cloudpickle.register_pickle_by_value(training_setup)
    with tempfile.TemporaryDirectory() as directory:
        small = prepare_data(generate_inputs(SMALL_ITEM_COUNT, 25_000), directory)
        large = prepare_data(generate_inputs(options.items, options.items // 4), directory)
        cases = {
            f"{SMALL_ITEM_COUNT:,} items, dense": with_settings(small, "network", sparse=False),
            f"{options.items:,} items, row-sparse": with_settings(large, "network", sparse=True),
        }
        for workers in options.workers:
            config = resolve_config("mabsrec", {"engine": "ray", "workers": workers, "device": "cpu"})
            with train.open_run_context(config, generate_inputs(100, 10), f"{directory}/run", None) as context:
                times = context.executor.run_training(partial(time_cases, cases))
            for (name, mode), milliseconds in times.items():
                print(f"workers={workers}, {name}, {mode}: {milliseconds:.0f} ms", flush=True)


if __name__ == "__main__":
    main()
