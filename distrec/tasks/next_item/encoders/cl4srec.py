"""CL4SRec (Xie et al., ICDE 2022): two random crops, masks or reorderings of a history should encode alike."""

import numpy as np
import torch
from torch import Tensor, nn

from distrec.data.sequences import SequenceWindows
from distrec.nn.contrastive_loss import compute_info_nce
from distrec.tasks.next_item.batch import SequenceBatch
from distrec.tasks.next_item.collator import AuxiliaryCollator
from distrec.tasks.next_item.encoders.sasrec import PostNormSASRec
from distrec.tasks.next_item.model import ModelConfig

CROP, MASK, REORDER = range(3)
# The fraction of a history that each augmentation keeps, masks or shuffles.
FRACTIONS = np.array([0.6, 0.3, 0.6])
CONTRASTIVE_WEIGHT = 0.1


class CL4SRec(PostNormSASRec):
    def __init__(self, config: ModelConfig) -> None:
        super().__init__(config)
        self.mask = nn.Parameter(torch.randn(config.network.width) * 0.02)

    def create_auxiliary_collator(self, windows: SequenceWindows) -> AuxiliaryCollator:
        return self._collate_augmentations

    def compute_auxiliary_loss(self, batch: SequenceBatch, inputs_VD: Tensor) -> Tensor:
        augmented = batch.auxiliary
        tokens_ND = torch.where(augmented.auxiliary.view(-1, 1), self.mask, self.embed_tokens(augmented, inputs_VD))
        return CONTRASTIVE_WEIGHT * compute_info_nce(*self.encode_tokens(augmented, tokens_ND).chunk(2)).mean()

    def _collate_augmentations(
        self, _batch: SequenceBatch, windows: SequenceWindows, rng: np.random.Generator
    ) -> SequenceBatch:
        """Return two augmentations of each window, with the masked tokens in their own `auxiliary` field."""
        windows = windows[np.tile(np.arange(len(windows)), 2)]
        events, window_indices = windows.event_indices, windows.window_indices
        kinds = rng.integers(3, size=len(windows))
        sizes = np.maximum(1, FRACTIONS[kinds] * windows.lengths).astype(np.int64)
        starts = (windows.starts + rng.integers(windows.lengths - sizes + 1))[window_indices]
        is_selected, token_kinds = (events >= starts) & (events < starts + sizes[window_indices]), kinds[window_indices]

        sort_keys = np.where(is_selected & (token_kinds == REORDER), starts + rng.random(len(events)), events)
        kept = np.lexsort([sort_keys, window_indices])[is_selected | (token_kinds != CROP)]
        sequences = windows.sequences.select_events(events[kept], np.where(kinds == CROP, sizes, windows.lengths))
        batch = self.collator.collate_queries(sequences.to_windows())
        segment_ids_RW = batch.segment_ids_RW.numpy()
        is_masked_RW = (kinds[segment_ids_RW - 1] == MASK) & (rng.random(segment_ids_RW.shape) < FRACTIONS[MASK])
        return batch._replace(auxiliary=torch.from_numpy(is_masked_RW))
