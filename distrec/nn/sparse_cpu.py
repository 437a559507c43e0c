"""The CPU kernels of `sparse.py`."""

import numpy as np
from torch import Tensor

from distrec.core.jit import jit

_NO_MAPPING = np.zeros(0, np.int32)


def gather_rows(*tensors: Tensor) -> None:
    _gather_rows(*(tensor.detach().numpy() for tensor in tensors))


def scatter_rows(*tensors: Tensor | None) -> None:
    _scatter_rows(*(_NO_MAPPING if tensor is None else tensor.detach().numpy() for tensor in tensors))


@jit
def _gather_rows(
    output: np.ndarray, dense: np.ndarray, starts: np.ndarray, ends: np.ndarray, indices: np.ndarray, values: np.ndarray
) -> None:
    for row in range(len(starts)):
        target = output[row]
        for column in range(len(target)):
            target[column] = 0
        for entry in range(starts[row], ends[row]):
            source, value = dense[indices[entry]], values[entry]
            for column in range(len(target)):
                target[column] += value * source[column]


@jit
def _scatter_rows(
    output: np.ndarray,
    dense: np.ndarray,
    starts: np.ndarray,
    ends: np.ndarray,
    indices: np.ndarray,
    values: np.ndarray,
    output_rows: np.ndarray,
) -> None:
    for row in range(len(starts)):
        source = dense[row]
        for entry in range(starts[row], ends[row]):
            target, value = output[output_rows[indices[entry]] if len(output_rows) else indices[entry]], values[entry]
            for column in range(len(source)):
                target[column] += value * source[column]
