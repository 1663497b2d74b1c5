"""The result of a request does not depend on the other requests in its batch, or on how a batch is split."""

import numpy as np
import pytest

import layerserve
from layerserve.errors import InputError
from tests.conformance import assert_arrays_close, assert_predictions_close
from tests.fixtures import get_fixture_case


def is_mergeable(name):
    case = get_fixture_case(name)
    model = layerserve.load(case.path, threads=1)
    return model.compiled.runner.has_independent_rows(tuple(x.shape for x in case.inputs))


@pytest.mark.parametrize(
    "name", ["keras3-op-across-rows", "keras2-op-across-rows", "keras3-spectrograms", "keras3-text-classifier"]
)
def test_runner_row_dependent_model_is_not_mergeable(name):
    assert not is_mergeable(name)


@pytest.mark.parametrize(
    "name", ["keras2-op-dynamic-shapes", "keras3-op-shapes", "keras3-lookups", "keras2-hashing", "keras3-resizing"]
)
def test_runner_row_independent_model_is_mergeable(name):
    assert is_mergeable(name)


def test_predict_batch_size_operand_equals_rows_of_batch():
    x = np.ones((50_000, 4), np.float32)
    model = layerserve.load(get_fixture_case("keras2-op-across-rows").path)
    assert_arrays_close(model.predict(x, batch_size=len(x)), x / len(x), 1e-6)
    assert_arrays_close(model.predict(x[:40]), np.concatenate([x[:32] / 32, x[32:40] / 8]), 1e-6)


def test_text_vectorization_no_sequence_length_pads_to_longest_text_of_request():
    case = get_fixture_case("keras3-text")
    model = layerserve.load(case.path)
    for row, padded in zip(case.inputs[0], case.outputs[0], strict=True):
        np.testing.assert_array_equal(model.predict(row[None])[0], [padded[padded > 0]])


def test_category_encoding_keras2_id_out_of_range_raises_input_error():
    x, ids, single_id = get_fixture_case("keras2-numbers").inputs
    with pytest.raises(InputError, match=r"category_encoding.*\[0, 5\), got 5"):
        layerserve.load(get_fixture_case("keras2-numbers").path).predict([x, np.full_like(ids, 5), single_id])


@pytest.mark.parametrize("name", ["keras3-hashing", "keras3-lookups"])
def test_hashing_large_batch_matches_single_row_results(name):
    case = get_fixture_case(name)
    inputs, expected = ([x.repeat(40, 0) for x in arrays] for arrays in (case.inputs, case.outputs))
    assert_predictions_close(layerserve.load(case.path), inputs, expected, 1e-6)
