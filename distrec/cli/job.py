"""The scripts in `jobs/`: commands on the Ray cluster that runs them."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from distrec.cli import options
from distrec.cli.demo import DEMO_SETTINGS, generate_demo_inputs
from distrec.cli.main import create_app, run_command
from distrec.cli.retrain import Force, retrain_and_print
from distrec.cli.train import train_and_print

if TYPE_CHECKING:
    from distrec.config.run import Config
    from distrec.workflows.train import RunInputs

CONFIG_VARIABLE = "DISTREC_CONFIG"
_CONFIG_HELP = f"Without --config, settings come from the file in {CONFIG_VARIABLE}."


def run_train_job(model: str) -> None:
    def train_model(
        events: options.Events = None,
        items: options.Items = None,
        out: options.Out = None,
        config: options.ConfigFile = None,
        sets: options.Sets = None,
        overwrite: options.Overwrite = False,
    ) -> None:
        resolved_config, demo = _resolve_job_config(
            model, config, options.collect_settings(sets, events, items, out, overwrite)
        )
        if resolved_config.out is None:
            name = f"{model}{'-demo' if demo else ''}-{{time}}"
            resolved_config = resolved_config.model_copy(update={"out": str(Path.home() / "distrec-runs" / name)})
        train_and_print(resolved_config, demo)

    _run_job(train_model, f"Train {model} on Ray. {_CONFIG_HELP}")


def run_retrain_job() -> None:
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
        settings = options.collect_settings(sets, events, items, registry=registry)
        retrain_and_print(*_resolve_job_config(model, config, settings), cold, force)

    _run_job(retrain_model, f"Retrain on Ray. {_CONFIG_HELP}")


def run_recommend_job() -> None:
    def recommend_items(
        run: options.ModelUri,
        out: Annotated[str, typer.Option(metavar="DIRECTORY", help="For the Parquet files; {time} is the time.")],
        k: options.K = 10,
        exclude_seen: options.ExcludeSeen = None,
        available: options.Available = None,
        novelty: options.Novelty = 0.0,
        at: options.RequestTime = None,
        explain: options.Explain = False,
        sets: options.Sets = None,
        overwrite: options.Overwrite = False,
    ) -> None:
        from distrec.artifacts.registry import open_model
        from distrec.config.resolve import parse_assignments, resolve_config
        from distrec.core import storage, telemetry
        from distrec.runtime.ray.cluster import connect_to_ray
        from distrec.workflows import batch_inference, run_directory

        model, out = open_model(run), run_directory.resolve_output_directory(out)
        batch_inference.check_output_directory(out, overwrite)
        recommend_options = batch_inference.BatchRecommendOptions(
            k, exclude_seen, available and storage.resolve_uri(available), novelty, explain, at
        )
        config = resolve_config(model.manifest["model"], None, parse_assignments(sets or []))
        with telemetry.report_to_stderr(), connect_to_ray(config, [model.directory], [out]) as executor:
            summary = batch_inference.recommend_for_all_users(executor, model, out, recommend_options, overwrite)
        print(f"Wrote {summary['rows']:,} rows for {summary['users']:,} users to {out}, from {model.version}")

    _run_job(recommend_items, "Write all users' lists as Parquet, on Ray. --set takes workers, device and ray.address.")


def _run_job(command: Callable[..., None], help: str) -> None:
    from distrec.runtime.ray.environment import restore_home

    restore_home()
    app = create_app()
    app.command(help=help)(command)
    run_command(app)


def _resolve_job_config(model: str, file: str | None, settings: dict[str, Any]) -> tuple[Config, RunInputs | None]:
    """Return the config, and the demo data if there is no config file and no input."""
    from distrec.config.resolve import resolve_config

    file = file or os.environ.get(CONFIG_VARIABLE)
    config = resolve_config(model, file, settings, {"engine": "ray"})
    # A config file without `data.events` is an error, and must not produce a model of generated data.
    if file or config.data.events or config.data.items:
        return config, None
    print(f"No --events and no {CONFIG_VARIABLE}: using the demo's data", flush=True)
    return resolve_config(model, None, DEMO_SETTINGS, settings, {"engine": "ray"}), generate_demo_inputs(model)
