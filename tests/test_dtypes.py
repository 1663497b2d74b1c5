"""Inputs keep their dtype, and their digits wherever Keras keeps them. `generators/dtypes.py` records the fixtures."""

import json
from pathlib import Path

import numpy as np
import pytest

import layerserve
from layerserve.api.v1.codec import get_single_tensor_reader
from layerserve.errors import InputError, UnsupportedError
from layerserve.formats.snapshot import read_snapshot, write_snapshot
from tests.api.wire import assert_error_response
from tests.test_parity import PredictCall, predict_everywhere
from tests.topologies import build_layer_entry

FIXTURE_DIRECTORY = Path(__file__).parent / "fixtures" / "dtypes"
CASE_NAMES = ["lookup", "arithmetic", "promotion", "regression", "rounded", "rounded_functional"]


def load_case(name):
    with np.load(FIXTURE_DIRECTORY / f"{name}.npz") as archive:
        return layerserve.load(FIXTURE_DIRECTORY / f"{name}.keras"), dict(archive)


def build_sequential(dtype, *layers):
    input_layer = build_layer_entry("InputLayer", name="x", batch_shape=[None, 2], dtype=dtype)
    return layerserve.Model.from_config(build_layer_entry("Sequential", layers=[input_layer, *layers]))


def check_outputs(outputs, arrays):
    for index, actual in enumerate(outputs if isinstance(outputs, list) else [outputs]):
        np.testing.assert_allclose(actual, arrays[f"y{index}"], rtol=1e-5, atol=1e-6, err_msg=f"output {index}")


@pytest.mark.parametrize("name", CASE_NAMES)
def test_predict_float64_input_matches_keras(name):
    model, arrays = load_case(name)
    assert model.inputs[0].dtype == "float64"
    check_outputs(model.predict(arrays["x"]), arrays)
    check_outputs(model.predict(arrays["x"].tolist()), arrays)


@pytest.mark.parametrize("name", CASE_NAMES)
def test_keras_export_float64_input_keeps_outputs(name, tmp_path):
    model, arrays = load_case(name)
    model.save(tmp_path / "exported.keras")
    check_outputs(layerserve.load(tmp_path / "exported.keras").predict(arrays["x"]), arrays)


def test_snapshot_float64_layers_keeps_outputs(tmp_path):
    model, arrays = load_case("arithmetic")
    files = {}
    for name, content in write_snapshot(model.spec).items():
        files[name] = tmp_path / name
        files[name].write_bytes(content)
    check_outputs(layerserve.Model(read_snapshot(files)).predict(arrays["x"]), arrays)


def test_tfjs_export_float64_layer_raises_unsupported_error(tmp_path):
    model = build_sequential("float64", build_layer_entry("Rescaling", scale=1.0, offset=-1.7e9, dtype="float64"))
    with pytest.raises(UnsupportedError, match="reads a float64 tensor"):
        model.save(tmp_path / "tfjs")


def test_fit_gradient_through_float64_matches_keras():
    model, arrays = load_case("regression")
    assert model.evaluate(arrays["x"], arrays["targets"])["loss"] == pytest.approx(arrays["losses"][0], rel=1e-5)
    history = model.fit(arrays["x"], arrays["targets"], epochs=3, shuffle=False).history
    np.testing.assert_allclose(history["loss"], arrays["losses"], rtol=1e-5)
    np.testing.assert_allclose(model.predict(arrays["x"]), arrays["fitted"], rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize("name", ["rounded", "rounded_functional"])
def test_float64_input_before_float32_layer_uses_float32_reader(name):
    model, _ = load_case(name)
    assert get_single_tensor_reader(model.signature) is not None


@pytest.mark.parametrize("name", ["lookup", "regression", "rounded"])
def test_predict_float64_input_matches_keras_in_every_interface(name, server, tmp_path, capfd):
    model, arrays = load_case(name)
    path = FIXTURE_DIRECTORY / f"{name}.keras"
    call = PredictCall(f"float64_{name}", path, model, {"x": arrays["x"]}, [arrays["y0"]])
    assert server.upload_model(call.name, path).status_code == 200
    for key, outputs in predict_everywhere(call, {"default": server}, tmp_path, capfd).items():
        assert not isinstance(outputs, str), (key, outputs)
        check_outputs(list(outputs), arrays)
    metadata = server.client.get(f"/v1/models/{call.name}/metadata").json()["metadata"]
    assert metadata["signature_def"]["signature_def"]["serving_default"]["inputs"]["x"]["dtype"] == "DT_DOUBLE"
    assert server.client.get(f"/v2/models/{call.name}").json()["inputs"][0]["datatype"] == "FP64"
    assert '"double"' in server.client.get(f"/v1/models/{call.name}/openapi.json").text


@pytest.mark.parametrize("body_format", ["csv", "ndjson", "json columns"])
def test_predict_file_with_float_beside_large_ids_keeps_ids(body_format, server, tmp_path):
    build_sequential("int64", build_layer_entry("Identity")).save(tmp_path / "ids.keras")
    assert server.upload_model("exact_ids", tmp_path / "ids.keras").status_code == 200
    rows = [[7.0, 10**18 + 1001 * index + 1] for index in range(40)]
    records = [json.dumps({"a": first, "b": second}) for first, second in rows]
    media_type, body = {
        "csv": ("text/csv", "a,b\n" + "".join(f"{first},+{second}\n" for first, second in rows)),
        "ndjson": ("application/x-ndjson", "\n".join(records)),
        "json columns": ("application/json", json.dumps({"inputs": rows})),
    }[body_format]
    response = server.client.post(
        "/v1/models/exact_ids:predict",
        content=body,
        params={} if media_type == "application/json" else {"columns": "a,b"},
        headers={"Content-Type": media_type, "Accept": "application/json"},
    )
    assert response.status_code == 200, response.text
    assert list(response.json().values()) == [rows]


def test_predict_float64_input_before_dense_has_the_bits_of_float32():
    layers = [build_layer_entry("Flatten", dtype="float64"), build_layer_entry("Dense", units=3, dtype="float64")]
    float32_model = build_sequential("float32", *layers)
    float64_model = build_sequential("float64", *layers)
    float64_model.set_weights(float32_model.get_weights())
    x = np.random.default_rng(0).normal(size=(50, 2))
    assert float64_model.inputs[0].storage_dtype == "float32"
    np.testing.assert_array_equal(float64_model.predict(x), float32_model.predict(x), strict=True)


def test_predict_float16_input_is_rounded_as_in_keras_in_every_interface(server, tmp_path, capfd):
    model, arrays = load_case("half")
    call = PredictCall("half", FIXTURE_DIRECTORY / "half.keras", model, {"x": arrays["x"]}, [arrays["y0"]])
    assert server.upload_model(call.name, call.path).status_code == 200
    for key, outputs in predict_everywhere(call, {"default": server}, tmp_path, capfd).items():
        assert not isinstance(outputs, str), (key, outputs)
        check_outputs(list(outputs), arrays)
    metadata = server.client.get("/v1/models/half/metadata").json()["metadata"]
    assert metadata["signature_def"]["signature_def"]["serving_default"]["inputs"]["x"]["dtype"] == "DT_HALF"
    assert server.client.get("/v2/models/half").json()["inputs"][0]["datatype"] == "FP16"


@pytest.mark.parametrize("dtype", ["int8", "uint8", "int16", "uint16", "uint32"])
def test_predict_narrow_integer_input_is_reported_and_range_checked(dtype, server, tmp_path):
    model = build_sequential(dtype, build_layer_entry("Identity"))
    model.save(tmp_path / "narrow.keras")
    assert server.upload_model(dtype, tmp_path / "narrow.keras").status_code == 200
    metadata = server.client.get(f"/v1/models/{dtype}/metadata").json()["metadata"]
    assert (
        metadata["signature_def"]["signature_def"]["serving_default"]["inputs"]["x"]["dtype"] == f"DT_{dtype.upper()}"
    )
    assert server.client.get(f"/v2/models/{dtype}").json()["inputs"][0]["datatype"] == dtype.upper()
    low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
    path = f"/v1/models/{dtype}:predict"
    assert server.client.post(path, json={"instances": [[low, high]]}).json() == {"predictions": [[low, high]]}
    for value in (low - 1, high + 1):
        message = f"expected an integer that fits {dtype}, got {value}"
        assert message in assert_error_response(server.client.post(path, json={"instances": [[0, value]]}))
        model.predict(np.zeros((1, 2), model.inputs[0].dtype))  # a repeated call of this shape must validate too
        with pytest.raises(InputError, match=message):
            model.predict(np.array([[0, value]], model.inputs[0].dtype))
