"""Kernels that read or write rows by index. An out-of-range index from input data stops the command buffer."""

from layerserve.jit.compiler import kernel
from layerserve.jit.simd import FloatPointer, Int32Pointer, Vector, jit_intrinsic, splat
from layerserve.jit.target import LANES
from layerserve.kernels.tiles import add_vectors, load_vector, prefetch_line, store_vector

_PREFETCH_DISTANCE = 8  # in ids; the rows of a large table are too far apart for the hardware prefetcher


@jit_intrinsic
def _encode_error_status(error_code: int, invalid_id: int) -> int:
    return error_code << 32 | invalid_id & 0xFFFFFFFF


@kernel
def gather(
    task_index: int,
    scratch: FloatPointer,
    table: FloatPointer,
    ids: Int32Pointer,
    out: FloatPointer,
    out_row_offsets: Int32Pointer,
    row_count: int,
    items_per_task: int,
    id_count: int,
    ids_plane_stride: int,
    axis_size: int,
    row_length: int,
    error_code: int,
) -> int:
    """Compute `out[plane, i] = table[plane, ids[plane, i]]` for a `table` of shape [planes, axis_size, row_length].

    All planes use the same ids if `ids_plane_stride` is 0.
    """
    first_row = task_index * items_per_task
    plane, id_index = divmod(first_row, id_count)
    for row in range(first_row, min(first_row + items_per_task, row_count)):
        next_ids = ids + (plane * ids_plane_stride + id_index)
        if not 0 <= next_ids[0] < axis_size:
            return _encode_error_status(error_code, next_ids[0])
        source = table + (plane * axis_size + next_ids[0]) * row_length
        target = out + out_row_offsets[row]
        if row_length < LANES:
            for column in range(row_length):
                target[column] = source[column]
        else:
            prefetch_distance = min(_PREFETCH_DISTANCE, id_count - 1 - id_index)
            prefetch_row = table + (plane * axis_size + next_ids[prefetch_distance]) * row_length
            for column in range(0, row_length, LANES):
                prefetch_line(prefetch_row + column)
                start = min(column, row_length - LANES)
                store_vector(target + start, load_vector(source + start))
        id_index += 1
        if id_index == id_count:
            plane += 1
            id_index = 0
    return 0


@kernel
def scatter_add(
    task_index: int,
    scratch: FloatPointer,
    updates: FloatPointer,
    ids: Int32Pointer,
    out: FloatPointer,
    plane_count: int,
    id_count: int,
    axis_size: int,
    row_length: int,
    error_code: int,
) -> int:
    """Compute `out[plane, ids[i]] += updates[plane, i]` in order of `i`."""
    vectorized_length = row_length // LANES * LANES
    for plane in range(plane_count):
        for id_index in range(id_count):
            if not 0 <= ids[id_index] < axis_size:
                return _encode_error_status(error_code, ids[id_index])
            source = updates + (plane * id_count + id_index) * row_length
            target = out + (plane * axis_size + ids[id_index]) * row_length
            for column in range(0, vectorized_length, LANES):
                store_vector(target + column, add_vectors(load_vector(target + column), load_vector(source + column)))
            for column in range(vectorized_length, row_length):
                target[column] += source[column]
    return 0


@jit_intrinsic
def _create_zero_vector() -> Vector:
    return splat(0.0)


@jit_intrinsic
def _add_weighted_vector(total: Vector, source: FloatPointer, item_count: int | None, weight: FloatPointer) -> Vector:
    return source.load_vector(item_count).multiply_add(splat(weight[0]), total)


@kernel
def resample(
    task_index: int,
    scratch: FloatPointer,
    x: FloatPointer,
    out: FloatPointer,
    tap_indices: Int32Pointer,
    tap_weights: FloatPointer,
    tap_count: int,
    row_count: int,
    items_per_task: int,
    input_size: int,
    output_size: int,
    row_length: int,
) -> int:
    """Resample `x` [planes, input_size, row_length] to `out` [planes, output_size, row_length].

    `tap_indices` and `tap_weights` have shape [output_size, tap_count]. The graph op has validated the indices.
    """
    first_row = task_index * items_per_task
    end_row = min((task_index + 1) * items_per_task, row_count)
    plane, output_index = divmod(first_row, output_size)
    for row in range(first_row, end_row):
        source = x + plane * input_size * row_length
        target = out + row * row_length
        for column in range(0, row_length, LANES):
            total = _create_zero_vector()
            for tap in range(output_index * tap_count, (output_index + 1) * tap_count):
                if tap_weights[tap] != 0:  # zero weights pad the table, and must not propagate a NaN at their index
                    tap_source = source + (tap_indices[tap] * row_length + column)
                    total = _add_weighted_vector(total, tap_source, row_length - column, tap_weights + tap)
            # An unmasked store may overrun into this task's later rows, which are overwritten afterwards.
            if (end_row - row) * row_length - column >= LANES:
                store_vector(target + column, total)
            else:
                store_vector(target + column, total, row_length - column)
        output_index += 1
        if output_index == output_size:
            plane += 1
            output_index = 0
    return 0
