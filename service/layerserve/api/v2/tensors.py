"""The Open Inference Protocol's datatypes and binary tensor encoding."""

import math
import struct
from collections.abc import Sequence
from typing import Any

import numpy as np

from layerserve.errors import InputError
from layerserve.spec import Array, TensorSpec

DTYPES_BY_DATATYPE: dict[str, np.dtype[Any]] = {
    "BOOL": np.dtype(bool),
    **{f"UINT{bits}": np.dtype(f"<u{bits // 8}") for bits in (8, 16, 32, 64)},
    **{f"INT{bits}": np.dtype(f"<i{bits // 8}") for bits in (8, 16, 32, 64)},
    **{f"FP{bits}": np.dtype(f"<f{bits // 8}") for bits in (16, 32, 64)},
    "BYTES": np.dtype(object),
}
DATATYPES_BY_DTYPE = {dtype: datatype for datatype, dtype in DTYPES_BY_DATATYPE.items()}
MAX_BYTES_ELEMENTS = 4_000_000  # each is a Python object

_LENGTH_PREFIX = struct.Struct("<I")


def get_datatype(spec: TensorSpec) -> str:
    return "BYTES" if spec.dtype == "string" else DATATYPES_BY_DTYPE[np.dtype(spec.declared_dtype)]


def decode_numeric_tensor(data: memoryview, datatype: str, shape: Sequence[int], error_context: str) -> Array:
    dtype = DTYPES_BY_DATATYPE[datatype]
    if len(data) != (size_bytes := math.prod(shape) * dtype.itemsize):
        raise InputError(f"{error_context}: {list(shape)} of {datatype} takes {size_bytes} bytes, got {len(data)}")
    array = np.frombuffer(data, np.uint8) != 0 if datatype == "BOOL" else np.frombuffer(data, dtype)
    # The preceding JSON has any length, and the kernels need aligned elements.
    return (array if array.flags.aligned else array.copy()).reshape(shape)


def decode_bytes_elements(data: memoryview, element_count: int, error_context: str) -> list[bytes]:
    """Return the elements of a binary BYTES tensor, in which each element follows its 4-byte length."""
    elements: list[bytes] = []
    offset = 0
    while offset + _LENGTH_PREFIX.size <= len(data) and len(elements) < min(element_count, MAX_BYTES_ELEMENTS):
        start = offset + _LENGTH_PREFIX.size
        offset = start + _LENGTH_PREFIX.unpack_from(data, offset)[0]
        elements.append(bytes(data[start:offset]))
    if offset != len(data) or len(elements) != element_count:
        raise InputError(
            f"{error_context}: the {len(data)} bytes are not {element_count} elements, each after its 4-byte length"
        )
    return elements


def encode_binary_tensor(array: Array) -> bytes:
    if array.dtype.kind != "O":
        return array.tobytes()
    elements = (text.encode(errors="surrogateescape") for text in array.flat)
    return b"".join(_LENGTH_PREFIX.pack(len(element)) + element for element in elements)
