"""Bind the listening socket, run Uvicorn on it, and drain on SIGTERM."""

import ipaddress
import logging
import signal
import socket
import sys
import threading
from dataclasses import dataclass
from functools import partial
from types import FrameType
from typing import Any, override

import uvicorn
from starlette.middleware.trustedhost import TrustedHostMiddleware

from distrec.core.errors import InputError
from distrec.serving.app import create_app
from distrec.serving.connections import (
    KEEP_ALIVE_TIMEOUT_SECONDS,
    ConnectionLimits,
    LimitedHttpProtocol,
    get_max_connections,
)
from distrec.serving.reloader import ModelReloader

TOKEN_VARIABLE = "DISTREC_TOKEN"
MIN_TOKEN_LENGTH = 16
# After the drain period, requests in progress have this long to finish.
SHUTDOWN_TIMEOUT_SECONDS = 20
# The event loop waits this long for the GIL after each system call while the model's thread runs Python code.
GIL_SWITCH_INTERVAL_SECONDS = 0.0005


@dataclass(frozen=True)
class ServerOptions:
    """The options of `distrec serve`."""

    token: str | None
    max_queue_size: int
    poll_seconds: float
    timeout_seconds: float
    drain_seconds: int


class _DrainingServer(uvicorn.Server):
    """On SIGTERM, fails the readiness probe and keeps serving for Uvicorn's lame duck period. SIGINT skips that."""

    def __init__(self, config: uvicorn.Config, drain_event: threading.Event) -> None:
        super().__init__(config)
        self.drain_event = drain_event

    @override
    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        self.drain_event.set()
        if sig == signal.SIGINT:
            self.config.timeout_lame_duck = 0
        super().handle_exit(sig, frame)


def create_listener(host: str, port: int, token: str | None) -> socket.socket:
    try:
        family, _, _, _, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        if not ipaddress.ip_address(address[0]).is_loopback and len(token or "") < MIN_TOKEN_LENGTH:
            raise InputError(
                f"--host {host} can be reached from other machines, so it needs a bearer token of at least "
                f"{MIN_TOKEN_LENGTH} characters in {TOKEN_VARIABLE}"
            )
        listener = socket.create_server(address, family=family, backlog=2048)
    except OSError as error:
        raise InputError(f"cannot listen on {host}, port {port}: {error.strerror}") from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


def run_server(reloader: ModelReloader, listener: socket.socket, options: ServerOptions) -> None:
    drain_event = threading.Event()
    app = create_app(reloader, options.token, options.max_queue_size, options.poll_seconds, drain_event)
    host, port = listener.getsockname()[:2]
    host = f"[{host}]" if listener.family == socket.AF_INET6 else host
    if not options.token:
        # Prevents DNS rebinding, by which a web page could read users' recommendations.
        app.add_middleware(TrustedHostMiddleware, allowed_hosts=["localhost", host])
    limits = ConnectionLimits(get_max_connections(options.max_queue_size), options.timeout_seconds)
    protocol_factory: Any = partial(LimitedHttpProtocol, limits)
    uvicorn_config = uvicorn.Config(
        app,
        log_level="warning",
        access_log=False,
        # asyncio's loop accepts the whole backlog before any protocol sees a connection, and runs out of descriptors.
        loop="uvloop",
        http=protocol_factory,
        ws="none",
        timeout_keep_alive=KEEP_ALIVE_TIMEOUT_SECONDS,
        timeout_lame_duck=options.drain_seconds,
        timeout_graceful_shutdown=SHUTDOWN_TIMEOUT_SECONDS,
    )
    sys.setswitchinterval(GIL_SWITCH_INTERVAL_SECONDS)
    logging.getLogger("distrec").info("Listening on http://%s:%d", host, port)
    _DrainingServer(uvicorn_config, drain_event).run([listener])
