"""Emitters for depthwise convolution and its kernel gradient."""

import math

import numpy as np

from layerserve import graph as g
from layerserve.engine.emitters.pooling import emit_sliding_window, get_input_windows
from layerserve.engine.emitters.reductions import emit_axis_reduction
from layerserve.engine.memory import View, get_float32_constant, get_int32_constant
from layerserve.engine.planner import Planner
from layerserve.graph import Value
from layerserve.graph.ops.epilogue import Epilogue
from layerserve.jit.target import LANES
from layerserve.kernels import depthwise as kernels

_MIN_ROW_GROUP_WIDTH = 28  # in pixels; narrower gradients are summed per image instead of per row


def is_depthwise(x: Value) -> bool:
    """Return whether the convolution `x` has several groups, each with one input channel and one filter."""
    return bool(1 < x.attrs["groups"] == x.shape[-1] == x.inputs[0].shape[-1])


def emit_depthwise(planner: Planner, x: Value) -> None:
    window = x.attrs["window"]
    epilogue = Epilogue.from_value(x)
    out_width, channel_count = x.shape[-2:]
    windows = get_input_windows(planner, x, x.shape[1:-1])
    weights = planner.get_dense_view(x.inputs[1], aligned=True)
    bias = planner.get_dense_view(g.full((channel_count,)) if epilogue.bias is None else epilogue.bias, aligned=True)
    bounds = get_float32_constant(epilogue.low, epilogue.high)
    out = planner.bind_output(x)
    variant = window.size[-1], window.strides[-1]
    fills_tile = out_width >= kernels.OUTPUT_TILE_WIDTH and channel_count >= LANES
    if variant not in kernels.VARIANTS or window.dilations[-1] != 1 or not fills_tile:
        emit_sliding_window(planner, "weighted", windows, out, weights, bias, bounds)
        return
    spatial_rank = x.rank - 2
    row_count = math.prod(x.shape[:-2])
    filter_row_offsets = windows.get_offset_table(spatial_rank + 1, -2)
    planner.emit_parallel_for(
        kernels.get_depthwise_kernel(*variant),
        row_count,
        windows.size / LANES,
        multiply_adds=windows.size,
        x=windows,
        x_row_offsets=windows.get_offset_table(0, spatial_rank),
        x_pixel_stride=windows.strides[-2],
        filter_row_offsets=filter_row_offsets,
        filter_row_count=filter_row_offsets.size,
        weights=weights,
        bias=bias,
        bounds=bounds,
        out=out,
        out_row_offsets=out.get_offset_table(0, spatial_rank),
        out_pixel_stride=out.strides[-2],
        row_count=row_count,
        out_width=out_width,
        channel_count=channel_count,
    )


def emit_depthwise_kernel_gradient(planner: Planner, x: Value) -> None:
    """Run the sliding window kernel with taps and pixels swapped on each row or image, and sum the partial results."""
    spatial_rank = x.rank - 2
    channel_count = x.shape[-1]
    gradient = planner.get_dense_view(x.inputs[1])
    windows = get_input_windows(planner, x, gradient.shape[1:-1])
    group_rank = spatial_rank if gradient.shape[-2] >= _MIN_ROW_GROUP_WIDTH else 1
    group_count = math.prod(gradient.shape[:group_rank])
    partial_sums = View.create_temporary((group_count, *x.attrs["window"].size, channel_count))
    tap_axes = range(spatial_rank + 1, 2 * spatial_rank + 1)
    pixel_axes = range(group_rank, spatial_rank + 1)
    group_offsets = (
        windows.compute_offsets(0, group_rank),
        gradient.compute_offsets(0, group_rank),
        partial_sums.compute_offsets(0, 1),
    )
    emit_sliding_window(
        planner,
        "weighted",
        windows.select_axes([*tap_axes, *pixel_axes, -1]),
        partial_sums.select_axes(range(1, spatial_rank + 2)),
        weights=gradient,
        bias=planner.get_dense_view(g.full((channel_count,))),
        groups=get_int32_constant(np.stack(group_offsets, 1)),
    )
    emit_axis_reduction(planner, "sum", partial_sums, planner.bind_output(x, dense=True), group_count, x.size)
