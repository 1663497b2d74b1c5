"""The Open Inference Protocol's wire format. tests/api/clients tests it with real clients."""

import base64
import json
import struct

import numpy as np
import pytest

from tests.api.wire import assert_close, assert_error_response
from tests.server import build_linear_model

JSON_LENGTH_HEADER = "inference-header-content-length"
INPUT_TENSOR = {"name": "features", "datatype": "FP32", "shape": [1, 4], "data": [1, 2, 3, 4]}


def post_infer(server, model_name, document, binary_data=None):
    json_part = json.dumps(document).encode() if document else b""
    headers = {} if binary_data is None else {JSON_LENGTH_HEADER: str(len(json_part))}
    body = json_part + (binary_data or b"")
    return server.client.post(f"/v2/models/{model_name}/infer", content=body, headers=headers)


def parse_infer_response(response):
    """Return the JSON of a successful `response`, and the binary data that follows it."""
    assert response.is_success, response.text
    json_bytes = int(response.headers.get(JSON_LENGTH_HEADER, len(response.content)))
    return json.loads(response.content[:json_bytes]), response.content[json_bytes:]


def test_health_and_metadata_ready_model_match_protocol(server, served_case):
    name, _ = served_case("keras3-cnn")
    client = server.client
    assert client.get("/v2/health/live").json() == {"live": True}
    assert client.get("/v2/health/ready").json() == {"ready": True}
    extensions = client.get("/v2").json()["extensions"]
    assert "binary_tensor_data" in extensions
    assert client.get("/v2/").json()["extensions"] == extensions
    assert client.get(f"/v2/models/{name}/versions/1/ready").json() == {"name": name, "ready": True}
    assert client.get("/v2/models/api-none/ready").status_code == 404
    metadata = client.get(f"/v2/models/{name}").json()
    assert metadata["versions"] == ["1"]
    assert metadata["inputs"] == [{"name": "image", "datatype": "FP32", "shape": [-1, 12, 10, 3]}]
    config = client.get(f"/v2/models/{name}/config").json()
    assert config["max_batch_size"] > 0
    assert config["input"] == [
        {"name": "image", "data_type": "TYPE_FP32", "dims": [12, 10, 3], "format": "FORMAT_NHWC"}
    ]


def test_infer_mixed_json_and_binary_tensors_matches_keras(server, served_case):
    name, case = served_case("keras3-two-inputs")
    right_data = case.inputs[1].astype("<f8").tobytes()
    request = {
        "id": "a",
        "parameters": {"binary_data_output": True, "priority": 1},
        "inputs": [
            {"name": "right", "datatype": "FP64", "shape": [3, 3], "parameters": {"binary_data_size": len(right_data)}},
            {"name": "left", "datatype": "FP32", "shape": [3, 3], "data": case.inputs[0].tolist()},
        ],
        "outputs": [{"name": "similarity"}, {"name": "kind", "parameters": {"binary_data": False}}],
    }
    document, binary_data = parse_infer_response(post_infer(server, name, request, right_data))
    binary_output, json_output = document.pop("outputs")
    assert document == {"model_name": "api-keras3-two-inputs", "model_version": "1", "id": "a"}
    assert binary_output == {
        "name": "similarity",
        "datatype": "FP32",
        "shape": [3, 1],
        "parameters": {"binary_data_size": 12},
    }
    assert_close(np.frombuffer(binary_data, "<f4"), case.outputs[1].ravel())
    assert_close(json_output["data"], case.outputs[0].ravel())


def test_infer_raw_tensor_body_returns_binary_output(server, served_case):
    name, case = served_case("keras3-masked-bilstm")
    _, binary_data = parse_infer_response(post_infer(server, name, None, case.inputs[0][0].tobytes()))
    assert_close(np.frombuffer(binary_data, "<f4"), case.outputs[0][0])


def test_infer_binary_bytes_tensor_matches_keras(server, served_case):
    name, case = served_case("keras3-text-classifier")
    strings = b"".join(struct.pack("<I", len(text)) + text for text in map(str.encode, case.inputs[0].ravel()))
    tensor = {"name": "review", "datatype": "BYTES", "shape": [20, 1], "parameters": {"binary_data_size": len(strings)}}
    document, _ = parse_infer_response(post_infer(server, name, {"inputs": [tensor]}, strings))
    assert_close(document["outputs"][0]["data"], case.outputs[0].ravel())
    response = post_infer(server, name, {"inputs": [tensor | {"shape": [21, 1]}]}, strings)
    assert "elements" in assert_error_response(response)


def test_infer_classification_and_layer_outputs_returns_both(server, served_case):
    name, case = served_case("keras3-mlp")
    request = {
        "inputs": [INPUT_TENSOR | {"data": case.inputs[0][0].tolist()}],
        "outputs": [{"name": "classes", "parameters": {"classification": 9}}, {"name": "hidden"}],
    }
    document, _ = parse_infer_response(post_infer(server, name, request))
    classes, hidden = document["outputs"]
    assert (classes["datatype"], classes["shape"], hidden["shape"]) == ("BYTES", [1, 3], [1, 8])
    scores, indices = np.array([text.split(":") for text in classes["data"]], float).T
    assert indices.tolist() == np.argsort(-case.outputs[0][0]).tolist()
    assert_close(scores, -np.sort(-case.outputs[0][0]))


@pytest.mark.parametrize(
    ("overrides", "binary_data", "message"),
    [
        ({"name": "unknown_input"}, None, '"unknown_input"'),
        ({"datatype": "FP33"}, None, "FP32"),
        ({"shape": [2, 4]}, None, "needs 8 values"),
        ({"shape": [2, 2]}, None, "[2, 2]"),
        ({"shape": [-1, 4]}, None, "shape"),
        ({"data": [[1, 2], [3, 4]]}, None, "[2, 2]"),
        ({"data": None}, None, "binary_data_size"),
        ({}, b"1234", "follow the JSON"),
        ({"data": None, "parameters": {"binary_data_size": 16}}, bytes(12), "12 bytes follow"),
        ({"data": None, "parameters": {"binary_data_size": 12}}, bytes(12), "takes 16 bytes"),
    ],
)
def test_infer_invalid_tensor_returns_400(server, served_case, overrides, binary_data, message):
    name, _ = served_case("keras3-mlp")
    response = post_infer(server, name, {"inputs": [INPUT_TENSOR | overrides]}, binary_data)
    assert message in assert_error_response(response)


def test_repository_load_unload_and_reload_updates_state(server):
    client = server.client
    url = "/v2/repository/models/api-repository"
    files = {f"file:1/{name}": base64.b64encode(content).decode() for name, content in build_linear_model(3).items()}

    def fetch_states(body=""):
        entries = client.post("/v2/repository/index", content=body).json()
        return [entry["state"] for entry in entries if entry["name"] == "api-repository"]

    assert client.post(f"{url}/load", content="{}").status_code == 404
    assert client.post(f"{url}/load", content=json.dumps({"parameters": {"config": "{}", **files}})).status_code == 200
    assert client.post(f"{url}/unload").status_code == 200
    assert fetch_states() == ["UNAVAILABLE"]
    assert fetch_states('{"ready": true}') == []
    assert client.get("/v2/models/api-repository/ready").status_code == 503
    assert client.post(f"{url}/load").status_code == 200
    assert fetch_states() == ["READY"]
    response = client.post("/v1/models/api-repository:predict", json={"inputs": [[1, 1, 1, 1]]})
    assert response.json() == {"outputs": [[3] * 4]}


@pytest.mark.parametrize("key", ["inputs", "outputs"])
def test_infer_shared_memory_region_returns_400(server, key):
    server.upload_model("api-shared-memory", build_linear_model(1)).raise_for_status()
    (input_metadata,) = server.client.get("/v2/models/api-shared-memory").json()["inputs"]
    request = {"inputs": [INPUT_TENSOR | {"name": input_metadata["name"]}], "outputs": [{"name": "dense"}]}
    request[key][0]["parameters"] = {"shared_memory_region": "region", "shared_memory_byte_size": 16}
    assert "shared_memory_region" in assert_error_response(post_infer(server, "api-shared-memory", request))
