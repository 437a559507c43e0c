"""Compare models and ablations on one split, over seeds, with paired intervals."""

from dataclasses import asdict
from itertools import product
from typing import Any

import numpy as np

from distrec.config.run import Config
from distrec.core import storage, telemetry
from distrec.evaluation.intervals import compute_paired_interval
from distrec.reporting.pages import render_comparison_page
from distrec.reporting.tables import get_scored_split
from distrec.tasks.results import TrainingResult
from distrec.workflows import experiments, run_directory, train


def compare_models(entries: dict[str, Config], seeds: int, inputs: train.RunInputs) -> train.RunResult:
    """Evaluate each entry with `seeds` seeds. The first entry is the reference, and its config supplies `out`."""
    first = next(iter(entries.values()))
    out = run_directory.resolve_output_directory(first.out or "runs/compare-{time}")
    # Entries with `rerank` run first, because they also cache the result without the reranker.
    names = sorted(entries, key=lambda name: not entries[name].rerank)
    order = list(product(names, range(first.seed, first.seed + seeds)))
    runs: dict[str, list[TrainingResult]] = {name: [] for name in entries}
    with train.stage_outputs(first, inputs, out) as staging:
        with train.open_run_context(first, inputs, out, staging) as context:
            for number, (name, seed) in enumerate(order, 1):
                telemetry.log_message(f"Run {number} of {len(order)}: {name}, seed {seed}")
                runs[name].append(experiments.evaluate_config(context, entries[name].model_copy(update={"seed": seed})))
        metrics = _summarize_runs(runs) | {"seeds": seeds}
        storage.write_bytes(storage.join(staging, run_directory.REPORT_FILE), render_comparison_page(metrics).encode())
        storage.write_json(storage.join(staging, run_directory.METRICS_JSON_FILE), metrics)
    return train.RunResult(out, metrics)


def _summarize_runs(runs: dict[str, list[TrainingResult]]) -> dict[str, Any]:
    reference = next(iter(runs.values()))[0]
    split_name = get_scored_split(reference.metrics)
    values = {name: np.mean([result.metric_values for result in seeds], axis=0) for name, seeds in runs.items()}
    first = next(iter(values.values()))
    return {
        **{key: reference.metrics[key] for key in ("protocol", "task") if key in reference.metrics},
        "part": split_name,
        "headline": reference.primary_metric,
        "data": reference.metrics["data"],
        "entries": [
            {
                "name": name,
                split_name: _average_metrics([result.metrics[split_name] for result in seeds]),
                "by_seed": [result.metrics[split_name][result.primary_metric] for result in seeds],
                "difference": asdict(compute_paired_interval(values[name] - first, reference.user_indices)),
                "training": seeds[0].metrics["training"],
            }
            for name, seeds in runs.items()
        ],
    }


def _average_metrics(results: list[Any]) -> Any:
    """Average the numbers of `results`, which have the same nested structure."""
    if isinstance(results[0], dict):
        return {key: _average_metrics([result[key] for result in results]) for key in results[0]}
    return results[0] if all(result == results[0] for result in results) else np.mean(results, axis=0).tolist()
