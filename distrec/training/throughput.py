"""The throughput metrics of a worker's steps."""

import resource
import sys
import time
from collections.abc import Iterator

import torch

from distrec.core import telemetry
from distrec.core.distributed import DistributedContext

REPORT_INTERVAL_SECONDS = 1


class ThroughputMeter:
    """`target_count` is the number of targets that a resumed epoch has already trained on."""

    def __init__(self, distributed: DistributedContext, stage: str, target_count: float) -> None:
        self.distributed, self.stage = distributed, stage
        self._start_interval(target_count)

    def time_batches[Batch](self, batches: Iterator[Batch]) -> Iterator[Batch]:
        """Yield `batches`, and count the time spent waiting for them to be read and collated."""
        requested_at = time.monotonic()
        for batch in batches:
            self.wait_seconds += time.monotonic() - requested_at
            self.step_count += 1
            yield batch
            requested_at = time.monotonic()

    def report_metrics(self, loss_sum: float, target_count: float, force: bool) -> None:
        """The sums are those of the epoch so far, over all workers."""
        seconds, rows = time.monotonic() - self.started_at, target_count - self.reported_count
        if force or seconds >= REPORT_INTERVAL_SECONDS:
            telemetry.record_metric(
                {"stage": self.stage},
                stage_rows=rows,
                examples_per_second=rows / seconds,
                loss=loss_sum / max(target_count, 1),
            )
            telemetry.record_metric(
                {"worker": str(self.distributed.rank)},
                step_seconds=seconds / self.step_count,
                data_wait_seconds=self.wait_seconds / self.step_count,
                device_memory_bytes=self._get_peak_memory(),
            )
            self._start_interval(target_count)

    def _start_interval(self, target_count: float) -> None:
        self.started_at, self.wait_seconds, self.step_count = time.monotonic(), 0.0, 0
        self.reported_count = target_count

    def _get_peak_memory(self) -> int:
        if self.distributed.device.type == "cuda":
            return torch.cuda.max_memory_allocated(self.distributed.device)
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
