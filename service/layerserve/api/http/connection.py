"""uvicorn's HTTP protocol, with one request at a time, RFC 9112's checks, and limits on heads and stalled clients."""

import asyncio
import functools
import re
from collections.abc import Sequence
from time import perf_counter
from typing import Any

import httptools
from starlette.exceptions import HTTPException
from uvicorn.protocols.http.flow_control import FlowControl
from uvicorn.protocols.http.httptools_impl import STATUS_LINE, HttpToolsProtocol

from layerserve.api.http.connection_limit import ConnectionLimiter
from layerserve.api.http.responses import JSON_MEDIA_TYPE, ResponseHeaders, build_error_response
from layerserve.api.http.transport import HttpTransport, is_transfer_memory_exhausted
from layerserve.errors import OverloadedError
from layerserve.serving.service import ModelService
from layerserve.utils.formatting import format_value

MAX_HEAD_BYTES = 64 << 10  # of the request line and the headers; also of a chunk's extensions, and of the trailers
MAX_HEADER_COUNT = 2000
MAX_FEEDS_PER_ITERATION = 256  # of the event loop: a chunked body needs one for each of its empty lines
TIMEOUT_CHECK_SECONDS = 1.0
LINGER_SECONDS = 2.0  # for discarding a client's input after the last response
SHUTDOWN_GRACE_SECONDS = 0.25  # at shutdown, the next request of an active client may already be in transit
TEMPLATE_CACHE_SIZE = 256

_HOST_PATTERN = re.compile(rb"(\[[\w.~%!$&'()*+,;=:-]+\]|[\w.~%!$&'()*+,;=-]*)(:\d*)?")  # RFC 3986 3.2.2 and 3.2.3
_EMPTY_LINES_PATTERN = re.compile(rb"[\r\n]*")


def check_request_head(method: bytes, http_version: str, headers: Sequence[tuple[bytes, bytes]]) -> None:
    """Raise HTTPException for a head that the parser accepts and RFC 9112 does not. Header names are in lower case."""
    if http_version not in ("1.0", "1.1"):
        raise HTTPException(505, f"expected HTTP/1.1 or HTTP/1.0, got HTTP/{http_version}")
    if method == b"CONNECT":
        raise HTTPException(501, "the method CONNECT is not implemented")
    hosts = [value for name, value in headers if name == b"host"]
    if len(hosts) > 1 or (not hosts and http_version == "1.1"):
        raise HTTPException(400, f"Host: expected exactly one such header, got {len(hosts)}")
    if hosts and not _HOST_PATTERN.fullmatch(hosts[0]):
        raise HTTPException(400, f"Host: expected HOST or HOST:PORT, got {format_value(hosts[0].decode('latin1'))}")
    if values := [value.decode("latin1").lower() for name, value in headers if name == b"transfer-encoding"]:
        codings = ",".join(values).replace(",", " ").split()
        if http_version == "1.0":
            raise HTTPException(400, "Transfer-Encoding: expected HTTP/1.1, got HTTP/1.0; send Content-Length")
        if codings != ["chunked"]:
            message = f"Transfer-Encoding: expected chunked, got {format_value(', '.join(codings))}"
            raise HTTPException(501 if codings[-1:] == ["chunked"] else 400, message)


def _find_empty_line_end(data: bytes, offset: int) -> int:
    """Return the first index after `offset` at which a head or a chunked body can end, or else the end of `data`."""
    if offset == 0 and data.startswith((b"\n", b"\r\n")):  # the line may have started in the previous read
        return data.index(b"\n") + 1
    index = data.find(b"\n\r\n", max(offset - 1, 0))
    return index + 3 if index >= 0 else len(data)


@functools.lru_cache(TEMPLATE_CACHE_SIZE)
def get_response_template(status_code: int, media_type: str, headers: ResponseHeaders) -> bytes:
    """Return a format string for the date, the request id, the body's length and the body."""
    lines = "".join(f"{name}: {value}\r\n" for name, value in [("content-type", media_type), *headers])
    fixed_part = STATUS_LINE[status_code] + lines.encode().replace(b"%", b"%%")
    return fixed_part + b"date: %b\r\nx-request-id: %b\r\ncontent-length: %d\r\n\r\n%b"


class _UpgradeRequested(Exception):
    """Stops the parser, which would skip the request's body. The argument is the head without Upgrade."""


class LimitedHttpProtocol(HttpToolsProtocol):
    """Parses a request only when the previous response is written, which orders responses and applies backpressure.

    One periodic timer per connection enforces all timeouts: a timer per request costs more than a small model.
    """

    transport: HttpTransport  # type: ignore[assignment]

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._service: ModelService = self.app_state["service"]
        self._limiter: ConnectionLimiter = self.app_state["connection_limiter"]
        self._is_closing = False  # the next response is the last
        self._is_in_body = False
        self._missing_body_bytes = 0  # of the Content-Length; 0 for a chunked body
        self._framing_bytes = 0  # parsed since the start of the request, or since its last body data
        # The end of the last request, or the start of the current one. Body data advances it at `min_body_rate`.
        self._activity_time = perf_counter()
        self._unsent_bytes = 0
        self._write_progress_time = 0.0

    @property
    def _is_receiving(self) -> bool:
        return self.transport.is_in_message

    @property
    def _is_responding(self) -> bool:
        return bool(self.cycle and not self.cycle.response_complete)

    @property
    def _can_parse(self) -> bool:
        return self._is_receiving or not (self._is_responding or self.flow.write_paused)

    def _has_response_started(self) -> bool:
        return self.cycle.response_started

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        if self.client and self.client[0].startswith("::ffff:"):  # an IPv4 client of a dual-stack socket
            self.client = self.client[0].removeprefix("::ffff:"), self.client[1]
        self.transport = HttpTransport(transport)
        self.flow = FlowControl(self.transport)  # type: ignore[arg-type]
        self._queued_chunks = self.transport.queued_chunks
        self._timeout_timer = self.loop.call_later(TIMEOUT_CHECK_SECONDS, self._check_timeouts)
        self._limiter.connections.add(self)
        self._limiter.enforce_limit(self, self.tasks)

    def connection_lost(self, exc: Exception | None) -> None:
        super().connection_lost(exc)
        self._timeout_timer.cancel()
        self._limiter.connections.discard(self)
        self.transport.discard_input()
        self.transport.set_reserved_write_bytes(0)

    def data_received(self, data: bytes) -> None:  # type: ignore[override]
        offset = 0
        for _ in range(MAX_FEEDS_PER_ITERATION):
            if offset == len(data) or self.transport.is_closing():
                return
            if not self._can_parse:
                break
            try:
                offset = self._parse_next_part(data, offset)
            except HTTPException as error:
                return self._reject_request(error)
        if offset < len(data):
            self.transport.queue_input(data[offset:])
            self._schedule_queued_input()

    def eof_received(self) -> bool:  # type: ignore[override]
        """Return whether to keep the connection open: a half-close does not cancel a request (RFC 9112 9.6)."""
        if self._is_receiving or not self._is_responding or self.transport.is_closing():
            return False
        self._is_closing = True
        if self.cycle:
            self.cycle.keep_alive = False
        self.transport.mark_eof(self._has_response_started)
        return True

    def pause_writing(self) -> None:
        super().pause_writing()
        self.transport.set_reserved_write_bytes(self.transport.get_write_buffer_size())

    def resume_writing(self) -> None:
        super().resume_writing()
        self._write_progress_time = perf_counter()
        self.transport.set_reserved_write_bytes(0)
        self._schedule_queued_input()

    def on_message_begin(self) -> None:
        super().on_message_begin()
        self._activity_time = perf_counter()

    def on_headers_complete(self) -> None:
        method = self.parser.get_method()
        http_version = self.parser.get_http_version()
        self._check_header_count()
        check_request_head(method, http_version, self.headers)
        if self.parser.should_upgrade():  # a server may ignore Upgrade (RFC 9110 7.8)
            lines = [b"%b: %b\r\n" % header for header in self.headers if header[0] != b"upgrade"]
            raise _UpgradeRequested(
                b"%b %b HTTP/%b\r\n%b\r\n" % (method, self.url, http_version.encode(), b"".join(lines))
            )
        self.expect_100_continue &= http_version == "1.1"
        super().on_headers_complete()
        if http_version == "1.0" and self.parser.should_keep_alive() and not self._is_closing:
            self.cycle.keep_alive = True
            self.cycle.default_headers = [*self.cycle.default_headers, (b"connection", b"keep-alive")]
        lengths = [value for name, value in self.headers if name == b"content-length"]
        self._missing_body_bytes = int(lengths[0].lstrip(b"0") or 0) if lengths else 0
        self._is_in_body = True
        self._framing_bytes = 0
        self.headers = []  # or the parser would add trailers to the request's headers
        self._limiter.enforce_limit(self, self.tasks)

    def on_body(self, body: bytes) -> None:
        super().on_body(body)
        self._framing_bytes = 0
        credit_seconds = len(body) / (self._service.settings.min_body_rate or 1)
        self._activity_time = min(self._activity_time + credit_seconds, perf_counter())

    def on_message_complete(self) -> None:
        super().on_message_complete()
        self.transport.is_in_message = self._is_in_body = False
        self._framing_bytes = 0

    def on_response_complete(self) -> None:
        self._activity_time = perf_counter()
        self.flow.resume_reading()
        self._schedule_queued_input()

    def shutdown(self) -> None:
        self._is_closing = True
        self.retire(within=0)  # uvicorn's next response closes the connection
        was_active = perf_counter() - self._activity_time < SHUTDOWN_GRACE_SECONDS
        self.loop.call_later(SHUTDOWN_GRACE_SECONDS if was_active else 0, self._close_if_idle)

    def get_stall_start_time(self) -> float | None:
        is_waiting_for_request = self._is_receiving and not self.flow.read_paused
        if is_waiting_for_request or self.flow.write_paused or not self._is_responding:
            return max(self._activity_time, self._write_progress_time)
        return None

    def abort_connection(self) -> None:
        self.transport.abort()

    def _close_if_idle(self) -> None:
        super().shutdown()

    def _parse_next_part(self, data: bytes, offset: int) -> int:
        """Parse `data` from `offset`, never past the end of a request, and return the new offset."""
        if not self.transport.is_in_message:
            if data[offset] in b"\r\n":  # empty lines may precede a request (RFC 9112 2.2)
                return _EMPTY_LINES_PATTERN.match(data, offset).end()  # type: ignore[union-attr]
            self.transport.is_in_message = True
        if self._missing_body_bytes:
            end = min(offset + self._missing_body_bytes, len(data))
            self._missing_body_bytes -= end - offset
        else:
            end = _find_empty_line_end(data, offset)
            self._framing_bytes += end - offset
        if not self._is_in_body:
            self._check_framing_size("the request line and headers")
        self._feed_parser(memoryview(data)[offset:end])
        self._check_framing_size("the chunk extensions and trailers")
        self._check_header_count()
        return end

    def _feed_parser(self, data: bytes | memoryview) -> None:
        try:
            self.parser.feed_data(data)
        except httptools.HttpParserError as error:
            cause = error.__context__  # the exception from a callback
            if isinstance(cause, HTTPException):
                raise cause from None
            if not isinstance(cause, _UpgradeRequested):
                reason = "invalid request target" if cause else error
                raise HTTPException(400, f"the request is not valid HTTP/1.1: {reason}") from None
            self.parser = httptools.HttpRequestParser(self)
            self._feed_parser(cause.args[0])

    def _check_framing_size(self, description: str) -> None:
        if self._framing_bytes > MAX_HEAD_BYTES:
            raise HTTPException(431, f"{description} exceed the limit of {MAX_HEAD_BYTES:,} bytes")

    def _check_header_count(self) -> None:
        if len(self.headers) > MAX_HEADER_COUNT:
            raise HTTPException(431, f"the request exceeds the limit of {MAX_HEADER_COUNT:,} headers")

    def _schedule_queued_input(self) -> None:
        if self._queued_chunks and self._can_parse:
            self._limiter.schedule_turn(self._parse_queued_input)

    def _parse_queued_input(self) -> None:
        if not self._queued_chunks or not self._can_parse:
            return
        if chunk := self.transport.pop_input():
            self.data_received(chunk)
            self._schedule_queued_input()
        else:
            self.transport.is_in_message = True
            self._reject_request(
                OverloadedError("the server is overloaded: no memory for pipelined requests; retry this and the rest")
            )

    def _write_response(
        self,
        request_id: bytes,
        body: bytes,
        media_type: str = JSON_MEDIA_TYPE,
        status_code: int = 200,
        headers: ResponseHeaders = (),
    ) -> None:
        """Write a complete response with one system call, bypassing uvicorn."""
        transport = self.transport
        if transport.is_closing():
            return
        if self._is_closing:
            headers = (*headers, ("connection", "close"))
        date = self.server_state.default_headers[0][1]  # the only default header; uvicorn keeps it current
        transport.write(get_response_template(status_code, media_type, headers) % (date, request_id, len(body), body))
        if self._is_closing:
            transport.close()

    def _reject_request(self, error: Exception) -> None:
        """Respond with `error`, unless the request that is being parsed already has a response, and close."""
        self._is_closing = True
        self._activity_time = perf_counter()
        if not (self._is_in_body and self.cycle.response_started):
            self._write_response(self._service.create_request_id(), *build_error_response(error, ""))
        if self._is_in_body:
            self.cycle.disconnected = True
            self.cycle.message_event.set()
        self.transport.close()

    def _check_timeouts(self) -> None:
        """Close the connection if the client has stalled in a head, in a body or in a response, or is idle."""
        self._timeout_timer = self.loop.call_later(TIMEOUT_CHECK_SECONDS, self._check_timeouts)
        now = perf_counter()
        settings = self._service.settings
        unsent_bytes = self.transport.get_unsent_bytes()
        if unsent_bytes != self._unsent_bytes:
            self._unsent_bytes = unsent_bytes
            self._write_progress_time = now
        stalled_seconds = now - max(self._activity_time, self._write_progress_time)
        if unsent_bytes:
            if now - self._write_progress_time > (0 if is_transfer_memory_exhausted() else settings.body_timeout):
                self.transport.abort()
        elif self.transport.is_closing():
            if stalled_seconds > LINGER_SECONDS:
                self.transport.abort()
        elif self._is_responding:
            return
        elif not self.transport.is_in_message:
            if stalled_seconds > settings.keep_alive_timeout:
                self.transport.close()
        elif stalled_seconds > settings.body_timeout:
            message = f"the request's headers did not arrive within body_timeout={settings.body_timeout:g} s"
            self._reject_request(HTTPException(408, message))
