"""The interface through which workflows run data stages and training."""

from collections.abc import Callable, Sequence
from typing import Protocol

import torch

from distrec.core.distributed import DistributedContext
from distrec.data.executor import DataExecutor


class Executor(DataExecutor, Protocol):
    name: str

    def map_with_model[Task, Result](
        self, load_model: Callable[[torch.device], Callable[[Task], Result]], tasks: Sequence[Task]
    ) -> list[Result]:
        """Map tasks with a model that is loaded once per process.

        Args:
            load_model: Takes the device, a GPU if one is available, and returns the function to apply to each task.
            tasks: Picklable inputs of that function.

        Returns:
            One result per task, in the order of `tasks`.
        """
        ...

    def run_training[Result](self, function: Callable[[DistributedContext], Result]) -> Result:
        """Run a training function on every worker.

        Args:
            function: Takes the worker's distributed context. It must be picklable, and runs again if a worker fails.

        Returns:
            The result of rank 0.
        """
        ...
