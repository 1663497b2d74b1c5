"""Metrics, logs, API keys, CORS and limits, mostly on a server with two workers."""

import gzip
import json
import re
import socket
import sys
import time

import pytest

from layerserve.api.http.auth import Authenticator
from layerserve.api.v1.schemas import EXAMPLE_IMAGE
from layerserve.errors import UnauthorizedError
from layerserve.serving.settings import Settings
from tests.api.wire import RawClient, assert_error_response, build_raw_request, build_slow_model, get_metric_value
from tests.server import ServerProcess, wait_until

PREDICT_PATH = "/v1/models/digits:predict"
PREDICT_BODY = {"instances": [EXAMPLE_IMAGE]}
AUTH_HEADERS = {"authorization": "Bearer secret"}
ALLOWED_ORIGIN = "https://app.example"


@pytest.fixture(scope="module")
def two_worker_server(tmp_path_factory):
    options = ["--workers", 2, "--access-log", "--log-format", "json", "--inference-key", "secret"]
    options += ["--cors-origin", ALLOWED_ORIGIN, "--max-body-bytes", "1MB", "--body-timeout", 1, "--request-timeout", 2]
    with ServerProcess(tmp_path_factory.mktemp("two_workers"), *options) as server:
        yield server


def test_metrics_two_workers_are_summed(two_worker_server):
    def read_metric(name, **labels):
        return get_metric_value(two_worker_server, name, AUTH_HEADERS, **labels)

    initial_count = read_metric("requests_total", operation="predict", code="200")
    for _ in range(30):  # each request uses a new connection, so that either worker may accept it
        with RawClient(two_worker_server) as client:
            client.send(build_raw_request(PREDICT_PATH, PREDICT_BODY, "Authorization: Bearer secret"))
            assert client.read_response()[0] == 200
    labels = {"operation": "predict", "model": "digits", "version": "1"}
    assert read_metric("workers") == 2
    assert read_metric("requests_total", code="200", **labels) == initial_count + 30
    assert read_metric("request_seconds_bucket", le="+Inf", **labels) >= 30
    assert read_metric("batch_rows_sum", model="digits") >= 30
    assert read_metric("model_memory_bytes", model="digits") > 0


def test_metrics_unknown_model_creates_no_series(two_worker_server):
    client = two_worker_server.client
    assert client.post("/v1/models/nonexistent:predict", json=PREDICT_BODY, headers=AUTH_HEADERS).status_code == 404
    assert "nonexistent" not in client.get("/metrics", headers=AUTH_HEADERS).text


@pytest.mark.parametrize(
    ("method", "path", "operation"),
    [
        ("GET", "/", "console"),
        ("GET", "/console/main.js", "console_file"),
        ("GET", "/v2/health/live", "is_live"),
        ("GET", "/v2/health/ready", "is_ready"),
        ("POST", "/v1/models/digits:edit", "edit"),
    ],
)
def test_metrics_route_with_explicit_name_uses_it_as_label(server, method, path, operation):
    initial_count = get_metric_value(server, "requests_total", operation=operation)
    server.client.request(method, path)
    # A request is recorded after its response is sent.
    wait_until(lambda: get_metric_value(server, "requests_total", operation=operation) == initial_count + 1, timeout=10)


def test_predict_invalid_key_after_valid_key_returns_401(two_worker_server):
    client = two_worker_server.client
    assert client.post(PREDICT_PATH, json=PREDICT_BODY, headers=AUTH_HEADERS).status_code == 200
    for headers in ({}, {"authorization": "Bearer secreT"}):
        assert "key" in assert_error_response(client.post(PREDICT_PATH, json=PREDICT_BODY, headers=headers), 401)


def test_access_log_json_format_includes_request_id(two_worker_server):
    request_id = "test-request-id"
    two_worker_server.client.post(PREDICT_PATH, json=PREDICT_BODY, headers=AUTH_HEADERS | {"x-request-id": request_id})
    wait_until(lambda: request_id in two_worker_server.read_log())
    records = map(json.loads, two_worker_server.read_log().splitlines())
    [record] = [record for record in records if record.get("request_id") == request_id]
    expected = {"method": "POST", "path": PREDICT_PATH, "status": 200, "model": "digits", "version": 1}
    assert expected.items() <= record.items()


def test_cors_only_listed_origin_is_allowed(two_worker_server, server):
    def fetch_allowed_origin(target_server, origin):
        response = target_server.client.post(PREDICT_PATH, json=PREDICT_BODY, headers=AUTH_HEADERS | {"origin": origin})
        return response.headers.get("access-control-allow-origin")

    assert fetch_allowed_origin(two_worker_server, ALLOWED_ORIGIN) == ALLOWED_ORIGIN
    assert fetch_allowed_origin(two_worker_server, "https://other.example") is None
    assert fetch_allowed_origin(server, ALLOWED_ORIGIN) is None
    preflight_headers = {
        "origin": ALLOWED_ORIGIN,
        "access-control-request-method": "POST",
        "access-control-request-headers": "authorization",
    }
    assert two_worker_server.client.options(PREDICT_PATH, headers=preflight_headers).status_code == 200


def test_server_incomplete_request_head_returns_408(two_worker_server):
    with RawClient(two_worker_server) as client:
        client.send(b"POST /v1/mod")
        assert client.read_response()[0] == 408


def test_predict_request_timeout_exceeded_returns_504(two_worker_server):
    client = two_worker_server.client
    client.post("/v1/models/slow?initialize=true", json=build_slow_model(1500)).raise_for_status()
    response = client.post("/v1/models/slow:predict", json={"instances": [[1, 2, 3, 4]] * 50_000}, headers=AUTH_HEADERS)
    assert "deadline" in assert_error_response(response, 504)


def test_predict_oversized_raw_or_inflated_body_returns_413(two_worker_server):
    client = two_worker_server.client
    body = b" " * 2_000_000
    assert "1," in assert_error_response(client.post(PREDICT_PATH, content=body, headers=AUTH_HEADERS), 413)
    gzip_headers = AUTH_HEADERS | {"content-encoding": "gzip"}
    response = client.post(PREDICT_PATH, content=gzip.compress(body), headers=gzip_headers)
    assert "inflate" in assert_error_response(response, 413)


def test_docs_page_assets_are_served_locally(server):
    page = server.client.get("/docs").text
    links = re.findall(r'(?:src|href)="([^"]+)"', page)
    assert len(links) >= 2
    assert all(link.startswith("/") and server.client.get(link).status_code == 200 for link in links)


@pytest.mark.skipif(not socket.has_dualstack_ipv6(), reason="needs IPv6")
def test_server_unspecified_ipv6_host_accepts_both_families(start_server):
    server = start_server("--host", "::", "--access-log", "--log-format", "json")
    for address in ("127.0.0.1", "::1"):
        with RawClient(server, address) as client:
            client.send(build_raw_request(PREDICT_PATH, PREDICT_BODY))
            assert client.read_response()[0] == 200
        wait_until(lambda: f'"client": "{address}"' in server.read_log(), timeout=10)  # noqa: B023


def test_authenticator_key_with_trailing_newline_accepts_key_without_it():
    authenticator = Authenticator(Settings(api_key="manage\n", inference_key="infer\r\n"))
    authenticator.authorize_management([(b"authorization", b"Bearer manage")])
    authenticator.authorize_inference([(b"authorization", b"Bearer infer")])
    with pytest.raises(UnauthorizedError):
        Authenticator(Settings(api_key="\n")).authorize_management([(b"authorization", b"Bearer ")])


@pytest.mark.skipif(sys.platform != "linux", reason="needs TIOCOUTQ")
def test_server_steady_slow_reader_outlasts_body_timeout(two_worker_server):
    layers = [{"class_name": "RepeatVector", "config": {"name": "repeat", "n": 1000, "batch_input_shape": [None, 1]}}]
    topology = {"modelTopology": {"class_name": "Sequential", "config": {"name": "wide", "layers": layers}}}
    two_worker_server.client.post("/v1/models/wide", json=topology).raise_for_status()
    request = build_raw_request(
        "/v1/models/wide:predict", {"instances": [[0.125]] * 100}, "Authorization: Bearer secret"
    )
    with RawClient(two_worker_server) as client:
        client.send(request * 9 + request.replace(b"Host:", b"Connection: close\r\nHost:"))
        data = bytearray()
        while chunk := client.socket.recv(1 << 16):
            data += chunk
            if len(data) < 900_000:  # for over 3 s, at a rate that does not let the kernel accept more output
                time.sleep(len(chunk) / 250_000)
    assert data.count(b"HTTP/1.1 200") == 10
    assert data.endswith(b"]]]}")
