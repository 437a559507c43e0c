"""A worker of a `torch.distributed` process group, whose dense weights DeepSpeed trains."""

import os
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import cached_property, partial
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn

from distrec.core.distributed import DistributedContext
from distrec.training.adam import BETAS, EPSILON

_MOMENT_KEYS = ("exp_avg", "exp_avg_sq")


class DeepSpeedContext(DistributedContext):
    def __init__(self, device: torch.device, zero_stage: int, is_stop_requested: Callable[[], bool] = bool) -> None:
        super().__init__(device)
        self.rank, self.world_size = dist.get_rank(), dist.get_world_size()
        self.shards_embeddings = zero_stage == 3
        self.optimizer_factory = partial(_ZeroOptimizer, zero_stage=zero_stage, world_size=self.world_size)
        self.is_stop_requested = is_stop_requested

    def all_reduce(self, tensor: Tensor) -> Tensor:
        if self.world_size > 1:
            dist.all_reduce(tensor)
        return tensor

    def all_gather(self, tensor: Tensor) -> Tensor:
        output = tensor.new_empty(self.world_size * len(tensor), *tensor.shape[1:])
        dist.all_gather(list(output.unflatten(0, (self.world_size, -1))), tensor.contiguous())
        return output

    def reduce_scatter(self, tensor: Tensor) -> Tensor:
        output = tensor.new_empty(len(tensor) // self.world_size, *tensor.shape[1:])
        dist.reduce_scatter(output, list(tensor.unflatten(0, (self.world_size, -1))))
        return output

    def all_reduce_max_on_host(self, values: list[int]) -> list[int]:
        if self.world_size == 1:
            return values
        tensor = torch.tensor(values)
        dist.all_reduce(tensor, dist.ReduceOp.MAX, self._host_group)
        return tensor.tolist()

    def all_gather_object[Value](self, value: Value) -> list[Value]:
        values: list[Any] = [None] * self.world_size
        dist.all_gather_object(values, value)
        return values

    def defer_stop_requests(self) -> AbstractContextManager[Callable[[], bool]]:
        return nullcontext(self.is_stop_requested)

    @cached_property
    def _host_group(self) -> Any:
        return dist.group.WORLD if dist.get_backend() == "gloo" else dist.new_group(backend="gloo")


class _GradientInput(nn.Module):
    """Passes DeepSpeed a gradient that was computed outside its engine, where a CUDA graph can replay it."""

    def __init__(self, weights: Tensor) -> None:
        super().__init__()
        self.weights = nn.Parameter(weights)

    def forward(self, gradient: Tensor) -> Tensor:
        return self.weights @ gradient


class _ZeroOptimizer:
    """A `DenseOptimizer`. DeepSpeed reduces the gradient, and partitions the optimizer state by `zero_stage`."""

    def __init__(self, weights: Tensor, learning_rate: float, zero_stage: int, world_size: int) -> None:
        os.environ["DS_ACCELERATOR"] = weights.device.type
        import deepspeed
        import deepspeed.ops
        import deepspeed.utils

        # With no operator known to be compatible, DeepSpeed compiles none. Its shared-memory one takes over a minute.
        deepspeed.ops.__compatible_ops__ = {}
        self.zero_utilities = deepspeed.utils
        self.weights, self.zero_stage, self.world_size = weights, zero_stage, world_size
        module = _GradientInput(self._pad_vector(weights).clone())
        self.parameter = module.weights
        self.adam = torch.optim.AdamW([self.parameter], learning_rate, BETAS, EPSILON, weight_decay=0, fused=True)
        # The default buckets hold 500 million values, and are allocated whatever the model's size.
        bucket_size = self.parameter.numel() + 64 * world_size
        zero_config = {"stage": zero_stage, "reduce_bucket_size": bucket_size, "allgather_bucket_size": bucket_size}
        config = {
            "train_micro_batch_size_per_gpu": 1,
            "gradient_clipping": 0.0,
            "zero_optimization": zero_config | {"stage3_param_persistence_threshold": 0},
            # This timer synchronizes the device at every step.
            "timers": {"throughput": {"enabled": False}},
        }
        self.engine = deepspeed.initialize(model=module, optimizer=self.adam, config=config)[0]

        # Adam allocates its state at the first step, and `load_state` needs it before. A zero gradient changes nothing.
        self.step(torch.zeros_like(weights))
        for state in self.adam.state.values():
            state["step"].zero_()

    def step(self, gradient: Tensor) -> None:
        # DeepSpeed averages the workers' gradients, and their sum is required.
        self.engine.backward(self.engine(self._pad_vector(gradient * self.world_size)))
        self.engine.step()
        is_partitioned = self.zero_stage == 3
        updated = self.zero_utilities.safe_get_full_fp32_param(self.parameter) if is_partitioned else self.parameter
        self.weights.copy_(updated.detach()[: len(self.weights)])

    def get_moments(self) -> tuple[Tensor, Tensor]:
        first, second = (
            self.zero_utilities.safe_get_full_optimizer_state(self.parameter, key)
            if self.zero_stage
            else self.adam.state[self.parameter][key]
            for key in _MOMENT_KEYS
        )
        return first[: len(self.weights)], second[: len(self.weights)]

    @torch.no_grad()
    def load_state(self, weights: Tensor, moments: tuple[Tensor, Tensor], step: int) -> None:
        self.weights.copy_(weights)
        if self.zero_stage < 3:
            self.parameter.copy_(self._pad_vector(weights))
        if self.zero_stage:
            self.zero_utilities.safe_set_full_fp32_param(self.parameter, self._pad_vector(weights))
        for key, moment in zip(_MOMENT_KEYS, map(self._pad_vector, moments), strict=True):
            if self.zero_stage:
                self.zero_utilities.safe_set_full_optimizer_state(self.parameter, moment, key)
            else:
                self.adam.state[self.parameter][key].copy_(moment)
        for state in self.adam.state.values():
            state["step"].fill_(step)

    def _pad_vector(self, vector: Tensor) -> Tensor:
        """ZeRO-3 restores a vector only if its length is a multiple of the worker count."""
        return F.pad(vector, (0, -len(vector) % (2 * self.world_size)))
