"""Prepare simulated logs of a million items on a private Ray, and train from them. Prints cost per event and memory.

The smallest log is trained for an epoch, and the others for a few steps. Memory is the proportional set size of the
driver and all of Ray's processes, object store included.
"""

import argparse
import contextlib
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from functools import partial
from itertools import islice
from pathlib import Path

import psutil

from distrec.config.resolve import resolve_config
from distrec.core import telemetry
from distrec.core.distributed import DistributedContext
from distrec.tasks.next_item.preprocessing import PreparedSequenceData
from distrec.tasks.next_item.task import NextItemTask
from distrec.tasks.next_item.training_job import NextItemTrainingJob
from distrec.workflows import train

EVENTS_PER_USER, SHORT_RUN_STEPS = 10, 100


@contextlib.contextmanager
def measure_resources(label: str, event_count: int) -> Iterator[None]:
    driver, done, peaks, started = psutil.Process(), threading.Event(), [0, 0], time.monotonic()

    def sample_memory() -> None:
        while not done.wait(2):
            with contextlib.suppress(psutil.Error):
                own, *others = (each.memory_full_info().pss for each in (driver, *driver.children(recursive=True)))
                peaks[:] = max(peaks[0], own + sum(others)), max(peaks[1], own)

    threading.Thread(target=sample_memory, daemon=True).start()
    yield
    done.set()
    seconds = time.monotonic() - started
    print(
        f"{label}: {seconds:.0f} s, {1e6 * seconds / event_count:.2f} µs an event, "
        f"{peaks[0] / 1e9:.1f} GB in all, {peaks[1] / 1e9:.2f} GB in the driver",
        flush=True,
    )


def run_steps(prepared: PreparedSequenceData, steps: int | None, distributed: DistributedContext) -> str:
    training = NextItemTrainingJob(prepared, distributed)
    training.trainer.train()
    losses, times = [], []
    for batch in islice(training.training.create_loader(include_held_out=False).iter_batches(1), steps):
        loss, count = training.trainer.train_step(batch).tolist()
        losses.append(loss / count)
        times.append(time.monotonic())
    each = 1000 * (times[-1] - times[0]) / (len(times) - 1)
    return f"{len(losses):,} steps of {each:.0f} ms; the loss went from {losses[0]:.2f} to {losses[-1]:.2f}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--events", type=int, nargs="+", default=[10_000_000, 100_000_000])
    parser.add_argument("--items", type=int, default=1_000_000)
    parser.add_argument("--logs", type=Path, help="keeps the simulated logs for another run")
    parser.add_argument("--few-steps", action="store_true", help="for the smallest log too")
    options = parser.parse_args()
    for events in options.events:
        with tempfile.TemporaryDirectory() as scratch, telemetry.log_to_stderr():
            log = (options.logs or Path(scratch)) / str(events)
            if not log.exists():
                sizes = f"--users {events // EVENTS_PER_USER} --items {options.items} --ratings {events} --no-text"
                subprocess.run([sys.executable, "-m", "distrec", "simulate", "--out", log, *sizes.split()], check=True)
            config = resolve_config("mabsrec", {"engine": "ray"})
            with train.open_run_context(
                config, train.RunInputs(log / "events.parquet"), f"{scratch}/run", None
            ) as context:
                with measure_resources(f"Preparing {events:,} events", events):
                    prepared = NextItemTask().prepare_data(context)
                steps = None if events == min(options.events) and not options.few_steps else SHORT_RUN_STEPS
                with measure_resources("Training", events):
                    print(context.executor.run_training(partial(run_steps, prepared, steps)))


if __name__ == "__main__":
    main()
