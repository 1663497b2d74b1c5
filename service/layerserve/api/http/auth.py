"""API key, Host and Origin checks, and the route classes that authorize a request and limit its body.

A request is authorized before any of its body is read.
"""

import hmac
from collections.abc import Callable, Coroutine, Iterable
from typing import Any, TypeAlias
from urllib.parse import urlsplit

from fastapi import Request, Response
from fastapi.routing import APIRoute
from starlette.exceptions import HTTPException

from layerserve.api.http.accept import read_accept_header, select_media_type
from layerserve.api.http.body import BodyLimiter, get_body_format
from layerserve.api.http.multipart import is_multipart_type
from layerserve.api.http.responses import JSON_MEDIA_TYPE
from layerserve.errors import ForbiddenError, LayerserveError, UnauthorizedError
from layerserve.serving.settings import MIB, Settings, is_loopback
from layerserve.utils.formatting import format_repr

RawHeaders: TypeAlias = Iterable[tuple[bytes, bytes]]

_BEARER_PREFIX = b"bearer "


class Authenticator:
    """Decides from a request's headers whether it may call inference or management operations."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._management_keys = _encode_keys(settings.api_key)
        self._inference_keys = _encode_keys(settings.inference_key, settings.api_key)
        self._allowed_origins = {origin.lower().rstrip("/") for origin in settings.cors_origins}
        self._allowed_hostnames = {_parse_hostname(origin) for origin in self._allowed_origins} - {""}

    def authorize_inference(self, headers: RawHeaders) -> None:
        """Raise UnauthorizedError if `inference_key` is set and the request has neither it nor `api_key`."""
        if self._settings.inference_key is not None:
            _check_api_key(headers, self._inference_keys, "inference")

    def authorize_management(self, headers: RawHeaders) -> None:
        """Raise UnauthorizedError or ForbiddenError unless the request may call management operations.

        Only a server that listens on loopback and has no `api_key` accepts a request without a key.
        """
        if self._settings.is_loopback:
            self._check_host_and_origin(headers)
        if self._management_keys or not self._settings.is_loopback:
            _check_api_key(headers, self._management_keys, "management")

    def _check_host_and_origin(self, headers: RawHeaders) -> None:
        """Reject requests that a web page makes a browser send: cross-origin (Origin) or by DNS rebinding (Host)."""
        values = {name: value.decode("latin-1").lower() for name, value in headers}
        host = values.get(b"host", "localhost")
        hostname = _parse_hostname(f"//{host}")
        if not is_loopback(hostname) and hostname not in self._allowed_hostnames:
            raise ForbiddenError(
                f"Host {format_repr(host)} may not manage a server on loopback; connect to localhost, "
                "or list this host's origin with --cors-origin"
            )
        origin = values.get(b"origin")
        if origin is None or origin.partition("://")[2] == host or origin in self._allowed_origins:
            return
        # Without a management key, the wildcard would let every web page manage the server.
        if not ("*" in self._allowed_origins and self._management_keys):
            raise ForbiddenError(f"Origin {format_repr(origin)} may not manage this server; list it with --cors-origin")


def _encode_keys(*keys: str | None) -> list[bytes]:
    """Strip each key that is set: a secret from a file often ends in a newline, which no header can contain."""
    return [key.encode().strip() for key in keys if key is not None]


def _parse_hostname(url: str) -> str:
    try:
        return urlsplit(url).hostname or ""
    except ValueError:
        return ""


def _check_api_key(headers: RawHeaders, valid_keys: list[bytes], key_type: str) -> None:
    for name, value in headers:
        if name == b"authorization":
            is_bearer = value.lower().startswith(_BEARER_PREFIX)
            token = value[len(_BEARER_PREFIX) :].strip() if is_bearer else b""
            if token and any(hmac.compare_digest(token, key) for key in valid_keys):
                return
            raise UnauthorizedError(f"invalid {key_type} key; send it as 'Authorization: Bearer KEY'")
    raise UnauthorizedError(f"this operation requires the {key_type} key; send it as 'Authorization: Bearer KEY'")


class InferenceRoute(APIRoute):
    """A route that requires the inference key, and the base class of all authenticated routes.

    The body is limited to `max_body_bytes`, unless `is_body_streamed` declares that it is never held in memory.
    """

    checks_accept = True

    def __init__(self, *args: Any, **options: Any) -> None:
        options["openapi_extra"] = {"security": [{"bearer": []}, {}], **(options.get("openapi_extra") or {})}
        super().__init__(*args, **options)

    def authorize_request(self, authenticator: Authenticator, headers: RawHeaders) -> None:
        authenticator.authorize_inference(headers)

    def is_body_streamed(self, content_type: str) -> bool:
        """Return whether the handler reads a body of this Content-Type in constant memory."""
        return False

    def get_body_limit(self, request: Request, settings: Settings) -> int:
        """Return the maximum size of the body of `request`, in bytes."""
        # If the header is repeated, the limit must hold for whichever value the handler uses.
        content_types = request.headers.getlist("content-type")
        if content_types and all(map(self.is_body_streamed, content_types)):
            return settings.max_dataset_bytes
        return settings.max_body_bytes

    def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
        handle_request = super().get_route_handler()
        media_types = (JSON_MEDIA_TYPE, *self.responses.get(200, {}).get("content", ()))

        async def authorize_and_handle_request(request: Request) -> Response:
            self.authorize_request(request.app.state.authenticator, request.scope["headers"])
            if self.checks_accept:
                select_media_type(read_accept_header(request), media_types)
            limiter: BodyLimiter = request.app.state.body_limiter
            max_bytes = self.get_body_limit(request, limiter.settings)
            receive = limiter.wrap_receive(request.scope, request.receive, max_bytes)
            try:
                return await handle_request(Request(request.scope, receive))
            except HTTPException as error:
                # FastAPI reports any exception raised while it reads a body as a 400.
                if isinstance(error.__cause__, LayerserveError):
                    raise error.__cause__ from None
                raise

        return authorize_and_handle_request


class MetricsRoute(InferenceRoute):
    """An inference route that ignores Accept, because scrapers fall back to the response's Content-Type."""

    checks_accept = False


class StreamingInferenceRoute(InferenceRoute):
    """An inference route that parses CSV and NDJSON bodies incrementally."""

    def is_body_streamed(self, content_type: str) -> bool:
        return get_body_format(content_type) in ("csv", "ndjson")


class ManagementRoute(InferenceRoute):
    """A route that requires the management key."""

    def authorize_request(self, authenticator: Authenticator, headers: RawHeaders) -> None:
        authenticator.authorize_management(headers)


class DownloadRoute(ManagementRoute):
    """A management route that ignores Accept, because its URL names a file."""

    checks_accept = False


class DatasetRoute(ManagementRoute):
    """A management route that streams a dataset to disk. A JSON body is then read into memory."""

    def is_body_streamed(self, content_type: str) -> bool:
        return is_multipart_type(content_type) or get_body_format(content_type) in ("csv", "ndjson", "npz", "images")


class UploadRoute(ManagementRoute):
    """A management route that streams a model's files to disk."""

    def get_body_limit(self, request: Request, settings: Settings) -> int:
        return settings.max_model_bytes + MIB  # the extra MiB is for multipart boundaries and part headers
