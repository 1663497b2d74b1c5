"""Dropout and noise layers. Outside training, each returns its input unchanged."""

import math
from collections.abc import Sequence

from layerserve import graph as g
from layerserve.graph import Value
from layerserve.layers.activations import SELU_ALPHA, SELU_SCALE
from layerserve.layers.layer_context import Layer
from layerserve.layers.registry import layer
from layerserve.layers.spatial import is_channels_first


def build_dropout_scale(layer: Layer, key: str, shape: Sequence[int]) -> Value | None:
    """Return a random tensor that is 0 with the probability in the config entry `key`, else 1 / (1 - rate).

    Returns None outside training, or if the rate is 0.
    """
    rate = layer.number(key, 0.0, low=0, high=1)
    if not layer.training or not rate:
        return None
    return g.where(layer.uniform(shape) >= rate, 1 / (1 - rate) if rate < 1 else 0.0, 0.0)


def apply_dropout(layer: Layer, key: str, x: Value, shape: Sequence[int] | None = None) -> Value:
    scale = build_dropout_scale(layer, key, shape or x.shape)
    return x if scale is None else x * scale


def _read_noise_shape(layer: Layer, x: Value) -> list[int]:
    noise_shape = layer.get("noise_shape", [None] * x.rank)
    if not isinstance(noise_shape, list) or len(noise_shape) > x.rank:
        layer.raise_invalid_value("noise_shape", f"a list of up to {x.rank} sizes")
    return [
        1 if size == 1 else input_size
        for size, input_size in zip(noise_shape, x.shape[x.rank - len(noise_shape) :], strict=True)
    ]


@layer("Dropout", keeps_mask=True)
def dropout(layer: Layer, x: Value) -> Value:
    return apply_dropout(layer, "rate", x, _read_noise_shape(layer, x))


@layer("SpatialDropout1D", "SpatialDropout2D", "SpatialDropout3D", keeps_mask=True, ignores=("noise_shape",))
def spatial_dropout(layer: Layer, x: Value) -> Value:
    independent_axes = (0, 1 if is_channels_first(layer) else x.rank - 1)
    return apply_dropout(
        layer, "rate", x, [size if axis in independent_axes else 1 for axis, size in enumerate(x.shape)]
    )


@layer("AlphaDropout", keeps_mask=True)
def alpha_dropout(layer: Layer, x: Value) -> Value:
    """Replace dropped elements with the lower bound of selu, and preserve the input's mean and variance."""
    rate = layer.number("rate", low=0, high=1)
    shape = _read_noise_shape(layer, x)
    if not layer.training or not rate:
        return x
    saturation = -SELU_ALPHA * SELU_SCALE
    scale = 1 / math.sqrt((1 - rate) * (1 + rate * saturation**2))
    return scale * g.where(layer.uniform(shape) >= rate, x, saturation) - scale * saturation * rate


@layer("GaussianNoise", keeps_mask=True)
def gaussian_noise(layer: Layer, x: Value) -> Value:
    stddev = layer.number("stddev", low=0)
    return x + stddev * layer.normal(x.shape) if layer.training and stddev else x


@layer("GaussianDropout", keeps_mask=True)
def gaussian_dropout(layer: Layer, x: Value) -> Value:
    rate = layer.number("rate", low=0, high=1)
    if not layer.training or not 0 < rate < 1:
        return x
    return x * (1.0 + math.sqrt(rate / (1 - rate)) * layer.normal(x.shape))
