"""AdamW for one tensor. The class in `torch.optim` imports the compiler on first use, so this calls its function."""

import torch
from torch import Tensor
from torch.optim.adamw import adamw

BETAS = (0.9, 0.999)
EPSILON = 1e-8


class AdamW:
    """A `DenseOptimizer` for a single process."""

    def __init__(self, weights: Tensor, learning_rate: float, weight_decay: float = 0.0) -> None:
        self.weights = weights
        self.learning_rate = learning_rate
        self.weight_decay = weight_decay
        self.moments = (torch.zeros_like(weights), torch.zeros_like(weights))
        self.step_count = torch.zeros((), device=weights.device)

    def step(self, gradient: Tensor) -> None:
        adamw(
            [self.weights],
            [gradient.contiguous()],
            [self.moments[0]],
            [self.moments[1]],
            [],
            [self.step_count],
            fused=True,
            amsgrad=False,
            beta1=BETAS[0],
            beta2=BETAS[1],
            lr=self.learning_rate,
            weight_decay=self.weight_decay,
            eps=EPSILON,
            maximize=False,
        )

    def get_moments(self) -> tuple[Tensor, Tensor]:
        return self.moments

    def load_state(self, weights: Tensor, moments: tuple[Tensor, Tensor], step: int) -> None:
        for target, source in zip((self.weights, *self.moments), (weights, *moments), strict=True):
            target.copy_(source)
        self.step_count.fill_(step)
