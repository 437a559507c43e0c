"""A multithreaded map over ranges of rows."""

import sys
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import torch

MIN_ROWS_PER_THREAD = 500_000


def parallel_map_chunks[Result](
    function: Callable[[slice], Result], row_count: int, max_threads: int = sys.maxsize
) -> list[Result]:
    """Call `function` on one slice of the rows per thread, up to `max_threads`. `function` must release the GIL."""
    thread_count = min(torch.get_num_threads(), row_count // MIN_ROWS_PER_THREAD, max_threads)
    if thread_count < 2:
        return [function(slice(None))]
    with ThreadPoolExecutor(thread_count) as pool:
        return list(
            pool.map(
                function,
                (
                    slice(row_count * index // thread_count, row_count * (index + 1) // thread_count)
                    for index in range(thread_count)
                ),
            )
        )
