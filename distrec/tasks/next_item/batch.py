"""The tensors that a sequence encoder reads.

Axes: R rows and W slots of packed tokens, T predictions of a group, G groups, K views.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from distrec.core.devices import map_tensors, to_device
from distrec.nn.embedding import EmbeddingLookup
from distrec.nn.softmax_loss import SoftmaxTargets
from distrec.nn.sparse import CsrMatrix


class SequenceBatch(NamedTuple):
    """Variable-length sequences packed into rows, and the predictions to make from them.

    Each window of events gives one sequence, or segment, per view. A segment lies contiguously within one row.
    Appending zeros to the first axis of any tensor adds only padding, which must not change a model's result.

    Attributes:
        item_ids_RW: Each token's item. With `lookup`, this and the candidate ids index `lookup.ids_U`.
        event_types_RW: Each token's event type code.
        gap_buckets_RW: The time since the previous event, as a bucket of `time_gaps.py`.
        positions_RW: Each token's position in its segment.
        segment_ids_RW: `1 + window * K + view`, or 0 for padding.
        last_tokens_TGK: For each prediction and view, 1 + the flat index of the latest token, or 0 if there is none.
        request_buckets_TG: For each prediction, the bucket of the time from its last event to the request.
        neighbors: Two rows per token, with weights over the items that follow and precede its item in the graph.
        targets: The labels and candidates. None at inference.
        lookup: What to read from a row-sparse item table. None at inference and for a dense table.
        auxiliary: What `SequenceEncoder.create_auxiliary_collator` adds for `compute_auxiliary_loss`.
    """

    item_ids_RW: Tensor
    event_types_RW: Tensor
    gap_buckets_RW: Tensor
    positions_RW: Tensor
    segment_ids_RW: Tensor
    last_tokens_TGK: Tensor
    request_buckets_TG: Tensor
    neighbors: CsrMatrix | None = None
    targets: SoftmaxTargets | None = None
    lookup: EmbeddingLookup | None = None
    auxiliary: Any = None

    def to(self, device: torch.device) -> SequenceBatch:
        return to_device(self, device)

    def pin_memory(self) -> SequenceBatch:
        return map_tensors(Tensor.pin_memory, self)

    @property
    def output_tokens(self) -> Tensor:
        """The flat index of the latest token for each prediction and view, in order. 0 where the view has none."""
        return (self.last_tokens_TGK.flatten() - 1).clamp(min=0)
