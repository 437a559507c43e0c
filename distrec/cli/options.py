"""The options that several commands share."""

import sys
from typing import TYPE_CHECKING, Annotated, Any

import typer

from distrec.core.errors import InputError

if TYPE_CHECKING:
    from distrec.config.reading import ReaderConfig
    from distrec.inference.recommender import Recommender

Model = Annotated[str, typer.Argument(metavar="MODEL", help="mabsrec, sctd, or a baseline such as sasrec or mf.")]
Events = Annotated[str | None, typer.Option(metavar="URI", help="The event log: a file, directory, glob or s3:// URI.")]
Items = Annotated[str | None, typer.Option(metavar="URI", help="The item file, with categories, brand and title.")]
Out = Annotated[
    str | None, typer.Option(metavar="RUN", help="The directory for the results, local or s3://. Default: a new one.")
]
ConfigFile = Annotated[str | None, typer.Option("--config", metavar="FILE", help="A YAML file of settings.")]
Sets = Annotated[
    list[str] | None,
    typer.Option("--set", metavar="KEY=VALUE", help="One setting of docs/configuration.md; may be repeated."),
]
Overwrite = Annotated[bool, typer.Option("--overwrite", help="Replace finished results in --out.")]
ModelUri = Annotated[
    str, typer.Argument(metavar="RUN_OR_REGISTRY", help="A run's directory, its model/, or a registry.")
]
RegistryOption = Annotated[str | None, typer.Option("--registry", metavar="URI", help="The registry, local or s3://.")]
Cold = Annotated[bool, typer.Option("--cold", help="Train from scratch instead of fine-tuning.")]
K = Annotated[int, typer.Option("-k", metavar="N", help="Items per user.")]
ExcludeSeen = Annotated[bool | None, typer.Option("--exclude-seen/--keep-seen", help="Override the model's own mode.")]
Available = Annotated[
    str | None, typer.Option(metavar="URI", help="The items that may be recommended, instead of the item file's.")
]
RequestTime = Annotated[
    str | None,
    typer.Option(
        "--at", metavar="TIME", help="The time of the request. Default: this visit for a history, else the next."
    ),
]
Novelty = Annotated[float, typer.Option(metavar="X", help="Above 0, trade accuracy for less popular items.")]
Explain = Annotated[bool, typer.Option("--explain", help="Add why each item is recommended.")]
OutFile = Annotated[
    str | None, typer.Option("--out", metavar="FILE", help="A .parquet, .csv or .jsonl file. Without it, a table.")
]


def collect_settings(
    sets: list[str] | None,
    events: str | None,
    items: str | None,
    out: str | None = None,
    overwrite: bool = False,
    registry: str | None = None,
) -> dict[str, Any]:
    """Merge the `--set` assignments with the named options, which take precedence."""
    from distrec.config.resolve import parse_assignments

    named = {
        "data.events": events,
        "data.items": items,
        "out": out,
        "overwrite": overwrite or None,
        "registry.uri": registry,
    }
    return parse_assignments(sets or []) | {key: value for key, value in named.items() if value is not None}


def resolve_reader_config(sets: list[str] | None, command: str) -> ReaderConfig:
    """Resolve `sets` for a `command` that accepts only the reader's settings."""
    from distrec.config.resolve import parse_assignments, resolve_config

    settings = parse_assignments(sets or [])
    for key in settings:
        if not key.startswith(("columns.", "read.")):
            raise InputError(f"--set {key}: {command} takes only the columns.* and read.* settings")
    return resolve_config("mabsrec", None, settings)


def load_model(run: str, out: str | None, *input_uris: str | None) -> Recommender:
    """Load `run`, after checking that the file `out` may be written, because importing PyTorch is slow.

    `input_uris` are the command's other inputs. Neither they nor the run's training inputs may be changed by `out`.
    """
    from distrec.artifacts.registry import open_model
    from distrec.data.writing import check_output
    from distrec.workflows import output_files

    if out is not None:
        check_output(out)
        output_files.check_not_input(out, [*input_uris, *output_files.list_training_inputs(open_model(run).directory)])
        output_files.check_replaceable(out, output_files.is_result_table)
    from distrec.tasks.loading import load_recommender

    model = load_recommender(run)
    if model.manifest["demo"]:
        print("This is a demo model, trained on generated data", file=sys.stderr)
    return model
