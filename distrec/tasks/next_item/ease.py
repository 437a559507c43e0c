"""EASE (Steck, 2019): a ridge regression of each item on the others. Axes: P profiles, B requests, H modeled items."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from scipy import sparse
from torch import Tensor

from distrec.core.arrays import NamedArrays, lengths_to_offsets
from distrec.core.devices import to_device
from distrec.core.jit import jit


@dataclass(frozen=True)
class EaseWeights:
    """`weights_HH[i, j]`, in float16, is what the item `items_H[i]` adds to the score of `items_H[j]`."""

    items_H: np.ndarray
    weights_HH: np.ndarray

    @classmethod
    def from_gram_matrix(cls, items_H: np.ndarray, gram_HH: np.ndarray, penalty: float) -> EaseWeights:
        """Solve the regression. Reads the lower triangle of `gram_HH`, and overwrites it."""
        gram = torch.from_numpy(gram_HH)
        gram.diagonal().add_(penalty)
        # In float32, the thread count changes some of the rounded weights.
        precision_HH = torch.cholesky_inverse(torch.linalg.cholesky(gram.double()))
        weights_HH = precision_HH.div_(-precision_HH.diagonal()).fill_diagonal_(0)
        return cls(items_H, weights_HH.half().contiguous().numpy())

    @classmethod
    def from_arrays(cls, arrays: NamedArrays) -> EaseWeights | None:
        return cls(arrays["items"], arrays["weights"]) if arrays else None

    def to_arrays(self) -> NamedArrays:
        return {"items": self.items_H, "weights": self.weights_HH}


class Profiles(NamedTuple):
    """One set of weighted items per request, as a jagged array. It is cheaper to build than a SciPy matrix."""

    lengths: np.ndarray
    items: np.ndarray
    weights: np.ndarray

    @classmethod
    def from_csr(cls, matrix: sparse.csr_array, exponent: float) -> Profiles:
        """The rows of `matrix`, with its values raised to `exponent`."""
        return cls(np.diff(matrix.indptr), matrix.indices, matrix.data**exponent)


class EaseScorer:
    """Multiplies sparse profiles by `EaseWeights` on a device."""

    def __init__(self, ease: EaseWeights, item_count: int, device: torch.device) -> None:
        self.device = device
        self.columns = np.full(item_count, -1, np.int32)
        self.columns[ease.items_H] = np.arange(len(ease.items_H))
        self.items_H, self.weights_HH, self.columns_V = (
            to_device(array, device) for array in (ease.items_H, ease.weights_HH, self.columns)
        )

    def score_profiles(self, profiles: Sequence[Profiles]) -> Tensor:
        """The float32 scores of the modeled items, with the axes (element of `profiles`, request, item)."""
        lengths, items, weights = map(np.concatenate, zip(*profiles, strict=True))
        columns = self.columns[items]
        is_modeled = columns >= 0
        offsets = lengths_to_offsets(is_modeled)[lengths_to_offsets(lengths)[:-1]].astype(np.int32)
        columns_N, offsets_B, weights_N = (
            to_device(array, self.device)
            for array in (columns[is_modeled], offsets, weights[is_modeled].astype(np.float16))
        )
        scores = F.embedding_bag(columns_N, self.weights_HH, offsets_B, mode="sum", per_sample_weights=weights_N)
        return scores.float().unflatten(0, (len(profiles), -1))

    def gather_scores(self, scores_PBH: Tensor, items_BC: Tensor) -> Tensor:
        """The scores of catalog items: 0 for one that is not modeled."""
        columns_BC = self.columns_V[items_BC].long()
        return scores_PBH.gather(2, columns_BC.clamp(min=0).expand(len(scores_PBH), -1, -1)) * (columns_BC >= 0)


@jit
def accumulate_gram_matrix(offsets: np.ndarray, columns: np.ndarray, gram: np.ndarray) -> None:
    """Add the lower triangle of `X.T @ X` to `gram`, for a binary CSR matrix `X` with sorted `columns`."""
    for row in range(len(offsets) - 1):
        for first in range(offsets[row], offsets[row + 1]):
            gram_row = gram[columns[first]]
            for second in range(offsets[row], first + 1):
                gram_row[columns[second]] += 1
