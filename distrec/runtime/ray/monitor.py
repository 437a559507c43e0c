"""Forward logs, metrics and errors from Ray tasks to the driver, and verify that local paths exist on every node."""

import contextlib
import logging
import os
import threading
import uuid
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from distrec.core import storage, telemetry
from distrec.core.errors import DistrecError, InputError
from distrec.runtime.ray.environment import restore_home
from distrec.runtime.ray.session import RaySession
from distrec.tasks.model_registry import ModelSpec, register_model

WorkerMessage = telemetry.Message | DistrecError


@ray.remote(num_cpus=0)
class _MessageQueueActor:
    """Serves all executors of a session. Each has its own channel, so that a late error cannot reach the next one."""

    def __init__(self) -> None:
        self.messages: defaultdict[str, list[WorkerMessage]] = defaultdict(list)
        self.stopped_channels: set[str] = set()

    def request_stop(self, channel: str) -> None:
        self.stopped_channels.add(channel)

    def is_stop_requested(self, channel: str) -> bool:
        return channel in self.stopped_channels

    def put_message(self, channel: str, message: WorkerMessage) -> None:
        self.messages[channel].append(message)

    def take_messages(self, channel: str) -> list[WorkerMessage]:
        return self.messages.pop(channel, [])


@dataclass(frozen=True)
class TaskContext:
    """The worker's side of the message queue, serialized with each task."""

    message_queue: Any
    channel: str
    # Maps each local path that must exist on the node to its name in error messages.
    required_paths: dict[str, str]
    # The run's model, if it is not built in. `register_model` on the driver does not reach other processes.
    model_spec: ModelSpec | None = None

    @contextlib.contextmanager
    def enter_task(self, forward_logs: bool = False) -> Iterator[None]:
        """Forward all messages if `forward_logs` is set, and otherwise only errors and per-worker metrics."""

        def forward_worker_metrics(message: telemetry.Message) -> None:
            if isinstance(message, telemetry.MetricUpdate) and "worker" in message.labels:
                self._send_message(message)

        restore_home()
        if self.model_spec:
            register_model(self.model_spec)
        try:
            self.check_paths()
            with telemetry.use_sink(self._send_message if forward_logs else forward_worker_metrics):
                yield
        except DistrecError as error:
            self._send_message(error)
            raise

    def is_stop_requested(self) -> bool:
        return ray.get(self.message_queue.is_stop_requested.remote(self.channel))

    def check_paths(self) -> None:
        for path, name in self.required_paths.items():
            if not os.path.exists(path):
                node = ray.util.get_node_ip_address()
                raise InputError(
                    f"{name} is a local path that the Ray node {node} cannot see; "
                    "use an s3:// URI, or a directory that every node mounts"
                )

    def _send_message(self, message: WorkerMessage) -> None:
        sent = self.message_queue.put_message.remote(self.channel, message)
        if not isinstance(message, telemetry.ProgressUpdate | telemetry.MetricUpdate):
            ray.get(sent)


@dataclass
class DriverMonitor:
    """The driver's side of the message queue."""

    task_context: TaskContext
    errors: list[DistrecError] = field(default_factory=list)
    _lock: threading.Lock = field(default_factory=threading.Lock)

    @contextlib.contextmanager
    def relay_messages(self) -> Iterator[None]:
        """Relay messages during the context. If a task raised a `DistrecError`, re-raise it without Ray's wrapper."""
        done = threading.Event()

        def poll_queue() -> None:
            while not done.wait(0.25):
                self._drain_queue()

        thread = threading.Thread(target=poll_queue, daemon=True)
        thread.start()
        try:
            yield
        except Exception:
            self._drain_queue()
            if self.errors:
                error, self.errors = self.errors[0], []
                raise error from None
            raise
        finally:
            done.set()
            thread.join()
        self._drain_queue()

    def request_stop(self) -> None:
        ray.get(self.task_context.message_queue.request_stop.remote(self.task_context.channel))

    def _drain_queue(self) -> None:
        with self._lock:
            for message in ray.get(self.task_context.message_queue.take_messages.remote(self.task_context.channel)):
                if isinstance(message, DistrecError):
                    self.errors.append(message)
                else:
                    telemetry.log_message(message)


@contextlib.contextmanager
def start_monitor(
    session: RaySession, input_uris: list[str], output_uris: list[str], model_spec: ModelSpec | None = None
) -> Iterator[DriverMonitor]:
    """Start the message queue and check paths on the live nodes. A node that joins later checks in its first task."""
    local_input = [path for path in input_uris if storage.is_local(path)][:1]
    probes = {storage.join(uri, f".probe-{uuid.uuid4().hex}"): uri for uri in output_uris if storage.is_local(uri)}
    on_driver_node = NodeAffinitySchedulingStrategy(ray.get_runtime_context().get_node_id(), soft=False)
    if session.message_queue is None:
        for logger in map(logging.getLogger, ("ray", "ray.data", "ray.train")):
            session.exit_stack.callback(logger.setLevel, logger.level)
            logger.setLevel(logging.CRITICAL)
        actor_class: Any = _MessageQueueActor
        session.message_queue = actor_class.options(scheduling_strategy=on_driver_node).remote()
        session.exit_stack.callback(ray.kill, session.message_queue)
        session.exit_stack.callback(session.stop_worker_group)
    display_names = {probe: uri.partition("/.partial-")[0] for probe, uri in probes.items()}
    required_paths = {path: path for path in local_input} | display_names
    monitor = DriverMonitor(TaskContext(session.message_queue, uuid.uuid4().hex, required_paths, model_spec))
    with contextlib.ExitStack() as stack:
        for probe in probes:
            storage.write_bytes(probe, b"\n")
            stack.callback(storage.delete_path, probe)
        other_nodes = [
            node["NodeID"] for node in ray.nodes() if node["Alive"] and node["NodeID"] != on_driver_node.node_id
        ]
        if monitor.task_context.required_paths and other_nodes:
            with monitor.relay_messages():
                strategies = [NodeAffinitySchedulingStrategy(node, soft=True) for node in other_nodes]
                ray.get(
                    [_probe_node.options(scheduling_strategy=each).remote(monitor.task_context) for each in strategies]
                )
        yield monitor


@ray.remote(num_cpus=0)
def _probe_node(task_context: TaskContext) -> None:
    with task_context.enter_task():
        pass
