"""Hyperparameter search on Ray Tune, with Optuna's TPE sampler."""

import logging
import tempfile
from collections.abc import Callable
from functools import partial
from typing import Any

from ray import tune
from ray.tune.search.optuna import OptunaSearch

from distrec.config.search_space import SearchRange, SearchSpace
from distrec.runtime.ray.monitor import TaskContext
from distrec.runtime.ray.train import RayExecutor

TrialParameters = dict[str, Any]
RANDOM_TRIALS = 5


def run_search(
    executor: RayExecutor,
    trial: Callable[[TrialParameters], float],
    space: SearchSpace,
    completed_trials: list[tuple[TrialParameters, float]],
    trial_count: int,
    on_trial_finished: Callable[[TrialParameters, float | None], None],
) -> None:
    """Run `trial_count` more trials to maximize `trial`. `on_trial_finished` gets each value, or None on failure."""
    import optuna

    optuna.logging.set_verbosity(logging.ERROR)
    # A resumed search must not sample the same parameters again.
    sampler = optuna.samplers.TPESampler(
        seed=executor.config.seed + len(completed_trials), n_startup_trials=RANDOM_TRIALS
    )
    searcher = OptunaSearch(
        {key: _to_optuna_distribution(values) for key, values in space.items()},
        metric="value",
        mode="max",
        points_to_evaluate=[parameters for parameters, _ in completed_trials],
        evaluated_rewards=[value for _, value in completed_trials],
        sampler=sampler,
    )

    class TrialResultCallback(tune.Callback):
        def on_trial_complete(self, iteration: int, trials: Any, trial: Any, **_: Any) -> None:
            on_trial_finished(trial.config, trial.last_result["value"])

        def on_trial_error(self, iteration: int, trials: Any, trial: Any, **_: Any) -> None:
            on_trial_finished(trial.config, None)

    # Idle training workers would hold the trials' GPUs.
    executor.session.stop_worker_group()
    run = tune.with_parameters(partial(_run_trial, executor.monitor.task_context), trial=trial)
    with tempfile.TemporaryDirectory(prefix="distrec-") as scratch_directory, executor.monitor.relay_messages():
        tune.Tuner(
            tune.with_resources(run, {"cpu": executor.cpus_per_worker, "gpu": int(executor.use_gpu)}),
            tune_config=tune.TuneConfig(
                search_alg=searcher,
                num_samples=trial_count,
                max_concurrent_trials=executor.config.workers,
                reuse_actors=True,
            ),
            run_config=tune.RunConfig(
                name="tune", storage_path=scratch_directory, verbose=0, callbacks=[TrialResultCallback()]
            ),
        ).fit()


def _run_trial(
    task_context: TaskContext, parameters: TrialParameters, trial: Callable[[TrialParameters], float]
) -> dict[str, float]:
    with task_context.enter_task():
        return {"value": trial(parameters)}


def _to_optuna_distribution(values: SearchRange | list[str]) -> Any:
    from optuna import distributions

    if not isinstance(values, SearchRange):
        return distributions.CategoricalDistribution(values)
    if isinstance(values.low, int):
        return distributions.IntDistribution(values.low, int(values.high), log=values.is_log)
    return distributions.FloatDistribution(values.low, values.high, log=values.is_log)
