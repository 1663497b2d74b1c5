"""Body size limits, on a server with a small `max_body_bytes`."""

import json

import pytest

from tests.api.wire import RawClient, assert_error_response, build_raw_request
from tests.server import ServerProcess, build_linear_model

MAX_BODY_BYTES = 100_000
MODEL_PATH = "/v1/models/linear"
LABELED_BODY = {"inputs": [[1, 2, 3, 4]], "targets": [[1, 2, 3, 4]], "loss": "mse"}
# These contain the name of a streamed format, but select the JSON parser.
JSON_FALLBACK_TYPES = ["application/gzip", "text/x-csv", "application/x-npz+json", "application/jsonl-seq"]
STREAMED_TYPES = ["text/csv", "application/x-ndjson", "application/zip", "multipart/form-data; boundary=x"]


@pytest.fixture(scope="module")
def limited_server(tmp_path_factory):
    with ServerProcess(tmp_path_factory.mktemp("limited"), "--max-body-bytes", MAX_BODY_BYTES) as server:
        server.upload_model("linear", build_linear_model(1)).raise_for_status()
        yield server


def build_oversized_json(document):
    return json.dumps(document).encode().ljust(MAX_BODY_BYTES + 30_000)


def assert_body_rejected(server, method, path, document, content_type):
    body = build_oversized_json(document)
    for content in (body, iter([body])):  # with Content-Length, and chunked
        response = server.client.request(method, path, content=content, headers={"content-type": content_type})
        assert f"{MAX_BODY_BYTES:,} bytes" in assert_error_response(response, 413)


@pytest.mark.parametrize("content_type", ["application/json", *JSON_FALLBACK_TYPES])
@pytest.mark.parametrize(
    ("method", "suffix", "document"),
    [
        ("POST", ":predict", {"instances": [[1, 2, 3, 4]]}),
        ("POST", ":evaluate", LABELED_BODY),
        ("POST", ":fit", LABELED_BODY | {"optimizer": "sgd"}),
        ("PUT", "/gate", LABELED_BODY | {"rules": ["loss <= 1"]}),
    ],
    ids=["predict", "evaluate", "fit", "gate"],
)
def test_dataset_route_oversized_json_returns_413(limited_server, method, suffix, document, content_type):
    assert_body_rejected(limited_server, method, MODEL_PATH + suffix, document, content_type)


@pytest.mark.parametrize("content_type", STREAMED_TYPES)
@pytest.mark.parametrize(
    "path",
    [
        "/v2/models/linear/infer",
        "/v2/repository/index",
        "/v2/repository/models/linear/load",
        f"{MODEL_PATH}:edit",
        f"{MODEL_PATH}:set_weights",
        f"{MODEL_PATH}:train_on_batch",
    ],
)
def test_in_memory_route_streamed_media_type_returns_413(limited_server, path, content_type):
    assert_body_rejected(limited_server, "POST", path, {}, content_type)


@pytest.mark.parametrize("content_types", [("text/csv", "application/json"), ("application/json", "text/csv")])
def test_predict_repeated_content_type_returns_413(limited_server, content_types):
    body = build_oversized_json({"instances": [[1, 2, 3, 4]]})
    headers = [f"Content-Type: {content_type}" for content_type in content_types]
    with RawClient(limited_server) as client:
        client.send(build_raw_request(f"{MODEL_PATH}:predict", body, *headers))
        assert client.read_response()[0] == 413


@pytest.mark.parametrize("content_type", ["text/csv", "Text/CSV; charset=utf-8", "application/csv"])
@pytest.mark.parametrize(
    ("suffix", "row", "expected_status"),
    [
        (":predict?batch_size=1024", "1,2,3,4", 200),
        (":evaluate?loss=mse&target=5,6,7,8", "1,2,3,4,1,2,3,4", 200),
        (":fit?loss=mse&optimizer=sgd&target=5,6,7,8", "0,0,0,1,0,0,0,1", 202),
    ],
    ids=["predict", "evaluate", "fit"],
)
def test_dataset_route_csv_above_max_body_bytes_succeeds(limited_server, suffix, row, expected_status, content_type):
    body = f"{row}\n" * (3 * MAX_BODY_BYTES // len(row))
    response = limited_server.client.post(MODEL_PATH + suffix, content=body, headers={"content-type": content_type})
    assert response.status_code == expected_status, response.text
