"""Training speed on a GPU: beside a plain padded SASRec, by catalog size, and for the whole command on both engines.

Epochs include collation. The padded SASRec takes the same windows in the same number of steps.
"""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import torch
from peers import padded_sasrec
from training_setup import generate_inputs, prepare_data, start_training

from distrec.core import telemetry
from distrec.core.distributed import DistributedContext
from distrec.tasks.next_item.encoder_training import EncoderTraining
from distrec.training import loop
from distrec.workflows import train

# The first is not counted, as kernels are compiled and captured in it.
EPOCH_COUNT = 6
CUDA = torch.device("cuda")


def time_padded_epoch(training: EncoderTraining) -> float:
    loader = training.local_dataset.create_loader(False, lambda windows: lambda *_: windows)
    windows, length = next(loader.iter_batches(1)), training.config.network.window
    events = windows.starts[:, None] + np.arange(length + 1)
    items = np.where(events <= windows.ends[:, None], windows.sequences.item_ids.take(events, mode="clip") + 1, 0)
    rows = torch.from_numpy(items).long().to(CUDA)
    model = padded_sasrec.PaddedSASRec(training.encoder.config.features.item_count, length).to(CUDA)
    optimizer, seconds = torch.optim.Adam(model.parameters(), fused=True), []
    for _ in range(EPOCH_COUNT):
        started_at = time.perf_counter()
        padded_sasrec.train_epoch(model, optimizer, rows, loader.step_count)
        seconds.append(time.perf_counter() - started_at)
    return statistics.median(seconds[1:])


def time_epoch(name: str, training: EncoderTraining) -> float:
    """Print the rate, and return the seconds of an epoch."""
    with telemetry.use_sink(lambda message: isinstance(message, str) and print(message)):
        history = loop.run_epochs(training.trainer, training.create_loader(False), range(EPOCH_COUNT), "Epoch")
    seconds, dataset = statistics.median(epoch["seconds"] for epoch in history[1:]), training.local_dataset
    rate, batch_size = dataset.dataset.target_counts["train"] / seconds, dataset.get_batch_size(False)
    print(f"{name}, batch {batch_size:,}: {1000 * seconds:.0f} ms an epoch, {rate:,.0f} targets a second")
    return seconds


def time_command(inputs: train.RunInputs, engine: str, directory: str) -> None:
    command = [
        sys.executable,
        "-m",
        "distrec",
        "train",
        "mabsrec",
        "--events",
        inputs.events,
        "--out",
        f"{directory}/run",
    ]
    command += ["--items", inputs.items] if inputs.items else []
    started_at = time.perf_counter()
    subprocess.run([*command, "--set", "device=cuda", "--set", f"engine={engine}"], check=True, stdout=sys.stderr)
    seconds, metrics = time.perf_counter() - started_at, json.loads(Path(directory, "run/metrics.json").read_text())
    print(f"The whole command, engine={engine}: {seconds:.1f} s, test NDCG@10 {metrics['test']['ndcg@10']:.4f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--events", help="by default a generated log")
    parser.add_argument("--items")
    parser.add_argument("--only", nargs="+", choices=(parts := ("peer", "catalogs", "commands")), default=parts)
    options, distributed = parser.parse_args(), DistributedContext(CUDA)
    inputs = train.RunInputs(options.events, options.items) if options.events else generate_inputs(12_000, 20_000)
    print(f"{torch.cuda.get_device_name()}, PyTorch {torch.__version__}")
    with tempfile.TemporaryDirectory() as directory:
        for model in ("sasrec", "mabsrec") if "peer" in options.only else ():
            training = start_training(prepare_data(inputs, directory, model), distributed)
            speedup = time_padded_epoch(training) / time_epoch(model, training)
            print(f"  {speedup:.1f} times as fast as the padded SASRec")
        for item_count in (12_000, 1_000_000) if "catalogs" in options.only else ():
            prepared = prepare_data(generate_inputs(item_count, 310_000), directory)
            time_epoch(f"mabsrec, {item_count:,} items", start_training(prepared, distributed))
        for engine in ("local", "ray") if "commands" in options.only and options.events else ():
            time_command(inputs, engine, f"{directory}/{engine}")


if __name__ == "__main__":
    main()
