"""How the driver's calls reach the Ray Train workers. The queue's actor imports this, so it imports PyTorch lazily.

Functions and results travel as object references inside lists, which Ray passes on without deserializing them.
"""

import asyncio
import gc
import os
import pickle
import sys
from typing import Any

import ray

from distrec.core.process import raise_gc_threshold


class CallQueueActor:
    def __init__(self, worker_count: int) -> None:
        self.calls: list[asyncio.Queue[Any]] = [asyncio.Queue() for _ in range(worker_count)]
        self.results: list[asyncio.Queue[Any]] = [asyncio.Queue() for _ in range(worker_count)]

    async def run_call(self, call: list[ray.ObjectRef] | None) -> list[Any]:
        """Send `call` to every worker, and return their results by rank. None makes the workers exit."""
        for queue in self.calls:
            queue.put_nowait(call)
        return [await queue.get() for queue in self.results] if call else []

    async def get_call(self, rank: int) -> list[ray.ObjectRef] | None:
        return await self.calls[rank].get()

    async def put_result(self, rank: int, result: list[ray.ObjectRef]) -> None:
        self.results[rank].put_nowait(result)


def serve_calls(call_queue: Any, cpu_count: float, rendezvous_path: str | None) -> None:
    """The main function of a Ray Train worker."""
    raise_gc_threshold()
    import ray.train.torch
    import torch
    import torch.distributed as dist

    context = ray.train.get_context()
    rank, world_size = context.get_world_rank(), context.get_world_size()
    device = ray.train.torch.get_device()
    if rendezvous_path:
        os.environ.update(RANK=str(rank), WORLD_SIZE=str(world_size), LOCAL_RANK=str(context.get_local_rank()))
        backend = "nccl" if device.type == "cuda" else "gloo"
        if device.type == "cuda":
            torch.cuda.set_device(device)
        dist.init_process_group(backend, f"file://{rendezvous_path}", dist.default_pg_timeout, world_size, rank)
    # DeepSpeed would spend seconds importing MLflow and PyTorch's compiler, for features that are not used.
    sys.modules.setdefault("mlflow", None)  # type: ignore[arg-type]
    os.environ["TORCHDYNAMO_DISABLE"] = "1"
    while call := ray.get(call_queue.get_call.remote(rank)):
        torch.set_num_threads(max(1, int(cpu_count)))
        # As bytes, or Ray would give the driver read-only arrays.
        call_queue.put_result.remote(rank, [ray.put(pickle.dumps(ray.get(call[0])(device)))])
        # Reference cycles would keep the call's tensors in memory while the worker is idle.
        gc.collect()
