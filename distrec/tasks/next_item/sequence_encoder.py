"""The base class of the neural next-item models.

Axes: N tokens, T predictions, C candidates, G groups, V items, D embedding dimension.
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from distrec.core.devices import get_compute_dtype
from distrec.core.distributed import LossOutput
from distrec.data.sequences import SequenceWindows
from distrec.nn.softmax_loss import compute_softmax_loss
from distrec.tasks.next_item.batch import SequenceBatch
from distrec.tasks.next_item.collator import AuxiliaryCollator, SequenceCollator
from distrec.tasks.next_item.item_encoder import ItemEncoder
from distrec.tasks.next_item.model import DotProductScorer, ModelConfig, NextItemModel
from distrec.tasks.next_item.statistics import ItemStatistics
from distrec.tasks.next_item.time_gaps import GAP_BUCKET_COUNT


class SequenceEncoder(NextItemModel):
    """Scores an item by the inner product of its embedding and a query, and trains by softmax cross-entropy.

    A subclass implements `encode_batch`, and may override `compute_auxiliary_loss`. Both take and return tensors only.

    Attributes:
        supports_cuda_graph: Whether a step gives the same result on a zero-padded batch, with no host sync, and
            changes no attribute. If so, it runs as a CUDA graph on a GPU.
        reads_all_items: Whether a step needs the embeddings of all items, which rules out a row-sparse table.
    """

    supports_cuda_graph = True
    reads_all_items = False

    def __init__(self, config: ModelConfig) -> None:
        super().__init__(config)
        hidden_size = config.network.width
        self.item_encoder = ItemEncoder(config.features, config.network, allows_sparse=not self.reads_all_items)
        self.event_type_embeddings = nn.Parameter(torch.zeros(len(config.types.names), hidden_size))
        if config.network.time:
            # An unknown gap has no row and adds nothing, so a bucket that training never saw acts as unknown.
            self.gap_embeddings = nn.Parameter(torch.zeros(GAP_BUCKET_COUNT - 1, hidden_size))
            self.request_modulations = nn.Parameter(torch.zeros(GAP_BUCKET_COUNT - 1, 2 * hidden_size))

    @property
    def device(self) -> torch.device:
        return self.event_type_embeddings.device

    def encode_batch(self, batch: SequenceBatch, inputs_VD: Tensor) -> Tensor:
        """Return a vector per prediction, in the order of `batch.last_tokens_TGK`.

        Args:
            batch: The tokens and the predictions.
            inputs_VD: The embeddings that `batch.item_ids_RW` indexes; see `embed_tokens`.
        """
        raise NotImplementedError

    def compute_auxiliary_loss(self, batch: SequenceBatch, inputs_VD: Tensor) -> Tensor | float:
        """Return a term that is added to the loss of each target. It is called if `batch.auxiliary` is set."""
        return 0.0

    def create_auxiliary_collator(self, windows: SequenceWindows) -> AuxiliaryCollator | None:
        """Return the function that fills `batch.auxiliary` on the loader's threads, for these training windows."""
        return None

    def transform_items(self, items_VD: Tensor) -> tuple[Tensor, Tensor]:
        """Return the embeddings that tokens are read from, and those that queries are scored against."""
        return items_VD, items_VD

    def set_statistics(self, statistics: ItemStatistics) -> None:
        super().set_statistics(statistics)
        self.item_encoder.set_popularity(statistics.popularity.popularity)
        self.collator = self.create_collator(statistics)

    def create_collator(self, statistics: ItemStatistics) -> SequenceCollator:
        return SequenceCollator(self.config, statistics, sparse_features=self.item_encoder.table.sparse_features)

    def forward(self, batch: SequenceBatch) -> LossOutput:
        """Return the summed loss of a training batch, and its number of targets."""
        inputs_VD, outputs_VD = self.transform_items(self.item_encoder(batch.lookup))
        loss, count = self.compute_ranking_loss(batch, inputs_VD, outputs_VD)
        if batch.auxiliary is not None:
            loss = loss + count * self.compute_auxiliary_loss(batch, inputs_VD)
        return loss, count

    def compute_ranking_loss(self, batch: SequenceBatch, inputs_VD: Tensor, outputs_VD: Tensor) -> LossOutput:
        assert batch.targets
        device, candidate_ids_CG = inputs_VD.device, batch.targets.candidate_ids_CG
        dtype = get_compute_dtype(device, self.config.precision)
        uses_autocast = device.type == "cuda" and dtype == torch.bfloat16
        with torch.autocast("cuda" if uses_autocast else "cpu", torch.bfloat16, uses_autocast, cache_enabled=False):
            encoded_TD = self.encode_batch(batch, inputs_VD)
        queries_TGD = self.to_queries(encoded_TD.float(), batch).unflatten(0, batch.request_buckets_TG.shape)
        candidates_CD = self.to_candidates(outputs_VD.index_select(0, candidate_ids_CG.flatten()))
        loss = compute_softmax_loss(
            queries_TGD, candidates_CD.unflatten(0, candidate_ids_CG.shape), batch.targets, dtype
        )
        return loss, (batch.targets.label_weights_TGL[:, :, 0] > 0).sum()

    def embed_tokens(self, batch: SequenceBatch, inputs_VD: Tensor, rows_RW: Tensor | None = None) -> Tensor:
        """Return each token's row of `inputs_VD`, plus the embeddings of its event type and its time gap."""
        tokens_ND = inputs_VD.index_select(0, (batch.item_ids_RW if rows_RW is None else rows_RW).flatten())
        if len(self.event_type_embeddings) > 1:
            tokens_ND = tokens_ND + self.event_type_embeddings.index_select(0, batch.event_types_RW.flatten())
        if self.config.network.time:
            tokens_ND = tokens_ND + _embed_buckets(self.gap_embeddings, batch.gap_buckets_RW)
        return tokens_ND

    def get_request_modulations(self, batch: SequenceBatch) -> tuple[Tensor, ...]:
        """Return the scale, less 1, and the shift that the time of the request applies to each prediction."""
        return _embed_buckets(self.request_modulations, batch.request_buckets_TG).chunk(2, dim=1)

    def to_queries(self, encoded_TD: Tensor, batch: SequenceBatch) -> Tensor:
        """Condition the encoder's output on the time of the request, and scale it for the score."""
        config = self.config.network
        if config.time:
            scales_TD, shifts_TD = self.get_request_modulations(batch)
            encoded_TD = torch.addcmul(encoded_TD + shifts_TD, encoded_TD, scales_TD)
        return F.normalize(encoded_TD) * config.cosine if config.cosine else encoded_TD

    def to_candidates(self, items_VD: Tensor) -> Tensor:
        return items_VD * items_VD.square().sum(1, keepdim=True).rsqrt() if self.config.network.cosine else items_VD

    @torch.no_grad()
    def create_scorer(self) -> DotProductScorer:
        inputs_VD, outputs_VD = self.transform_items(self.item_encoder())

        @torch.no_grad()
        def encode_queries(windows: SequenceWindows) -> Tensor:
            batch = self.collator.collate_queries(windows).to(self.device)
            return self.to_queries(self.encode_batch(batch, inputs_VD), batch)[: len(windows)]

        return DotProductScorer(encode_queries, self.to_candidates(outputs_VD))

    @torch.no_grad()
    def get_normalized_item_embeddings(self) -> Tensor:
        return F.normalize(self.item_encoder())


def _embed_buckets(weights: Tensor, buckets: Tensor) -> Tensor:
    return F.pad(weights, (0, 0, 1, 0)).index_select(0, buckets.flatten())
