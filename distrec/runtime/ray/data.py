"""Data stages on Ray Data. Each is materialized before the next starts, so none competes with training for CPUs."""

import pickle
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cache, partial
from typing import Any

import pyarrow as pa
import ray.data

from distrec.runtime.ray.blocks import RayBlockDataset
from distrec.runtime.ray.monitor import DriverMonitor, TaskContext

_WHOLE_BLOCKS: dict[str, Any] = {"batch_size": None, "batch_format": "pyarrow"}


class RayDataExecutor:
    def __init__(self, monitor: DriverMonitor) -> None:
        self.monitor = monitor

    def map_tasks[Task, Result](self, function: Callable[[Task], Result], tasks: Sequence[Task]) -> list[Result]:
        if len(tasks) == 1:
            return [self.run_single_task(function, tasks[0])]
        run = partial(_run_map_tasks, self.monitor.task_context, function)
        return _collect_results(self.monitor, _create_task_dataset(tasks).map_batches(run, **_WHOLE_BLOCKS))

    def run_single_task[Task, Result](self, function: Callable[[Task], Result], task: Task, **resources: Any) -> Result:
        """Run a plain Ray task. Planning a Ray Data pipeline takes longer than many single tasks do."""
        with self.monitor.relay_messages():
            result = _run_task.options(**resources).remote(self.monitor.task_context, function, pickle.dumps(task))
            return pickle.loads(ray.get(result))

    def map_on_actors[Task, Result](
        self,
        load_model: Callable[[], Callable[[Task], Result]],
        tasks: Sequence[Task],
        max_actors: int,
        **resources: Any,
    ) -> list[Result]:
        mapped = _create_task_dataset(tasks).map_batches(
            _LazyModelActor,
            fn_constructor_args=(self.monitor.task_context, load_model),
            compute=ray.data.ActorPoolStrategy(min_size=1, max_size=max_actors),
            **resources,
            **_WHOLE_BLOCKS,
        )
        return _collect_results(self.monitor, mapped)

    def flat_map[Task](self, function: Callable[[Task], Iterable[pa.Table]], tasks: Sequence[Task]) -> RayBlockDataset:
        run = partial(_run_flat_map, self.monitor.task_context, function)
        with self.monitor.relay_messages():
            dataset = _create_task_dataset(tasks).map_batches(run, **_WHOLE_BLOCKS).materialize()
        block_refs = [
            block for bundle in dataset.iter_internal_ref_bundles() if bundle.num_rows() for block in bundle.block_refs
        ]
        return RayBlockDataset(self.monitor, block_refs, dataset.count())


class _LazyModelActor:
    """Loads the model in its first task. Ray would restart an actor whose constructor fails, and hide the error."""

    def __init__(self, task_context: TaskContext, load_model: Callable[[], Callable[[Any], Any]]) -> None:
        self.task_context = task_context
        self.load_model = cache(load_model)

    def __call__(self, tasks: pa.Table) -> Iterator[pa.Table]:
        yield from _run_map_tasks(self.task_context, lambda task: self.load_model()(task), tasks)


def _create_task_dataset(tasks: Sequence[Any]) -> ray.data.Dataset:
    """Create a dataset with one block per task."""
    dataset = ray.data.from_arrow([_serialize_row(index, task) for index, task in enumerate(tasks)])
    dataset.context.enable_progress_bars = False
    dataset.context.print_on_execution_start = False
    return dataset


def _serialize_row(index: int, value: Any) -> pa.Table:
    return pa.table({"number": [index], "value": pa.array([pickle.dumps(value)], pa.large_binary())})


def _deserialize_rows(table: pa.Table) -> Iterator[tuple[int, Any]]:
    return zip(table["number"].to_pylist(), map(pickle.loads, table["value"].to_pylist()), strict=True)


def _collect_results(monitor: DriverMonitor, dataset: ray.data.Dataset) -> list[Any]:
    with monitor.relay_messages():
        results = {
            index: value for table in dataset.iter_batches(**_WHOLE_BLOCKS) for index, value in _deserialize_rows(table)
        }
    return [results[index] for index in sorted(results)]


@ray.remote
def _run_task(task_context: TaskContext, function: Callable[[Any], Any], task: bytes) -> bytes:
    """The task and its result are pickled, because Ray would make their arrays read-only."""
    with task_context.enter_task():
        return pickle.dumps(function(pickle.loads(task)))


def _run_map_tasks(task_context: TaskContext, function: Callable[[Any], Any], tasks: pa.Table) -> Iterator[pa.Table]:
    with task_context.enter_task():
        for index, task in _deserialize_rows(tasks):
            yield _serialize_row(index, function(task))


def _run_flat_map(
    task_context: TaskContext, function: Callable[[Any], Iterable[pa.Table]], tasks: pa.Table
) -> Iterator[pa.Table]:
    with task_context.enter_task():
        for _, task in _deserialize_rows(tasks):
            yield from filter(len, function(task))
