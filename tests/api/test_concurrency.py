"""Batching, overload, deadlines and cancellation, on a server process with a slow model."""

import json
import select
from collections import Counter
from contextlib import ExitStack

import numpy as np
import pytest

from tests.api.wire import RawClient, assert_error_response, build_raw_request, build_slow_model, get_metric_value
from tests.server import build_linear_model, wait_until

SLOW_PREDICT_PATH = "/v1/models/api-slow:predict"
LONG_RUNNING_BODY = {"instances": [[1, 2, 3, 4]] * 100_000}  # takes minutes on the slow model


@pytest.fixture(scope="module", autouse=True)
def models(server):
    server.client.post("/v1/models/api-slow?initialize=true", json=build_slow_model(1500)).raise_for_status()
    server.upload_model("api-fast", build_linear_model(1)).raise_for_status()


def count_cancelled_requests(server):
    return get_metric_value(server, "requests_total", model="api-slow", code="499")


def test_predict_merged_requests_match_unmerged_responses(server):
    bodies = [{"instances": rows} for rows in np.random.default_rng(0).normal(size=(24, 1, 4)).tolist()]
    expected = [server.client.post(SLOW_PREDICT_PATH, json=body).json() for body in bodies]
    initial_batch_count = get_metric_value(server, "batch_rows_count", model="api-slow")
    with ExitStack() as stack:
        clients = [stack.enter_context(RawClient(server)) for _ in bodies]
        for client, body in zip(clients, bodies, strict=True):
            client.send(build_raw_request(SLOW_PREDICT_PATH, body))
        assert [client.read_response()[2] for client in clients] == expected
    assert get_metric_value(server, "batch_rows_count", model="api-slow") - initial_batch_count < len(bodies)


def test_predict_long_request_blocks_no_others_and_cancels_on_disconnect(server):
    with RawClient(server) as client:
        client.send(build_raw_request(SLOW_PREDICT_PATH, LONG_RUNNING_BODY))
        for path in (SLOW_PREDICT_PATH, "/v1/models/api-fast:predict"):
            assert server.client.post(path, json={"instances": [[1, 2, 3, 4]]}, timeout=20).status_code == 200
    wait_until(lambda: count_cancelled_requests(server) == 1)
    assert get_metric_value(server, "request_body_bytes") == 0


def test_predict_client_deadline_exceeded_returns_504(server):
    response = server.client.post(SLOW_PREDICT_PATH, json=LONG_RUNNING_BODY, params={"timeout": 0.05})
    assert "deadline" in assert_error_response(response, 504)
    input_name = server.client.get("/v2/models/api-slow").json()["inputs"][0]["name"]
    tensor = {"name": input_name, "datatype": "FP32", "shape": [100_000, 4], "data": LONG_RUNNING_BODY["instances"]}
    body = {"inputs": [tensor], "parameters": {"timeout": 200_000}}
    response = server.client.post("/v2/models/api-slow/infer", json=body, timeout=10)
    assert "deadline" in assert_error_response(response, 504)


def test_predict_full_queue_returns_429_and_drains_on_disconnect(server):
    request = build_raw_request(SLOW_PREDICT_PATH, {"instances": [[1, 2, 3, 4]] * 300})
    with ExitStack() as stack:
        clients = [stack.enter_context(RawClient(server)) for _ in range(200)]
        for client in clients:
            client.send(request)

        # A queue slot may be released at any time, so the set of rejected requests is not deterministic.
        def find_readable_clients():
            return [client for client in clients[100:] if select.select([client.socket], [], [], 0)[0]]

        wait_until(lambda: len(find_readable_clients()) >= 20)
        responses = [client.read_response() for client in find_readable_clients()[:20]]
        assert Counter((status, headers["retry-after"]) for status, headers, _ in responses) == {(429, "1"): 20}
        assert 0 < get_metric_value(server, "queue_depth", model="api-slow") <= 128
    wait_until(lambda: get_metric_value(server, "queue_depth", model="api-slow") == 0, timeout=10)


def test_predict_csv_stream_cancels_on_disconnect(server):
    initial_count = count_cancelled_requests(server)
    with RawClient(server) as client:
        client.send(build_raw_request(SLOW_PREDICT_PATH, b"1,2,3,4\n" * 100_000, "Content-Type: text/csv"))
        server.client.get("/v2/health/live")
    wait_until(lambda: count_cancelled_requests(server) > initial_count, timeout=20)


def test_infer_concurrent_binary_requests_return_matching_outputs(server):
    [input_metadata] = server.client.get("/v2/models/api-fast").json()["inputs"]

    def build_binary_request(array, omitted_bytes=0):
        tensor = input_metadata | {"shape": array.shape, "parameters": {"binary_data_size": array.nbytes}}
        json_part = json.dumps({"inputs": [tensor], "parameters": {"binary_data_output": True}}).encode()
        header = f"Inference-Header-Content-Length: {len(json_part)}"
        return build_raw_request("/v2/models/api-fast/infer", json_part + array.tobytes()[omitted_bytes:], header)

    rng = np.random.default_rng(0)
    with ExitStack() as stack:
        clients = [stack.enter_context(RawClient(server)) for _ in range(6)]
        for _ in range(100):
            arrays = [rng.random((rng.integers(1, 4), 4), np.float32) for _ in clients]
            requests = [build_binary_request(array) for array in arrays]
            for client, request in zip(clients, requests, strict=True):
                client.send(request)
            for client, array in zip(clients, arrays, strict=True):
                _, _, document = client.read_response()
                assert document["outputs"][0]["shape"] == list(array.shape)
                assert client.binary_data == array.tobytes()
        clients[0].send(build_binary_request(arrays[0], omitted_bytes=4))
        assert clients[0].read_response()[0] == 400


def test_predict_invalid_request_in_merged_batch_fails_alone(server):
    # An Embedding with float ids is eligible for the fast path, and an id out of range fails the whole merged batch.
    config = {"name": "ids", "input_dim": 50, "output_dim": 2, "batch_input_shape": [None, 1], "dtype": "float32"}
    topology = {"class_name": "Sequential", "config": {"layers": [{"class_name": "Embedding", "config": config}]}}
    server.client.post("/v1/models/api-ids?initialize=true", json={"modelTopology": topology}).raise_for_status()
    path = "/v1/models/api-ids:predict"
    embeddings = np.array(server.client.post(path, json={"inputs": [[index] for index in range(50)]}).json()["outputs"])
    response_keys = {"inputs": "outputs", "instances": "predictions"}
    rng = np.random.default_rng(0)
    with ExitStack() as stack:
        clients = [stack.enter_context(RawClient(server)) for _ in range(8)]
        for _ in range(150):
            cases = [(rng.choice(list(response_keys)), rng.integers(0, 51, rng.integers(1, 4))) for _ in clients]
            requests = [build_raw_request(path, {request_key: ids[:, None].tolist()}) for request_key, ids in cases]
            for client, request in zip(clients, requests, strict=True):
                client.send(request)
            for client, (request_key, ids) in zip(clients, cases, strict=True):
                status_code, _, document = client.read_response()
                if 50 in ids:
                    assert status_code == 400
                else:
                    assert document == {response_keys[request_key]: embeddings[ids].tolist()}
