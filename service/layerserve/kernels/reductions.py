"""Sums, products, maxima and minima along an axis. The order of operations depends only on the length of the axis."""

import math
import operator
from collections.abc import Callable
from typing import Any

from layerserve.jit.compiler import KernelFunction, kernel_template
from layerserve.jit.simd import FloatPointer, Vector, jit_intrinsic, splat
from layerserve.jit.target import LANES
from layerserve.kernels.tiles import TileRow, load_vector, store_vector
from layerserve.kernels.vector_math import maximum, minimum

# The binary operation and the identity of each reducer.
_REDUCERS: dict[str, tuple[Callable[[Vector, Vector], Vector], float]] = {
    "sum": (operator.add, 0.0),
    "prod": (operator.mul, 1.0),
    "max": (maximum, -math.inf),
    "min": (minimum, math.inf),
}
_VARIANTS = [(name,) for name in _REDUCERS]
VECTORS_PER_STRIP = 4  # a strip is adjacent vectors with independent accumulators, which hides the latency of each step
STRIP_WIDTH = VECTORS_PER_STRIP * LANES
SUM_BLOCK_LENGTH = 128  # a long sum is computed in blocks of this many terms, which limits its rounding error


def _define_strip_intrinsics(reducer: str) -> tuple[Any, Any, Any, Any]:
    combine, identity = _REDUCERS[reducer]

    @jit_intrinsic
    def create_strip() -> TileRow:
        return (splat(identity),) * VECTORS_PER_STRIP

    @jit_intrinsic
    def accumulate_strip(totals: TileRow, source: FloatPointer, item_count: Any) -> TileRow:
        counts = [None if item_count is None else item_count - index * LANES for index in range(VECTORS_PER_STRIP)]
        return tuple(
            combine(total, (source + index * LANES).load_vector(counts[index], identity))
            for index, total in enumerate(totals)
        )

    @jit_intrinsic
    def merge_strips(first: TileRow, second: TileRow) -> TileRow:
        return tuple(map(combine, first, second))

    @jit_intrinsic
    def reduce_strip(totals: TileRow) -> Any:
        total = combine(combine(totals[0], totals[1]), combine(totals[2], totals[3]))
        return total.reduce_lanes(combine).extract_lane(0)

    return create_strip, accumulate_strip, merge_strips, reduce_strip


@kernel_template("reduce_rows", _VARIANTS)
def get_row_reduction_kernel(reducer: str) -> KernelFunction:
    create_strip, accumulate_strip, merge_strips, reduce_strip = _define_strip_intrinsics(reducer)

    def reduce_rows(
        task_index: int,
        scratch: FloatPointer,
        x: FloatPointer,
        out: FloatPointer,
        row_count: int,
        items_per_task: int,
        length: int,
    ) -> int:
        """Reduce `x` [row_count, length] to `out` [row_count]."""
        strips_end = length // STRIP_WIDTH * STRIP_WIDTH
        for row in range(task_index * items_per_task, min((task_index + 1) * items_per_task, row_count)):
            source = x + row * length
            totals = accumulate_strip(create_strip(), source + strips_end, length - strips_end)
            for block_start in range(0, strips_end, SUM_BLOCK_LENGTH * STRIP_WIDTH):
                block_totals = create_strip()
                block_end = min(block_start + SUM_BLOCK_LENGTH * STRIP_WIDTH, strips_end)
                for offset in range(block_start, block_end, STRIP_WIDTH):
                    block_totals = accumulate_strip(block_totals, source + offset, None)
                totals = merge_strips(totals, block_totals)
            out[row] = reduce_strip(totals)
        return 0

    return reduce_rows


@kernel_template("reduce_columns", _VARIANTS)
def get_column_reduction_kernel(reducer: str) -> KernelFunction:
    create_strip, accumulate_strip, merge_strips, _ = _define_strip_intrinsics(reducer)

    def reduce_columns(
        task_index: int,
        scratch: FloatPointer,
        x: FloatPointer,
        out: FloatPointer,
        strip_count: int,
        items_per_task: int,
        length: int,
        column_count: int,
    ) -> int:
        """Reduce `x` [planes, length, column_count] to `out` [planes, column_count].

        The items of a task are strips of columns, numbered plane by plane.
        """
        strips_per_plane = -(-column_count // STRIP_WIDTH)
        block_length = max(SUM_BLOCK_LENGTH, int(math.sqrt(length)))
        first_strip = task_index * items_per_task
        end_strip = min((task_index + 1) * items_per_task, strip_count)
        for plane in range(first_strip // strips_per_plane, -(-end_strip // strips_per_plane)):
            first_column = max(first_strip - plane * strips_per_plane, 0) * STRIP_WIDTH
            end_column = min((end_strip - plane * strips_per_plane) * STRIP_WIDTH, column_count)
            # Blocks of rows are the outer loop, so that memory is read almost sequentially.
            for block_start in range(0, max(length, 1), block_length):
                for column in range(first_column, end_column, STRIP_WIDTH):
                    source = x + (plane * length * column_count + column)
                    target = out + (plane * column_count + column)
                    item_count = end_column - column
                    totals = create_strip()
                    for row in range(block_start, min(block_start + block_length, length)):
                        if item_count >= STRIP_WIDTH:
                            totals = accumulate_strip(totals, source + row * column_count, None)
                        else:
                            totals = accumulate_strip(totals, source + row * column_count, item_count)
                    if block_start:
                        totals = merge_strips(accumulate_strip(create_strip(), target, item_count), totals)
                    for index in range(VECTORS_PER_STRIP):
                        if item_count >= (index + 1) * LANES:
                            store_vector(target + index * LANES, totals[index])
                        elif item_count > index * LANES:
                            store_vector(target + index * LANES, totals[index], item_count - index * LANES)
        return 0

    return reduce_columns


@kernel_template("cumulative_reduce", _VARIANTS)
def get_cumulative_reduction_kernel(reducer: str) -> KernelFunction:
    combine, _ = _REDUCERS[reducer]

    @jit_intrinsic
    def combine_values(first: Any, second: Any) -> Any:
        return combine(first, second)

    def accumulate_rows(
        task_index: int,
        scratch: FloatPointer,
        x: FloatPointer,
        out: FloatPointer,
        plane_count: int,
        items_per_task: int,
        length: int,
        column_count: int,
    ) -> int:
        """Compute the cumulative reduction along the middle axis of `x` [plane_count, length, column_count]."""
        for plane in range(task_index * items_per_task, min((task_index + 1) * items_per_task, plane_count)):
            plane_start = plane * length * column_count
            for offset in range(plane_start, plane_start + column_count):
                out[offset] = x[offset]
            if column_count < LANES:
                for offset in range(plane_start + column_count, plane_start + length * column_count):
                    out[offset] = combine_values(out[offset - column_count], x[offset])
                continue
            for row_start in range(plane_start + column_count, plane_start + length * column_count, column_count):
                for column in range(0, column_count, LANES):
                    offset = row_start + min(column, column_count - LANES)
                    previous = load_vector(out + (offset - column_count))
                    store_vector(out + offset, combine_values(previous, load_vector(x + offset)))
        return 0

    return accumulate_rows
