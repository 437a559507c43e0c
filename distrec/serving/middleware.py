"""ASGI middleware for authentication and request metrics."""

import hmac
import time

from starlette.datastructures import Headers
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from distrec.core.prometheus import ServerMetrics

# Health probes and the API documentation.
UNAUTHENTICATED_PATHS = ("/healthz", "/readyz", "/docs", "/openapi.json")
MODEL_PATHS = ("/v1/recommend", "/v1/predict")


class BearerAuthMiddleware:
    """Rejects a request without a valid token before its body is read."""

    def __init__(self, app: ASGIApp, token: str) -> None:
        self.app, self.token = app, token.encode()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        app = self.app
        if scope["type"] == "http" and scope["path"] not in UNAUTHENTICATED_PATHS:
            scheme, _, token = Headers(scope=scope).get("authorization", "").partition(" ")
            if scheme.lower() != "bearer" or not hmac.compare_digest(token.strip().encode("latin-1"), self.token):
                app = JSONResponse({"detail": "a bearer token is needed"}, 401, {"WWW-Authenticate": "Bearer"})
        await app(scope, receive, send)


class MetricsMiddleware:
    def __init__(self, app: ASGIApp, metrics: ServerMetrics) -> None:
        self.app, self.metrics = app, metrics

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope.get("path") not in MODEL_PATHS:
            return await self.app(scope, receive, send)
        start_time, status = time.perf_counter(), 500

        async def send_and_record_status(message: Message) -> None:
            nonlocal status
            status = message.get("status", status)
            await send(message)

        try:
            await self.app(scope, receive, send_and_record_status)
        finally:
            self.metrics.requests.labels(scope["path"], status).inc()
            self.metrics.request_seconds.labels(scope["path"]).observe(time.perf_counter() - start_time)
