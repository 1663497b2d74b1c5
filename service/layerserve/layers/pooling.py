"""Windowed, global and adaptive pooling."""

from typing import Literal

from layerserve import graph as g
from layerserve.graph import Value, Window
from layerserve.layers.layer_context import Layer
from layerserve.layers.spatial import apply_channels_last, register_spatial_layer


def _get_reducer(layer: Layer) -> Literal["max", "mean"]:
    return "max" if "Max" in layer.spec.class_name else "mean"


def _pool_windows(layer: Layer, x: Value) -> Value:
    spatial_shape = x.shape[1:-1]
    size = layer.integers("pool_size", 2, count=len(spatial_shape))
    strides = layer.integers("strides", size, count=len(spatial_shape))
    padding = layer.choice("padding", ("valid", "same"), "valid")
    return g.pool(x, _get_reducer(layer), Window.from_padding(spatial_shape, size, strides, padding=padding))


def _pool_globally(layer: Layer, x: Value) -> Value:
    axes = range(1, x.rank - 1)
    keep_dims = layer.flag("keepdims")
    if _get_reducer(layer) == "max":
        return g.reduce_max(x, axes, keep_dims)
    if layer.flag("ignores_mask") or layer.mask is None or x.rank != 3:
        return g.reduce_mean(x, axes, keep_dims)
    mask = g.expand_dims(layer.mask, -1)
    return g.reduce_sum(g.where(mask, x, 0.0), axes, keep_dims) / g.reduce_sum(g.cast(mask, "float32"), axes, keep_dims)


def _pool_adaptively(layer: Layer, x: Value) -> Value:
    spatial_shape = x.shape[1:-1]
    output_size = layer.integers("output_size", count=len(spatial_shape))
    if not any(size % count for size, count in zip(spatial_shape, output_size, strict=True)):
        pool_size = [size // count for size, count in zip(spatial_shape, output_size, strict=True)]
        return g.pool(x, _get_reducer(layer), Window.from_padding(spatial_shape, pool_size, pool_size))
    for axis, (size, count) in enumerate(zip(spatial_shape, output_size, strict=True), 1):
        # Window i spans floor(i * size / count) to ceil((i + 1) * size / count), so widths differ by at most 1.
        edges = g.cast(layer.build_positions(count + 1), "int32") * size
        starts = g.elementwise("floor_divide", edges[:-1, None], count)
        ends = -g.elementwise("floor_divide", -edges[1:, None], count)
        indices = starts + g.cast(layer.build_positions(size // count + 2), "int32")
        windows = g.gather(x, g.minimum(indices, ends - 1), axis)
        if _get_reducer(layer) == "max":
            x = g.reduce_max(windows, axis + 1)
        else:
            weights = g.where(indices < ends, 1.0 / (ends - starts), 0.0)
            x = g.reduce_sum(windows * g.expand_dims(weights, range(2, windows.rank - axis)), axis + 1)
    return x


@register_spatial_layer("MaxPooling{}D", "AveragePooling{}D")
def pooling(layer: Layer, x: Value) -> Value:
    return apply_channels_last(layer, x, _pool_windows)


@register_spatial_layer("GlobalMaxPooling{}D", "GlobalAveragePooling{}D")
def global_pooling(layer: Layer, x: Value) -> Value:
    return apply_channels_last(layer, x, _pool_globally)


@register_spatial_layer("AdaptiveMaxPooling{}D", "AdaptiveAveragePooling{}D")
def adaptive_pooling(layer: Layer, x: Value) -> Value:
    return apply_channels_last(layer, x, _pool_adaptively)
