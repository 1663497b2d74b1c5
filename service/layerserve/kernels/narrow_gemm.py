"""Matrix multiplication with few columns, as in a model's output layer. Vectors run along the depth axis."""

import operator
from typing import Any

import numpy as np

from layerserve.jit.compiler import KernelFunction, kernel, kernel_template
from layerserve.jit.simd import FloatPointer, Int32Pointer, Vector, jit_intrinsic, prevent_unrolling
from layerserve.jit.target import LANES, VECTOR_REGISTER_COUNT
from layerserve.kernels.epilogue import HAS_ADDEND
from layerserve.kernels.gemm import (
    ROW_END,
    ROW_START,
    TASK_FIELD_COUNT,
    VECTOR_FIELD_COUNT,
    VECTOR_ITEM_COUNT,
    VECTOR_OFFSET,
)
from layerserve.kernels.tiles import Pointers, Tile, create_zero_tile, get_row_pointers, pin_pointers

_MAX_COLUMNS = min(LANES * 5 // 4, 12)  # with more columns, the dense kernel's vectors are full enough
TILE_HEIGHT_BY_COLUMN_COUNT = {
    column_count: min(max(VECTOR_REGISTER_COUNT * 5 // 8 // column_count, 1), 8)
    for column_count in range(1, _MAX_COLUMNS + 1)
}


@jit_intrinsic
def _add_products(sums: Tile, x_rows: Pointers, offset: int, item_count: int | None, weights: FloatPointer) -> Tile:
    inputs = [(row + offset).load_vector(item_count) for row in x_rows]
    columns = [(weights + column * LANES).load_vector() for column in range(len(sums[0]))]
    return tuple(tuple(map(x.multiply_add, columns, row)) for x, row in zip(inputs, sums, strict=True))


@jit_intrinsic
def _reduce_sums(sums: Tile, bias: FloatPointer) -> Tile:
    """Return a tile of scalars: the sum of each vector's lanes, plus the bias of its column."""
    return tuple(
        tuple(x.reduce_lanes(operator.add).extract_lane(0) + bias[column] for column, x in enumerate(row))
        for row in sums
    )


@jit_intrinsic
def _add_addend(results: Tile, addend_rows: Pointers) -> Tile:
    return tuple(
        tuple(x + addend[column] for column, x in enumerate(row))
        for addend, row in zip(addend_rows, results, strict=True)
    )


@jit_intrinsic
def _store_results(out_rows: Pointers, results: Tile, bounds: FloatPointer) -> None:
    low: Vector = bounds[0]
    high: Vector = bounds[1]
    for out, row in zip(out_rows, results, strict=True):
        for column, x in enumerate(row):
            out[column] = x.maximum(low).minimum(high)


@kernel_template("narrow_gemm", ((column_count,) for column_count in TILE_HEIGHT_BY_COLUMN_COUNT))
def get_narrow_gemm_kernel(column_count: int) -> KernelFunction:
    height = TILE_HEIGHT_BY_COLUMN_COUNT[column_count]
    rows = tuple(range(height))
    columns = tuple(range(column_count))

    def run_narrow_gemm(
        task_index: int,
        scratch: FloatPointer,
        x: FloatPointer,
        x_row_offsets: Int32Pointer,
        x_vectors: Int32Pointer,
        x_vector_count: int,
        weights: FloatPointer,
        bias: FloatPointer,
        addend: FloatPointer,
        addend_row_offsets: Int32Pointer,
        epilogue_flags: int,
        bounds: FloatPointer,
        out: FloatPointer,
        out_row_offsets: Int32Pointer,
        tasks: Int32Pointer,
    ) -> int:
        """Compute one group as `run_gemm` does. `weights` has shape [x_vector_count, column_count, LANES]."""
        task = tasks + TASK_FIELD_COUNT * task_index
        for first_row in range(task[ROW_START], task[ROW_END], height):
            x_rows = pin_pointers(get_row_pointers(x, x_row_offsets + first_row, rows))
            sums = create_zero_tile(rows, columns)
            for vector_index in range(x_vector_count):
                prevent_unrolling()
                vector = x_vectors + VECTOR_FIELD_COUNT * vector_index
                vector_weights = weights + vector_index * column_count * LANES
                if vector[VECTOR_ITEM_COUNT] == LANES:
                    sums = _add_products(sums, x_rows, vector[VECTOR_OFFSET], None, vector_weights)
                else:
                    sums = _add_products(sums, x_rows, vector[VECTOR_OFFSET], vector[VECTOR_ITEM_COUNT], vector_weights)
            results = _reduce_sums(sums, bias)
            if epilogue_flags & HAS_ADDEND:
                results = _add_addend(results, get_row_pointers(addend, addend_row_offsets + first_row, rows))
            _store_results(get_row_pointers(out, out_row_offsets + first_row, rows), results, bounds)
        return 0

    return run_narrow_gemm


@jit_intrinsic
def _add_scalar_product(total: Any, x: FloatPointer, y: FloatPointer) -> Any:
    return x[0].multiply_add(y[0], total)


@kernel
def dot_rows(
    task_index: int,
    scratch: FloatPointer,
    x: FloatPointer,
    y: FloatPointer,
    out: FloatPointer,
    row_count: int,
    items_per_task: int,
    depth: int,
) -> int:
    """Compute `out[row] = x[row] @ y[row]` for dense `x` and `y` [row_count, depth], in `run_gemm`'s order of terms."""
    for row in range(task_index * items_per_task, min((task_index + 1) * items_per_task, row_count)):
        total = np.float32(0)
        for index in range(row * depth, (row + 1) * depth):
            total = _add_scalar_product(total, x + index, y + index)
        out[row] = total
    return 0
