"""ZeRO-3 for a row-sparse table: each worker holds and trains every `world_size`-th row.

An embedding is a weighted sum of rows. Each worker sums its own rows for all workers' ids, and a reduce-scatter adds
the partial sums up, so table rows never travel during a step.
"""

import torch
from scipy import sparse
from torch import Tensor

from distrec.core.distributed import DistributedContext
from distrec.nn.sparse import CsrMatrix
from distrec.training.embedding_optimizer import RowWiseSparseOptimizer


class RowShardedEmbeddingOptimizer(RowWiseSparseOptimizer):
    """`host_ema_weights` is the whole moving average. It stays on the host, and `publish_average` updates it."""

    def __init__(
        self,
        host_ema_weights: Tensor,
        features: sparse.csr_array,
        learning_rate: float,
        weight_decay: float,
        distributed: DistributedContext,
    ) -> None:
        self.host_ema_weights = host_ema_weights
        self.local_rows = slice(distributed.rank, None, distributed.world_size)
        local_weights = host_ema_weights[self.local_rows].contiguous().to(distributed.device, copy=True)
        super().__init__(local_weights, features[:, self.local_rows], learning_rate, weight_decay, distributed)
        self._published_step = 0

    def publish_average(self) -> None:
        if self._published_step != self.step_count:
            self.flush_lazy_updates()
            self._gather_rows(self.ema_weights, self.host_ema_weights)
            self._published_step = self.step_count

    def get_state(self) -> tuple[Tensor, Tensor, Tensor]:
        weights, first_moments, second_moments = super().get_state()
        all_weights = self._gather_rows(weights, torch.empty_like(self.host_ema_weights))
        return all_weights, first_moments, self._gather_rows(second_moments, torch.empty(len(all_weights)))

    def load_state(self, weights: Tensor, moments: tuple[Tensor, Tensor], step: int) -> None:
        self.ema_weights.copy_(self.host_ema_weights[self.local_rows])
        super().load_state(weights[self.local_rows], (moments[0], moments[1][self.local_rows]), step)
        self._published_step = step

    def _embed_ids(self, ids: Tensor) -> Tensor:
        partial_sums = super()._embed_ids(*self._all_gather_padded(ids))
        return self.distributed.reduce_scatter(partial_sums)[: len(ids)]

    def _pool_bags(self, bags: CsrMatrix) -> Tensor:
        fields = self._all_gather_padded(*(field.flatten() for field in bags))
        by_worker = zip(*(field.unflatten(0, (self.distributed.world_size, -1)) for field in fields), strict=True)
        pool_bags = super()._pool_bags
        partial_sums = torch.cat([pool_bags(CsrMatrix(*worker_fields)) for worker_fields in by_worker])
        return self.distributed.reduce_scatter(partial_sums)[: bags.starts.numel()]

    def _to_local_rows(self, rows: Tensor) -> Tensor:
        """Another worker's row becomes one more listing of local row 0."""
        world_size = self.distributed.world_size
        return rows // world_size * (rows % world_size == self.distributed.rank)

    def _gather_rows(self, local: Tensor, output: Tensor) -> Tensor:
        """Copy one worker's rows at a time to the host, so that the device never holds them all."""
        for rank in range(self.distributed.world_size):
            target = output[rank :: self.distributed.world_size]
            source = local.clone() if rank == self.distributed.rank else local.new_zeros(target.shape)
            target.copy_(self.distributed.all_reduce(source))
        return output
