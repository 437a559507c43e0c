"""Run the command in this process, or in a new one."""

import subprocess
import sys
from typing import NamedTuple

import pytest

from distrec.cli import main
from tests.next_item.support import SMALL_MODEL_SETTINGS

FAST_OPTIONS = [part for key, value in SMALL_MODEL_SETTINGS.items() for part in ("--set", f"{key}={value}")]


class CommandResult(NamedTuple):
    code: int
    out: str
    err: str


def run_cli(capsys, *arguments):
    capsys.readouterr()
    with pytest.raises(SystemExit) as exit:
        main.run_command(lambda: main.app(list(map(str, arguments))))
    return CommandResult(exit.value.code, *capsys.readouterr())


def spawn_cli(*arguments, prefix=(), **options):
    """Run the command in a new process. `prefix` precedes it on the command line."""
    command = [*prefix, sys.executable, "-m", "distrec", *map(str, arguments)]
    process = subprocess.run(command, capture_output=True, text=True, timeout=600, **options)
    return CommandResult(process.returncode, process.stdout, process.stderr)
