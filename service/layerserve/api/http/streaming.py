"""Receives request bodies without holding a thread, and passes them to blocking functions."""

import asyncio
import contextlib
import io
import itertools
import queue
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

from fastapi import Request
from starlette.requests import ClientDisconnect

from layerserve.api.http.body import Inflater, check_body_size, join_chunks, parse_content_encoding
from layerserve.api.http.spool import Spool
from layerserve.serving.inference.service import STREAM_WORKING_BYTES
from layerserve.serving.processes import executors
from layerserve.serving.service import ModelService
from layerserve.utils.working_memory import WorkingMemoryScope, keep_working_bytes, require_working_bytes

MAX_PREFETCHED_CHUNKS = 8  # received before the thread reads them
# After this much of a CSV or NDJSON body, a dedicated thread may read the rest as it arrives, so it needs no disk.
MIN_INCREMENTAL_BODY_BYTES = 4 << 20
_PARSED_BYTES_PER_BYTE = 8

Result = TypeVar("Result")


class RequestBodyStream(io.RawIOBase):
    """The inflated body of a request, as a blocking stream. Create it on the event loop, and read it on a thread.

    The body is the content of `spool`, followed by the chunks that `receive_chunks` receives.
    """

    def __init__(self, request: Request, spool: Spool, max_inflated_bytes: int) -> None:
        self._request = request
        self._spool = spool
        self._loop = asyncio.get_running_loop()
        is_compressed = parse_content_encoding(request.headers.get("content-encoding")) is not None
        self._inflater = Inflater(max_inflated_bytes) if is_compressed else None
        self._received_chunks: queue.SimpleQueue[bytes | None] = queue.SimpleQueue()  # None marks the end
        self._prefetch_slots = asyncio.Semaphore(MAX_PREFETCHED_CHUNKS)
        self._error: Exception | None = None
        self._chunks = self._iter_chunks()
        self._unread = memoryview(b"")

    async def receive_chunks(self, has_more: bool) -> None:
        """Receive the rest of the body if it `has_more`, then wait for a disconnect."""
        try:
            while has_more:
                await self._prefetch_slots.acquire()
                chunk, has_more = await receive_chunk(self._request)
                self._received_chunks.put(chunk)
            self._received_chunks.put(None)
            await wait_for_disconnect(self._request)
        except Exception as error:
            self.abort_reader(error)
        else:
            self.abort_reader(ClientDisconnect())

    def abort_reader(self, error: Exception) -> None:
        """Make the thread's next read or `check_connected` raise `error`."""
        self._error = error
        self._received_chunks.put(None)

    def check_connected(self) -> None:
        """Raise if the client disconnected, or if receiving the body failed."""
        if self._error:
            raise self._error

    def readable(self) -> bool:
        return True

    def readall(self) -> bytes:
        content = join_chunks(itertools.chain([bytes(self._unread)], self._chunks))
        self._unread = memoryview(b"")
        return content

    def readinto(self, buffer: Any) -> int:
        if not self._unread:
            self._unread = memoryview(next(self._chunks, b""))
        size = min(len(buffer), len(self._unread))
        buffer[:size] = self._unread[:size]
        self._unread = self._unread[size:]
        return size

    def _iter_chunks(self) -> Iterator[bytes]:
        for chunk in self._iter_raw_chunks():
            self.check_connected()
            yield from filter(None, self._inflater.inflate_chunks(chunk) if self._inflater else [chunk])
        self.check_connected()
        if self._inflater:
            self._inflater.check_complete()

    def _iter_raw_chunks(self) -> Iterator[bytes]:
        yield from self._spool.iter_chunks()
        self._spool.close()
        for chunk in iter(self._received_chunks.get, None):
            self._loop.call_soon_threadsafe(self._prefetch_slots.release)
            yield chunk
            keep_working_bytes(0)  # a slow sender holds only the reservation of its dedicated thread


async def receive_chunk(request: Request) -> tuple[bytes, bool]:
    """Return the next chunk of the body, and whether more follow."""
    message = await request.receive()
    if message["type"] == "http.disconnect":
        raise ClientDisconnect
    return message.get("body", b""), message.get("more_body", False)


async def wait_for_disconnect(request: Request) -> None:
    """Return when the client disconnects. The body must have been read."""
    while (await request.receive())["type"] != "http.disconnect":
        pass


async def receive_body(request: Request, spool: Spool, max_bytes: int) -> None:
    """Append the rest of the body to `spool`. Raises LimitError if that then exceeds `max_bytes`."""
    while await _spool_next_chunk(request, spool, max_bytes):
        pass


async def _spool_next_chunk(request: Request, spool: Spool, max_bytes: int) -> bool:
    chunk, has_more = await receive_chunk(request)
    check_body_size(spool.size_bytes + len(chunk), max_bytes)
    await spool.append_chunk(chunk)
    return has_more


async def parse_body_on_thread(request: Request, parse: Callable[[bytes], Result]) -> Result:
    """Return `parse(body)` from a management thread."""
    max_bytes = request.app.state.service.settings.max_body_bytes
    with Spool(max_bytes) as spool:
        await receive_body(request, spool, max_bytes)
        return await executors.run_management_task(lambda: parse(join_chunks(spool.iter_chunks())))


async def process_body_on_thread(
    request: Request, service: ModelService, process: Callable[[Any, RequestBodyStream], Result], *, is_streamed: bool
) -> Result:
    """Return `process(source, body)` from a streaming thread.

    `source` is the body as a stream if `is_streamed`, and as bytes otherwise. `process` should call
    `body.check_connected` regularly.
    """
    settings = service.settings
    max_bytes = settings.max_dataset_bytes if is_streamed else settings.max_body_bytes

    def process_in_scope() -> Result:
        with WorkingMemoryScope(settings.request_timeout):
            if not is_streamed:
                return process(body.readall(), body)
            if not has_more:
                block_bytes = min(_PARSED_BYTES_PER_BYTE * spool.size_bytes, STREAM_WORKING_BYTES)
                require_working_bytes(block_bytes, "reading the data set")
                keep_working_bytes(block_bytes)
            return process(body, body)

    async with contextlib.AsyncExitStack() as stack:
        spool = stack.enter_context(Spool(2 * MIN_INCREMENTAL_BODY_BYTES if is_streamed else max_bytes))
        body = RequestBodyStream(request, spool, max_bytes)
        thread_pool = None
        has_more = True
        while has_more and not thread_pool:
            has_more = await _spool_next_chunk(request, spool, max_bytes)
            if is_streamed and has_more and spool.size_bytes >= MIN_INCREMENTAL_BODY_BYTES:
                thread_pool = service.inference.try_acquire_dedicated_thread(stack)
        thread_pool = thread_pool or await stack.enter_async_context(service.inference.acquire_stream_slot())
        receiver = asyncio.create_task(body.receive_chunks(has_more))
        try:
            return await asyncio.get_running_loop().run_in_executor(thread_pool, process_in_scope)
        finally:
            receiver.cancel()
            body.abort_reader(ClientDisconnect())  # the thread still runs if this coroutine was cancelled
