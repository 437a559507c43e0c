"""Logging of a finished run to MLflow or TensorBoard."""

import importlib.util
import os
import posixpath
import time
from collections.abc import Iterator
from typing import Any

from distrec.config.resolve import flatten_settings
from distrec.config.run import Config
from distrec.core import storage, telemetry
from distrec.core.errors import InputError

# A name, a value, an epoch, and a Unix time if there is one.
MetricPoint = tuple[str, float, int, float | None]


def check_trackers(config: Config) -> None:
    for name, uri in config.tracking:
        if uri and importlib.util.find_spec(name) is None:
            raise InputError(
                f"tracking.{name} needs the `tracking` extra: pip install '.[tracking]' in distrec's checkout"
            )


def log_run(config: Config, metrics: dict[str, Any], directory: str) -> None:
    """Log to the configured trackers. The run is already saved, so their errors are logged and not raised."""
    for name, write in (("mlflow", _log_to_mlflow), ("tensorboard", _log_to_tensorboard)):
        if target := getattr(config.tracking, name):
            try:
                write(target, config, list(_iter_metric_points(metrics)), directory)
            except Exception as error:
                telemetry.log_message(f"Could not log the run to {name}: {type(error).__name__}")


def _iter_metric_points(metrics: dict[str, Any]) -> Iterator[MetricPoint]:
    training = metrics["training"]
    for epoch in training["history"]:
        for name in epoch.keys() - {"epoch", "time"}:
            yield f"epoch/{name}", epoch[name], epoch["epoch"], epoch["time"]
    for split_name in ("validation", "test"):
        for name, value in metrics.get(split_name, {}).items():
            if isinstance(value, int | float):
                yield f"{split_name}/{name}", value, training["best_epoch"], None


def _log_to_mlflow(uri: str, config: Config, points: list[MetricPoint], directory: str) -> None:
    os.environ.setdefault("MLFLOW_DISABLE_TELEMETRY", "true")
    from mlflow import MlflowClient
    from mlflow.entities import Metric, Param

    client, name = MlflowClient(uri), os.environ.get("MLFLOW_EXPERIMENT_NAME", "distrec")
    existing = client.get_experiment_by_name(name)
    experiment = existing.experiment_id if existing else client.create_experiment(name)
    run = client.create_run(experiment, tags={"folder": directory}, run_name=posixpath.basename(directory)).info.run_id
    now = time.time()
    client.log_batch(
        run,
        # MLflow allows no @ in a name.
        metrics=[
            Metric(key.replace("@", "_at_"), value, int(1000 * (at or now)), step) for key, value, step, at in points
        ],
        params=[
            Param(key, str(value))
            for key, value in flatten_settings(config.model_dump(mode="json", exclude={"tracking"}))
        ],
    )
    client.set_terminated(run)


def _log_to_tensorboard(root: str, config: Config, points: list[MetricPoint], directory: str) -> None:
    from torch.utils.tensorboard import SummaryWriter

    with SummaryWriter(
        storage.join(storage.resolve_uri(root), f"{config.model}-{posixpath.basename(directory)}")
    ) as writer:
        for point in points:
            writer.add_scalar(*point)
