"""Saving a trained next-item model from all workers."""

from distrec.artifacts import model_artifact
from distrec.core import storage
from distrec.core.distributed import DistributedContext
from distrec.inference import user_store
from distrec.inference.ivf_index import IvfParameters
from distrec.tasks.next_item.model import NextItemModel
from distrec.tasks.next_item.preprocessing import PreparedSequenceData
from distrec.tasks.next_item.recommender import save_model
from distrec.tasks.next_item.reranker.network import Reranker


def save_trained_model(
    prepared: PreparedSequenceData,
    distributed: DistributedContext,
    model: NextItemModel,
    reranker: Reranker | None,
    fallback: str | None,
    ivf_parameters: IvfParameters | None,
    cold_start_epochs: int,
) -> None:
    """Write the user shards from every worker, and then the other files and the manifest from rank 0.

    `fallback` names the baseline that recommends in place of `model`, if any.
    """
    if prepared.output_directory is None:
        return
    directory = storage.join(prepared.output_directory, model_artifact.MODEL_DIRECTORY)
    local_checksums: model_artifact.Checksums = {}
    for shard_id in prepared.dataset.shard_ids[distributed.rank :: distributed.world_size]:
        name = user_store.get_user_shard_name(shard_id)
        local_checksums |= model_artifact.write_artifact(directory, name, prepared.dataset.read_users(shard_id))
    checksums: model_artifact.Checksums = {}
    for worker_checksums in distributed.all_gather_object(local_checksums):
        checksums |= worker_checksums
    if distributed.rank == 0:
        save_model(
            directory,
            prepared.config.model,
            model,
            reranker,
            fallback,
            ivf_parameters,
            prepared.catalog,
            checksums,
            user_buckets=prepared.summary.bucket_count,
            exclude_seen=prepared.exclude_seen,
            times=prepared.dataset.profile.times.to_manifest(),
            demo=prepared.demo,
            epochs=cold_start_epochs,
        )
