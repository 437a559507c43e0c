"""Ray Train's backend on one machine. Its controller imports this, and starts seconds sooner without PyTorch."""

from dataclasses import dataclass

from ray.train.backend import Backend, BackendConfig


class _NoProcessGroupBackend(Backend):
    share_cuda_visible_devices = True


@dataclass
class FileRendezvousConfig(BackendConfig):
    """Workers rendezvous through a file. PyTorch's TCP store would do a reverse DNS lookup of the loopback address."""

    # `TorchTrainer` sets this field, and nothing reads it.
    backend: str | None = None

    @property
    def backend_cls(self) -> type[Backend]:
        return _NoProcessGroupBackend
