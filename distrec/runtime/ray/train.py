"""The Ray executor: training in Ray Train workers, and stages that need a model."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import ray
import ray.train
import torch
import torch.distributed as dist
from ray.util.placement_group import placement_group, remove_placement_group

from distrec.config.run import Config
from distrec.core import interrupts, telemetry
from distrec.core.distributed import DistributedContext
from distrec.core.errors import InputError, TrainingInterruptedError
from distrec.runtime.ray.data import RayDataExecutor
from distrec.runtime.ray.monitor import DriverMonitor, TaskContext
from distrec.runtime.ray.session import RaySession
from distrec.runtime.ray.worker_group import WorkerGroup, WorkerGroupConfig

MAX_CPUS_PER_WORKER = 16
CPUS_PER_GPU = 4
MAX_RESTARTS = 2
# By default, Kubernetes sends SIGKILL 30 seconds after SIGTERM.
CHECKPOINT_TIMEOUT_SECONDS = 25


class RayExecutor(RayDataExecutor):
    name = "ray"

    def __init__(self, config: Config, monitor: DriverMonitor, session: RaySession) -> None:
        super().__init__(monitor)
        self.config, self.session = config, session
        nodes = [node for node in ray.nodes() if node["Alive"]]
        gpu_count = sum(node["Resources"].get("GPU", 0) for node in nodes)
        self.use_gpu = config.device == "cuda" or (config.device == "auto" and gpu_count > 0)
        on_loopback = [node["NodeManagerAddress"] for node in nodes] == ["127.0.0.1"]
        # A cluster that is not on loopback may still scale up.
        if self.use_gpu and on_loopback and gpu_count < config.workers:
            raise InputError(
                f"workers={config.workers} needs a GPU each, and Ray has {gpu_count:.0f}; or set device=cpu"
            )
        usable = [node["Resources"] for node in nodes if not self.use_gpu or node["Resources"].get("GPU")]
        self.cpus_per_worker = compute_cpus_per_worker(
            [resources.get("CPU", 0) for resources in usable], config.workers, self.use_gpu
        )
        self._group_config = WorkerGroupConfig(config.workers, self.cpus_per_worker, self.use_gpu, on_loopback)

    def map_with_model[Task, Result](
        self, load_model: Callable[[torch.device], Callable[[Task], Result]], tasks: Sequence[Task]
    ) -> list[Result]:
        resources = ray.cluster_resources()
        slot_count = resources.get("GPU", 0) if self.use_gpu else resources.get("CPU", 0) // self.cpus_per_worker
        worker_count = self.config.workers
        actor_count = min(len(tasks), max(worker_count, int(slot_count)))
        if self._has_worker_group() and actor_count <= worker_count:
            results = self._run_on_workers(partial(_map_on_worker, self.monitor.task_context, load_model, tasks))
            return [results[index % worker_count][index // worker_count] for index in range(len(tasks))]
        # The actors need the group's GPUs and memory.
        self.session.stop_worker_group()
        device = torch.device("cuda" if self.use_gpu else "cpu")
        load_on_device = partial(_load_model, load_model, device, self.cpus_per_worker)
        if len(tasks) == 1 and not self.use_gpu:
            # Unlike an actor, a task leaves its process and imports for the next stage.
            return [self.run_single_task(lambda task: load_on_device()(task), tasks[0], num_cpus=self.cpus_per_worker)]
        return self.map_on_actors(
            load_on_device, tasks, actor_count, num_cpus=self.cpus_per_worker, num_gpus=int(self.use_gpu)
        )

    def run_training[Result](self, function: Callable[[DistributedContext], Result]) -> Result:
        train = partial(_train_on_worker, self.monitor.task_context, function, self.config.ray.zero)
        return self._run_on_workers(train)[0]

    def _has_worker_group(self) -> bool:
        group = self.session.worker_group
        return group is not None and group.is_running and group.config == self._group_config

    def _run_on_workers(self, function: Callable[[torch.device], object]) -> list[Any]:
        # Ray Train's `FailureConfig` would also retry a deterministic `DistrecError`.
        for _ in range(MAX_RESTARTS):
            try:
                return self._run_attempt(function)
            except ray.train.WorkerGroupError as error:
                cause = str(error).strip().splitlines()[-1]
                telemetry.log_message(f"A worker failed, so the workers start again: {cause}")
        return self._run_attempt(function)

    def _run_attempt(self, function: Callable[[torch.device], object]) -> list[Any]:
        with self.monitor.relay_messages(), self._use_worker_group() as group:
            group.submit_call(function)
            with interrupts.defer_signals() as is_interrupted:
                while not group.wait_for_call(timeout_seconds=0.1):
                    if is_interrupted():
                        self.monitor.request_stop()
                        group.wait_for_call(CHECKPOINT_TIMEOUT_SECONDS)
                        raise TrainingInterruptedError("stopped on request")
            return group.get_results()

    @contextlib.contextmanager
    def _use_worker_group(self) -> Iterator[WorkerGroup]:
        """Yield the session's group or a new one, which is kept afterwards if it is reusable and nothing failed."""
        config = self._group_config
        if not self._has_worker_group():
            self.session.stop_worker_group()
        with contextlib.ExitStack() as stack, contextlib.ExitStack() as stop_group:
            stop_group.callback(self.session.stop_worker_group)
            if config.is_reusable:
                # The driver reserves the workers' CPUs while they are busy, so that concurrent jobs queue.
                reservation = placement_group([{"CPU": config.cpus_per_worker}] * config.worker_count)
                stack.callback(remove_placement_group, reservation)
                while not reservation.wait(timeout_seconds=1):
                    pass
            self.session.worker_group = self.session.worker_group or WorkerGroup(config)
            yield self.session.worker_group
            if config.is_reusable:
                stop_group.pop_all()


def compute_cpus_per_worker(node_cpu_counts: list[float], worker_count: int, use_gpu: bool) -> float:
    """Return the largest CPU count that all `worker_count` workers can reserve at the same time."""
    for cpu_count in range(CPUS_PER_GPU if use_gpu else MAX_CPUS_PER_WORKER, 0, -1):
        if sum(node // cpu_count for node in node_cpu_counts) >= worker_count:
            return cpu_count
    # With more workers than CPUs, each gets a fraction. A cluster without CPUs has not scaled up yet.
    return int(100 * max(node_cpu_counts) / worker_count) / 100 if any(node_cpu_counts) else 1


def _load_model[Result](load_model: Callable[[torch.device], Result], device: torch.device, cpu_count: float) -> Result:
    torch.set_num_threads(max(1, int(cpu_count)))
    return load_model(device)


def _map_on_worker(
    task_context: TaskContext, load_model: Callable[[torch.device], Any], tasks: Sequence[Any], device: torch.device
) -> list[Any]:
    with task_context.enter_task():
        local_tasks = tasks[dist.get_rank() :: dist.get_world_size()]
        return list(map(load_model(device), local_tasks)) if local_tasks else []


def _train_on_worker(
    task_context: TaskContext, function: Callable[[DistributedContext], Any], zero_stage: int, device: torch.device
) -> Any:
    from distrec.runtime.ray.deepspeed_context import DeepSpeedContext

    is_rank_zero = dist.get_rank() == 0
    with task_context.enter_task(forward_logs=is_rank_zero):
        result = function(DeepSpeedContext(device, zero_stage, task_context.is_stop_requested))
    return result if is_rank_zero else None
