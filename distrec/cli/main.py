"""The `distrec` command."""

import os
import signal
import sys
from collections.abc import Callable

import typer

from distrec.cli import (
    compare,
    demo,
    doctor,
    head,
    inspect,
    models,
    predict,
    recommend,
    report,
    retrain,
    serve,
    simulate,
    train,
    tune,
)
from distrec.core.errors import DistrecError
from distrec.core.process import raise_gc_threshold


def create_app() -> typer.Typer:
    # Plain help: formatting it with rich would double the time that `--help` takes.
    return typer.Typer(
        add_completion=False, no_args_is_help=True, rich_markup_mode=None, pretty_exceptions_enable=False
    )


app = create_app()
app.callback(help="Train recommenders that correct for the biases in their logs.")(lambda: None)
app.command("demo")(demo.run_demo)
app.command("inspect")(inspect.inspect_input)
app.command("train")(train.train_model)
app.command("recommend")(recommend.recommend_items)
app.command("predict")(predict.predict_ratings)
app.command("compare")(compare.compare_models)
app.command("tune")(tune.tune_hyperparameters)
app.command("report")(report.generate_report)
app.command("retrain")(retrain.retrain_model)
app.add_typer(registry := create_app(), name="models", help="List, promote and roll back a registry's versions.")
registry.command("list")(models.list_versions)
registry.command("promote")(models.promote_version)
registry.command("rollback")(models.roll_back_version)
registry.command("release")(models.release_hold)
app.command("forget")(models.forget_users)
app.command("serve")(serve.serve_model)
app.command("simulate")(simulate.simulate_ratings)
app.command("doctor")(doctor.run_doctor)
app.command("head", context_settings={"allow_extra_args": True, "ignore_unknown_options": True})(head.start_head)


def run_command(command: Callable[[], object]) -> None:
    """Call `command`, and exit with 2 for invalid input or settings and with 1 for any other failure."""
    # By default OpenMP threads spin-wait for milliseconds, which starves other threads on a busy machine.
    os.environ.setdefault("GOMP_SPINCOUNT", "5000")
    raise_gc_threshold()
    # Unwind the stack on SIGTERM, as on SIGINT, so that child processes are stopped.
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    try:
        command()
    except DistrecError as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(error.exit_code)


def main() -> None:
    run_command(app)
