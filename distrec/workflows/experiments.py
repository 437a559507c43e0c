"""Runs that are evaluated but not saved, for `compare` and `tune`. Their results are cached."""

import functools
import hashlib
from dataclasses import replace
from pathlib import Path

from distrec.config.run import Config
from distrec.core import arrays, storage
from distrec.data import cache
from distrec.tasks.base import get_task
from distrec.tasks.context import LOCATION_KEYS, RunContext, compute_input_key
from distrec.tasks.results import TrainingResult

_PACKAGE = Path(__file__).parent.parent


def evaluate_config(context: RunContext, config: Config) -> TrainingResult:
    """Train and evaluate `config` on the data of `context`, or return the cached result."""
    config = config.model_copy(update={"data": context.config.data})
    if not storage.exists(_get_result_uri(context, config, "json")):
        result = get_task(config.model).train_model(replace(context, config=config, output_directory=None))
        if result.without_reranker is not None:
            _cache_result(context, config.model_copy(update={"rerank": False}), result.without_reranker)
        _cache_result(context, config, result)
    summary, rows = (
        storage.read_json(_get_result_uri(context, config, "json")),
        arrays.read_arrays(_get_result_uri(context, config, "rows")),
    )
    return TrainingResult(summary["metrics"], summary["headline"], rows["values"], rows["users"])


def compute_result_key(context: RunContext, config: Config) -> str:
    return compute_input_key(config, context.events, context.items, LOCATION_KEYS)


def _cache_result(context: RunContext, config: Config, result: TrainingResult) -> None:
    arrays.write_arrays(
        _get_result_uri(context, config, "rows"), {"values": result.metric_values, "users": result.user_indices}
    )
    storage.write_json(
        _get_result_uri(context, config, "json"), {"metrics": result.metrics, "headline": result.primary_metric}
    )


def _get_result_uri(context: RunContext, config: Config, extension: str) -> str:
    return storage.join(
        context.cache_directory,
        "results",
        f"{cache.compute_key(compute_result_key(context, config), _hash_source_code())}.{extension}",
    )


@functools.cache
def _hash_source_code() -> str:
    return hashlib.sha256(b"".join(file.read_bytes() for file in sorted(_PACKAGE.rglob("*.py")))).hexdigest()
