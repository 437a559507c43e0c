"""DuoRec (Qiu et al., WSDM 2022): a history under fresh dropout should encode like another with the same next item."""

import numpy as np
from torch import Tensor

from distrec.data.sequences import SequenceWindows
from distrec.nn.contrastive_loss import compute_info_nce
from distrec.tasks.next_item.batch import SequenceBatch
from distrec.tasks.next_item.collator import AuxiliaryCollator
from distrec.tasks.next_item.encoders.sasrec import PostNormSASRec

CONTRASTIVE_WEIGHT = 0.1


class DuoRec(PostNormSASRec):
    def create_auxiliary_collator(self, windows: SequenceWindows) -> AuxiliaryCollator:
        sequences = windows.sequences
        label_events = windows.event_indices + 1 if self.config.network.causal else windows.ends
        label_events = label_events[np.argsort(sequences.item_ids[label_events], kind="stable")]
        label_items = sequences.item_ids[label_events]

        def collate_pairs(_batch: SequenceBatch, anchors: SequenceWindows, rng: np.random.Generator) -> SequenceBatch:
            """Return the anchors, and then for each a history with the same next item."""
            next_items = sequences.item_ids[anchors.ends]
            low, high = np.searchsorted(label_items, next_items), np.searchsorted(label_items, next_items + 1)
            ends = np.concatenate([anchors.ends, label_events[rng.integers(low, high)]])
            return self.collator.collate_queries(sequences.get_prefix_windows(ends))

        return collate_pairs

    def compute_auxiliary_loss(self, batch: SequenceBatch, inputs_VD: Tensor) -> Tensor:
        return CONTRASTIVE_WEIGHT * compute_info_nce(*self.encode_batch(batch.auxiliary, inputs_VD).chunk(2)).mean()
