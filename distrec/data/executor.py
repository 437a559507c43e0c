"""The executor interface that the data stages depend on."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Protocol

import numpy as np
import pyarrow as pa

from distrec.core.arrays import lengths_to_offsets


class BlockDataset(Protocol):
    """Tables of one schema, stored by the executor."""

    def count_rows(self) -> int: ...

    def map_blocks[Result](self, function: Callable[[pa.Table], Result]) -> list[Result]:
        """Call `function` on each table. Results are returned to the driver in any order, and must be small."""
        ...

    def group_by_key[Result](
        self, key: Callable[[pa.Table], np.ndarray], bucket_count: int, function: Callable[[int, pa.Table], Result]
    ) -> list[Result]:
        """Shuffle the rows into buckets and call `function` on each non-empty one. Consumes the dataset.

        Args:
            key: Maps a table to one non-negative integer per row.
            bucket_count: A row goes to bucket `key % bucket_count`.
            function: Called with a bucket's index and all of its rows, in any order.

        Returns:
            The results of `function`, in bucket order.
        """
        ...


class DataExecutor(Protocol):
    def map_tasks[Task, Result](self, function: Callable[[Task], Result], tasks: Sequence[Task]) -> list[Result]:
        """Call `function` on each of `tasks` in parallel. Results are returned in order, and must be small."""
        ...

    def flat_map[Task](self, function: Callable[[Task], Iterable[pa.Table]], tasks: Sequence[Task]) -> BlockDataset:
        """Call `function` on each of `tasks` in parallel. The tables that it yields stay with the executor."""
        ...


def split_by_bucket(table: pa.Table, keys: np.ndarray, bucket_count: int) -> Iterator[tuple[int, pa.Table]]:
    """Yield each value of `keys % bucket_count` that occurs, with its rows."""
    # NumPy sorts integers of up to 16 bits in linear time.
    bucket_indices = (keys % bucket_count).astype(np.min_scalar_type(bucket_count))
    table = table.take(np.argsort(bucket_indices, kind="stable"))
    bounds = lengths_to_offsets(np.bincount(bucket_indices, minlength=bucket_count))
    for bucket in np.flatnonzero(np.diff(bounds)).tolist():
        yield bucket, table[bounds[bucket] : bounds[bucket + 1]]
