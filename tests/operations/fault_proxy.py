"""An HTTP proxy on loopback that injects faults between an S3 client and MinIO."""

import contextlib
import http.client
import re
import threading
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


@dataclass
class Fault:
    """Applies to the next `count` requests whose "METHOD path" matches `pattern`.

    `action` is an HTTP status, or one of:
        reset           close the connection without forwarding the request
        lose_response   forward the request, and then close the connection
        truncate        send half of the response body
        key_error       answer a batch delete with `InternalError` for its first key, and delete nothing
    """

    pattern: str
    action: int | str
    count: float
    hits: int = 0


class FaultProxy(ThreadingHTTPServer):
    def __init__(self, upstream_url):
        super().__init__(("127.0.0.1", 0), FaultProxyHandler)
        self.upstream = upstream_url.removeprefix("http://")
        self.faults = []

    def inject_fault(self, pattern, action, count=float("inf")):
        self.faults.append(fault := Fault(pattern, action, count))
        return fault

    def take_action(self, request_line):
        for fault in self.faults:
            if fault.hits < fault.count and re.search(fault.pattern, request_line):
                fault.hits += 1
                return fault.action
        return None


class FaultProxyHandler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def handle_request(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        action = self.server.take_action(f"{self.command} {self.path}")
        if isinstance(action, int):
            code = {403: "AccessDenied", 503: "SlowDown"}.get(action, "InternalError")
            self.send_xml(action, f"<Error><Code>{code}</Code><Message>injected</Message></Error>")
        elif action == "key_error":
            key = re.search("<Key>.*?</Key>", body.decode())[0]
            self.send_xml(200, f"<DeleteResult><Error>{key}<Code>InternalError</Code></Error></DeleteResult>")
        elif action == "reset":
            self.close_connection = True
        else:
            self.forward_request(body, action)

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = handle_request

    def forward_request(self, body, action):
        with contextlib.closing(http.client.HTTPConnection(self.server.upstream)) as connection:
            connection.request(self.command, self.path, body or None, dict(self.headers))
            response = connection.getresponse()
            content = response.read()
        headers = {name: value for name, value in response.getheaders() if name != "Transfer-Encoding"}
        headers.setdefault("Content-Length", len(content))
        if action != "lose_response":
            self.send_reply(response.status, headers, content[: len(content) // 2] if action else content)
        self.close_connection |= action is not None

    def send_xml(self, status, document):
        self.send_reply(status, {"Content-Length": len(document)}, document.encode())

    def send_reply(self, status, headers, content):
        self.send_response_only(status)
        for name, value in headers.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(content)


@contextlib.contextmanager
def run_fault_proxy(upstream_url):
    with FaultProxy(upstream_url) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
