"""Slow senders, slow readers and oversized work, on a server with a small memory budget."""

import gzip
import io
import json
import socket
import zipfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import numpy as np
import pytest
from PIL import Image

from layerserve.serving.inference.service import MAX_DEDICATED_THREADS, MAX_RUNNING_STREAMS
from tests.api.wire import RawClient, assert_error_response, build_raw_request, get_metric_value
from tests.server import ServerProcess, build_linear_model, wait_until
from tests.serving.calls import get_versions, wait_for_job
from tests.soak import build_sequential_model, get_resident_bytes

BUDGET_BYTES = 100 * 10**6
MODEL_PATH = "/v1/models/linear"
CSV_HEADERS = {"content-type": "text/csv"}
REPEAT_COUNT = 100_000  # of the 4 values of a row, for a response of 5 MB
REPEATED_ROW = [0.12345678, 1.2345678, 12.345678, 123.45678]
MORE_THAN_ALL_THREADS = MAX_RUNNING_STREAMS + MAX_DEDICATED_THREADS + 1


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with ServerProcess(tmp_path_factory.mktemp("budget"), "--memory-budget", BUDGET_BYTES) as server:
        server.upload_model("linear", build_linear_model(2)).raise_for_status()
        server.upload_model(
            "repeat", build_sequential_model([4], ("RepeatVector", {"n": REPEAT_COUNT}))
        ).raise_for_status()
        yield server


@pytest.fixture(autouse=True)
def check_transfers_released(server):
    yield
    wait_until(lambda: get_metric_value(server, "request_body_bytes") == 0, 20)


def assert_other_requests_succeed(server):
    assert server.client.get("/v2/health/ready").status_code == 200
    path = f"{MODEL_PATH}:predict"
    assert server.client.post(path, json={"instances": [[1, 2, 3, 4]]}).json() == {"predictions": [[2, 4, 6, 8]]}
    assert server.client.post(path, content="1,2,3,4", headers=CSV_HEADERS).text.endswith("\n2.0,4.0,6.0,8.0\n")
    large_body = b" " * 3_000_000 + b'{"instances": [[1, 1, 1, 1]]}'
    assert server.client.post(path, content=large_body).json() == {"predictions": [[2, 2, 2, 2]]}


def test_unread_responses_stay_within_budget_and_arrive_intact(server):
    request = build_raw_request("/v1/models/repeat:predict", {"instances": [REPEATED_ROW]})
    expected = server.client.post("/v1/models/repeat:predict", json={"instances": [REPEATED_ROW]}).json()
    assert np.array_equal(np.float32(expected["predictions"]), np.float32([[REPEATED_ROW] * REPEAT_COUNT]))
    initial_bytes = get_resident_bytes(server.process.pid)
    with ExitStack() as stack:
        clients = [stack.enter_context(RawClient(server)) for _ in range(40)]
        for client in clients:
            client.socket.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1 << 16)
            client.send(request)
            assert client.socket.recv(12, socket.MSG_PEEK) == b"HTTP/1.1 200"
        assert get_resident_bytes(server.process.pid) - initial_bytes < BUDGET_BYTES
        assert_other_requests_succeed(server)
        for client in (clients[0], clients[-1]):  # from memory, and from a temporary file
            assert client.read_response()[2] == expected


@pytest.mark.parametrize(
    ("suffix", "content_type", "line", "expected_status"),
    [
        (":predict", "text/csv", b"1,2,3,4\n", 200),
        (":predict", "application/x-ndjson", b"[1,2,3,4]\n", 200),
        (":predict", "application/zip", b"not a zip", 400),
        (":predict", "application/json", b'{"instances": [[1,2,3,4]]}', 200),
        (":evaluate?loss=mse&target=5,6,7,8", "text/csv", b"1,2,3,4,1,2,3,4\n", 200),
        (":evaluate?loss=mse", "application/json", b'{"inputs": [[1,2,3,4]], "targets": [[1,2,3,4]]}', 200),
        (":set_weights", "application/json", b'{"weights": []}', 400),
        (":fit?loss=mse&optimizer=sgd&target=5,6,7,8", "text/csv", b"1,2\n", 400),
        ("-upload", "application/octet-stream", b"not a model", 400),
    ],
)
def test_stalled_senders_block_no_other_request(server, suffix, content_type, line, expected_status):
    body = line.rjust(4_500_000)  # above MIN_INCREMENTAL_BODY_BYTES; together, above the transfer budget
    request = build_raw_request(MODEL_PATH + suffix, body, f"Content-Type: {content_type}", "Accept: application/json")
    with ExitStack() as stack:
        clients = [stack.enter_context(RawClient(server)) for _ in range(MORE_THAN_ALL_THREADS)]
        for client in clients:
            client.send(request[:-1])
        assert_other_requests_succeed(server)
        assert get_metric_value(server, "request_body_bytes") < BUDGET_BYTES / 3
        for client in (clients[0], clients[-1]):
            client.send(request[-1:])
            assert client.read_response()[0] == expected_status


@pytest.mark.parametrize("is_compressed", [False, True])
def test_long_csv_body_returns_rows_in_order(server, is_compressed):
    rows = np.random.default_rng(0).integers(0, 10**6, (350_000, 4))
    body = json.dumps(rows.tolist())[2:-2].replace("], [", "\n").encode()
    headers = CSV_HEADERS | {"accept": "application/json"} | ({"content-encoding": "gzip"} if is_compressed else {})
    content = gzip.compress(body, 1) if is_compressed else body
    response = server.client.post(f"{MODEL_PATH}:predict", content=content, headers=headers)
    assert np.array_equal(response.json()["predictions"], 2 * rows)


def test_concurrent_requests_above_budget_wait_or_get_429(server):
    rows = np.arange(4_000_000, dtype="float32").reshape(-1, 4)  # each request needs two thirds of the budget
    np.save(file := io.BytesIO(), rows)
    with ThreadPoolExecutor(6) as executor:
        responses = list(
            executor.map(lambda _: server.client.post(f"{MODEL_PATH}:predict", content=file.getvalue()), range(6))
        )
    assert any(response.is_success for response in responses)
    for response in responses:
        if response.is_success:
            assert np.array_equal(np.load(io.BytesIO(response.content)), 2 * rows)
        else:
            assert (response.status_code, response.headers["retry-after"]) == (429, "1")


def encode_png(size):
    Image.new("RGB", size).save(file := io.BytesIO(), "png", compress_level=1)
    return file.getvalue()


@pytest.mark.parametrize(
    ("path", "build_body", "headers", "description"),
    [
        ("/v1/models/digits:predict", lambda: encode_png((5000, 5000)), {}, "decoding an image"),
        (f"{MODEL_PATH}:predict", lambda: b'{"instances": [%b0]}' % (b"0," * 8_000_000), {}, "parsing the JSON"),
        (f"{MODEL_PATH}:evaluate", lambda: b'{"inputs": [%b0]}' % (b"{}," * 1_000_000), {}, "the parsed JSON"),
        (
            f"{MODEL_PATH}:predict",
            lambda: gzip.compress(bytes(110 * 10**6), 1),
            {"content-encoding": "gzip"},
            "inflated",
        ),
        ("/v1/models/repeat:predict", lambda: json.dumps({"instances": [REPEATED_ROW] * 30}), {}, "the outputs"),
        ("/v1/models/repeat:predict", lambda: json.dumps({"instances": [REPEATED_ROW] * 10}), {}, "the response"),
    ],
)
def test_request_that_can_never_fit_returns_413(server, path, build_body, headers, description):
    message = assert_error_response(server.client.post(path, content=build_body(), headers=headers), 413)
    assert description in message
    assert f"memory budget of {BUDGET_BYTES:,}" in message


def test_upload_reader_process_above_budget_returns_413(server):
    with zipfile.ZipFile(file := io.BytesIO(), "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
        for name, content in build_linear_model(1, 7000).items():  # 196 MB of weights in 1 MB
            archive.writestr(name, content)
    message = assert_error_response(server.upload_model("compressed", {"model.zip": file.getvalue()}), 413)
    assert "reading the model raises the memory" in message


def test_fit_process_above_budget_fails_its_job(server):
    layers = ("RepeatVector", {"n": 200_000}), ("Dense", {"units": 4, "activation": "tanh"}), ("GlobalMaxPooling1D", {})
    server.upload_model("wide", build_sequential_model([4], *layers), initialize=True).raise_for_status()
    rows = [[1, 2, 3, 4]] * 32
    body = {"inputs": rows, "targets": rows, "loss": "mse", "optimizer": "sgd", "epochs": 1000}
    job = wait_for_job(server, server.client.post("/v1/models/wide:fit", json=body).json())
    assert (job["state"], job["error"].split()[:4]) == ("failed", ["training", "raises", "the", "memory"])
    assert_other_requests_succeed(server)


def test_large_request_evicts_idle_model(server):
    server.upload_model("idle", build_linear_model(3, 2400)).raise_for_status()  # 46 MB with its packed weights
    rows = np.ones((1_000_000, 4), "float32")
    np.save(file := io.BytesIO(), rows)
    assert get_versions(server, "idle")[1]["in_memory"]
    response = server.client.post(f"{MODEL_PATH}:predict", content=file.getvalue())
    assert np.array_equal(np.load(io.BytesIO(response.content)), 2 * rows)
    assert not get_versions(server, "idle")[1]["in_memory"]
