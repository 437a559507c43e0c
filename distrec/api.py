"""The Python API. Each function imports its dependencies when called, so `import distrec` does not load PyTorch."""

import os
from collections.abc import Mapping
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from distrec.inference.recommender import Recommender
    from distrec.workflows.retrain import RetrainResult
    from distrec.workflows.train import RunResult


def train(
    model: str = "mabsrec",
    events: Any = None,
    items: Any = None,
    out: str | os.PathLike[str] | None = None,
    *,
    config: str | os.PathLike[str] | Mapping[str, Any] | None = None,
    set: Mapping[str, Any] | None = None,
    quiet: bool = False,
    **settings: Any,
) -> RunResult:
    """Train a model, evaluate it on held-out events, and write the run to `out`.

    Args:
        model: The name of a built-in or registered model.
        events: The event log: a URI, or an Arrow, pandas or Polars table. Defaults to the setting `data.events`.
        items: The item metadata, in the same forms. Defaults to the setting `data.items`.
        out: The run's directory, local or `s3://`. Defaults to the setting `out`.
        config: A YAML file or a mapping of settings.
        set: Settings by dotted key, such as `{"network.width": 128}`. They override `config`.
        quiet: Suppress progress output.
        **settings: Settings such as `epochs=5` or `split={"by": "time"}`. They override `set`.

    Returns:
        The run's `path` and `metrics`.

    Raises:
        InputError: If the input or a setting is invalid.
    """
    from distrec.config.resolve import resolve_config
    from distrec.workflows.train import RunInputs, run_training

    resolved_config = resolve_config(model, config, set or {}, settings, {} if out is None else {"out": out})
    with _report_progress(quiet):
        return run_training(resolved_config, RunInputs(events, items))


def retrain(
    model: str = "mabsrec",
    events: Any = None,
    items: Any = None,
    registry: str | os.PathLike[str] | None = None,
    *,
    cold: bool = False,
    force: bool = False,
    config: str | os.PathLike[str] | Mapping[str, Any] | None = None,
    set: Mapping[str, Any] | None = None,
    quiet: bool = False,
    **settings: Any,
) -> RetrainResult:
    """Add a version to a registry, and promote it if it passes the gate. Other arguments are those of `train`.

    Args:
        registry: The registry's directory, local or `s3://`. Defaults to the setting `registry.uri`.
        cold: Train from scratch instead of fine-tuning the current version.
        force: Promote the version even if the gate's checks fail. Its `reason` lists them.

    Returns:
        The version's `record`, whether it was `promoted`, and the name of the `current` version.
    """
    from distrec.config.resolve import resolve_config
    from distrec.workflows.retrain import run_retraining
    from distrec.workflows.train import RunInputs

    registry_settings = {} if registry is None else {"registry.uri": registry}
    resolved_config = resolve_config(model, config, set or {}, settings, registry_settings)
    with _report_progress(quiet):
        return run_retraining(resolved_config, RunInputs(events, items), cold, force)


def load(uri: str | os.PathLike[str], device: str = "auto") -> Recommender:
    """Load a saved model, on which to call `recommend` or `predict`.

    The model keeps working if its files are later replaced or pruned, and treats users as unknown once they are
    forgotten in its registry.

    Args:
        uri: A run's directory, its `model/` subdirectory, or a registry, whose current version is loaded.
        device: `cpu`, `cuda`, or `auto` for CUDA if it is available.
    """
    from distrec.tasks.loading import load_recommender

    model = load_recommender(os.fspath(uri), device)
    model.users.load_all_shards()
    return model


def _report_progress(quiet: bool) -> AbstractContextManager[object]:
    from distrec.core import telemetry

    return telemetry.use_sink(lambda _: None) if quiet else telemetry.report_to_stderr()
