"""`keep`, image file names and `feature_names` over HTTP."""

import io
import json
import zipfile

import numpy as np
import pytest
from PIL import Image

from tests.api.wire import assert_close, assert_error_response
from tests.server import build_linear_model

RECORD = '{"b":2,"id":"007","a":1}'


@pytest.fixture(scope="module")
def model_url(server):
    server.upload_model("kept", build_linear_model(2, width=2)).raise_for_status()
    server.client.put("/v1/models/kept/settings", json={"feature_names": ["a", "b"]}).raise_for_status()
    return "/v1/models/kept"


@pytest.mark.parametrize(
    ("media_type", "body"),
    [
        ("text/csv", "b,id,a\n2,007,1\n"),
        ("application/x-ndjson", RECORD),
        ("application/json", f'{{"instances":[{RECORD}]}}'),
    ],
)
def test_predict_keep_copies_column_and_orders_features(server, model_url, media_type, body):
    headers = {"content-type": media_type, "accept": "application/json"}
    response = server.client.post(f"{model_url}:predict?keep=id", content=body, headers=headers)
    assert json.dumps(response.json()) == '{"predictions": [{"id": "007", "dense": [2.0, 4.0]}]}'


def test_predict_json_records_without_keep_use_feature_names(server, model_url):
    url = f"{model_url}:predict"
    assert server.client.post(url, json={"instances": [{"b": 2, "a": 1}]}).json() == {"predictions": [[2, 4]]}
    assert server.client.post(url, json={"inputs": {"b": [2], "a": [1]}}).json() == {"outputs": [[2, 4]]}
    assert 'missing "b"' in assert_error_response(server.client.post(url, json={"instances": [{"a": 1}]}))


def test_keep_on_evaluate_or_npy_body_returns_400(server, model_url):
    for operation, media_type in (("evaluate", "text/csv"), ("predict", "application/x-npy")):
        response = server.client.post(f"{model_url}:{operation}?keep=id", headers={"content-type": media_type})
        assert "keep" in assert_error_response(response)


def test_predict_zip_returns_file_name_with_each_row(server, served_case):
    name, _ = served_case("tfjs-cnn")
    url = f"/v1/models/{name}:predict?scaling=0..1"
    pixels = np.random.default_rng(0).integers(0, 256, (2, 12, 10, 3), np.uint8)
    expected = server.client.post(url, json={"instances": (pixels / 255).tolist()}).json()["predictions"]
    body = io.BytesIO()
    with zipfile.ZipFile(body, "w") as archive:
        for file_name, image in zip(("b.png", "a.png"), pixels, strict=True):
            with archive.open(file_name, "w") as file:
                Image.fromarray(image).save(file, "PNG")
    response = server.client.post(url, content=body.getvalue(), headers={"content-type": "application/zip"})
    file_names, scores = zip(*(row.values() for row in response.json()["predictions"]), strict=True)
    assert file_names == ("a.png", "b.png")
    assert_close(scores, expected[::-1])
