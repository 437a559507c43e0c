"""SASRec as it is usually written in PyTorch: padded rows, stock layers, a softmax over all items.

It has the easy optimizations: its data is on the device beforehand, Adam is fused, and padding stays out of the loss.
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn


class PaddedSASRec(nn.Module):
    def __init__(self, items: int, window: int, width: int = 64, blocks: int = 2, dropout: float = 0.5) -> None:
        super().__init__()
        self.items = nn.Embedding(items + 1, width, padding_idx=0)
        self.positions = nn.Parameter(torch.zeros(window, width))
        self.dropout = nn.Dropout(dropout)
        layer = nn.TransformerEncoderLayer(width, 1, width, dropout, batch_first=True, norm_first=True)
        self.encoder = nn.TransformerEncoder(layer, blocks, nn.LayerNorm(width), enable_nested_tensor=False)
        self.register_buffer("mask", nn.Transformer.generate_square_subsequent_mask(window))
        nn.init.normal_(self.items.weight, std=0.02)

    def forward(self, rows: Tensor) -> Tensor:
        """Each row holds items from 1, then padding."""
        inputs, labels = rows[:, :-1], rows[:, 1:]
        tokens = self.items(inputs) * self.items.embedding_dim**0.5 + self.positions
        hidden = self.encoder(self.dropout(tokens), self.mask, is_causal=True)
        real = labels > 0
        return F.cross_entropy(hidden[real] @ self.items.weight.T, labels[real])


def train_epoch(model: PaddedSASRec, optimizer: torch.optim.Optimizer, rows: Tensor, step_count: int) -> float:
    for batch in rows[torch.randperm(len(rows), device=rows.device)].tensor_split(step_count):
        loss = model(batch)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    return loss.item()
