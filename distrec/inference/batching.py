"""Batched inference on a pool of threads."""

from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import cache

import torch
from threadpoolctl import ThreadpoolController

MAX_BATCH_SIZE, GPU_BATCH_SIZE = 128, 1024
MAX_SCORE_COUNT = 32_000_000
# More threads would mostly wait for the interpreter's lock.
MAX_THREAD_COUNT = 8


def get_batch_size(item_count: int) -> int:
    """The batch size at which scores for all of `item_count` items stay within `MAX_SCORE_COUNT`."""
    return max(1, min(MAX_BATCH_SIZE, MAX_SCORE_COUNT // item_count))


def split_batches(row_count: int, batch_size: int) -> list[slice]:
    return [slice(start, min(start + batch_size, row_count)) for start in range(0, row_count, batch_size)]


def map_batches[Result](
    function: Callable[[slice], Result], row_count: int, batch_size: int
) -> Iterator[tuple[slice, Result]]:
    """Yield each batch with its result, in order.

    The batches divide PyTorch's cores between them, so the host work of one overlaps with the device work of another.
    """
    core_count, slices = torch.get_num_threads(), split_batches(row_count, batch_size)
    if len(slices) <= 1:
        yield from ((batch, function(batch)) for batch in slices)
        return
    thread_count = min(core_count, MAX_THREAD_COUNT, len(slices) - 1)
    with _get_blas_controller().limit(limits=core_count // thread_count):
        # The first batch runs alone, and fills the caches that the others share.
        serial_count = 1 if thread_count > 1 else len(slices)
        for batch in slices[:serial_count]:
            yield batch, function(batch)
        if remaining := slices[serial_count:]:
            pool = ThreadPoolExecutor(
                thread_count, initializer=torch.set_num_threads, initargs=(core_count // thread_count,)
            )
            try:
                yield from zip(remaining, pool.map(function, remaining, buffersize=2 * thread_count), strict=True)
            finally:
                pool.shutdown(cancel_futures=True)
                torch.set_num_threads(core_count)


@cache
def _get_blas_controller() -> ThreadpoolController:
    return ThreadpoolController().select(user_api="blas")
