"""The optimizers of embedding tables. Each holds the live weights, and maintains the table's moving average.

A row-sparse step touches only the rows that were read, although decay and averaging apply to all. What happens to
every row alike is kept in a few scalars, which `flush_lazy_updates` folds into the tensors:

    live weights = weight_scale * weights
    moving average = ema_scale * ema_weights + ema_live_scale * weights
    second moment = moment_scale * second_moments

It has no momentum: Adam would spread a row's update over the following steps, in which the row is not read. The
entries of a row share one second moment.
"""

import torch
import torch.nn.functional as F
from scipy import sparse
from torch import Tensor

from distrec.core.distributed import DistributedContext
from distrec.nn.embedding import EmbeddingLookup
from distrec.nn.sparse import CsrMatrix
from distrec.training.adam import BETAS, EPSILON, AdamW

# Updates are divided by the scalars, so those must stay well within the range of float32.
MIN_SCALE = 1e-15


class DenseEmbeddingOptimizer(AdamW):
    def __init__(
        self, ema_weights: Tensor, learning_rate: float, weight_decay: float, distributed: DistributedContext
    ) -> None:
        super().__init__(ema_weights.clone(), learning_rate, weight_decay)
        self.ema_weights, self.distributed = ema_weights, distributed

    def update_table(self, gradient: Tensor, ema_rate: float) -> None:
        self.step(self.distributed.all_reduce(gradient.contiguous()))
        self.ema_weights.lerp_(self.weights, ema_rate)

    def get_state(self) -> tuple[Tensor, Tensor, Tensor]:
        """Return the weights and the first and second moments."""
        return self.weights, *self.moments


class RowWiseSparseOptimizer:
    """Every worker holds the whole table, and applies all workers' gradients.

    Args:
        ema_weights: The moving average, on the device. The live weights start as a copy.
        features: For each id, its weights over the rows.
    """

    weight_scale: float
    ema_scale: float
    ema_live_scale: float
    moment_scale: float

    def __init__(
        self,
        ema_weights: Tensor,
        features: sparse.csr_array,
        learning_rate: float,
        weight_decay: float,
        distributed: DistributedContext,
    ) -> None:
        self.ema_weights = ema_weights
        self.weights = ema_weights.clone()
        self.second_moments = ema_weights.new_zeros(len(ema_weights))
        self.features = CsrMatrix.from_scipy(features).to(ema_weights.device)
        self.learning_rate, self.weight_decay, self.distributed = learning_rate, weight_decay, distributed
        self.step_count = 0
        # For each row of a step, the index at which its gradient is summed.
        self._gradient_indices = ema_weights.new_zeros(len(ema_weights), dtype=torch.int32)
        self._reset_scales()

    def fetch_embeddings(self, lookup: EmbeddingLookup) -> EmbeddingLookup:
        """Fill in the live embeddings of `lookup`."""
        pooled = None if lookup.bags is None else self._pool_bags(lookup.bags).mul_(self.weight_scale)
        return lookup._replace(embeddings_UD=self._embed_ids(lookup.ids_U).mul_(self.weight_scale), pooled=pooled)

    def update_table(self, lookup: EmbeddingLookup, gradient_UD: Tensor, ema_rate: float) -> None:
        """Apply all workers' gradients with respect to `lookup.embeddings_UD`."""
        ids_U, rows_Q, gradient_UD = self._all_gather_padded(lookup.ids_U, lookup.rows_Q, gradient_UD)
        rows_Q = self._to_local_rows(rows_Q)
        # Of a row that is listed several times, one entry gets the whole gradient and the others stay 0.
        self._gradient_indices[rows_Q] = torch.arange(len(rows_Q), dtype=torch.int32, device=rows_Q.device)
        gradient_QD = self.features.select_rows(ids_U).add_transposed_product(
            gradient_UD, gradient_UD.new_zeros(len(rows_Q), gradient_UD.shape[1]), self._gradient_indices
        )

        self.step_count += 1
        self.moment_scale *= BETAS[1]
        squared_norms_Q = torch.linalg.vector_norm(gradient_QD, dim=1).square_()
        moment_rate = (1 - BETAS[1]) / self.moment_scale / gradient_QD.shape[1]
        self.second_moments.index_add_(0, rows_Q, squared_norms_Q, alpha=moment_rate)
        bias_correction = self.moment_scale / (1 - BETAS[1] ** self.step_count)
        denominators_Q = self.second_moments.index_select(0, rows_Q).mul_(bias_correction).sqrt_().add_(EPSILON)

        self.weight_scale *= 1 - self.learning_rate * self.weight_decay
        # Row q of this matrix adds its gradient to one table row. An entry with no gradient is an empty row.
        starts_Q = torch.arange(len(rows_Q), device=rows_Q.device)
        step_sizes_Q = -self.learning_rate / self.weight_scale / denominators_Q
        update = CsrMatrix(starts_Q, starts_Q + (squared_norms_Q != 0), rows_Q.int(), step_sizes_Q)
        update.add_transposed_product(gradient_QD, self.weights)
        # The contribution of earlier steps to the average must not include this update. It is 0 without averaging.
        if self.ema_scale:
            correction = update._replace(values=step_sizes_Q * (-self.ema_live_scale / self.ema_scale))
            correction.add_transposed_product(gradient_QD, self.ema_weights)
        self.ema_scale *= 1 - ema_rate
        self.ema_live_scale = (1 - ema_rate) * self.ema_live_scale + ema_rate * self.weight_scale
        if min(self.ema_scale or 1, self.weight_scale, self.moment_scale) < MIN_SCALE:
            self.flush_lazy_updates()

    def flush_lazy_updates(self) -> None:
        if self.moment_scale < 1:
            self.ema_weights.mul_(self.ema_scale).add_(self.weights, alpha=self.ema_live_scale)
            self.weights.mul_(self.weight_scale)
            self.second_moments.mul_(self.moment_scale)
            self._reset_scales()

    def publish_average(self) -> None:
        """Bring the table's own `weight` up to date."""
        self.flush_lazy_updates()

    def get_state(self) -> tuple[Tensor, Tensor, Tensor]:
        """Return the weights and the first and second moments. There are no first moments, so those are empty."""
        self.publish_average()
        return self.weights, self.second_moments.new_zeros(0), self.second_moments

    def load_state(self, weights: Tensor, moments: tuple[Tensor, Tensor], step: int) -> None:
        """The table's own `weight` has been loaded already."""
        self._reset_scales()
        self.weights.copy_(weights)
        self.second_moments.copy_(moments[1])
        self.step_count = step

    def _reset_scales(self) -> None:
        self.weight_scale, self.ema_scale, self.ema_live_scale, self.moment_scale = 1.0, 1.0, 0.0, 1.0

    def _embed_ids(self, ids: Tensor) -> Tensor:
        return self.features.select_rows(ids) @ self.weights

    def _pool_bags(self, bags: CsrMatrix) -> Tensor:
        # A CPU gains from embedding each id once. On a GPU, `unique` would be a host sync.
        if bags.indices.is_cpu:
            ids, inverse = bags.indices.unique(return_inverse=True)
        else:
            ids, inverse = bags.indices, torch.arange(len(bags.indices), device=bags.indices.device)
        return bags._replace(indices=inverse.int()) @ (self.features.select_rows(ids) @ self.weights)

    def _to_local_rows(self, rows: Tensor) -> Tensor:
        return rows

    def _all_gather_padded(self, *tensors: Tensor) -> list[Tensor]:
        """Pad each first axis with zeros to its longest over the workers, and concatenate the workers' tensors."""
        if self.distributed.world_size == 1:
            return list(tensors)
        lengths = self.distributed.all_reduce_max_on_host([len(tensor) for tensor in tensors])
        return [
            self.distributed.all_gather(F.pad(tensor, (0, 0) * (tensor.ndim - 1) + (0, length - len(tensor))))
            for tensor, length in zip(tensors, lengths, strict=True)
        ]
