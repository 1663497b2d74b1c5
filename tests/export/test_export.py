"""Exports predict the original outputs. Exactly the cases in expected_rejections.json are rejected."""

import itertools
import os
import shutil
from pathlib import Path

import numpy as np
import pytest

import layerserve
from layerserve.errors import UnsupportedError
from layerserve.formats import read_model
from layerserve.model import Model
from tests.conformance import FIXTURE_CASES, assert_arrays_close, assert_predictions_close, parametrize_cases
from tests.export.cases import (
    KERAS2_OP_FIXTURES,
    SMALL_CASES,
    TARGETS,
    iter_export_cases,
    iter_single_op_cases,
    load_export_case,
)
from tests.export.in_frameworks import check_exports
from tests.export.random_models import iter_random_cases
from tests.export.rejections import EXPECTED_REJECTIONS, parse_rejection, select_expected_rejections, try_export
from tests.fixtures import get_fixture_case

KERAS_PYTHON = os.environ.get("LAYERSERVE_KERAS_PYTHON")
# The number of attempts in iter_random_cases() that give a valid model.
RANDOM_CASE_COUNT = 148
IMAGE_SHAPE = [None, 6, 6, 2]
VOLUME_SHAPE = [None, 4, 4, 4, 1]
SEQUENCE_SHAPE = [None, 5, 2]
MASKING_LAYER = ("Masking", {})
LSTM_LAYER = ("LSTM", {"units": 2})

parametrize_targets = pytest.mark.parametrize("target", TARGETS)


def load_fixture_model(name):
    return layerserve.load(get_fixture_case(name).path, threads=1)


def build_sequential_model(batch_shape, *layers):
    """Return an initialized Keras 3 model. Each of `layers` is a (class name, config) pair."""
    layers = [("InputLayer", {"batch_shape": batch_shape}), *layers]
    entries = [{"class_name": class_name, "config": config} for class_name, config in layers]
    return Model.from_config({"layers": entries, "keras_version": "3.16.0"})


def assert_expected_export(case, target):
    """Assert that `case` is rejected as listed or, if it is not listed, that its export predicts its outputs."""
    files, rejection = try_export(case.model, target)
    assert rejection == EXPECTED_REJECTIONS[target].get(case.id), case.id
    if rejection is None:
        assert_predictions_close(Model(read_model(files), threads=1), case.inputs, case.outputs, case.tolerance)


@parametrize_targets
@parametrize_cases(FIXTURE_CASES)
def test_export_fixture_matches_outputs_or_listed_rejection(case, target):
    assert_expected_export(load_export_case(case), target)


@pytest.mark.parametrize("fixture_name", KERAS2_OP_FIXTURES)
def test_keras_export_single_keras2_op_matches_outputs_or_listed_rejection(fixture_name):
    case_ids = set()
    for case in iter_single_op_cases(fixture_name):
        assert_expected_export(case, "keras")
        case_ids.add(case.id)
    rejected_ids = {case_id for case_id in EXPECTED_REJECTIONS["keras"] if case_id.startswith(f"ops/{fixture_name}/")}
    assert rejected_ids <= case_ids
    assert len(case_ids - rejected_ids) > 5


@parametrize_targets
def test_expected_rejections_fixture_ids_all_exist(target):
    listed_ids = {case_id for case_id in EXPECTED_REJECTIONS[target] if case_id.startswith("models/")}
    assert listed_ids <= {f"models/{case.name}" for case in FIXTURE_CASES}


@pytest.mark.parametrize(("dialect", "target"), [("tfjs", "tfjs"), ("keras3", "keras")])
def test_expected_rejections_source_format_lists_only_quantized_fixtures(dialect, target):
    for case_id, causes in EXPECTED_REJECTIONS[target].items():
        if case_id.startswith(f"models/{dialect}-"):
            assert list(causes) == ["quantized"], case_id


@pytest.mark.parametrize(
    ("batch_shape", "layers", "cause"),
    [
        (IMAGE_SHAPE, [("BatchNormalization", {"axis": 1})], "inner axis"),
        (
            IMAGE_SHAPE,
            [("DepthwiseConv2D", {"kernel_size": 2, "dilation_rate": 2})],
            "outputs differ without dilation_rate",
        ),
        (
            IMAGE_SHAPE,
            [("Conv2DTranspose", {"filters": 1, "kernel_size": 2, "dilation_rate": 2})],
            "outputs differ without dilation_rate",
        ),
        (IMAGE_SHAPE, [("ReLU", {"max_value": 3, "negative_slope": 0.1})], "outputs differ without negative_slope"),
        (IMAGE_SHAPE, [("UpSampling2D", {"size": 2, "interpolation": "bilinear"})], "interpolation=bilinear"),
        (
            VOLUME_SHAPE,
            [("Conv3D", {"filters": 1, "kernel_size": 1, "strides": 2, "padding": "same"})],
            "stride exceeds window",
        ),
        (SEQUENCE_SHAPE, [("ELU", {"alpha": 0.5})], "outputs differ without alpha"),
        (SEQUENCE_SHAPE, [("Conv1D", {"filters": 1, "kernel_size": 2, "padding": "causal"})], "padding=causal"),
        (SEQUENCE_SHAPE, [("GRU", {"units": 2})], "reset_after=true"),
        (SEQUENCE_SHAPE, [MASKING_LAYER, ("GlobalAveragePooling1D", {})], "mask semantics"),
        (SEQUENCE_SHAPE, [MASKING_LAYER, LSTM_LAYER, ("RepeatVector", {"n": 5}), LSTM_LAYER], "stale mask"),
    ],
)
def test_tfjs_export_option_that_tfjs_miscomputes_is_rejected(batch_shape, layers, cause):
    with pytest.raises(UnsupportedError) as error:
        build_sequential_model(batch_shape, *layers).export("tfjs")
    last_class_name, _ = layers[-1]
    assert parse_rejection(str(error.value)) == {cause: [last_class_name]}


@parametrize_targets
@pytest.mark.parametrize("dialect", ["tfjs", "keras2", "keras3"])
def test_export_fitted_model_preserves_weights_loss_and_frozen_layers(dialect, target):
    case = get_fixture_case(f"{dialect}-mlp")
    x = case.inputs[0]
    y = case.targets[0]
    model = load_fixture_model(case.name)
    model.freeze(["hidden"])
    model.fit(x, y)
    reloaded = Model(read_model(model.export(target)))
    assert reloaded.describe()["params"] == model.describe()["params"]
    assert reloaded.labels == model.labels
    assert_arrays_close(list(reloaded.evaluate(x, y).values()), list(model.evaluate(x, y).values()), 1e-5)


@parametrize_targets
def test_export_same_model_returns_identical_bytes(target):
    assert load_fixture_model("keras2-cnn").export(target) == load_fixture_model("keras2-cnn").export(target)


def test_tfjs_export_large_weights_are_split_into_shards():
    model = build_sequential_model([None, 1100], ("Dense", {"units": 1000}))
    files = model.export("tfjs")
    assert sorted(files) == ["group1-shard1of2.bin", "group1-shard2of2.bin", "model.json"]
    np.testing.assert_array_equal(Model(read_model(files)).get_weights()[0], model.get_weights()[0])


def assert_framework_results(target, output_directory, **options):
    """Assert that exactly the listed cases are rejected, and that the real framework reproduces all the others."""
    cases = itertools.chain(iter_export_cases(SMALL_CASES), iter_random_cases())
    report = check_exports(target, cases, output_directory, **options)
    assert report.failed == {}
    case_ids = [*report.matched, *report.rejected]
    rejections = {case_id: parse_rejection(message) for case_id, message in report.rejected.items()}
    assert rejections == select_expected_rejections(target, case_ids)
    assert len([case_id for case_id in case_ids if case_id.startswith("random/")]) == RANDOM_CASE_COUNT
    assert len(report.matched) > 30


@pytest.mark.external
@pytest.mark.skipif(not shutil.which("node"), reason="needs Node")
def test_tfjs_export_in_real_tfjs_matches_outputs_or_listed_rejection(tmp_path, monkeypatch):
    if clients_directory := os.environ.get("LAYERSERVE_TEST_CLIENTS"):
        monkeypatch.setenv("NODE_PATH", str(Path(clients_directory, "node_modules").resolve()))
    assert_framework_results("tfjs", tmp_path)


@pytest.mark.external
@pytest.mark.skipif(not KERAS_PYTHON, reason="needs LAYERSERVE_KERAS_PYTHON, a Python with Keras 3 and TensorFlow")
def test_keras_export_in_real_keras_matches_outputs_or_listed_rejection(tmp_path):
    assert_framework_results("keras", tmp_path, python=KERAS_PYTHON)
