"""The FastAPI application and its routes."""

import asyncio
import contextlib
import threading
from collections.abc import AsyncIterator, Sequence
from importlib.metadata import version
from typing import Any

from fastapi import FastAPI, HTTPException, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from pydantic_core import to_json
from starlette.middleware.body_limit import RequestBodyLimitMiddleware

from distrec.core.errors import InputError
from distrec.serving import messages
from distrec.serving.admission import AdmissionMiddleware
from distrec.serving.batching import RequestBatcher
from distrec.serving.handler import HandlerResult, ModelHandler, Steps
from distrec.serving.messages import RequestBody
from distrec.serving.middleware import BearerAuthMiddleware, MetricsMiddleware
from distrec.serving.reloader import ModelReloader

_UNION_MEMBER_NAMES = ("constrained-str", "int", "float", messages.HistoryEventBody.__name__)


def create_app(
    reloader: ModelReloader, token: str | None, max_queue_size: int, poll_seconds: float, drain_event: threading.Event
) -> FastAPI:
    """Create the application. The readiness probe fails once `drain_event` is set."""

    def get_handler() -> ModelHandler:
        if reloader.handler is None:
            raise HTTPException(503, "the registry has no model yet", {"Retry-After": "5"})
        return reloader.handler

    def handle_batch(bodies: Sequence[RequestBody]) -> Steps[list[HandlerResult]]:
        return get_handler().handle_batch(bodies)

    batcher = RequestBatcher(handle_batch)

    async def submit_request(body: RequestBody) -> dict[str, Any]:
        try:
            return await batcher.submit_request(body)
        except InputError as error:
            raise HTTPException(422, str(error)) from None

    @contextlib.asynccontextmanager
    async def run_lifespan(_app: FastAPI) -> AsyncIterator[None]:
        stop_event, batcher_task = threading.Event(), asyncio.create_task(batcher.process_queues())
        threading.Thread(target=reloader.poll_until_stopped, args=(poll_seconds, stop_event), daemon=True).start()
        yield
        stop_event.set()
        batcher_task.cancel()

    app = FastAPI(title="distrec", version=version("distrec"), lifespan=run_lifespan, redoc_url=None)
    app.add_middleware(AdmissionMiddleware, max_queue_size=max_queue_size)
    app.add_middleware(RequestBodyLimitMiddleware, max_body_size=messages.MAX_BODY_BYTES)
    if token:
        app.add_middleware(BearerAuthMiddleware, token=token)
    app.add_middleware(MetricsMiddleware, metrics=reloader.metrics)
    app.exception_handler(RequestValidationError)(_handle_validation_error)

    @app.post("/v1/recommend", response_model=messages.RecommendResponseBody)
    async def recommend(body: messages.RecommendRequestBody) -> Response:
        """Return the top k items for a user, a history or both."""
        result = await submit_request(body)
        reloader.metrics.cold_requests.inc(result["cold"])
        return _create_json_response(result)

    @app.post("/v1/predict", response_model=messages.PredictResponseBody)
    async def predict(body: messages.PredictRequestBody) -> Response:
        """Predict the ratings of user-item pairs with a rating model."""
        return _create_json_response(await submit_request(body))

    @app.get("/healthz")
    async def get_liveness() -> dict[str, str]:
        return {"status": "ok"}

    @app.get("/readyz")
    async def get_readiness() -> dict[str, str]:
        if drain_event.is_set():
            raise HTTPException(503, "the server is shutting down")
        return {"status": "ok", "model_version": get_handler().model.version}

    @app.get("/metrics", response_class=Response)
    async def get_metrics() -> Response:
        return Response(generate_latest(reloader.metrics.registry), media_type=CONTENT_TYPE_LATEST)

    return app


def _create_json_response(content: dict[str, Any]) -> Response:
    """Several times faster than `JSONResponse` on long lists."""
    return Response(to_json(content), media_type="application/json")


async def _handle_validation_error(request: Request, error: RequestValidationError) -> Response:
    """Report the first error and its location. FastAPI's default echoes the input, which may be large or not UTF-8."""
    errors = error.errors()
    # A union reports one error per member. For a JSON object, only the object member's error is relevant.
    first_error = next((each for each in errors if each["type"] != "dict_type"), errors[0])
    location = ".".join(str(component) for component in first_error["loc"][1:] if component not in _UNION_MEMBER_NAMES)
    detail = f"{location or 'body'}: {first_error['msg'].removeprefix('Value error, ')}"
    if "json" not in request.headers.get("content-type", ""):
        detail = "send the body as JSON, with the header Content-Type: application/json"
    return JSONResponse({"detail": detail.encode(errors="replace").decode()[:500]}, 422)
