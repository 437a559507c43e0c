"""Ray Train workers that run several functions, because starting them takes longer than many trainings do."""

import os
import pickle
import tempfile
import threading
import uuid
from collections.abc import Callable
from concurrent.futures import FIRST_COMPLETED, Future, wait
from dataclasses import dataclass
from functools import partial
from typing import Any, cast, override

import ray
import torch
from ray.train.torch import TorchConfig
from ray.train.v2._internal.callbacks.datasets import DatasetsCallback
from ray.train.v2._internal.callbacks.placement_group_callback import PlacementGroupCleanerCallback
from ray.train.v2.api.config import RunConfig, ScalingConfig
from ray.train.v2.torch.torch_trainer import TorchTrainer
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from distrec.runtime.ray.call_queue import CallQueueActor, serve_calls
from distrec.runtime.ray.rendezvous import FileRendezvousConfig

STOP_TIMEOUT_SECONDS = 30


@dataclass(frozen=True)
class WorkerGroupConfig:
    worker_count: int
    cpus_per_worker: float
    use_gpu: bool
    on_loopback: bool

    @property
    def is_reusable(self) -> bool:
        """On one machine the workers need no CPU reservation to be placed, so idle ones do not block data stages."""
        return self.on_loopback


class WorkerGroup:
    """Workers in one `torch.distributed` process group. An exception in any of them ends the whole group."""

    def __init__(self, config: WorkerGroupConfig) -> None:
        self.config = config
        # Ray Train requires a storage directory for its metadata. Checkpoints and results are stored elsewhere.
        self._directory = tempfile.TemporaryDirectory(prefix="distrec-", ignore_cleanup_errors=True)
        on_driver_node = NodeAffinitySchedulingStrategy(ray.get_runtime_context().get_node_id(), soft=False)
        actor_class: Any = ray.remote(CallQueueActor)
        self._call_queue = actor_class.options(num_cpus=0, scheduling_strategy=on_driver_node).remote(
            config.worker_count
        )
        self._fit: Future[Any] = Future()
        self._last_call: Future[Any] | None = None
        # In the main thread, Ray Train would kill the workers on SIGINT before they save a checkpoint.
        threading.Thread(target=self._run_trainer, daemon=True).start()

    @property
    def is_running(self) -> bool:
        return not self._fit.done()

    def submit_call(self, function: Callable[[torch.device], object]) -> None:
        """Start `function` on every worker, with the worker's device."""
        self._last_call = self._call_queue.run_call.remote([ray.put(function)]).future()

    def wait_for_call(self, timeout_seconds: float) -> bool:
        """Return whether the call has finished or failed."""
        assert self._last_call
        return bool(wait([self._last_call, self._fit], timeout_seconds, FIRST_COMPLETED).done)

    def get_results(self) -> list[Any]:
        """Return the finished call's result for each rank, or raise Ray Train's error."""
        assert self._last_call
        if not self._last_call.done():
            self._fit.result()
        return [pickle.loads(ray.get(result)) for [result] in self._last_call.result()]

    def stop(self) -> None:
        if self.is_running and (self._last_call is None or self._last_call.done()):
            self._call_queue.run_call.remote(None)
            wait([self._fit], STOP_TIMEOUT_SECONDS)
        # A worker that is still busy fails at its next use of the queue.
        ray.kill(self._call_queue)
        self._directory.cleanup()

    def _run_trainer(self) -> None:
        try:
            self._fit.set_result(self._create_trainer().fit())
        except BaseException as error:
            self._fit.set_exception(error)

    def _create_trainer(self) -> TorchTrainer:
        config, directory = self.config, self._directory.name
        rendezvous_path = os.path.join(directory, "rendezvous") if config.on_loopback else None
        # A placement group's bundle cannot be empty, so a reusable worker reserves a token amount of memory.
        resources: dict[str, float] = {"memory": 1} if config.is_reusable else {"CPU": config.cpus_per_worker}
        return _LeanTorchTrainer(
            partial(serve_calls, self._call_queue, config.cpus_per_worker, rendezvous_path),
            torch_config=cast(TorchConfig, FileRendezvousConfig()) if rendezvous_path else TorchConfig(),
            scaling_config=ScalingConfig(
                num_workers=config.worker_count, use_gpu=config.use_gpu, resources_per_worker=resources
            ),
            run_config=RunConfig(name=f"distrec-{uuid.uuid4().hex[:8]}", storage_path=directory),
        )


class _LeanTorchTrainer(TorchTrainer):
    """Omits two callbacks that each start a process.

    One manages `datasets`, which is not used. The other frees the placement group if only the controller dies, and
    Ray does that anyway when the driver disconnects.
    """

    @override
    def _create_default_callbacks(self) -> list[Any]:
        omitted = DatasetsCallback | PlacementGroupCleanerCallback
        return [callback for callback in super()._create_default_callbacks() if not isinstance(callback, omitted)]
