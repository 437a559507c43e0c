"""The contrastive loss of the self-supervised baselines. Axes: B pairs, D embedding dimension."""

import torch
import torch.nn.functional as F
from torch import Tensor


def compute_info_nce(first_BD: Tensor, second_BD: Tensor) -> Tensor:
    """Return the symmetric InfoNCE loss of each pair, with all other vectors as negatives."""
    vectors = torch.cat([first_BD, second_BD])
    positives = torch.arange(len(vectors), device=vectors.device).roll(len(first_BD))
    logits = (vectors @ vectors.T).fill_diagonal_(-torch.inf)
    return F.cross_entropy(logits, positives, reduction="none").view(2, -1).mean(0)
