"""Layers that rearrange, crop, pad or repeat elements."""

import math

from layerserve import graph as g
from layerserve.config_reader import ConfigReader
from layerserve.errors import ShapeError
from layerserve.graph import Value
from layerserve.layers.layer_context import Layer
from layerserve.layers.preprocessing.resampling import RESIZE_METHODS, resize
from layerserve.layers.registry import layer
from layerserve.layers.spatial import apply_channels_last, is_channels_first, register_spatial_layer


@layer("Reshape")
def reshape(layer: Layer, x: Value) -> Value:
    target = layer.get("target_shape")
    sizes = [-1 if size is None else size for size in target] if isinstance(target, list) else target
    options = ConfigReader({"target_shape": sizes}, layer.error_context)
    return g.reshape(x, (x.shape[0], *options.integers("target_shape", low=-1)))


@layer("Flatten")
def flatten(layer: Layer, x: Value) -> Value:
    if is_channels_first(layer) and x.rank > 1:
        x = g.move_axis(x, 1, -1)
    return g.reshape(x, (x.shape[0], math.prod(x.shape[1:])))


@layer("Permute")
def permute(layer: Layer, x: Value) -> Value:
    return g.transpose(x, (0, *layer.integers("dims", count=x.rank - 1, high=x.rank - 1)))


@layer("RepeatVector")
def repeat_vector(layer: Layer, x: Value) -> Value:
    if x.rank != 2:
        layer.raise_error(f"expected an input of [batch, features], got {list(x.shape)}")
    return g.broadcast(x[:, None], (x.shape[0], layer.integer("n"), x.shape[1]))


def _read_edge_widths(layer: Layer, key: str, rank: int, default: int) -> list[tuple[int, ...]]:
    """Return (before, after) for each of `rank` spatial axes. A scalar applies to both sides and to all axes."""
    value = layer.get(key, default)
    if rank == 1 and not (isinstance(value, list) and len(value) == 1):
        value = [value]
    elif not isinstance(value, list):
        value = [value] * rank
    elif rank == 2 and len(value) == 4:  # Keras 1: top, bottom, left, right
        value = [value[:2], value[2:]]
    if len(value) != rank:
        layer.raise_invalid_value(key, f"an integer, or one or two integers for each of {rank} axes")
    return [ConfigReader({key: sides}, layer.error_context).integers(key, count=2, low=0) for sides in value]


def _pad_spatial_axes(layer: Layer, x: Value) -> Value:
    return g.pad(x, [(0, 0), *_read_edge_widths(layer, "padding", x.rank - 2, 1), (0, 0)])


def _crop_spatial_axes(layer: Layer, x: Value) -> Value:
    widths = _read_edge_widths(layer, "cropping", x.rank - 2, 0 if x.rank == 4 else 1)
    ranges = [range(before, size - after) for size, (before, after) in zip(x.shape[1:-1], widths, strict=True)]
    if not all(ranges):
        raise ShapeError(f"cropping {widths} of shape {list(x.shape[1:-1])} gives a zero or negative dimension")
    return g.strided_slice(x, [range(x.shape[0]), *ranges, range(x.shape[-1])])


def _upsample_spatial_axes(layer: Layer, x: Value) -> Value:
    factors = layer.integers("size", 2, count=x.rank - 2)
    output_size = [size * factor for size, factor in zip(x.shape[1:-1], factors, strict=True)]
    methods = (*RESIZE_METHODS, "bilinear_corner") if x.rank == 4 else ("nearest",)
    method = layer.choice("interpolation", methods, "nearest")
    if method == "bilinear_corner":
        return resize(x, output_size, "bilinear", alignment="origin")
    if method != "nearest":
        return resize(x, output_size, method)
    interleaved_shape = [size for pair in zip(x.shape[1:-1], factors, strict=True) for size in pair]
    repeated = g.broadcast(
        g.expand_dims(x, range(2, len(interleaved_shape) + 1, 2)), (x.shape[0], *interleaved_shape, x.shape[-1])
    )
    return g.reshape(repeated, (x.shape[0], *output_size, x.shape[-1]))


@register_spatial_layer("ZeroPadding{}D")
def zero_padding(layer: Layer, x: Value) -> Value:
    return apply_channels_last(layer, x, _pad_spatial_axes)


@register_spatial_layer("Cropping{}D")
def cropping(layer: Layer, x: Value) -> Value:
    return apply_channels_last(layer, x, _crop_spatial_axes)


@register_spatial_layer("UpSampling{}D")
def up_sampling(layer: Layer, x: Value) -> Value:
    return apply_channels_last(layer, x, _upsample_spatial_axes)
