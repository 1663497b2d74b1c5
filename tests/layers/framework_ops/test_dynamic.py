"""A SavedModel with string inputs, whose tensors have data-dependent shapes, against TensorFlow's results."""

import base64
import json
import struct
from pathlib import Path

import numpy as np
import pytest

import layerserve
from layerserve.errors import InputError

MODEL_PATH = Path(__file__).parents[2] / "fixtures" / "raw_ops_model.zip"
CALLS = json.loads(MODEL_PATH.with_suffix(".json").read_text())
EXAMPLES = CALLS["serving_default"][0]


def load_signature(name):
    return layerserve.load(MODEL_PATH, threads=1).select_signature(name)


def decode_rows(texts):
    return list(map(base64.b64decode, texts))


@pytest.mark.parametrize("name", CALLS)
def test_predict_string_inputs_matches_tensorflow(name):
    model = load_signature(name)
    for call in CALLS[name]:
        outputs = model.predict(decode_rows(call["x"]))
        outputs = outputs if isinstance(outputs, list) else [outputs]
        for actual, expected in zip(outputs, call["outputs"].values(), strict=True):
            if actual.dtype == object:
                assert [text.encode(errors="surrogateescape") for text in actual] == decode_rows(expected)
            else:
                np.testing.assert_allclose(actual, np.float32(expected), rtol=1e-5, atol=1e-6, strict=True)


@pytest.mark.parametrize(
    ("name", "shape"), [("serving_default", (None, 2)), ("padded_text", (None, 4, 2)), ("images", (None, 2, 2, 3))]
)
def test_load_outputs_of_fixed_shape_need_no_plan_per_request(name, shape):
    model = load_signature(name)
    assert (model.outputs[-1].shape, model.signature.has_dynamic_dimensions) == (shape, False)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("serving_default", b"\n\t\n", r'ParseExampleV2": expected a serialized tf.Example in row 0'),
        ("serving_default", b"", r'feature "name" in row 0: expected 1 value\(s\), got none'),
        ("images", b"text", "expected a PNG, JPEG, BMP or GIF file, got other bytes"),
        ("images", decode_rows(CALLS["images"][0]["x"])[0][:60], "cannot decode the image"),
    ],
    ids=["corrupt_example", "missing_feature", "not_an_image", "truncated_image"],
)
def test_predict_invalid_content_raises_input_error(name, content, message):
    with pytest.raises(InputError, match=message):
        load_signature(name).predict([content])


@pytest.fixture(scope="module")
def model_name(server):
    response = server.upload_model("binary-strings", MODEL_PATH)
    assert response.is_success, response.text
    return "binary-strings"


def test_v1_predict_b64_examples_returns_other_bytes_as_b64(server, model_name):
    body = {"instances": [{"b64": text} for text in EXAMPLES["x"]]}
    rows = server.client.post(f"/v1/models/{model_name}:predict", json=body).json()["predictions"]
    assert [row["name"] for row in rows[:3]] == ["cat", {"b64": "/wA="}, "\u00e9"]
    np.testing.assert_allclose([row["scores"] for row in rows], EXAMPLES["outputs"]["scores"], atol=1e-6)


def test_v2_infer_binary_examples_returns_unchanged_bytes(server, model_name):
    def encode_elements(texts):
        return b"".join(struct.pack("<I", len(row)) + row for row in decode_rows(texts))

    data = encode_elements(EXAMPLES["x"])
    tensor = {"name": "x", "datatype": "BYTES", "shape": [5], "parameters": {"binary_data_size": len(data)}}
    header = json.dumps({"inputs": [tensor], "outputs": [{"name": "name", "parameters": {"binary_data": True}}]})
    response = server.client.post(
        f"/v2/models/{model_name}/infer",
        content=header.encode() + data,
        headers={"Inference-Header-Content-Length": str(len(header))},
    )
    assert response.is_success, response.text
    output_data = response.content[int(response.headers["Inference-Header-Content-Length"]) :]
    assert output_data == encode_elements(EXAMPLES["outputs"]["name"])
