"""`distrec train`."""

import shlex
from typing import TYPE_CHECKING

from distrec.cli import options

if TYPE_CHECKING:
    from distrec.config.run import Config
    from distrec.workflows.train import RunInputs, RunResult


def train_model(
    model: options.Model,
    events: options.Events = None,
    items: options.Items = None,
    out: options.Out = None,
    config: options.ConfigFile = None,
    sets: options.Sets = None,
    overwrite: options.Overwrite = False,
) -> None:
    """Train a model, score it on held-out events, and save it."""
    from distrec.config.resolve import resolve_config

    resolved_config = resolve_config(model, config, options.collect_settings(sets, events, items, out, overwrite))
    result = train_and_print(
        resolved_config.model_copy(update={"out": resolved_config.out or f"runs/{model}-{{time}}"})
    )
    print(f"Next: distrec recommend {shlex.quote(result.path)} --user ID")


def train_and_print(config: Config, inputs: RunInputs | None = None) -> RunResult:
    from distrec.core import telemetry
    from distrec.reporting.tables import format_summary_lines
    from distrec.workflows import run_directory
    from distrec.workflows.train import RunInputs, run_training

    with telemetry.report_to_stderr():
        result = run_training(config, inputs or RunInputs())
    print(*format_summary_lines(result.metrics), sep="\n")
    print(f"Saved the run in {result.path}")
    print(f"Report: {result.path}/{run_directory.REPORT_FILE}")
    return result
