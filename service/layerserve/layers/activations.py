"""Activation functions by name, and the activation layers."""

import math
from collections.abc import Callable, Sequence

from layerserve import graph as g
from layerserve.graph import Value
from layerserve.layers.layer_context import Layer
from layerserve.layers.registry import layer

SELU_ALPHA = 1.6732632423543772
SELU_SCALE = 1.0507009873554805
# The value that Keras adds to a masked score before a softmax.
MASKED_SCORE = -1e9


def elu(x: Value, alpha: float = 1.0) -> Value:
    return g.where(x > 0.0, x, alpha * g.expm1(g.minimum(x, 0.0)))


def celu(x: Value, alpha: float = 1.0) -> Value:
    return g.where(x > 0.0, x, alpha * g.expm1(g.minimum(x, 0.0) / alpha))


def leaky_relu(x: Value, negative_slope: Value | float = 0.2) -> Value:
    return g.where(x > 0.0, x, x * negative_slope)


def relu(x: Value, negative_slope: float = 0.0, max_value: float | None = None, threshold: float = 0.0) -> Value:
    upper_bound = math.inf if max_value is None else max_value
    if not negative_slope and not threshold:
        return g.clip(x, 0.0, upper_bound)
    if not threshold and max_value is None:
        return leaky_relu(x, negative_slope)
    above_threshold = x if max_value is None else g.clip(x, 0.0, upper_bound)
    return g.where(x <= threshold, negative_slope * (x - threshold), above_threshold)


def gelu_tanh(x: Value) -> Value:
    return x * g.sigmoid(math.sqrt(8 / math.pi) * (x + 0.044715 * x * x * x))


def hard_sigmoid(x: Value) -> Value:
    return g.clip(x * (1 / 6) + 0.5, 0.0, 1.0)


def glu(x: Value, axis: int = -1) -> Value:
    values, gates = g.split(x, 2, axis)
    return values * g.sigmoid(gates)


def hard_shrink(x: Value, threshold: float = 0.5) -> Value:
    return g.where(g.absolute(x) <= threshold, 0.0, x)


def soft_shrink(x: Value, threshold: float = 0.5) -> Value:
    return x - g.clip(x, -threshold, threshold)


def squareplus(x: Value, b: float = 4.0) -> Value:
    return (x + g.sqrt(x * x + b)) * 0.5


def sparsemax(x: Value, axis: int = -1) -> Value:
    """Shift the scores so that the positive ones sum to 1. The shift is the maximum of (top-k sum - 1) / k."""
    x = g.move_axis(x, axis, -1)
    sums = g.cumulative_reduce(g.take_along_axis(x, g.argsort(-x)), "sum", -1)
    counts = g.cumulative_reduce(g.full(x.shape[-1:], 1.0), "sum", 0)
    return g.move_axis(g.relu(x - g.reduce_max((sums - 1.0) / counts, -1, keep_dims=True)), -1, axis)


def softmax(x: Value, axes: tuple[int, ...]) -> Value:
    """Compute one softmax jointly over `axes`."""
    return g.softmax(x, axes[0]) if len(axes) == 1 else apply_over_axes(x, axes, g.softmax)


def apply_over_axes(x: Value, axes: Sequence[int], transform: Callable[[Value], Value]) -> Value:
    """Merge `axes` into one last axis, apply the shape-preserving `transform`, and restore the shape of `x`."""
    order = [*(axis for axis in range(x.rank) if axis not in axes), *axes]
    transposed = g.transpose(x, order)
    flat = transform(g.reshape(transposed, (*transposed.shape[: -len(axes)], -1)))
    return g.transpose(g.reshape(flat, transposed.shape), [order.index(axis) for axis in range(x.rank)])


ACTIVATIONS: dict[str, Callable[[Value], Value]] = {
    "celu": celu,
    "elu": elu,
    "exponential": g.exp,
    "gelu": g.gelu,
    "gelu_tanh": gelu_tanh,
    "glu": glu,
    "hard_shrink": hard_shrink,
    "hard_sigmoid": hard_sigmoid,
    # The hard_sigmoid of tfjs and Keras 2, whose slope is 1/5. In Keras 3 it is 1/6.
    "hard_sigmoid_fifth": lambda x: g.clip(x * 0.2 + 0.5, 0.0, 1.0),
    "hard_silu": lambda x: x * hard_sigmoid(x),
    "hard_tanh": lambda x: g.clip(x, -1.0, 1.0),
    "leaky_relu": leaky_relu,
    "linear": lambda x: x,
    "log_sigmoid": lambda x: -g.softplus(-x),
    "log_softmax": g.log_softmax,
    "mish": lambda x: x * g.tanh(g.softplus(x)),
    "relu": g.relu,
    "relu6": lambda x: g.clip(x, 0.0, 6.0),
    "selu": lambda x: SELU_SCALE * elu(x, SELU_ALPHA),
    "sigmoid": g.sigmoid,
    "silu": g.silu,
    "soft_shrink": soft_shrink,
    "softmax": g.softmax,
    "softplus": g.softplus,
    "softsign": lambda x: x / (1.0 + g.absolute(x)),
    "sparse_plus": lambda x: g.where(x >= 1.0, x, g.clip(x + 1.0, 0.0) ** 2 * 0.25),
    "sparse_sigmoid": lambda x: g.clip((x + 1.0) * 0.5, 0.0, 1.0),
    "sparsemax": sparsemax,
    "squareplus": squareplus,
    "tanh": g.tanh,
    "tanh_shrink": lambda x: x - g.tanh(x),
}


def get_activation(layer: Layer, key: str = "activation", default: str = "linear") -> Callable[[Value], Value]:
    """Return the activation in the config entry `key`, which is a function name or a nested layer."""
    if key in layer.spec.children:
        return lambda x: layer.call_sublayer(layer.get_child_spec(key), x)
    name = layer.text(key, default)
    if name not in ACTIVATIONS:
        layer.raise_unsupported(f"the {key} {name!r}")
    return ACTIVATIONS[name]


@layer("Activation", keeps_mask=True)
def activation(layer: Layer, x: Value) -> Value:
    return get_activation(layer)(x)


@layer("ReLU", keeps_mask=True)
def relu_layer(layer: Layer, x: Value) -> Value:
    max_value = layer.number("max_value", low=0) if layer.has_value("max_value") else None
    return relu(x, layer.number("negative_slope", 0.0), max_value, layer.number("threshold", 0.0))


@layer("LeakyReLU", keeps_mask=True)
def leaky_relu_layer(layer: Layer, x: Value) -> Value:
    return leaky_relu(x, layer.number("negative_slope", 0.3))


@layer("PReLU", keeps_mask=True)
def prelu(layer: Layer, x: Value) -> Value:
    shared_axes = layer.axes("shared_axes", x.rank, [])
    shape = [1 if axis in shared_axes else size for axis, size in enumerate(x.shape)][1:]
    return leaky_relu(x, layer.weight("alpha", shape, initializer="zeros"))


@layer("ELU", keeps_mask=True)
def elu_layer(layer: Layer, x: Value) -> Value:
    return elu(x, layer.number("alpha", 1.0))


@layer("ThresholdedReLU", keeps_mask=True)
def thresholded_relu(layer: Layer, x: Value) -> Value:
    return g.where(x <= layer.number("theta", 1.0), 0.0, x)


@layer("Softmax", keeps_mask=True)
def softmax_layer(layer: Layer, x: Value) -> Value:
    axes = layer.axes("axis", x.rank, -1)
    zeroes_masked = layer.flag("zero_masked", True)
    if layer.flag("ignores_mask") or layer.mask is None:
        return softmax(x, axes)
    y = softmax(g.where(layer.mask, x, MASKED_SCORE), axes)
    return g.where(layer.mask, y, 0.0) if zeroes_masked else y
