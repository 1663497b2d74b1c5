"""Utilities of the 1-D, 2-D and 3-D layers, which all compute on [batch, *spatial axes, channels]."""

import re
from collections.abc import Callable

from layerserve import graph as g
from layerserve.graph import Value
from layerserve.layers.layer_context import Layer
from layerserve.layers.registry import Function, layer

SpatialFunction = Callable[[Layer, Value], Value]


def is_channels_first(layer: Layer) -> bool:
    return layer.choice("data_format", ("channels_last", "channels_first"), "channels_last") == "channels_first"


def get_spatial_rank(layer: Layer) -> int:
    """Return the number of spatial axes in the class name, such as 2 for Conv2D."""
    return int(re.findall("([123])D", layer.spec.class_name)[0])


def register_spatial_layer(
    *patterns: str, ranks: str = "123", ignores: tuple[str, ...] = ()
) -> Callable[[Function], Function]:
    """Register a layer function under `patterns` such as "Conv{}D", for each spatial rank in `ranks`."""
    return layer(*[pattern.format(rank) for pattern in patterns for rank in ranks], ignores=ignores)


def apply_channels_last(layer: Layer, x: Value, function: SpatialFunction) -> Value:
    """Validate the rank of `x`, and apply `function` in channels-last layout, whatever the layer's data_format."""
    rank = get_spatial_rank(layer) + 2
    if x.rank != rank:
        layer.raise_error(f"expected an input with {rank} axes, including the batch axis, got {list(x.shape)}")
    if not is_channels_first(layer):
        return function(layer, x)
    y = function(layer, g.move_axis(x, 1, -1))
    return g.move_axis(y, -1, 1) if y.rank == rank else y
