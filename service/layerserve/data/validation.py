"""Validation of inputs, targets, sample weights and class labels against a model's tensor specs.

Python callers, file readers and HTTP codecs all use these functions, so an invalid tensor raises the same
InputError on every path.
"""

import math
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any, cast

import numpy as np

from layerserve.data.json_codec import (
    cast_array,
    check_tensor_names,
    decode_json_tensor,
    decode_utf8,
    find_inexact_integer,
)
from layerserve.data.options import normalize_name
from layerserve.errors import InputError
from layerserve.input_specs import AnyRankInputSpec, ScalarInputSpec, UnbatchedInputSpec
from layerserve.spec import FLOAT_DTYPES, NUMPY_TYPES, Array, DType, NarrowInputSpec, TensorSpec
from layerserve.utils.formatting import format_list, quote_value


def validate_inputs(x: Any, specs: Sequence[TensorSpec]) -> list[Array]:
    """Convert `x` to one array per input, in the order of `specs`.

    `x` is a tensor, a list of tensors or a mapping from input name to tensor. Raises InputError if a name, dtype,
    shape or row count does not match `specs`.
    """
    if not specs:
        raise InputError("the model has no layers yet")
    return validate_input_arrays(_split_inputs(x, specs), specs)


def validate_input_arrays(arrays: Sequence[Any], specs: Sequence[TensorSpec]) -> list[Array]:
    """Validate `arrays`, which already holds one tensor per input in the order of `specs`."""
    if len(specs) == len(arrays) == 1:
        return [validate_tensor(arrays[0], specs[0], "input")]
    validated = [validate_tensor(array, spec, "input") for array, spec in zip(arrays, specs, strict=True)]
    check_input_row_counts([len(array) for array in validated], specs)
    return validated


def validate_tensor(value: Any, spec: TensorSpec, role: str) -> Array:
    """Convert `value` to an array with the dtype and shape of `spec`, including a fixed batch size.

    `role` is "input" or "state", for error messages. A numeric array that already matches is returned itself.
    """
    array = _convert_tensor(value, spec, role)
    batch_size = spec.shape[0]
    if batch_size is not None and len(array) != batch_size:
        raise InputError(
            f'{role} "{spec.name}": the model has a fixed batch size of {batch_size}, got {len(array)} row(s)'
        )
    return array


def convert_input_array(array: Array, spec: TensorSpec) -> Array:
    """Convert rows of a file to a contiguous input array. Any row count is valid, since files are rebatched."""
    return np.ascontiguousarray(_convert_tensor(array, spec, "input"))


def convert_input_table(table: Array, spec: TensorSpec) -> Array:
    """Convert a table [rows, columns], in which each row is one example in row-major order, to an input array."""
    row_shape = [-1 if size is None else size for size in spec.shape[1:]]
    try:
        array = table.reshape(len(table), *row_shape)
    except ValueError:
        raise InputError(
            f'input "{spec.name}": cannot reshape {table.shape[1]} columns to {format_spec_shape(spec)}'
        ) from None
    return convert_input_array(array, spec)


def build_number_table(rows: list[list[float]]) -> Array:
    """Return `rows` as an int64 or float64 array. If all numbers are integral, none is rounded."""
    table = np.array(rows)
    if table.dtype.kind not in "if":
        return np.array(rows, np.float64)
    if find_inexact_integer(table) >= 0:
        with suppress(InputError):  # a float input accepts the table, and an integer input reports the error
            return decode_json_tensor(rows, "int64", "")
    return table


def validate_shape(shape: tuple[int, ...], spec: TensorSpec, role: str) -> tuple[int, ...]:
    """Return `shape` with the rank of `spec`, or raise InputError. The batch axis may have any positive size.

    As in Keras, a last axis of size 1 is added or removed where that gives the expected rank.
    """
    rank = len(shape)
    if isinstance(spec, AnyRankInputSpec) and 0 not in shape:
        return shape or (1,)
    if isinstance(spec, ScalarInputSpec) and not rank:
        return (1,)
    adjusted = shape
    if rank and rank == len(spec.shape) - 1 and spec.shape[-1] == 1:
        adjusted = (*shape, 1)
    elif rank == len(spec.shape) + 1 and shape[-1] == 1:
        adjusted = shape[:-1]
    if not adjusted or not _is_row_shape(adjusted[1:], spec):
        hint = "; wrap one example in a list, to add the batch axis" if _is_row_shape(shape, spec) else ""
        raise InputError(f'{role} "{spec.name}": expected {format_spec_shape(spec)}, got {list(shape)}{hint}')
    if 0 in shape:
        raise InputError(f'{role} "{spec.name}": expected at least one value on every axis, got shape {list(shape)}')
    return adjusted


def check_input_row_counts(row_counts: Sequence[int], specs: Sequence[TensorSpec]) -> None:
    """Raise InputError unless all inputs with a variable batch size have the same row count."""
    by_name = {
        spec.name: count
        for count, spec in zip(row_counts, specs, strict=True)
        if spec.shape[0] is None and not isinstance(spec, UnbatchedInputSpec)
    }
    if len(set(by_name.values())) > 1:
        raise InputError(f"expected the same number of rows in every input, got {by_name}")


def order_by_name(tensors: Mapping[str, Any], specs: Sequence[TensorSpec], role: str) -> list[Any]:
    """Return the values of `tensors` in the order of `specs`. Raises InputError for an unknown or missing name."""
    if tensors.keys() != {spec.name for spec in specs}:
        check_tensor_names(tensors, specs, role, "", exact=True)
    return [tensors[spec.name] for spec in specs]


def compute_row_size(spec: TensorSpec) -> int | None:
    """Return the number of values in one example, or None if an axis after the batch axis has a variable size."""
    sizes = [size for size in spec.shape[1:] if size is not None]
    return math.prod(sizes) if len(sizes) == len(spec.shape[1:]) else None


def format_spec_shape(spec: TensorSpec) -> str:
    """Return the shape of `spec` for an error message, such as "[batch, any, 3]"."""
    sizes = ["any" if size is None else str(size) for size in spec.shape[1:]]
    return f"[{', '.join([str(spec.shape[0] or 'batch'), *sizes])}]"


def _split_inputs(x: Any, specs: Sequence[TensorSpec]) -> Sequence[Any]:
    if len(specs) == 1 and type(x) is np.ndarray:  # the common case skips the slow check against an abstract class
        return [x]
    if isinstance(x, Mapping):
        return order_by_name(x, specs, "input")
    is_list = isinstance(x, list | tuple)
    if len(specs) == 1:
        # A list of one array is either the list of inputs or a batch of one row. The array's shape decides.
        has_one_array = is_list and len(x) == 1 and isinstance(x[0], np.ndarray)
        return [x[0]] if has_one_array and not _is_row_shape(x[0].shape, specs[0]) else [x]
    if not is_list or len(x) != len(specs):
        names = ", ".join(f'"{spec.name}"' for spec in specs)
        received = f"a list of {len(x)}" if is_list else "one tensor"
        raise InputError(f"expected the {len(specs)} inputs {names}, in a list or by name; got {received}")
    return list(x)


def _is_row_shape(shape: tuple[int, ...], spec: TensorSpec) -> bool:
    expected_shape = spec.shape[1:]
    if shape == expected_shape:
        return True
    return len(shape) == len(expected_shape) and all(
        expected in (None, size) for size, expected in zip(shape, expected_shape, strict=True)
    )


def _convert_tensor(value: Any, spec: TensorSpec, role: str) -> Array:
    is_numeric_array = type(value) is np.ndarray and type(spec) is TensorSpec and spec.dtype != "string"
    is_batch = is_numeric_array and value.ndim and value.size and value.shape[1:] == spec.shape[1:]
    if is_batch and value.dtype == NUMPY_TYPES[spec.dtype]:  # a codec's result
        return cast(Array, value)
    array = _convert_dtype(value, spec.storage_dtype, f'{role} "{spec.name}"', spec.accepts_binary)
    shape = validate_shape(array.shape, spec, role)
    if isinstance(spec, NarrowInputSpec):
        array = _narrow_values(array, spec.narrow_dtype, f'{role} "{spec.name}"')
    return array if len(shape) == array.ndim else array.reshape(shape)


def _narrow_values(array: Array, dtype: str, error_context: str) -> Array:
    """Return `array` with the values that it has in `dtype`. A float is rounded, and an integer must fit."""
    with np.errstate(over="ignore"):
        narrowed = array.astype(dtype)
    if array.dtype.kind == "f":
        return narrowed.astype(array.dtype)
    if (is_changed := narrowed != array).any():
        index = np.unravel_index(is_changed.argmax(), array.shape)
        location = "".join(f"[{item}]" for item in index)
        raise InputError(f"{error_context} at {location}: expected an integer that fits {dtype}, got {array[index]}")
    return array


def _convert_dtype(value: Any, dtype: DType, error_context: str, accepts_binary: bool) -> Array:
    is_text = dtype == "string"
    try:
        # With dtype=object, NumPy does not convert the numbers in a list to strings.
        array = np.asarray(value, object if is_text and not isinstance(value, np.ndarray) else None)
    except (ValueError, TypeError):  # such as a ragged list
        return decode_json_tensor(_convert_to_lists(value), dtype, error_context)
    if not array.size:
        return array  # validate_shape rejects it
    kind = array.dtype.kind
    if is_text and kind == "O" and set(map(type, array.ravel().tolist())) == {str}:  # the common case, in one pass
        return array.copy()
    if is_text and (kind in "UST" or (kind == "O" and all(isinstance(item, str | bytes) for item in array.flat))):
        return _decode_text_array(array, error_context, accepts_binary)
    if dtype == "int64" and not isinstance(value, np.ndarray) and find_inexact_integer(array) >= 0:
        # NumPy converts all integers of a list or a data frame to float64 if one element is a float.
        return decode_json_tensor(_convert_to_lists(np.asarray(value, object)), dtype, error_context)
    if kind in "biuf" or (kind in "US" and isinstance(value, np.ndarray)):
        return cast_array(array, dtype, error_context)
    # The JSON decoder is slow, but reports the index of the invalid element.
    return decode_json_tensor(_convert_to_lists(value if kind in "US" else array), dtype, error_context)


def _decode_text_array(array: Array, error_context: str, accepts_binary: bool = False) -> Array:
    """Convert an array of str or bytes, which must be UTF-8 without `accepts_binary`, to a new object array of str."""
    items = array.ravel().tolist()
    if set(map(type, items)) != {str}:
        items = [
            decode_utf8(item, error_context, accepts_binary) if isinstance(item, bytes) else str(item) for item in items
        ]
    return np.array(items, object).reshape(array.shape)


def _convert_to_lists(value: Any) -> Any:
    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    return [_convert_to_lists(item) for item in value] if isinstance(value, list | tuple) else value


def convert_target_array(array: Array, spec: TensorSpec, labels: Sequence[str] | None) -> Array:
    """Convert the targets of the output `spec` to float32, and text targets to class ids.

    The result has the output's shape if the sizes match, and the shape [rows] if there is one value per row.
    """
    error_context = f'targets of output "{spec.name}"'
    if array.ndim == 0:
        raise InputError(f"{error_context}: expected a value for each row, got a scalar")
    if array.dtype.kind in "OUS":
        array = encode_class_labels(array, labels, error_context)
    array = np.ascontiguousarray(cast_array(array, "float32", error_context))
    row_size = math.prod(array.shape[1:])
    if array.ndim <= 2 and row_size == compute_row_size(spec):
        return array.reshape(len(array), *(size or 1 for size in spec.shape[1:]))
    return array.reshape(len(array)) if array.ndim == 2 and row_size == 1 else array


def convert_sample_weights(array: Array) -> Array:
    """Convert sample weights to float32, and the shape [rows, 1] to [rows]."""
    if array.ndim == 0:
        raise InputError("sample_weight: expected a value for each row, got a scalar")
    weights = np.ascontiguousarray(cast_array(array, "float32", "sample_weight"))
    return weights[:, 0] if weights.shape[1:] == (1,) else weights


def encode_class_labels(names: Array, labels: Sequence[str] | None, error_context: str = "targets") -> Array:
    """Return the class id of each element of the text array `names`, as a float32 array of the same shape.

    A name matches the first label that is equal to it, or else the first that is equal after `normalize_name`.
    Raises InputError, prefixed with `error_context`, if it matches none.
    """
    flat_names = _decode_text_array(names, error_context).ravel().tolist()
    indexed_labels = list(enumerate(labels or ()))[::-1]  # reversed, so that the first duplicate is stored last
    class_ids = {label: index for index, label in indexed_labels}
    if inexact_names := [name for name in dict.fromkeys(flat_names) if name not in class_ids]:
        normalized_ids = {normalize_name(label): index for index, label in indexed_labels}
        for name in inexact_names:
            class_id = normalized_ids.get(normalize_name(name))
            if class_id is None:
                choices = f" or one of the labels {format_list(labels)}" if labels else ""
                hint = "" if labels else "; the model has no labels"
                raise InputError(f"{error_context}: expected a number{choices}, got {quote_value(name)}{hint}")
            class_ids[name] = class_id
    return np.array([class_ids[name] for name in flat_names], np.float32).reshape(names.shape)


def get_class_id(name: str, labels: Sequence[str] | None, error_context: str) -> int:
    """Return the class id of one label, as `encode_class_labels` does."""
    return int(encode_class_labels(np.array(name, object), labels, error_context))


def is_label_count_compatible(labels: Sequence[str] | None, output_specs: Sequence[TensorSpec]) -> bool:
    """Return whether `labels` can name the classes of at least one output."""
    class_counts = _get_class_counts(output_specs)
    return None in class_counts or len(labels or ()) in class_counts


def check_labels(labels: Sequence[str], output_specs: Sequence[TensorSpec], error_context: str = "labels") -> None:
    """Raise InputError, prefixed with `error_context`, unless `labels` are strings that can name the classes."""
    if isinstance(labels, str) or not all(isinstance(label, str) for label in labels):
        raise InputError(f"{error_context}: expected a list of strings, one for each class")
    if is_label_count_compatible(list(labels), output_specs):
        return
    class_counts = sorted(count for count in _get_class_counts(output_specs) if count is not None)
    if not class_counts:
        raise InputError(f"{error_context}: the model has no output with a class axis")
    expected = " or ".join(map(str, class_counts))
    raise InputError(f"{error_context}: expected {expected}, one for each class, got {len(labels)}")


def _get_class_counts(output_specs: Sequence[TensorSpec]) -> set[int | None]:
    """Return the class counts that the outputs allow. None allows any count."""
    class_counts: set[int | None] = set()
    for spec in output_specs:
        if spec.dtype not in FLOAT_DTYPES:  # class ids, such as an argmax
            class_counts.add(None)
        elif spec.shape:
            class_counts.add(spec.shape[-1])
    if 1 in class_counts:  # a single score is the probability of the second of two classes
        class_counts.add(2)
    return class_counts
