"""Decides from a request's head (its request line and headers) whether it is eligible for the fast path."""

import contextlib
import re
from dataclasses import dataclass
from urllib.parse import unquote

import httptools
from starlette.exceptions import HTTPException

from layerserve.api.fast_path.layout import BodyFormat
from layerserve.api.fast_path.v1_layouts import PredictFormat
from layerserve.api.fast_path.v2_layouts import InferFormat
from layerserve.api.http.accept import combine_headers
from layerserve.api.http.auth import Authenticator
from layerserve.api.http.connection import check_request_head, get_response_template
from layerserve.api.http.cors import build_cors_headers
from layerserve.api.http.endpoints import Endpoint, match_path, parse_endpoint
from layerserve.api.http.responses import JSON_MEDIA_TYPE, ResponseHeaders
from layerserve.api.v1.codec import PredictCodec
from layerserve.api.v2.codec import InferCodec
from layerserve.errors import LayerserveError
from layerserve.serving.inference.service import MAX_INLINE_BODY_BYTES
from layerserve.serving.log_config import get_client_request_id
from layerserve.serving.settings import Settings
from layerserve.utils.cache import BoundedDict

HEAD_CACHE_SIZE = 1024

_INELIGIBLE_HEADERS = {b"expect", b"transfer-encoding"}
# Proxies and tracers add these headers with a new value in every request.
_PER_REQUEST_HEADER = re.compile(
    rb"\r\n(x-request-id|traceparent|x-amzn-trace-id|x-cloud-trace-context|x-b3-[a-z]+)"
    rb":[ \t]*+([!-~]*+)[ \t]*+(?=\r\n)",
    re.IGNORECASE,
)


@dataclass(slots=True)
class ParsedRequestHead:
    endpoint: Endpoint
    # Copies of the endpoint's fields, which are faster to read here.
    operation: str
    model_name: str
    version_number: int | None
    label: str | None
    body_format: BodyFormat | None  # None if RequestMerger cannot split the body
    body_bytes: int
    path: str
    http_version: str
    response_headers: ResponseHeaders  # those that the ASGI stack would add
    json_response_template: bytes  # for a 200 with only those headers
    request_id: bytes | None


class RequestHeadCache(BoundedDict[bytes, ParsedRequestHead | None]):
    """Maps the bytes of a head to its parsed and authorized form, or to None if it is not eligible."""

    def __init__(self, settings: Settings, authenticator: Authenticator) -> None:
        super().__init__(HEAD_CACHE_SIZE)
        self._settings = settings
        self._authenticator = authenticator

    def __missing__(self, raw_head: bytes) -> ParsedRequestHead | None:
        if not raw_head.startswith(b"POST /v"):
            return None
        parts = _PER_REQUEST_HEADER.split(raw_head)  # other text, name, value, other text and so on
        if len(parts) > 1:
            if (head := self[b"".join(parts[::3])]) is None:
                return None
            request_id = get_client_request_id(zip(map(bytes.lower, parts[1::3]), parts[2::3], strict=True))
            return ParsedRequestHead(
                head.endpoint,
                head.operation,
                head.model_name,
                head.version_number,
                head.label,
                head.body_format,
                head.body_bytes,
                head.path,
                head.http_version,
                head.response_headers,
                head.json_response_template,
                request_id,
            )
        with contextlib.suppress(LayerserveError, HTTPException, httptools.HttpParserError):
            if head := self._parse_head(raw_head):
                self[raw_head] = head
                return head
        return None

    def _parse_head(self, raw_head: bytes) -> ParsedRequestHead | None:
        parsed = _HeadParser(raw_head)
        check_request_head(b"POST", parsed.http_version, parsed.headers)
        headers = combine_headers(parsed.headers)
        has_simple_url = parsed.url.isascii() and b"#" not in parsed.url
        if not parsed.is_one_keep_alive_head or not has_simple_url or _INELIGIBLE_HEADERS & headers.keys():
            return None
        raw_path, _, query_string = parsed.url.partition(b"?")
        path = unquote(raw_path.decode("latin1"))
        body_bytes = int(headers.get(b"content-length", 0))
        if not 0 < body_bytes <= self._settings.max_body_bytes or not (target := match_path(path)):
            return None
        self._authenticator.authorize_inference(parsed.headers)
        endpoint = parse_endpoint(*target, query_string, headers, self._settings)
        origin = next((value.decode("latin1") for name, value in parsed.headers if name == b"origin"), None)
        if endpoint.is_dataset or (origin and not origin.isascii()):
            return None
        response_headers = build_cors_headers(origin, self._settings)
        if parsed.http_version == "1.0":
            response_headers += (("connection", "keep-alive"),)
        return ParsedRequestHead(
            endpoint,
            endpoint.operation,
            *endpoint.model_ref,
            _get_body_format(endpoint, body_bytes),
            body_bytes,
            path,
            parsed.http_version,
            response_headers,
            get_response_template(200, JSON_MEDIA_TYPE, response_headers),
            get_client_request_id(parsed.headers),
        )


class _HeadParser:
    """Collects the callbacks of httptools, the parser that uvicorn uses, for one head."""

    def __init__(self, raw_head: bytes) -> None:
        self.url = b""
        self.headers: list[tuple[bytes, bytes]] = []
        self._head_count = 0
        self._has_body = False  # the parser found the end of the head before the end of `raw_head`
        self._is_keep_alive = False
        self._parser = httptools.HttpRequestParser(self)
        with contextlib.suppress(httptools.HttpParserUpgrade):  # a server may ignore Upgrade (RFC 9110 7.8)
            self._parser.feed_data(raw_head)
        self.http_version = self._parser.get_http_version()
        self.is_one_keep_alive_head = self._head_count == 1 and not self._has_body and self._is_keep_alive

    def on_url(self, url: bytes) -> None:
        self.url += url

    def on_header(self, name: bytes, value: bytes) -> None:
        self.headers.append((name.lower(), value.rstrip(b" \t")))

    def on_headers_complete(self) -> None:
        self._head_count += 1
        self._is_keep_alive = self._parser.should_keep_alive()

    def on_body(self, _: bytes) -> None:
        self._has_body = True


def _get_body_format(endpoint: Endpoint, body_bytes: int) -> BodyFormat | None:
    codec = endpoint.codec
    query = endpoint.query
    if endpoint.content_encoding or body_bytes > MAX_INLINE_BODY_BYTES:
        return None
    if isinstance(codec, InferCodec) and codec.json_length <= body_bytes:
        return InferFormat(codec.json_length if codec.has_json_length else None)
    if isinstance(codec, PredictCodec) and codec.body_format == "json" and not (codec.boundary or query.columns):
        # `batch_size` has no effect on independent rows, and only those are merged.
        return PredictFormat(codec.accept, query.outputs or None, query.top_k)
    return None
