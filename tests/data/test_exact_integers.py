"""An int64 input keeps every integer exactly, regardless of the other numbers in the same tensor."""

import json

import numpy as np
import pytest

from layerserve.data.json_codec import decode_json_tensor, parse_json
from layerserve.data.validation import build_number_table, convert_input_table, validate_tensor
from layerserve.errors import InputError
from layerserve.spec import TensorSpec

SPEC = TensorSpec("ids", (None, None), "int64")
DECODERS = {
    "json": lambda rows: decode_json_tensor(parse_json(json.dumps(rows).encode()), "int64", 'input "ids"'),
    "lists": lambda rows: validate_tensor(rows, SPEC, "input"),
    "object array": lambda rows: validate_tensor(np.array(rows, object), SPEC, "input"),
    "table": lambda rows: convert_input_table(build_number_table(rows), SPEC),
}


@pytest.mark.parametrize("decoder", DECODERS)
@pytest.mark.parametrize("shape", [(2, 1), (1, 3), (200, 1), (8, 40)])
def test_decode_integers_mixed_with_floats_are_exact(decoder, shape):
    rng = np.random.default_rng(0)
    for _ in range(20):
        is_float = (rng.random(shape) < 0.3) | (rng.random((shape[0], 1)) < 0.3)
        expected = np.where(is_float, rng.integers(-99, 99, shape), rng.integers(-(2**63), 2**63, shape))
        rows = np.where(is_float, expected.astype(float).astype(object), expected.astype(object)).tolist()
        np.testing.assert_array_equal(DECODERS[decoder](rows), expected, strict=True)


def test_validate_tensor_rows_of_different_dtypes_are_exact():
    rows = [np.array([7.0]), np.array([2**62 + 1]), np.array([2**63 - 1], np.uint64)]
    assert validate_tensor(rows, SPEC, "input").tolist() == [[7], [2**62 + 1], [2**63 - 1]]


@pytest.mark.parametrize("decoder", DECODERS)
@pytest.mark.parametrize("number", [2.0**53, -1e18])
def test_decode_float_beyond_exact_range_raises_input_error(decoder, number):
    with pytest.raises(InputError, match=r'input "ids" at \[1\]\[0\]: expected an integer, got the float'):
        DECODERS[decoder]([[1], [number]])


@pytest.mark.parametrize("decoder", DECODERS)
def test_decode_fraction_after_large_integer_reports_the_fraction(decoder):
    with pytest.raises(InputError, match=r"at \[0\]\[1\]: expected an integer that fits int64, got 7.5"):
        DECODERS[decoder]([[2**62 + 1, 7.5]])
