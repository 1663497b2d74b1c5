"""The choice of a response's content coding. tests/api/fast_path/test_protocol.py tests it on a server."""

import pytest

from layerserve.api.http.compression import MIN_COMPRESSED_BYTES, is_compressible, select_content_coding

JSON = "application/json"
BINARY = "application/octet-stream"
LOCAL_ADDRESS = "10.1.2.3"
PUBLIC_ADDRESS = "8.8.8.8"
BROWSER_DEFAULT = "gzip, deflate, br, zstd"


@pytest.mark.parametrize(
    ("accept_encoding", "address", "media_type", "expected"),
    [
        ("gzip", LOCAL_ADDRESS, BINARY, "gzip"),
        ("X-GZIP", LOCAL_ADDRESS, JSON, "gzip"),
        ("deflate", LOCAL_ADDRESS, JSON, "deflate"),
        ("*", LOCAL_ADDRESS, JSON, "gzip"),
        ("gzip;q=0, *", LOCAL_ADDRESS, JSON, "deflate"),
        ("br, gzip;q=0.8", LOCAL_ADDRESS, JSON, "gzip"),
        ("gzip, deflate, identity;q=0", LOCAL_ADDRESS, JSON, "gzip"),
        ("gzip;q=0.5, identity", PUBLIC_ADDRESS, JSON, None),
        ("gzip;q=0", PUBLIC_ADDRESS, JSON, None),
        ("identity", PUBLIC_ADDRESS, JSON, None),
        ("br", PUBLIC_ADDRESS, JSON, None),
        ("", PUBLIC_ADDRESS, JSON, None),
        (BROWSER_DEFAULT, "127.0.0.1", JSON, None),
        (BROWSER_DEFAULT, LOCAL_ADDRESS, JSON, None),
        (BROWSER_DEFAULT, PUBLIC_ADDRESS, JSON, "gzip"),
        (BROWSER_DEFAULT, "2001:4860:4860::8888", "text/csv; charset=utf-8", "gzip"),
        (BROWSER_DEFAULT, PUBLIC_ADDRESS, BINARY, None),
    ],
)
def test_select_content_coding_header_and_address_give_expected_coding(accept_encoding, address, media_type, expected):
    headers = {b"accept-encoding": accept_encoding.encode()}
    assert select_content_coding(headers, "1.1", (address, 1), media_type) == expected
    assert select_content_coding(headers, "1.0", (address, 1), media_type) is None
    headers[b"x-forwarded-for"] = f"{address}, 172.16.0.1".encode()
    assert select_content_coding(headers, "1.1", ("172.16.0.2", 1), media_type) == expected


def test_is_compressible_small_or_compressed_body_returns_false():
    assert is_compressible(JSON, MIN_COMPRESSED_BYTES)
    assert not is_compressible(JSON, MIN_COMPRESSED_BYTES - 1)
    assert not is_compressible("application/zip", MIN_COMPRESSED_BYTES)
