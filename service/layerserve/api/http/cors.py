"""The CORS policy of `cors_origins`."""

from fastapi.middleware.cors import CORSMiddleware
from starlette.types import ASGIApp

from layerserve.api.http.responses import ResponseHeaders
from layerserve.api.v2.codec import JSON_LENGTH_HEADER
from layerserve.serving.settings import Settings

_EXPOSED_HEADERS = ("retry-after", "x-request-id", JSON_LENGTH_HEADER)


def create_cors_middleware(app: ASGIApp, settings: Settings) -> ASGIApp:
    origins = _list_origins(settings)
    return CORSMiddleware(app, origins, allow_methods=["*"], allow_headers=["*"], expose_headers=_EXPOSED_HEADERS)


def build_cors_headers(origin: str | None, settings: Settings) -> ResponseHeaders:
    """Return the headers that the middleware adds to the response to a request from `origin`, except a preflight."""
    if not (allowed_origins := _list_origins(settings)):
        return ()
    headers = {"vary": "Origin"}
    if origin is not None:
        headers["access-control-expose-headers"] = ", ".join(_EXPOSED_HEADERS)
        if "*" in allowed_origins or origin in allowed_origins:
            headers["access-control-allow-origin"] = "*" if "*" in allowed_origins else origin
    return tuple(headers.items())


def _list_origins(settings: Settings) -> list[str]:
    return [origin.lower().rstrip("/") for origin in settings.cors_origins]
