"""`distrec serve`."""

import logging
import os
from typing import Annotated

import typer

from distrec.cli import options


def serve_model(
    run: options.ModelUri,
    port: Annotated[int, typer.Option(min=0, max=65535, help="0 takes any free port.")] = 8000,
    host: Annotated[str, typer.Option(help="Any address but loopback needs a token in DISTREC_TOKEN.")] = "127.0.0.1",
    available: options.Available = None,
    queue: Annotated[int, typer.Option(min=1, help="Requests that may wait; further ones get 503.")] = 1024,
    poll: Annotated[float, typer.Option(min=0.05, help="Seconds between polls of the registry and --available.")] = 2,
    timeout: Annotated[float, typer.Option(min=0.1, help="Seconds that a client has to send a request.")] = 20,
    drain: Annotated[int, typer.Option(min=0, help="Seconds to keep serving after SIGTERM, while /readyz fails.")] = 5,
    wait: Annotated[bool, typer.Option("--wait", help="Start although the registry has no model yet.")] = False,
    device: Annotated[str, typer.Option(help="cpu or cuda.")] = "cpu",
) -> None:
    """Serve over HTTP, and reload when a registry's current version changes."""
    from distrec.core.prometheus import ServerMetrics
    from distrec.serving import server
    from distrec.serving.reloader import ModelReloader

    logging.basicConfig(format="%(asctime)s %(message)s")
    logging.getLogger("distrec").setLevel(logging.INFO)
    token = os.environ.get(server.TOKEN_VARIABLE, "").strip() or None
    with server.create_listener(host, port, token) as listener:
        reloader = ModelReloader(run, available, device, ServerMetrics())
        reloader.load_initial_model(wait)
        server.run_server(reloader, listener, server.ServerOptions(token, queue, poll, timeout, drain))
