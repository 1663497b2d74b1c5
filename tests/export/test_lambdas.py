"""The export of each Lambda layer predicts the outputs that Keras computed with the original function."""

import itertools
import os
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

import layerserve
from layerserve.errors import UnsupportedError
from layerserve.formats import read_model
from layerserve.model import Model
from layerserve.model.editing import cut_at_layer
from layerserve.spec import TensorRef
from tests.conformance import assert_arrays_close, assert_predictions_close
from tests.export.cases import TARGETS, ExportCase
from tests.export.in_frameworks import check_exports
from tests.formats.keras.lambdas.builders import get_lambda_case, load_source

KERAS_PYTHON = os.environ.get("LAYERSERVE_KERAS_PYTHON")
FIXTURE_NAMES = (
    "python3.6-h5",
    "keras2-functions",
    "keras3-functions",
    "keras2-named",
    "keras3-masks",
    "keras2-nested",
    "keras2-sampling",
)
# Keras 3 can express all other output layers of the fixtures, and tfjs only the listed ones.
KERAS_REJECTED_NAMES = """global_average_pooling1d_1 global_average_pooling1d_2 global_average_pooling1d_3
    global_average_pooling1d_4 image_bilinear image_compat image_corners_v1 image_resize image_resize_v1
    image_standardize k_gather k_row_count lambda tf_fill"""
TFJS_EXPORTED_NAMES = """array array_closure backend_function closure image_bilinear image_convnext image_densenet
    image_efficientnet image_efficientnet_v2 image_enlarge image_inception_resnet_v2 image_inception_v3 image_mobilenet
    image_mobilenet_v2 image_mobilenet_v3 image_mode image_nasnet image_resnet_v2 image_torch image_unpack_shape
    image_xception import_inside k_defaults k_hard_sigmoid k_phase ops_shape pair_distance pair_sum scale sizes
    tf_shapes"""


def iter_single_layer_cases(fixture_name):
    """Yield the fixture's model cut at each of its output layers, with the name of that layer as the id's last part."""
    case = get_lambda_case(fixture_name)
    full_model = layerserve.load(case.path, threads=1)
    inputs_by_name = {spec.name: x for spec, x in zip(full_model.inputs, case.inputs, strict=True)}
    network = full_model.spec.network
    refs = list(network.outputs.values())
    output_layer_names = dict.fromkeys(ref.layer for ref in refs)
    for layer_name in output_layer_names:
        if fixture_name == "keras3-functions" and "ops_" not in layer_name and layer_name != "keras3_activations":
            continue  # keras2-functions has the same function
        # Without the other output layers, the cut does not lower the whole fixture each time.
        layers = [layer for layer in network.layers if layer.name == layer_name or layer.name not in output_layer_names]
        pruned = replace(network, layers=layers, outputs={layer_name: TensorRef(layer_name)})
        model = Model(cut_at_layer(replace(full_model.spec, network=pruned), layer_name), threads=1)
        outputs = [y for ref, y in zip(refs, case.outputs, strict=True) if ref.layer == layer_name]
        inputs = [inputs_by_name[spec.name] for spec in model.inputs]
        yield ExportCase(f"{fixture_name}/{layer_name}", model, inputs, outputs, 1e-4)


def is_exportable(case_id, target):
    fixture_name, name = case_id.split("/")
    if name in ("image_bilinear", "image_resize") and fixture_name == "keras2-functions":
        return target == "keras"  # in TensorFlow 2 they sample pixels as Keras 3 does
    return name in TFJS_EXPORTED_NAMES.split() if target == "tfjs" else name not in KERAS_REJECTED_NAMES.split()


@pytest.mark.parametrize("fixture_name", FIXTURE_NAMES)
def test_export_lambda_matches_outputs_or_is_listed_as_rejected(fixture_name):
    for case, target in itertools.product(iter_single_layer_cases(fixture_name), TARGETS):
        if is_exportable(case.id, target):
            exported = Model(read_model(case.model.export(target)), threads=1)
            assert "Lambda" not in [layer.class_name for layer in exported.spec.network.iter_layers()]
            assert_predictions_close(exported, case.inputs, case.outputs, case.tolerance)
        else:
            with pytest.raises(UnsupportedError, match=r'cannot be exported to [^:]+: layer "'):
                case.model.export(target)


def test_export_lambda_on_variable_axis_accepts_any_size_or_is_rejected():
    x = np.arange(30, dtype=np.float32).reshape(2, 5, 3)
    exported = Model(read_model(load_source("lambda x: K.mean(x[:, 1:], axis=1)", (None, 3)).export("keras")))
    assert_arrays_close(exported.predict(x), x[:, 1:].mean(1), 1e-6)
    with pytest.raises(UnsupportedError, match="a size that varies"):
        load_source("lambda x: x[:, : tf.shape(x)[1] // 2]", (None, 3)).export("keras")


@pytest.mark.external
@pytest.mark.parametrize("target", TARGETS)
def test_export_lambda_in_real_framework_matches_outputs(target, tmp_path, monkeypatch):
    if not (KERAS_PYTHON if target == "keras" else shutil.which("node")):
        pytest.skip("needs LAYERSERVE_KERAS_PYTHON or Node")
    if clients_directory := os.environ.get("LAYERSERVE_TEST_CLIENTS"):
        monkeypatch.setenv("NODE_PATH", str(Path(clients_directory, "node_modules").resolve()))
    cases = [case for fixture_name in FIXTURE_NAMES for case in iter_single_layer_cases(fixture_name)]
    report = check_exports(target, cases, tmp_path, python=KERAS_PYTHON)
    assert report.failed == {}
    assert report.matched == [case.id for case in cases if is_exportable(case.id, target)]
