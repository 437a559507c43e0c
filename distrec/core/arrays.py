"""Named arrays as safetensors files."""

import threading
from collections.abc import Mapping

import numpy as np
import safetensors.numpy
from scipy import sparse

from distrec.core import storage

NamedArrays = dict[str, np.ndarray]


def to_bytes(arrays: Mapping[str, np.ndarray]) -> bytes:
    return safetensors.numpy.save({name: np.asarray(array, order="C") for name, array in arrays.items()})


def write_arrays(uri: str, arrays: Mapping[str, np.ndarray]) -> None:
    storage.write_bytes(uri, to_bytes(arrays))


def read_arrays(uri: str) -> NamedArrays:
    return safetensors.numpy.load(storage.read_bytes(uri))


def mmap_arrays(path: str) -> NamedArrays:
    """Memory-map the arrays of a local file. This uses the PyTorch loader, because the NumPy loader copies."""
    from safetensors.torch import load_file

    return {name: tensor.numpy() for name, tensor in load_file(path).items()}


def add_prefix(prefix: str, arrays: Mapping[str, np.ndarray]) -> NamedArrays:
    return {f"{prefix}.{name}": array for name, array in arrays.items()}


def select_prefix(prefix: str, arrays: Mapping[str, np.ndarray]) -> NamedArrays:
    return {name.removeprefix(f"{prefix}."): array for name, array in arrays.items() if name.startswith(f"{prefix}.")}


def from_matrix(matrix: sparse.csr_array) -> NamedArrays:
    return {"data": matrix.data, "indices": matrix.indices, "indptr": matrix.indptr, "shape": np.array(matrix.shape)}


def to_matrix(arrays: NamedArrays) -> sparse.csr_array:
    return sparse.csr_array((arrays["data"], arrays["indices"], arrays["indptr"]), shape=tuple(arrays["shape"]))


def lengths_to_offsets(lengths: np.ndarray) -> np.ndarray:
    """Return the start offset of each segment of the given `lengths`, followed by the total length."""
    offsets = np.zeros(len(lengths) + 1, np.int64)
    np.cumsum(lengths, out=offsets[1:])
    return offsets


def expand_ranges(starts: np.ndarray, ends: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the concatenated indices of all ranges `[start, end)`, and for each index the index of its range."""
    lengths = ends - starts
    range_indices = np.repeat(np.arange(len(starts)), lengths)
    return np.arange(len(range_indices)) + (starts - lengths_to_offsets(lengths)[:-1])[range_indices], range_indices


class ScratchArrays(threading.local):
    """A zero-filled `array` per thread. Kernels reset the entries that they set, so a call's cost ignores its size."""

    def __init__(self, shape: int | tuple[int, ...], dtype: type) -> None:
        self.array: np.ndarray = np.zeros(shape, dtype)

    def __reduce__(self) -> tuple[type, tuple[object, ...]]:
        return ScratchArrays, (self.array.shape, self.array.dtype)
