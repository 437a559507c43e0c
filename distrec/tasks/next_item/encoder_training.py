"""The epochs of a sequence encoder on one worker."""

from collections.abc import Callable

import torch

from distrec.core import telemetry
from distrec.core.distributed import DistributedContext
from distrec.data.sequences import SequenceWindows
from distrec.tasks.next_item.batch import SequenceBatch
from distrec.tasks.next_item.local_dataset import LocalSequenceDataset
from distrec.tasks.next_item.model_specs import PRIMARY_METRIC
from distrec.tasks.next_item.preprocessing import PreparedSequenceData
from distrec.tasks.next_item.sequence_encoder import SequenceEncoder
from distrec.training import loop
from distrec.training.checkpoint import CheckpointManager
from distrec.training.data_loader import CollateFunction, DataLoader
from distrec.training.static_batch import BatchPadder
from distrec.training.trainer import GradientTrainer

# `network.decay` is spread over at least this many steps. Otherwise it would outweigh the updates of a short epoch.
MIN_DECAY_STEPS = 100
MAX_LOADER_THREADS = 6


class EncoderTraining:
    """Connects an encoder to its trainer, data loaders and checkpoints."""

    def __init__(
        self,
        encoder: SequenceEncoder,
        prepared: PreparedSequenceData,
        local_dataset: LocalSequenceDataset,
        distributed: DistributedContext,
    ) -> None:
        self.encoder = encoder
        self.config = config = prepared.config
        self.checkpoints = prepared.checkpoints
        self.local_dataset = local_dataset
        step_count = max(local_dataset.count_steps(include_held_out=False), MIN_DECAY_STEPS)
        self.trainer = GradientTrainer(
            encoder, distributed, local_dataset.optimizer_config, config.network.decay / step_count
        )

    def fit_encoder(self, validate_epoch: Callable[[int], loop.Metrics]) -> loop.FitResult:
        """Train on the training split, with early stopping on the metrics that `validate_epoch` returns."""
        stopping = loop.EarlyStopping(validate_epoch, PRIMARY_METRIC, True, self.config.epochs, self.config.patience)
        loader = self.create_loader(include_held_out=False)
        return loop.fit_model(self.trainer, loader, stopping, "Epoch", self._get_checkpoints("fit"))

    def run_epochs(
        self, include_held_out: bool, first_epoch: int, cold_start_epochs: int, unseen_fraction: float
    ) -> list[loop.Metrics]:
        """Train without validation, for a number of epochs that grows with `unseen_fraction`.

        Args:
            include_held_out: Whether to train on the held-out splits too.
            first_epoch: The number of the first epoch, which seeds its batches.
            cold_start_epochs: The epochs that training from scratch took, which is the upper limit.
            unseen_fraction: The fraction of the events that the encoder has not been trained on.
        """
        epochs = range(first_epoch, first_epoch + max(1, round(cold_start_epochs * min(1, 2 * unseen_fraction))))
        label = "Refit" if include_held_out else "Epoch"
        loader = self.create_loader(include_held_out)
        history = loop.run_epochs(self.trainer, loader, epochs, label, self._get_checkpoints(label.lower()))
        action = "Refit on all events" if include_held_out else "Trained on"
        duration = f"{len(epochs)} epoch{'s' * (len(epochs) > 1)}"
        telemetry.log_message(f"{action} for {duration}: loss {history[-1]['loss']:.4f}")
        return history

    def create_loader(self, include_held_out: bool) -> DataLoader:
        encoder, distributed = self.encoder, self.trainer.distributed
        batch_size = self.local_dataset.get_batch_size(include_held_out) // distributed.world_size
        is_cuda = distributed.device.type == "cuda"
        padder = BatchPadder(pin_memory=True)

        def bind_windows(windows: SequenceWindows) -> CollateFunction:
            collate = encoder.collator.bind_dataset(windows, batch_size, encoder.create_auxiliary_collator(windows))
            if not is_cuda:
                return collate
            stage_batch = padder.pad_batch if encoder.supports_cuda_graph else SequenceBatch.pin_memory
            return lambda indices, rng: stage_batch(collate(indices, rng))

        # One thread keeps well ahead of a CPU's steps.
        thread_count = min(torch.get_num_threads(), MAX_LOADER_THREADS) if is_cuda else 1
        return self.local_dataset.create_loader(include_held_out, bind_windows, thread_count)

    def _get_checkpoints(self, phase: str) -> CheckpointManager | None:
        return self.checkpoints and self.checkpoints.with_subdirectory(phase)
