"""Outputs on very small and very large inputs match those of the framework that wrote the file, also in exports."""

import numpy as np
import pytest

from layerserve.formats import read_model
from layerserve.model import Model
from tests.fixtures.table_cases import MAGNITUDE_LAYERS, MAGNITUDES, MAGNITUDES_PATH, build_magnitude_inputs, read_table
from tests.topologies import build_layer_entry, build_sequential_topology, build_single_call_topology

LAYER_ROWS = read_table(MAGNITUDES_PATH, "layers")


def parametrize_rows(rows):
    ids = ["-".join(row[:3]) for row in rows]
    return pytest.mark.parametrize(("version", "module_name", "name", "expected_rows"), rows, ids=ids)


def build_layer_model(version, name):
    case = MAGNITUDE_LAYERS[name]
    entry = build_layer_entry(case.class_name, **case.arguments)
    return Model.from_config(build_single_call_topology(entry, case.shapes, version), threads=1)


def assert_layer_outputs(model, name, expected_rows, max_magnitude=np.inf):
    input_sets = build_magnitude_inputs(MAGNITUDE_LAYERS[name].shapes)
    for magnitude, inputs, expected in zip(MAGNITUDES, input_sets, expected_rows, strict=True):
        if magnitude <= max_magnitude:
            assert_values_close(model.predict(inputs if len(inputs) > 1 else inputs[0]), expected, magnitude)


def assert_values_close(actual, expected, magnitude):
    """Compare relative to the largest expected value, so that small outputs are checked as strictly as large ones."""
    expected = np.array(expected, float)
    atol = 1e-5 * np.abs(expected).max(where=np.isfinite(expected), initial=0) + 1e-37
    np.testing.assert_allclose(np.ravel(actual), expected, 0, atol, err_msg=f"magnitude {magnitude}")


@parametrize_rows(LAYER_ROWS)
def test_layer_extreme_inputs_match_framework(version, module_name, name, expected_rows):
    assert_layer_outputs(build_layer_model(version, name), name, expected_rows)


@parametrize_rows(read_table(MAGNITUDES_PATH, "losses", "metrics"))
def test_objective_extreme_inputs_match_framework(version, module_name, name, expected_rows):
    topology = build_sequential_topology([4], build_layer_entry("Activation", activation="linear"), version=version)
    model = Model.from_config(topology, threads=1)
    entry = build_layer_entry(name, name="result")
    settings = {"loss": entry} if module_name == "losses" else {"loss": "mae", "metrics": [entry]}
    input_sets = build_magnitude_inputs([[4], [4]])
    for magnitude, (targets, predictions), expected in zip(MAGNITUDES, input_sets, expected_rows, strict=True):
        results = model.evaluate(predictions, targets, **settings)
        assert_values_close(results["loss" if module_name == "losses" else "result"], expected, magnitude)


@pytest.mark.parametrize("target", ["keras", "tfjs", "config"])
@parametrize_rows([row for row in LAYER_ROWS if row[2] == "Dot"])
def test_export_normalized_dot_keeps_source_bound(version, module_name, name, expected_rows, target):
    assert_export_outputs(build_layer_model(version, name), name, expected_rows, target)


@pytest.mark.parametrize("target", ["keras", "config"])
@parametrize_rows([row for row in LAYER_ROWS if row[2] == "UnitNormalization"])
def test_export_unit_normalization_keeps_source_bound(version, module_name, name, expected_rows, target):
    assert_export_outputs(build_layer_model(version, name), name, expected_rows, target)


def assert_export_outputs(model, name, expected_rows, target):
    exported = Model.from_config(model.get_config()) if target == "config" else Model(read_model(model.export(target)))
    # A Rescaling before the normalization moves the magnitude at which a float32 square overflows.
    assert_layer_outputs(exported, name, expected_rows, max_magnitude=1e12)


@pytest.mark.parametrize("wrapper", ["TimeDistributed", "Sequential"])
def test_keras_export_nested_unit_normalization_keeps_source_bound(wrapper):
    version, _, name, expected_rows = next(r for r in LAYER_ROWS if r[0][0] == "2" and r[2] == "UnitNormalization")
    entry = build_layer_entry(name)
    entry = build_layer_entry(wrapper, **{"layers": [entry]} if wrapper == "Sequential" else {"layer": entry})
    layers = [build_layer_entry("RepeatVector", n=1), entry]
    model = Model.from_config(build_sequential_topology([4], *layers, version=version))
    assert_export_outputs(model, name, expected_rows, "keras")


@pytest.mark.parametrize(("version", "expected_norm"), [("3.5.0", 0.05), ("3.6.0", 1), ("3", 1)])
def test_unit_normalization_each_keras3_release_uses_its_bound(version, expected_norm):
    """Up to 3.5, Keras bounds the squared norm by 1e-12, and since 3.6 the norm."""
    output = build_layer_model(version, "UnitNormalization").predict([[3e-8, 4e-8, 0, 0]])
    assert np.linalg.norm(output) == pytest.approx(expected_norm)
