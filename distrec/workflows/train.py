"""One run of any model: from settings and input to a directory with the model and its metrics."""

import contextlib
import os
import time
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import pyarrow as pa

from distrec.config.operations import TrackingConfig
from distrec.config.resolve import dump_config
from distrec.config.run import Config
from distrec.core import prometheus, storage, telemetry
from distrec.core.errors import InputError
from distrec.data import cache, sources
from distrec.reporting.pages import render_run_page
from distrec.reporting.tables import get_scored_split
from distrec.runtime import startup
from distrec.tasks.base import get_task
from distrec.tasks.context import RunContext
from distrec.tasks.results import TrainingResult
from distrec.workflows import output_files, permissions, run_directory, tracking


@dataclass(frozen=True)
class RunResult:
    """A finished run: its directory and the content of its `metrics.json`. `distrec.load` accepts it as a path."""

    path: str
    metrics: dict[str, Any]

    def __fspath__(self) -> str:
        return self.path


@dataclass(frozen=True)
class RunInputs:
    """URIs or tables that override `data.events` and `data.items`."""

    events: sources.InputSource | None = None
    items: sources.InputSource | None = None
    demo: bool = False


def run_training(config: Config, inputs: RunInputs) -> RunResult:
    if config.out is None:
        raise InputError("no directory for the run: pass --out RUN")
    start_time = time.monotonic()
    out = run_directory.resolve_output_directory(config.out)
    # The unexpanded `out` identifies the command, so that one with `{time}` also resumes.
    command = storage.resolve_uri(config.out)
    with collect_run_metrics(config) as run_metrics, contextlib.ExitStack() as publication:
        staging = publication.enter_context(stage_outputs(config, inputs, out))
        with (
            open_run_context(config, inputs, out, staging) as context,
            cache.reserve_checkpoint_directory(context.cache_directory, command) as checkpoint_directory,
        ):
            result = get_task(config.model).train_model(replace(context, checkpoint_directory=checkpoint_directory))
            metrics = write_run_outputs(context, result, staging, start_time)
            run_metrics.save_metrics(staging)
            # The checkpoints are needed until the run is published.
            publication.close()
            storage.delete_path(checkpoint_directory)
    tracking.log_run(config, metrics, out)
    return RunResult(out, metrics)


def stage_outputs(config: Config, inputs: RunInputs, out: str) -> contextlib.AbstractContextManager[str]:
    """Call `stage_run_directory` for `out`, with all inputs of the run protected."""
    input_uris = output_files.list_config_inputs(resolve_input_uris(config, inputs)[0])
    return run_directory.stage_run_directory(out, config.overwrite, input_uris)


def collect_run_metrics(config: Config) -> contextlib.AbstractContextManager[prometheus.RunMetrics]:
    return prometheus.collect_run_metrics(config.monitoring.host, config.monitoring.port)


def write_run_outputs(
    context: RunContext, result: TrainingResult, output_directory: str, start_time: float
) -> dict[str, Any]:
    """Write a run's config, report and metrics, and return the metrics."""
    config = context.config
    metrics = {"model": config.model, "demo": context.demo, **result.metrics}
    metrics["run"] = {
        "engine": context.executor.name,
        "workers": config.workers,
        "seconds": time.monotonic() - start_time,
    }
    for name, value in metrics[get_scored_split(metrics)].items():
        if isinstance(value, float):
            telemetry.record_metric({"measure": name}, held_out=value)
    # Reusing the recorded config must not overwrite this run, and a tracker's URI may contain a password.
    recorded = config.model_copy(update={"overwrite": False, "tracking": TrackingConfig()})
    storage.write_bytes(storage.join(output_directory, run_directory.CONFIG_FILE), dump_config(recorded))
    storage.write_bytes(storage.join(output_directory, run_directory.REPORT_FILE), render_run_page(metrics).encode())
    storage.write_json(storage.join(output_directory, run_directory.METRICS_JSON_FILE), metrics)
    return metrics


@contextlib.contextmanager
def open_run_context(config: Config, inputs: RunInputs, out: str, staging: str | None) -> Iterator[RunContext]:
    """Build the read plan and start an executor. On success, prune the cache."""
    config, inputs = resolve_input_uris(config, inputs)
    cache_directory = storage.resolve_uri(config.data.cache or run_directory.get_default_cache_directory(out))
    plan, items, item_plan = build_read_plan(config, inputs)
    with (
        start_run_context(config, plan, items, item_plan, cache_directory, staging, inputs.demo, out) as context,
        cache.use_cache(cache_directory),
    ):
        yield context
    cache.prune_cache(cache_directory)


def resolve_input_uris(config: Config, inputs: RunInputs) -> tuple[Config, RunInputs]:
    """Return copies of `config` and `inputs` that name the same input, with absolute URIs."""
    events, items = _resolve_source(inputs.events, config.data.events), _resolve_source(inputs.items, config.data.items)
    if events is None:
        raise InputError("no events to train on: pass --events URI")
    tracking.check_trackers(config)
    uris = {
        name: source if isinstance(source, str) else None for name, source in [("events", events), ("items", items)]
    }
    return config.with_section("data", **uris), RunInputs(events, items, inputs.demo)


def build_read_plan(
    config: Config, inputs: RunInputs
) -> tuple[sources.ReadPlan, pa.Table | None, sources.ReadPlan | None]:
    """Return the read plan of the events, and the content and read plan of the item file."""
    task = get_task(config.model)
    plan = sources.plan_events(inputs.events, config, task.required_columns, task.optional_columns)
    item_plan = None if inputs.items is None else sources.plan_items(inputs.items, config)
    return plan, sources.read_planned_items(item_plan) if item_plan else None, item_plan


@contextlib.contextmanager
def start_run_context(
    config: Config,
    plan: sources.ReadPlan,
    items: pa.Table | None,
    item_plan: sources.ReadPlan | None,
    cache_directory: str,
    output_directory: str | None,
    demo: bool,
    out: str | None = None,
) -> Iterator[RunContext]:
    """Start an executor that can write to `cache_directory` and to `output_directory`, or without one to `out`."""
    if demo:
        telemetry.log_message("Training on generated demo data; the model is marked as a demo")
    with startup.start_executor(
        config, plan.size, plan.get_paths(), [cache_directory, output_directory or out or cache_directory]
    ) as executor:
        denied = permissions.get_denied_permissions(plan.get_paths())
        for directory in filter(None, [output_directory, *cache.list_entry_directories(cache_directory)]):
            permissions.remove_permissions(directory, denied)
        yield RunContext(config, executor, plan, items, item_plan, cache_directory, output_directory, demo)


def _resolve_source(override: sources.InputSource | None, configured: str | None) -> sources.InputSource | None:
    source = configured if override is None else override
    return storage.resolve_uri(source) if isinstance(source, str | os.PathLike) else source
