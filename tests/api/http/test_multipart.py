"""The multipart reader, through the in-memory parser and through an upload."""

import pytest

from layerserve.api.http.multipart import (
    MAX_PART_COUNT,
    MultipartReader,
    PartHeaders,
    parse_form_boundary,
    parse_form_files,
)
from layerserve.errors import InputError, LimitError
from tests.api.wire import assert_error_response

BOUNDARY = b"boundary"
CLOSING_BOUNDARY = b"--boundary--\r\n"


def build_part(content, disposition=b'name="file"; filename="a.bin"', extra_headers=b""):
    return b"--boundary\r\nContent-Disposition: form-data; %b\r\n%b\r\n%b\r\n" % (disposition, extra_headers, content)


LARGE_HEADER_PART = build_part(b"x", extra_headers=b"X-Padding: %b\r\n" % (b"a" * 3000) * 3)


@pytest.mark.parametrize("chunk_bytes", [1, 7, 1000])
def test_reader_any_chunk_size_returns_same_parts(chunk_bytes):
    content = b"first\r\n--bound\xff"
    body = build_part(content, extra_headers=b"content-type: text/csv\r\n") + build_part(b"", b'name="empty"')
    body += CLOSING_BOUNDARY
    parts = []
    reader = MultipartReader(
        BOUNDARY, lambda headers: parts.append((headers, bytearray())), lambda chunk: parts[-1][1].extend(chunk)
    )
    for start in range(0, len(body), chunk_bytes):
        reader.parse_chunk(body[start : start + chunk_bytes])
    reader.check_complete()
    assert parts == [(PartHeaders("file", "a.bin", "text/csv"), content), (PartHeaders("empty", None, ""), b"")]


def test_parse_form_files_binary_or_named_parts_returns_files():
    body = build_part(b"\x89PNG", b'name="a"') + build_part(b"text", b'name="b"; filename=""') + CLOSING_BOUNDARY
    assert parse_form_files(body, BOUNDARY) == [("a", b"\x89PNG"), ("b", b"text")]


@pytest.mark.parametrize(
    ("body", "error_class", "message"),
    [
        pytest.param(build_part(b"x"), InputError, "closing boundary", id="truncated"),
        pytest.param(b"--boundary\r\ninvalid header\r\n\r\n", InputError, "malformed", id="malformed"),
        pytest.param(build_part(b"1", b'name="top_k"') + CLOSING_BOUNDARY, InputError, "got text", id="text_field"),
        pytest.param(build_part(b"x") * (MAX_PART_COUNT + 1), LimitError, "10,000 parts", id="part_count"),
        pytest.param(LARGE_HEADER_PART + CLOSING_BOUNDARY, LimitError, "8,192 bytes", id="header_size"),
    ],
)
def test_parse_form_files_invalid_body_raises_error(body, error_class, message):
    with pytest.raises(error_class, match=message):
        parse_form_files(body, BOUNDARY)


def test_parse_form_boundary_missing_boundary_raises_input_error():
    assert parse_form_boundary(b"application/json") is None
    with pytest.raises(InputError, match="needs a boundary"):
        parse_form_boundary(b"multipart/form-data")


def test_upload_oversized_part_headers_returns_413(server):
    headers = {"content-type": "multipart/form-data; boundary=boundary"}
    response = server.client.post("/v1/models/api-parts", content=LARGE_HEADER_PART + CLOSING_BOUNDARY, headers=headers)
    assert "8,192 bytes" in assert_error_response(response, 413)
