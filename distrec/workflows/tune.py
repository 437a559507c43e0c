"""Search for settings with the best validation metric. Each trial is one process, and `workers` run concurrently."""

import importlib.util
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import yaml

from distrec.config.resolve import resolve_config
from distrec.config.run import Config
from distrec.config.search_space import SearchSpace, list_boundary_settings
from distrec.core import storage, telemetry
from distrec.core.errors import DistrecError, InputError
from distrec.data import cache
from distrec.runtime.local import LocalExecutor
from distrec.tasks.base import get_task
from distrec.tasks.context import RunContext
from distrec.tasks.model_registry import Settings
from distrec.workflows import experiments, output_files, run_directory, train

TRIALS_FILE = "trials.json"
BEST_CONFIG_FILE = "best.yaml"
# These determine where a search runs, and do not affect its result.
_EXECUTION_SETTINGS = ("out", "overwrite", "engine", "workers", "ray.address")


@dataclass(frozen=True)
class TuningResult:
    path: str
    metric: str
    # Each has `settings` and `value`. The first changes no setting.
    trials: list[dict[str, Any]]
    best: dict[str, Any]


def tune_model(model: str, settings: Settings, space: SearchSpace, trial_count: int) -> TuningResult:
    """Run trials until the output directory holds `trial_count` of them, and write the best settings to it."""
    fixed = {key: value for key, value in settings.items() if key not in _EXECUTION_SETTINGS}
    configure = partial(resolve_config, model, None, fixed)
    for boundary_settings in list_boundary_settings(space):
        configure(boundary_settings)
    if importlib.util.find_spec("optuna") is None:
        raise InputError("tuning needs the `tune` extra: pip install '.[tune]' in distrec's checkout")
    config = resolve_config(model, None, settings, {"engine": "ray"})
    out = run_directory.resolve_output_directory(config.out or f"runs/tune-{model}")
    _check_output_directory(out)
    task = get_task(model)
    metric, sign = task.primary_metric, 1 if task.higher_is_better else -1

    with train.open_run_context(config, train.RunInputs(), out, None) as context:
        from distrec.runtime.ray.train import RayExecutor
        from distrec.runtime.ray.tune import run_search

        assert isinstance(context.executor, RayExecutor)
        key = cache.compute_key(experiments.compute_result_key(context, configure()), repr(space))
        trials = _load_trials(out, key, config.overwrite)

        def record_trial(point: Settings, value: float | None) -> None:
            trials.append({"settings": point, "value": None if value is None else sign * value})
            storage.write_json(storage.join(out, TRIALS_FILE), {"key": key, "metric": metric, "trials": trials})
            outcome = "failed" if value is None else f"validation {metric} {sign * value:.4f}"
            telemetry.log_message(f"Trial {len(trials)} of {trial_count}: {outcome} with {format_settings(point)}")

        trial = partial(_run_trial, replace(context, executor=LocalExecutor("cpu")), configure, metric, sign)
        if not trials:
            # The first trial runs alone, so that the data is prepared once and input errors reach the driver.
            record_trial({}, context.executor.map_with_model(partial(_get_trial_function, trial), [{}])[0])
        if len(trials) < trial_count:
            completed = [(each["settings"], sign * each["value"]) for each in trials[1:] if each["value"] is not None]
            run_search(context.executor, trial, space, completed, trial_count - len(trials), record_trial)

    successful_trials = [each for each in trials if each["value"] is not None]
    if len(successful_trials) == 1 < len(trials):
        raise DistrecError(f"every trial but the first failed; `distrec train` with {TRIALS_FILE}'s settings shows why")
    best = max(successful_trials, key=lambda each: sign * each["value"])
    best_settings = fixed | best["settings"]
    best_settings |= {
        f"data.{name}": uri for name in ("events", "items") if (uri := getattr(context.config.data, name))
    }
    storage.write_bytes(storage.join(out, BEST_CONFIG_FILE), yaml.safe_dump(best_settings, allow_unicode=True).encode())
    return TuningResult(storage.join(out, BEST_CONFIG_FILE), metric, trials, best)


def format_settings(point: Settings) -> str:
    assignments = (
        f"{key}={value:.3g}" if isinstance(value, float) else f"{key}={value}" for key, value in point.items()
    )
    return " ".join(assignments) or "no change"


def _check_output_directory(out: str) -> None:
    """Raise if `out` has a file that the search would replace and that no earlier search wrote."""
    is_search = {"key", "metric", "trials"} <= output_files.read_json_object(storage.join(out, TRIALS_FILE)).keys()
    for name in (TRIALS_FILE, BEST_CONFIG_FILE):
        output_files.check_replaceable(storage.join(out, name), lambda _: is_search)


def _load_trials(out: str, key: str, overwrite: bool) -> list[dict[str, Any]]:
    uri = storage.join(out, TRIALS_FILE)
    if overwrite or not storage.exists(uri):
        return []
    previous = storage.read_json(uri)
    if previous["key"] != key:
        raise InputError(f"{out} holds a search of other data or settings; choose another --out, or pass --overwrite")
    telemetry.log_message(f"Resuming after {len(previous['trials'])} trials")
    return previous["trials"]


def _get_trial_function(trial: Callable[[Settings], float], _device: object) -> Callable[[Settings], float]:
    return trial


def _run_trial(
    context: RunContext, configure: Callable[[Settings], Config], metric: str, sign: int, point: Settings
) -> float:
    config = configure(point)
    result = experiments.evaluate_config(replace(context, executor=LocalExecutor(config.device)), config)
    return sign * result.metrics["validation"][metric]
