"""Ops that combine, sort or normalize the elements along axes."""

import math
from collections.abc import Sequence
from typing import Literal, TypeAlias

from layerserve.errors import ShapeError
from layerserve.graph.ops.elementwise import cast, cast_to_float, exp, log, promote_types, stop_gradient
from layerserve.graph.ops.shape import move_axis, normalize_axes, normalize_axis, squeeze
from layerserve.graph.value import Value

Axes: TypeAlias = int | Sequence[int] | None
Reducer: TypeAlias = Literal["sum", "max", "min", "prod"]


def _promote_to_number(x: Value) -> Value:
    if x.dtype == "string":
        raise ShapeError("expected numbers to reduce, got text")
    return promote_types(x, min_dtype="int32")[0]


def reduce(x: Value, reducer: Reducer, axes: Axes = None, keep_dims: bool = False) -> Value:
    """Reduce `axes` with "sum", "max", "min" or "prod". None selects every axis, and an empty list none.

    With `keep_dims`, the reduced axes remain with size 1. "max" and "min" propagate NaN.
    """
    reduced_axes = tuple(sorted(normalize_axes(axes, x.rank)))
    if not reduced_axes:
        return x
    if x.dtype == "bool" and reducer in ("max", "min"):
        return reduce(cast(x, "float32"), reducer, axes, keep_dims) > 0
    x = _promote_to_number(x)
    shape = tuple(1 if axis in reduced_axes else size for axis, size in enumerate(x.shape))
    result = Value("reduce", (x,), shape, x.dtype, reducer=reducer, axes=reduced_axes)
    return result if keep_dims else squeeze(result, reduced_axes)


def reduce_sum(x: Value, axes: Axes = None, keep_dims: bool = False) -> Value:
    """Return the sum over `axes`, by default all."""
    return reduce(x, "sum", axes, keep_dims)


def reduce_max(x: Value, axes: Axes = None, keep_dims: bool = False) -> Value:
    """Return the maximum over `axes`, by default all."""
    return reduce(x, "max", axes, keep_dims)


def reduce_mean(x: Value, axes: Axes = None, keep_dims: bool = False) -> Value:
    """Return the mean over `axes`, by default all, as a float."""
    element_count = math.prod(x.shape[axis] for axis in normalize_axes(axes, x.rank))
    return reduce_sum(cast_to_float(x), axes, keep_dims) / float(element_count)


def cumulative_reduce(x: Value, reducer: Reducer, axis: int) -> Value:
    """Return the cumulative "sum", "max", "min" or "prod" along `axis`. Each result includes its own element."""
    x = _promote_to_number(x)
    return Value("cumulative_reduce", (x,), x.shape, x.dtype, reducer=reducer, axis=normalize_axis(axis, x.rank))


def _cast_for_comparison(x: Value) -> Value:
    """Return `x` in float32 for a kernel, unless it has 64 bits: rounding would make distinct elements equal."""
    return x if x.dtype in ("int64", "float64") else cast(x, "float32")


def argmax(x: Value, axis: int = -1) -> Value:
    """Return the int32 index of the first maximum along `axis`, which is removed."""
    x = move_axis(_cast_for_comparison(x), axis, -1)
    if not x.shape[-1]:
        raise ShapeError("cannot take the argmax of an empty axis")
    return Value("argmax", (x,), x.shape[:-1], "int32")


def _apply_along_axis(op: str, x: Value, axis: int, **attrs: object) -> Value:
    """Apply `op`, which works on the last axis, to `axis`."""
    transposed = move_axis(_cast_for_comparison(x) if op == "argsort" else cast(x, "float32"), axis, -1)
    dtype: Literal["int32", "float32"] = "int32" if op == "argsort" else "float32"
    return move_axis(Value(op, (transposed,), transposed.shape, dtype, **attrs), -1, axis)


def argsort(x: Value, axis: int = -1) -> Value:
    """Return the int32 indices that sort `x` along `axis` in ascending order. The sort is stable."""
    return _apply_along_axis("argsort", x, axis)


def _center_float64(x: Value, axis: int) -> Value:
    """Subtract the maximum from a float64 `x`, so that a shift-invariant float32 kernel receives the differences."""
    return x - stop_gradient(reduce_max(x, axis, keep_dims=True)) if x.dtype == "float64" else x


def softmax(x: Value, axis: int = -1) -> Value:
    """Return exp(x) divided by its sum along `axis`."""
    return _apply_along_axis("softmax", _center_float64(x, axis), axis)


def log_softmax(x: Value, axis: int = -1) -> Value:
    """Return log(softmax(x)) along `axis`, without underflow."""
    shifted = x - stop_gradient(reduce_max(x, axis, keep_dims=True))
    return shifted - log(reduce_sum(exp(shifted), axis, keep_dims=True))


def layer_norm(x: Value, epsilon: float, axis: int = -1) -> Value:
    """Return (x - mean) / sqrt(variance + epsilon) along `axis`: layer normalization without a scale or an offset."""
    return _apply_along_axis("layer_norm", _center_float64(x, axis), axis, epsilon=float(epsilon))
