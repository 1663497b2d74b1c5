"""Emitters for pooling and its gradient, and the sliding window views that convolutions share."""

import math
from functools import reduce

import numpy as np

from layerserve import graph as g
from layerserve.engine.emitters.movement import Padding, emit_fill, get_padded_input
from layerserve.engine.memory import View, get_float32_constant, get_int32_constant
from layerserve.engine.planner import Planner, register_emitter
from layerserve.graph import Shape, Value, Window
from layerserve.jit.target import LANES
from layerserve.kernels import pooling as kernels

_SINGLE_GROUP = get_int32_constant([0] * kernels.GROUP_FIELD_COUNT)
_INFINITE_BOUNDS = get_float32_constant(-math.inf, math.inf)
_UNUSED_POINTER = _INFINITE_BOUNDS  # for an argument that the kernel variant does not read


def get_window_padding(x: Value) -> Padding:
    """Return the padding of the window op `x` on every axis of its input."""
    return [(0, 0), *x.attrs["window"].pads, (0, 0)]


def _create_window_view(images: View, window: Window, output_size: Shape) -> View:
    """View the padded `images` as [batch, *output_size, *window.size, channels]."""
    batch_stride, *spatial_strides, channel_stride = images.strides
    window_strides = [stride * step for stride, step in zip(spatial_strides, window.strides, strict=True)]
    tap_strides = [stride * step for stride, step in zip(spatial_strides, window.dilations, strict=True)]
    shape = (images.shape[0], *output_size, *window.size, images.shape[-1])
    return View(images.buffer, images.offset, shape, (batch_stride, *window_strides, *tap_strides, channel_stride))


def get_input_windows(planner: Planner, x: Value, output_size: Shape, fill_value: float = 0.0) -> View:
    """Pad the first input of the window op `x`, and view it as [batch, *output_size, *window size, channels]."""
    images = get_padded_input(planner, x, get_window_padding(x), fill_value)
    return _create_window_view(images, x.attrs["window"], output_size)


def emit_sliding_window(
    planner: Planner,
    mode: str,
    windows: View,
    out: View,
    weights: View,
    bias: View = _UNUSED_POINTER,
    bounds: View = _INFINITE_BOUNDS,
    groups: View = _SINGLE_GROUP,
) -> None:
    """Reduce `windows` [*pixels, *taps, channels] to `out` [*pixels, channels], once for each row of `groups`."""
    pixel_rank = len(out.shape) - 1
    channel_count = out.shape[-1]
    pixel_count = out.size // channel_count
    group_count = groups.size // kernels.GROUP_FIELD_COUNT
    tap_offsets = windows.get_offset_table(pixel_rank)
    cycles = group_count * pixel_count * math.ceil(channel_count / LANES) * (3 + tap_offsets.size)
    task_count = planner.choose_task_count(cycles, pixel_count) if group_count == 1 else 1
    pixels_per_task = math.ceil(pixel_count / task_count / kernels.PIXELS_PER_TILE) * kernels.PIXELS_PER_TILE
    tasks_per_group = math.ceil(pixel_count / pixels_per_task)
    planner.emit_step(
        kernels.get_sliding_window_kernel(mode, channel_count < LANES),
        cycles,
        task_count=group_count * tasks_per_group,
        multiply_adds=group_count * windows.size if mode == "weighted" else 0,
        x=windows,
        x_pixel_offsets=windows.get_offset_table(0, pixel_rank),
        tap_offsets=tap_offsets,
        tap_count=tap_offsets.size,
        weights=weights,
        bias=bias,
        bounds=bounds,
        out=out,
        out_pixel_offsets=out.get_offset_table(),
        pixel_count=pixel_count,
        pixels_per_task=pixels_per_task,
        channel_count=channel_count,
        tasks_per_group=tasks_per_group,
        groups=groups,
    )


def _compute_mean_factors(input_shape: Shape, window: Window) -> View:
    """Return one over the count of non-padding elements in each window, with the last value repeated for a tile."""
    counts_per_axis = []
    for axis, output_size in enumerate(window.compute_output_size(input_shape[1:-1])):
        window_starts = np.arange(output_size) * window.strides[axis] - window.pads[axis][0]
        indices = window_starts[:, None] + np.arange(window.size[axis]) * window.dilations[axis]
        counts_per_axis.append(((indices >= 0) & (indices < input_shape[axis + 1])).sum(1))
    with np.errstate(divide="ignore"):
        factors = np.tile(1 / reduce(np.multiply.outer, counts_per_axis).ravel(), input_shape[0])
    return View.from_array(np.pad(factors, (0, kernels.PIXELS_PER_TILE), "edge").astype(np.float32))


def emit_pool(planner: Planner, x: Value) -> None:
    mode = x.attrs["reducer"]
    windows = get_input_windows(planner, x, x.shape[1:-1], -math.inf if mode == "max" else 0.0)
    mean_factors = _compute_mean_factors(x.inputs[0].shape, x.attrs["window"]) if mode == "mean" else _UNUSED_POINTER
    emit_sliding_window(planner, mode, windows, planner.bind_output(x), mean_factors)


@register_emitter("pool_gradient")
def _emit_pool_gradient(planner: Planner, x: Value) -> None:
    """Accumulate the gradient in a padded array, and bind `x` to its interior."""
    images, gradient = x.inputs
    mode = x.attrs["reducer"]
    window = x.attrs["window"]
    padding = get_window_padding(x)
    padded_images = g.pad(images, padding, -math.inf)
    out = View.create_temporary(padded_images.shape)
    images_view = planner.get_dense_view(padded_images) if mode == "max" else out  # the mean does not read it
    gradient_view = planner.get_dense_view(gradient)
    emit_fill(planner, out, 0.0)
    windows = _create_window_view(out, window, gradient.shape[1:-1])
    pixel_rank = x.rank - 1
    planner.emit_step(
        kernels.get_pool_gradient_kernel(mode),
        4 * windows.size / LANES,
        task_count=x.shape[0],
        x=images_view,
        gradient=gradient_view,
        out=out,
        x_pixel_offsets=windows.get_offset_table(0, pixel_rank),
        tap_offsets=windows.get_offset_table(pixel_rank),
        tap_count=math.prod(window.size),
        mean_factors=_compute_mean_factors(x.shape, window) if mode == "mean" else _UNUSED_POINTER,
        pixels_per_task=math.prod(gradient.shape[1:-1]),
        channel_count=x.shape[-1],
    )
    interior = [range(before, before + size) for size, (before, _) in zip(x.shape, padding, strict=True)]
    planner.views[x] = out.slice_axes(interior)
