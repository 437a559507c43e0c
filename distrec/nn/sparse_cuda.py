"""The Triton kernels of `sparse.py`. A program handles one sparse row and one block of dense columns."""

# Triton reads a kernel's annotations, and accepts only `tl.constexpr`.
# ruff: noqa: ANN001, ANN202
# mypy: allow-untyped-defs

import torch
import triton
import triton.language as tl
from torch import Tensor

BLOCK_SIZES = {"ENTRIES": 8, "COLUMNS": 128}
COMPILE_OPTIONS = {"num_warps": 2, "enable_fp_fusion": True}


def gather_rows(output: Tensor, dense: Tensor, starts: Tensor, *matrix: Tensor) -> None:
    _launch_kernel(_gather_kernel, output, dense, starts, *matrix)


def scatter_rows(output: Tensor, dense: Tensor, starts: Tensor, *matrix_and_output_rows: Tensor | None) -> None:
    _launch_kernel(_scatter_kernel, output, dense, starts, *matrix_and_output_rows)


def _launch_kernel(kernel: triton.JITFunction, output: Tensor, dense: Tensor, starts: Tensor, *rest: Tensor | None):
    if len(starts):
        grid = (len(starts), triton.cdiv(dense.shape[1], BLOCK_SIZES["COLUMNS"]))
        # Triton launches on the thread's current device, which in a new thread is the first.
        with torch.cuda.device_of(output):
            kernel[grid](output, dense, starts, *rest, dense.shape[1], **BLOCK_SIZES, **COMPILE_OPTIONS)


@triton.jit
def _gather_kernel(output, dense, starts, ends, indices, values, dim, ENTRIES: tl.constexpr, COLUMNS: tl.constexpr):
    row = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    first, end = tl.load(starts + row), tl.load(ends + row)
    total = tl.zeros((ENTRIES, COLUMNS), tl.float32)
    while first < end:
        entries = first + tl.arange(0, ENTRIES)
        sources = tl.load(indices + entries, entries < end, other=0).to(tl.int64)
        mask = (entries < end)[:, None] & (columns < dim)[None, :]
        block = tl.load(dense + sources[:, None] * dim + columns[None, :], mask, other=0.0)
        total += block * tl.load(values + entries, entries < end, other=0.0)[:, None]
        first += ENTRIES
    tl.store(output + row * dim + columns, tl.sum(total, 0), columns < dim)


@triton.jit
def _scatter_kernel(
    output, dense, starts, ends, indices, values, output_rows, dim, ENTRIES: tl.constexpr, COLUMNS: tl.constexpr
):
    row = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    first, end = tl.load(starts + row), tl.load(ends + row)
    source = tl.load(dense + row * dim + columns, columns < dim, other=0.0)
    while first < end:
        entries = first + tl.arange(0, ENTRIES)
        targets = tl.load(indices + entries, entries < end, other=0)
        if output_rows is not None:
            targets = tl.load(output_rows + targets, entries < end, other=0)
        terms = tl.load(values + entries, entries < end, other=0.0)[:, None] * source[None, :]
        mask = (entries < end)[:, None] & (columns < dim)[None, :]
        tl.atomic_add(output + targets.to(tl.int64)[:, None] * dim + columns[None, :], terms, mask, sem="relaxed")
        first += ENTRIES
