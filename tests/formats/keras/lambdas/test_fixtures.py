"""Files with Lambda layers give the outputs of the Keras that wrote them, in every operation on a model."""

import base64
import json
import re

import numpy as np
import pytest

import layerserve
from layerserve.formats import read_model
from layerserve.formats.snapshot import read_snapshot, write_snapshot
from layerserve.model import Model
from tests.conformance import TOLERANCES, assert_arrays_close, assert_predictions_close, parametrize_cases
from tests.formats.keras.lambdas.builders import LAMBDA_CASES, get_lambda_case, read_h5_config
from tests.topologies import build_json_files, build_layer_entry

PYTHON_VERSIONS = [f"3.{minor_version}" for minor_version in range(5, 16)]


def assert_case_outputs(model, case):
    assert_predictions_close(model, case.inputs, case.outputs, TOLERANCES["small"])


def test_fixtures_cover_each_python_version_in_both_formats():
    covered = {(case.metadata["bytecode"], case.path.suffix) for case in LAMBDA_CASES}
    assert covered == {(version, suffix) for version in PYTHON_VERSIONS for suffix in (".h5", ".keras")}


@parametrize_cases(LAMBDA_CASES)
def test_predict_lambda_fixture_matches_keras(case):
    assert_case_outputs(layerserve.load(case.path, threads=1), case)


@pytest.mark.parametrize("version", PYTHON_VERSIONS)
def test_predict_code_saved_on_windows_matches_keras(version):
    case = get_lambda_case(f"python{version}-h5")
    config, _ = read_h5_config(case.path)
    altered_counts = []

    def replace_backslashes(value):
        if isinstance(value, list | dict):
            items = [replace_backslashes(item) for item in (value if isinstance(value, list) else value.values())]
            return items if isinstance(value, list) else dict(zip(value, items, strict=True))
        if not isinstance(value, str) or not value.startswith(("4w", "Yw", "\xe3")):
            return value
        code = value.encode("latin-1") if value.startswith("\xe3") else base64.b64decode(value)
        altered_counts.append(code.count(b"\\"))
        return base64.b64encode(code.replace(b"/src/", b"C:\\a\\").replace(b"\\", b"/")).decode()

    topology = replace_backslashes(json.loads(config))
    topology["keras_version"] = "3.12.0" if "keras 3" in case.metadata["oracle"] else read_h5_config(case.path)[1]
    assert len(altered_counts) > 10
    assert sum(altered_counts) > 0 or version in ("3.13", "3.15")  # in which no common opcode is 0x5c
    assert_case_outputs(Model(read_model(build_json_files(topology)), threads=1), case)


@pytest.mark.parametrize("name", ["python3.5-h5", "python3.9-h5", "python3.12-h5"])
def test_predict_converted_tfjs_file_matches_keras(name):
    case = get_lambda_case(name)
    config, version = read_h5_config(case.path)
    topology = {"keras_version": version, "backend": "tensorflow", "model_config": json.loads(config)}
    document = {"format": "layers-model", "modelTopology": topology, "weightsManifest": []}
    assert_case_outputs(Model(read_model(build_json_files(document)), threads=1), case)


@pytest.mark.parametrize("name", ["keras2-nested", "keras3-nested"])
def test_fit_nested_and_shared_lambdas_matches_keras(name):
    case = get_lambda_case(name)
    model = layerserve.load(case.path, threads=1)
    (x,) = case.inputs
    (y,) = case.targets
    assert_arrays_close(model.evaluate(x, y)["loss"], np.mean((case.outputs[0] - y) ** 2), TOLERANCES["small"])
    history = model.fit(x, y, batch_size=4, epochs=2, shuffle=False)
    assert_arrays_close(history["loss"], case.metadata["losses"], TOLERANCES["trained"])
    assert_predictions_close(model, case.inputs, case.load_arrays("f"), TOLERANCES["trained"])


@pytest.mark.parametrize("name", ["keras2-functions", "keras3-functions", "keras2-named"])
def test_snapshot_and_config_round_trips_preserve_outputs(name, tmp_path):
    case = get_lambda_case(name)
    model = layerserve.load(case.path, threads=1)
    for file_name, content in write_snapshot(model.spec).items():
        (tmp_path / file_name).write_bytes(content)
    assert_case_outputs(Model(read_snapshot({path.name: path for path in tmp_path.iterdir()}), threads=1), case)
    assert_case_outputs(Model.from_config(json.loads(json.dumps(model.get_config()))), case)


def test_summary_lambda_is_one_layer_with_its_name():
    model = layerserve.load(get_lambda_case("keras2-nested").path, threads=1)
    layers = {layer["name"]: layer for layer in model.describe()["layers"]}
    assert (layers["distance"]["class_name"], layers["distance"]["output_shapes"]) == ("Lambda", [[None, 3]])
    assert len(re.findall(r"\(Lambda\)", model.summary_text())) == 2


def test_edit_cut_and_add_after_lambda_applies_to_its_output():
    case = get_lambda_case("python3.6-h5")
    model = layerserve.load(case.path, threads=1)
    model.cut("scale")
    model.add(build_layer_entry("Rescaling", scale=2.0))
    assert_arrays_close(model.predict(case.inputs[0]), case.outputs[0] * 2, TOLERANCES["small"])


@pytest.mark.parametrize(("layer_name", "expected"), [("sizes", True), ("tf_fill", True), ("k_row_count", False)])
def test_runner_rows_are_independent_unless_batch_size_is_an_operand(layer_name, expected):
    model = layerserve.load(get_lambda_case("python3.9-h5" if layer_name == "sizes" else "keras2-functions").path)
    model.cut(layer_name)
    assert model.compiled.runner.has_independent_rows(((3, 4, 6),)) == expected


def assert_samples_are_normal(model):
    inputs = [np.full((4000, 3), value, np.float32) for value in (1.0, np.log(4.0))]
    first, second = (model.predict(inputs, batch_size=4000) for _ in range(2))
    # Each bound is more than 6 standard errors of 12,000 samples.
    assert abs(first.mean() - 1) < 0.12
    assert abs(first.std() - 2) < 0.1
    assert abs(np.corrcoef(first.ravel(), second.ravel())[0, 1]) < 0.06


def test_predict_sampling_lambda_draws_new_normal_samples_also_after_export():
    model = layerserve.load(get_lambda_case("keras2-sampling").path, threads=1)
    assert_samples_are_normal(model)
    assert_samples_are_normal(Model(read_model(model.export("keras")), threads=1))
