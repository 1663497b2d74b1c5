"""With and without the fast path, the server follows HTTP/1.1 however the bytes of a request arrive."""

import gzip
import itertools
import json
import random
import resource
import socket
import time
import zlib
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress

import pytest

from tests.api.wire import RawClient, build_raw_request, build_slow_model, get_metric_value
from tests.server import ServerProcess, build_linear_model, wait_until

PATH = "/v1/models/api-connection:predict"
SLOW_PATH = "/v1/models/api-slow:predict"
LIVE_REQUEST = b"GET /v2/health/live HTTP/1.1\r\nHost: localhost\r\n\r\n"
UPGRADE_HEADERS = ["Connection: Upgrade, HTTP2-Settings", "Upgrade: h2c", "HTTP2-Settings: AAMAAABk"]
OPEN_FILE_LIMIT = 256


def build_request(value, *headers, row_count=1, **options):
    return build_raw_request(PATH, {"instances": [[value, 0, 0, 0]] * row_count}, *headers, **options)


def build_padded_request(head_bytes):
    padding_size = head_bytes - build_request(1, "X-Padding: ").index(b"\r\n\r\n") - 4
    return build_request(1, "X-Padding: " + "a" * padding_size)


def read_prediction(client):
    status, _, body = client.read_response()
    assert status == 200, body
    return body["predictions"][0][0]


@pytest.fixture(scope="module", params=["--fast-path", "--no-fast-path"])
def server(request, tmp_path_factory):
    def limit_open_files():
        resource.setrlimit(resource.RLIMIT_NOFILE, (OPEN_FILE_LIMIT // 2, OPEN_FILE_LIMIT))

    options = [request.param, "--cors-origin", "https://app.example", "--keep-alive-timeout", 3]
    with ServerProcess(tmp_path_factory.mktemp("protocol"), *options, preexec_fn=limit_open_files) as process:
        process.client.post("/v1/models/api-slow?initialize=true", json=build_slow_model(500)).raise_for_status()
        process.upload_model("api-connection", build_linear_model(1)).raise_for_status()
        process.client.post(PATH, json={"instances": [[0] * 4]}).raise_for_status()
        yield process


@pytest.fixture
def client(server):
    with RawClient(server) as raw_client:
        yield raw_client


def test_protocol_request_split_at_any_offset_succeeds(client):
    request = build_request(7)
    for offset in range(1, len(request)):
        client.send(request[:offset])
        time.sleep(0.001)
        client.send(request[offset:])
        assert read_prediction(client) == 7


def test_protocol_pipelined_requests_get_responses_in_order(client):
    client.send(build_request(1) + build_request(2) + LIVE_REQUEST + build_request(3))
    assert [read_prediction(client), read_prediction(client), client.read_response()[2], read_prediction(client)] == [
        1,
        2,
        {"live": True},
        3,
    ]
    for value in range(4, 10):  # the large ones are still on a thread when the next arrives
        client.send(build_request(value, row_count=1 if value % 2 else 20_000))
        time.sleep(0.002)
    assert [read_prediction(client) for _ in range(4, 10)] == list(range(4, 10))


@pytest.mark.parametrize("seed", range(12))
def test_protocol_pipeline_in_any_segments_gets_same_responses_in_order(client, seed):
    generator = random.Random(seed)
    requests = []
    expected = []
    for value in range(30):
        rows = [[value, 0, 0, 0]] * generator.choice([1, 1, 1, 3, 2000, 25_000 if seed % 4 == 0 else 1])
        body = json.dumps({"instances": rows}).replace(" ", generator.choice(["", "\r\n\r\n"]), 5).encode()
        headers = generator.choice([[], [], UPGRADE_HEADERS, ["X-Padding: " + "a" * 40_000], ["Accept-Encoding: gzip"]])
        options = {}
        if generator.random() < 0.3:
            trailers = generator.choice([b"", b"Content-Type: text/csv\r\n"])
            options = {"chunk_size": generator.randint(1 + len(body) // 50, len(body)), "trailers": trailers}
        request, response = generator.choice(
            [
                *[(build_raw_request(PATH, body, *headers, **options), (200, {"predictions": rows}))] * 4,
                (build_raw_request("/v1/models/api-none:predict", body, *headers, **options), (404, None)),
                (LIVE_REQUEST, (200, {"live": True})),
            ]
        )
        requests.append(generator.choice([b"", b"", b"\r\n"]) + request)
        expected.append(response)
    data = b"".join(requests)
    # Most cuts are next to a line break, where the parser changes its state.
    line_ends = [data.find(b"\r\n", generator.randrange(len(data))) for _ in range(3 * seed)]
    line_ends += [len(b"".join(requests[:count])) - 2 for count in generator.sample(range(1, 31), 2 * seed)]
    cuts = sorted({0, len(data), *(max(0, index + generator.randint(-2, 4)) for index in line_ends)})

    def send_segments():
        for start, end in itertools.pairwise(cuts):
            client.send(data[start:end])
            time.sleep(0.001)

    actual = []
    with ThreadPoolExecutor(1) as pool:
        sender = pool.submit(send_segments)
        for _ in requests:
            status, headers, body = client.read_raw_response()
            body = gzip.decompress(body) if "content-encoding" in headers else body
            actual.append((status, json.loads(body) if status == 200 else None))
        sender.result()
    assert actual == expected


def test_protocol_long_pipeline_gets_every_response(client):
    request_count = 1500  # more bytes than one head may have
    with ThreadPoolExecutor(1) as pool:
        pool.submit(client.send, b"".join(map(build_request, range(request_count))))
        assert [read_prediction(client) for _ in range(request_count)] == list(range(request_count))


def test_protocol_pipeline_with_unread_responses_gets_backpressure(server, client):
    requests = build_request(1, row_count=3000) * 20
    client.socket.settimeout(1)
    with pytest.raises(TimeoutError):
        for _ in range((100 << 20) // len(requests)):  # far more than the kernel buffers
            client.send(requests)
    assert server.client.get("/v2/health/live").status_code == 200
    client.socket.settimeout(30)
    assert read_prediction(client) == 1


def test_protocol_malformed_request_after_valid_ones_gets_response_in_order(client):
    client.send(build_request(1, row_count=20_000) + build_request(2) + b"NOT HTTP\r\n\r\n" + b"x" * 100_000)
    assert [read_prediction(client), read_prediction(client), client.read_response()[0]] == [1, 2, 400]
    assert client.is_closed()


@pytest.mark.parametrize("chunk_size", [None, 7])
@pytest.mark.parametrize("headers", [UPGRADE_HEADERS, ["Connection: upgrade", "Upgrade: websocket"]])
def test_protocol_upgrade_header_is_ignored_and_keeps_body(client, headers, chunk_size):
    request = build_request(3, *headers, chunk_size=chunk_size)
    body_offset = request.index(b"\r\n\r\n") + 4
    client.send(request + request[:body_offset])
    assert read_prediction(client) == 3
    time.sleep(0.02)
    client.send(request[body_offset:] + build_request(4))
    assert [read_prediction(client), read_prediction(client)] == [3, 4]


def test_protocol_chunked_body_with_many_empty_lines_succeeds(client):
    client.send(build_raw_request(PATH, b"\r\n" * 5000 + b'{"instances": [[6, 0, 0, 0]]}', chunk_size=4096) * 2)
    assert [read_prediction(client), read_prediction(client)] == [6, 6]


def test_protocol_half_close_gets_pending_responses(server, client):
    slow_request = build_raw_request(SLOW_PATH, {"instances": [[1, 2, 3, 4]] * 400})
    client.send(LIVE_REQUEST + build_request(1) + slow_request)
    client.socket.shutdown(socket.SHUT_WR)
    assert client.read_response()[2] == {"live": True}
    assert read_prediction(client) == 1
    assert len(client.read_response()[2]["predictions"]) == 400
    assert client.is_closed()


def test_protocol_full_close_cancels_prediction(server):
    with RawClient(server) as client:
        client.send(build_raw_request(SLOW_PATH, {"instances": [[1, 2, 3, 4]] * 30_000}))
    wait_until(lambda: get_metric_value(server, "requests_total", model="api-slow", code="499") == 1, timeout=20)


def test_protocol_http_10_keep_alive_is_honored(client):
    for value in (1, 2):
        client.send(build_request(value, "Connection: keep-alive").replace(b"HTTP/1.1\r\nHost: localhost", b"HTTP/1.0"))
        _, headers, body = client.read_response()
        assert (headers["connection"], body["predictions"][0][0]) == ("keep-alive", value)
    client.send(build_request(3).replace(b"HTTP/1.1", b"HTTP/1.0"))
    assert read_prediction(client) == 3
    assert client.is_closed()


def test_protocol_early_response_to_large_body_reaches_client(client):
    client.send(build_raw_request("/v1/models/api-none:predict", b" " * 8_000_000, "Connection: close"))
    assert client.read_response()[0] == 404
    assert client.is_closed()


def test_protocol_body_resembling_request_is_not_executed(client):
    inner = build_request(1)
    outer = build_raw_request("/v1/models/api-none:predict", inner)
    client.send(outer[: -len(inner)])
    assert client.read_response()[0] == 404
    client.send(inner)
    time.sleep(0.01)
    client.send(build_request(2))
    assert read_prediction(client) == 2


def test_protocol_stalled_body_gets_response(client):
    client.send(build_request(5)[:-3])
    time.sleep(2.1)
    client.send(build_request(5)[-3:])
    assert read_prediction(client) == 5


def test_protocol_connection_close_header_closes_connection(client):
    client.send(build_request(1, "Connection: close"))
    assert read_prediction(client) == 1
    assert client.is_closed()


@pytest.mark.parametrize("header", ["Content-Length: 5", "Transfer-Encoding: chunked", "Bad Name: x"])
def test_protocol_ambiguous_head_returns_400(client, header):
    client.send(build_request(1, header))
    status, _, body = client.read_response()
    assert (status, list(body)) == (400, ["error"])
    assert client.is_closed()


@pytest.mark.parametrize(
    ("old", "new", "expected_status", "expected_text"),
    [
        (b"Host: localhost\r\n", b"", 400, "Host: expected exactly one such header, got 0"),
        (b"Host: localhost", b"Host: localhost\r\nHost: localhost", 400, "Host: expected exactly one"),
        (b"Host: localhost", b"Host: local host/", 400, "Host: expected HOST or HOST:PORT"),
        (b"HTTP/1.1", b"HTTP/2.0", 505, "got HTTP/2.0"),
        (b"POST " + PATH.encode(), b"CONNECT localhost:80", 501, "CONNECT"),
        (b"\r\n", b"\n", 400, "not valid HTTP/1.1"),
        (b"Content-Length: 29", b"Transfer-Encoding: gzip, chunked", 501, 'got "gzip, chunked"'),
        (b"Content-Length: 29", b"Transfer-Encoding: gzip", 400, "expected chunked"),
        (b"Content-Length: 29", b"Transfer-Encoding: chunked", 400, "chunk size"),
    ],
)
def test_protocol_invalid_request_returns_error_and_closes(client, old, new, expected_status, expected_text):
    client.send(build_request(1).replace(old, new))
    status, _, body = client.read_response()
    assert status == expected_status
    assert expected_text in body["error"]
    assert client.is_closed()


@pytest.mark.parametrize("segment_size", [1000, 1 << 20])
@pytest.mark.parametrize(
    ("request_bytes", "expected_status"),
    [
        pytest.param(build_padded_request(65_536), 200, id="at the limit"),
        pytest.param(build_padded_request(65_537), 431, id="one byte more"),
        pytest.param(build_padded_request(400_000), 431, id="several reads"),
        pytest.param(build_request(1, *["A: b"] * 2000), 431, id="header count"),
        pytest.param(build_request(1, chunk_size=50, trailers=b"A: %b\r\n" % (b"a" * 600_000)), 431, id="trailers"),
    ],
)
def test_protocol_head_size_is_limited_in_any_segments(client, request_bytes, expected_status, segment_size):
    data = build_request(2) + request_bytes
    for offset in range(0, len(data), segment_size):
        client.send(data[offset : offset + segment_size])
    assert [read_prediction(client), client.read_response()[0]] == [2, expected_status]


def test_protocol_request_id_is_unique_or_echoed(client):
    ids = []
    for headers in ([], [], ["X-Request-Id: mine-1"], ["X-Request-Id: <not allowed>"]):
        client.send(build_request(1, *headers))
        ids.append(client.read_response()[1]["x-request-id"])
    assert len(set(ids)) == 4
    assert ids[2] == "mine-1"
    assert "<" not in ids[3]


@pytest.mark.parametrize("header", ["X-Request-Id:mine", "x-request-id: \tmine "])
def test_protocol_response_headers_do_not_depend_on_path(client, header):
    client.send(build_request(1, header, "traceparent: 00-ab-cd-01"))
    headers = client.read_response()[1]
    assert sorted(headers) == ["content-length", "content-type", "date", "vary", "x-request-id"]
    assert (headers["x-request-id"], headers["vary"]) == ("mine", "Origin")


@pytest.mark.parametrize(("value", "row_count", "expected_status"), [(1, 1, 200), (1, 1000, 200), ("a", 1, 400)])
@pytest.mark.parametrize(
    ("origins", "expected_origin"),
    [
        (["https://app.example"], "https://app.example"),
        (["https://APP.example"], None),
        (["https://other.example", "https://app.example"], None),
        ([""], None),
    ],
)
def test_protocol_origin_gets_cors_headers(client, origins, expected_origin, value, row_count, expected_status):
    client.send(build_request(value, *(f"Origin: {origin}" for origin in origins), row_count=row_count))
    status, headers, _ = client.read_response()
    assert (status, headers["access-control-allow-origin"]) == (expected_status, expected_origin)
    assert headers["access-control-expose-headers"] == "retry-after, x-request-id, inference-header-content-length"
    assert headers.get_all("vary") == ["Origin" if row_count == 1 else "Accept-Encoding, Origin"]


@pytest.mark.parametrize("row_count", [1000, 40_000])
@pytest.mark.parametrize(
    ("headers", "expected_coding"),
    [
        ([], None),
        (["Accept-Encoding: gzip"], "gzip"),
        (["Accept-Encoding: gzip;q=0.5", "Accept-Encoding: deflate"], "deflate"),
        (["Accept-Encoding: gzip, deflate"], None),
        (["Accept-Encoding: gzip, deflate", "X-Forwarded-For: 8.8.8.8, 10.0.0.1"], "gzip"),
    ],
)
def test_protocol_large_response_follows_accept_encoding(client, headers, expected_coding, row_count):
    client.send(build_request(5, *headers, row_count=row_count) + build_request(6, *headers))
    _, response_headers, body = client.read_raw_response()
    assert response_headers["content-encoding"] == expected_coding
    assert response_headers.get_all("vary") == ["Accept-Encoding, Origin"]
    decompress = {"gzip": gzip.decompress, "deflate": zlib.decompress, None: bytes}[expected_coding]
    assert json.loads(decompress(body)) == {"predictions": [[5, 0, 0, 0]] * row_count}
    assert read_prediction(client) == 6  # a small response is not compressed


def test_protocol_streamed_response_is_compressed(server):
    headers = {"content-type": "application/x-ndjson", "accept-encoding": "gzip"}
    response = server.client.post(PATH, content=b"[1, 2, 3, 4]\n" * 40_000, headers=headers)
    assert response.headers["content-encoding"] == "gzip"
    assert list(map(json.loads, response.iter_lines())) == [[1, 2, 3, 4]] * 40_000


def test_protocol_idle_connection_closes_after_keep_alive_timeout(client):
    client.send(build_request(1))
    assert read_prediction(client) == 1
    assert client.is_closed()  # before the client's own timeout


@pytest.mark.parametrize(
    "prefix",
    [
        pytest.param(b"", id="idle"),
        pytest.param(b"POST /v1/mod", id="partial head"),
        pytest.param(build_raw_request("/v1/models/api-stalled", b"{" + b" " * 99)[:-1], id="partial upload"),
    ],
)
def test_protocol_more_stalled_connections_than_files_lock_nobody_out(server, prefix):
    with ExitStack() as stack:
        for _ in range(OPEN_FILE_LIMIT + 50):
            with suppress(ConnectionError):
                stack.enter_context(RawClient(server)).send(prefix)
        with RawClient(server) as client:
            client.send(LIVE_REQUEST + build_request(1))
            assert [client.read_response()[0], read_prediction(client)] == [200, 1]
        server.upload_model("api-uploaded", build_linear_model(2)).raise_for_status()
    assert "Too many open files" not in server.read_log()


@pytest.mark.skipif(not hasattr(resource, "prlimit"), reason="needs Linux")
def test_server_soft_open_file_limit_is_raised(server):
    assert resource.prlimit(server.process.pid, resource.RLIMIT_NOFILE) == (OPEN_FILE_LIMIT, OPEN_FILE_LIMIT)


def test_protocol_client_disconnect_releases_body(server):
    labels = {"model": "api-connection", "code": "499"}
    initial_count = get_metric_value(server, "requests_total", **labels)
    with RawClient(server) as client:
        client.send(build_request(1, row_count=20_000)[:-1])
        wait_until(lambda: get_metric_value(server, "request_body_bytes") > 0)
    wait_until(lambda: get_metric_value(server, "request_body_bytes") == 0)
    assert get_metric_value(server, "requests_total", **labels) == initial_count + 1
