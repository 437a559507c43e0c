"""`distrec retrain`."""

import time
from typing import TYPE_CHECKING, Annotated

import typer

from distrec.cli import options

if TYPE_CHECKING:
    from distrec.config.run import Config
    from distrec.workflows.train import RunInputs

Force = Annotated[bool, typer.Option("--force", help="Promote the version even if the gate's checks fail.")]


def retrain_model(
    model: options.Model,
    events: options.Events = None,
    items: options.Items = None,
    registry: options.RegistryOption = None,
    config: options.ConfigFile = None,
    sets: options.Sets = None,
    cold: options.Cold = False,
    force: Force = False,
) -> None:
    """Train and gate a registry's next version. It is promoted if it passes."""
    from distrec.config.resolve import resolve_config

    settings = options.collect_settings(sets, events, items, registry=registry)
    retrain_and_print(resolve_config(model, config, settings), None, cold, force)


def retrain_and_print(config: Config, inputs: RunInputs | None, cold: bool, force: bool) -> None:
    from distrec.artifacts.registry import REFUSED
    from distrec.core import telemetry
    from distrec.workflows.retrain import run_retraining
    from distrec.workflows.train import RunInputs

    with telemetry.report_to_stderr():
        result = run_retraining(config, inputs or RunInputs(), cold, force)
    record = result.record
    if not result.changed:
        print(f"Nothing has changed since {record['version']}")
    print(f"{record['version']} {record['verdict']}: {record['reason']}")
    if result.promoted:
        print(f"{result.current} is {'promoted' if result.changed else 'current'}")
    else:
        hold = "; promotion is on hold until `distrec models release`" * result.held
        print(f"Not promoted: {result.current or 'no version'} is current{hold}")
        if record["verdict"] == REFUSED:
            print("If the input is correct, run the same command with --force")
    days, hours = divmod(max(0, round((time.time() - record["data"]["newest"] / 1e9) / 3600)), 24)
    print(f"The newest event is from {record['data']['last_time']}; its age is {days:,} days and {hours} h")
