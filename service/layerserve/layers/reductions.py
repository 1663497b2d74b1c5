"""The ten WebNN reductions, as layers. The reduction ops of Keras and TensorFlow use the same functions."""

import math
from collections.abc import Callable
from typing import TypeAlias

from layerserve import graph as g
from layerserve.graph import Value
from layerserve.graph.ops.reductions import Axes
from layerserve.layers.layer_context import Layer
from layerserve.layers.registry import layer

# Takes a tensor, the axes to reduce, and whether to keep them with size 1.
Reduction: TypeAlias = Callable[[Value, Axes, bool], Value]


def _reduce_log_sum_exp(x: Value, axes: Axes, keep_dims: bool) -> Value:
    """Subtract the maximum, if it is finite, so that exp cannot overflow."""
    maximum = g.stop_gradient(g.reduce_max(x, axes, keep_dims=True))
    shift = g.where(g.absolute(maximum) < math.inf, maximum, 0.0)
    y = g.log(g.reduce_sum(g.exp(x - shift), axes, keep_dims=True)) + shift
    return y if keep_dims else g.squeeze(y, g.normalize_axes(axes, x.rank))


REDUCTIONS: dict[str, Reduction] = {
    "ReduceL1": lambda x, axes, keep_dims: g.reduce_sum(g.absolute(x), axes, keep_dims),
    "ReduceL2": lambda x, axes, keep_dims: g.sqrt(g.reduce_sum(x**2, axes, keep_dims)),
    "ReduceLogSum": lambda x, axes, keep_dims: g.log(g.reduce_sum(x, axes, keep_dims)),
    "ReduceLogSumExp": _reduce_log_sum_exp,
    "ReduceMax": g.reduce_max,
    "ReduceMean": g.reduce_mean,
    "ReduceMin": lambda x, axes, keep_dims: g.reduce(x, "min", axes, keep_dims),
    "ReduceProduct": lambda x, axes, keep_dims: g.reduce(x, "prod", axes, keep_dims),
    "ReduceSum": g.reduce_sum,
    "ReduceSumSquare": lambda x, axes, keep_dims: g.reduce_sum(x * x, axes, keep_dims),
}


@layer(*REDUCTIONS)
def reduction(layer: Layer, x: Value) -> Value:
    axes = layer.axes("axes", x.rank) if layer.has_value("axes") else None
    # Both aliases are read, because an unread key fails the load.
    keep_dims = any([layer.flag("keep_dimensions"), layer.flag("keepDimensions")])
    return REDUCTIONS[layer.spec.class_name](x, axes, keep_dims)
