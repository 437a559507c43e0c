"""The output blocks of a Ray Data stage in the object store, and their shuffle.

Ray Data's own shuffle copies each row several times, and may assign many buckets to one task. Here a row is copied
twice, and a task holds one bucket. Ray spills to disk when the object store is full.
"""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import pyarrow as pa
import ray

from distrec.data.executor import split_by_bucket
from distrec.runtime.ray.monitor import DriverMonitor, TaskContext

# The driver holds an object reference per partition, so above this count one task partitions several blocks.
MAX_SHUFFLE_PARTITIONS = 100_000


class RayBlockDataset:
    def __init__(self, monitor: DriverMonitor, blocks: list[Any], row_count: int) -> None:
        self.monitor, self.blocks, self._row_count = monitor, blocks, row_count

    def count_rows(self) -> int:
        return self._row_count

    def map_blocks[Result](self, function: Callable[[pa.Table], Result]) -> list[Result]:
        with self.monitor.relay_messages():
            return ray.get([_map_block.remote(self.monitor.task_context, function, block) for block in self.blocks])

    def group_by_key[Result](
        self, key: Callable[[pa.Table], np.ndarray], bucket_count: int, function: Callable[[int, pa.Table], Result]
    ) -> list[Result]:
        with self.monitor.relay_messages():
            results = ray.get(self._submit_shuffle(key, bucket_count, ray.put(function)))
        return [result for bucket_results in results for result in bucket_results]

    def _submit_shuffle(self, key: Any, bucket_count: int, function: Any) -> list[Any]:
        """No reference to a block or partition outlives this call, so Ray frees each as soon as it is consumed."""
        blocks, self.blocks, task_context = self.blocks, [], self.monitor.task_context
        task_count = math.ceil(min(len(blocks), MAX_SHUFFLE_PARTITIONS / bucket_count))
        # With num_returns=1, Ray would treat the whole list as the single return value.
        partition_blocks = _partition_blocks.options(num_returns=bucket_count + 1)
        partitions = [
            partition_blocks.remote(task_context, key, bucket_count, *blocks[first::task_count])
            for first in range(task_count)
        ]
        return [
            _reduce_bucket.remote(task_context, function, bucket, *(each[bucket] for each in partitions))
            for bucket in range(bucket_count)
        ]


@ray.remote
def _map_block(task_context: TaskContext, function: Callable[[pa.Table], Any], block: pa.Table) -> Any:
    with task_context.enter_task():
        return function(block)


@ray.remote
def _partition_blocks(
    task_context: TaskContext, key: Callable[[pa.Table], np.ndarray], bucket_count: int, *blocks: pa.Table
) -> list[Any]:
    with task_context.enter_task():
        table = pa.concat_tables(blocks)
        partitions = dict(split_by_bucket(table, key(table), bucket_count))
        return [partitions.get(bucket) for bucket in range(bucket_count + 1)]


@ray.remote
def _reduce_bucket(
    task_context: TaskContext, function: Callable[[int, pa.Table], Any], bucket: int, *partitions: Any
) -> list[Any]:
    with task_context.enter_task():
        tables = [partition for partition in partitions if partition is not None]
        return [function(bucket, pa.concat_tables(tables))] if tables else []
