"""Calls of compiled code with no Python code in between, and the check of the object layouts that they rely on.

A NativeCall is a built-in function for a small plan with one input and one output. A Python wrapper would double the
time of such a plan.
"""

import ctypes
import platform
import sys
from collections.abc import Callable
from functools import cache
from typing import Any, TypeAlias

import numpy as np

from layerserve.engine.runtime import entry_points
from layerserve.engine.runtime.entry_points import (
    ARRAY_DATA,
    ARRAY_DTYPE,
    ARRAY_FLAGS,
    ARRAY_RANK,
    ARRAY_SHAPE,
    OBJECT_HEADER_BYTES,
    OBJECT_TYPE,
    TUPLE_HEADER_BYTES,
)
from layerserve.engine.thread_pool import get_function_address
from layerserve.graph import Shape
from layerserve.spec import Array

NativeCall: TypeAlias = Callable[[Any], Array | None]

# NumPy's array flags.
CONTIGUOUS_ALIGNED_FLAGS = 0x101
WRITABLE_FLAG = 0x400

_METH_O = 8  # CPython's calling convention for a function of one argument
_WORD_BYTES = 8


@cache
def check_object_layouts() -> None:
    """Raise RuntimeError unless tuples and arrays have the memory layouts that `runtime/entry_points.py` reads."""
    if (field := _find_layout_mismatch()) is not None:
        raise RuntimeError(
            f"the engine does not support {platform.python_implementation()} {platform.python_version()} "
            f"with NumPy {np.__version__}: unexpected memory layout of {field}"
        )


def _find_layout_mismatch() -> str | None:
    """Return the name of the first field that is not at its expected offset in a sample object, or None."""
    if sys.implementation.name != "cpython" or ctypes.sizeof(ctypes.c_void_p) != _WORD_BYTES:
        return "PyObject"
    if np.ndarray.__basicsize__ < OBJECT_HEADER_BYTES + (ARRAY_FLAGS + 1) * _WORD_BYTES:
        return "ndarray"
    array = np.empty((3, 5), np.float32)
    pair = (array, None)
    array_fields = id(array) + OBJECT_HEADER_BYTES
    expected_flags = CONTIGUOUS_ALIGNED_FLAGS | WRITABLE_FLAG
    comparisons = {
        "tuple length": (_read_word(id(pair) + OBJECT_HEADER_BYTES, 0), len(pair)),
        "tuple items": (_read_word(id(pair) + TUPLE_HEADER_BYTES, 0), id(array)),
        "ndarray type": (_read_word(array_fields, OBJECT_TYPE), id(np.ndarray)),
        "ndarray data": (_read_word(array_fields, ARRAY_DATA), array.ctypes.data),
        "ndarray rank": (_read_word(array_fields, ARRAY_RANK) & 0xFFFFFFFF, array.ndim),
        "ndarray dtype": (_read_word(array_fields, ARRAY_DTYPE), id(array.dtype)),
        "ndarray flags": (_read_word(array_fields, ARRAY_FLAGS) & 0xFFFFFFFF, array.flags.num | expected_flags),
    }
    for field, (actual, expected) in comparisons.items():
        if actual != expected:
            return field
    # This pointer is followed last, once the fields on both sides of it are known to be at their offsets.
    shape_address = _read_word(array_fields, ARRAY_SHAPE)
    shape = tuple(_read_word(shape_address, axis) for axis in range(array.ndim))
    return None if shape == array.shape else "ndarray shape"


def _read_word(address: int, index: int) -> int:
    return ctypes.c_int64.from_address(address + index * _WORD_BYTES).value


class _PyMethodDef(ctypes.Structure):
    _fields_ = (("name", ctypes.c_char_p), ("code", ctypes.c_void_p), ("flags", ctypes.c_int), ("doc", ctypes.c_char_p))


@cache
def _get_method_definition_address() -> int:
    definition = _PyMethodDef(b"native_call", entry_points.run_native_call.address, _METH_O, None)
    # It is never freed, because functions that point to it may be the last objects to be destroyed at exit.
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(definition))
    return ctypes.addressof(definition)


def create_builtin_function(
    header_address: int, workspace_address: int, output_shape: Shape, output_dtype: np.dtype[Any], owner: object
) -> NativeCall:
    """Return a built-in function that runs a plan. It keeps `owner` alive, which must own the header and workspace."""
    python_api = ctypes.pythonapi
    empty_arguments = (output_shape, output_dtype)
    function_addresses = map(
        get_function_address, (python_api.PyObject_CallObject, python_api.Py_IncRef, python_api.Py_DecRef)
    )
    context = np.array(
        [header_address, workspace_address, id(np.empty), id(empty_arguments), id(None), *function_addresses], np.int64
    )
    prototype = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.py_object, ctypes.c_void_p)
    create_function = prototype(get_function_address(python_api.PyCFunction_NewEx))
    native_call: NativeCall = create_function(_get_method_definition_address(), (context, empty_arguments, owner), None)
    return native_call
