"""Checkpoints of one training loop. Each is a single file, so it is written atomically."""

import json
import time
from dataclasses import asdict, dataclass, field

import numpy as np
import torch
from safetensors import SafetensorError

from distrec.core import arrays, storage, telemetry
from distrec.core.distributed import DistributedContext
from distrec.core.errors import InputError
from distrec.training.trainer import TrainingState

RETAINED_COUNT = 2
_STATE_FIELDS = ("weights", "ema_weights", "first_moments", "second_moments")


@dataclass
class TrainingProgress:
    """The position of a loop. The batch and the random numbers of each step follow from its epoch and step."""

    epoch: int
    step: int = 0
    # The summed loss, its term count and the seconds of the epoch so far.
    totals: tuple[float, float, float] = (0.0, 0.0, 0.0)
    history: list[dict[str, float]] = field(default_factory=list)
    # Each epoch that was the best when it ended, and the last one whose improvement postponed early stopping.
    best_epochs: list[int] = field(default_factory=list)
    last_improved_epoch: int = 0


@dataclass(frozen=True)
class Checkpoint:
    progress: TrainingProgress
    state: TrainingState
    best_state: TrainingState | None


@dataclass(frozen=True)
class CheckpointManager:
    """`directory` must be specific to the data and the config. `seconds` is the maximum interval between saves."""

    directory: str
    seconds: float

    def with_subdirectory(self, name: str) -> CheckpointManager:
        return CheckpointManager(storage.join(self.directory, name), self.seconds)

    def save_checkpoint(
        self, progress: TrainingProgress, state: TrainingState, distributed: DistributedContext
    ) -> None:
        """A storage error is logged and loses the checkpoint, but does not fail the run."""
        if distributed.rank:
            return
        metadata = json.dumps({"progress": asdict(progress), "steps": state.step}).encode()
        content = {
            f"{kind}.{name}": value.numpy() for kind in _STATE_FIELDS for name, value in getattr(state, kind).items()
        }
        content["loop"] = np.frombuffer(metadata, "u1")
        try:
            arrays.write_arrays(self._get_uri(progress.epoch, progress.step), content)
            telemetry.record_metric(checkpoint_timestamp_seconds=time.time())
            best_uris = {self._get_uri(epoch + 1, 0) for epoch in progress.best_epochs[-RETAINED_COUNT:]}
            for uri in set(self._list_uris()[:-RETAINED_COUNT]) - best_uris:
                storage.delete_path(uri)
        except (InputError, OSError) as error:
            telemetry.log_message(f"Could not save a checkpoint: {error}")

    def load_latest(self, distributed: DistributedContext) -> Checkpoint | None:
        for uri in reversed(distributed.all_gather_object(self._list_uris())[0]):
            try:
                progress, state = _read_checkpoint(uri)
                best_uri = progress.best_epochs and self._get_uri(progress.best_epochs[-1] + 1, 0)
                return Checkpoint(progress, state, _read_checkpoint(best_uri)[1] if best_uri else None)
            except SafetensorError:
                telemetry.log_message(f"Skipping the corrupt checkpoint {uri}")
        return None

    def _get_uri(self, epoch: int, step: int) -> str:
        return storage.join(self.directory, f"{epoch:06}-{step:09}.safetensors")

    def _list_uris(self) -> list[str]:
        return [storage.join(self.directory, name) for name in storage.list_names(self.directory) if name[0] != "."]


def _read_checkpoint(uri: str) -> tuple[TrainingProgress, TrainingState]:
    stored = arrays.read_arrays(uri)
    metadata = json.loads(stored["loop"].tobytes())
    tensors = {
        kind: {name: torch.from_numpy(array) for name, array in arrays.select_prefix(kind, stored).items()}
        for kind in _STATE_FIELDS
    }
    return TrainingProgress(**metadata["progress"]), TrainingState(**tensors, step=metadata["steps"])
