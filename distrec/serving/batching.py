"""Dynamic batching: the requests that are queued while one batch is processed form the next batches."""

import asyncio
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any

from distrec.serving.handler import HandlerResult, Steps
from distrec.serving.messages import RequestBody

MAX_BATCH_SIZE = 128
# Both are in the units of `RequestBody.cost`.
MAX_BATCH_COST = 4096
MAX_SMALL_REQUEST_COST = 256


@dataclass(frozen=True)
class _QueuedRequest:
    body: RequestBody
    batch_key: object
    future: asyncio.Future[dict[str, Any]]


@dataclass
class _RequestQueue:
    requests: list[_QueuedRequest] = field(default_factory=list)
    is_nonempty: asyncio.Event = field(default_factory=asyncio.Event)


class RequestBatcher:
    """Runs batches on one thread. Small and large requests have separate queues.

    A batch of large requests gives up the thread after each of its steps, so a small request waits for one step only.
    """

    def __init__(self, handle_batch: Callable[[Sequence[RequestBody]], Steps[list[HandlerResult]]]) -> None:
        self.handle_batch = handle_batch
        self._small_queue, self._large_queue = _RequestQueue(), _RequestQueue()

    async def submit_request(self, body: RequestBody) -> dict[str, Any]:
        """Queue a request and wait for its result. Cancellation drops the request, unless its batch has begun."""
        request = _QueuedRequest(body, body.batch_key, asyncio.get_running_loop().create_future())
        queue = self._large_queue if body.cost > MAX_SMALL_REQUEST_COST else self._small_queue
        queue.requests.append(request)
        queue.is_nonempty.set()
        return await request.future

    async def process_queues(self) -> None:
        with ThreadPoolExecutor(1, "model") as thread_pool:
            await asyncio.gather(
                self._process_queue(self._small_queue, run_all_steps, thread_pool),
                self._process_queue(self._large_queue, _run_next_step, thread_pool),
            )

    async def _process_queue(
        self, queue: _RequestQueue, advance: Callable[[Steps[Any]], Any], thread_pool: ThreadPoolExecutor
    ) -> None:
        while await queue.is_nonempty.wait():
            if not (batch := _pop_batch(queue.requests)):
                queue.is_nonempty.clear()
                continue
            results: Sequence[HandlerResult | Exception] | None = None
            try:
                steps = self.handle_batch([request.body for request in batch])
                while results is None:
                    results = await asyncio.get_running_loop().run_in_executor(thread_pool, advance, steps)
            except Exception as error:
                results = [error] * len(batch)
            for request, result in zip(batch, results, strict=True):
                if request.future.cancelled():
                    continue
                if isinstance(result, Exception):
                    request.future.set_exception(result)
                else:
                    request.future.set_result(result)


def run_all_steps[Result](steps: Steps[Result]) -> Result:
    while (result := _run_next_step(steps)) is None:
        pass
    return result


def _run_next_step[Result](steps: Steps[Result]) -> Result | None:
    """Return the result after the last step, and None before."""
    try:
        return next(steps)
    except StopIteration as stop:
        return stop.value


def _pop_batch(queue: list[_QueuedRequest]) -> list[_QueuedRequest]:
    """Remove the oldest request and later ones with its batch key, up to the limits. Drop cancelled requests."""
    batch: list[_QueuedRequest] = []
    remaining, cost = [], 0
    for request in queue:
        if request.future.cancelled():
            continue
        is_full = len(batch) == MAX_BATCH_SIZE or cost >= MAX_BATCH_COST
        if not batch or (not is_full and request.batch_key == batch[0].batch_key):
            batch.append(request)
            cost += request.body.cost
        else:
            remaining.append(request)
    queue[:] = remaining
    return batch
