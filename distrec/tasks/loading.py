"""Load a saved model of any task."""

import torch

from distrec.artifacts.model_artifact import ModelArtifact
from distrec.artifacts.registry import open_model
from distrec.core.devices import choose_device
from distrec.core.errors import InputError
from distrec.inference.recommender import Recommender
from distrec.tasks.base import get_task
from distrec.tasks.model_registry import UnknownModelError


def load_recommender(uri: str, device: str = "auto") -> Recommender:
    return create_recommender(open_model(uri), choose_device(device))


def create_recommender(artifact: ModelArtifact, device: torch.device) -> Recommender:
    try:
        task = get_task(artifact.manifest["model"])
    except UnknownModelError as error:
        raise InputError(f"{artifact.directory}: {error}") from None
    return task.load_recommender(artifact, device)


def load_and_verify_model(artifact: ModelArtifact, device: str, keep_users: bool = False) -> Recommender:
    """Load `artifact`, verify all checksums, and recommend for one user per shard. `keep_users` caches the shards."""
    model = create_recommender(artifact, choose_device(device))
    for shard in model.users.shards:
        if not keep_users:
            model.users.evict_other_shards(shard)
        model.recommend(model.users.get_user_ids(shard)[:1])
    return model
