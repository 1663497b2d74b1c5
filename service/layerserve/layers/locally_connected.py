"""Keras 2's locally connected layers: convolutions with a separate kernel at every position.

Each value of `implementation` stores the kernel in a different layout.
"""

import itertools
import math

from layerserve import graph as g
from layerserve.graph import Shape, Value, Window
from layerserve.layers.activations import get_activation
from layerserve.layers.convolutions import read_window
from layerserve.layers.layer_context import Layer
from layerserve.layers.spatial import apply_channels_last, is_channels_first, register_spatial_layer

MAX_TAPS = 4096


@register_spatial_layer("LocallyConnected{}D", ranks="12")
def locally_connected(layer: Layer, x: Value) -> Value:
    y = apply_channels_last(layer, x, _apply_local_kernels)
    if layer.flag("use_bias", True):
        shape = (*y.shape[2:], y.shape[1]) if is_channels_first(layer) else y.shape[1:]
        # With channels_first, Keras reshapes the bias instead of transposing it. Trained weights depend on that.
        y = y + g.reshape(layer.weight("bias", shape, initializer="zeros"), y.shape[1:])
    return get_activation(layer)(y)


def _apply_local_kernels(layer: Layer, x: Value) -> Value:
    window = read_window(layer, x.shape[1:-1])
    filters = layer.integer("filters")
    output_size = window.compute_output_size(x.shape[1:-1])
    implementation = layer.integer("implementation", 1, high=3)
    if implementation == 2:
        return _apply_masked_dense_kernel(layer, x, window, output_size, filters)
    if layer.text("padding", "valid") != "valid" or math.prod(window.size) > MAX_TAPS:
        layer.raise_unsupported(
            f"implementation {implementation} with padding, or with more than {MAX_TAPS} filter taps,"
        )
    patches = _extract_patches(x, window, output_size)
    if is_channels_first(layer):
        patches = g.swap_axes(patches)
    position_count = math.prod(output_size)
    patch_size = math.prod(patches.shape[-2:])
    if implementation == 1:
        kernel = layer.weight("kernel", (position_count, patch_size, filters))
    else:
        flat_kernel = layer.weight("kernel", (position_count * patch_size * filters,))
        if is_channels_first(layer):
            kernel = g.move_axis(g.reshape(flat_kernel, (filters, position_count, patch_size)), 0, -1)
        else:
            kernel = g.swap_axes(g.reshape(flat_kernel, (position_count, filters, patch_size)))
    y = g.einsum("bpw,pwf->bpf", g.reshape(patches, (x.shape[0], position_count, patch_size)), kernel)
    return g.reshape(y, (x.shape[0], *output_size, filters))


def _extract_patches(x: Value, window: Window, output_size: Shape) -> Value:
    """Return the input patches, with shape [batch, *output_size, taps, channels]."""
    tap_slices = [
        [slice(tap, tap + (count - 1) * stride + 1, stride) for tap in range(size)]
        for size, stride, count in zip(window.size, window.strides, output_size, strict=True)
    ]
    return g.stack([x[:, *tap] for tap in itertools.product(*tap_slices)], -2)


def _apply_masked_dense_kernel(layer: Layer, x: Value, window: Window, output_size: Shape, filters: int) -> Value:
    """Apply a dense matrix from all input to all output elements, with zeros outside the windows."""
    rank = len(output_size)
    if is_channels_first(layer):
        kernel = layer.weight("kernel", (x.shape[-1], *x.shape[1:-1], filters, *output_size))
        kernel = g.move_axis(g.move_axis(kernel, rank + 1, -1), 0, rank)
    else:
        kernel = layer.weight("kernel", (*x.shape[1:], *output_size, filters))
    for axis, (size, stride) in enumerate(zip(window.size, window.strides, strict=True)):
        padding = size // 2 if layer.get("padding") == "same" else 0
        starts = layer.build_positions(output_size[axis]) * stride - padding
        offsets = layer.build_positions(x.shape[axis + 1])[:, None] - starts
        other_axes = [other for other in range(kernel.rank) if other not in (axis, rank + 1 + axis)]
        kernel = g.where(g.expand_dims((offsets >= 0) & (offsets < size), other_axes), kernel, 0.0)
    y = g.reshape(x, (x.shape[0], -1)) @ g.reshape(kernel, (math.prod(x.shape[1:]), -1))
    return g.reshape(y, (x.shape[0], *output_size, filters))
