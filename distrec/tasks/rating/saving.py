"""Writes a rating model's artifact and audit file."""

from dataclasses import asdict

import numpy as np

from distrec.artifacts import model_artifact
from distrec.artifacts.model_artifact import CATALOG_FILE, MODEL_DIRECTORY
from distrec.core import arrays, storage
from distrec.core.distributed import DistributedContext
from distrec.inference.user_store import get_user_shard_name
from distrec.tasks.rating.audit import write_audit_file
from distrec.tasks.rating.dataset import RatingDataset
from distrec.tasks.rating.local_dataset import LocalRatingDataset
from distrec.tasks.rating.prepared_data import PreparedRatingData
from distrec.tasks.rating.recommender import WEIGHTS_FILE
from distrec.tasks.rating.solver import VariationalMFSolver
from distrec.tasks.rating.terms import USER, USER_DAY, USER_TABLES
from distrec.tasks.rating.training_data import RatingHyperparameters, RatingTrainingData


def save_model(
    prepared: PreparedRatingData,
    local_dataset: LocalRatingDataset,
    training_data: RatingTrainingData,
    solver: VariationalMFSolver,
    hyperparameters: RatingHyperparameters,
    penalty: float,
) -> None:
    """Write to `prepared.output_directory`. A collective operation: rank 0 writes the shared files and the manifest."""
    assert prepared.output_directory
    config, distributed = prepared.config, training_data.distributed
    model_directory = storage.join(prepared.output_directory, MODEL_DIRECTORY)
    if prepared.sentiment_scores:
        write_audit_file(
            prepared.output_directory, prepared.dataset, local_dataset, training_data, hyperparameters.rule
        )
    user_counts, item_counts = training_data.count_targets(hyperparameters.rule)
    user_values = solver.values.get(USER, np.zeros((0, len(user_counts))))
    days = training_data.days.find_indices(local_dataset.rows.users, local_dataset.rows.times)
    day_biases = solver.values[USER_DAY][0][days] if USER_DAY in solver.values else np.zeros(len(days))
    checksums = _write_user_shards(
        model_directory,
        prepared.dataset,
        local_dataset,
        user_arrays={"values": user_values.T.astype(np.float32), "known": user_counts > 0},
        event_arrays={"day_bias": day_biases.astype(np.float32)},
        distributed=distributed,
    )
    if distributed.rank != 0:
        return
    tables = {table: values.astype(np.float32) for table, values in solver.values.items() if table not in USER_TABLES}
    weights = arrays.add_prefix("values", tables) | arrays.add_prefix("ages", training_data.ages.to_arrays())
    checksums |= model_artifact.write_artifact(model_directory, WEIGHTS_FILE, weights | {"counts": item_counts})
    checksums |= model_artifact.write_artifact(model_directory, CATALOG_FILE, prepared.catalog)
    model_artifact.write_manifest(
        model_directory,
        config.model,
        checksums,
        scale=[training_data.scale.low, training_data.scale.high],
        user_buckets=prepared.dataset.events.summary.bucket_count,
        exclude_seen=config.exclude_seen is not False,
        demo=prepared.demo,
        chosen={"rule": asdict(hyperparameters.rule), "strength": hyperparameters.strength, "penalty": penalty},
        terms=solver.terms,
        user_values=len(user_values),
    )


def _write_user_shards(
    directory: str,
    dataset: RatingDataset,
    local_dataset: LocalRatingDataset,
    user_arrays: arrays.NamedArrays,
    event_arrays: arrays.NamedArrays,
    distributed: DistributedContext,
) -> model_artifact.Checksums:
    """Returns the checksums of all workers' shards. The worker that holds a shard's first users writes it.

    `user_arrays` and `event_arrays` are indexed by the users and the rows of `local_dataset`.
    """
    owned_shards: dict[int, list[arrays.NamedArrays]] = {}
    remote_chunks = []
    for segment in local_dataset.segments:
        chunk = {name: values[segment.users] for name, values in user_arrays.items()}
        chunk |= {name: values[segment.rows] for name, values in event_arrays.items()}
        if segment.shard_slice.low == 0:
            owned_shards[segment.shard_slice.shard] = [chunk]
        else:
            remote_chunks.append((segment.shard_slice.shard, chunk))
    for chunks in distributed.all_gather_object(remote_chunks):
        for shard_index, chunk in chunks:
            owned_shards.get(shard_index, []).append(chunk)
    checksums: model_artifact.Checksums = {}
    for shard_index, shard_chunks in owned_shards.items():
        shard = dataset.read_shard(shard_index)
        joined = {name: np.concatenate([chunk[name] for chunk in shard_chunks]) for name in shard_chunks[0]}
        content = arrays.add_prefix("user", shard.user_ids) | shard.to_sequences().to_arrays() | joined
        checksums |= model_artifact.write_artifact(directory, get_user_shard_name(shard_index), content)
    return {
        name: checksum for written in distributed.all_gather_object(checksums) for name, checksum in written.items()
    }
