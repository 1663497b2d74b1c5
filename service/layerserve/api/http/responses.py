"""Response types that all routes share, and the conversion of exceptions to error responses."""

import logging
from typing import Any, NamedTuple, TypeAlias

from pydantic import BaseModel, Field
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.responses import JSONResponse, Response

from layerserve.api.http.unsent_body import MAX_DIRECT_BODY_BYTES, UnsentBodyResponse
from layerserve.data import json_codec
from layerserve.errors import LayerserveError
from layerserve.utils.working_memory import create_allocation_error

JSON_MEDIA_TYPE = "application/json"
CLIENT_CLOSED_REQUEST = 499  # nginx's status code; it appears in metrics and logs only

ResponseHeaders: TypeAlias = tuple[tuple[str, str], ...]
ResponseDescriptions: TypeAlias = dict[int | str, dict[str, Any]]  # the `responses` argument of a FastAPI route

logger = logging.getLogger(__name__)


class EncodedResponse(NamedTuple):
    """A complete response, which either the fast path or the ASGI app can send."""

    body: bytes
    media_type: str = JSON_MEDIA_TYPE
    status_code: int = 200
    headers: ResponseHeaders = ()

    def to_asgi_response(self) -> Response:
        response_class = UnsentBodyResponse if len(self.body) > MAX_DIRECT_BODY_BYTES else Response
        return response_class(self.body, self.status_code, dict(self.headers), self.media_type)


class TensorJSONResponse(JSONResponse):
    """A JSON response whose content may hold NumPy arrays, NaN and infinities."""

    def render(self, content: Any) -> bytes:
        return json_codec.serialize_json(content)


class ErrorResponse(BaseModel):
    error: str = Field(examples=['input "image": expected [batch, 8, 8], got [8, 8]; wrap one example in a list'])


def build_error_response(error: Exception, request_id: str) -> EncodedResponse:
    """Return the JSON response for `error`. An unexpected exception is logged under `request_id` and becomes a 500."""
    if isinstance(error, MemoryError):
        error = create_allocation_error("this request")
    if isinstance(error, LayerserveError):
        return _encode_error(str(error), error.status_code, error.headers, **getattr(error, "details", {}))
    if isinstance(error, HTTPException):
        return _encode_error(error.detail, error.status_code, tuple((error.headers or {}).items()))
    if isinstance(error, ClientDisconnect):
        return _encode_error("the client disconnected", CLIENT_CLOSED_REQUEST)
    logger.error("a request failed unexpectedly", exc_info=error, extra={"request_id": request_id})
    return _encode_error(f"internal error; see request id {request_id} in the server's log", 500)


def _encode_error(message: str, status_code: int, headers: ResponseHeaders = (), **details: Any) -> EncodedResponse:
    message = message.encode(errors="backslashreplace").decode()  # the message may quote an unpaired surrogate
    return EncodedResponse(
        json_codec.serialize_json({"error": message, **details}), JSON_MEDIA_TYPE, status_code, headers
    )


_STATUS_DESCRIPTIONS = {
    400: "The request is invalid; the message names the field",
    401: "The API key is missing or incorrect",
    403: "The request is not allowed from this origin or host",
    404: "The model, version or job does not exist",
    406: "The response cannot have any media type that Accept allows",
    408: "The headers or the body arrived too slowly",
    409: "The request conflicts with the model's state",
    413: "The request exceeds one of the server's limits",
    415: "The body's media type or encoding is not supported",
    429: "The server is overloaded; retry after Retry-After seconds",
    503: "The server is not ready, or the store or a stored version cannot be read",
    504: "The server's deadline, or the one that the request set, expired",
    507: "The store's disk is full",
}

DEFAULT_ERROR_RESPONSES: ResponseDescriptions = {"default": {"model": ErrorResponse, "description": "Any other error"}}


def describe_error_responses(*status_codes: int) -> ResponseDescriptions:
    """Return the OpenAPI `responses` of an operation that can fail with `status_codes`."""
    return {code: {"model": ErrorResponse, "description": _STATUS_DESCRIPTIONS[code]} for code in status_codes}
