"""`distrec demo`."""

from typing import TYPE_CHECKING, Annotated

import typer

from distrec.cli import tables
from distrec.cli.train import train_and_print

if TYPE_CHECKING:
    from distrec.workflows.train import RunInputs, RunResult

EXAMPLE_USER = "user-1"
DEMO_SETTINGS = {"epochs": 4}


def run_demo(
    out: Annotated[str, typer.Option(metavar="DIRECTORY", help="Where the demo's runs go.")] = "runs/demo",
) -> None:
    """Train both models on generated data and show the results."""
    _run_next_item_demo(out)
    _run_rating_demo(out)


def generate_demo_inputs(model: str) -> RunInputs:
    from distrec.tasks.base import get_task
    from distrec.workflows.train import RunInputs

    return RunInputs(*get_task(model).generate_demo_data(), demo=True)


def _run_next_item_demo(out: str) -> None:
    from distrec import load
    from distrec.data.schema.columns import TITLE

    model = load(_train_demo_model("mabsrec", generate_demo_inputs("mabsrec"), out))
    history = model.with_titles(model.history(EXAMPLE_USER))
    print(f"\n{EXAMPLE_USER} last bought: {', '.join(history[TITLE].to_pylist()[-5:])}\n")
    tables.print_tables([model.with_titles(model.recommend(EXAMPLE_USER, k=5))])


def _run_rating_demo(out: str) -> None:
    from distrec import load

    print("\nSCTD, on reviews of which some lack a rating and some come from dishonest users:", flush=True)
    model = load(_train_demo_model("sctd", generate_demo_inputs("sctd"), out))
    print(f"\nThe highest ratings predicted for {EXAMPLE_USER}:\n")
    tables.print_tables([model.with_titles(model.recommend(EXAMPLE_USER, k=5))])


def _train_demo_model(model: str, inputs: RunInputs, directory: str) -> RunResult:
    """Train into `directory`. An existing run is overwritten only if it is a demo run."""
    from distrec.config.resolve import resolve_config
    from distrec.core import storage
    from distrec.workflows.output_files import read_json_object
    from distrec.workflows.run_directory import METRICS_JSON_FILE

    out = storage.join(storage.resolve_uri(directory), model)
    overwrite = read_json_object(storage.join(out, METRICS_JSON_FILE)).get("demo") is True
    return train_and_print(resolve_config(model, None, {"out": out, "overwrite": overwrite}, DEMO_SETTINGS), inputs)
