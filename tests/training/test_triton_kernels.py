"""The GPU's sparse kernels, compiled for an H100, and run by Triton's interpreter against the CPU's."""

import os
import subprocess
import sys

import numpy as np
import pytest
import torch
import triton
from scipy import sparse
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from distrec.nn import sparse_cpu, sparse_cuda
from distrec.nn.sparse import CsrMatrix


def compare_kernels(dim):
    torch.manual_seed(0)
    matrix = sparse.random_array((4, 20), density=0.5, format="csr", dtype=np.float32, rng=0)
    matrix = CsrMatrix.from_scipy(sparse.vstack([matrix, sparse.csr_array((1, 20), dtype=np.float32)], format="csr"))
    table, gradient, mapping = torch.randn(20, dim), torch.randn(5, dim), torch.randint(20, (20,), dtype=torch.int32)
    results = []
    for kernels in (sparse_cuda, sparse_cpu):
        gathered, scattered, mapped = torch.full((5, dim), torch.nan), table.clone(), table.clone()
        kernels.gather_rows(gathered, table, *matrix)
        kernels.scatter_rows(scattered, gradient, *matrix, None)
        kernels.scatter_rows(mapped, gradient, *matrix, mapping)
        results.append((gathered, scattered, mapped))
    torch.testing.assert_close(*results)


def test_triton_kernels_match_the_cpu_kernels():
    # Triton reads the variable when it is imported, so this needs a new process.
    environment = os.environ | {"TRITON_INTERPRET": "1"}
    result = subprocess.run([sys.executable, __file__], env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr


@pytest.mark.parametrize(
    ("kernel", "output_rows_type"), [("_gather_kernel", None), ("_scatter_kernel", "*i32"), ("_scatter_kernel", None)]
)
def test_triton_kernels_compile_for_an_h100(kernel, output_rows_type):
    kernel = getattr(sparse_cuda, kernel)
    types = {
        "output": "*fp32",
        "dense": "*fp32",
        "starts": "*i64",
        "ends": "*i64",
        "indices": "*i32",
        "values": "*fp32",
    }
    types |= {"output_rows": output_rows_type, "dim": "i32"}
    signature = {name: types.get(name) or "constexpr" for name in kernel.arg_names}
    constants = {name: sparse_cuda.BLOCK_SIZES.get(name) for name, kind in signature.items() if kind == "constexpr"}
    source = ASTSource(kernel, signature, constants)
    assert triton.compile(source, GPUTarget("cuda", 90, 32), sparse_cuda.COMPILE_OPTIONS).asm["cubin"]


if __name__ == "__main__":
    compare_kernels(5)
    compare_kernels(130)
