"""`distrec tune`."""

from typing import Annotated

import typer

from distrec.cli import options


def tune_hyperparameters(
    model: options.Model,
    events: options.Events = None,
    items: options.Items = None,
    out: Annotated[
        str | None, typer.Option(metavar="DIRECTORY", help="Where the search is kept. Default: runs/tune-MODEL.")
    ] = None,
    config: options.ConfigFile = None,
    sets: options.Sets = None,
    overwrite: options.Overwrite = False,
    trials: Annotated[int, typer.Option(metavar="N", min=1, help="Trials in all, earlier ones included.")] = 20,
    space: Annotated[
        list[str] | None, typer.Option(metavar="KEY=RANGE", help="LOW..HIGH or A,B,C; may be repeated.")
    ] = None,
) -> None:
    """Search for the best settings on validation. They are written as a config. Run again, it resumes."""
    from distrec.config.resolve import read_config_file, resolve_config
    from distrec.config.search_space import parse_search_space

    settings = (read_config_file(config) if config else {}) | options.collect_settings(
        sets, events, items, out, overwrite
    )
    resolve_config(model, None, settings)
    search_space = parse_search_space(model, space or [], settings)

    from distrec.core import telemetry
    from distrec.workflows.tune import format_settings, tune_model

    with telemetry.report_to_stderr():
        result = tune_model(model, settings, search_space, trials)
    best, first = result.best, result.trials[0]
    print(f"Best validation {result.metric}: {best['value']:.4f} (from {first['value']:.4f})", end=" ")
    print(f"with {format_settings(best['settings'])}\nNext: distrec train {model} --config {result.path} --out RUN")
