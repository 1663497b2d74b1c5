"""Ops that introduce values: placeholders, constants, parameters, random numbers and host callbacks."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from layerserve.errors import ShapeError
from layerserve.graph.value import Operand, Value
from layerserve.spec import NUMPY_TYPES, Array, DType, Weight


def infer_dtype(array: Array) -> DType:
    """Return the graph dtype for a NumPy array: float32, int32, int64, bool or string."""
    kind = array.dtype.kind
    if kind in "iu":
        return "int32" if np.can_cast(array.dtype, np.int32) else "int64"
    if kind == "f":
        return "float32"
    return "bool" if kind == "b" else "string"


def placeholder(shape: Sequence[int], dtype: DType = "float32", name: str = "") -> Value:
    """Return a graph input, whose array is passed on each run."""
    return Value("placeholder", (), tuple(shape), dtype, name=name)


def constant(data: Any, dtype: DType | None = None) -> Value:
    """Return a constant from anything that `np.asarray` accepts. Without `dtype`, `infer_dtype` selects it."""
    array = np.asarray(data)
    if dtype is None:
        dtype = infer_dtype(array)
    with np.errstate(over="ignore"):
        array = array.astype(NUMPY_TYPES[dtype], copy=False)
    return Value("constant", (), array.shape, dtype, array=array)


def convert_to_value(operand: Operand) -> Value:
    """Return `operand` if it is a Value, and otherwise a constant."""
    return operand if isinstance(operand, Value) else constant(operand)


def parameter(weight: Weight, dtype: DType | None = None) -> Value:
    """Return the value of a stored weight. Create one per weight and reuse it, so that its gradient covers all uses."""
    return Value("parameter", (), weight.array.shape, dtype or infer_dtype(weight.array), weight=weight)


def random_uniform(shape: Sequence[int], seed: Value, salt: int) -> Value:
    """Return pseudorandom floats in [0, 1).

    They are determined by `seed`, an int32 scalar that changes at every step, and `salt`, which differs between uses.
    """
    if seed.size != 1 or seed.dtype != "int32":
        raise ShapeError(f"seed: expected one int32, got {seed!r}")
    return Value("random_uniform", (seed,), tuple(shape), "float32", salt=salt)


def host_callback(
    function: Callable[..., Array], inputs: Sequence[Value], shape: Sequence[int], dtype: DType, *, rowwise: bool = True
) -> Value:
    """Call `function` on the NumPy arrays of `inputs` at run time. It must return an array of `shape`.

    Use it for strings and lookup tables: it runs between two compiled stages, and has no gradient. `rowwise` declares
    that row i of the result depends only on row i of each input.
    """
    if min(shape, default=0) < 0:
        raise ShapeError(f"expected a shape with non-negative sizes, got {list(shape)}")
    return Value("host", inputs, tuple(shape), dtype, run=function, rowwise=rowwise)
