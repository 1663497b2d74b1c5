"""Multipart bodies, parsed in memory or streamed to a staging directory, and bodies that are a single file."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from fastapi import Request
from python_multipart import MultipartParser
from python_multipart.exceptions import FormParserError
from python_multipart.multipart import parse_options_header

from layerserve.api.http.streaming import receive_chunk
from layerserve.errors import InputError, LimitError, UnsupportedMediaTypeError
from layerserve.serving.processes import executors
from layerserve.serving.storage.staging import StagingDirectory
from layerserve.utils.formatting import format_value, quote_value
from layerserve.utils.memory_budget import transfer_budget

MAX_PART_COUNT = 10_000
MAX_PART_HEADER_BYTES = 8192

_WRITE_BLOCK_BYTES = 1 << 20


@dataclass(frozen=True)
class PartHeaders:
    """The headers of one part. `file_name` is None if Content-Disposition has no `filename`."""

    field_name: str
    file_name: str | None
    media_type: str


class MultipartReader:
    """Parses a multipart body incrementally, within MAX_PART_COUNT and MAX_PART_HEADER_BYTES.

    `begin_part` is called with the headers of each part, and then `write_content` with each chunk of its content.
    """

    def __init__(
        self,
        boundary: bytes,
        begin_part: Callable[[PartHeaders], object],
        write_content: Callable[[memoryview], object],
    ) -> None:
        self._begin_part = begin_part
        self._write_content = write_content
        self._part_count = 0
        self._is_complete = False
        self._headers: dict[bytes, bytes] = {}
        self._header_bytes = 0
        self._header_name = bytearray()
        self._header_value = bytearray()
        try:
            self._parser = MultipartParser(
                boundary,
                {
                    "on_part_begin": self._begin_headers,
                    "on_header_field": partial(self._extend_header, self._header_name),
                    "on_header_value": partial(self._extend_header, self._header_value),
                    "on_header_end": self._store_header,
                    "on_headers_finished": self._finish_headers,
                    "on_part_data": self._forward_content,
                    "on_end": self._mark_complete,
                },
            )
        except FormParserError as error:
            raise InputError(f"Content-Type: the multipart boundary is malformed: {error}") from None

    def parse_chunk(self, chunk: bytes) -> None:
        try:
            self._parser.write(chunk)
        except FormParserError as error:
            raise InputError(f"the multipart body is malformed: {error}") from None

    def check_complete(self) -> None:
        if not self._is_complete:
            raise InputError("the multipart body ends before its closing boundary")

    def _begin_headers(self) -> None:
        if self._part_count == MAX_PART_COUNT:
            raise LimitError(f"the multipart body exceeds the limit of {MAX_PART_COUNT:,} parts")
        self._part_count += 1
        self._headers.clear()
        self._header_bytes = 0

    def _extend_header(self, buffer: bytearray, chunk: bytes, start: int, end: int) -> None:
        self._header_bytes += end - start
        if self._header_bytes > MAX_PART_HEADER_BYTES:
            raise LimitError(f"the headers of a multipart part exceed the limit of {MAX_PART_HEADER_BYTES:,} bytes")
        buffer.extend(chunk[start:end])

    def _store_header(self) -> None:
        self._headers[bytes(self._header_name).lower()] = bytes(self._header_value)
        self._header_name.clear()
        self._header_value.clear()

    def _finish_headers(self) -> None:
        _, options = parse_options_header(self._headers.get(b"content-disposition"))
        field_name = options.get(b"name", b"").decode(errors="replace")
        file_name = options[b"filename"].decode(errors="replace") if b"filename" in options else None
        self._begin_part(PartHeaders(field_name, file_name, self._headers.get(b"content-type", b"").decode("latin-1")))

    def _forward_content(self, chunk: bytes, start: int, end: int) -> None:
        self._write_content(memoryview(chunk)[start:end])

    def _mark_complete(self) -> None:
        self._is_complete = True


def is_multipart_type(content_type: str) -> bool:
    return content_type.lower().startswith("multipart/")


def is_multipart(request: Request) -> bool:
    return is_multipart_type(request.headers.get("content-type", ""))


def _parse_boundary(content_type: str | bytes) -> bytes:
    _, options = parse_options_header(content_type)
    if not options.get(b"boundary"):
        raise InputError("Content-Type: a multipart body needs a boundary; let the HTTP client set this header")
    return options[b"boundary"]


def parse_form_boundary(content_type: bytes) -> bytes | None:
    """Return the boundary of a multipart/form-data Content-Type, or None for any other media type."""
    media_type, _ = parse_options_header(content_type)
    return _parse_boundary(content_type) if media_type == b"multipart/form-data" else None


def parse_form_files(body: bytes, boundary: bytes) -> list[tuple[str, bytes]]:
    """Return the field name and content of each part of `body`, in order. Raise InputError for a text field."""
    parts: list[tuple[PartHeaders, list[memoryview]]] = []

    def begin_part(headers: PartHeaders) -> None:
        parts.append((headers, []))

    def append_content(chunk: memoryview) -> None:
        _, chunks = parts[-1]
        chunks.append(chunk)

    reader = MultipartReader(boundary, begin_part, append_content)
    reader.parse_chunk(body)
    reader.check_complete()
    files = []
    for headers, chunks in parts:
        content = b"".join(chunks)
        if headers.file_name is None and content.isascii():
            raise InputError(
                f"form field {format_value(headers.field_name)}: expected a file, got text; "
                "options go in the URL's query"
            )
        files.append((headers.field_name, content))
    return files


async def receive_file(request: Request, staging: StagingDirectory, file_name: str) -> None:
    """Stream the body of `request` to the file `file_name` in `staging`."""
    staging.open_file(file_name)
    await _stream_body(request, staging.write_chunk)


async def receive_parts(
    request: Request, staging: StagingDirectory, get_file_name: Callable[[PartHeaders], str]
) -> dict[str, PartHeaders]:
    """Stream each part to the file `get_file_name(headers)` in `staging`, and return the headers by file name."""
    parts: dict[str, PartHeaders] = {}

    def begin_part(headers: PartHeaders) -> None:
        file_name = get_file_name(headers)
        staging.open_file(file_name)
        parts[file_name] = headers

    reader = MultipartReader(_parse_boundary(request.headers["content-type"]), begin_part, staging.write_chunk)
    await _stream_body(request, reader.parse_chunk)
    reader.check_complete()
    return parts


async def _stream_body(request: Request, write_block: Callable[[bytes], object]) -> None:
    """Call `write_block` on the I/O executor with consecutive blocks of the body."""
    if (encoding := request.headers.get("content-encoding", "identity")) != "identity":
        raise UnsupportedMediaTypeError(
            f"Content-Encoding: expected identity for uploaded files, got {quote_value(encoding)}; "
            "send a zip file to compress them"
        )
    has_more = True
    while has_more:
        block = bytearray()
        try:
            while has_more and len(block) < _WRITE_BLOCK_BYTES:
                chunk, has_more = await receive_chunk(request)
                block += chunk
                if not transfer_budget.try_reserve_bytes(len(chunk)):  # a slow sender must not keep this block
                    transfer_budget.force_reserve_bytes(len(chunk))
                    break
            if block:
                await executors.run_io_task(write_block, bytes(block))
        finally:
            transfer_budget.release_bytes(len(block))
