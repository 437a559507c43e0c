"""The training loop of every model, on both engines."""

import contextlib
import math
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
import torch

from distrec.core import telemetry
from distrec.core.distributed import DistributedContext
from distrec.core.errors import DistrecError, TrainingInterruptedError
from distrec.training.checkpoint import CheckpointManager, TrainingProgress
from distrec.training.cuda_graph import seed_device
from distrec.training.data_loader import DataLoader
from distrec.training.throughput import ThroughputMeter

Metrics = dict[str, float]
# A smaller relative improvement still makes an epoch the best, but does not postpone early stopping.
MIN_RELATIVE_IMPROVEMENT = 1e-3
# Reading the loss is a host sync, and the workers must agree on when to save, so neither happens at every step.
STEPS_PER_CHECK = 16


class Trainer(Protocol):
    """What the loop drives: a `GradientTrainer` or a solver. Only a `GradientTrainer` supports checkpoints."""

    distributed: DistributedContext

    def train(self) -> None:
        """Called before an epoch's steps."""
        ...

    def eval(self) -> None:
        """Called after an epoch's steps."""
        ...

    def train_step(self, batch: Any) -> torch.Tensor:
        """Update on `batch`, and return the summed loss and its term count over all workers."""
        ...

    def state_dict(self) -> Any: ...

    def load_state_dict(self, state: Any) -> None: ...


@dataclass(frozen=True)
class EarlyStopping:
    """When to stop training.

    Attributes:
        validate: Takes the epoch's number, and returns the same metrics on every worker.
        metric: The key of the metric that decides.
        higher_is_better: The direction of `metric`.
        epochs: The maximum number of epochs.
        patience: The number of epochs without improvement after which training stops.
    """

    validate: Callable[[int], Metrics]
    metric: str
    higher_is_better: bool
    epochs: int
    patience: int


@dataclass(frozen=True)
class FitResult:
    best_epoch: int
    # For each epoch: its number, loss, seconds of training, the Unix time at its end, and its validation metrics.
    history: list[Metrics]


def fit_model(
    trainer: Trainer,
    loader: DataLoader,
    stopping: EarlyStopping,
    label: str = "Epoch",
    checkpoints: CheckpointManager | None = None,
) -> FitResult:
    """Train until validation stops improving, and leave the trainer in its best state."""
    sign = 1 if stopping.higher_is_better else -1
    with _open_runner(trainer, loader, label, checkpoints, first_epoch=1) as runner:
        progress = runner.progress
        while progress.epoch <= stopping.epochs and progress.epoch - progress.last_improved_epoch <= stopping.patience:
            started_at = time.monotonic()
            record = runner.train_epoch()
            metrics = stopping.validate(progress.epoch)
            record |= metrics | {"time": time.time()}
            for name, metric in metrics.items():
                telemetry.record_metric({"measure": name}, validation=metric)

            value = sign * record[stopping.metric]
            best = max((sign * earlier[stopping.metric] for earlier in progress.history), default=-math.inf)
            if not progress.history or value > best + MIN_RELATIVE_IMPROVEMENT * abs(best):
                progress.last_improved_epoch = progress.epoch
            if is_best := not progress.history or value > best:
                runner.best_state = trainer.state_dict()
                progress.best_epochs.append(progress.epoch)
            runner.end_epoch(record, runner.best_state if is_best else None)
            telemetry.log_message(
                f"{label} {record['epoch']}: loss {record['loss']:.4f}, "
                f"validation {stopping.metric} {sign * value:.4f}, "
                f"{time.monotonic() - started_at:.1f} s{' (best)' * is_best}"
            )
    trainer.load_state_dict(runner.best_state)
    return FitResult(progress.best_epochs[-1], progress.history)


def run_epochs(
    trainer: Trainer, loader: DataLoader, epochs: range, label: str, checkpoints: CheckpointManager | None = None
) -> list[Metrics]:
    """Train without validation, and return each epoch's record."""
    with _open_runner(trainer, loader, label, checkpoints, epochs.start) as runner:
        while runner.progress.epoch < epochs.stop:
            runner.end_epoch(runner.train_epoch())
    return runner.progress.history


@contextlib.contextmanager
def _open_runner(
    trainer: Trainer, loader: DataLoader, label: str, checkpoints: CheckpointManager | None, first_epoch: int
) -> Iterator[_EpochRunner]:
    deferral = trainer.distributed.defer_stop_requests() if checkpoints else contextlib.nullcontext(bool)
    with deferral as is_stop_requested:
        runner = _EpochRunner(trainer, loader, label, checkpoints, is_stop_requested, TrainingProgress(first_epoch))
        if checkpoints and (checkpoint := checkpoints.load_latest(trainer.distributed)):
            runner.progress, runner.best_state = checkpoint.progress, checkpoint.best_state
            trainer.load_state_dict(checkpoint.state)
            telemetry.log_message(f"Resuming from a checkpoint: {runner.format_position()}")
        yield runner


@dataclass
class _EpochRunner:
    trainer: Trainer
    loader: DataLoader
    label: str
    checkpoints: CheckpointManager | None
    is_stop_requested: Callable[[], bool]
    progress: TrainingProgress
    best_state: Any = None

    def __post_init__(self) -> None:
        self.saved_at = time.monotonic()

    def format_position(self) -> str:
        return f"{self.label} {self.progress.epoch}, step {self.progress.step:,}"

    def train_epoch(self) -> Metrics:
        """Run the remaining steps of the current epoch."""
        trainer, progress, loader = self.trainer, self.progress, self.loader
        distributed, label = trainer.distributed, f"{self.label} {progress.epoch}"
        totals = torch.tensor(progress.totals[:2], dtype=torch.float64, device=distributed.device)
        started_at = time.monotonic() - progress.totals[2]
        seeds = np.random.SeedSequence([loader.seed, progress.epoch, distributed.rank])
        step_seeds = seeds.generate_state(loader.step_count).tolist()
        trainer.train()
        meter = ThroughputMeter(distributed, label, progress.totals[1])
        with (
            telemetry.track_progress(label, loader.step_count - progress.step) as advance,
            contextlib.closing(loader.iter_batches(progress.epoch, progress.step)) as batches,
        ):
            for batch in meter.time_batches(batches):
                seed_device(distributed.device, step_seeds[progress.step])
                totals += trainer.train_step(batch)
                progress.step += 1
                advance(1)
                if progress.step % STEPS_PER_CHECK == 0 or progress.step == loader.step_count:
                    loss_sum, count = totals.tolist()
                    if not math.isfinite(loss_sum):
                        raise DistrecError(f"{label}: the loss is no longer finite; lower optimiser.learning_rate")
                    progress.totals = (loss_sum, count, time.monotonic() - started_at)
                    meter.report_metrics(loss_sum, count, force=progress.step == loader.step_count)
                    self._save_checkpoint(force=False)
        trainer.eval()
        loss_sum, count, seconds = progress.totals
        return {"epoch": progress.epoch, "loss": loss_sum / max(count, 1), "seconds": seconds, "time": time.time()}

    def end_epoch(self, record: Metrics, state: Any = None) -> None:
        """`state` is the trainer's current state, if the caller has copied it already."""
        progress = self.progress
        progress.history.append(record)
        progress.epoch, progress.step, progress.totals = progress.epoch + 1, 0, (0.0, 0.0, 0.0)
        self._save_checkpoint(force=True, state=state)

    def _save_checkpoint(self, force: bool, state: Any = None) -> None:
        if self.checkpoints is None:
            return
        distributed = self.trainer.distributed
        is_due = time.monotonic() - self.saved_at >= self.checkpoints.seconds
        flags = [int(distributed.rank == 0 and self.is_stop_requested()), int(force or is_due)]
        must_stop, must_save = distributed.all_reduce_max_on_host(flags)
        if must_stop or must_save:
            self.checkpoints.save_checkpoint(self.progress, state or self.trainer.state_dict(), distributed)
            self.saved_at = time.monotonic()
        if must_stop:
            telemetry.log_message(f"Stopping at {self.format_position()}; the same command resumes")
            # A barrier: the other workers must not end the run while rank 0 is still writing.
            distributed.all_reduce_max_on_host([0])
            raise TrainingInterruptedError("stopped on request")
