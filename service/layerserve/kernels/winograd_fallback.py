"""The direct convolution of Winograd patches that contain an outlier.

The transforms mix all inputs of a patch and rely on cancellation. So a NaN, an infinity or the rounding error of a
no-data value such as -9999 would reach outputs whose window does not contain it.

The energy of a set of inputs is the sum of their squares, each weighted by the mean square of its channel's weights.
Its square root is in the units of the output, and the rounding error of every output of a patch is proportional to
the square root of the whole patch's energy. Only the patch's own inputs select the algorithm, so the result does not
depend on the batch size or the thread count.
"""

import math
import operator
from functools import reduce
from typing import Any

from layerserve.jit.compiler import jit_helper
from layerserve.jit.simd import FloatPointer, Int32Pointer, Vector, jit_intrinsic, prevent_unrolling, splat
from layerserve.jit.target import LANES
from layerserve.kernels.epilogue import HAS_ADDEND
from layerserve.kernels.tiles import (
    Pointers,
    Tile,
    TileRow,
    add_outer_product,
    add_vectors,
    clamp_vector,
    load_vector,
    store_vector,
)
from layerserve.kernels.vector_math import maximum

# A patch has an outlier if its energy exceeds this multiple of both 1 and the energy of one of its windows. The lower
# bound of 1 keeps ordinary patches with a window of zeros, such as an image's background, on the fast algorithm.
# Below this ratio, the measured error of outputs near 1 is under 1e-4. A quarter of it slows unscaled images by 10%.
MAX_ENERGY_RATIO = 128.0**2
_TILE_PIXEL_COUNT = 4  # also the size of a 2x2 pooling window


@jit_intrinsic
def sum_lanes(vector: Vector) -> Any:
    return vector.reduce_lanes(operator.add).extract_lane(0)


@jit_intrinsic
def create_zero_energy() -> Vector:
    return splat(0.0)


@jit_intrinsic
def _add_energy(energy: Vector, x: FloatPointer, mean_squares: FloatPointer) -> Vector:
    inputs = x.load_vector()
    return (inputs * inputs).multiply_add(mean_squares.load_vector(), energy)


@jit_helper
def has_outlier(
    patch_energy: float,
    x: FloatPointer,
    x_row_stride: int,
    x_pixel_stride: int,
    height: int,
    width: int,
    tap_offsets: Int32Pointer,
    tap_count: int,
    channel_count: int,
    mean_squares: FloatPointer,
) -> bool:
    """Return whether `patch_energy` is not finite, or too large for one of the `height` x `width` windows at `x`."""
    if not patch_energy < math.inf:
        return True
    min_energy = patch_energy / MAX_ENERGY_RATIO
    for row in range(height):
        for pixel in range(width):
            window = x + (row * x_row_stride + pixel * x_pixel_stride)
            energy = create_zero_energy()
            for tap in range(tap_count):
                for start in range(0, channel_count, LANES):
                    prevent_unrolling()
                    channel = min(start, channel_count - LANES)
                    energy = _add_energy(energy, window + (tap_offsets[tap] + channel), mean_squares + start)
                if sum_lanes(energy) >= min_energy:  # without an outlier, one tap is usually enough
                    break
            else:
                return True
    return False


@jit_intrinsic
def _load_column_vectors(source: FloatPointer, columns: tuple[int, int]) -> TileRow:
    return tuple((source + column).load_vector() for column in columns)


@jit_intrinsic
def _store_sums(target: FloatPointer, sums: Tile) -> None:
    """Store `sums` as [vectors, pixels, LANES]."""
    for index, vector in enumerate(vector for column in zip(*sums, strict=True) for vector in column):
        (target + index * LANES).store_vector(vector)


@jit_intrinsic
def _pool_sums(sums: FloatPointer) -> Vector:
    return reduce(maximum, [(sums + pixel * LANES).load_vector() for pixel in range(_TILE_PIXEL_COUNT)])


@jit_helper
def _sum_windows(
    windows: Pointers,
    tap_offsets: Int32Pointer,
    tap_count: int,
    channel_count: int,
    weights: FloatPointer,
    filter_count: int,
    bias: FloatPointer,
    columns: tuple[int, int],
    target: FloatPointer,
) -> None:
    """Convolve four `windows` with the vectors of filters at `columns`, in the summation order of the dense GEMM."""
    bias_row = _load_column_vectors(bias, columns)
    sums: Tile = (bias_row, bias_row, bias_row, bias_row)
    for tap in range(tap_count):
        for offset in range(tap_offsets[tap], tap_offsets[tap] + channel_count):
            prevent_unrolling()
            sums = add_outer_product(sums, windows, offset, (_load_column_vectors(weights, columns),))
            weights = weights + filter_count
    _store_sums(target, sums)


@jit_helper
def convolve_patch(
    scratch: FloatPointer,
    x: FloatPointer,
    x_row_stride: int,
    x_pixel_stride: int,
    height: int,
    width: int,
    tap_offsets: Int32Pointer,
    tap_count: int,
    channel_count: int,
    weights: FloatPointer,
    filter_count: int,
    bias: FloatPointer,
    column_offsets: Int32Pointer,
    vector_count: int,
    addend: FloatPointer,
    addend_row_stride: int,
    addend_pixel_stride: int,
    epilogue_flags: int,
    is_pooled: int,
    bounds: FloatPointer,
    out: FloatPointer,
    out_row_stride: int,
    out_pixel_stride: int,
) -> None:
    """Compute `height` x `width` pixels of `out`, for an even `vector_count` of filter vectors at `column_offsets`.

    `weights` has shape [tap_count, channel_count, filter_count]. `scratch` must hold eight vectors.
    """
    pixels_per_tile = 1 if is_pooled else _TILE_PIXEL_COUNT
    for vector_index in range(0, vector_count, 2):
        first_column = column_offsets[vector_index]
        if first_column < 0:
            break
        columns = first_column, max(column_offsets[vector_index + 1], first_column)
        for row in range(height):
            for first_pixel in range(0, width, pixels_per_tile):
                pixel_count = min(pixels_per_tile, width - first_pixel)
                source = x + (row * x_row_stride + first_pixel * x_pixel_stride) * (2 if is_pooled else 1)
                if is_pooled:
                    next_row = source + x_row_stride
                    windows = source, source + x_pixel_stride, next_row, next_row + x_pixel_stride
                else:  # a partial tile repeats its last window
                    windows = (
                        source,
                        source + min(1, pixel_count - 1) * x_pixel_stride,
                        source + min(2, pixel_count - 1) * x_pixel_stride,
                        source + (pixel_count - 1) * x_pixel_stride,
                    )
                _sum_windows(
                    windows, tap_offsets, tap_count, channel_count, weights, filter_count, bias, columns, scratch
                )
                sums = scratch
                for column in columns:
                    for pixel in range(first_pixel, first_pixel + pixel_count):
                        prevent_unrolling()
                        y = _pool_sums(sums) if is_pooled else load_vector(sums + (pixel - first_pixel) * LANES)
                        if epilogue_flags & HAS_ADDEND:
                            addend_offset = row * addend_row_stride + pixel * addend_pixel_stride + column
                            y = add_vectors(y, load_vector(addend + addend_offset))
                        out_offset = row * out_row_stride + pixel * out_pixel_stride + column
                        store_vector(out + out_offset, clamp_vector(y, bounds))
                    sums = sums + _TILE_PIXEL_COUNT * LANES
