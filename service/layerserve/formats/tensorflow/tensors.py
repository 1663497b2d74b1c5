"""Decoding of TensorFlow's dtypes, shapes, tensors and node attributes."""

import math
from collections.abc import Iterable
from typing import Any

import numpy as np

from layerserve.errors import ModelError, UnsupportedError
from layerserve.formats.containers.limits import LimitTracker
from layerserve.formats.tensorflow.schemas import DATA_TYPES, REFERENCE_TYPE_OFFSET, Message
from layerserve.graph_spec import FunctionRef, PartialShape
from layerserve.spec import Array
from layerserve.utils.formatting import format_repr, quote_value

MAX_RANK = 32
_NUMPY_NAMES = {"FLOAT": "float32", "DOUBLE": "float64", "HALF": "float16"}
_DTYPE_NAMES = {number: _NUMPY_NAMES.get(name, name.lower()) for number, name in enumerate(DATA_TYPES)}
# For each dtype that has values: the field of a Tensor that lists them, and NumPy's type for their bytes.
_STORAGE = {
    "float16": ("half_val", "<f2"),
    "bfloat16": ("half_val", "<u2"),
    "float32": ("float_val", "<f4"),
    "float64": ("double_val", "<f8"),
    "complex64": ("scomplex_val", "<c8"),
    "complex128": ("dcomplex_val", "<c16"),
    "bool": ("bool_val", "u1"),
    "int64": ("int64_val", "<i8"),
    "uint32": ("uint32_val", "<u4"),
    "uint64": ("uint64_val", "<u8"),
    "string": ("string_val", "O"),
} | {prefix + name: ("int_val", name) for name in ("int8", "uint8", "int16", "uint16", "int32") for prefix in ("", "q")}


def decode_dtype(number: int) -> str:
    return _DTYPE_NAMES.get(number % REFERENCE_TYPE_OFFSET, f"dtype {number}")


def get_dtype_name(array: Array) -> str:
    return "string" if array.dtype.hasobject else array.dtype.name


def decode_shape(shape: Message) -> PartialShape:
    if len(shape.dim) > MAX_RANK:
        raise ModelError(f"expected a shape with at most {MAX_RANK} dimensions, got {len(shape.dim):,}")
    return None if shape.unknown_rank else tuple(None if dim.size < 0 else dim.size for dim in shape.dim)


def decode_text(content: bytes) -> str:
    return content.decode(errors="surrogateescape")


def reserve_array(name: str, dtype: str, shape: Message, tracker: LimitTracker) -> tuple[int, ...]:
    """Return the shape of the stored tensor `name`, and count its size against the limit on weights."""
    if dtype not in _STORAGE:
        raise UnsupportedError(f"tensor {quote_value(name)} has the dtype {dtype}, whose values cannot be read")
    sizes = decode_shape(shape)
    if sizes is None or None in sizes:
        raise ModelError(f"expected tensor {quote_value(name)} to have a known shape, got {format_repr(sizes)}")
    known_sizes = tuple(size or 0 for size in sizes)
    tracker.add_weight(name, math.prod(known_sizes) * max(np.dtype(_STORAGE[dtype][1]).itemsize, 4))
    return known_sizes


def decode_buffer(name: str, dtype: str, shape: tuple[int, ...], content: bytes | memoryview) -> Array:
    """Return the tensor `name` from the packed bytes of its elements."""
    if dtype == "string":
        lengths, offset = read_varints(content, 0, math.prod(shape))
        return split_strings(name, content[offset:], lengths).reshape(shape)
    stored_dtype = np.dtype(_STORAGE[dtype][1])
    expected_bytes = math.prod(shape) * stored_dtype.itemsize
    if len(content) != expected_bytes:
        raise ModelError(
            f"expected {expected_bytes:,} bytes for tensor {quote_value(name)}, which is {dtype} {list(shape)}, "
            f"got {len(content):,}"
        )
    return _convert_stored_values(np.frombuffer(content, stored_dtype), dtype).reshape(shape)


def split_strings(name: str, content: bytes | memoryview, lengths: list[int]) -> Array:
    if sum(lengths) != len(content):
        raise ModelError(f"expected {sum(lengths):,} bytes of strings in {quote_value(name)}, got {len(content):,}")
    ends = np.cumsum(lengths, dtype=np.int64).tolist()
    return _build_string_array(bytes(content[end - length : end]) for end, length in zip(ends, lengths, strict=True))


def read_varints(content: bytes | memoryview, offset: int, count: int) -> tuple[list[int], int]:
    """Return the `count` variable-length integers at `offset`, and the offset after them."""
    numbers: list[int] = []
    number = shift = 0
    while len(numbers) < count:
        if offset >= len(content) or shift > 63:
            raise ModelError("the model's files are corrupt: a variable-length integer has no end")
        byte = content[offset]
        offset += 1
        number |= (byte & 0x7F) << shift
        shift += 7
        if byte < 0x80:
            numbers.append(number)
            number = shift = 0
    return numbers, offset


def decode_tensor(name: str, tensor: Message, tracker: LimitTracker) -> Array:
    """Return the values of `tensor`. As in TensorFlow, a short list repeats its last value, and none means zeros."""
    dtype = decode_dtype(tensor.dtype)
    shape = reserve_array(name, dtype, tensor.tensor_shape, tracker)
    if content := tensor.tensor_content:
        return decode_buffer(name, dtype, shape, content)
    field_name, stored_dtype = _STORAGE[dtype]
    items = getattr(tensor, field_name)
    if dtype == "string":
        values = _build_string_array(items or [b""])
    elif field_name == "half_val":
        values = np.array(items or [0], np.int32).astype("<u2").view(stored_dtype)
    elif dtype.startswith("complex"):
        values = np.array(items or [0, 0], np.float64).view(np.complex128).astype(stored_dtype)
    else:
        values = np.array(items or [0], np.int32 if field_name == "int_val" else stored_dtype).astype(stored_dtype)
    values = _convert_stored_values(values, dtype)
    element_count = math.prod(shape)
    if len(values) >= element_count:
        return values[:element_count].reshape(shape)
    if len(values) == 1:
        return np.broadcast_to(values, shape)
    return np.pad(values, (0, element_count - len(values)), "edge").reshape(shape)


def _build_string_array(items: Iterable[bytes]) -> Array:
    return np.fromiter(map(decode_text, items), object)


def _convert_stored_values(values: Array, dtype: str) -> Array:
    if dtype == "bfloat16":
        return (values.astype(np.uint32) << 16).view(np.float32)
    return values.astype(bool) if dtype == "bool" else np.require(values, requirements="A")


def decode_attribute(node_name: str, attribute: Message, tracker: LimitTracker) -> Any:
    """Return the value of a node's `attribute`, or None if it has none."""
    kind = attribute.WhichOneof("value")
    if kind != "list":
        return _decode_item(node_name, kind, getattr(attribute, kind), tracker) if kind else None
    fields = attribute.list.ListFields()
    return [_decode_item(node_name, field.name, item, tracker) for field, items in fields[:1] for item in items]


def _decode_item(node_name: str, kind: str, item: Any, tracker: LimitTracker) -> Any:
    match kind:
        case "s":
            return decode_text(item)
        case "type":
            return decode_dtype(item)
        case "shape":
            return decode_shape(item)
        case "tensor":
            return decode_tensor(node_name, item, tracker)
        case "func":
            return FunctionRef(item.name)
    return item
