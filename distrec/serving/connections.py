"""Timeouts and limits for HTTP connections. Uvicorn itself has a timeout only between two requests."""

import asyncio
import json
import resource
from dataclasses import dataclass, field
from http import HTTPStatus
from typing import Any, override

from uvicorn.protocols.http.httptools_impl import STATUS_LINE, HttpToolsProtocol

# Exceeds the 60 s idle timeout of common proxies, which return 502 if the server closes a connection first.
KEEP_ALIVE_TIMEOUT_SECONDS = 75
MAX_HEADER_BYTES = 65_536
MAX_PIPELINED_REQUESTS = 64
# Connections that are allowed in addition to one per queued request.
SPARE_CONNECTIONS = 1024
# File descriptors that are kept for polling the registry and loading models.
RESERVED_DESCRIPTORS = 128


def get_max_connections(max_queue_size: int) -> int:
    descriptor_limit = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    max_connections = max_queue_size + SPARE_CONNECTIONS
    if descriptor_limit == resource.RLIM_INFINITY:
        return max_connections
    return min(max_connections, max(descriptor_limit - RESERVED_DESCRIPTORS, descriptor_limit // 2))


@dataclass
class ConnectionLimits:
    """The limits and the state that the connections of one server share."""

    max_connections: int
    # The time that a client has to send a whole request, or to read a response.
    timeout_seconds: float
    # The timers of the connections that are waiting for their client, in the order in which they started.
    timers: dict[LimitedHttpProtocol, asyncio.TimerHandle] = field(default_factory=dict)


class LimitedHttpProtocol(HttpToolsProtocol):
    """Runs a timer whenever the connection waits for its client.

    Above `max_connections`, the connection that has waited longest is closed. If all others have a request in
    progress, that is the new one.
    """

    def __init__(self, limits: ConnectionLimits, **arguments: Any) -> None:
        super().__init__(**arguments)
        self.limits = limits
        # Requests that are fully received, minus responses. -1 after a response that precedes the request's body.
        self._pending_count = 0
        self._is_receiving = True
        # The bytes received for the current request's headers. None once they are complete.
        self._header_bytes: int | None = 0
        self._timeout_seconds: float | None = None

    @override
    def connection_made(self, transport: Any) -> None:
        super().connection_made(transport)
        self._update_timer()
        if len(self.connections) > self.limits.max_connections:
            next(iter(self.limits.timers))._reject_request(
                HTTPStatus.SERVICE_UNAVAILABLE, "too many connections are open"
            )

    @override
    def connection_lost(self, exc: Exception | None) -> None:
        super().connection_lost(exc)
        self._set_timer(None)

    @override
    def data_received(self, data: bytes | memoryview) -> None:
        self._is_receiving = True
        if self._header_bytes is not None:
            self._header_bytes += len(data)
        super().data_received(data)
        self._update_timer()
        if (self._header_bytes or 0) > MAX_HEADER_BYTES:
            self._reject_request(
                HTTPStatus.REQUEST_HEADER_FIELDS_TOO_LARGE, f"the headers exceed {MAX_HEADER_BYTES:,} bytes"
            )

    @override
    def on_message_begin(self) -> None:
        if len(self.pipeline) >= MAX_PIPELINED_REQUESTS:
            # Uvicorn responds to an exception in a parser callback with 400, and closes the connection.
            raise ValueError(f"more than {MAX_PIPELINED_REQUESTS} pipelined requests")
        super().on_message_begin()
        self._is_receiving = True

    @override
    def on_headers_complete(self) -> None:
        super().on_headers_complete()
        self._header_bytes = None

    @override
    def on_message_complete(self) -> None:
        super().on_message_complete()
        self._is_receiving, self._header_bytes = False, 0
        self._pending_count += 1

    @override
    def on_response_complete(self) -> None:
        super().on_response_complete()
        self._pending_count -= 1
        self._update_timer()

    @override
    def pause_writing(self) -> None:
        super().pause_writing()
        self._update_timer()

    @override
    def resume_writing(self) -> None:
        super().resume_writing()
        self._update_timer()

    def _update_timer(self) -> None:
        """Restart the timer only when the state changes, so that sending slowly does not extend the timeout."""
        timeout_seconds: float | None
        if self not in self.connections or (self._pending_count > 0 and not self.flow.write_paused):
            timeout_seconds = None
        elif self._is_receiving or self.flow.write_paused:
            timeout_seconds = self.limits.timeout_seconds
        else:
            timeout_seconds = KEEP_ALIVE_TIMEOUT_SECONDS
        if timeout_seconds != self._timeout_seconds:
            self._set_timer(timeout_seconds)

    def _set_timer(self, timeout_seconds: float | None) -> None:
        self._timeout_seconds = timeout_seconds
        if timer := self.limits.timers.pop(self, None):
            timer.cancel()
        if timeout_seconds is not None:
            detail = f"the request was not received within {timeout_seconds:g} seconds"
            self.limits.timers[self] = self.loop.call_later(
                timeout_seconds, self._reject_request, HTTPStatus.REQUEST_TIMEOUT, detail
            )

    def _reject_request(self, status: HTTPStatus, detail: str) -> None:
        """Close without waiting for the client to read. An incomplete request gets `status` first."""
        if self._is_receiving and self._pending_count == 0 and not self.transport.is_closing():
            body = json.dumps({"detail": detail})
            headers = f"content-type: application/json\r\ncontent-length: {len(body)}\r\nconnection: close\r\n"
            self.transport.write(STATUS_LINE[status] + f"{headers}\r\n{body}".encode())
            # Flushes the response, which uvloop buffers until the end of the loop iteration.
            self.transport.close()
        self.connections.discard(self)
        self._set_timer(None)
        self.transport.abort()
