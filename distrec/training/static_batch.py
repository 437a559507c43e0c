"""Batches with fixed shapes, for CUDA graphs.

A batch is nested tuples of tensors. The first axis of each is padded with zeros to a capacity, and the model must
compute the same result with the padding as without. Axes of equal length get equal capacities.
"""

import math
import threading
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from distrec.core.devices import iter_tensors, map_tensors

# Capacity beyond the longest axis so far, so that a few graphs serve a whole run.
HEADROOM = 1.15
BYTE_ALIGNMENT = 256


@dataclass(frozen=True, eq=False)
class BatchLayout:
    """The shape, dtype and byte offset of each tensor in a flat buffer. `template` gives the nesting."""

    template: Any
    shapes: list[tuple[int, ...]]
    dtypes: list[torch.dtype]
    offsets: list[int]

    def create_views(self, buffer: Tensor) -> Any:
        """Return the batch whose tensors are views of `buffer`."""
        views = (
            buffer[offset : offset + math.prod(shape) * dtype.itemsize].view(dtype).view(shape)
            for offset, shape, dtype in zip(self.offsets, self.shapes, self.dtypes, strict=False)
        )
        return map_tensors(lambda _: next(views), self.template)


class StaticBatch(NamedTuple):
    """A padded batch in one buffer, which takes one copy to reach the device."""

    buffer: Tensor
    layout: BatchLayout


class BatchPadder:
    """Pads batches to capacities that grow when one does not fit. Loader threads may share it."""

    def __init__(self, pin_memory: bool) -> None:
        self.pin_memory = pin_memory
        self._layout: BatchLayout | None = None
        self._max_lengths: list[int] = []
        self._lock = threading.Lock()

    def pad_batch(self, batch: Any) -> StaticBatch:
        tensors = list(iter_tensors(batch))
        with self._lock:
            layout = self._update_layout(batch, tensors)
        buffer = torch.empty(layout.offsets[-1], dtype=torch.uint8, pin_memory=self.pin_memory)
        content = buffer.numpy()
        for tensor, start, end in zip(tensors, layout.offsets, layout.offsets[1:], strict=False):
            data = tensor.numpy().reshape(-1).view("u1")
            content[start : start + len(data)] = data
            content[start + len(data) : end] = 0
        return StaticBatch(buffer, layout)

    def _update_layout(self, batch: Any, tensors: list[Tensor]) -> BatchLayout:
        shapes = [tuple(tensor.shape) for tensor in tensors]
        if self._layout and [shape[1:] for shape in shapes] == [shape[1:] for shape in self._layout.shapes]:
            self._max_lengths = [max(shape[0], seen) for shape, seen in zip(shapes, self._max_lengths, strict=True)]
            if all(shape[0] <= padded[0] for shape, padded in zip(shapes, self._layout.shapes, strict=True)):
                return self._layout
        else:
            self._max_lengths = [shape[0] for shape in shapes]
        shapes = [
            (-(-int(length * HEADROOM + 1) // 8) * 8, *shape[1:])
            for length, shape in zip(self._max_lengths, shapes, strict=True)
        ]
        offsets = [0]
        for shape, tensor in zip(shapes, tensors, strict=True):
            offsets.append(offsets[-1] + -(-math.prod(shape) * tensor.itemsize // BYTE_ALIGNMENT) * BYTE_ALIGNMENT)
        self._layout = BatchLayout(batch, shapes, [tensor.dtype for tensor in tensors], offsets)
        return self._layout
