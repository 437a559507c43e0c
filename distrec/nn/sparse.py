"""Products of a constant sparse matrix and a dense one, with fixed shapes and no host sync.

The two operators run as Numba kernels on a CPU and as Triton kernels on a GPU.
"""

from typing import Any, NamedTuple

import numpy as np
import torch
from scipy import sparse
from torch import Tensor, nn

from distrec.core.devices import to_device
from distrec.nn import sparse_cpu


class CsrMatrix(NamedTuple):
    """Row r has the entries `starts[r]` to `ends[r]`. Padding any field with zeros only appends empty rows."""

    starts: Tensor
    ends: Tensor
    indices: Tensor
    values: Tensor

    @classmethod
    def from_scipy(cls, matrix: sparse.csr_array) -> CsrMatrix:
        offsets = torch.from_numpy(matrix.indptr.astype(np.int64))
        indices, values = np.ascontiguousarray(matrix.indices, np.int32), np.ascontiguousarray(matrix.data, np.float32)
        return cls(offsets[:-1], offsets[1:], torch.from_numpy(indices), torch.from_numpy(values))

    def to(self, device: torch.device) -> CsrMatrix:
        return to_device(self, device)

    def select_rows(self, rows: Tensor) -> CsrMatrix:
        """Return the given rows. The entries are shared, not copied."""
        return self._replace(starts=self.starts.index_select(0, rows), ends=self.ends.index_select(0, rows))

    def __matmul__(self, dense: Tensor) -> Tensor:
        """Multiply by `dense`, which alone gets a gradient."""
        return _SparseProduct.apply(dense, self)

    def add_transposed_product(self, dense: Tensor, output: Tensor, output_rows: Tensor | None = None) -> Tensor:
        """Add `self.T @ dense` to `output`. With `output_rows`, column c of this matrix adds to `output_rows[c]`."""
        torch.ops.distrec.scatter_rows(output, dense.contiguous(), *self._to_tensors(), output_rows)
        return output

    def _to_tensors(self) -> tuple[Tensor, ...]:
        return self.starts.reshape(-1), self.ends.reshape(-1), self.indices, self.values


class CsrBuffer(nn.Module):
    """A `CsrMatrix` that moves with its module and is not saved with it."""

    def __init__(self, matrix: sparse.csr_array) -> None:
        super().__init__()
        for name, tensor in CsrMatrix.from_scipy(matrix)._asdict().items():
            self.register_buffer(name, tensor, persistent=False)

    @property
    def matrix(self) -> CsrMatrix:
        return CsrMatrix(*(getattr(self, name) for name in CsrMatrix._fields))


class _SparseProduct(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, dense: Tensor, matrix: CsrMatrix) -> Tensor:
        context.matrix, context.shape = matrix, dense.shape
        output = dense.new_empty(matrix.starts.numel(), dense.shape[1])
        torch.ops.distrec.gather_rows(output, dense.contiguous(), *matrix._to_tensors())
        return output

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return context.matrix.add_transposed_product(gradient, gradient.new_zeros(context.shape)), None


def _dispatch_to_triton(name: str) -> Any:
    def launch_kernel(*arguments: Tensor | None) -> None:
        from distrec.nn import sparse_cuda

        getattr(sparse_cuda, name)(*arguments)

    return launch_kernel


# `torch.library.custom_op` would import the compiler at its first call, which takes seconds.
_LIBRARY = torch.library.Library("distrec", "DEF")
_PARAMETERS = "Tensor(a!) output, Tensor dense, Tensor starts, Tensor ends, Tensor indices, Tensor values"
for _name, _extra in (("gather_rows", ""), ("scatter_rows", ", Tensor? output_rows")):
    _LIBRARY.define(f"{_name}({_PARAMETERS}{_extra}) -> ()")
    _LIBRARY.impl(_name, getattr(sparse_cpu, _name), "CPU")
    _LIBRARY.impl(_name, _dispatch_to_triton(_name), "CUDA")
    _LIBRARY.impl(_name, lambda *_: None, "Meta")
