"""The outermost ASGI middleware: request ids, metrics, the access log, and responses to unhandled exceptions."""

import re
from time import perf_counter

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from layerserve.api.http.responses import CLIENT_CLOSED_REQUEST, build_error_response
from layerserve.serving.log_config import current_request_id, get_client_request_id
from layerserve.serving.service import ModelService

_V1_PATH_PATTERN = re.compile(
    r"(/v1/models/)([^/:]+)(?:(/versions/|/labels/)([^/:]+))?(/metadata|:predict)?", re.IGNORECASE
)


def _normalize_v1_path(path: str) -> str:
    """Lowercase the literal segments of a v1 path, which TensorFlow Serving matches case-insensitively."""
    if path.islower() or not (match := _V1_PATH_PATTERN.fullmatch(path)):
        return path
    prefix, model_name, selector, version_or_label, suffix = match.groups("")
    return f"{prefix.lower()}{model_name}{selector.lower()}{version_or_label}{suffix.lower()}"


class RequestTelemetryMiddleware:
    """Adds X-Request-Id to each response, and records each request in the metrics and the access log."""

    def __init__(self, app: ASGIApp, service: ModelService) -> None:
        self._app = app
        self._service = service

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        start_time = perf_counter()
        status_code: int | None = None  # set when the response starts
        request_id = get_client_request_id(scope["headers"]) or self._service.create_request_id()
        context_token = current_request_id.set(request_id.decode())
        scope["path"] = _normalize_v1_path(scope["path"])
        scope.setdefault("state", {})

        async def send_with_request_id(message: Message) -> None:
            nonlocal status_code
            if message["type"] == "http.response.start":
                status_code = message["status"]
                message["headers"] = [*message.get("headers", ()), (b"x-request-id", request_id)]
            await send(message)

        try:
            await self._app(scope, receive, send_with_request_id)
        except Exception as error:
            if status_code is not None:
                raise
            response = build_error_response(error, request_id.decode()).to_asgi_response()
            await response(scope, receive, send_with_request_id)
        finally:
            current_request_id.reset(context_token)
            self._record_request(scope, request_id, status_code or CLIENT_CLOSED_REQUEST, perf_counter() - start_time)

    def _record_request(self, scope: Scope, request_id: bytes, status_code: int, duration_seconds: float) -> None:
        operation = getattr(scope.get("route"), "name", "other")
        model_name, version = scope["state"].get("model", ("", ""))
        stats = self._service.request_stats[operation, model_name, version]
        stats.record_request(status_code, duration_seconds)
        if self._service.settings.access_log:
            stats.log_request(
                status_code, duration_seconds, request_id, scope["method"], scope["path"], scope.get("client")
            )
