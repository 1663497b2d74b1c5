"""Softmax, layer normalization, argmax and argsort of rows. The order of operations depends only on the row length."""

import math
import operator
from typing import Any

from layerserve.jit.compiler import kernel
from layerserve.jit.simd import (
    F32,
    FloatPointer,
    Int32Pointer,
    Vector,
    get_lane_indices,
    jit_intrinsic,
    prevent_unrolling,
    splat,
)
from layerserve.jit.target import LANES
from layerserve.kernels.reductions import STRIP_WIDTH, SUM_BLOCK_LENGTH, VECTORS_PER_STRIP
from layerserve.kernels.tiles import Pointers, add_vectors, load_vector, store_vector
from layerserve.kernels.vector_math import compute_nonpositive_exp, maximum

_ROWS_PER_BLOCK = 4  # rows that go through each pass together, so that their latencies overlap
NORMALIZATION_SCRATCH_SIZE = 2 * _ROWS_PER_BLOCK * LANES  # softmax and layer_norm keep two vectors per row of a block


@jit_intrinsic
def _splat_float(scalar: Any) -> Vector:
    return splat(scalar.astype(F32))


@jit_intrinsic
def _update_max(maxima: Vector, source: FloatPointer, item_count: int | None) -> Vector:
    """Return the lane-wise maximum, ignoring NaN inputs."""
    return maxima.maximum(source.load_vector(item_count, -math.inf))


@jit_intrinsic
def _reduce_max(maxima: Vector) -> Vector:
    return maxima.reduce_lanes(Vector.maximum)


@jit_intrinsic
def _sum_lanes(sums: Vector) -> Vector:
    return sums.reduce_lanes(operator.add)


@jit_intrinsic
def _compute_exponentials(source: FloatPointer, item_count: int | None, row_max: Vector) -> Vector:
    return compute_nonpositive_exp(source.load_vector(item_count, -math.inf) - row_max)


@jit_intrinsic
def _store_exponential_strip(target: FloatPointer, source: FloatPointer, row_max: Vector) -> Vector:
    """Store `exp(x - row_max)` for one strip, and return the lane-wise sum of its vectors."""
    strip = compute_nonpositive_exp(source.load_wide_vector(VECTORS_PER_STRIP) - row_max.extract_lane(0))
    target.store_vector(strip)
    a, b, c, d = (strip.shuffle_lanes(strip, range(start, start + LANES)) for start in range(0, STRIP_WIDTH, LANES))
    return (a + b) + (c + d)


@jit_intrinsic
def _multiply_vectors(x: Vector, y: Vector) -> Vector:
    return x * y


@jit_intrinsic
def _compute_reciprocal(x: Vector) -> Vector:
    return 1.0 / x


@kernel
def softmax(
    task_index: int,
    scratch: FloatPointer,
    x: FloatPointer,
    x_row_offsets: Int32Pointer,
    out: FloatPointer,
    out_row_offsets: Int32Pointer,
    row_count: int,
    items_per_task: int,
    length: int,
) -> int:
    """Compute the softmax of each row. `out` may be `x`.

    A row's first scratch vector holds its maximum and then the reciprocal of its sum. The second holds the exponentials
    of its tail, the items after the last full vector.
    """
    tail_start = length // LANES * LANES
    strips_end = length // STRIP_WIDTH * STRIP_WIDTH
    tail_length = length - tail_start
    end_row = min((task_index + 1) * items_per_task, row_count)
    for first_row in range(task_index * items_per_task, end_row, _ROWS_PER_BLOCK):
        block_row_count = min(_ROWS_PER_BLOCK, end_row - first_row)
        for row in range(block_row_count):
            source = x + x_row_offsets[first_row + row]
            maxima = _update_max(_splat_float(-math.inf), source + tail_start, tail_length)
            for offset in range(0, tail_start, LANES):
                maxima = _update_max(maxima, source + offset, None)
            store_vector(scratch + 2 * row * LANES, _reduce_max(maxima))
        for row in range(block_row_count):
            source = x + x_row_offsets[first_row + row]
            target = out + out_row_offsets[first_row + row]
            row_scratch = scratch + 2 * row * LANES
            row_max = load_vector(row_scratch)
            sums = _splat_float(0.0)
            for offset in range(0, strips_end, STRIP_WIDTH):
                prevent_unrolling()
                sums = add_vectors(sums, _store_exponential_strip(target + offset, source + offset, row_max))
            for offset in range(strips_end, tail_start, LANES):
                prevent_unrolling()
                exponentials = _compute_exponentials(source + offset, None, row_max)
                store_vector(target + offset, exponentials)
                sums = add_vectors(sums, exponentials)
            if tail_length:
                exponentials = _compute_exponentials(source + tail_start, tail_length, row_max)
                store_vector(row_scratch + LANES, exponentials)
                sums = add_vectors(sums, exponentials)
            store_vector(row_scratch, _compute_reciprocal(_sum_lanes(sums)))
        for row in range(block_row_count):
            target = out + out_row_offsets[first_row + row]
            row_scratch = scratch + 2 * row * LANES
            scale = load_vector(row_scratch)
            for offset in range(0, tail_start, LANES):
                store_vector(target + offset, _multiply_vectors(load_vector(target + offset), scale))
            if tail_length:
                tail = _multiply_vectors(load_vector(row_scratch + LANES), scale)
                store_vector(target + tail_start, tail, tail_length)
    return 0


@jit_intrinsic
def _compute_mean(sums: Vector, length: int) -> Vector:
    return _sum_lanes(sums) / length


@jit_intrinsic
def _add_squared_deviation(sums: Vector, source: FloatPointer, item_count: int | None, mean: Vector) -> Vector:
    deviation = source.load_vector(item_count, mean) - mean
    return deviation.multiply_add(deviation, sums)


@jit_intrinsic
def _compute_inverse_stddev(squared_deviations: Vector, length: int, epsilon: FloatPointer) -> Vector:
    variance: Vector = _compute_mean(squared_deviations, length) + epsilon[0]
    return 1.0 / variance.call_intrinsic("sqrt")


@jit_intrinsic
def _normalize_vector(
    rows: Pointers, offset: int, item_count: int | None, mean: Vector, inverse_stddev: Vector
) -> None:
    x, scale, shift, out = (row + offset for row in rows)
    normalized = (x.load_vector(item_count) - mean) * inverse_stddev
    out.store_vector(normalized.multiply_add(scale.load_vector(item_count), shift.load_vector(item_count)), item_count)


@kernel
def layer_norm(
    task_index: int,
    scratch: FloatPointer,
    x: FloatPointer,
    x_row_offsets: Int32Pointer,
    out: FloatPointer,
    out_row_offsets: Int32Pointer,
    row_count: int,
    items_per_task: int,
    length: int,
    epsilon: FloatPointer,
    scale: FloatPointer,
    shift: FloatPointer,
) -> int:
    """Normalize each row, and apply `scale` and `shift`, which have `length` items.

    A row's scratch vectors hold its mean and the inverse of its standard deviation.
    """
    tail_start = length // LANES * LANES
    tail_length = length - tail_start
    end_row = min((task_index + 1) * items_per_task, row_count)
    for first_row in range(task_index * items_per_task, end_row, _ROWS_PER_BLOCK):
        block_row_count = min(_ROWS_PER_BLOCK, end_row - first_row)
        for row in range(block_row_count):
            source = x + x_row_offsets[first_row + row]
            sums = load_vector(source + tail_start, tail_length)
            for start in range(0, tail_start, SUM_BLOCK_LENGTH * LANES):
                partial_sums = _splat_float(0.0)
                for offset in range(start, min(start + SUM_BLOCK_LENGTH * LANES, tail_start), LANES):
                    partial_sums = add_vectors(partial_sums, load_vector(source + offset))
                sums = add_vectors(sums, partial_sums)
            store_vector(scratch + 2 * row * LANES, _compute_mean(sums, length))
        for row in range(block_row_count):
            source = x + x_row_offsets[first_row + row]
            mean = load_vector(scratch + 2 * row * LANES)
            sums = _add_squared_deviation(_splat_float(0.0), source + tail_start, tail_length, mean)
            for start in range(0, tail_start, SUM_BLOCK_LENGTH * LANES):
                partial_sums = _splat_float(0.0)
                for offset in range(start, min(start + SUM_BLOCK_LENGTH * LANES, tail_start), LANES):
                    partial_sums = _add_squared_deviation(partial_sums, source + offset, None, mean)
                sums = add_vectors(sums, partial_sums)
            store_vector(scratch + (2 * row + 1) * LANES, _compute_inverse_stddev(sums, length, epsilon))
        for row in range(block_row_count):
            rows = x + x_row_offsets[first_row + row], scale, shift, out + out_row_offsets[first_row + row]
            mean = load_vector(scratch + 2 * row * LANES)
            inverse_stddev = load_vector(scratch + (2 * row + 1) * LANES)
            for offset in range(0, tail_start, LANES):
                _normalize_vector(rows, offset, None, mean, inverse_stddev)
            if tail_length:
                _normalize_vector(rows, tail_start, tail_length, mean, inverse_stddev)
    return 0


@jit_intrinsic
def _update_max_or_nan(maxima: Vector, source: FloatPointer, item_count: int) -> Vector:
    return maximum(maxima, source.load_vector(item_count, -math.inf))


@jit_intrinsic
def _reduce_max_or_nan(maxima: Vector) -> Vector:
    return maxima.reduce_lanes(maximum)


@jit_intrinsic
def _find_max_lane(source: FloatPointer, item_count: int, row_max: Vector) -> Any:
    """Return the first lane that holds `row_max` or a NaN, or `LANES` if there is none."""
    x = source.load_vector(item_count, -math.inf)
    is_match = x.equal(row_max) | x.not_equal(x)
    return is_match.select(get_lane_indices(), LANES).reduce_lanes(Vector.minimum).extract_lane(0)


@kernel
def argmax(
    task_index: int,
    scratch: FloatPointer,
    x: FloatPointer,
    x_row_offsets: Int32Pointer,
    out: Int32Pointer,
    row_count: int,
    items_per_task: int,
    length: int,
) -> int:
    """Find the first maximum of each row. A NaN counts as the maximum, as in NumPy."""
    for row in range(task_index * items_per_task, min((task_index + 1) * items_per_task, row_count)):
        source = x + x_row_offsets[row]
        maxima = _splat_float(-math.inf)
        for offset in range(0, length, LANES):
            maxima = _update_max_or_nan(maxima, source + offset, length - offset)
        row_max = _reduce_max_or_nan(maxima)
        for offset in range(0, length, LANES):
            lane = _find_max_lane(source + offset, length - offset, row_max)
            if lane < LANES:
                out[row] = offset + lane
                break
    return 0


@kernel
def argsort(
    task_index: int,
    scratch: Int32Pointer,
    x: FloatPointer,
    x_row_offsets: Int32Pointer,
    out: Int32Pointer,
    row_count: int,
    items_per_task: int,
    length: int,
) -> int:
    """Sort the indices of each row with a stable merge sort that puts NaN last. `scratch` holds one row of indices."""
    for row in range(task_index * items_per_task, min((task_index + 1) * items_per_task, row_count)):
        keys = x + x_row_offsets[row]
        order = out + row * length
        for index in range(length):
            order[index] = index
        run_length = 1
        while run_length < length:
            for index in range(length):
                scratch[index] = order[index]
            for start in range(0, length, 2 * run_length):
                middle = min(start + run_length, length)
                end = min(start + 2 * run_length, length)
                left = start
                right = middle
                for index in range(start, end):
                    is_right_next = left == middle
                    if not is_right_next and right < end:
                        left_key = keys[scratch[left]]
                        right_key = keys[scratch[right]]
                        is_right_next = right_key < left_key or (left_key != left_key and right_key == right_key)
                    order[index] = scratch[right if is_right_next else left]
                    # Adding the booleans avoids a branch that cannot be predicted.
                    left += not is_right_next
                    right += is_right_next
            run_length *= 2
    return 0
