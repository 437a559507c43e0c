"""Admission control: bounds the requests in progress, and cancels those whose client has disconnected."""

import asyncio
import contextlib

from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse, Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from distrec.serving.middleware import MODEL_PATHS

# Larger bodies are handled one at a time, because parsing them blocks the event loop.
MAX_SMALL_BODY_BYTES = 16_384
# The limit on the total size of the bodies in memory, above which large ones are rejected.
MAX_BUFFERED_BYTES = 128_000_000
# nginx's status for a request whose client has disconnected. It appears only in the metrics.
CLIENT_CLOSED_REQUEST = 499


class AdmissionMiddleware:
    def __init__(self, app: ASGIApp, max_queue_size: int) -> None:
        self.app, self.max_queue_size = app, max_queue_size
        self._request_count = self._buffered_bytes = 0
        self._large_body_lock = asyncio.Lock()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope.get("path") not in MODEL_PATHS:
            return await self.app(scope, receive, send)
        body = bytearray()
        try:
            await self._read_body(Request(scope, receive), body)
            messages = await self._handle_unless_disconnected(scope, receive, body)
        except ClientDisconnect:
            return await Response(status_code=CLIENT_CLOSED_REQUEST)(scope, receive, send)
        except asyncio.QueueFull:
            response = JSONResponse({"detail": "too many requests are waiting"}, 503, {"Retry-After": "1"})
            return await response(scope, receive, send)
        finally:
            self._buffered_bytes -= len(body)
        for message in messages:
            await send(message)

    async def _read_body(self, request: Request, body: bytearray) -> None:
        async for chunk in request.stream():
            body += chunk
            self._buffered_bytes += len(chunk)
            if len(body) > MAX_SMALL_BODY_BYTES and self._buffered_bytes > MAX_BUFFERED_BYTES:
                raise asyncio.QueueFull

    async def _handle_unless_disconnected(self, scope: Scope, receive: Receive, body: bytearray) -> list[Message]:
        if self._request_count >= self.max_queue_size:
            raise asyncio.QueueFull
        self._request_count += 1
        # After the body, the only message that `receive` can return is `http.disconnect`.
        response, disconnect = asyncio.create_task(self._call_app(scope, body)), asyncio.ensure_future(receive())
        try:
            await asyncio.wait((response, disconnect), return_when=asyncio.FIRST_COMPLETED)
            if not response.done():
                raise ClientDisconnect
            return response.result()
        finally:
            self._request_count -= 1
            response.cancel()
            disconnect.cancel()

    async def _call_app(self, scope: Scope, body: bytearray) -> list[Message]:
        """Return the response's messages instead of sending them, so that a slow reader does not hold the lock."""
        messages: list[Message] = []

        async def receive_body() -> Message:
            return {"type": "http.request", "body": bytes(body)}

        async def append_message(message: Message) -> None:
            messages.append(message)

        async with self._large_body_lock if len(body) > MAX_SMALL_BODY_BYTES else contextlib.nullcontext():
            await self.app(scope, receive_body, append_message)
        return messages
