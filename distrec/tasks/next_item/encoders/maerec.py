"""MAERec (Ye et al., SIGIR 2023): item embeddings from a graph autoencoder that learns which transition paths to mask.

Axes: V items, E edges, M reconstructed edges, L layers, D hidden size.
"""

import numpy as np
import torch
import torch.nn.functional as F
from scipy import sparse
from torch import Tensor, nn

from distrec.core.distributed import LossOutput
from distrec.nn.sparse import CsrBuffer
from distrec.tasks.next_item.batch import SequenceBatch
from distrec.tasks.next_item.encoders.sasrec import PostNormSASRec
from distrec.tasks.next_item.item_features import divide_rows
from distrec.tasks.next_item.model import ModelConfig
from distrec.tasks.next_item.statistics import ItemStatistics

ANCHOR_COUNT, WALK_DEPTH, WALK_PROBABILITY = 50, 2, 0.5
RECONSTRUCTED_EDGE_COUNT, NEGATIVE_COUNT = 256, 8
RECONSTRUCTION_WEIGHT, MASK_WEIGHT = 0.1, 0.01


class MAERec(PostNormSASRec):
    reads_all_items = True

    def __init__(self, config: ModelConfig) -> None:
        super().__init__(config)
        hidden_size, layer_count = config.network.width, config.graph.layers
        self.decoder = nn.Sequential(
            nn.Linear(layer_count**2 * hidden_size, hidden_size), nn.ReLU(), nn.Linear(hidden_size, 1)
        )
        self._previous_loss: Tensor | float = torch.inf

    def set_statistics(self, statistics: ItemStatistics) -> None:
        super().set_statistics(statistics)
        directed = statistics.graph.to_csr(np.ones_like(statistics.graph.user_counts))
        edges = sparse.csr_array(directed.maximum(directed.T))
        self.edges = CsrBuffer(edges).to(self.device)
        self.neighbor_means = CsrBuffer(divide_rows(directed, directed.sum(axis=1))).to(self.device)
        sources_E = torch.from_numpy(edges.tocoo().row.astype(np.int64))
        self.register_buffer("sources_E", sources_E.to(self.device), persistent=False)

    def transform_items(self, items_VD: Tensor) -> tuple[Tensor, Tensor]:
        smoothed_VD = self._propagate_layers(self.edges.matrix.values, items_VD).sum(1)
        return smoothed_VD, smoothed_VD

    def forward(self, batch: SequenceBatch) -> LossOutput:
        items_VD = self.item_encoder()
        relatedness_V = F.cosine_similarity(items_VD, self.neighbor_means.matrix @ F.normalize(items_VD))
        is_masked_E = self._sample_paths(relatedness_V.detach())
        layers_VLD = self._propagate_layers((~is_masked_E).float(), items_VD)
        smoothed_VD = layers_VLD.sum(1)
        loss, count = self.compute_ranking_loss(batch, smoothed_VD, smoothed_VD)

        # The mask is rewarded while the ranking loss falls.
        mean_loss = loss.detach() / count
        reward, self._previous_loss = torch.where(mean_loss < self._previous_loss, 1.0, 0.2), mean_loss
        auxiliary_loss = -MASK_WEIGHT * reward * relatedness_V.mean()
        if len(is_masked_E):
            auxiliary_loss += RECONSTRUCTION_WEIGHT * self._compute_reconstruction_loss(layers_VLD, is_masked_E)
        return loss + count * auxiliary_loss, count

    def _propagate_layers(self, edge_weights_E: Tensor, items_VD: Tensor) -> Tensor:
        """Apply `D^-1/2 (A + I) D^-1/2` once per layer, and stack the input and the results."""
        edges, layers = self.edges.matrix._replace(values=edge_weights_E), [items_VD]
        scales_V1 = (edges @ torch.ones_like(items_VD[:, :1]) + 1).rsqrt()
        for _ in range(self.config.graph.layers):
            scaled_VD = layers[-1] * scales_V1
            layers.append((edges @ scaled_VD + scaled_VD) * scales_V1)
        return torch.stack(layers, dim=1)

    def _sample_paths(self, relatedness_V: Tensor) -> Tensor:
        """Mark the edges of random walks from anchors, which are sampled by their similarity to their neighbors."""
        sources_E, targets_E = self.get_buffer("sources_E"), self.edges.matrix.indices
        keys_V = relatedness_V.clamp(min=1e-6) / torch.empty_like(relatedness_V).exponential_()
        anchors = keys_V.topk(min(ANCHOR_COUNT, len(keys_V) // 50 + 1)).indices
        visits_V = torch.zeros_like(keys_V).index_fill_(0, anchors, 1)
        for depth in range(1, WALK_DEPTH):
            continues_E = torch.rand(len(sources_E), device=keys_V.device) < WALK_PROBABILITY**depth
            visits_V = visits_V.index_add(0, targets_E, visits_V[sources_E] * continues_E)
        return visits_V[sources_E] + visits_V[targets_E] > 0

    def _compute_reconstruction_loss(self, layers_VLD: Tensor, is_masked_E: Tensor) -> Tensor:
        """Tell the target of each sampled masked edge from random items, by the products of every two layers."""
        device, counts_E = layers_VLD.device, is_masked_E.cumsum(0)
        ranks_M = (torch.rand(RECONSTRUCTED_EDGE_COUNT, device=device) * counts_E[-1]).long()
        edges_M = torch.searchsorted(counts_E, ranks_M, right=True).clamp(max=len(counts_E) - 1)
        negatives = torch.randint(len(layers_VLD), (len(edges_M), NEGATIVE_COUNT), device=device)
        candidates = torch.cat([self.edges.matrix.indices[edges_M, None].long(), negatives], dim=1)
        sources, targets = layers_VLD[self.get_buffer("sources_E")[edges_M], 1:], layers_VLD[candidates, 1:]
        logits = self.decoder((sources[:, None, :, None] * targets[:, :, None]).flatten(2))[:, :, 0]
        return -logits.log_softmax(1)[:, 0].mean() * (counts_E[-1] > 0)
