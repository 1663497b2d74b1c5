"""Per-channel sliding windows of any shape: pooling, its gradient, and weighted sums. Inputs must be padded already."""

import math

from layerserve.jit.compiler import KernelFunction, kernel_template
from layerserve.jit.simd import FloatPointer, Int32Pointer, Vector, jit_intrinsic, prevent_unrolling, splat
from layerserve.jit.target import LANES
from layerserve.kernels.tiles import Pointers, TileRow, get_row_pointers, load_vector, store_clamped_vectors
from layerserve.kernels.vector_math import maximum

PIXELS_PER_TILE = 4
# A row of the `groups` table: the offset of each operand.
_X_OFFSET, _WEIGHTS_OFFSET, _OUT_OFFSET, GROUP_FIELD_COUNT = range(4)


@kernel_template(
    "sliding_window", ((mode, is_narrow) for mode in ("max", "mean", "weighted") for is_narrow in (False, True))
)
def get_sliding_window_kernel(mode: str, is_narrow: bool) -> KernelFunction:
    """Return the kernel that reduces each window by `mode`. `is_narrow` selects masks for fewer channels than lanes."""
    tile_pixels = tuple(range(PIXELS_PER_TILE))

    @jit_intrinsic
    def initialize_results(bias: FloatPointer, channel_count: int) -> TileRow:
        if mode == "weighted":
            return (bias.load_vector(channel_count if is_narrow else None),) * PIXELS_PER_TILE
        return (splat(-math.inf if mode == "max" else 0.0),) * PIXELS_PER_TILE

    @jit_intrinsic
    def accumulate_tap(
        results: TileRow, sources: Pointers, offset: int, weights: FloatPointer, channel_count: int
    ) -> TileRow:
        item_count = channel_count if is_narrow else None
        pairs = zip([(source + offset).load_vector(item_count) for source in sources], results, strict=True)
        if mode == "weighted":
            weight = weights.load_vector(item_count)
            return tuple(x.multiply_add(weight, result) for x, result in pairs)
        return tuple(maximum(result, x) if mode == "max" else result + x for x, result in pairs)

    @jit_intrinsic
    def store_results(
        targets: Pointers, results: TileRow, mean_factors: FloatPointer, bounds: FloatPointer, channel_count: int
    ) -> None:
        if mode == "mean":
            results = tuple(result * mean_factors[pixel] for pixel, result in enumerate(results))
        store_clamped_vectors(targets, results, bounds, channel_count if is_narrow else None)

    def run_sliding_window(
        task_index: int,
        scratch: FloatPointer,
        x: FloatPointer,
        x_pixel_offsets: Int32Pointer,
        tap_offsets: Int32Pointer,
        tap_count: int,
        weights: FloatPointer,
        bias: FloatPointer,
        bounds: FloatPointer,
        out: FloatPointer,
        out_pixel_offsets: Int32Pointer,
        pixel_count: int,
        pixels_per_task: int,
        channel_count: int,
        tasks_per_group: int,
        groups: Int32Pointer,
    ) -> int:
        """Compute `pixel_count` output pixels for each row of `groups`. `pixels_per_task` must be full tiles.

        In the "weighted" mode, `weights` has shape [tap_count, channel_count]. In the "mean" mode, it holds one over
        each window's element count, with the last value repeated up to a full tile.
        """
        group_index, index_in_group = divmod(task_index, tasks_per_group)
        x = x + groups[GROUP_FIELD_COUNT * group_index + _X_OFFSET]
        weights = weights + groups[GROUP_FIELD_COUNT * group_index + _WEIGHTS_OFFSET]
        out = out + groups[GROUP_FIELD_COUNT * group_index + _OUT_OFFSET]
        end_pixel = min((index_in_group + 1) * pixels_per_task, pixel_count)
        for first_pixel in range(index_in_group * pixels_per_task, end_pixel, PIXELS_PER_TILE):
            sources = get_row_pointers(x, x_pixel_offsets + first_pixel, tile_pixels)
            for vector_start in range(0, channel_count, LANES):
                channel = 0 if is_narrow else min(vector_start, channel_count - LANES)
                results = initialize_results(bias + channel, channel_count)
                for tap in range(tap_count):
                    prevent_unrolling()
                    offset = tap_offsets[tap] + channel
                    tap_weights = weights + (tap * channel_count + channel)
                    results = accumulate_tap(results, sources, offset, tap_weights, channel_count)
                targets = get_row_pointers(out + channel, out_pixel_offsets + first_pixel, tile_pixels)
                store_results(targets, results, weights + first_pixel, bounds, channel_count)
        return 0

    return run_sliding_window


@jit_intrinsic
def _initialize_argmax() -> TileRow:
    """Return the initial (maximum, tap index of the maximum) for each lane. The index is stored as a float."""
    return splat(-math.inf), splat(0.0)


@jit_intrinsic
def _update_argmax(argmax: TileRow, source: FloatPointer, item_count: int, tap: int) -> TileRow:
    max_value, max_tap = argmax
    x = source.load_vector(item_count)
    is_greater = x > max_value
    return is_greater.select(x, max_value), is_greater.select(splat(0.0) + tap, max_tap)


@kernel_template("pool_gradient", [("max",), ("mean",)])
def get_pool_gradient_kernel(mode: str) -> KernelFunction:
    is_max = mode == "max"

    @jit_intrinsic
    def add_tap_gradient(
        target: FloatPointer,
        gradient: Vector,
        argmax: TileRow,
        tap: int,
        mean_factor: FloatPointer,
        item_count: int | None,
    ) -> None:
        _, max_tap = argmax
        tap_gradient = max_tap.equal(tap).select(gradient, 0.0) if is_max else gradient * mean_factor[0]
        target.store_vector(target.load_vector(item_count) + tap_gradient, item_count)

    def run_pool_gradient(
        task_index: int,
        scratch: FloatPointer,
        x: FloatPointer,
        gradient: FloatPointer,
        out: FloatPointer,
        x_pixel_offsets: Int32Pointer,
        tap_offsets: Int32Pointer,
        tap_count: int,
        mean_factors: FloatPointer,
        pixels_per_task: int,
        channel_count: int,
    ) -> int:
        """Add each window's `gradient` to `out`, which must be zeroed and laid out like `x`. A task is one image."""
        for pixel in range(task_index * pixels_per_task, (task_index + 1) * pixels_per_task):
            for channel in range(0, channel_count, LANES):
                window_offset = x_pixel_offsets[pixel] + channel
                item_count = channel_count - channel
                argmax = _initialize_argmax()
                if is_max:
                    for tap in range(tap_count):
                        argmax = _update_argmax(argmax, x + (window_offset + tap_offsets[tap]), item_count, tap)
                window_gradient = load_vector(gradient + (pixel * channel_count + channel), item_count)
                for tap in range(tap_count):
                    if item_count >= LANES:
                        target = out + (window_offset + tap_offsets[tap])
                        add_tap_gradient(target, window_gradient, argmax, tap, mean_factors + pixel, None)
                    else:
                        target = out + (window_offset + tap_offsets[tap])
                        add_tap_gradient(target, window_gradient, argmax, tap, mean_factors + pixel, item_count)
        return 0

    return run_pool_gradient
