"""Device selection, the compute dtype, and nested tuples of tensors."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from distrec.core.errors import InputError


def choose_device(requested: str) -> torch.device:
    """Resolve the `device` setting: `auto`, `cpu` or `cuda`."""
    if requested == "cuda" and not torch.cuda.is_available():
        raise InputError("device=cuda, but PyTorch finds no GPU; `distrec doctor` says more")
    return torch.device("cuda" if requested != "cpu" and torch.cuda.is_available() else "cpu")


def get_compute_dtype(device: torch.device, precision: str) -> torch.dtype:
    """Return bfloat16 if `precision` is `auto` and `device` multiplies it faster than float32."""
    if precision != "auto":
        return torch.float32
    if device.type == "cpu":
        has_feature = torch.cpu.get_capabilities().get
        # Only AMD has SSE4a. Intel's AVX-512 multiplies bf16 more slowly than float32.
        is_faster = has_feature("amx_bf16") or (has_feature("avx512_bf16") and has_feature("sse4a"))
    else:
        is_faster = device.type != "cuda" or torch.cuda.get_device_capability(device) >= (8, 0)
    return torch.bfloat16 if is_faster else torch.float32


def iter_tensors(tree: Any) -> Iterator[Tensor]:
    """Yield the tensors of nested tuples, depth first."""
    if isinstance(tree, Tensor):
        yield tree
    elif isinstance(tree, tuple):
        for child in tree:
            yield from iter_tensors(child)


def map_tensors(function: Callable[[Tensor], Any], tree: Any) -> Any:
    """Apply `function` to the tensors of nested tuples, in the order of `iter_tensors`. Other leaves are kept."""
    if isinstance(tree, tuple):
        return tuple.__new__(type(tree), [map_tensors(function, child) for child in tree])
    return function(tree) if isinstance(tree, Tensor) else tree


def to_device(data: Any, device: torch.device) -> Any:
    """Copy an array, a tensor or nested tuples of tensors to `device`, without a host sync."""
    tree = torch.from_numpy(data) if isinstance(data, np.ndarray) else data
    return map_tensors(lambda tensor: tensor.to(device, non_blocking=True), tree)
