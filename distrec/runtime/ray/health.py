"""Health checks of Ray and DeepSpeed. Each function returns a description of its result, or raises."""

import contextlib
import io
from collections.abc import Callable
from functools import partial

import torch

from distrec.config.run import Config
from distrec.core import storage
from distrec.core.devices import choose_device
from distrec.core.distributed import DistributedContext
from distrec.core.errors import DistrecError
from distrec.runtime.ray.cluster import connect_to_ray
from distrec.runtime.ray.environment import override_environment


def check_ray_import() -> str:
    import distrec.runtime.ray.train  # noqa: F401

    return "Ray Data and Ray Train load"


def check_deepspeed_import() -> str:
    device = choose_device("auto").type
    with override_environment({"DS_ACCELERATOR": device}), contextlib.redirect_stdout(io.StringIO()):
        import deepspeed  # noqa: F401

    return f"loads for {device}"


def check_cluster_training(config: Config, storage_uris: list[str], check_storage: Callable[[str], str]) -> str:
    """Run a data stage and a training step on each worker, on the cluster that `train` would use."""
    with connect_to_ray(config, [], []) as executor:
        if executor.map_tasks(abs, [-1, -2]) != [1, 2]:
            raise DistrecError("a task gave a wrong result")
        return executor.run_training(
            partial(_check_worker, list(map(storage.resolve_uri, storage_uris)), check_storage)
        )


def _check_worker(storage_uris: list[str], check_storage: Callable[[str], str], distributed: DistributedContext) -> str:
    if distributed.all_reduce(torch.ones((), device=distributed.device)) != distributed.world_size:
        raise DistrecError("an all-reduce gave a wrong sum")
    assert distributed.optimizer_factory
    weights = torch.ones(8, device=distributed.device)
    distributed.optimizer_factory(weights, 0.1).step(2 * weights)
    if not weights.max() < 1:
        raise DistrecError("a DeepSpeed step did not lower the loss")
    for uri in storage_uris:
        check_storage(uri)
    operations = (
        "an all-reduce, a DeepSpeed step and a write to the store"
        if storage_uris
        else "an all-reduce and a DeepSpeed step"
    )
    return f"ran {operations} on {distributed.device.type}, with workers={distributed.world_size}"
