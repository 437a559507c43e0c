"""How much sooner does `distrec train` reach the best validation NDCG@10 of RecTools' and RecBole's SASRec?

A peer stops after 5 epochs without gain. Its time is that to its best epoch, less its validation.
distrec's runs from process start, with nothing prepared and no ranker, to the first validation at or above that value:
both as the first run after installing, in which Numba compiles, and as a later one.
"""

import argparse
import json
import math
import os
import re
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from environments import BENCHMARKS_DIRECTORY, get_peer_python

from distrec.config.reading import ReaderConfig
from distrec.data import sources

METRIC, EARLY_STOPPING_PATIENCE = "ndcg@10", 5
PEERS = ("rectools", "recbole")
COLUMNS = ("user_id", "item_id", "timestamp")
# RecTools trains on a window of 50 events and their labels, before the two that are held out.
RECTOOLS_EVENTS = 53


def run_peer_epochs(name: str, events: Path, timeout_seconds: float) -> list[dict[str, float]]:
    command = [get_peer_python(name), BENCHMARKS_DIRECTORY / "peers" / f"{name}_sasrec.py", events]
    epochs, started = [], time.time()
    with subprocess.Popen(
        command, stdout=subprocess.PIPE, text=True, env=os.environ | {"TMPDIR": events.parent}
    ) as peer:
        for line in peer.stdout or ():
            print(f"{name} {line}", end="", file=sys.stderr, flush=True)
            epochs.append(json.loads(line))
            epochs[-1]["seconds"] = time.time() - started - sum(epoch["validating"] for epoch in epochs)
            if (
                len(epochs) - get_best_epoch(epochs)["epoch"] >= EARLY_STOPPING_PATIENCE
                or time.time() - started > timeout_seconds
            ):
                peer.kill()
                return epochs
    sys.exit(f"{name} failed")


def get_best_epoch(epochs: list[dict[str, float]]) -> dict[str, float]:
    return max(epochs, key=lambda epoch: epoch[METRIC])


def build_train_command(model: str, data: list[str], directory: str, *settings: str) -> list[str]:
    command = [sys.executable, "-m", "distrec", "train", model, *data, "--out", f"{directory}/run"]
    return command + [f"--set={each}" for each in ("rerank=false", *settings)]


def measure_time_to_values(values: list[float], data: list[str], seed: int, numba_cache_directory: str) -> list[float]:
    """The seconds until the validation metric reaches each of `values`."""
    seconds = [math.inf] * len(values)
    with tempfile.TemporaryDirectory() as directory:
        command, started = build_train_command("mabsrec", data, directory, f"seed={seed}"), time.time()
        environment = os.environ | {"NUMBA_CACHE_DIR": numba_cache_directory}
        with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, env=environment) as process:
            for line in process.stderr or ():
                if found := re.match(rf"Epoch .* validation {METRIC} ([\d.]+)", line):
                    now = time.time() - started
                    seconds = [min(s, now) if float(found[1]) >= v else s for s, v in zip(seconds, values, strict=True)]
                if max(seconds) < math.inf:
                    process.kill()
    return seconds


def measure_full_run(model: str, data: list[str], *settings: str) -> tuple[dict[str, Any], float, float]:
    """The metrics, the seconds, and the peak memory in GB."""
    with tempfile.TemporaryDirectory() as directory:
        started = time.time()
        process = subprocess.Popen(build_train_command(model, data, directory, *settings), stdout=sys.stderr)
        _, status, usage = os.wait4(process.pid, 0)
        if status:
            sys.exit("distrec failed")
        metrics = json.loads(Path(directory, "run/metrics.json").read_text())
    return metrics, time.time() - started, usage.ru_maxrss * 1024 / 1e9


def measure_sasrec_epoch(events: Path) -> float:
    metrics = measure_full_run("sasrec", ["--events", str(events)], "epochs=3", "refit=false")[0]
    return statistics.median(epoch["seconds"] for epoch in metrics["training"]["history"])


def select_latest_events(log: pa.Table, count: int) -> pa.Table:
    """Each user's last events."""
    log = log.sort_by([("user_id", "ascending"), ("timestamp", "ascending")])
    users = log["user_id"].combine_chunks().dictionary_encode().indices.to_numpy()
    return log.filter(np.searchsorted(users, users, "right") - np.arange(len(users)) <= count)


def format_samples(values: list[float]) -> str:
    return f"{statistics.mean(values):.4g} ({', '.join(f'{value:.4g}' for value in values)})"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--events", required=True)
    parser.add_argument("--items")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--peers", nargs="+", choices=PEERS, default=PEERS)
    parser.add_argument(
        "--recbole-seconds", type=float, default=math.inf, help="it takes hours; end with the epoch that passes this"
    )
    options = parser.parse_args()
    data = ["--events", options.events, *(["--items", options.items] if options.items else [])]
    with tempfile.TemporaryDirectory() as directory:
        log = sources.read_all(sources.build_read_plan(options.events, ReaderConfig(), COLUMNS)).select(COLUMNS)
        trained_on = {"rectools": Path(directory, "newest.parquet"), "recbole": Path(directory, "events.parquet")}
        pq.write_table(log, events := trained_on["recbole"])
        pq.write_table(select_latest_events(log, RECTOOLS_EVENTS), trained_on["rectools"])
        limits = {"rectools": math.inf, "recbole": options.recbole_seconds}
        peers = {name: run_peer_epochs(name, events, limits[name]) for name in options.peers}
        values = [get_best_epoch(epochs)[METRIC] for epochs in peers.values()]
        reached = {
            when: np.array(
                [
                    measure_time_to_values(values, data, seed, f"{directory}/numba-{seed}")
                    for seed in range(options.seeds)
                ]
            )
            for when in ("the first run", "a later run")
        }
        sasrec_seconds = {name: measure_sasrec_epoch(trained_on[name]) for name in peers}
    metrics, seconds, memory = measure_full_run("mabsrec", data)

    print(f"{len(os.sched_getaffinity(0))} cores")
    print(f"distrec in all: {seconds:.0f} s and {memory:.1f} GB, to {metrics['validation'][METRIC]:.4f} on validation")
    for peer_index, (name, epochs) in enumerate(peers.items()):
        best, peer_seconds = get_best_epoch(epochs), statistics.median(epoch["training"] for epoch in epochs)
        cut = (
            ""
            if len(epochs) - best["epoch"] >= EARLY_STOPPING_PATIENCE
            else f", and was cut off after epoch {len(epochs)}"
        )
        print(f"{name}: validation {METRIC} {best[METRIC]:.4f} at epoch {best['epoch']}, {best['seconds']:.0f} s{cut}")
        for when, times in reached.items():
            speedup = best["seconds"] / times[:, peer_index].mean()
            print(
                f"  {when} of distrec reaches it in {format_samples(times[:, peer_index].tolist())} s: "
                f"{speedup:.1f} times sooner"
            )
        print(
            f"  an epoch takes {peer_seconds:.2f} s, and `sasrec`'s on the same events {sasrec_seconds[name]:.2f} s",
            end="",
        )
        print(f": {peer_seconds / sasrec_seconds[name]:.1f} times as fast")


if __name__ == "__main__":
    main()
