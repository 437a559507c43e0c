"""Time a one-epoch `distrec train mabsrec` on simulated logs of equal length, with a small and a large catalog."""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

EVENTS_PER_USER = 10


def time_command(arguments: list[str]) -> tuple[float, float, float]:
    """Run a distrec command. Returns its wall seconds, CPU seconds and peak memory in GB."""
    start = time.perf_counter()
    process = subprocess.Popen([sys.executable, "-m", "distrec", *arguments], stdout=sys.stderr)
    _, status, usage = os.wait4(process.pid, 0)
    process.returncode = os.waitstatus_to_exitcode(status)
    if process.returncode:
        raise subprocess.CalledProcessError(process.returncode, arguments)
    return time.perf_counter() - start, usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 2**20


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--events", type=int, default=2_000_000)
    parser.add_argument("--items", type=int, nargs=2, default=[12_000, 600_000], metavar=("SMALL", "LARGE"))
    parser.add_argument("--model", default="mabsrec")
    options = parser.parse_args()
    timings = []
    for item_count in options.items:
        with tempfile.TemporaryDirectory() as directory:
            log, run = Path(directory, "log"), Path(directory, "run")
            sizes = f"--users {options.events // EVENTS_PER_USER} --items {item_count} --ratings {options.events}"
            time_command(["simulate", "--out", str(log), "--no-text", *sizes.split()])
            inputs = ["--events", str(log / "events.parquet"), "--items", str(log / "items.parquet")]
            timings.append(time_command(["train", options.model, *inputs, "--out", str(run), "--set", "epochs=1"]))
        print("{:,} items: {:.0f} s, {:.0f} CPU s, {:.1f} GB".format(item_count, *timings[-1]), flush=True)
    small, large = timings
    print(f"Ratio: {large[0] / small[0]:.2f} in wall time, {large[1] / small[1]:.2f} in CPU time")


if __name__ == "__main__":
    main()
