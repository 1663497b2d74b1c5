"""Convolutions: standard, grouped, depthwise, separable and transposed."""

from layerserve import graph as g
from layerserve.graph import Shape, Value, Window
from layerserve.layers.activations import get_activation
from layerserve.layers.dense import LORA_KEYS, add_bias, get_lora_weight
from layerserve.layers.layer_context import Layer
from layerserve.layers.spatial import SpatialFunction, apply_channels_last, get_spatial_rank, register_spatial_layer


def read_window(layer: Layer, spatial_shape: Shape) -> Window:
    """Return the convolution window that the layer's config defines for an input of `spatial_shape`."""
    rank = len(spatial_shape)
    return Window.from_padding(
        spatial_shape,
        layer.integers("kernel_size", count=rank),
        layer.integers("strides", 1, count=rank),
        layer.integers("dilation_rate", 1, count=rank),
        layer.choice("padding", ("valid", "same", "causal") if rank == 1 else ("valid", "same"), "valid"),
    )


def _apply_convolution(layer: Layer, x: Value, convolve: SpatialFunction) -> Value:
    """Apply `convolve`, the bias and the activation to `x`."""
    # Keras 2 takes any number of batch axes.
    batch_shape = x.shape[: -get_spatial_rank(layer) - 1]
    if len(batch_shape) > 1:
        x = g.reshape(x, (-1, *x.shape[len(batch_shape) :]))
    y = apply_channels_last(layer, x, lambda layer, x: add_bias(layer, convolve(layer, x)))
    return get_activation(layer)(g.reshape(y, (*batch_shape, *y.shape[1:])))


def _convolve_standard(layer: Layer, x: Value) -> Value:
    window = read_window(layer, x.shape[1:-1])
    groups = layer.integer("groups", 1)
    kernel = get_lora_weight(layer, "kernel", (*window.size, x.shape[-1] // groups, layer.integer("filters")))
    return g.conv(x, kernel, window, groups)


def _convolve_depthwise(layer: Layer, x: Value) -> Value:
    window = read_window(layer, x.shape[1:-1])
    channel_count = x.shape[-1]
    shape = (*window.size, channel_count, layer.integer("depth_multiplier", 1))
    kernel = layer.weight("depthwise_kernel", shape, option_prefix="depthwise")
    return g.conv(x, g.reshape(kernel, (*window.size, 1, -1)), window, channel_count)


def _convolve_separable(layer: Layer, x: Value) -> Value:
    y = _convolve_depthwise(layer, x)
    unit_size = (1,) * (x.rank - 2)
    kernel = layer.weight(
        "pointwise_kernel", (*unit_size, y.shape[-1], layer.integer("filters")), option_prefix="pointwise"
    )
    return g.conv(y, kernel, Window.from_padding(y.shape[1:-1], unit_size))


def _convolve_transposed(layer: Layer, x: Value) -> Value:
    forward_window = read_window(layer, x.shape[1:-1])
    is_same = layer.choice("padding", ("valid", "same"), "valid") == "same"
    axes = list(zip(x.shape[1:-1], forward_window.strides, forward_window.dilated_size, strict=True))
    if layer.has_value("output_padding"):
        output_padding = layer.integers("output_padding", count=len(axes), low=0)
        last_extents = [
            (dilated_size % 2 if is_same else dilated_size) + padding
            for dilated_size, padding in zip(forward_window.dilated_size, output_padding, strict=True)
        ]
    else:
        last_extents = [stride if is_same else max(dilated_size, stride) for _, stride, dilated_size in axes]
    output_size = tuple(
        (size - 1) * stride + last_extent for (size, stride, _), last_extent in zip(axes, last_extents, strict=True)
    )
    kernel = layer.weight("kernel", (*forward_window.size, layer.integer("filters"), x.shape[-1]))
    return g.conv_transpose(x, kernel, read_window(layer, output_size), output_size)


@register_spatial_layer("Conv{}D", ignores=(*LORA_KEYS, "filters_first"))
def convolution(layer: Layer, x: Value) -> Value:
    return _apply_convolution(layer, x, _convolve_standard)


# Keras 2 also saves `groups` for the following layers, but never uses it.
@register_spatial_layer("DepthwiseConv{}D", ranks="12", ignores=("groups",))
def depthwise_convolution(layer: Layer, x: Value) -> Value:
    return _apply_convolution(layer, x, _convolve_depthwise)


@register_spatial_layer("SeparableConv{}D", ranks="12", ignores=("groups",))
def separable_convolution(layer: Layer, x: Value) -> Value:
    return _apply_convolution(layer, x, _convolve_separable)


@register_spatial_layer("Conv{}DTranspose", ignores=("groups",))
def transposed_convolution(layer: Layer, x: Value) -> Value:
    return _apply_convolution(layer, x, _convolve_transposed)
