"""The shared validation: Python values, JSON requests and files give the same arrays or the same error."""

import json
import re
import tracemalloc

import numpy as np
import pytest

from layerserve import data
from layerserve.data.json_codec import decode_columnar_tensors, parse_json
from layerserve.data.validation import (
    check_labels,
    encode_class_labels,
    get_class_id,
    is_label_count_compatible,
    validate_input_arrays,
    validate_inputs,
)
from layerserve.errors import InputError
from layerserve.spec import TensorSpec
from tests.data.stubs import create_spec, create_stub_model, read_rows


def serialize_columns(arrays):
    return json.dumps({name: array.tolist() for name, array in arrays.items()}).encode()


def decode_python_arrays(arrays, specs):
    return validate_inputs(arrays, specs)


def decode_python_lists(arrays, specs):
    return validate_inputs({name: array.tolist() for name, array in arrays.items()}, specs)


def decode_json_request(arrays, specs):
    return validate_input_arrays(decode_columnar_tensors(parse_json(serialize_columns(arrays)), specs), specs)


def decode_npy_request(arrays, specs):
    return validate_input_arrays([data.read_npy(data.write_npy(array)) for array in arrays.values()], specs)


def decode_json_file(arrays, specs):
    return validate_input_arrays(read_rows(serialize_columns(arrays), "json", create_stub_model(*specs)).inputs, specs)


def decode_npz_file(arrays, specs):
    return validate_input_arrays(read_rows(data.write_npz(arrays), "npz", create_stub_model(*specs)).inputs, specs)


@pytest.fixture(
    params=[
        decode_python_arrays,
        decode_python_lists,
        decode_json_request,
        decode_npy_request,
        decode_json_file,
        decode_npz_file,
    ]
)
def decoder(request):
    return request.param


@pytest.mark.parametrize(
    ("shape", "row_shape", "expected_shape"),
    [
        ((1, 2, 2), (2, 2, 1), (1, 2, 2, 1)),
        ((3,), (1,), (3, 1)),
        ((3, 2, 1), (2,), (3, 2)),
        ((3, 1), (), (3,)),
        ((2, 5), (None, 1), (2, 5, 1)),
    ],
)
def test_validator_last_axis_of_size_one_is_optional(decoder, shape, row_shape, expected_shape):
    x = np.arange(np.prod(shape)).reshape(shape)
    [array] = decoder({"x": x}, [create_spec("x", *row_shape)])
    np.testing.assert_array_equal(array, x.astype(np.float32).reshape(expected_shape), strict=True)


@pytest.mark.parametrize(
    ("value", "spec", "message"),
    [
        ([[1, 2, 3]], create_spec("x", 2), 'input "x": expected [batch, 2], got [1, 3]'),
        (
            [1, 2],
            create_spec("x", 2),
            'input "x": expected [batch, 2], got [2]; wrap one example in a list, to add the batch axis',
        ),
        (1, create_spec("x", 1), 'input "x": expected [batch, 1], got []'),
        ([[], []], create_spec("x", None), 'input "x": expected at least one value on every axis, got shape [2, 0]'),
        ([["1", "2"]], create_spec("x", 2), 'input "x" at [0][0]: expected a number, got "1"'),
        ([[1, 2]], create_spec("x", 2, dtype="string"), 'input "x" at [0][0]: expected a string, got 1'),
        ([[0, 2]], create_spec("x", 2, dtype="bool"), 'input "x" at [0][1]: expected true or false, got 2'),
        ([[1]], TensorSpec("x", (4, 1), "float32"), 'input "x": the model has a fixed batch size of 4, got 1 row(s)'),
        ([[1, 2]], TensorSpec("x", (1, 3), "float32"), 'input "x": expected [1, 3], got [1, 2]'),
    ],
)
def test_validator_invalid_input_raises_same_error_on_every_path(decoder, value, spec, message):
    with pytest.raises(InputError, match=f"^{re.escape(message)}$"):
        decoder({"x": np.array(value)}, [spec])


def test_validator_different_row_counts_raise_same_error_on_every_path(decoder):
    with pytest.raises(InputError, match=r"^expected the same number of rows in every input, got \{'a': 2, 'b': 1\}$"):
        decoder({"a": np.ones((2, 1)), "b": np.ones((1, 1))}, [create_spec("a", 1), create_spec("b", 1)])


@pytest.mark.parametrize("decode", [decode_python_arrays, decode_json_request])
def test_validator_misspelled_name_raises_same_error_for_python_and_json(decode):
    with pytest.raises(InputError, match=r'^unknown input "c", missing input "b"; expected \["a", "b"\]$'):
        decode({"a": np.ones((1, 1)), "c": np.ones((1, 1))}, [create_spec("a", 1), create_spec("b", 1)])


def test_validator_chunked_npy_error_reports_full_shape():
    with pytest.raises(InputError, match=r"got \[400000, 3\]"):
        read_rows(data.write_npy(np.zeros((400_000, 3), np.float32)), "npy", create_stub_model(create_spec("x", 2)))


@pytest.mark.parametrize(
    "value", [["é", "b"], ["é".encode(), "b"], np.array(["é", "b"]), np.array(["é".encode(), b"b"])]
)
def test_validate_inputs_text_or_bytes_returns_str_objects(value):
    [array] = validate_inputs(value, [create_spec("x", dtype="string")])
    assert array.dtype == object
    assert array.tolist() == ["é", "b"]


def test_validate_inputs_matching_array_is_not_copied():
    x = np.ones((2, 3), np.float32)
    assert validate_inputs(x, [create_spec("x", 3)])[0] is x


@pytest.mark.parametrize(("array_dtype", "spec_dtype"), [("S1", "float32"), ("float32", "string")])
def test_validate_inputs_wrong_dtype_is_rejected_without_per_element_allocation(array_dtype, spec_dtype):
    x = np.ones((1_000_000, 1), array_dtype)
    tracemalloc.start()
    try:
        with pytest.raises(InputError, match=r"at \[0\]\[0\]: expected a"):
            validate_inputs(x, [create_spec("x", 1, dtype=spec_dtype)])
        _, peak_bytes = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak_bytes < 500_000


def test_encode_class_labels_exact_match_precedes_case_folded_match():
    labels = ["cat", "CAT", "dog", "dog"]
    assert encode_class_labels(np.array([["CAT", "cat"], [" Cat", "dog"]]), labels).tolist() == [[1, 0], [0, 2]]
    assert get_class_id("Dog", labels, "class_weight") == 2


@pytest.mark.parametrize(
    ("labels", "message"),
    [
        (["cat", "dog"], 'class_weight: expected a number or one of the labels "cat", "dog", got "eel"'),
        (None, 'class_weight: expected a number, got "eel"; the model has no labels'),
    ],
)
def test_get_class_id_unknown_label_raises_input_error(labels, message):
    with pytest.raises(InputError, match=re.escape(message)):
        get_class_id("eel", labels, "class_weight")


@pytest.mark.parametrize(
    ("outputs", "label_count"),
    [
        ([create_spec("scores", 3)], 3),
        ([create_spec("sigmoid", 1)], 2),
        ([create_spec("argmax", dtype="int32")], 7),
        ([create_spec("variable", None)], 7),
        ([create_spec("embedding", 8), create_spec("scores", 3)], 3),
    ],
)
def test_check_labels_matching_output_is_accepted(outputs, label_count):
    labels = [f"class {index}" for index in range(label_count)]
    assert is_label_count_compatible(labels, outputs)
    check_labels(labels, outputs)


@pytest.mark.parametrize(
    ("outputs", "message"),
    [
        (
            [create_spec("embedding", 10), create_spec("scores", 3)],
            "labels: expected 3 or 10, one for each class, got 2",
        ),
        ([TensorSpec("scalar", (), "float32")], "labels: the model has no output with a class axis"),
    ],
)
def test_check_labels_wrong_count_raises_input_error(outputs, message):
    assert not is_label_count_compatible(["a", "b"], outputs)
    with pytest.raises(InputError, match=message):
        check_labels(["a", "b"], outputs)


@pytest.mark.parametrize("labels", ["abc", [0, 1, 2]])
def test_check_labels_non_string_items_raise_input_error(labels):
    with pytest.raises(InputError, match="expected a list of strings"):
        check_labels(labels, [create_spec("scores", 3)])
