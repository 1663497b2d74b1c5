"""The transport of one HTTP connection: queued input, memory accounting, half-close and lingering close."""

import asyncio
import socket
import sys
from collections import deque
from collections.abc import Callable

from layerserve.utils.memory_budget import memory_budget, transfer_budget

QUEUED_CHUNK_BYTES = 16 << 10  # taking one request from a chunk copies the rest of it
PROBE_DELAY_SECONDS = 0.05
MAX_PROBE_INTERVAL_SECONDS = 1.0

_RESPONSE_PREFIX = b"H"  # of "HTTP/1.1"


def is_transfer_memory_exhausted() -> bool:
    """Return whether connections hold half of the budget. Their buffers are counted even above the transfer budget."""
    return transfer_budget.used_bytes > memory_budget.limit_bytes // 2


class HttpTransport:
    """Wraps an asyncio transport, and has the methods of one that uvicorn calls."""

    def __init__(self, transport: asyncio.Transport) -> None:
        self._transport = transport
        # Attributes, which change with the state, so that an ordinary response runs no Python code here.
        self.write: Callable[[bytes], object] = transport.write
        self.is_closing: Callable[[], bool] = transport.is_closing
        self.abort = transport.abort
        self.get_write_buffer_size = transport.get_write_buffer_size
        # Input that cannot be parsed yet. Reading pauses while there is any, so it holds at most one read.
        self.queued_chunks: deque[bytes] = deque()
        self.is_in_message = False  # between the first and the last byte of a request that uvicorn parses
        self._is_reading_paused = False  # by uvicorn, for a body that the application is not reading
        self._is_at_eof = False
        self._reserved_write_bytes = 0

    def pause_reading(self) -> None:
        self._is_reading_paused = True
        self._update_reading()

    def resume_reading(self) -> None:
        self._is_reading_paused = False
        self._update_reading()

    def queue_input(self, data: bytes) -> None:
        """Put `data` at the front of the queue. If memory is exhausted, an empty chunk replaces the whole queue."""
        if len(data) > QUEUED_CHUNK_BYTES and is_transfer_memory_exhausted():
            self.discard_input()
            self.queued_chunks.append(b"")
        else:
            transfer_budget.force_reserve_bytes(len(data))
            offsets = reversed(range(0, len(data), QUEUED_CHUNK_BYTES))
            self.queued_chunks.extendleft(data[offset : offset + QUEUED_CHUNK_BYTES] for offset in offsets)
        self._update_reading()

    def pop_input(self) -> bytes:
        chunk = self.queued_chunks.popleft()
        transfer_budget.release_bytes(len(chunk))
        self._update_reading()
        return chunk

    def discard_input(self) -> None:
        if self.queued_chunks:
            transfer_budget.release_bytes(sum(map(len, self.queued_chunks)))
            self.queued_chunks.clear()

    def get_unsent_bytes(self) -> int:
        """Return 0 if the kernel has all output. Else include its queue, which shows a slow reader's progress."""
        size_bytes = self.get_write_buffer_size()
        if size_bytes and sys.platform == "linux":
            import fcntl
            import termios

            queue_size = fcntl.ioctl(self._transport.get_extra_info("socket").fileno(), termios.TIOCOUTQ, bytes(4))
            size_bytes += int.from_bytes(queue_size, sys.byteorder)
        return size_bytes

    def set_reserved_write_bytes(self, size_bytes: int) -> None:
        """Count `size_bytes` of unsent responses against the budget, instead of the previous value."""
        if size_bytes != self._reserved_write_bytes:
            transfer_budget.force_reserve_bytes(size_bytes - self._reserved_write_bytes)
            self._reserved_write_bytes = size_bytes

    def close(self) -> None:
        """Close after the unsent data. If the client may still be sending, first only shut down the writing side.

        Closing a socket with unread input resets the connection, which can destroy the response (RFC 9112 9.6).
        """
        if self.is_closing():
            return
        if self._is_at_eof or not (self.is_in_message or self.queued_chunks):
            return self._transport.close()
        self.write = lambda _: None
        self.is_closing = lambda: True
        self.discard_input()
        self._transport.resume_reading()
        try:
            self._transport.write_eof()
        except OSError:  # the client has reset the connection
            self.abort()

    def mark_eof(self, has_response_started: Callable[[], bool]) -> None:
        """Keep the connection open for the pending response, unless the client has closed its whole socket.

        A half-close and a close both arrive as EOF, but only a closed socket answers data with a reset. So if the
        response is delayed, its first byte is sent early.
        """
        self._is_at_eof = True

        def send_probe() -> None:
            if not self.is_closing() and not has_response_started():
                self.write(_RESPONSE_PREFIX)
                self.write = self._write_without_prefix
                self._poll_for_reset(PROBE_DELAY_SECONDS / 8)

        asyncio.get_running_loop().call_later(PROBE_DELAY_SECONDS, send_probe)

    def _write_without_prefix(self, data: bytes) -> None:
        self.write = self._transport.write
        self.write(data.removeprefix(_RESPONSE_PREFIX))

    def _poll_for_reset(self, interval_seconds: float) -> None:
        if self.is_closing():
            return
        if self._transport.get_extra_info("socket").getsockopt(socket.SOL_SOCKET, socket.SO_ERROR):
            return self.abort()
        next_interval_seconds = min(2 * interval_seconds, MAX_PROBE_INTERVAL_SECONDS)
        asyncio.get_running_loop().call_later(interval_seconds, self._poll_for_reset, next_interval_seconds)

    def _update_reading(self) -> None:
        if self._is_at_eof or self.is_closing():
            return
        if self._is_reading_paused or self.queued_chunks:
            self._transport.pause_reading()
        else:
            self._transport.resume_reading()
