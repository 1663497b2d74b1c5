"""The cost model, weight packing and emitter for Winograd convolutions.

A scheme assigns a `WinogradTransform` to each spatial axis; all but one or two are the identity. Taps beyond those of
the transform, and all taps along the other axes, are split into segments that are summed like extra input channels.
This covers 3D convolutions, long filters and dilation.
"""

import itertools
import math
from functools import lru_cache, reduce
from typing import TypeAlias

import numpy as np

from layerserve import graph as g
from layerserve.engine.emitters.gemm import (
    SPARSE_TIME_RATIO,
    build_epilogue_arguments,
    can_skip_zeros,
    choose_dense_vector_count,
    get_addend_view,
    split_range,
)
from layerserve.engine.emitters.movement import Padding, get_padded_input
from layerserve.engine.memory import ITEM_BYTES, View, get_int32_constant
from layerserve.engine.planner import Planner
from layerserve.graph import Shape, Value, Window
from layerserve.graph.ops.epilogue import Epilogue
from layerserve.jit.target import CACHE_LINE_ITEMS, L2_BYTES, LANES
from layerserve.kernels import winograd as kernels
from layerserve.kernels.winograd import IDENTITY_TRANSFORM, SHORT_TILE_HEIGHT, TILE_HEIGHT, WinogradTransform
from layerserve.spec import Array

Scheme: TypeAlias = tuple[WinogradTransform, ...]
_LARGE_WEIGHTS_BYTES = 12 * 2**20  # the transform enlarges weights up to four times, so larger ones get a cost penalty


def choose_scheme(x: Value) -> Scheme | None:
    """Return the fastest scheme for the convolution `x`, or None if the direct convolution is fast enough.

    With constant weights the costs are those of one image, so that the choice never depends on the batch size.
    """
    weights = x.inputs[1]
    window = x.attrs["window"]
    channel_count, filter_count = weights.shape[-2:]
    if x.attrs["groups"] > 1 or min(channel_count, filter_count) < LANES or max(window.size) < 3:
        return None
    batch_size = None if weights.is_constant else x.shape[0]
    return _find_cheapest_scheme(window, x.shape[1:-1], channel_count, filter_count, batch_size, can_skip_zeros(x))


@lru_cache(maxsize=1024)
def _find_cheapest_scheme(
    window: Window, output_size: Shape, channel_count: int, filter_count: int, batch_size: int | None, is_sparse: bool
) -> Scheme | None:
    """Apply the cost model. `batch_size` is None for constant weights, which are transformed only once."""

    def estimate_cycles(scheme: Scheme | None) -> float:
        if scheme is None:
            transforms = (IDENTITY_TRANSFORM,) * len(output_size)
            panel_width = choose_dense_vector_count(filter_count) * LANES
            segment_depth = channel_count
        else:
            transforms = scheme
            panel_width = _choose_vector_count(filter_count) * LANES
            segment_depth = math.ceil(channel_count / LANES) * LANES
        patch_count = (batch_size or 1) * math.prod(map(len, _compute_patch_starts(window, output_size, transforms)))
        point_count = math.prod(transform.point_count for transform in transforms)
        depth = math.prod(_count_segments(window, transforms)) * segment_depth
        weight_count = point_count * depth * math.ceil(filter_count / panel_width) * panel_width

        compute_cycles = max(patch_count, 4) * weight_count / (2 * LANES) * (1.3 if panel_width == LANES else 1)
        if scheme is not None:
            weight_transform_cycles = 2 * weight_count if batch_size else 0
            patch_transform_cycles = patch_count * point_count * (3.5 * depth + 4 * filter_count) / LANES
            compute_cycles += patch_transform_cycles + weight_transform_cycles
        elif is_sparse:
            compute_cycles *= SPARSE_TIME_RATIO
        weight_bytes = ITEM_BYTES * weight_count
        bytes_per_cycle = 20 if weight_bytes < 2 * L2_BYTES else 6  # from cache or from main memory
        memory_cycles = weight_bytes / bytes_per_cycle
        penalty = 1.2 if scheme is not None and weight_bytes > _LARGE_WEIGHTS_BYTES else 1
        return penalty * (max(compute_cycles, memory_cycles) + 0.3 * min(compute_cycles, memory_cycles))

    best_scheme = min(_list_schemes(window), key=estimate_cycles, default=None)
    return best_scheme if estimate_cycles(best_scheme) < 0.9 * estimate_cycles(None) else None


def _list_schemes(window: Window) -> list[Scheme]:
    eligible_axes = [axis for axis, stride in enumerate(window.strides) if stride == 1 and window.size[axis] > 2]
    schemes = []
    for vertical, horizontal in kernels.TRANSFORM_PAIRS:
        for axes in itertools.combinations(eligible_axes[::-1], 1 if vertical == IDENTITY_TRANSFORM else 2):
            transforms = dict(zip(axes, (horizontal, vertical), strict=False))
            schemes.append(tuple(transforms.get(axis, IDENTITY_TRANSFORM) for axis in range(len(window.size))))
    return schemes


def _choose_vector_count(filter_count: int) -> int:
    """Return the panel width in vectors that needs the least padding. Ties go to the wider panel."""
    return min(kernels.VECTOR_COUNTS[::-1], key=lambda count: math.ceil(filter_count / (count * LANES)) * count)


def _count_segments(window: Window, scheme: Scheme) -> list[int]:
    return [math.ceil(size / transform.tap_count) for size, transform in zip(window.size, scheme, strict=True)]


def _compute_patch_starts(window: Window, output_size: Shape, scheme: Scheme) -> list[Array]:
    """Return the first output index of every patch along each axis. A patch's outputs are one dilation apart."""
    patch_starts = []
    for size, dilation, transform in zip(output_size, window.dilations, scheme, strict=True):
        indices = np.arange(size)
        patch_starts.append(indices[indices // dilation % transform.output_count == 0])
    return patch_starts


def compute_padding(x: Value, scheme: Scheme) -> Padding:
    """Return the input padding of the convolution `x`, extended at the end so that the last patch is complete."""
    window = x.attrs["window"]
    patch_starts = _compute_patch_starts(window, x.shape[1:-1], scheme)
    segment_counts = _count_segments(window, scheme)
    padding = []
    for axis, transform in enumerate(scheme):
        tap_count = segment_counts[axis] * transform.tap_count
        patch_extent = (tap_count + transform.output_count - 2) * window.dilations[axis] + 1
        padded_size = int(patch_starts[axis][-1]) * window.strides[axis] + patch_extent
        before, _ = window.pads[axis]
        padding.append((before, max(padded_size - before - x.inputs[0].shape[axis + 1], 0)))
    return [(0, 0), *padding, (0, 0)]


def _compute_vector_starts(item_count: int) -> list[int]:
    """Cover `item_count` items with vectors. The last overlaps its predecessor, so no load or store needs a mask."""
    return [min(start, item_count - LANES) for start in range(0, item_count, LANES)]


def _pack_weights(weights: Value, window: Window, scheme: Scheme, panel_width: int) -> Value:
    """Transform `weights` [*window.size, channels, filters] to [panels, points, depth * panel_width]."""
    channel_count, filter_count = weights.shape[-2:]
    spatial_rank = len(scheme)
    segments = list(zip(_count_segments(window, scheme), [transform.tap_count for transform in scheme], strict=True))
    if overlap := -channel_count % LANES:  # channels that two vectors cover get zero weights in the second
        tail_start = channel_count - LANES + overlap
        tail = g.pad(weights[..., tail_start:, :], [(0, 0)] * spatial_rank + [(overlap, 0), (0, 0)])
        weights = g.concatenate([weights[..., :tail_start, :], tail], -2)
    if filter_count % LANES:
        weights = g.concatenate([weights[..., : filter_count // LANES * LANES], weights[..., -LANES:]], -1)
    tap_padding = [(0, count * length - size) for (count, length), size in zip(segments, window.size, strict=True)]
    weights = g.pad(weights, [*tap_padding, (0, 0), (0, -weights.shape[-1] % panel_width)])
    weights = g.reshape(weights, (*itertools.chain(*segments), weights.shape[-2], -1, panel_width))
    # The axes become [panels, *taps, *segments, channels, panel_width].
    weights = g.transpose(weights, [-2, *range(1, 2 * spatial_rank, 2), *range(0, 2 * spatial_rank, 2), -3, -1])
    # The kernel numbers its points with the first axis varying fastest.
    matrices: list[Array] = [transform.build_filter_matrix() for transform in scheme]
    matrix = reduce(np.kron, matrices).reshape(*[transform.point_count for transform in scheme], -1)
    matrix = matrix.transpose(*range(spatial_rank)[::-1], spatial_rank).reshape(-1, matrix.shape[-1])
    return g.matmul(matrix, g.reshape(weights, (weights.shape[0], matrix.shape[1], -1)))


def _compute_mean_squares(weights: Value, segment_count: int) -> Value:
    """Return the mean square of each channel's `weights`, laid out like the channel vectors of all segments."""
    channel_count, filter_count = weights.shape[-2:]
    taps = g.reshape(weights, (-1, channel_count, filter_count))
    mean_squares = g.reduce_mean(taps * taps, (0, 2))
    if channel_count % LANES:
        mean_squares = g.concatenate([mean_squares[: channel_count // LANES * LANES], mean_squares[-LANES:]], 0)
    return g.broadcast(mean_squares, (segment_count, mean_squares.size))


def _compute_tap_offsets(images: View, window: Window) -> Array:
    tap_indices = [np.arange(size) * dilation for size, dilation in zip(window.size, window.dilations, strict=True)]
    return _compute_grid_offsets(images._replace(shape=(1,)), tap_indices)


def _compute_grid_offsets(view: View, spatial_indices: list[Array]) -> Array:
    """Return the offsets in `view` [batch, *spatial, channels] of the grid of `spatial_indices` in every image."""
    axes = zip([np.arange(view.shape[0]), *spatial_indices], view.strides, strict=False)
    return np.ravel(reduce(np.add.outer, [indices * stride for indices, stride in axes]))


def _compute_channel_offsets(images: View, window: Window, scheme: Scheme) -> Array:
    """Return the offset from the start of a patch of every vector of channels in every segment."""
    axes = zip(_count_segments(window, scheme), scheme, window.dilations, strict=True)
    segment_starts = [np.arange(count) * transform.tap_count * dilation for count, transform, dilation in axes]
    segment_offsets = _compute_grid_offsets(images._replace(shape=(1,)), segment_starts)
    return np.add.outer(segment_offsets, _compute_vector_starts(images.shape[-1])).ravel()


def _partition_work(
    planner: Planner, cycles: float, patch_count: int, patch_size: int, weights: View
) -> tuple[list[tuple[int, ...]], int]:
    """Return the rows of the kernel's `tasks` table, and the patch count of a block."""
    # A block's transformed inputs should stay in L2, but weights from a slower cache level need more reuse.
    if weights.nbytes < L2_BYTES / 2:
        min_block_size = 12
    elif weights.nbytes < 8 * L2_BYTES:
        min_block_size = 24
    else:
        min_block_size = 48
    patches_in_cache = L2_BYTES // 4 // (ITEM_BYTES * patch_size) // TILE_HEIGHT * TILE_HEIGHT
    target_block_size = max(min_block_size, min(patches_in_cache, 48))

    panel_count = weights.shape[0]
    thread_count = planner.thread_count
    task_count = planner.choose_task_count(cycles, math.ceil(patch_count / TILE_HEIGHT) * panel_count)
    patch_parts = min(task_count, max(round(patch_count / min_block_size), 1))
    if patch_parts > thread_count:
        patch_parts -= patch_parts % thread_count
    # Each range of panels repeats the input transform, so panels are split only to occupy idle threads. More
    # tasks than threads would need a second round.
    panel_parts = min(math.ceil(task_count / patch_parts), max(thread_count // patch_parts, 1), panel_count)
    patch_ranges = split_range(patch_count, patch_parts, TILE_HEIGHT)
    ranges = itertools.product(patch_ranges, split_range(panel_count, panel_parts))
    tasks: list[tuple[int, ...]] = [(*patches, *panels) for patches, panels in ranges]

    max_task_size = max(end - start for start, end in patch_ranges)
    block_count = max(round(max_task_size / target_block_size), 1)
    block_size = math.ceil(max_task_size / block_count / TILE_HEIGHT) * TILE_HEIGHT
    return tasks, min(block_size, max_task_size, kernels.MAX_PATCHES_PER_BLOCK)


def emit_winograd(planner: Planner, x: Value, scheme: Scheme, pool: Value | None) -> None:
    """Emit the convolution `x`. If `pool` is given, store that 2x2 max pooling of `x` instead of `x`."""
    window = x.attrs["window"]
    epilogue = Epilogue.from_value(x)
    channel_count, filter_count = x.inputs[1].shape[-2:]
    transformed_axes = [axis for axis, transform in enumerate(scheme) if transform != IDENTITY_TRANSFORM]
    vertical_axis = transformed_axes[0]
    horizontal_axis = transformed_axes[-1]
    vertical = scheme[vertical_axis] if len(transformed_axes) > 1 else IDENTITY_TRANSFORM
    horizontal = scheme[horizontal_axis]
    point_count = vertical.point_count * horizontal.point_count
    vector_count = _choose_vector_count(filter_count)
    panel_width = vector_count * LANES

    images = get_padded_input(planner, x, compute_padding(x, scheme))
    weights = planner.get_dense_view(_pack_weights(x.inputs[1], window, scheme, panel_width), aligned=True)
    direct_weights = planner.get_dense_view(x.inputs[1])
    mean_squares = planner.get_dense_view(
        _compute_mean_squares(x.inputs[1], math.prod(_count_segments(window, scheme)))
    )
    bias = planner.get_dense_view(g.full((filter_count,)) if epilogue.bias is None else epilogue.bias)
    addend = get_addend_view(planner, x)
    out = planner.bind_output(x if pool is None else pool)
    if addend is None:
        addend = out  # a valid pointer that the kernel does not read
    pool_size = 1 if pool is None else 2
    patch_starts = _compute_patch_starts(window, x.shape[1:-1], scheme)

    def compute_stride(view: View, axis: int) -> int:
        """Return the stride in `view` between adjacent elements of a patch along the spatial `axis`."""
        return view.strides[axis + 1] * int(window.dilations[axis])

    def compute_patch_sizes(axis: int, transform: WinogradTransform) -> Array:
        """Return, for every patch, how many of its results along the spatial `axis` are inside the output."""
        remaining_counts = -((patch_starts[axis] - x.shape[axis + 1]) // window.dilations[axis])
        sizes = np.minimum(remaining_counts, transform.output_count) // pool_size
        shape = [-1 if other_axis == axis else 1 for other_axis in range(len(scheme))]
        return np.broadcast_to(sizes.reshape(shape), (x.shape[0], *map(len, patch_starts))).ravel()

    input_starts = [starts * stride for starts, stride in zip(patch_starts, window.strides, strict=True)]
    patch_fields = (
        _compute_grid_offsets(images, input_starts),
        _compute_grid_offsets(out, [starts // pool_size for starts in patch_starts]),
        _compute_grid_offsets(addend, patch_starts),
        compute_patch_sizes(vertical_axis, vertical),
        compute_patch_sizes(horizontal_axis, horizontal),
    )
    patches = np.stack(patch_fields, 1)
    channel_offsets = _compute_channel_offsets(images, window, scheme)
    depth = len(channel_offsets)

    panel_count = weights.shape[0]
    cycles = len(patches) * point_count * (depth * (panel_count * panel_width / 2 + 3) + 3 * panel_count * vector_count)
    tasks, patches_per_block = _partition_work(planner, cycles, len(patches), point_count * depth * LANES, weights)
    # An odd number of cache lines between points maps them to different cache sets.
    line_count = math.ceil((patches_per_block + SHORT_TILE_HEIGHT) * depth * LANES / CACHE_LINE_ITEMS) | 1
    input_point_stride = line_count * CACHE_LINE_ITEMS
    prefetch_stride = 0
    if weights.nbytes > L2_BYTES * 0.75:
        prefetch_stride = math.ceil(2 * CACHE_LINE_ITEMS / math.ceil(patches_per_block / TILE_HEIGHT))
    point_scratch_size = input_point_stride + kernels.compute_product_stride(vector_count) + LANES
    planner.emit_step(
        kernels.get_winograd_kernel(vertical, horizontal, vector_count),
        cycles,
        task_count=len(tasks),
        scratch=point_count * point_scratch_size + patches_per_block * LANES,
        multiply_adds=x.size * channel_count * math.prod(window.size),
        x=images,
        x_row_stride=compute_stride(images, vertical_axis),
        x_pixel_stride=compute_stride(images, horizontal_axis),
        channel_offsets=get_int32_constant(channel_offsets),
        depth=depth,
        weights=weights,
        bias=bias,
        column_offsets=get_int32_constant(_compute_vector_starts(filter_count) + [-1] * vector_count),
        addend=addend,
        addend_row_stride=compute_stride(addend, vertical_axis),
        addend_pixel_stride=compute_stride(addend, horizontal_axis),
        **build_epilogue_arguments(epilogue),
        is_pooled=pool is not None,
        out=out,
        out_row_stride=compute_stride(out, vertical_axis),
        out_pixel_stride=compute_stride(out, horizontal_axis),
        patches=get_int32_constant(patches),
        tasks=get_int32_constant(tasks),
        patches_per_block=patches_per_block,
        input_point_stride=input_point_stride,
        prefetch_stride=prefetch_stride,
        mean_squares=mean_squares,
        direct_weights=direct_weights,
        tap_offsets=get_int32_constant(_compute_tap_offsets(images, window)),
        tap_count=math.prod(window.size),
        channel_count=channel_count,
        filter_count=filter_count,
    )
