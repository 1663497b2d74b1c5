"""The HTTP protocol class of the fast path.

A prediction with an eligible head, a valid key and a model in memory gets its response here, with one write and no
asyncio task. Every other request, including each with an invalid head, goes to uvicorn unchanged.
"""

import asyncio
import weakref
from time import perf_counter
from typing import Any

from layerserve.api.fast_path.merger import RequestMerger
from layerserve.api.fast_path.request_head import ParsedRequestHead, RequestHeadCache
from layerserve.api.http.compression import (
    MIN_COMPRESSED_BYTES,
    ResponseCompressor,
    is_compressible,
    select_content_coding,
)
from layerserve.api.http.connection import TIMEOUT_CHECK_SECONDS, LimitedHttpProtocol
from layerserve.api.http.endpoints import PredictionResult
from layerserve.api.http.responses import CLIENT_CLOSED_REQUEST, JSON_MEDIA_TYPE, ResponseHeaders, build_error_response
from layerserve.api.http.unsent_body import MAX_DIRECT_BODY_BYTES, UnsentBody
from layerserve.serving.inference.request import PendingRequest
from layerserve.serving.inference.service import MAX_INLINE_BODY_BYTES
from layerserve.serving.repository.model_cache import LoadedVersion
from layerserve.utils.memory_budget import transfer_budget

MAX_ELIGIBLE_HEAD_BYTES = 4096


def _frame_chunk(data: bytes) -> bytes:
    """Return `data` in the chunked transfer coding, in which an empty chunk would end the body."""
    return b"%x\r\n%b\r\n" % (len(data), data) if data else b""


class FastPathProtocol(LimitedHttpProtocol):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        if "fast_path" not in self.app_state:  # the first connection creates the state that all of them share
            head_cache = RequestHeadCache(self._service.settings, self.app_state["authenticator"])
            self.app_state["fast_path"] = head_cache, {}
        self._head_cache: RequestHeadCache
        # By `id` of the LoadedVersion: a lookup in a WeakKeyDictionary would run Python code for every request.
        self._mergers: dict[int, RequestMerger]
        self._head_cache, self._mergers = self.app_state["fast_path"]
        self._find_version = self._service.registry.find_version
        self._inference = self._service.inference
        self._create_request_id = self._service.create_request_id
        self._request_stats = self._service.request_stats
        self._has_access_log = self._service.settings.access_log
        self._is_idle = True  # between requests, and able to write

        # The prediction that the fast path is receiving or running. `_version` is None if there is none.
        self._version: LoadedVersion | None = None
        self._head: ParsedRequestHead
        self._chunks: list[bytes] = []  # its head and body so far
        self._missing_bytes = 0
        self._pending: PendingRequest | None = None
        self._sender: asyncio.Task[None] | None = None  # writes a large or compressed response

    @property
    def _is_receiving(self) -> bool:
        return self._missing_bytes > 0 or super()._is_receiving

    @property
    def _is_responding(self) -> bool:
        return self._version is not None or super()._is_responding

    def _has_response_started(self) -> bool:
        return self._sender is not None if self._version else super()._has_response_started()

    def data_received(self, data: bytes) -> None:  # type: ignore[override]
        if self._is_idle:
            body_offset = data.find(b"\r\n\r\n", 0, MAX_ELIGIBLE_HEAD_BYTES) + 4
            head = self._head_cache[data[:body_offset]]
            if head and (version := self._find_version(head.model_name, head.version_number, head.label)):
                missing_bytes = body_offset + head.body_bytes - len(data)
                if missing_bytes < 0:
                    data = self._queue_pipelined_input(data, missing_bytes)
                    missing_bytes = 0
                if head.body_bytes <= MAX_INLINE_BODY_BYTES or transfer_budget.try_reserve_bytes(head.body_bytes):
                    self._is_idle = False
                    self._head = head
                    self._version = version
                    self._missing_bytes = missing_bytes
                    self._activity_time = perf_counter()
                    if missing_bytes:
                        self._chunks = [data[:body_offset], data[body_offset:]]
                        return
                    body = data[body_offset:]
                    merger = self._mergers.get(id(version)) or self._create_merger(version)
                    if not merger.try_add_request(self, version, head, body):
                        self.submit_body(body)
                    return
        elif self._version and self._missing_bytes:
            return self._receive_chunk(self._version, data)
        self._delegate_to_uvicorn(data)

    def connection_lost(self, exc: Exception | None) -> None:
        super().connection_lost(exc)
        if self._pending:
            self._pending.cancel_request()
        if self._sender:
            self._sender.cancel()
            self._sender = None  # its traceback references this object
        if self._version:
            self._chunks = []
            self._finish_request(CLIENT_CLOSED_REQUEST, self._head.request_id or b"-")

    def on_response_complete(self) -> None:
        super().on_response_complete()
        self._update_idle_state()

    def resume_writing(self) -> None:
        super().resume_writing()
        self._update_idle_state()

    def pause_writing(self) -> None:
        super().pause_writing()
        self._is_idle = False

    def shutdown(self) -> None:
        self._is_idle = False
        super().shutdown()

    def submit_body(self, *chunks: bytes) -> None:
        """Submit the current request, whose body is `chunks`, to the inference service."""
        if self._version:
            self._pending = pending = self._head.endpoint.create_pending_request(
                self._version, list(chunks), self.client, self._send_result
            )
            self._inference.submit_request(self._version, pending)

    def send_success(self, body: bytes, media_type: str, headers: ResponseHeaders) -> None:
        head = self._head
        request_id = head.request_id or self._create_request_id()
        if len(body) >= MIN_COMPRESSED_BYTES:
            return self._send_large_success(request_id, body, media_type, dict(headers + head.response_headers))
        if headers or media_type is not JSON_MEDIA_TYPE or self._is_closing:
            self._write_response(request_id, body, media_type, 200, headers + head.response_headers)
        elif not self.transport.is_closing():  # the most common response skips the lookup of its template
            date = self.server_state.default_headers[0][1]
            self.transport.write(head.json_response_template % (date, request_id, len(body), body))
        self._finish_request(200, request_id)

    def _send_result(self, result: PredictionResult) -> None:
        if not isinstance(result, Exception):
            return self.send_success(result.body, result.media_type, result.headers)
        request_id = self._head.request_id or self._create_request_id()
        body, media_type, status_code, headers = build_error_response(result, request_id.decode())
        self._write_response(request_id, body, media_type, status_code, headers + self._head.response_headers)
        self._finish_request(status_code, request_id)

    def _send_large_success(self, request_id: bytes, body: bytes, media_type: str, headers: dict[str, str]) -> None:
        coding = None
        if is_compressible(media_type, len(body)):
            headers["vary"] = ", ".join(filter(None, ["Accept-Encoding", headers.get("vary")]))
            coding = select_content_coding(
                self._head.endpoint.headers, self._head.http_version, self.client, media_type
            )
        if self.transport.is_closing() or (coding is None and len(body) <= MAX_DIRECT_BODY_BYTES):
            self._write_response(request_id, body, media_type, 200, tuple(headers.items()))
            return self._finish_request(200, request_id)
        if coding:
            headers |= {"content-encoding": coding, "transfer-encoding": "chunked"}
        else:
            headers["content-length"] = str(len(body))
        self._write_response_head(request_id, {"content-type": media_type, **headers})
        self._sender = self.loop.create_task(self._stream_body(request_id, UnsentBody(body), coding))
        self._sender.add_done_callback(self.tasks.discard)
        self.tasks.add(self._sender)

    def _write_response_head(self, request_id: bytes, headers: dict[str, str]) -> None:
        headers |= {"date": self.server_state.default_headers[0][1].decode(), "x-request-id": request_id.decode()}
        if self._is_closing:
            headers["connection"] = "close"
        lines = ["HTTP/1.1 200 OK", *(f"{name}: {value}" for name, value in headers.items()), "\r\n"]
        self.transport.write("\r\n".join(lines).encode())

    async def _stream_body(self, request_id: bytes, body: UnsentBody, coding: str | None) -> None:
        compressor = ResponseCompressor(coding) if coding else None
        try:
            async for chunk in body:
                await self._write_chunk(_frame_chunk(await compressor.compress_chunk(chunk)) if compressor else chunk)
            if compressor:
                await self._write_chunk(_frame_chunk(await compressor.compress_chunk(b"", is_last=True)) + b"0\r\n\r\n")
        except BaseException:
            self.transport.abort()
            raise
        finally:
            body.close()
            if compressor:
                compressor.close()
        if self._is_closing:
            self.transport.close()
        self._sender = None
        self._finish_request(200, request_id)

    async def _write_chunk(self, chunk: bytes) -> None:
        await self.flow.drain()
        if not self.transport.is_closing():
            self.transport.write(chunk)

    def _queue_pipelined_input(self, data: bytes, start_index: int) -> bytes:
        """Queue the end of `data`, which belongs to later requests, and return the rest."""
        self.transport.queue_input(data[start_index:])
        return data[:start_index]

    def _receive_chunk(self, version: LoadedVersion, data: bytes) -> None:
        if len(data) > self._missing_bytes:
            data = self._queue_pipelined_input(data, self._missing_bytes)
        self._chunks.append(data)
        self._missing_bytes -= len(data)
        if self._missing_bytes == 0:
            body_chunks = self._chunks[1:]
            self._chunks = []
            merger = self._mergers.get(id(version)) or self._create_merger(version)
            if not (
                self._head.body_format and merger.try_add_request(self, version, self._head, b"".join(body_chunks))
            ):
                self.submit_body(*body_chunks)

    def _create_merger(self, version: LoadedVersion) -> RequestMerger:
        merger = self._mergers[id(version)] = RequestMerger(self._inference.get_batcher(version))
        weakref.finalize(version, self._mergers.pop, id(version))
        return merger

    def _finish_request(self, status_code: int, request_id: bytes) -> None:
        if (version := self._version) is None:  # the client disconnected first
            return
        head = self._head
        now = perf_counter()
        seconds = now - self._activity_time
        stats = self._request_stats[head.operation, version.name, version.version]
        stats.record_request(status_code, seconds)
        if self._has_access_log:
            stats.log_request(status_code, seconds, request_id, "POST", head.path, self.client)
        if head.body_bytes > MAX_INLINE_BODY_BYTES:
            transfer_budget.release_bytes(head.body_bytes)
        self._version = None
        self._pending = None
        self._activity_time = now
        self._is_idle = not (self._is_closing or self.flow.write_paused)
        if self._queued_chunks:
            self._schedule_queued_input()

    def _fall_back_to_asgi(self) -> None:
        """Pass a request whose body is slow to the ASGI stack, which enforces `body_timeout` and `min_body_rate`."""
        if self._head.body_bytes > MAX_INLINE_BODY_BYTES:
            transfer_budget.release_bytes(self._head.body_bytes)
        data = b"".join(self._chunks)
        self._version = None
        self._missing_bytes = 0
        self._chunks = []
        self._delegate_to_uvicorn(data)

    def _delegate_to_uvicorn(self, data: bytes) -> None:
        super().data_received(data)
        self._update_idle_state()

    def _update_idle_state(self) -> None:
        is_closing = self._is_closing or self.transport.is_closing()
        self._is_idle = not (is_closing or self._is_receiving or self._is_responding or self.flow.write_paused)

    def _reject_request(self, error: Exception) -> None:
        self._is_idle = False
        super()._reject_request(error)

    def _check_timeouts(self) -> None:
        if self._version and self._missing_bytes and perf_counter() - self._activity_time > TIMEOUT_CHECK_SECONDS:
            self._fall_back_to_asgi()
        super()._check_timeouts()

    def _close_if_idle(self) -> None:
        if self._version is None:
            super()._close_if_idle()
