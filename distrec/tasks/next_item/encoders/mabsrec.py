"""MABSRec: one Transformer over each bias view of a history, and a gated fusion of the views' vectors.

Axes: N tokens over all views, T predictions, K views, V items, D hidden size.
"""

from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from distrec.core.devices import to_device
from distrec.core.distributed import DistributedContext
from distrec.data.sequences import SequenceWindows
from distrec.nn.sparse import CsrBuffer
from distrec.nn.transformer import Transformer, create_linear
from distrec.tasks.next_item.batch import SequenceBatch
from distrec.tasks.next_item.bias_partition import POPULAR, VIEW_COUNT, VIEW_NAMES, WHOLE
from distrec.tasks.next_item.collator import WHOLE_VIEW, SequenceCollator
from distrec.tasks.next_item.graph_propagation import build_view_adjacency, propagate_embeddings
from distrec.tasks.next_item.model import ModelConfig
from distrec.tasks.next_item.sequence_encoder import SequenceEncoder
from distrec.tasks.next_item.statistics import ItemStatistics
from distrec.tasks.next_item.view_metrics import summarize_views

VIEW_SETS = {"all": range(VIEW_COUNT), "bias": range(POPULAR, VIEW_COUNT), "whole": WHOLE_VIEW}
# The seven non-empty subsets of the bias views.
_VIEW_SUBSETS = ((1, 0, 0), (0, 1, 0), (0, 0, 1), (1, 1, 0), (1, 0, 1), (0, 1, 1), (1, 1, 1))


class MABSRec(SequenceEncoder):
    def __init__(self, config: ModelConfig) -> None:
        self.reads_all_items = config.graph.kind == "propagate"
        # A refit replaces the adjacency, which a captured graph would go on reading.
        self.supports_cuda_graph = not self.reads_all_items
        super().__init__(config)
        network = config.network
        self.views = VIEW_SETS[network.views]
        self.encoder = Transformer(network)
        has_gates = network.fusion == "gates" and len(self.views) > 1
        self.fusion = ViewFusion(self.views, network.width) if has_gates else None
        if config.graph.kind == "neighbours":
            self.neighbor_gains = nn.Parameter(torch.full((2, network.width), 0.5))

    def set_statistics(self, statistics: ItemStatistics) -> None:
        super().set_statistics(statistics)
        if self.reads_all_items:
            self.adjacency = CsrBuffer(build_view_adjacency(statistics.graph, self.views)).to(self.device)

    def create_collator(self, statistics: ItemStatistics) -> SequenceCollator:
        config, features = self.config, self.item_encoder.table.sparse_features
        return SequenceCollator(config, statistics, self.views, config.graph.kind == "neighbours", features)

    def transform_items(self, items_VD: Tensor) -> tuple[Tensor, Tensor]:
        if not self.reads_all_items:
            return items_VD, items_VD
        return propagate_embeddings(self.adjacency.matrix, items_VD, self.config.graph, self.training), items_VD

    def encode_batch(self, batch: SequenceBatch, inputs_VD: Tensor) -> Tensor:
        views_TKD = self.encode_views(batch, inputs_VD)
        return (self.compute_gates(views_TKD)[:, :, None] * views_TKD).sum(1)

    def encode_views(self, batch: SequenceBatch, inputs_VD: Tensor) -> Tensor:
        """For each prediction, return the hidden state at each view's latest token, or zeros if it has none."""
        rows_RW = batch.item_ids_RW
        if self.reads_all_items:
            rows_RW = rows_RW + (batch.segment_ids_RW - 1) % len(self.views) * self.config.features.item_count
        tokens_ND = self.embed_tokens(batch, inputs_VD, rows_RW)
        pooled = batch.lookup.pooled if batch.lookup else batch.neighbors and batch.neighbors @ inputs_VD
        if pooled is not None:
            tokens_ND = tokens_ND + (pooled.unflatten(0, (-1, 2)) * self.neighbor_gains).sum(1)
        hidden = self.encoder(tokens_ND, batch.segment_ids_RW, batch.positions_RW, batch.output_tokens)
        return (hidden * (batch.last_tokens_TGK.view(-1, 1) > 0)).unflatten(0, (-1, len(self.views)))

    def compute_gates(self, views_TKD: Tensor) -> Tensor:
        return self.fusion(views_TKD) if self.fusion else views_TKD.new_full(views_TKD.shape[:2], 1 / len(self.views))

    def compute_extra_metrics(self, windows: SequenceWindows, distributed: DistributedContext) -> dict[str, Any]:
        return {"views": summarize_views(self, windows, distributed)}

    def compute_score_contributions(self, windows: SequenceWindows, items_BK: np.ndarray) -> dict[str, np.ndarray]:
        contributions = np.zeros((*items_BK.shape, len(self.views)), np.float32)
        if (has_events := windows.lengths > 0).any():
            contributions[has_events] = self.compute_view_contributions(windows[has_events], items_BK[has_events])
        return {VIEW_NAMES[view]: contributions[:, :, index] for index, view in enumerate(self.views)}

    @torch.no_grad()
    def compute_view_contributions(self, windows: SequenceWindows, item_ids: np.ndarray) -> np.ndarray:
        """For each window, item and view, return the view's term in the score over the sum of the terms' sizes."""
        batch = self.collator.collate_queries(windows).to(self.device)
        inputs_VD, outputs_VD = self.transform_items(self.item_encoder())
        views_TKD = self.encode_views(batch, inputs_VD)
        terms_TKD = self.compute_gates(views_TKD)[:, :, None] * views_TKD
        if self.config.network.time:
            terms_TKD = terms_TKD * (1 + self.get_request_modulations(batch)[0][:, None])
        return F.normalize(outputs_VD[to_device(item_ids, self.device)] @ terms_TKD.mT, p=1, dim=2).cpu().numpy()


class ViewFusion(nn.Module):
    """A gate per view, from the seven sums of the bias views, and from the whole view if there is one."""

    subsets: Tensor

    def __init__(self, views: range, hidden_size: int) -> None:
        super().__init__()
        subsets = torch.tensor(_VIEW_SUBSETS, dtype=torch.float32)
        subsets = torch.block_diag(torch.ones(1, 1), subsets) if WHOLE in views else subsets
        self.register_buffer("subsets", subsets, persistent=False)
        self.hidden = create_linear(len(subsets) * hidden_size, hidden_size)
        self.output = create_linear(hidden_size, len(views))

    def forward(self, views_TKD: Tensor) -> Tensor:
        # The sums are linear, so they are folded into the first layer rather than computed for every prediction.
        weight = (self.subsets.T @ self.hidden.weight.unflatten(1, (len(self.subsets), -1))).flatten(1)
        return self.output(F.linear(views_TKD.flatten(1), weight, self.hidden.bias).relu()).sigmoid()
