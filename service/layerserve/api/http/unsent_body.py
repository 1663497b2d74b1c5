"""Large response bodies, which are sent in chunks as the client reads them."""

import contextlib
from collections.abc import Iterator, Mapping

from starlette.responses import Response, StreamingResponse
from starlette.types import Receive, Scope, Send

from layerserve.api.http.spool import CHUNK_BYTES, Spool
from layerserve.errors import OverloadedError
from layerserve.serving.processes import executors
from layerserve.utils.memory_budget import transfer_budget

MAX_DIRECT_BODY_BYTES = CHUNK_BYTES  # a larger body is sent as an UnsentBody


class UnsentBody:
    """An asynchronous iterator over the chunks of `body`, which it owns: the caller must keep no reference.

    A body that exceeds the transfer budget moves to a temporary file before its first chunk is returned.
    """

    def __init__(self, body: bytes | Spool) -> None:
        self._unspooled_body = b""
        self._chunks: Iterator[bytes] | None = None
        self._spool = body if isinstance(body, Spool) else Spool(len(body))
        self.size_bytes = body.size_bytes if isinstance(body, Spool) else len(body)
        if not isinstance(body, Spool) and not self._spool.try_append_in_memory(body):
            transfer_budget.force_reserve_bytes(len(body))
            self._unspooled_body = body

    def __aiter__(self) -> "UnsentBody":
        return self

    async def __anext__(self) -> bytes:
        if self._chunks is None:
            self._chunks = await self._open_chunks()
        if self._unspooled_body or self._spool.is_in_memory:
            chunk = next(self._chunks, None)
        else:
            chunk = await executors.run_io_task(next, self._chunks, None)
        if chunk is None:
            self.close()
            raise StopAsyncIteration
        return chunk

    def close(self) -> None:
        self._chunks = iter(())
        self._release_unspooled_body()
        self._spool.close()

    async def _open_chunks(self) -> Iterator[bytes]:
        if body := self._unspooled_body:
            try:
                await executors.run_io_task(self._spool.write_chunk, body)
            except OverloadedError:  # the disk is full, so the body stays in memory, and later requests wait for it
                return (body[start : start + CHUNK_BYTES] for start in range(0, len(body), CHUNK_BYTES))
            self._release_unspooled_body()
        return self._spool.iter_chunks()

    def _release_unspooled_body(self) -> None:
        transfer_budget.release_bytes(len(self._unspooled_body))
        self._unspooled_body = b""

    __del__ = _release_unspooled_body


class UnsentBodyResponse(StreamingResponse):
    def __init__(
        self,
        body: bytes | Spool,
        status_code: int = 200,
        headers: Mapping[str, str] | None = None,
        media_type: str | None = None,
    ) -> None:
        self._body = UnsentBody(body)
        headers = {**(headers or {}), "content-length": str(self._body.size_bytes)}
        super().__init__(self._body, status_code, headers, media_type)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        with contextlib.closing(self._body):
            await super().__call__(scope, receive, send)


def build_response(body: bytes, media_type: str) -> Response:
    """Return a 200 response with a `body` of any size."""
    response_class = UnsentBodyResponse if len(body) > MAX_DIRECT_BODY_BYTES else Response
    return response_class(body, media_type=media_type)
