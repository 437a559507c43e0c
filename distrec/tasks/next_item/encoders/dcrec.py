"""DCRec (Yang et al., WWW 2023): contrast between the sequence and two item graphs, weighted by conformity.

Axes: T predictions, B windows, V items, D hidden size.
"""

from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from scipy import sparse
from torch import Tensor, nn

from distrec.data.sequences import SequenceWindows
from distrec.nn.contrastive_loss import compute_info_nce
from distrec.nn.sparse import CsrBuffer, CsrMatrix
from distrec.tasks.next_item.batch import SequenceBatch
from distrec.tasks.next_item.collator import AuxiliaryCollator
from distrec.tasks.next_item.encoders.sasrec import PostNormSASRec
from distrec.tasks.next_item.graph_propagation import normalize_adjacency, propagate_embeddings
from distrec.tasks.next_item.item_features import divide_rows
from distrec.tasks.next_item.model import ModelConfig
from distrec.tasks.next_item.statistics import ItemStatistics

CO_INTERACTION_EDGES = 4
CONFORMITY_MEAN, CONFORMITY_STD = 0.4, 0.1
CONTRASTIVE_WEIGHT, DIVERGENCE_WEIGHT = 1e-2, 1e-2


class ConformityInputs(NamedTuple):
    """One prediction per window, and the transition graph split into the batch's own edges and all others."""

    queries: SequenceBatch
    other_adjacency: CsrMatrix
    # For each window's last item, the mean over its neighbors by either kind of edge.
    own_neighbors: CsrMatrix
    other_neighbors: CsrMatrix


class DCRec(PostNormSASRec):
    reads_all_items = True

    def __init__(self, config: ModelConfig) -> None:
        super().__init__(config)
        hidden_size = config.network.width
        self.graph_norm = nn.LayerNorm(hidden_size)
        self.attention = nn.Sequential(
            nn.Linear(hidden_size, hidden_size, bias=False), nn.Linear(hidden_size, 1, bias=False)
        )

    def set_statistics(self, statistics: ItemStatistics) -> None:
        super().set_statistics(statistics)
        graph = statistics.graph
        adjacent, shared = graph.to_csr(graph.adjacent_counts), graph.to_csr(graph.user_counts, CO_INTERACTION_EDGES)
        self.transitions = sparse.csr_array(adjacent + adjacent.T)
        both_graphs = sparse.block_diag([self.transitions, shared.maximum(shared.T)], format="csr")
        self.adjacency = CsrBuffer(normalize_adjacency(both_graphs)).to(self.device)

    def transform_items(self, items_VD: Tensor) -> tuple[Tensor, Tensor]:
        """The inputs are the items, and then their smoothed forms on the transition and co-interaction graphs."""
        return torch.cat([items_VD, self._propagate_layers(self.adjacency.matrix, items_VD)]), items_VD

    def encode_batch(self, batch: SequenceBatch, inputs_VD: Tensor) -> Tensor:
        views_3TD = self._encode_views(batch, inputs_VD)
        return (self.attention(views_3TD).softmax(0) * views_3TD).sum(0)

    def create_auxiliary_collator(self, windows: SequenceWindows) -> AuxiliaryCollator:
        return self._collate_conformity

    def compute_auxiliary_loss(self, batch: SequenceBatch, inputs_VD: Tensor) -> Tensor:
        inputs: ConformityInputs = batch.auxiliary
        sequence_BD, transition_BD, shared_BD = F.normalize(self._encode_views(inputs.queries, inputs_VD), dim=2)
        conformity_B = self._compute_conformity(inputs, inputs_VD, transition_BD, shared_BD)
        contrast_B = conformity_B * compute_info_nce(sequence_BD, transition_BD)
        contrast_B = contrast_B + (1 - conformity_B) * compute_info_nce(transition_BD, shared_BD)
        prior_B = (torch.randn_like(conformity_B) * CONFORMITY_STD + CONFORMITY_MEAN).sort().values
        divergence = F.kl_div(conformity_B.sort().values.log_softmax(0), prior_B.softmax(0), reduction="sum")
        return CONTRASTIVE_WEIGHT * contrast_B.mean() + DIVERGENCE_WEIGHT * divergence

    def _encode_views(self, batch: SequenceBatch, inputs_VD: Tensor) -> Tensor:
        last_items_T = batch.item_ids_RW.flatten()[batch.output_tokens]
        graphs_2TD = self.graph_norm(inputs_VD.unflatten(0, (3, -1))[1:].index_select(1, last_items_T))
        return torch.cat([super().encode_batch(batch, inputs_VD)[None], graphs_2TD])

    def _propagate_layers(self, adjacency: CsrMatrix, items_VD: Tensor) -> Tensor:
        return propagate_embeddings(adjacency, items_VD, self.config.graph, self.training)

    def _compute_conformity(
        self, inputs: ConformityInputs, inputs_VD: Tensor, transition_BD: Tensor, shared_BD: Tensor
    ) -> Tensor:
        """Return how far each window's last item agrees with other users, by the paper's three measures."""
        items_VD, smoothed_VD, _ = inputs_VD.chunk(3)
        last_items_B = inputs.queries.item_ids_RW.flatten()[inputs.queries.output_tokens]
        without_own_BD = self.graph_norm(self._propagate_layers(inputs.other_adjacency, items_VD)[last_items_B])
        neighbors = (inputs.own_neighbors @ smoothed_VD, inputs.other_neighbors @ smoothed_VD)
        pairs = ((transition_BD, without_own_BD), neighbors, (transition_BD, shared_BD))
        agreement_B = torch.stack([F.cosine_similarity(*pair) for pair in pairs]).mean(0).sigmoid()
        shifted_B = agreement_B - agreement_B.min() + 1e-6
        return (shifted_B * CONFORMITY_MEAN / shifted_B.mean()).clamp(max=1)

    def _collate_conformity(
        self, _batch: SequenceBatch, windows: SequenceWindows, _rng: np.random.Generator
    ) -> ConformityInputs:
        items, steps = windows.item_ids, np.flatnonzero(np.diff(windows.window_indices) == 0)
        own = sparse.csr_array((np.ones(len(steps), "f4"), (items[steps], items[steps + 1])), self.transitions.shape)
        own = sparse.csr_array(own + own.T)
        others = sparse.csr_array((self.transitions - own).maximum(0))
        last_items = windows.sequences.item_ids[windows.ends - 1]
        means = (divide_rows(rows, rows.sum(axis=1) + 1e-6) for rows in (own[last_items], others[last_items]))
        matrices = map(CsrMatrix.from_scipy, (normalize_adjacency(others), *means))
        return ConformityInputs(self.collator.collate_queries(windows), *matrices)
