"""Ops that create a tensor from a shape or from ids."""

import math
from collections.abc import Sequence

import numpy as np

from layerserve import graph as g
from layerserve.config_reader import MAX_INT32
from layerserve.graph import Operand, Value
from layerserve.layers.framework_ops.definition import cast_if_specified, convert_to_tensor, get_storage_dtype, op
from layerserve.layers.framework_ops.static import MAX_STATIC_SIZE, build_shape_value
from layerserve.layers.preprocessing.numbers import compute_bin_indices


def build_indices(count: int) -> Value:
    """Return the int32 values 0 to `count` - 1.

    A long range is computed by the engine, which checks its size against the memory limit.
    """
    if count <= MAX_STATIC_SIZE:
        return g.constant(range(count), "int32")
    return g.cumulative_reduce(g.full([count], 1, "int32"), "sum", 0) - 1


@op(tf="shape", raw="Shape")
def shape(x: Value, out_type: str | None = None) -> Value:
    return build_shape_value(x)


@op(tf="size", raw="Size")
def size(x: Value, out_type: str | None = None) -> Value:
    return g.reduce(build_shape_value(x), "prod")


@op(tf="rank", raw="Rank")
def rank(x: Value) -> Value:
    return convert_to_tensor(x.rank)


@op("Arange", "range", "Range", stop="limit", step="delta", Tidx="dtype")
def arange(start: float, limit: float | None = None, delta: float = 1, dtype: str | None = None) -> Value:
    start, limit = (0, start) if limit is None else (start, limit)
    indices = build_indices(max(math.ceil((limit - start) / delta), 0))
    if dtype in ("int64", "float64"):
        indices = cast_if_specified(indices, dtype)
    return cast_if_specified(indices * delta + start, dtype)


@op(tf="fill", raw="Fill")
def fill(shape: Sequence[int] | int, value: Value, index_type: str = "") -> Value:
    return g.broadcast(value, [shape] if isinstance(shape, int) else shape)


@op("Full")
def full(fill_value: Value, shape: Sequence[int], dtype: str | None = None) -> Value:
    return fill(shape, cast_if_specified(fill_value, dtype))


@op("FullLike")
def full_like(x: Value, fill_value: Value, dtype: str | None = None) -> Value:
    return full(fill_value, x.shape, dtype or x.dtype)


def _register_fill_ops(name: str, fill_value: int) -> None:
    @op(tf=name)
    def fill_constant(shape: Sequence[int], dtype: str = "float32") -> Value:
        return full(convert_to_tensor(fill_value), shape, dtype)

    @op(f"{name.title()}Like", f"{name}_like", f"{name.title()}Like")
    def fill_constant_like(x: Value, dtype: str | None = None) -> Value:
        return full_like(x, convert_to_tensor(fill_value), dtype)


_register_fill_ops("zeros", 0)
_register_fill_ops("ones", 1)


@op(tf="eye")
def eye(
    num_rows: int, num_columns: int | None = None, batch_shape: Sequence[int] = (), dtype: str = "float32"
) -> Value:
    matrix = g.equal(build_indices(num_rows)[:, None], build_indices(num_rows if num_columns is None else num_columns))
    return g.broadcast(cast_if_specified(matrix, dtype), [*batch_shape, *matrix.shape])


def narrow_ids(x: Value) -> Value:
    """Return int32 ids. An int64 id that is out of their range stays out of the range of any depth."""
    return g.cast(g.minimum(g.maximum(x, -1), MAX_INT32) if x.dtype == "int64" else x, "int32")


@op("OneHot", "one_hot", "OneHot", num_classes="depth")
def one_hot(
    x: Value,
    depth: int,
    on_value: Operand | None = None,
    off_value: Operand | None = None,
    axis: int = -1,
    dtype: str | None = None,
) -> Value:
    is_selected = g.move_axis(g.equal(narrow_ids(x)[..., None], build_indices(depth)), -1, axis)
    if on_value is None and off_value is None:
        return g.cast(is_selected, get_storage_dtype(dtype or "float32"))
    return cast_if_specified(
        g.where(is_selected, 1 if on_value is None else on_value, 0 if off_value is None else off_value), dtype
    )


@op("MultiHot")
def multi_hot(x: Value, num_classes: int, axis: int = -1, dtype: str | None = None) -> Value:
    return g.reduce_max(one_hot(x, num_classes, axis=axis, dtype=dtype), 1 if x.rank > 1 else 0)


@op(tf="sequence_mask")
def sequence_mask(lengths: Value, maxlen: int | None = None, dtype: str = "bool") -> Value:
    if maxlen is None:
        raise NotImplementedError("a mask with no maxlen, whose width depends on the data,")
    return cast_if_specified(build_indices(maxlen) < narrow_ids(lengths)[..., None], dtype)


@op("Digitize")
def digitize(x: Value, bins: list[float]) -> Value:
    return compute_bin_indices(x, np.array(list(map(float, bins)), np.float32))
