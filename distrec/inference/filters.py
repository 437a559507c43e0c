"""Per-request restrictions and adjustments of item scores. Axes: B queries, V items, N entries."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from scipy import sparse
from torch import Tensor


class ScoreEntries(NamedTuple):
    """Values to add to a matrix of scores, in coordinate format. Entries with the same row and item add up."""

    rows_N: Tensor
    items_N: Tensor
    values_N: Tensor

    @classmethod
    def from_csr(cls, matrix: sparse.csr_array) -> ScoreEntries:
        rows = np.repeat(np.arange(matrix.shape[0], dtype=np.int32), np.diff(matrix.indptr))
        return cls(*map(torch.from_numpy, (rows, matrix.indices, matrix.data.astype(np.float32, copy=False))))

    @classmethod
    def from_exclusions(cls, rows: np.ndarray, items: np.ndarray) -> ScoreEntries:
        return cls(torch.from_numpy(rows), torch.from_numpy(items), torch.full((len(rows),), -torch.inf))

    def to(self, device: torch.device) -> ScoreEntries:
        return ScoreEntries(*(tensor.to(device, non_blocking=True) for tensor in self))

    def add_to(self, scores_BV: Tensor, start: int, item_count: int) -> None:
        """Update `scores_BV`, whose columns are the items from `start` of a catalog of `item_count`."""
        width = scores_BV.shape[1]
        columns_N, values_N = self.items_N, self.values_N
        if width < item_count:
            # Entries outside the chunk add 0, so that no shape depends on the data.
            columns_N = (self.items_N - start).clamp_(0, width - 1)
            values_N = values_N.masked_fill(columns_N + start != self.items_N, 0)
        scores_BV.view(-1).index_add_(0, self.rows_N.long() * width + columns_N, values_N)


def merge_entries(entries: Sequence[ScoreEntries], shape: tuple[int, int]) -> sparse.csr_array:
    """The sum of host `entries`, with one value per row and item."""
    if not entries:
        return sparse.csr_array(shape, dtype=np.float32)
    rows, items, values = (torch.cat(column).numpy() for column in zip(*entries, strict=True))
    return sparse.csr_array((values, (rows.astype(np.int32), items.astype(np.int32))), shape)


@dataclass(frozen=True)
class RetrievalFilters:
    """What a `Retriever` applies to the model's scores before it selects.

    Attributes:
        exclusions: Entries of minus infinity. Excluded items do not count towards the softmax normalizer.
        boosts: Added to the scores for the selection only.
        available_V: Whether each item may be selected. None allows all.
        bias_V: Added to each item's score for the selection only.
    """

    exclusions: tuple[ScoreEntries, ...] = ()
    boosts: tuple[ScoreEntries, ...] = ()
    available_V: Tensor | None = None
    bias_V: Tensor | None = None

    def to(self, device: torch.device) -> RetrievalFilters:
        return RetrievalFilters(
            tuple(entries.to(device) for entries in self.exclusions),
            tuple(entries.to(device) for entries in self.boosts),
            None if self.available_V is None else self.available_V.to(device, non_blocking=True),
            None if self.bias_V is None else self.bias_V.to(device, non_blocking=True),
        )

    def select_rows(self, rows: np.ndarray, shape: tuple[int, int]) -> RetrievalFilters:
        """The host filters of some `rows` of a batch whose scores have `shape`."""
        exclusions, boosts = (
            tuple(ScoreEntries.from_csr(merge_entries([entries], shape)[rows]) for entries in group)
            for group in (self.exclusions, self.boosts)
        )
        return RetrievalFilters(exclusions, boosts, self.available_V, self.bias_V)

    def apply_exclusions(self, scores_BV: Tensor, start: int, item_count: int) -> None:
        for entries in self.exclusions:
            entries.add_to(scores_BV, start, item_count)

    def apply_adjustments(self, scores_BV: Tensor, start: int, item_count: int) -> None:
        """Apply all but the exclusions. The arguments are those of `ScoreEntries.add_to`."""
        for entries in self.boosts:
            entries.add_to(scores_BV, start, item_count)
        chunk = slice(start, start + scores_BV.shape[1])
        if self.bias_V is not None:
            scores_BV += self.bias_V[chunk]
        if self.available_V is not None:
            scores_BV.masked_fill_(~self.available_V[chunk], -torch.inf)
