"""Embedding tables. They are kept apart from the dense weights, and have optimizers of their own.

Axes: U distinct ids of a batch, Q their table rows, D embedding dimension.
"""

from typing import NamedTuple

import torch
from scipy import sparse
from torch import Tensor, nn

from distrec.nn.sparse import CsrMatrix


class EmbeddingLookup(NamedTuple):
    """What a batch reads from a row-sparse table. The trainer fetches it, and fills in the last two fields."""

    # The first id is always 0, so that zero padding refers to rows that are in `rows_Q`.
    ids_U: Tensor
    rows_Q: Tensor
    # Weighted sums over ids. They read many times as many rows as the rest of a step, and get no gradient.
    bags: CsrMatrix | None = None
    embeddings_UD: Tensor | None = None
    pooled: Tensor | None = None


class EmbeddingTable(nn.Module):
    """`weight` is the moving average that is scored and saved. Within a step, the trainer substitutes the live rows.

    Args:
        row_count: The number of rows.
        embedding_dim: The size of a row.
        std: The standard deviation of the initial weights.
        sparse_features: Makes the table row-sparse. It maps each id to weights over the rows. A training batch then
            has an `EmbeddingLookup` in its field `lookup`, and the cost of a step does not depend on `row_count`.
    """

    weight: Tensor

    def __init__(
        self, row_count: int, embedding_dim: int, std: float = 0.02, sparse_features: sparse.csr_array | None = None
    ) -> None:
        super().__init__()
        self.register_buffer("weight", torch.empty(row_count, embedding_dim).normal_(std=std))
        self.sparse_features = sparse_features

    def lookup_embeddings(self, rows: Tensor) -> Tensor:
        return self.weight.index_select(0, rows)
