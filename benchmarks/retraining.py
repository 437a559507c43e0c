"""Warm retraining beside training from scratch, and how often the gate passes a healthy night.

`replay` feeds a log to `retrain` in six time slices of equal size. At each slice that --compare names, a copy of the
registry is retrained with --cold as well, and both are scored on the same events. At the third, copies get the slice
with its items shuffled, and half of the input. `nights` retrains on 20 nights of a generated log.
"""

import argparse
import shutil
import tempfile
import time
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

import distrec
from distrec.data.demo import generate_interactions

SLICE_COUNT, CORRUPTED_SLICE = 6, 3


def replay_slices(events: str, items: str | None, compared: list[int], directory: Path) -> None:
    log = pq.read_table(events)

    def run_retrain(name: str, known: pa.Table, cold: bool = False) -> tuple[float, float]:
        started = time.monotonic()
        record = distrec.retrain("mabsrec", known, items, directory / name, cold=cold, quiet=True).record
        seconds = time.monotonic() - started
        print(f"  {name}, {len(known):,} events, {seconds:.0f} s, {record['verdict']}: {record['reason']}", flush=True)
        return seconds, record["gate"].get("new", float("nan"))

    def copy_registry(name: str) -> str:
        return shutil.copytree(directory / "warm", directory / name).name

    ratios, ends = [], np.quantile(log["timestamp"], np.arange(SLICE_COUNT + 1) / SLICE_COUNT, method="lower")
    for slice_index in range(1, SLICE_COUNT + 1):
        print(f"Slice {slice_index}")
        known = log.filter(pc.field("timestamp") <= ends[slice_index])
        if slice_index == CORRUPTED_SLICE:
            order, new = np.arange(len(known)), known["timestamp"].to_numpy() > ends[slice_index - 1]
            order[new] = np.random.default_rng(0).permutation(order[new])
            shuffled = known.drop_columns("item_id").append_column("item_id", known["item_id"].take(order))
            run_retrain(copy_registry("shuffled"), shuffled)
            run_retrain(copy_registry("half-missing"), known[: len(known) // 2])
        cold_start = (
            run_retrain(copy_registry(f"cold-{slice_index}"), known, cold=True) if slice_index in compared else None
        )
        warm = run_retrain("warm", known)
        ratios += [(warm, cold_start)] if cold_start else []
    (warm_seconds, warm_ndcg), (seconds, ndcg) = np.sum(ratios, axis=0)
    print(
        f"Warm takes {warm_seconds / seconds:.0%} of the time from scratch, for {warm_ndcg / ndcg:.1%} of its NDCG@10"
    )


def replay_nights(directory: Path) -> None:
    log, items = generate_interactions(5000)
    first = int(np.quantile(log["timestamp"], 0.3)) // 86_400
    promoted = []
    for night in range(21):
        known = log.filter(pc.field("timestamp") < (first + night) * 86_400)
        done = distrec.retrain("mabsrec", known, items, directory / "nights", quiet=True)
        print(f"  night {night}, {done.record['verdict']}: {done.record['reason']}", flush=True)
        promoted.append(done.promoted)
    print(f"{sum(promoted[1:])} of 20 healthy nights are promoted")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("benchmark", choices=["replay", "nights"])
    parser.add_argument("--events", help="Parquet, with timestamps as numbers")
    parser.add_argument("--items")
    parser.add_argument(
        "--compare", type=int, nargs="+", choices=range(2, SLICE_COUNT + 1), default=range(2, SLICE_COUNT + 1)
    )
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as directory:
        if options.benchmark == "nights":
            replay_nights(Path(directory))
        else:
            replay_slices(options.events, options.items, options.compare, Path(directory))


if __name__ == "__main__":
    main()
