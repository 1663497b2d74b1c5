"""Imported graphs over HTTP."""

import io
import json

import numpy as np
import pytest
from PIL import Image

from tests.fixtures.graph_models import assert_outputs_match, get_model_path, load_calls


def upload_graph(server, model_name, name, **files):
    response = server.upload_model(model_name, {"model.zip": get_model_path(name).read_bytes(), **files})
    assert response.is_success, response.text
    return f"/v1/models/{model_name}"


@pytest.fixture(scope="module")
def control_flow_url(server):
    return upload_graph(server, "graph-control-flow", "control_flow")


@pytest.fixture(scope="module")
def classifier_url(server):
    return upload_graph(server, "graph-classifier", "image_classifier", **{"labels.txt": b"a\nb\nc\n"})


def convert_to_lists(arrays):
    return {key: array.tolist() for key, array in arrays.items()}


@pytest.mark.parametrize(
    "signature_name",
    ["serving_default", "scan", "center_on_batch", "scalar_input", "different_row_counts", "any_rank", "case"],
)
def test_predict_signature_name_matches_tensorflow(server, control_flow_url, signature_name):
    for inputs, expected in load_calls("control_flow")[signature_name]:
        body = {"signature_name": signature_name, "inputs": convert_to_lists(inputs)}
        response = server.client.post(f"{control_flow_url}:predict", json=body)
        assert response.is_success, response.text
        outputs = response.json()["outputs"]
        assert_outputs_match(outputs if len(expected) > 1 else {"output_0": outputs}, expected)


@pytest.mark.parametrize(
    ("signature_name", "message"),
    [
        ("other", 'signature_name: expected "serving_default", '),
        (["scan"], "signature_name: expected"),
        ("unsupported_ops", "MatrixInverse"),
        ("assertion", "x is negative"),
        ("scan", "expected [batch, any, 3], got [1, 3]"),
    ],
)
def test_predict_invalid_signature_or_input_returns_400(server, control_flow_url, signature_name, message):
    body = {"signature_name": signature_name, "instances": [[1, 2, -3]]}
    response = server.client.post(f"{control_flow_url}:predict", json=body)
    assert response.status_code == 400
    assert message in response.json()["error"]


def test_get_metadata_lists_every_signature(server, control_flow_url):
    signatures = server.client.get(f"{control_flow_url}/metadata").json()["metadata"]["signature_def"]["signature_def"]
    assert signatures.keys() == {*load_calls("control_flow"), "no_inputs"}
    assert signatures["serving_default"]["outputs"]["ids"]["dtype"] == "DT_INT64"
    assert signatures["scalar_input"]["inputs"]["x1"]["tensor_shape"] == {"dim": [], "unknown_rank": False}
    assert signatures["any_rank"]["inputs"]["x0"]["tensor_shape"] == {"dim": [], "unknown_rank": True}
    assert server.client.get(control_flow_url.replace("v1", "v2")).json()["platform"] == "tensorflow_savedmodel"


def test_predict_image_with_top_k_detects_rescaling_and_returns_label(server, classifier_url):
    [(inputs, expected)] = load_calls("image_classifier")["serving_default"]
    image = io.BytesIO()
    Image.fromarray(inputs["image"][0].astype("uint8")).save(image, "png")
    response = server.client.post(f"{classifier_url}:predict?top_k=1", content=image.getvalue())
    [[best]] = response.json()["predictions"]
    probabilities = expected["output_0"][0]
    assert (best["label"], best["score"]) == ("abc"[probabilities.argmax()], pytest.approx(probabilities.max(), 1e-4))


def test_predict_csv_and_v2_match_tensorflow(server):
    url = upload_graph(server, "graph-recommender", "recommender")
    [(inputs, expected)] = load_calls("recommender")["serving_default"]
    body = "user,item\n" + "".join(
        f"{user},{item}\n" for user, item in zip(inputs["user"], inputs["item"], strict=True)
    )
    headers = {"content-type": "text/csv", "accept": "application/json"}
    response = server.client.post(f"{url}:predict", content=body, headers=headers)
    assert_outputs_match({"output_0": response.json()["predictions"]}, expected)
    tensors = [
        {"name": key, "datatype": datatype, "shape": [3], "data": inputs[key].tolist()}
        for key, datatype in (("item", "INT64"), ("user", "BYTES"))
    ]
    [output] = server.client.post(f"{url.replace('v1', 'v2')}/infer", json={"inputs": tensors}).json()["outputs"]
    assert_outputs_match({"output_0": np.reshape(output["data"], output["shape"])}, expected)


@pytest.mark.parametrize(
    ("method", "path", "body"),
    [
        ("POST", ":fit", {"loss": "mse", "optimizer": "sgd"}),
        ("POST", ":train_on_batch", {"loss": "mse", "optimizer": "sgd"}),
        ("POST", ":edit", {"edits": [{"op": "pop"}]}),
        ("POST", ":set_weights", {"weights": []}),
        ("GET", "/config", None),
        ("GET", "/model.keras", None),
        ("GET", "/model.json", None),
    ],
)
def test_keras_route_on_graph_returns_400_that_names_keras_file(server, classifier_url, method, path, body):
    if body and "loss" in body:
        [(inputs, expected)] = load_calls("image_classifier")["serving_default"]
        body = body | {"inputs": inputs["image"].tolist(), "targets": expected["output_0"].tolist()}
    response = server.client.request(method, classifier_url + path, json=body)
    assert response.status_code == 400
    assert "needs the model's Keras file" in response.json()["error"]


def test_gate_scores_graph_versions_and_store_reopens_them(start_server):
    server = start_server()
    url = upload_graph(server, "gated", "tfjs_keras2_rnn")
    inputs, expected = load_calls("tfjs_keras2_rnn")["serving_default"][0]
    data = {"inputs": inputs["x0"].tolist(), "targets": expected["Identity"].tolist(), "loss": "mse"}
    assert server.client.post(f"{url}:evaluate", json=data).json()["results"]["loss"] < 1e-9
    response = server.client.put(f"{url}/gate", content=json.dumps(data | {"rules": ["loss <= 0.000001"]}))
    assert response.is_success, response.text
    other_weights = {"model.zip": get_model_path("tfjs_keras3_rnn").read_bytes()}
    assert server.upload_model("gated", other_weights).status_code == 409
    upload_graph(server, "gated", "frozen_keras2_rnn")
    server.stop()
    response = start_server().client.post(f"{url}:predict", json={"inputs": data["inputs"]})
    assert_outputs_match({"Identity": response.json()["outputs"]}, expected)
