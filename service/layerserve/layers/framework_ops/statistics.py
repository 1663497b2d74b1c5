"""Ops along axes: reductions, norms, cumulative reductions and sorting."""

import math
from collections.abc import Callable
from typing import Any

from layerserve import graph as g
from layerserve.graph import Value
from layerserve.graph.ops.reductions import Axes, Reducer
from layerserve.layers.framework_ops.arithmetic import truncate_divide
from layerserve.layers.framework_ops.definition import cast_if_specified, graph_op, op
from layerserve.layers.reductions import REDUCTIONS, Reduction
from layerserve.spec import FLOAT_DTYPES

MAX_DIFF_ORDER = 100


def _reduce_variance(x: Value, axes: Axes, keep_dims: bool) -> Value:
    return g.reduce_mean((x - g.reduce_mean(x, axes, keep_dims=True)) ** 2, axes, keep_dims)


def _register_reduction(keras: str, tf: str, raw: str, reduction: Reduction) -> None:
    @op(keras, tf, raw)
    def reduce(x: Value, axis: Axes = None, keepdims: bool = False, dtype: str | None = None) -> Value:
        return cast_if_specified(reduction(x, axis, keepdims), dtype)


def _register_extremum(keras: str, reducer: Reducer, pairwise: Callable[..., Value]) -> None:
    @op(keras, f"math.reduce_{reducer}", reducer.title())
    def reduce_extremum(x: Value, axis: Axes = None, keepdims: bool = False, initial: float | None = None) -> Value:
        y = g.reduce(x, reducer, axis, keepdims)
        return y if initial is None else g.cast(pairwise(y, g.cast(initial, x.dtype)), x.dtype)


def _reduce_mean_keeping_dtype(x: Value, axes: Axes, keep_dims: bool) -> Value:
    if x.dtype in FLOAT_DTYPES:
        return g.reduce_mean(x, axes, keep_dims)
    element_count = math.prod(x.shape[axis] for axis in g.normalize_axes(axes, x.rank))
    return truncate_divide(g.reduce_sum(x, axes, keep_dims), element_count)


_register_extremum("Max Amax", "max", g.maximum)
_register_extremum("Min Amin", "min", g.minimum)
_register_reduction("Sum", "math.reduce_sum", "Sum", REDUCTIONS["ReduceSum"])
_register_reduction("Mean", "", "", REDUCTIONS["ReduceMean"])
_register_reduction("", "math.reduce_mean", "Mean", _reduce_mean_keeping_dtype)
_register_reduction("Logsumexp", "math.reduce_logsumexp", "", REDUCTIONS["ReduceLogSumExp"])
_register_reduction("Var", "math.reduce_variance", "", _reduce_variance)
_register_reduction("Std", "math.reduce_std", "", lambda x, *args: g.sqrt(_reduce_variance(x, *args)))
_register_reduction("Ptp", "", "", lambda x, *args: g.reduce_max(x, *args) - g.reduce(x, "min", *args))
_register_reduction("Any", "math.reduce_any", "Any", lambda x, *args: g.reduce_max(g.cast(x, "bool"), *args))
_register_reduction("All", "math.reduce_all", "All", lambda x, *args: g.reduce(g.cast(x, "bool"), "min", *args))
_register_reduction("CountNonzero", "math.count_nonzero", "", lambda x, *args: g.reduce_sum(g.cast(x, "bool"), *args))


@op("Prod", "math.reduce_prod", "Prod")
def reduce_product(x: Value, axis: Axes = None, keepdims: bool = False, dtype: str | None = None) -> Value:
    y = REDUCTIONS["ReduceProduct"](x, axis, keepdims)
    converted = cast_if_specified(y, dtype)
    # Keras ignores `dtype` on TensorFlow, and converts each factor to it on JAX.
    if dtype == "bool" or (x.dtype != "bool" and (x.dtype in FLOAT_DTYPES) != (converted.dtype in FLOAT_DTYPES)):
        raise NotImplementedError(f"a product of {x.dtype} with dtype={dtype}, whose result depends on the backend,")
    return converted


@op(tf="math.reduce_euclidean_norm", raw="EuclideanNorm")
def reduce_euclidean_norm(x: Value, axis: Axes = None, keepdims: bool = False) -> Value:
    return g.cast(REDUCTIONS["ReduceL2"](x, axis, keepdims), x.dtype)


@op("Average")
def average(x: Value, weights: Value | None = None, axis: Axes = None) -> Value:
    if weights is None:
        return g.reduce_mean(x, axis)
    if weights.rank != x.rank:
        (weighted_axis,) = g.normalize_axes(axis, x.rank)
        weights = g.reshape(weights, (-1, *[1] * (x.rank - 1 - weighted_axis)))
    return g.reduce_sum(x * weights, axis) / g.reduce_sum(g.broadcast(weights, x.shape), axis)


@op("Moments", "nn.moments")
def moments(x: Value, axes: Axes, keepdims: bool = False) -> list[Value]:
    deviations = x - _reduce_mean_keeping_dtype(x, axes, keep_dims=True)
    return [_reduce_mean_keeping_dtype(terms, axes, keepdims) for terms in (x, deviations * deviations)]


@op(tf="norm", ord="order")
def vector_norm(x: Value, order: Any = 2, axis: Axes = None, keepdims: bool = False) -> Value:
    if order in ("euclidean", "fro"):
        order = 2
    elif not isinstance(axis, int | None) and len(axis) > 1:
        raise NotImplementedError(f"the matrix norm of order {order}")
    if order in (math.inf, -math.inf):
        return g.reduce(g.absolute(x), "max" if order > 0 else "min", axis, keepdims)
    if order in (1, 2):
        return REDUCTIONS[f"ReduceL{order:.0f}"](x, axis, keepdims)
    if order == 0:
        return g.reduce_sum(g.cast(g.not_equal(x, 0), "float32"), axis, keepdims)
    return g.reduce_sum(g.absolute(x) ** float(order), axis, keepdims) ** (1 / float(order))


@op("Norm", ord="order")
def norm(x: Value, order: Any = "euclidean", axis: Axes = None, keepdims: bool = False) -> Value:
    return vector_norm(x, order, list(g.normalize_axes(axis, x.rank)), keepdims)


@op(tf="math.l2_normalize")
def l2_normalize(x: Value, axis: Axes = None, epsilon: float = 1e-12) -> Value:
    return x / g.sqrt(g.maximum(g.reduce_sum(x * x, axis, keep_dims=True), float(epsilon)))


@op("Normalize")
def normalize(x: Value, axis: Axes = -1, order: int = 2, epsilon: float = 1e-7) -> Value:
    if order == 2:
        return l2_normalize(x, axis, epsilon**2)
    return x / g.maximum(vector_norm(x, order, axis, keepdims=True), float(epsilon))


def _build_sort_keys(x: Value, is_descending: bool) -> Value:
    """Return keys in the order of `x` or in reverse. Integers get 64 bits, because kernels compare in float32."""
    if x.dtype in FLOAT_DTYPES:
        return -x if is_descending else x
    return -1 - g.cast(x, "int64") if is_descending else g.cast(x, "int64")


def _register_arg_extremum(name: str) -> None:
    @op(f"Arg{name}")
    def keras_arg_extremum(x: Value, axis: int | None = None, keepdims: bool = False) -> Value:
        keys = _build_sort_keys(x, is_descending=name == "min")
        indices = g.argmax(g.reshape(keys, [-1])) if axis is None else g.argmax(keys, axis)
        return g.expand_dims(indices, g.normalize_axes(axis, x.rank)) if keepdims else indices

    @op(tf=f"math.arg{name}", raw=f"Arg{name.title()}", dimension="axis")
    def tf_arg_extremum(x: Value, axis: int = 0, output_type: str = "int64") -> Value:
        return cast_if_specified(keras_arg_extremum(x, axis), output_type)


_register_arg_extremum("max")
_register_arg_extremum("min")


def _register_cumulative_op(name: str, reducer: Reducer, identity: int) -> None:
    @op(name.title())
    def keras_cumulative_reduce(x: Value, axis: int | None = None, dtype: str | None = None) -> Value:
        if axis is None:
            x = g.reshape(x, [-1])
            axis = 0
        return g.cumulative_reduce(cast_if_specified(x, dtype), reducer, axis)

    @op(tf=f"math.{name}", raw=name.title())
    def tf_cumulative_reduce(x: Value, axis: int = 0, exclusive: bool = False, reverse: bool = False) -> Value:
        x = g.flip(x, axis) if reverse else x
        if exclusive:
            first = g.full(g.slice_axis(x, axis, 0, 1).shape, identity, x.dtype)
            x = g.concatenate([first, g.slice_axis(x, axis, stop=-1)], axis)
        y = g.cumulative_reduce(x, reducer, axis)
        return g.flip(y, axis) if reverse else y


_register_cumulative_op("cumsum", "sum", 0)
_register_cumulative_op("cumprod", "prod", 1)


@op("Diff")
def diff(x: Value, n: int = 1, axis: int = -1) -> Value:
    if n > MAX_DIFF_ORDER:
        raise NotImplementedError(f"n={n}, which exceeds {MAX_DIFF_ORDER},")
    for _ in range(n):
        function = "not_equal" if x.dtype == "bool" else "subtract"
        x = g.elementwise(function, g.slice_axis(x, axis, start=1), g.slice_axis(x, axis, stop=-1))
    return x


@op("Argsort", "argsort")
def argsort(x: Value, axis: int = -1, direction: str = "ASCENDING", stable: bool = True) -> Value:
    return g.argsort(_build_sort_keys(x, direction.upper() == "DESCENDING"), axis)


@op("Sort", "sort")
def sort(x: Value, axis: int = -1, direction: str = "ASCENDING") -> Value:
    x = g.move_axis(x, axis, -1)
    return g.move_axis(g.take_along_axis(x, argsort(x, -1, direction)), -1, axis)


@op("TopK", "math.top_k", "TopKV2")
@graph_op("TopK")
def top_k(
    x: Value, k: int = 1, sorted: bool = True, is_stable: bool = True, index_type: str | None = None
) -> list[Value]:
    indices = argsort(x, -1, "DESCENDING")[..., :k]
    return [g.take_along_axis(x, indices), cast_if_specified(indices, index_type)]


@op("Quantile")
def quantile(x: Value, q: float, axis: Axes = None, keepdims: bool = False, method: str = "linear") -> Value:
    if method != "linear" or not isinstance(q, int | float):
        raise NotImplementedError("a quantile with a non-scalar q, or with a method other than linear,")
    axes = g.normalize_axes(axis, x.rank)
    kept_axes = [other for other in range(x.rank) if other not in axes]
    sorted_values = sort(g.reshape(g.transpose(x, [*kept_axes, *axes]), [*(x.shape[other] for other in kept_axes), -1]))
    position = q * (sorted_values.shape[-1] - 1)
    fraction = float(position % 1)
    y = sorted_values[..., math.floor(position)] * (1.0 - fraction) + sorted_values[..., math.ceil(position)] * fraction
    return g.expand_dims(y, axes) if keepdims else y


_register_reduction("Median", "", "", lambda x, *args: quantile(x, 0.5, *args))
