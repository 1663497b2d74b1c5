"""Assembles the ASGI application."""

import asyncio
import contextlib
from collections.abc import AsyncIterator
from functools import partial
from importlib.metadata import version
from typing import Any

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi_offline import FastAPIOffline
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.routing import Match

from layerserve.api import console, health, management
from layerserve.api.http.auth import Authenticator
from layerserve.api.http.body import BodyLimiter
from layerserve.api.http.compression import CompressionMiddleware
from layerserve.api.http.connection_limit import ConnectionLimiter
from layerserve.api.http.cors import create_cors_middleware
from layerserve.api.http.middleware import RequestTelemetryMiddleware
from layerserve.api.http.responses import (
    DEFAULT_ERROR_RESPONSES,
    TensorJSONResponse,
    build_error_response,
    describe_error_responses,
)
from layerserve.api.http.routing import convert_validation_errors
from layerserve.api.openapi.document import customize_document
from layerserve.api.v1 import evaluate
from layerserve.api.v1 import routes as v1
from layerserve.api.v2 import routes as v2
from layerserve.errors import InputError, LayerserveError, NotFoundError
from layerserve.serving.log_config import current_request_id
from layerserve.serving.service import ModelService
from layerserve.serving.settings import Settings
from layerserve.utils.formatting import format_value

ROUTE_WARMUP_POLL_SECONDS = 0.25


def build_app(settings: Settings) -> FastAPI:
    service = ModelService(settings)
    authenticator = Authenticator(settings)

    @contextlib.asynccontextmanager
    async def run_lifespan(_: FastAPI) -> AsyncIterator[dict[str, Any]]:
        connection_limiter = ConnectionLimiter(settings.workers)
        async with service.run_lifespan():  # uvicorn passes the state to its protocol objects
            warmup = asyncio.create_task(_warm_up_routes(app, service))
            try:
                yield {"service": service, "authenticator": authenticator, "connection_limiter": connection_limiter}
            finally:
                warmup.cancel()

    app: FastAPI = FastAPIOffline(
        title="layerserve",
        version=version("layerserve"),
        summary="Serves TensorFlow.js and Keras models as they are",
        lifespan=run_lifespan,
        redoc_url=None,
        static_url="/docs/static",
        swagger_ui_parameters={"validatorUrl": None},
        redirect_slashes=False,
        default_response_class=TensorJSONResponse,
        generate_unique_id_function=lambda route: route.name,
        separate_input_output_schemas=False,
    )
    app.state.service = service
    app.state.authenticator = authenticator
    app.state.body_limiter = BodyLimiter(settings)

    app.include_router(health.health_router, responses=DEFAULT_ERROR_RESPONSES)
    app.include_router(console.router)
    # Management comes last: its POST /v1/models/{name} would match "name:predict".
    for router in (
        v1.router,
        evaluate.router,
        v2.router,
        v2.repository_router,
        health.metrics_router,
        management.router,
    ):
        responses = describe_error_responses(400, 401, 403, 404, 406) | DEFAULT_ERROR_RESPONSES
        app.include_router(router, responses=responses)
    customize_document(app)

    for error_class in (LayerserveError, HTTPException, RequestValidationError, ClientDisconnect):
        app.add_exception_handler(error_class, _handle_error)
    app.add_middleware(CompressionMiddleware)
    if settings.cors_origins:
        app.add_middleware(create_cors_middleware, settings=settings)
    app.add_middleware(RequestTelemetryMiddleware, service=service)
    return app


async def _warm_up_routes(app: FastAPI, service: ModelService) -> None:
    """FastAPI builds a route at its first match, which for an upload would block the event loop for 0.1 s."""
    while not service.registry.is_ready:  # so that startup takes no longer
        await asyncio.sleep(ROUTE_WARMUP_POLL_SECONDS)
    for path in ("/v1/models/name:predict", "/v1/models/name"):
        await asyncio.to_thread(_has_route, app, path, "POST")


def _has_route(app: FastAPI, path: str, method: str) -> bool:
    scope = {"type": "http", "path": path, "method": method, "headers": []}
    return any(route.matches(scope)[0] == Match.FULL for route in app.routes)


async def _handle_error(request: Request, error: Exception) -> Response:
    path = request.scope["path"]
    route = f"{request.method} {format_value(path)}"
    if isinstance(error, RequestValidationError):
        error = convert_validation_errors(error.errors())
    elif isinstance(error, HTTPException) and error.status_code == 404:
        error_class = InputError if path.startswith("/v1/models/") else NotFoundError  # as in TensorFlow Serving
        error = error_class(f"there is no route {route}; /docs lists the routes")
    elif isinstance(error, HTTPException) and error.status_code == 405:
        methods = ", ".join(_find_allowed_methods(request))
        error = HTTPException(405, f"there is no route {route}; the path accepts {methods}", {"allow": methods})
    return build_error_response(error, current_request_id.get() or "").to_asgi_response()


def _find_allowed_methods(request: Request) -> list[str]:
    """Return the methods of all routes for the request's path. FastAPI reports only those of the first."""
    path = request.scope["path"]
    has_route = partial(_has_route, request.app, path)
    # A path such as /v1/models/NAME:predict also matches the routes of a model, whose name cannot have a colon.
    if ":" in path and has_route("POST"):
        return ["POST"]
    methods = ("GET", "HEAD", "POST", "PUT", "PATCH", "DELETE")
    return [method for method in methods if has_route("GET" if method == "HEAD" else method)]
