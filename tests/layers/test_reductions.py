"""The WebNN reduction layers, compared with NumPy and, if they are available, with the WebNN test cases."""

import json

import numpy as np
import pytest

from layerserve.errors import ModelError
from layerserve.model import Model
from tests.conformance import EXTERNAL_CASES_DIRECTORY, assert_arrays_close

WEBNN_CASES_PATH = EXTERNAL_CASES_DIRECTORY / "webnn-reduce.json"
NUMPY_REDUCTIONS = {
    "ReduceL1": lambda x, **options: np.abs(x).sum(**options),
    "ReduceL2": lambda x, **options: np.sqrt((x * x).sum(**options)),
    "ReduceLogSum": lambda x, **options: np.log(x.sum(**options)),
    "ReduceLogSumExp": lambda x, **options: np.log(np.exp(x).sum(**options)),
    "ReduceMax": np.max,
    "ReduceMean": np.mean,
    "ReduceMin": np.min,
    "ReduceProduct": np.prod,
    "ReduceSum": np.sum,
    "ReduceSumSquare": lambda x, **options: (x * x).sum(**options),
}


def build_reduction_model(class_name, shape, **config):
    entry = {"class_name": class_name, "config": {"batch_input_shape": [None, *shape], **config}}
    return Model.from_config({"layers": [entry]})


@pytest.mark.parametrize("class_name", NUMPY_REDUCTIONS)
@pytest.mark.parametrize(
    ("axes", "keep_dims"), [(None, False), ([], False), ([0], True), ([-1, 1], False), ([3], True)]
)
def test_reduction_valid_axes_matches_numpy(class_name, axes, keep_dims):
    x = np.random.default_rng(1).uniform(0.6 if "Log" in class_name else -1.5, 1.5, (2, 3, 1, 4)).astype(np.float32)
    actual = build_reduction_model(class_name, x.shape[1:], axes=axes, keepDimensions=keep_dims).predict(x)
    assert_arrays_close(
        actual, NUMPY_REDUCTIONS[class_name](x, axis=axes if axes is None else tuple(axes), keepdims=keep_dims), 1e-5
    )


def test_log_sum_exp_large_and_infinite_inputs_match_numpy():
    x = np.array([[1000, 1000], [-np.inf, -np.inf], [np.inf, 0]], np.float32)
    assert_arrays_close(build_reduction_model("ReduceLogSumExp", [2], axes=[1]).predict(x), np.logaddexp(*x.T), 1e-6)


@pytest.mark.parametrize("axes", [[1, -2], [3], [-4], ["1"]])
def test_reduction_repeated_or_invalid_axis_raises_model_error(axes):
    with pytest.raises(ModelError, match="axes"):
        build_reduction_model("ReduceSum", [2, 2], axes=axes)


@pytest.mark.skipif(not WEBNN_CASES_PATH.exists(), reason="LAYERSERVE_EXTERNAL_CASES has no webnn-reduce.json")
def test_reduction_webnn_cases_match_expected_outputs():
    for case in json.loads(WEBNN_CASES_PATH.read_text())["cases"]:
        axes = range(len(case["shape"])) if case["axes"] is None else case["axes"]
        config = {"axes": [axis if axis < 0 else axis + 1 for axis in axes], "keep_dimensions": case["keep_dimensions"]}
        actual = build_reduction_model(case["op"], case["shape"], **config).predict(
            np.reshape(case["data"], [1, *case["shape"]])
        )
        assert_arrays_close(
            actual[0], np.reshape(np.array(case["expected"], float), case["expected_shape"]), 1e-5, case["name"]
        )
