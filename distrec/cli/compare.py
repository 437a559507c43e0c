"""`distrec compare`."""

from typing import Annotated

import typer

from distrec.cli import options, tables


def compare_models(
    models: Annotated[
        list[str],
        typer.Argument(metavar="MODEL", help="Models, each with optional changes, as in mabsrec:neither,epochs=5."),
    ],
    events: options.Events = None,
    items: options.Items = None,
    out: options.Out = None,
    config: options.ConfigFile = None,
    sets: options.Sets = None,
    overwrite: options.Overwrite = False,
    seeds: Annotated[int, typer.Option(metavar="N", min=1, help="Runs of each model.")] = 3,
    ablations: Annotated[bool, typer.Option("--ablations", help="Add each model's ablations.")] = False,
) -> None:
    """Score models on one split. Each is compared with the first, with a 95% interval. Finished runs are reused."""
    from distrec.config import variants
    from distrec.config.resolve import resolve_config

    shared = options.collect_settings(sets, events, items, out, overwrite)
    parsed = {entry: variants.parse_variant(entry) for entry in variants.expand_variants(models, ablations)}
    entries = {entry: resolve_config(model, config, shared, changes) for entry, (model, changes) in parsed.items()}

    import pyarrow as pa

    from distrec.core import telemetry
    from distrec.reporting.tables import format_comparison_rows
    from distrec.workflows import compare, run_directory, train

    with telemetry.report_to_stderr():
        result = compare.compare_models(entries, seeds, train.RunInputs())
    tables.print_tables([pa.Table.from_pylist(format_comparison_rows(result.metrics))])
    print(f"Report: {result.path}/{run_directory.REPORT_FILE}")
