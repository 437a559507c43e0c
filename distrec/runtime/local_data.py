"""Data stages in this process. Separate from `LocalExecutor`, so that data-only commands do not import PyTorch."""

from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pyarrow as pa

from distrec.data.executor import split_by_bucket

# Each thread holds one shard in memory.
MAX_THREADS = 4


class LocalDataExecutor:
    def map_tasks[Task, Result](self, function: Callable[[Task], Result], tasks: Sequence[Task]) -> list[Result]:
        return _map_in_threads(function, tasks)

    def flat_map[Task](
        self, function: Callable[[Task], Iterable[pa.Table]], tasks: Sequence[Task]
    ) -> LocalBlockDataset:
        task_outputs = self.map_tasks(lambda task: list(function(task)), tasks)
        return LocalBlockDataset([table for tables in task_outputs for table in tables if len(table)])


class LocalBlockDataset:
    def __init__(self, tables: list[pa.Table]) -> None:
        self.tables = tables
        self._row_count = sum(map(len, tables))

    def count_rows(self) -> int:
        return self._row_count

    def map_blocks[Result](self, function: Callable[[pa.Table], Result]) -> list[Result]:
        return [function(table) for table in self.tables]

    def group_by_key[Result](
        self, key: Callable[[pa.Table], np.ndarray], bucket_count: int, function: Callable[[int, pa.Table], Result]
    ) -> list[Result]:
        if bucket_count == 1:
            return [function(0, pa.concat_tables(self.tables))] if self.tables else []
        groups: list[list[pa.Table]] = [[] for _ in range(bucket_count)]
        while self.tables:
            table = self.tables.pop()
            for bucket, rows in split_by_bucket(table, key(table), bucket_count):
                groups[bucket].append(rows)
        nonempty_buckets = [bucket for bucket, group in enumerate(groups) if group]
        return _map_in_threads(lambda bucket: function(bucket, pa.concat_tables(groups[bucket])), nonempty_buckets)


def _map_in_threads[Task, Result](function: Callable[[Task], Result], tasks: Sequence[Task]) -> list[Result]:
    """Stages spend their time in Arrow, NumPy and Numba, which release the GIL."""
    if len(tasks) == 1:
        return [function(tasks[0])]
    with ThreadPoolExecutor(min(pa.cpu_count(), MAX_THREADS)) as pool:
        return list(pool.map(function, tasks))
