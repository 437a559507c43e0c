"""Every Prometheus metric of distrec. No label holds a user's or an item's id."""

import contextlib
import re
from collections.abc import Iterator

from prometheus_client import (
    CollectorRegistry,
    Counter,
    Gauge,
    Histogram,
    ProcessCollector,
    generate_latest,
    start_http_server,
)
from prometheus_client.metrics_core import Metric
from prometheus_client.parser import text_string_to_metric_families

from distrec.core import storage, telemetry
from distrec.core.errors import InputError

# The final values of a run, in its directory, and of the last retraining run, in its registry.
METRICS_FILE = "metrics.prom"
PREFIX = "distrec_"

# The gauges of a run: each one's description, followed by its label names.
RUN_GAUGES: dict[str, tuple[str, ...]] = {
    "stage_seconds": ("Time spent in a stage of the run.", "stage"),
    "stage_rows": ("Rows that a stage has processed.", "stage"),
    "examples_per_second": ("Training targets per second, over all workers.", "stage"),
    "loss": ("The mean training loss of the epoch so far.", "stage"),
    "step_seconds": ("The mean time of a worker's step.", "worker"),
    "data_wait_seconds": ("The mean time per step that a worker waits for its batch.", "worker"),
    "device_memory_bytes": ("A worker's peak memory on its GPU, or without one in its process.", "worker"),
    "validation": ("The last epoch's validation.", "measure"),
    "held_out": ("Accuracy and bias on the last held-out split.", "measure"),
    "checkpoint_timestamp_seconds": ("When the last checkpoint was saved.",),
    "progress_timestamp_seconds": ("When the run last reported anything.",),
    "retrain_success_timestamp_seconds": ("When a retraining last ended without failing.",),
    "retrain_verdict": ("1 for the last retraining's verdict.", "verdict"),
    "newest_event_timestamp_seconds": ("The time of the newest event that retraining has read.",),
}
_CUMULATIVE_GAUGES = ("stage_seconds", "stage_rows")
_LATENCY_BUCKETS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 10)


class RunMetrics:
    """A gauge is absent until it has a value. A timestamp of 0 would read as an age of decades."""

    def __init__(self) -> None:
        self.registry = CollectorRegistry()
        self._gauges: dict[str, Gauge] = {}

    def handle_message(self, message: telemetry.Message) -> None:
        self._get_gauge("progress_timestamp_seconds", {}).set_to_current_time()
        if isinstance(message, telemetry.ProgressUpdate) and message.finished:
            message = telemetry.MetricUpdate({"stage_seconds": message.seconds}, {"stage": message.label})
        if isinstance(message, telemetry.MetricUpdate):
            for name, value in message.values.items():
                gauge = self._get_gauge(name, message.labels)
                (gauge.inc if name in _CUMULATIVE_GAUGES else gauge.set)(value)

    def save_metrics(self, directory: str) -> None:
        """Write `METRICS_FILE`. A gauge that this run has not set, such as the last success time, keeps its value."""
        self.registry.register(previous := _StaticCollector())
        previous.families = [
            each for each in load_saved_metrics(directory) if each.name.removeprefix(PREFIX) not in self._gauges
        ]
        storage.write_bytes(storage.join(directory, METRICS_FILE), generate_latest(self.registry))

    def _get_gauge(self, name: str, labels: dict[str, str]) -> Gauge:
        description, *names = RUN_GAUGES[name]
        if name not in self._gauges:
            self._gauges[name] = Gauge(PREFIX + name, description, names, registry=self.registry)
        values = [re.sub(r" \d+$", "", labels[each]).lower() if each == "stage" else labels[each] for each in names]
        return self._gauges[name].labels(*values) if names else self._gauges[name]


@contextlib.contextmanager
def collect_run_metrics(host: str, port: int | None) -> Iterator[RunMetrics]:
    """Collect the metrics of this process and its workers. If `port` is set, serve them during the block."""
    metrics = RunMetrics()
    with contextlib.ExitStack() as stack:
        if port:
            try:
                server, _ = start_http_server(port, host, metrics.registry)
            except OSError as error:
                raise InputError(f"monitoring.port: cannot listen on {host}, port {port}: {error.strerror}") from None
            stack.callback(server.server_close)
            stack.callback(server.shutdown)
        stack.enter_context(telemetry.add_listener(metrics.handle_message))
        yield metrics


def load_saved_metrics(directory: str) -> list[Metric]:
    """Read `METRICS_FILE`. A corrupt file is treated as empty, so that retraining overwrites it instead of failing."""
    stored = storage.read_if_exists(storage.join(directory, METRICS_FILE)) or b""
    with contextlib.suppress(ValueError):
        return list(text_string_to_metric_families(stored.decode()))
    return []


class _StaticCollector:
    def __init__(self) -> None:
        self.families: list[Metric] = []

    def collect(self) -> list[Metric]:
        return self.families


class ServerMetrics:
    """The server's metrics, and the saved metrics of the run that trained its model."""

    def __init__(self) -> None:
        self.registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        self.last_run = _StaticCollector()
        registry.register(self.last_run)
        self.requests = Counter(PREFIX + "requests", "Requests answered.", ["path", "status"], registry=registry)
        self.request_seconds = Histogram(
            PREFIX + "request_seconds", "Time to answer.", ["path"], buckets=_LATENCY_BUCKETS, registry=registry
        )
        self.cold_requests = Counter(
            PREFIX + "cold_requests", "Requests for users with no known history.", registry=registry
        )
        self.load_failures = Counter(PREFIX + "load_failures", "Loads that failed.", ["what"], registry=registry)
        self.promotion_held = Gauge(PREFIX + "promotion_held", "1 while promotion is on hold.", registry=registry)
        self.model_created_timestamp = Gauge(
            PREFIX + "model_created_timestamp_seconds",
            "When the served model was made.",
            ["version"],
            registry=registry,
        )
        # `rate()` misses the first increment of a series that did not start at 0.
        for resource in ("model", "availability", "metrics"):
            self.load_failures.labels(resource)
