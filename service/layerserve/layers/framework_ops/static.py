"""Static evaluation of shape arithmetic.

An expression such as `tf.shape(x)[1] // 2` is built from ordinary graph values, and evaluated here when an op needs it
as a Python number.
"""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from layerserve import graph as g
from layerserve.errors import InputError, LimitError, ShapeError
from layerserve.graph import Value, interpreter
from layerserve.spec import Array
from layerserve.utils.working_memory import require_working_bytes

MAX_STATIC_SIZE = 2**16
MAX_HOST_SIZE = 2**26


class DataDependentError(ShapeError):
    """An op needs the contents of a tensor that is not known while the model is lowered."""


def _count_rows(x: Array) -> Array:
    return np.array(x.shape[:1], np.int32)


def build_shape_value(x: Value) -> Value:
    """Return the shape of `x` as an int32 tensor.

    The batch size is a host callback and not a constant, so that a model that computes with it is never split into
    chunks or merged with other requests.
    """
    if not x.rank:
        return g.constant([], "int32")
    row_count = g.host_callback(_count_rows, [x], (1,), "int32", rowwise=False)
    return g.concatenate([row_count, *(g.constant([size], "int32") for size in x.shape[1:])])


def get_shape_dimensions(x: Value) -> list[Value] | None:
    """Return the dimensions in a result of `build_shape_value`, or None if `x` is another value.

    Selecting one of them adds no dependency on the batch size.
    """
    is_shape_value = (
        x.op == "concatenate" and x.inputs[0].attrs.get("run") is _count_rows and x.shape == (len(x.inputs),)
    )
    return list(x.inputs) if is_shape_value and all(size.size == 1 for size in x.inputs) else None


def evaluate_static(argument: Any) -> Any:
    """Return `argument` as Python numbers and lists. Raises ShapeError if it depends on input data or weights."""
    if isinstance(argument, Value):
        return _evaluate_value(argument).tolist()
    if isinstance(argument, np.ndarray | np.generic):
        return argument.tolist()
    if isinstance(argument, slice):
        return slice(*evaluate_static([argument.start, argument.stop, argument.step]))
    return type(argument)(map(evaluate_static, argument)) if isinstance(argument, list | tuple) else argument


def _evaluate_value(result: Value) -> Array:
    arrays_by_value: dict[Value, Array] = {}
    pending = [result]
    while pending:
        x = pending.pop()
        if x.op in ("placeholder", "parameter"):
            raise DataDependentError(
                "expected a size, an axis or an index that is computed from shapes, not from the data"
            )
        if x.attrs.get("run") is _count_rows:
            arrays_by_value[x] = np.array(x.inputs[0].shape[:1])
        elif missing := [source for source in x.inputs if source not in arrays_by_value]:
            pending += [x, *missing]
        elif x.size > MAX_STATIC_SIZE:
            raise LimitError(f"shape arithmetic supports up to {MAX_STATIC_SIZE:,} elements, got {x.size:,}")
        else:
            arrays_by_value[x] = _interpret_op(x, [arrays_by_value[source] for source in x.inputs])
    return arrays_by_value[result]


def _interpret_op(x: Value, operands: list[Array]) -> Array:
    if x.op == "host" or not interpreter.can_evaluate(x):
        raise DataDependentError(f"the op {x.op} is not supported in shape arithmetic")
    try:
        return interpreter.evaluate_op(x, *operands)
    except InputError as error:  # the operands come from the model file, not from a request
        raise ShapeError(f"invalid index in shape arithmetic: {error}") from None


def check_host_size(shape: Sequence[int], max_size: int = MAX_HOST_SIZE) -> None:
    """Reserve working memory for an array of `shape` outside the engine. Raises LimitError if it is too large."""
    if math.prod(max(int(size), 1) for size in shape) > max_size:
        raise LimitError(f"expected a tensor of at most {max_size:,} elements, got shape {list(map(int, shape))}")
    require_working_bytes(8 * math.prod(map(int, shape)), "a tensor of data-dependent shape")


def evaluate_constants(values: Sequence[Value], max_size: int = MAX_HOST_SIZE) -> list[Array]:
    """Return the arrays of `values`. Raises DataDependentError unless the interpreter alone can compute them."""
    if all(x.op == "constant" for x in values):
        return [x.attrs["array"] for x in values]
    if not all(x.is_constant for x in values):
        raise DataDependentError("expected a constant, got a tensor that depends on the inputs")
    arrays_by_value: dict[Value, Array] = {}
    for x in g.topological_sort(values):
        if x.op not in ("argmax", "argsort") and not interpreter.can_evaluate(x):
            raise DataDependentError(f"the op {x.op} is not supported on a constant or a tensor of unknown shape")
        if x.inputs:
            check_host_size(x.shape, max_size)
        arrays_by_value[x] = interpreter.evaluate_op(x, *[arrays_by_value[source] for source in x.inputs])
    return [arrays_by_value[x] for x in values]
