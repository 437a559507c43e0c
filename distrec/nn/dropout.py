"""Dropout that draws one random byte per value on a CPU, where PyTorch's own takes most of a step."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn


class Dropout(nn.Module):
    """`probability` is rounded to a multiple of 1/256."""

    def __init__(self, probability: float) -> None:
        super().__init__()
        self.threshold = round(probability * 256)

    @property
    def active_probability(self) -> float:
        return self.threshold / 256 if self.training else 0.0

    def forward(self, values: Tensor) -> Tensor:
        if not self.active_probability:
            return values
        if not values.is_cpu:
            return F.dropout(values, self.active_probability)
        words = torch.empty(values.numel() // 8 + 1, dtype=torch.int64).random_(-(2**63), None)
        random_bytes = words.view(torch.uint8)[: values.numel()].view(values.shape).to(values.dtype)
        return values * random_bytes.ge_(self.threshold).mul_(256 / (256 - self.threshold))
