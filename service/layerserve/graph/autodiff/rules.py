"""The gradient rule of every op except scan.

A rule takes the gradient `dy` of the result, the result `y` and the op's inputs, and returns one gradient per input;
omitted trailing gradients are zero. Building an unused gradient is harmless, because no graph output depends on it.
"""

import itertools
import math
from collections.abc import Callable, Sequence

import numpy as np

from layerserve import graph as g
from layerserve.errors import UnsupportedError
from layerserve.graph import Value
from layerserve.graph.autodiff.maps import ELEMENTWISE_GRADIENT_RULES
from layerserve.graph.autodiff.terms import GradientTerm, SliceGradient, sum_to_shape

# Ops that have no float input, block the gradient, or return integers.
NON_DIFFERENTIABLE_OPS = frozenset(
    {"placeholder", "constant", "parameter", "random_uniform", "stop_gradient", "argmax", "argsort"}
)


def _differentiate_map(dy: Value, y: Value, *operands: Value) -> list[Value | None]:
    gradients = ELEMENTWISE_GRADIENT_RULES[y.attrs["function"]](dy, y, *operands)
    return [None if part is None else sum_to_shape(part, x.shape) for part, x in zip(gradients, operands, strict=True)]


def _mask_clipped_gradient(dy: Value, y: Value, low: float, high: float) -> Value:
    """Return `dy` where the clipped result `y` is strictly between its bounds, and zero elsewhere."""
    if low > -math.inf:
        dy = g.where(y > low, dy, 0.0)
    return g.where(y < high, dy, 0.0) if high < math.inf else dy


def _differentiate_clip(dy: Value, y: Value, x: Value) -> list[Value]:
    # In this case, `_differentiate_pool` has already applied the mask.
    is_masked = dy.op == "pool_gradient" and dy.attrs["reducer"] == "max" and dy.inputs[0] is y
    return [dy if is_masked else _mask_clipped_gradient(dy, y, **y.attrs)]


def _differentiate_pool(dy: Value, y: Value, x: Value) -> list[Value]:
    # A maximum equals the selected input element, so the mask of a preceding clip can be applied to the smaller `dy`.
    if x.op == "clip" and y.attrs["reducer"] == "max":
        dy = _mask_clipped_gradient(dy, y, **x.attrs)
    return [g.pool_gradient(x, dy, **y.attrs)]


def _reject_host_callback(dy: Value, y: Value, *inputs: Value) -> list[Value]:
    raise UnsupportedError(f'layer "{y.layer_name}" has no gradient; freeze the layers before it to train the rest')


def _differentiate_concatenate(dy: Value, y: Value, *parts: Value) -> list[Value]:
    axis = y.attrs["axis"]
    boundaries = itertools.accumulate((part.shape[axis] for part in parts), initial=0)
    return [g.slice_axis(dy, axis, start, stop) for start, stop in itertools.pairwise(boundaries)]


def _differentiate_pad(dy: Value, y: Value, x: Value) -> list[Value]:
    axes = zip(y.shape, y.attrs["widths"], y.attrs["steps"], strict=True)
    return [g.strided_slice(dy, [range(before, size - after, step) for size, (before, after), step in axes])]


def _scatter_along_last_axis(dy: Value, ids: Value, size: int) -> Value:
    """Return the input gradient of `take_along_axis`, for an input whose last axis has `size` elements."""
    if ids.shape[-1] == 1:
        return g.where(g.equal(ids, np.arange(size, dtype=np.int32)), dy, 0.0)
    row_count = math.prod(ids.shape[:-1])
    row_offsets = np.arange(row_count, dtype=np.int32).reshape(*ids.shape[:-1], 1) * size
    return g.reshape(g.scatter_add(dy, ids + row_offsets, row_count * size), (*ids.shape[:-1], size))


def _differentiate_resample(dy: Value, y: Value, x: Value) -> list[Value]:
    """Resample `dy` with the transposed tables, which list for each input element the outputs that read it."""
    axis = y.attrs["axis"]
    source_indices = y.attrs["source_indices"]
    weights = y.attrs["weights"]
    output_indices, taps = np.nonzero(weights)
    order = np.argsort(source_indices[output_indices, taps], kind="stable")
    output_indices = output_indices[order]
    taps = taps[order]
    input_indices = source_indices[output_indices, taps]
    transposed_taps = np.arange(len(input_indices)) - np.searchsorted(input_indices, input_indices)
    table_shape = (x.shape[axis], transposed_taps.max(initial=0) + 1)
    transposed_indices = np.zeros(table_shape, np.int32)
    transposed_weights = np.zeros(table_shape, np.float32)
    transposed_indices[input_indices, transposed_taps] = output_indices
    transposed_weights[input_indices, transposed_taps] = weights[output_indices, taps]
    return [g.resample(dy, axis, transposed_indices, transposed_weights)]


def _differentiate_reduce(dy: Value, y: Value, x: Value) -> list[Value]:
    axes = y.attrs["axes"]
    match y.attrs["reducer"]:
        case "sum":
            return [g.broadcast(dy, x.shape)]
        case "prod":
            is_zero = g.cast(g.equal(x, 0.0), "float32")
            other_factors = g.reduce(x + is_zero, "prod", axes, keep_dims=True) / (x + is_zero)
            return [g.where(g.equal(g.reduce_sum(is_zero, axes, keep_dims=True), is_zero), dy * other_factors, 0.0)]
    is_extremum = g.cast(g.equal(x, y), "float32")  # ties split the gradient equally, as in TensorFlow
    return [is_extremum * (dy / g.reduce_sum(is_extremum, axes, keep_dims=True))]


def _differentiate_cumulative_reduce(dy: Value, y: Value, x: Value) -> list[Value]:
    axis = y.attrs["axis"]

    def compute_reverse_cumsum(terms: Value) -> Value:
        return g.flip(g.cumulative_reduce(g.flip(terms, axis), "sum", axis), axis)

    match y.attrs["reducer"]:
        case "sum":
            return [compute_reverse_cumsum(dy)]
        case "prod":
            is_zero = g.cast(g.equal(x, 0.0), "float32")
            is_first_zero = g.equal(is_zero * g.cumulative_reduce(is_zero, "sum", axis), 1.0)
            products_without_zero = g.cumulative_reduce(g.where(is_first_zero, 1.0, x), "prod", axis)
            return [
                g.where(
                    is_first_zero,
                    compute_reverse_cumsum(dy * products_without_zero),
                    compute_reverse_cumsum(dy * y) / (x + is_zero),
                )
            ]
    size = x.shape[axis]
    update_indices = g.where(g.move_axis(g.equal(x, y), axis, -1), np.arange(size, dtype=np.float32), 0.0)
    extremum_indices = g.cast(g.cumulative_reduce(update_indices, "max", -1), "int32")
    return [g.move_axis(_scatter_along_last_axis(g.move_axis(dy, axis, -1), extremum_indices, size), -1, axis)]


def _differentiate_layer_norm(dy: Value, y: Value, x: Value) -> list[Value]:
    def compute_mean(terms: Value) -> Value:
        return g.reduce_mean(terms, -1, keep_dims=True)

    centered = x - compute_mean(x)
    scale = 1.0 / g.sqrt(compute_mean(centered * centered) + y.attrs["epsilon"])
    return [(dy - compute_mean(dy) - y * compute_mean(dy * y)) * scale]


def reshape_to_matrix(x: Value) -> Value:
    return g.reshape(x, (math.prod(x.shape[:-1]), x.shape[-1]))


def _differentiate_matmul(dy: Value, y: Value, a: Value, b: Value) -> list[Value]:
    left_gradient = sum_to_shape(dy @ g.swap_axes(b), a.shape)
    if b.rank == 2:
        return [left_gradient, g.swap_axes(reshape_to_matrix(a)) @ reshape_to_matrix(dy)]
    return [left_gradient, sum_to_shape(g.swap_axes(a) @ dy, b.shape)]


def _differentiate_conv(dy: Value, y: Value, x: Value, kernel: Value) -> list[Value]:
    window = y.attrs["window"]
    groups = y.attrs["groups"]
    return [g.conv_transpose(dy, kernel, window, x.shape[1:-1], groups), g.conv_kernel_gradient(x, dy, window, groups)]


def _differentiate_conv_transpose(dy: Value, y: Value, x: Value, kernel: Value) -> list[Value]:
    return [g.conv(dy, kernel, **y.attrs), g.conv_kernel_gradient(dy, x, **y.attrs)]


def _differentiate_conv_kernel_gradient(dy: Value, y: Value, x: Value, gradient: Value) -> list[Value]:
    return [g.conv_transpose(gradient, dy, spatial_shape=x.shape[1:-1], **y.attrs), g.conv(x, dy, **y.attrs)]


def _differentiate_pool_gradient(dy: Value, y: Value, x: Value, gradient: Value) -> list[Value | None]:
    window = y.attrs["window"]
    if y.attrs["reducer"] == "mean":
        return [None, g.pool(dy, "mean", window)]

    def extract_patches(image: Value, fill: float) -> Value:
        padded = g.pad(image, [(0, 0), *window.pads, (0, 0)], fill)
        taps = []
        for tap in itertools.product(*map(range, window.size)):
            axes = zip(tap, window.dilations, window.strides, gradient.shape[1:-1], strict=True)
            spatial_ranges = [
                range(tap_index * dilation, tap_index * dilation + count * stride, stride)
                for tap_index, dilation, stride, count in axes
            ]
            taps.append(g.strided_slice(padded, [range(x.shape[0]), *spatial_ranges, range(x.shape[-1])]))
        return g.stack(taps, -1)

    max_indices = g.expand_dims(g.argmax(extract_patches(x, -math.inf)), -1)
    return [None, g.squeeze(g.take_along_axis(extract_patches(dy, 0.0), max_indices), -1)]


GRADIENT_RULES: dict[str, Callable[..., Sequence[GradientTerm | None]]] = {
    "map": _differentiate_map,
    "clip": _differentiate_clip,
    "host": _reject_host_callback,
    "reshape": lambda dy, y, x: [g.reshape(dy, x.shape)],
    "transpose": lambda dy, y, x: [g.transpose(dy, np.argsort(y.attrs["order"]).tolist())],
    "broadcast": lambda dy, y, x: [sum_to_shape(dy, x.shape)],
    "slice": lambda dy, y, x: [SliceGradient(y.attrs["ranges"], dy)],
    "concatenate": _differentiate_concatenate,
    "pad": _differentiate_pad,
    "gather": lambda dy, y, x, ids: [g.scatter_add(dy, ids, x.shape[y.attrs["axis"]], y.attrs["axis"])],
    "scatter_add": lambda dy, y, updates, ids: [g.gather(dy, ids, y.attrs["axis"])],
    "take_along_axis": lambda dy, y, x, ids: [_scatter_along_last_axis(dy, ids, x.shape[-1])],
    "resample": _differentiate_resample,
    "reduce": _differentiate_reduce,
    "cumulative_reduce": _differentiate_cumulative_reduce,
    "softmax": lambda dy, y, x: [y * (dy - g.reduce_sum(dy * y, -1, keep_dims=True))],
    "layer_norm": _differentiate_layer_norm,
    "matmul": _differentiate_matmul,
    "conv": _differentiate_conv,
    "conv_transpose": _differentiate_conv_transpose,
    "conv_kernel_gradient": _differentiate_conv_kernel_gradient,
    "pool": _differentiate_pool,
    "pool_gradient": _differentiate_pool_gradient,
}
