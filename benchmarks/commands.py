"""Each command from process start, and each Python call, on a small log and a larger one of long histories."""

import shlex
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import distrec

SIZES = {"small": "--users 300 --items 200 --ratings 3000", "large": "--users 2000 --items 8000 --ratings 300000"}
DATA = "--events log/events.parquet --items log/items.parquet"
COMMANDS = {
    "--help": "--help",
    "simulate": "simulate --out log --no-text {size}",
    "inspect": f"inspect {DATA}",
    "train mabsrec, 1 epoch": f"train mabsrec {DATA} --out next --set epochs=1",
    "train sctd": f"train sctd {DATA} --out rated",
    "recommend, one user": "recommend next --user user-1",
    "recommend, all users": "recommend next --out lists.parquet",
    "predict": "predict rated --pairs log/events.parquet --out predicted.parquet",
    "report": "report next",
    "compare pairs popular": f"compare pairs popular {DATA} --out compared --seeds 1",
    "retrain pairs": f"retrain pairs {DATA} --registry registry",
    "retrain, nothing new": f"retrain pairs {DATA} --registry registry",
    "models list": "models list registry",
    "forget": "forget registry --users users.csv",
    "doctor": "doctor",
}


def time_call(call: Callable[..., object], *arguments: object, **options: object) -> float:
    started = time.perf_counter()
    call(*arguments, **options)
    return time.perf_counter() - started


def time_commands(size: str, directory: Path) -> dict[str, float]:
    def time_python(arguments: str) -> float:
        command = [sys.executable, *shlex.split(arguments)]
        return time_call(subprocess.run, command, cwd=directory, capture_output=True, check=True)

    (directory / "users.csv").write_text("user_id\nuser-2\n")
    times = {"import torch": time_python("-c 'import torch'")}
    times |= {name: time_python(f"-m distrec {command.format(size=size)}") for name, command in COMMANDS.items()}
    model, rated = distrec.load(directory / "next"), distrec.load(directory / "rated")
    model.recommend("user-3")
    return times | {
        "distrec.load": time_call(distrec.load, directory / "next"),
        "model.recommend, one user": time_call(model.recommend, "user-1"),
        "model.recommend, all users": time_call(model.recommend),
        "model.predict": time_call(rated.predict, directory / "log/events.parquet"),
    }


def main() -> None:
    results = []
    for size in SIZES.values():
        with tempfile.TemporaryDirectory() as directory:
            results.append(time_commands(size, Path(directory)))
    print(f"{'seconds':28}{''.join(f'{name:>9}' for name in SIZES)}")
    for name in results[0]:
        print(f"{name:28}{''.join(f'{each[name]:9.3f}' for each in results)}")
    print(f"--help takes {results[-1]['--help'] / results[-1]['import torch']:.2f} of the time of `import torch`")


if __name__ == "__main__":
    main()
