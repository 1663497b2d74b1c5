"""Request bodies: the format that a Content-Type selects, the size and rate limits, and decompression."""

import asyncio
import io
import zlib
from collections.abc import Iterable, Iterator
from time import monotonic
from typing import Any

from starlette.types import Message, Receive, Scope

from layerserve import data
from layerserve.errors import InputError, LimitError, SlowBodyError, UnsupportedMediaTypeError
from layerserve.serving.settings import Settings
from layerserve.serving.sources.transfer_rate import TransferRateMonitor
from layerserve.utils.formatting import format_value
from layerserve.utils.working_memory import require_working_bytes

_DEADLINE_CHECK_INTERVAL_SECONDS = 0.25
_INFLATE_INPUT_BYTES = 64 << 10
_INFLATE_OUTPUT_BYTES = 1 << 20
_GZIP_OR_ZLIB_WBITS = zlib.MAX_WBITS | 32


def get_body_format(content_type: str | None) -> data.DataFormat:
    """Return the format of a body with this Content-Type. The format selects both the parser and the size limit.

    A missing or unknown media type means JSON, because `curl -d` labels JSON as a URL-encoded form.
    """
    return data.get_format_by_media_type(content_type or "") or "json"


class BodyLimiter:
    """Enforces a size limit, `body_timeout` and `min_body_rate` on request bodies."""

    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        # One timer checks all deadlines, because a timer per request would cost more than a small prediction.
        self._deadlines: dict[asyncio.Task[Any], float] = {}
        self._expired_tasks: set[asyncio.Task[Any]] = set()
        self._timer: asyncio.TimerHandle | None = None

    def wrap_receive(self, scope: Scope, receive: Receive, max_bytes: int) -> Receive:
        """Return an ASGI `receive` that raises LimitError after `max_bytes`, and SlowBodyError for a slow sender.

        Raises LimitError immediately if Content-Length exceeds `max_bytes`.
        """
        _check_content_length(scope, max_bytes)
        rate_monitor = TransferRateMonitor(self.settings)
        last_return_time = monotonic()
        received_bytes = 0
        is_complete = False

        async def receive_within_limits() -> Message:
            nonlocal last_return_time, received_bytes, is_complete
            if is_complete:  # the caller is only waiting for a disconnect
                return await receive()
            # The time that the server spent on the previous chunk does not count against the sender.
            rate_monitor.deadline += monotonic() - last_return_time
            message = await self._receive_before(receive, rate_monitor.deadline)
            chunk_bytes = len(message.get("body", b""))
            received_bytes += chunk_bytes
            check_body_size(received_bytes, max_bytes)
            rate_monitor.record_bytes(chunk_bytes)
            last_return_time = monotonic()
            is_complete = not message.get("more_body")
            return message

        return receive_within_limits

    async def _receive_before(self, receive: Receive, deadline: float) -> Message:
        task = asyncio.current_task()
        assert task
        self._deadlines[task] = deadline
        if self._timer is None:
            self._schedule_deadline_check()
        try:
            return await receive()
        except asyncio.CancelledError:
            if task not in self._expired_tasks:
                raise
            self._expired_tasks.remove(task)
            if task.uncancel() > 0:  # the task was also cancelled for another reason
                raise
            raise SlowBodyError(
                f"the request body arrived too slowly: the limits are body_timeout={self.settings.body_timeout:g} s "
                f"without data, and min_body_rate={self.settings.min_body_rate:,} bytes per second"
            ) from None
        finally:
            del self._deadlines[task]

    def _schedule_deadline_check(self) -> None:
        loop = asyncio.get_running_loop()
        self._timer = loop.call_later(_DEADLINE_CHECK_INTERVAL_SECONDS, self._cancel_expired_tasks)

    def _cancel_expired_tasks(self) -> None:
        now = monotonic()
        for task, deadline in self._deadlines.items():
            if deadline < now and task not in self._expired_tasks:
                self._expired_tasks.add(task)
                task.cancel()
        self._timer = None
        if self._deadlines:
            self._schedule_deadline_check()


def _check_content_length(scope: Scope, max_bytes: int) -> None:
    for name, value in scope["headers"]:
        if name == b"content-length":
            if value.isdigit():
                check_body_size(int(value), max_bytes)
            return


def check_body_size(size_bytes: int, max_bytes: int) -> None:
    if size_bytes > max_bytes:
        raise LimitError(f"the request body exceeds the limit of {max_bytes:,} bytes for this operation and format")


def parse_content_encoding(header: str | None) -> str | None:
    """Return the encoding that a Content-Encoding header names, or None for an uncompressed body."""
    encoding = (header or "identity").strip().lower()
    if encoding not in ("identity", "gzip", "x-gzip", "deflate"):
        raise UnsupportedMediaTypeError(f"Content-Encoding: expected gzip or deflate, got {format_value(header)}")
    return None if encoding == "identity" else encoding


class Inflater:
    """Decompresses gzip or zlib data incrementally, and raises LimitError after `max_bytes` of output."""

    def __init__(self, max_bytes: int) -> None:
        self._max_bytes = max_bytes
        self._inflated_bytes = 0
        self._decompressor = zlib.decompressobj(_GZIP_OR_ZLIB_WBITS)

    def inflate_chunks(self, compressed: bytes) -> Iterator[bytes]:
        """Yield the decompressed chunks of `compressed`, which continues the data of the previous calls."""
        # zlib copies the input that it leaves unconsumed, so it is fed in small slices.
        for start in range(0, len(compressed), _INFLATE_INPUT_BYTES):
            pending_input = compressed[start : start + _INFLATE_INPUT_BYTES]
            has_pending_output = False
            while pending_input or has_pending_output:
                if self._decompressor.eof:  # a gzip file may consist of several concatenated members
                    self._decompressor = zlib.decompressobj(_GZIP_OR_ZLIB_WBITS)
                decompressor = self._decompressor
                try:
                    chunk = decompressor.decompress(pending_input, _INFLATE_OUTPUT_BYTES)
                except zlib.error as error:
                    raise InputError(f"the request body is not valid gzip or deflate data: {error}") from None
                self._inflated_bytes += len(chunk)
                if self._inflated_bytes > self._max_bytes:
                    raise LimitError(f"the inflated request body exceeds the limit of {self._max_bytes:,} bytes")
                pending_input = decompressor.unused_data if decompressor.eof else decompressor.unconsumed_tail
                has_pending_output = len(chunk) == _INFLATE_OUTPUT_BYTES and not decompressor.eof
                yield chunk

    def check_complete(self) -> None:
        if not self._decompressor.eof:
            raise InputError("the compressed request body is truncated")


def inflate_body(body: bytes, encoding: str | None, max_bytes: int) -> bytes:
    """Return `body`, decompressed to at most `max_bytes` if `encoding` is set."""
    if not encoding:
        return body
    inflater = Inflater(max_bytes)
    inflated_body = join_chunks(inflater.inflate_chunks(body), "the inflated request body")
    inflater.check_complete()
    return inflated_body


def join_chunks(chunks: Iterable[bytes], description: str = "the request body") -> bytes:
    """Return the concatenation of `chunks`, and reserve working memory for it as it grows."""
    content = io.BytesIO()
    for chunk in chunks:
        require_working_bytes(content.tell() + len(chunk), description)
        content.write(chunk)
    return content.getvalue()
