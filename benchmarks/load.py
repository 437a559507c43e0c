"""An HTTP client that is light enough to share two cores with the server that it loads."""

import asyncio
import contextlib
import json
import re
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Iterable, Iterator
from typing import Any

# The status code, the response body, and the latency in seconds.
TimedResponse = tuple[int, Any, float]


@contextlib.contextmanager
def run_server(*arguments: object, descriptor_limit: int | None = None) -> Iterator[tuple[subprocess.Popen[str], int]]:
    """Run `distrec serve` on a free loopback port. Yield the process and the port."""
    command = [sys.executable, "-m", "distrec", "serve", "--port=0", "--drain=0", *map(str, arguments)]
    if descriptor_limit:
        command = ["sh", "-c", f'ulimit -n {descriptor_limit} && exec "$@"', "-", *command]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
        try:
            assert server.stderr
            for line in server.stderr:
                if match := re.search(r"Listening on http://.*:(\d+)", line):
                    break
                sys.stderr.write(line)
            else:
                raise RuntimeError(f"the server exited with code {server.wait()}")
            threading.Thread(target=sys.stderr.writelines, args=(server.stderr,), daemon=True).start()
            yield server, int(match[1])
        finally:
            server.terminate()
            server.wait()


def encode_request(body: dict[str, Any], path: str = "/v1/recommend") -> bytes:
    data = json.dumps(body).encode()
    headers = f"Host: localhost\r\nContent-Type: application/json\r\nContent-Length: {len(data)}\r\n"
    return f"POST {path} HTTP/1.1\r\n{headers}\r\n".encode() + data


async def read_response(reader: asyncio.StreamReader) -> tuple[int, bytes]:
    headers = await reader.readuntil(b"\r\n\r\n")
    return int(headers.split()[1]), await reader.readexactly(int(re.findall(rb"(?i)content-length: (\d+)", headers)[0]))


@contextlib.contextmanager
def open_connections(port: int, payloads: Iterable[bytes]) -> Iterator[list[socket.socket]]:
    """Send each payload on a connection of its own, and close all of them on exit."""
    with contextlib.ExitStack() as stack:
        connections = []
        for payload in payloads:
            connections.append(stack.enter_context(socket.create_connection(("127.0.0.1", port), timeout=30)))
            connections[-1].sendall(payload)
        yield connections


def post_requests(port: int, bodies: list[dict[str, Any]], client_count: int) -> list[TimedResponse]:
    """Post each body to /v1/recommend on loopback, from that many connections at once."""

    async def run_clients() -> list[list[TimedResponse]]:
        pending = iter(bodies)
        return await asyncio.gather(*(_run_client(port, pending) for _ in range(client_count)))

    return [response for responses in asyncio.run(run_clients()) for response in responses]


async def _run_client(port: int, bodies: Iterator[dict[str, Any]]) -> list[TimedResponse]:
    reader, writer = await asyncio.open_connection("127.0.0.1", port)
    responses = []
    for body in bodies:
        request, start_time = encode_request(body), time.perf_counter()
        writer.write(request)
        status, content = await read_response(reader)
        responses.append((status, json.loads(content), time.perf_counter() - start_time))
    writer.close()
    return responses
