"""Recommendations for all of a model's users, written by the executor's actors as a directory of Parquet files."""

import posixpath
from collections.abc import Callable
from dataclasses import asdict, dataclass
from functools import partial

import pyarrow as pa
import torch

from distrec.artifacts import batch_output, retention
from distrec.artifacts.batch_output import OUTPUT_FILE_PATTERN, SUCCESS_MARKER
from distrec.artifacts.model_artifact import ModelArtifact
from distrec.artifacts.registry import ModelRegistry
from distrec.config.run import Config
from distrec.core import storage, telemetry
from distrec.core.errors import InputError
from distrec.data.writing import write_tables
from distrec.inference.recommender import Recommender
from distrec.inference.user_store import UserStore
from distrec.runtime import startup
from distrec.runtime.executor import Executor
from distrec.tasks import loading
from distrec.training.batch_sampler import ShardSlice

MODEL_VERSION = "model_version"
SLICES_PER_SHARD = 8


@dataclass(frozen=True)
class BatchRecommendOptions:
    """The options of `Recommender.recommend`."""

    k: int = 10
    exclude_seen: bool | None = None
    available: str | None = None
    novelty: float = 0.0
    explain: bool = False
    at: str | None = None


def check_output_directory(output_directory: str, overwrite: bool) -> None:
    """Refuse a directory with other files, or with complete output unless `overwrite`. Partial output is replaced."""
    names = storage.list_names(output_directory)
    for name in names:
        if not (OUTPUT_FILE_PATTERN.fullmatch(name) or name.startswith(".") or name == SUCCESS_MARKER):
            raise InputError(f"{output_directory} holds other files, such as {name}; lists need their own directory")
    if SUCCESS_MARKER in names and not overwrite:
        raise InputError(
            f"{output_directory} holds finished lists; choose another --out, or pass --overwrite to replace them"
        )


def recommend_for_all_users(
    executor: Executor, model: ModelArtifact, output_directory: str, options: BatchRecommendOptions, overwrite: bool
) -> dict[str, object]:
    """Write the Parquet files and then the success marker, and return the marker's content."""
    check_output_directory(output_directory, overwrite)
    shard_slices = [
        ShardSlice(shard, low, low + 1, SLICES_PER_SHARD)
        for shard in UserStore(model).shards
        for low in range(SLICES_PER_SHARD)
    ]
    with retention.protect_from_pruning(model):
        # Invalid options must fail before the previous output is deleted.
        executor.map_with_model(partial(_create_options_validator, model, options), [None])
        batch_output.delete_output(output_directory)
        with telemetry.track_progress("Recommending"):
            create_writer = partial(_create_slice_writer, model, output_directory, options)
            written = list(filter(None, executor.map_with_model(create_writer, shard_slices)))
    files, user_counts, row_counts = zip(*written, strict=True) if written else ((), (), ())
    summary = {
        MODEL_VERSION: model.version,
        "model_digest": model.digest,
        "model_uri": model.directory,
        "users": sum(user_counts),
        "rows": sum(row_counts),
        "files": files,
        **asdict(options),
    }
    storage.write_json(storage.join(output_directory, SUCCESS_MARKER), summary)
    return summary


def write_current_recommendations(registry: ModelRegistry, config: Config) -> None:
    """Write the current version's recommendations to `registry.lists`, unless they are there for the same model."""
    model, options = registry.open_current_version(), BatchRecommendOptions(config.registry.list_length)
    location = storage.resolve_uri(config.registry.lists or "")
    output_directory = storage.join(location, model.version)
    with registry.hold_update_lock():
        batch_output.register_location(registry, location)
        marker = batch_output.read_marker(output_directory) or {}
        if (marker.get("model_digest"), marker.get("k")) == (model.digest, options.k):
            return
        check_output_directory(output_directory, overwrite=True)
        batch_output.delete_output(output_directory)
    with startup.start_executor(config, 0, [model.directory], [output_directory]) as executor:
        summary = recommend_for_all_users(executor, model, output_directory, options, overwrite=True)
    telemetry.log_message(f"Wrote the lists of {summary['users']:,} users to {output_directory}")


def _create_options_validator(
    artifact: ModelArtifact, options: BatchRecommendOptions, device: torch.device
) -> Callable[[None], int]:
    return lambda _: len(loading.create_recommender(artifact, device).recommend([], **asdict(options)))


def _create_slice_writer(
    artifact: ModelArtifact, output_directory: str, options: BatchRecommendOptions, device: torch.device
) -> Callable[[ShardSlice], object]:
    return partial(_write_slice, loading.create_recommender(artifact, device), output_directory, options)


def _write_slice(
    model: Recommender, output_directory: str, options: BatchRecommendOptions, shard_slice: ShardSlice
) -> tuple[str, int, int] | None:
    model.users.evict_other_shards(shard_slice.shard)
    users = model.users.get_user_ids(shard_slice.shard)
    users = users[shard_slice.to_slice(len(users))]
    if not len(users):
        return None
    uri = storage.join(output_directory, f"lists-{shard_slice.shard:05}-{shard_slice.low}.parquet")
    tables = (
        table.drop_columns("cold").append_column(MODEL_VERSION, pa.repeat(model.version, len(table)))
        for table in model.recommend_in_parts(users, **asdict(options))
    )
    return posixpath.basename(uri), len(users), write_tables(uri, tables)
