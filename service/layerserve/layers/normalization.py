"""Batch, layer, RMS, group, unit and spectral normalization."""

import math
from collections.abc import Sequence

from layerserve import graph as g
from layerserve.config_reader import ConfigReader
from layerserve.graph import Operand, Shape, Value
from layerserve.layers.activations import apply_over_axes
from layerserve.layers.layer_context import Layer
from layerserve.layers.registry import layer
from layerserve.layers.regularizers import l2_normalize, read_min_squared_norm

MAX_POWER_ITERATIONS = 100


def _get_broadcast_shape(x: Value, axes: Sequence[int]) -> Shape:
    """Return the shape that broadcasts a weight over `axes` against `x`."""
    return tuple(size if axis in axes else 1 for axis, size in enumerate(x.shape))[min(axes) :]


def _get_gamma_and_beta(layer: Layer, shape: Shape, broadcast_shape: Shape) -> tuple[Value | None, Value | None]:
    gamma = beta = None
    if layer.flag("scale", True):
        gamma = g.reshape(layer.weight("gamma", shape, initializer="ones"), broadcast_shape)
    if layer.flag("center", True):
        beta = g.reshape(layer.weight("beta", shape, initializer="zeros"), broadcast_shape)
    return gamma, beta


def apply_affine(x: Value, scale: Operand | None, offset: Operand | None) -> Value:
    x = x if scale is None else x * scale
    return x if offset is None else x + offset


def _standardize_axes(x: Value, axes: Sequence[int], epsilon: float) -> Value:
    """Normalize `x` to zero mean and unit variance jointly over `axes`."""
    return apply_over_axes(x, axes, lambda merged: g.layer_norm(merged, epsilon))


# Keys that affect only training. `synchronized` combines the statistics of several devices, and only one is used.
_TRAINING_KEYS = ("momentum", "unbiased_variance", "renorm_clipping", "renorm_momentum", "synchronized")


@layer("BatchNormalization", keeps_mask=True, ignores=_TRAINING_KEYS)
def batch_normalization(layer: Layer, x: Value) -> Value:
    axes = layer.axes("axis", x.rank, -1)
    epsilon = layer.number("epsilon", 1e-3, low=0)
    broadcast_shape = _get_broadcast_shape(x, axes)
    shape = (x.shape[axes[0]],) if len(axes) == 1 else (1,) * min(axes) + broadcast_shape
    gamma, beta = _get_gamma_and_beta(layer, shape, broadcast_shape)
    initializers = {"moving_mean": "zeros", "moving_variance": "ones"}
    if layer.flag("renorm"):
        initializers |= {"moving_stddev": "ones", "renorm_mean": "zeros", "renorm_stddev": "ones"}
    statistics = {
        name: layer.weight(name, shape, initializer=initializer, trainable=False)
        for name, initializer in initializers.items()
    }
    if (layer.flag("trains_when_frozen") or not layer.is_frozen) and layer.training:
        centered, scale, shift = _normalize_by_batch(layer, x, axes, epsilon, statistics)
        return centered * apply_affine(scale, gamma, None) + apply_affine(shift, gamma, beta)
    stddev = g.sqrt(g.reshape(statistics["moving_variance"], broadcast_shape) + epsilon)
    scale = (1.0 if gamma is None else gamma) / stddev
    return x * scale + ((0.0 if beta is None else beta) - g.reshape(statistics["moving_mean"], broadcast_shape) * scale)


def _normalize_by_batch(
    layer: Layer, x: Value, axes: Sequence[int], epsilon: float, statistics: dict[str, Value]
) -> tuple[Value, Value, Value]:
    """Return `x` minus the batch mean, and the scale and shift that normalize it. Update the moving statistics."""
    reduced_axes = [axis for axis in range(x.rank) if axis not in axes]
    sample_count = math.prod(x.shape[axis] for axis in reduced_axes)
    mask = None if layer.mask is None else g.broadcast(g.expand_dims(layer.mask, -1), x.shape)

    def compute_mean(elements: Value) -> Value:
        if mask is None:
            return g.reduce_mean(elements, reduced_axes, keep_dims=True)
        unmasked_count = g.reduce_sum(g.cast(mask, "float32"), reduced_axes, keep_dims=True)
        return g.reduce_sum(g.where(mask, elements, 0.0), reduced_axes, keep_dims=True) / (unmasked_count + 1e-7)

    def update_moving_average(name: str, batch_value: Value, momentum: float) -> Value:
        average = statistics[name] * momentum + g.reshape(batch_value, statistics[name].shape) * (1 - momentum)
        layer.update_weight(name, average)
        return average

    mean = compute_mean(x)
    # The mean's gradient flows through `shift`, which is zero and has one element per channel, to save passes over x.
    constant_mean = g.stop_gradient(mean)
    centered = x - constant_mean
    variance = compute_mean(centered * centered)
    stddev = g.sqrt(variance + epsilon)
    scale = 1.0 / stddev
    shift = (constant_mean - mean) / stddev
    momentum = layer.number("momentum", 0.99)
    update_moving_average("moving_mean", mean, momentum)
    if not layer.flag("renorm"):
        # For ranks 4 and 5, Keras 2 uses a fused kernel, which applies Bessel's correction to the variance.
        is_fused = layer.flag("unbiased_variance") and x.rank in (4, 5) and axes in ((1,), (x.rank - 1,))
        if is_fused:
            variance = variance * (sample_count / max(sample_count - 1, 1))
        update_moving_average("moving_variance", variance, momentum)
        return centered, scale, shift
    moving_stddev = update_moving_average("moving_stddev", stddev, momentum)
    layer.update_weight("moving_variance", g.relu(moving_stddev**2 - epsilon))
    update_moving_average("renorm_mean", mean, layer.number("renorm_momentum", 0.99))
    update_moving_average("renorm_stddev", stddev, layer.number("renorm_momentum", 0.99))
    bounds = ConfigReader(layer.get("renorm_clipping", {}), f"{layer.error_context}, renorm_clipping")
    renorm_stddev = g.maximum(g.reshape(statistics["renorm_stddev"], mean.shape), math.sqrt(epsilon))
    ratio = g.clip(stddev / renorm_stddev, bounds.number("rmin", -math.inf), bounds.number("rmax", math.inf))
    max_offset = bounds.number("dmax", math.inf)
    offset = g.clip((mean - g.reshape(statistics["renorm_mean"], mean.shape)) / renorm_stddev, -max_offset, max_offset)
    return centered, scale * g.stop_gradient(ratio), shift * g.stop_gradient(ratio) + g.stop_gradient(offset)


@layer("LayerNormalization", keeps_mask=True, ignores=("scale", "center"))
def layer_normalization(layer: Layer, x: Value) -> Value:
    axes = sorted(layer.axes("axis", x.rank, -1))
    epsilon = layer.number("epsilon", 1e-3, low=0)
    shape = tuple(x.shape[axis] for axis in axes)
    broadcast_shape = _get_broadcast_shape(x, axes)
    if not layer.flag("rms_scaling"):
        return apply_affine(_standardize_axes(x, axes, epsilon), *_get_gamma_and_beta(layer, shape, broadcast_shape))
    # Despite the name rms_scaling, Keras divides by the standard deviation.
    variance = g.reduce_mean((x - g.reduce_mean(x, axes, keep_dims=True)) ** 2, axes, keep_dims=True)
    return x / g.sqrt(variance + epsilon) * g.reshape(layer.weight("gamma", shape, initializer="ones"), broadcast_shape)


@layer("RMSNormalization")
def rms_normalization(layer: Layer, x: Value) -> Value:
    axes = sorted(layer.axes("axis", x.rank, -1))
    scale = layer.weight("scale", [x.shape[axis] for axis in axes], initializer="ones")
    return x / g.sqrt(g.reduce_mean(x * x, axes, keep_dims=True) + layer.number("epsilon", 1e-6, low=0)) * scale


@layer("GroupNormalization", keeps_mask=True)
def group_normalization(layer: Layer, x: Value) -> Value:
    axis = layer.axis("axis", x.rank, -1)
    group_count = layer.integer("groups", 32, low=-1)
    channel_count = x.shape[axis]
    group_count = channel_count if group_count == -1 else group_count
    if not axis or not group_count or channel_count % group_count:
        layer.raise_invalid_value("groups", f"a divisor of the {channel_count} channels on a non-batch axis, or -1")
    if layer.mask is not None and layer.mask.rank == x.rank:
        layer.raise_unsupported("a per-element mask")
    grouped = g.reshape(x, (*x.shape[:axis], group_count, channel_count // group_count, *x.shape[axis + 1 :]))
    group_axes = [other for other in range(1, grouped.rank) if other != axis]
    y = g.reshape(_standardize_axes(grouped, group_axes, layer.number("epsilon", 1e-3, low=0)), x.shape)
    return apply_affine(y, *_get_gamma_and_beta(layer, (channel_count,), _get_broadcast_shape(x, [axis])))


@layer("UnitNormalization", keeps_mask=True)
def unit_normalization(layer: Layer, x: Value) -> Value:
    return l2_normalize(x, layer.axes("axis", x.rank, -1), read_min_squared_norm(layer))


@layer("SpectralNormalization")
def spectral_normalization(layer: Layer, x: Value) -> Value:
    """Divide the stored kernel by its largest singular value before each training step.

    Inference uses the stored kernel unchanged.
    """
    wrapped = layer.get_child_spec("layer")
    iteration_count = layer.integer("power_iterations", 1, high=MAX_POWER_ITERATIONS)
    min_squared_norm = read_min_squared_norm(layer)
    name = "embeddings" if wrapped.class_name == "Embedding" else "kernel"
    if layer.lowered.weight_specs is not None:
        layer.call_sublayer(wrapped, x)
        shape = layer.lowered.weight_specs[wrapped][name].shape
    else:
        shape = wrapped.weights[name].array.shape
    initializer = {"class_name": "TruncatedNormal", "config": {"stddev": 0.02}}
    u = layer.weight("vector_u", (1, shape[-1]), initializer=initializer, trainable=False)
    if layer.training and layer.lowered.training:
        kernel = layer.create_sublayer(wrapped).weight(name, shape)
        matrix = g.reshape(kernel, (-1, shape[-1]))
        for _ in range(iteration_count):
            v = l2_normalize(u @ g.swap_axes(matrix), (1,), min_squared_norm)
            u = l2_normalize(v @ matrix, (1,), min_squared_norm)
        spectral_norm = g.reshape(v @ matrix @ g.swap_axes(u), ())
        layer.update_weight("vector_u", u)
        layer.create_sublayer(wrapped).update_weight(name, g.where(spectral_norm > 0.0, kernel / spectral_norm, kernel))
    y: Value = layer.call_sublayer(wrapped, x)
    return layer.masked(y, None)
