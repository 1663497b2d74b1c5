"""Conversion of named tensors, from JSON records and npz archives, to a batch."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from layerserve.data.batches import Batch
from layerserve.data.columns import NameIndex, assign_named_tensors
from layerserve.data.images.decoding import decode_images
from layerserve.data.json_codec import cast_array, decode_columnar_tensors, decode_json_tensor
from layerserve.data.options import ModelInfo, ReadOptions
from layerserve.data.validation import (
    check_input_row_counts,
    convert_input_array,
    convert_input_table,
    convert_sample_weights,
    convert_target_array,
)
from layerserve.errors import InputError
from layerserve.spec import Array, TensorSpec


def build_batch(tensors: Mapping[str, Any], model: ModelInfo, options: ReadOptions, labelled: bool) -> Batch:
    """Build a validated batch from `tensors`, whose values are arrays or JSON tensors with the batch axis first."""
    names = list(tensors)
    values = list(tensors.values())
    assignment = assign_named_tensors(NameIndex(names, "key"), model, options, labelled)

    def read_input(spec: TensorSpec, indices: list[int]) -> Array:
        parts = [_decode_input(values[index], spec, model, options) for index in indices]
        if len(parts) == 1:
            return convert_input_array(parts[0], spec)
        if spec.dtype == "int64":  # concatenation with a float column would round the integers
            parts = [cast_array(part, spec.dtype, f'input "{spec.name}"') for part in parts]
        return convert_input_table(_concatenate_columns(parts), spec)

    def read_target(spec: TensorSpec, indices: list[int]) -> Array:
        parts = [_decode_target(values[index], names[index]) for index in indices]
        return convert_target_array(parts[0] if len(parts) == 1 else _concatenate_columns(parts), spec, model.labels)

    def read_weights(index: int) -> Array:
        return convert_sample_weights(_decode_target(values[index], names[index]))

    batch = Batch(
        list(map(read_input, model.inputs, assignment.inputs)),
        None if assignment.targets is None else list(map(read_target, model.outputs, assignment.targets)),
        None if assignment.weight is None else read_weights(assignment.weight),
    )
    check_input_row_counts([len(array) for array in batch.inputs], model.inputs)
    check_row_counts([len(array) for array in batch.arrays])
    return batch


def check_row_counts(row_counts: list[int]) -> None:
    if len(set(row_counts)) > 1:
        raise InputError(f"inputs, targets and weights must have the same number of rows, got {row_counts}")


def _decode_input(value: Any, spec: TensorSpec, model: ModelInfo, options: ReadOptions) -> Array:
    if isinstance(value, np.ndarray):
        return value
    [array] = decode_columnar_tensors(
        {spec.name: value}, [spec], read_files=lambda files, _: decode_images(files, model, spec, options)
    )
    return array


def _decode_target(value: Any, name: str) -> Array:
    """Decode a JSON tensor as text, bool or float32, depending on its first element."""
    if isinstance(value, np.ndarray):
        return value
    first_element = value
    while isinstance(first_element, list) and first_element:
        first_element = first_element[0]
    if isinstance(first_element, str):
        return decode_json_tensor(value, "string", f'"{name}"')
    return decode_json_tensor(value, "bool" if isinstance(first_element, bool) else "float32", f'"{name}"')


def _concatenate_columns(parts: list[Array]) -> Array:
    check_row_counts([len(part) if part.ndim else 0 for part in parts])
    if len({part.dtype.kind in "OUS" for part in parts}) > 1 or not parts[0].size:
        raise InputError("the columns of one tensor must be non-empty lists, either all numeric or all text")
    return np.concatenate([part.reshape(len(part), -1) for part in parts], axis=1)
