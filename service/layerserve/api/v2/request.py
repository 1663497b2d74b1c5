"""Parses the JSON part of an Open Inference Protocol request, and validates it against a model's signature."""

import math
from typing import Any, NamedTuple, TypeVar

from layerserve.api.v2.tensors import DTYPES_BY_DATATYPE, get_datatype
from layerserve.data.json_codec import check_tensor_names, decode_utf8
from layerserve.errors import InputError
from layerserve.model.signature import ModelSignature
from layerserve.spec import TensorSpec
from layerserve.utils.formatting import format_repr, format_value

MAX_RANK = 12

FieldType = TypeVar("FieldType")
_JSON_TYPE_NAMES = {dict: "an object", list: "a list", str: "a string", bool: "true or false", int: "an integer"}


class InputTensor(NamedTuple):
    spec: TensorSpec
    datatype: str
    shape: tuple[int, ...]
    data: Any  # a JSON value, or the slice of the binary data that holds the tensor

    @property
    def holds_images(self) -> bool:
        """Whether the elements are image files for a numeric input."""
        return self.datatype == "BYTES" and self.spec.dtype != "string"


class OutputSelection(NamedTuple):
    name: str
    output_index: int  # in InferenceResponse.outputs
    is_binary: bool
    class_count: int  # for the classification extension; 0 selects the tensor itself


class ParsedInferRequest(NamedTuple):
    id: str
    timeout_seconds: float | None
    tensors: list[InputTensor]  # in the order of the model's inputs
    binary_bytes: int
    outputs: list[OutputSelection]
    output_names: tuple[str, ...] | None  # None if only outputs of the model, and no layers, are selected


def parse_infer_request(document: Any, signature: ModelSignature) -> ParsedInferRequest:
    if type(document) is not dict:
        raise InputError(f'expected an object with "inputs", got {format_value(document)}')
    parameters = _get_field(document, "parameters", dict, "", {})
    if parameters.get("sequence_id") is not None and signature.states:
        raise InputError('sequence_id: the server keeps no state between requests; pass "state" to v1\'s :predict')
    timeout_microseconds = _get_field(parameters, "timeout", int, "parameters: ", 0)

    inputs = _index_by_name(document, "inputs")
    specs = {spec.name: spec for spec in signature.inputs}
    if inputs.keys() != specs.keys():
        check_tensor_names(inputs, signature.inputs, "input", "", exact=True)
    tensors = {}
    binary_offset = 0
    for name, fields in inputs.items():
        tensors[name] = tensor = _parse_input_tensor(fields, specs[name], binary_offset)
        if isinstance(tensor.data, slice):
            binary_offset = tensor.data.stop

    is_binary_default = _get_field(parameters, "binary_data_output", bool, "parameters: ", False)
    requested = _index_by_name(document, "outputs", [])
    selects_layers = not requested.keys() <= set(signature.output_names)
    computed_names = tuple(requested) if selects_layers else signature.output_names
    return ParsedInferRequest(
        id=decode_utf8(_get_field(document, "id", str, "", ""), "id"),
        timeout_seconds=min(timeout_microseconds, 2**53) / 1e6 if timeout_microseconds > 0 else None,
        tensors=[tensors[name] for name in specs],
        binary_bytes=binary_offset,
        outputs=[
            _parse_output(name, requested.get(name), computed_names.index(name), is_binary_default)
            for name in requested or computed_names
        ],
        output_names=computed_names if selects_layers else None,
    )


def build_raw_tensor_document(size_bytes: int, specs: list[TensorSpec]) -> dict[str, Any]:
    """Return the JSON that a body without one implies: one example of the only input, and binary outputs."""
    spec = specs[0]
    if len(specs) > 1 or spec.shape[1:].count(None) > 1 or spec.dtype == "string":
        raise InputError("a body without JSON needs a model with one numeric input that has at most one unknown axis")
    datatype = get_datatype(spec)
    known_axes_bytes = math.prod(size or 1 for size in spec.shape[1:]) * DTYPES_BY_DATATYPE[datatype].itemsize
    shape = [1, *(size or size_bytes // known_axes_bytes for size in spec.shape[1:])]
    tensor = {"name": spec.name, "datatype": datatype, "shape": shape, "parameters": {"binary_data_size": size_bytes}}
    return {"inputs": [tensor], "parameters": {"binary_data_output": True}}


def _parse_input_tensor(fields: dict[str, Any], spec: TensorSpec, binary_offset: int) -> InputTensor:
    prefix = f'input "{spec.name}": '
    datatype = _get_field(fields, "datatype", str, prefix)
    shape = _get_field(fields, "shape", list, prefix)
    if datatype not in DTYPES_BY_DATATYPE:
        raise InputError(f"{prefix}expected datatype {get_datatype(spec)}, got {format_value(datatype)}")
    if len(shape) > MAX_RANK or not all(type(size) is int and 0 < size < 2**31 for size in shape):
        raise InputError(
            f"{prefix}shape: expected at most {MAX_RANK} positive integers, got {format_repr(shape[: MAX_RANK + 1])}"
        )
    size_bytes = _get_field(_get_tensor_parameters(fields, prefix), "binary_data_size", int, prefix, -1)
    is_binary = size_bytes >= 0
    if is_binary == (fields.get("data") is not None):
        raise InputError(f'{prefix}expected either "data" or the parameter binary_data_size')
    data = slice(binary_offset, binary_offset + size_bytes) if is_binary else fields["data"]
    return InputTensor(spec, datatype, tuple(shape), data)


def _parse_output(
    name: str, fields: dict[str, Any] | None, output_index: int, is_binary_default: bool
) -> OutputSelection:
    if fields is None:
        return OutputSelection(name, output_index, is_binary_default, 0)
    prefix = f"output {format_value(name)}: "
    parameters = _get_tensor_parameters(fields, prefix)
    is_binary = _get_field(parameters, "binary_data", bool, prefix, is_binary_default)
    return OutputSelection(name, output_index, is_binary, _get_field(parameters, "classification", int, prefix, 0))


def _get_tensor_parameters(fields: dict[str, Any], error_prefix: str) -> dict[str, Any]:
    parameters = _get_field(fields, "parameters", dict, error_prefix, {})
    if "shared_memory_region" in parameters:
        raise InputError(f"{error_prefix}shared_memory_region: the shared memory extensions are not implemented")
    return parameters


def _get_field(
    parent: dict[str, Any], key: str, field_type: type[FieldType], error_prefix: str, default: FieldType | None = None
) -> FieldType:
    """Return `parent[key]`, which must have exactly `field_type`. Without `default`, the field is required."""
    value = parent.get(key)
    if value is None and default is not None:
        return default
    if type(value) is not field_type:
        raise InputError(f"{error_prefix}{key}: expected {_JSON_TYPE_NAMES[field_type]}, got {format_value(value)}")
    return value


def _index_by_name(document: dict[str, Any], key: str, default: list[Any] | None = None) -> dict[str, dict[str, Any]]:
    """Return the objects in the list `document[key]` by their "name" fields, which must be unique."""
    items: dict[str, dict[str, Any]] = {}
    for item in _get_field(document, key, list, "", default):
        if type(item) is not dict or type(item.get("name")) is not str:
            raise InputError(f'{key}: expected objects with a "name", got {format_value(item)}')
        if items.setdefault(item["name"], item) is not item:
            raise InputError(f"{key}: expected distinct names, got {format_value(item['name'])} twice")
    return items
