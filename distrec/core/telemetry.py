"""Log messages, progress updates and metrics of a run.

Library code calls `log_message`, `track_progress` and `record_metric`. The caller routes them with `use_sink`.
"""

import contextlib
import datetime
import os
import sys
import time
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

from distrec.core.errors import escape_control_characters


@dataclass(frozen=True)
class ProgressUpdate:
    label: str
    completed: int
    total: int | None
    seconds: float
    finished: bool = False

    def format_remaining_time(self) -> str:
        if not self.completed or self.total is None:
            return f"{_format_duration(self.seconds)} so far"
        return f"{_format_duration(self.seconds * (self.total - self.completed) / self.completed)} left"


@dataclass(frozen=True)
class MetricUpdate:
    """Values by their names in `prometheus.RUN_GAUGES`. Each gauge uses only the labels that it declares."""

    values: dict[str, float]
    labels: dict[str, str]


Message = str | ProgressUpdate | MetricUpdate
Sink = Callable[[Message], None]
_sinks: list[Sink] = []


def log_message(message: Message) -> None:
    if _sinks:
        _sinks[-1](escape_control_characters(message) if isinstance(message, str) else message)


def log_warning(message: str) -> None:
    """Log `message`, or issue it as a `UserWarning` if no sink is installed, as in a call from a user's program."""
    if _sinks:
        log_message(message)
    else:
        warnings.warn(message, skip_file_prefixes=(str(Path(__file__).parents[1]) + os.sep,), stacklevel=1)


def record_metric(labels: dict[str, str] | None = None, **values: float) -> None:
    log_message(MetricUpdate(values, labels or {}))


@contextlib.contextmanager
def track_progress(label: str, total: int | None = None) -> Iterator[Callable[[int], None]]:
    """Report the progress of a block. Yields a function that takes the number of units just completed."""
    started = last_reported = time.monotonic()
    completed = 0

    def advance_progress(amount: int) -> None:
        nonlocal completed, last_reported
        completed += amount
        if (now := time.monotonic()) - last_reported > 0.25:
            last_reported = now
            log_message(ProgressUpdate(label, completed, total, now - started))

    log_message(ProgressUpdate(label, 0, total, 0))
    try:
        yield advance_progress
    finally:
        log_message(ProgressUpdate(label, completed, total, time.monotonic() - started, finished=True))


@contextlib.contextmanager
def use_sink(sink: Sink) -> Iterator[None]:
    _sinks.append(sink)
    try:
        yield
    finally:
        _sinks.pop()


def add_listener(listener: Sink) -> contextlib.AbstractContextManager[None]:
    """Send every message to `listener` as well as to the current sink."""
    sinks = [listener, *_sinks[-1:]]

    def broadcast_message(message: Message) -> None:
        for sink in sinks:
            sink(message)

    return use_sink(broadcast_message)


def report_to_stderr() -> contextlib.AbstractContextManager[None]:
    """Report to stderr, with progress bars if it is a terminal."""
    return _show_progress_bars() if sys.stderr.isatty() else log_to_stderr()


def log_to_stderr() -> contextlib.AbstractContextManager[None]:
    """Report to stderr without progress bars, for a command whose own output would interleave with them."""
    return _use_display(_LinePrinter())


def _use_display(show: Callable[[str | ProgressUpdate], None]) -> contextlib.AbstractContextManager[None]:
    return use_sink(lambda message: None if isinstance(message, MetricUpdate) else show(message))


class _LinePrinter:
    """Prints log messages, and a progress line after 15 seconds without output."""

    def __init__(self) -> None:
        self.last_printed = time.monotonic()

    def __call__(self, message: str | ProgressUpdate) -> None:
        if isinstance(message, ProgressUpdate):
            if message.finished or time.monotonic() - self.last_printed < 15:
                return
            count = f"{message.completed:,} of {message.total:,}, " if message.total else ""
            message = f"{message.label}: {count}{message.format_remaining_time()}"
        self.last_printed = time.monotonic()
        print(message, file=sys.stderr, flush=True)


@contextlib.contextmanager
def _show_progress_bars() -> Iterator[None]:
    from rich import progress as rich
    from rich.console import Console

    bars = rich.Progress(
        rich.TextColumn("{task.description}", markup=False),
        rich.BarColumn(),
        rich.TextColumn("{task.fields[left]}"),
        console=Console(stderr=True),
        transient=True,
        redirect_stdout=False,
        refresh_per_second=4,
    )
    tasks: dict[str, rich.TaskID] = {}

    def show_message(message: str | ProgressUpdate) -> None:
        if isinstance(message, str):
            bars.console.print(message, markup=False, highlight=False, emoji=False, soft_wrap=True)
        elif message.finished:
            if message.label in tasks:
                bars.remove_task(tasks.pop(message.label))
        elif message.label in tasks:
            bars.update(tasks[message.label], completed=message.completed, left=message.format_remaining_time())
        else:
            tasks[message.label] = bars.add_task(message.label, total=message.total, left="")

    with bars, _use_display(show_message):
        yield


def _format_duration(seconds: float) -> str:
    return str(datetime.timedelta(seconds=round(seconds)))
