"""TensorFlow Serving's REST API, with layerserve's extensions to predict, and evaluate."""

import base64
import gzip
import json
import zlib

import numpy as np
import pytest

from tests.api.wire import assert_close, assert_error_response
from tests.server import build_linear_model


@pytest.fixture(scope="module")
def model_path(server):
    """The path of a model whose version 1 is y = x and has the label `old`, and whose version 2 is y = 2x."""
    for scale in (1, 2):
        server.upload_model("api-double", build_linear_model(scale)).raise_for_status()
    server.client.put("/v1/models/api-double/labels/old", json={"version": 1}).raise_for_status()
    return "/v1/models/api-double"


def post_predict(server, model_name, body):
    return server.client.post(f"/v1/models/{model_name}:predict", json=body)


def test_status_default_or_label_lists_matching_versions(server, model_path):
    available = {"state": "AVAILABLE", "status": {"error_code": "OK", "error_message": ""}}
    statuses = [{"version": version, **available} for version in ("2", "1")]
    assert server.client.get(model_path).json() == {"model_version_status": statuses}
    assert server.client.get(f"{model_path}/labels/old").json() == {"model_version_status": statuses[1:]}


def test_metadata_single_input_returns_signature_def(server, served_case):
    name, _ = served_case("keras3-mlp")

    def build_tensor_info(tensor_name, width):
        shape = {"dim": [{"size": "-1", "name": ""}, {"size": width, "name": ""}], "unknown_rank": False}
        return {tensor_name: {"dtype": "DT_FLOAT", "tensor_shape": shape, "name": f"{tensor_name}:0"}}

    signature = {
        "inputs": build_tensor_info("features", "4"),
        "outputs": build_tensor_info("classes", "3"),
        "method_name": "tensorflow/serving/predict",
        "defaults": {},
    }
    assert server.client.get(f"/v1/models/{name}/metadata").json() == {
        "model_spec": {"name": name, "signature_name": "", "version": "1"},
        "metadata": {"signature_def": {"signature_def": {"serving_default": signature}}},
    }


@pytest.mark.usefixtures("model_path")
@pytest.mark.parametrize(
    ("path", "scale"),
    [
        ("/v1/models/api-double:predict", 2),
        ("/v1/models/api-double/versions/1:predict", 1),
        ("/v1/models/api-double/labels/old:predict", 1),
        ("/V1/Models/api%2Ddouble/VERSIONS/2:Predict", 2),
    ],
)
def test_predict_url_variant_selects_version(server, path, scale):
    for _ in range(2):  # the first request resolves the version, and the second takes the fast path
        response = server.client.post(path, json={"instances": [[1, 0, 0, 0]]})
        assert response.json() == {"predictions": [[scale, 0, 0, 0]]}


@pytest.mark.usefixtures("model_path")
@pytest.mark.parametrize(
    ("path", "status_code", "message"),
    [
        ("/v1/models/api-none:predict", 404, "api-none"),
        ("/v1/models/api-double/versions/9:predict", 404, "9"),
        ("/v1/models/api-double/labels/none:predict", 400, "none"),
        ("/v1/models/api-double/versions/x:predict", 400, "version"),
        ("/v1/models/api-double/versions/1/labels/old:predict", 400, "there is no route"),
        ("/v1/models/api-double:classify", 400, "use :predict"),
        ("/v1/models/api-double:regress", 400, "use :predict"),
        ("/v1/models/api-double:predict?top_k=0", 400, "top_k"),
    ],
)
def test_predict_invalid_url_returns_error(server, path, status_code, message):
    assert message in assert_error_response(server.client.post(path, json={"instances": [[1, 0, 0, 0]]}), status_code)


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("", "invalid JSON"),
        ('{"instances": [[1, 2, 3, 4]]', "invalid JSON"),
        ("1,2,3,4\n", "text/csv"),
        ("[]", 'either "instances" or "inputs"'),
        ('{"instances": [[1, 2, 3, 4]], "inputs": [[1, 2, 3, 4]]}', "either"),
        ('{"instances": []}', "one or more"),
        ('{"instances": [[1, 2, 3]]}', "[1, 3]"),
        ('{"instances": [1, 2, 3, 4]}', "[4]"),
        ('{"instances": [[1, 2, 3, 4, 5], [1, 2, 3]]}', "ragged"),
        ('{"instances": [[1, 2, 3, null]]}', "null"),
        ('{"instances": [{"unknown_input": [1, 2, 3, 4]}]}', '"unknown_input"'),
        ('{"instances": [{"b64": "AAAA"}]}', "not an image"),
        ('{"instances": [[1, 2, 3, 4]], "signature_name": "other"}', "serving_default"),
        ('{"instances": [[1, 2, 3, 4]], "outputs": ["unknown_layer"]}', "unknown_layer"),
        ('{"instances": [[1, 2, 3, 4]], "outputs": ["\\ud800"]}', "unknown output"),
        ('{"instances": [[1, 2, 3, 4]], "outputs": ["dense", "dense"]}', "twice"),
    ],
)
def test_predict_invalid_body_returns_400(server, model_path, body, message):
    assert message in assert_error_response(server.client.post(f"{model_path}:predict", content=body))


def test_predict_non_finite_values_returns_unquoted_literals(server, model_path):
    body = '{"signature_name": "", "other": 1, "inputs": [[NaN, 0, 0, 0], [3e38, -3e38, 0.05, 0]]}'
    response = server.client.post(f"{model_path}:predict", content=body, headers={"content-type": "text/plain"})
    assert response.text == '{"outputs":[[NaN,NaN,NaN,NaN],[Infinity,-Infinity,0.1,0.0]]}'


@pytest.mark.parametrize(("encoding", "compress"), [("gzip", gzip.compress), ("deflate", zlib.compress)])
def test_predict_compressed_body_is_inflated_or_rejected(server, model_path, encoding, compress):
    def post_encoded(content, encoding=encoding):
        return server.client.post(f"{model_path}:predict", content=content, headers={"content-encoding": encoding})

    body = compress(json.dumps({"instances": [[1, 2, 3, 4]] * 100_000}).encode())
    assert post_encoded(body).json() == {"predictions": [[2, 4, 6, 8]] * 100_000}
    assert "truncated" in assert_error_response(post_encoded(body[:-5]))
    assert "gzip or deflate" in assert_error_response(post_encoded(b"{}"))
    assert "br" in assert_error_response(post_encoded(body, "br"), 415)


def test_predict_multiple_inputs_returns_outputs_by_name(server, served_case):
    name, case = served_case("keras3-two-inputs")
    left, right = (array.tolist() for array in case.inputs)
    instances = [{"right": right_row, "left": left_row} for left_row, right_row in zip(left, right, strict=True)]
    rows = post_predict(server, name, {"instances": instances}).json()["predictions"]
    columns = post_predict(server, name, {"inputs": {"left": left, "right": right}}).json()["outputs"]
    for output_name, expected in zip(["kind", "similarity"], case.outputs, strict=True):
        assert_close([row[output_name] for row in rows], expected)
        assert_close(columns[output_name], expected)


def test_predict_base64_text_input_matches_keras(server, served_case):
    name, case = served_case("keras3-text-classifier")
    instances = [[{"b64": base64.b64encode(text.encode()).decode()}] for (text,) in case.inputs[0]]
    assert_close(post_predict(server, name, {"instances": instances}).json()["predictions"], case.outputs[0])


@pytest.mark.parametrize(("output_name", "expected"), [("text", "é"), ("text_bytes", {"b64": "w6k="})])
def test_predict_text_output_uses_base64_only_with_bytes_suffix(server, output_name, expected):
    layers = [
        {"class_name": "InputLayer", "config": {"name": "input", "batch_input_shape": [None, 1], "dtype": "string"}},
        {"class_name": "Identity", "config": {"name": output_name}},
    ]
    name = f"api-{output_name}"
    topology = {"class_name": "Sequential", "config": {"layers": layers}}
    server.client.post(f"/v1/models/{name}", json={"modelTopology": topology})
    assert post_predict(server, name, {"instances": [["é"]]}).json() == {"predictions": [[expected]]}


def test_predict_embedding_id_out_of_range_returns_400(server, served_case):
    name, _ = served_case("keras3-masked-bilstm")
    assert "9999" in assert_error_response(post_predict(server, name, {"instances": [[1, 9999]]}))


def test_predict_layer_named_in_outputs_returns_activations(server, served_case):
    name, case = served_case("keras3-mlp")
    body = {"inputs": case.inputs[0].tolist(), "outputs": ["hidden", "classes"]}
    outputs = post_predict(server, name, body).json()["outputs"]
    assert_close(outputs["classes"], case.outputs[0])
    assert np.shape(outputs["hidden"]) == (37, 8)


def test_predict_top_k_returns_indices_scores_and_labels(server, served_case):
    name, case = served_case("tfjs-mlp")
    rows = post_predict(server, name, {"instances": case.inputs[0].tolist(), "top_k": 2}).json()["predictions"]
    assert [[entry["index"] for entry in row] for row in rows] == np.argsort(-case.outputs[0])[:, :2].tolist()
    assert_close([row[0]["score"] for row in rows], case.outputs[0].max(axis=1))
    assert rows[0][0]["label"]


def test_predict_stateful_model_uses_only_client_state(server, served_case):
    name, case = served_case("keras3-stateful")
    [sequences] = case.inputs
    first = post_predict(server, name, {"inputs": sequences[:, :4].tolist()}).json()
    second = post_predict(server, name, {"inputs": sequences[:, 4:].tolist(), "state": first["state"]}).json()
    assert_close(np.concatenate([first["outputs"], second["outputs"]], axis=1), case.outputs[0])
    assert post_predict(server, name, {"inputs": sequences[:, :4].tolist()}).json() == first
    assert "3" in assert_error_response(post_predict(server, name, {"inputs": sequences[:1].tolist()}))


def test_evaluate_json_body_matches_keras(server, served_case):
    name, case = served_case("keras3-mlp")
    url = f"/v1/models/{name}:evaluate"
    body = {"inputs": case.inputs[0].tolist(), "targets": case.targets[0].tolist()}
    expected = pytest.approx(case.metadata["evaluate"]["expected"], rel=1e-4)
    assert server.client.post(url, json=body | {"batch_size": 8}).json() == {"results": expected, "samples": 37}

    expected_matrix = np.zeros((3, 3))
    np.add.at(expected_matrix, (case.targets[0].argmax(1), case.outputs[0].argmax(1)), 1)
    response = server.client.post(url, json=body, params={"confusion_matrix": True})
    assert response.json()["confusion"]["classes"]["matrix"] == expected_matrix.tolist()

    expected_mae = np.abs(case.outputs[0] - case.targets[0]).mean()
    response = server.client.post(url, json=body | {"loss": "mae"})
    assert response.json()["results"]["loss"] == pytest.approx(expected_mae, 1e-4)
    assert "batchsize" in assert_error_response(server.client.post(url, json=body | {"batchsize": 8}))
    assert "targets" in assert_error_response(server.client.post(url, json={"inputs": body["inputs"]}))
