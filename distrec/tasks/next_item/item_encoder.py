"""Item embeddings: an item's own row, plus the rows of its categories, brand and title words."""

import numpy as np
import torch
from scipy import sparse
from torch import Tensor, nn

from distrec.config.next_item import NetworkConfig
from distrec.nn.embedding import EmbeddingLookup, EmbeddingTable
from distrec.nn.sparse import CsrBuffer
from distrec.tasks.next_item.item_features import ItemFeatures, compute_tf_idf, divide_rows

# With `network.sparse=auto`, the smallest catalog whose table is row-sparse.
MIN_SPARSE_ITEM_COUNT = 40_000


class ItemEncoder(nn.Module):
    def __init__(self, features: ItemFeatures, config: NetworkConfig, allows_sparse: bool = True) -> None:
        super().__init__()
        self.item_count = features.item_count
        blocks = [sparse.eye_array(self.item_count, dtype=np.float32)]
        if config.categories:
            attributes = features.get_attribute_matrix()
            blocks.append(divide_rows(attributes, attributes.sum(axis=1)))
        if config.titles:
            blocks.append(compute_tf_idf(features.words) * np.float32(0.5))
        matrix = sparse.hstack(blocks, format="csr")
        self.feature_matrix = CsrBuffer(matrix)
        is_sparse = allows_sparse and (
            self.item_count >= MIN_SPARSE_ITEM_COUNT if config.sparse == "auto" else config.sparse
        )
        # One row per item, then one per attribute and word.
        self.table = EmbeddingTable(matrix.shape[1], config.width, sparse_features=matrix if is_sparse else None)

    def set_popularity(self, popularity: np.ndarray) -> None:
        """An item with no events has an untrained row, so at inference it takes the mean row of the rarest tenth."""
        self._new_items = torch.from_numpy(np.flatnonzero(popularity == 0))
        is_rare = (popularity > 0) & (popularity <= np.quantile(popularity[popularity > 0], 0.1))
        self._rare_items = torch.from_numpy(np.flatnonzero(is_rare))

    def forward(self, lookup: EmbeddingLookup | None = None) -> Tensor:
        """Return the embeddings of all items, or of those that the trainer has fetched for `lookup`."""
        if lookup is not None:
            assert lookup.embeddings_UD is not None
            return lookup.embeddings_UD
        rows = self.table.weight
        embeddings = rows if len(rows) == self.item_count else self.feature_matrix.matrix @ rows
        if len(self._new_items) and not self.training:
            new_items, rare_items = self._new_items.to(rows.device), self._rare_items.to(rows.device)
            mean_row = rows.index_select(0, rare_items).mean(0)
            embeddings = embeddings.clone() if embeddings is rows else embeddings
            embeddings.index_add_(0, new_items, mean_row - rows.index_select(0, new_items))
        return embeddings
