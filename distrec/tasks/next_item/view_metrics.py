"""How MABSRec uses its views."""

from typing import TYPE_CHECKING

import numpy as np
import torch

from distrec.core.distributed import DistributedContext
from distrec.data.sequences import SequenceWindows
from distrec.tasks.next_item.bias_partition import VIEW_NAMES

if TYPE_CHECKING:
    from distrec.tasks.next_item.encoders.mabsrec import MABSRec

SAMPLE_SIZE = 2000


@torch.no_grad()
def summarize_views(
    model: MABSRec, windows: SequenceWindows, distributed: DistributedContext
) -> dict[str, dict[str, float]]:
    """For each view, over a sample of histories, return its fraction of their events and its mean gate."""
    windows, view_count = windows[:SAMPLE_SIZE].take_last(model.config.network.window), len(model.views)
    token_counts, gate_sums = np.zeros(view_count), np.zeros(view_count)
    if len(windows):
        batch = model.collator.collate_queries(windows)
        segment_ids = batch.segment_ids_RW.numpy()
        token_counts += np.bincount((segment_ids[segment_ids > 0] - 1) % view_count, minlength=view_count)
        views_TKD = model.encode_views(batch.to(model.device), model.transform_items(model.item_encoder())[0])
        gate_sums += model.compute_gates(views_TKD).sum(0).cpu().numpy()
    local_sums = (token_counts, gate_sums, windows.lengths.sum(), len(windows))
    token_counts, gate_sums, event_count, window_count = (
        np.sum(column, axis=0) for column in zip(*distributed.all_gather_object(local_sums), strict=True)
    )
    return {
        VIEW_NAMES[view]: {"events": float(token_count / event_count), "weight": float(gate_sum / window_count)}
        for view, token_count, gate_sum in zip(model.views, token_counts, gate_sums, strict=True)
    }
