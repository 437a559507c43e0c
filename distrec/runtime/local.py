"""The local executor: every data stage and the training loop run in this process."""

from collections.abc import Callable, Sequence

import torch

from distrec.core.devices import choose_device
from distrec.core.distributed import DistributedContext
from distrec.runtime.local_data import LocalDataExecutor


class LocalExecutor(LocalDataExecutor):
    name = "local"

    def __init__(self, device: str = "auto") -> None:
        self.device = choose_device(device)

    def map_with_model[Task, Result](
        self, load_model: Callable[[torch.device], Callable[[Task], Result]], tasks: Sequence[Task]
    ) -> list[Result]:
        return list(map(load_model(self.device), tasks))

    def run_training[Result](self, function: Callable[[DistributedContext], Result]) -> Result:
        return function(DistributedContext(self.device))
