"""Compression of large responses: the policy, a compressor that runs off the event loop, and the ASGI middleware.

Compressing and decompressing numbers in JSON takes longer than sending them at 300 Mbit/s. Most clients list several
codings in Accept-Encoding by default, so that alone enables compression only for text, to a public address.
"""

import functools
import ipaddress
import zlib
from collections.abc import Mapping

from starlette.datastructures import MutableHeaders
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from layerserve.api.http.accept import ACCEPT_CACHE_SIZE, combine_headers, parse_quality
from layerserve.serving.processes.executors import AsyncExecutor
from layerserve.utils.memory_budget import transfer_budget

MIN_COMPRESSED_BYTES = 16 << 10  # a smaller response fits in about TCP's initial window, so it saves no round trip
COMPRESSION_LEVEL = 1  # level 6 takes 5 times as long, for 10% fewer bytes
STEP_BYTES = 256 << 10  # per call on a thread, so that small responses do not wait behind a large one
COMPRESSOR_STATE_BYTES = 270 << 10

_WBITS = {"gzip": zlib.MAX_WBITS | 16, "deflate": zlib.MAX_WBITS}  # in the order of preference
_TEXT_TYPES = ("text/", "application/json", "application/x-ndjson")
_TENSOR_TYPES = ("application/octet-stream", "application/x-npy", "application/x-npz")  # these often shrink by only 7%

_run_compression_task = AsyncExecutor("compress", 4)


def is_compressible(media_type: str, size_bytes: int) -> bool:
    """Return whether such a response depends on Accept-Encoding."""
    return size_bytes >= MIN_COMPRESSED_BYTES and media_type.startswith(_TEXT_TYPES + _TENSOR_TYPES)


def select_content_coding(
    request_headers: Mapping[bytes, bytes], http_version: str, client: tuple[str, int] | None, media_type: str
) -> str | None:
    """Return the coding for a compressible response, or None. `request_headers` come from `combine_headers`."""
    if http_version == "1.0":  # which has no chunked transfer coding
        return None
    coding, is_explicit = _parse_accept_encoding(request_headers.get(b"accept-encoding", b""))
    if coding is None or is_explicit:
        return coding
    forwarded_address = request_headers.get(b"x-forwarded-for", b"").partition(b",")[0].strip().decode("latin1")
    address = forwarded_address or (client[0] if client else "")
    return coding if media_type.startswith(_TEXT_TYPES) and _is_public_address(address) else None


@functools.lru_cache(ACCEPT_CACHE_SIZE)
def _parse_accept_encoding(header: bytes) -> tuple[str | None, bool]:
    """Return the preferred coding, and whether the header differs from a default: a plain list of several codings."""
    items = [item for item in header.decode("latin1").lower().split(",") if item.strip()]
    qualities = {item.partition(";")[0].strip().replace("x-gzip", "gzip"): parse_quality(item) for item in items}
    supported = {name: qualities.get(name, qualities.get("*", 0)) for name in _WBITS}
    coding = max(supported, key=supported.__getitem__)
    if not supported[coding] or supported[coding] < qualities.get("identity", qualities.get("*", 0)):
        return None, False
    return coding, len(qualities) == 1 or min(qualities.values()) < 1


def _is_public_address(address: str) -> bool:
    host = address.partition(":")[0] if address.count(":") == 1 else address  # some proxies append the port
    try:
        return ipaddress.ip_address(host).is_global
    except ValueError:
        return False


class ResponseCompressor:
    def __init__(self, coding: str) -> None:
        self._compressor = zlib.compressobj(COMPRESSION_LEVEL, zlib.DEFLATED, _WBITS[coding])
        transfer_budget.force_reserve_bytes(COMPRESSOR_STATE_BYTES)

    def close(self) -> None:
        del self._compressor
        transfer_budget.release_bytes(COMPRESSOR_STATE_BYTES)

    async def compress_chunk(self, chunk: bytes, *, is_last: bool = False) -> bytes:
        """Return the compressed data for the next `chunk` of the body. It may be empty."""
        parts = [
            await _run_compression_task(self._compressor.compress, memoryview(chunk)[offset : offset + STEP_BYTES])
            for offset in range(0, len(chunk), STEP_BYTES)
        ]
        if is_last:
            parts.append(await _run_compression_task(self._compressor.flush))
        return b"".join(parts)


class CompressionMiddleware:
    """Compresses successful responses as they are sent. Static files are excluded, because their ETag would differ."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        compressor: ResponseCompressor | None = None

        async def compress_and_send(message: Message) -> None:
            nonlocal compressor
            if message["type"] == "http.response.start" and message["status"] == 200:
                compressor = _create_compressor(scope, message)
            elif compressor and message["type"] == "http.response.body":
                is_last = not message.get("more_body")
                body = await compressor.compress_chunk(message.get("body", b""), is_last=is_last)
                message = {**message, "body": body}
            await send(message)

        try:
            await self._app(scope, receive, compress_and_send)
        finally:
            if compressor:
                compressor.close()


def _create_compressor(scope: Scope, start_message: Message) -> ResponseCompressor | None:
    """Return the compressor for a response, if any, and update the headers in `start_message`."""
    values = dict(start_message["headers"])
    media_type = values.get(b"content-type", b"").decode("latin1")
    if not is_compressible(media_type, int(values.get(b"content-length", MIN_COMPRESSED_BYTES))) or b"etag" in values:
        return None
    headers = MutableHeaders(scope=start_message)
    headers.add_vary_header("Accept-Encoding")
    coding = select_content_coding(
        combine_headers(scope["headers"]), scope["http_version"], scope.get("client"), media_type
    )
    if coding is None:
        return None
    headers["content-encoding"] = coding
    del headers["content-length"]
    return ResponseCompressor(coding)
