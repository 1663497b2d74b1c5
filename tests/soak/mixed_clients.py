"""The models and the clients of `mixed_load`. Each model's outputs follow from its inputs by a formula.

A client function makes one round of requests, asserts that each 200 response is right, and returns the last status.
"""

import gzip
import io
import json
import threading
import time

import numpy as np
import orjson
from PIL import Image

from tests.api.wire import RawClient, build_raw_request
from tests.server import build_linear_model, wait_until
from tests.soak import build_sequential_model
from tests.topologies import build_functional_topology, build_json_files, build_layer_entry

SCALE = 2
EMBEDDINGS = np.random.default_rng(0).normal(size=(512, 256)).astype("float32")
TOKEN_VECTORS = np.random.default_rng(1).normal(size=(10, 8)).astype("float32")
FILTER_COUNT = 16
LARGE_BODY_BYTES = 28 * 10**6  # the limit is 29 MiB
SLOW_CHUNK_SECONDS = 0.05
LINEAR_PATH = "/v1/models/linear:predict"
NPY_TYPE = "application/x-npy"


def upload_models(server):
    def upload_with_weights(name, files, weights):
        server.upload_model(name, files, initialize=True).raise_for_status()
        body = {"weights": [np.asarray(weight).tolist() for weight in weights], "promote": True}
        server.client.post(f"/v1/models/{name}:set_weights", json=body).raise_for_status()

    server.upload_model("linear", build_linear_model(SCALE)).raise_for_status()
    embedding = ("Embedding", {"input_dim": len(EMBEDDINGS), "output_dim": EMBEDDINGS.shape[1], "dtype": "int32"})
    upload_with_weights("embedding", build_sequential_model([None], embedding), [EMBEDDINGS])

    # Every output is the sum of the channels of a uniform image.
    convolutions = [("Conv2D", {"filters": FILTER_COUNT, "kernel_size": size, "use_bias": False}) for size in (1, 3)]
    kernels = np.ones((1, 1, 3, FILTER_COUNT)), np.full((3, 3, FILTER_COUNT, FILTER_COUNT), 1 / (9 * FILTER_COUNT))
    for name, size in (("any-size", None), ("fixed-size", 32)):
        files = build_sequential_model([size, size, 3], *convolutions, ("GlobalMaxPooling2D", {}))
        upload_with_weights(name, files, kernels)

    # With zero queries and keys, causal attention is the cumulative mean of the values.
    tokens = build_layer_entry("Embedding", name="tokens", input_dim=len(TOKEN_VECTORS), output_dim=8)
    attention = build_layer_entry("MultiHeadAttention", name="attention", num_heads=1, key_dim=8, use_bias=False)
    topology = build_functional_topology({"ids": [None]}, [(tokens, ["ids"]), (attention, ["tokens"])], ["attention"])
    [[query]] = topology["config"]["layers"][-1]["inbound_nodes"]
    query[-1] = {"value": ["tokens", 0, 0], "use_causal_mask": True}
    zeros = np.zeros((8, 1, 8))
    weights = [TOKEN_VECTORS, zeros, zeros, np.eye(8)[:, None], np.eye(8)[None]]
    upload_with_weights("attention", build_json_files({"modelTopology": topology}), weights)


def predict_small(server, connection, rng):
    rows = _create_rows(rng, rng.integers(1, 4))
    status, body = connection.send_request("POST", LINEAR_PATH, _encode_instances(rows))
    assert status == 200, body
    _assert_predictions(body, SCALE * rows)
    time.sleep(0.01)
    return status


def read_slowly(server, connection, rng):
    """Read a response of 13 MB in about 10 s."""
    ids = rng.integers(0, len(EMBEDDINGS), (8, 512))
    response = connection.start_request("POST", "/v1/models/embedding:predict", _encode_instances(ids))
    body = bytearray()
    while chunk := response.read(64 << 10):
        body += chunk
        time.sleep(SLOW_CHUNK_SECONDS)
    assert not response.length, f"the connection closed with {response.length:,} bytes unread"
    if response.status == 200:
        _assert_predictions(body, EMBEDDINGS[ids])
    return response.status


def write_json_slowly(server, connection, rng):
    rows = _create_rows(rng, 500_000)
    status, body = connection.send_request("POST", LINEAR_PATH, _iter_slowly(_encode_instances(rows)))
    if status == 200:
        _assert_predictions(body, SCALE * rows)
    return status


def write_csv_slowly(server, connection, rng):
    rows = _create_rows(rng, rng.choice([100_000, 500_000]))
    status, body = connection.send_request("POST", LINEAR_PATH, _iter_slowly(_encode_csv(rows)), "text/csv")
    if status == 200:
        _assert_csv_predictions(body, SCALE * rows)
    return status


def pipeline_requests(server, connection, rng):
    """Send 5,000 requests, and start to read their responses a second later."""
    rows = _create_rows(rng, 5000)
    requests = b"".join(build_raw_request(LINEAR_PATH, _encode_instances(row[None])) for row in rows)
    with RawClient(server) as client:
        client.socket.settimeout(300)
        sender = threading.Thread(target=client.send, args=(requests,))
        sender.start()
        time.sleep(1)
        for row in rows:
            status, _, document = client.read_response()
            assert (status, document) == (200, {"predictions": [(SCALE * row).tolist()]})
        sender.join()
    return 200


def predict_new_length(server, connection, rng):
    ids = rng.integers(0, len(TOKEN_VECTORS), rng.integers(1, 2049))
    status, body = connection.send_request("POST", "/v1/models/attention:predict", _encode_instances(ids[None]))
    if status == 200:
        _assert_predictions(body, [TOKEN_VECTORS[ids].cumsum(0, "float64") / np.arange(1, len(ids) + 1)[:, None]])
    time.sleep(0.1)
    return status


def predict_new_image_size(server, connection, rng):
    return _predict_image(connection, rng, "any-size", rng.integers(8, 1200, 2).tolist())


def predict_large_image(server, connection, rng):
    return _predict_image(connection, rng, "fixed-size", (6000, 6000))


def predict_large_json(server, connection, rng):
    rows = _create_rows(rng, LARGE_BODY_BYTES // 17)
    body = _encode_instances(rows)
    encoding = rng.choice([None, "gzip"])
    body = gzip.compress(body, 1) if encoding else body
    status, body = connection.send_request("POST", LINEAR_PATH, body, content_encoding=encoding)
    if status == 200:
        _assert_predictions(body, SCALE * rows)
    return status


def predict_large_npy(server, connection, rng):
    rows = _create_rows(rng, LARGE_BODY_BYTES // 16).astype("float32")
    np.save(file := io.BytesIO(), rows)
    status, body = connection.send_request("POST", LINEAR_PATH, file.getvalue(), NPY_TYPE)
    if status == 200:
        assert np.array_equal(np.load(io.BytesIO(body)), SCALE * rows)
    time.sleep(0.5)
    return status


def evaluate_large_csv(server, connection, rng):
    rows = _create_rows(rng, 1_000_000)
    path = "/v1/models/linear:evaluate?loss=mae&target=5,6,7,8"
    status, body = connection.send_request("POST", path, _encode_csv(np.hstack([rows, SCALE * rows + 1])), "text/csv")
    if status == 200:
        np.testing.assert_allclose(json.loads(body)["results"]["loss"], 1, rtol=1e-4)
    return status


def upload_large_model(server, connection, rng):
    """Upload a model of 36 MB, predict with it, and delete it."""
    name = f"upload-{rng.integers(2**62)}"
    scale = int(rng.integers(1, 100))
    status, _ = connection.upload_model(name, build_linear_model(scale, 3000))
    if status == 200:
        status, body = connection.send_request(
            "POST", f"/v1/models/{name}:predict", _encode_instances(np.ones((1, 3000)))
        )
        if status == 200:
            _assert_predictions(body, np.full((1, 3000), scale))
        assert connection.send_request("DELETE", f"/v1/models/{name}")[0] == 200
    return status


def fit_model(server, connection, rng):
    """Train a copy of y = 2x on y = 3x, predict with it, and delete it."""
    name = f"fit-{rng.integers(2**62)}"
    rows = rng.normal(size=(20_000, 4)).round(3)
    path = f"/v1/models/linear:fit?loss=mse&optimizer=sgd&target=5,6,7,8&epochs=10&save_as={name}"
    status, body = connection.send_request("POST", path, _encode_csv(np.hstack([rows, 3 * rows])), "text/csv")
    if status != 202:
        return status

    def get_finished_job():
        time.sleep(0.2)
        job = json.loads(connection.send_request("GET", f"/v1/jobs/{json.loads(body)['job']}")[1])
        return job["state"] != "running" and job

    job = wait_until(get_finished_job, 600, "the fit")
    if "overloaded" in (job.get("error") or ""):
        return 429
    assert job["state"] == "succeeded", job
    status, body = connection.send_request("POST", f"/v1/models/{name}:predict", _encode_instances(np.eye(4)))
    if status == 200:
        _assert_predictions(body, 3 * np.eye(4))
    assert connection.send_request("DELETE", f"/v1/models/{name}")[0] == 200
    return status


# The client functions of each process, with the number of threads that run each.
CLIENT_GROUPS = (
    {predict_small: 2},
    {read_slowly: 30},
    {write_json_slowly: 10, write_csv_slowly: 10},
    {pipeline_requests: 2},
    {predict_new_length: 1, predict_new_image_size: 1, predict_large_image: 1},
    {predict_large_json: 2, predict_large_npy: 2, evaluate_large_csv: 1},
    {upload_large_model: 2, fit_model: 1},
)


def _predict_image(connection, rng, model_name, size):
    color = rng.integers(0, 256, 3)
    Image.new("RGB", size, tuple(color.tolist())).save(file := io.BytesIO(), "png", compress_level=1)
    path = f"/v1/models/{model_name}:predict?scaling=0..1"
    status, body = connection.send_request("POST", path, file.getvalue(), "image/png")
    if status == 200:
        _assert_predictions(body, np.full((1, FILTER_COUNT), color.sum() / 255))
    return status


def _create_rows(rng, row_count):
    return rng.integers(10, 100, (row_count, 4))


def _encode_instances(array):
    return orjson.dumps({"instances": array}, option=orjson.OPT_SERIALIZE_NUMPY)


def _encode_csv(rows):
    return orjson.dumps(rows, option=orjson.OPT_SERIALIZE_NUMPY)[2:-2].replace(b"],[", b"\n") + b"\n"


def _iter_slowly(body):
    for start in range(0, len(body), 32 << 10):
        yield body[start : start + (32 << 10)]
        time.sleep(SLOW_CHUNK_SECONDS)


def _assert_predictions(body, expected):
    """Compare the numbers in a JSON response with `expected`, without creating a Python object for each."""
    prefix = b'{"predictions":' + b"[" * np.ndim(expected)
    assert body.startswith(prefix), body[:100]
    _assert_numbers(bytes(body[len(prefix) :]).translate(None, b"[]}"), expected)


def _assert_csv_predictions(body, expected):
    _assert_numbers(body.partition(b"\n")[2].strip().replace(b"\n", b","), expected)


def _assert_numbers(text, expected):
    np.testing.assert_allclose(np.fromstring(text, sep=","), np.ravel(expected), rtol=1e-4, atol=1e-4)
