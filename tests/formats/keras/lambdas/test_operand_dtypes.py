"""Calls whose result depends on the dtype of the input: the framework's result, or a rejection."""

import json

import numpy as np
import pytest

from layerserve.errors import UnsupportedError
from tests.conformance import TOLERANCES, assert_arrays_close
from tests.fixtures import FIXTURE_MODELS_DIRECTORY
from tests.formats.keras.lambdas.builders import load_source

FIXTURE = json.loads(FIXTURE_MODELS_DIRECTORY.with_name("lambda_dtypes.json").read_text())


@pytest.mark.parametrize("case", FIXTURE["cases"], ids=lambda case: case["source"].partition("= ")[2])
def test_predict_dtype_dependent_call_matches_framework(case):
    x = np.array(FIXTURE["input"], np.float32)
    actual = load_source(case["source"], x.shape[1:]).predict(x)
    expected = np.array(case["expected"], case["dtype"])
    assert actual.dtype == expected.dtype
    assert_arrays_close(actual, expected, TOLERANCES["small"])


@pytest.mark.parametrize(
    ("call", "fragment"),
    [
        ("x * (x > 0)", "the operator * on a boolean tensor and a number"),
        ("(x > 0) * 2", "the operator * on a boolean tensor and a number"),
        ("ops.prod(x, 1, dtype='int32')", "a product of float32 with dtype=int32"),
        ("K.relu(int(x), 2, 3)", "relu of int32 with negative_slope"),
        ("applications.vgg16.preprocess_input(int(x))", "preprocess_input of int32 pixels"),
        ("np.reciprocal(int(x))", "np.reciprocal of a tensor of int32"),
        ("np.left_shift(int(x), 1)", "np.left_shift of a tensor of int32"),
        ("np.right_shift(8, int(x))", "np.right_shift of a tensor of int32"),
        ("np.round(x > 0)", "np.round of a tensor of bool"),
        ("np.cumsum(x, 1, dtype='bool')", "np.cumsum of a tensor of float32 with dtype=bool"),
        ("np.sum(x, 1, dtype='int32')", "np.sum of a tensor of float32 with dtype=int32"),
    ],
)
def test_load_call_with_unsupported_dtype_names_cause(call, fragment):
    with pytest.raises(UnsupportedError, match='layer "f"') as error:
        load_source(f"lambda x: {call}")
    assert fragment in str(error.value)
