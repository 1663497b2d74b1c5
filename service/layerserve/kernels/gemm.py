"""The dense matrix multiplication of dense layers, convolutions, attention, RNN cells and their gradients."""

# ruff: noqa: B023 - numba inlines the inner function at each call, once for each tile height

from functools import reduce
from typing import Any

from layerserve.jit.compiler import KernelFunction, kernel_template
from layerserve.jit.simd import FloatPointer, Int32Pointer, jit_intrinsic, pin_pointer, prevent_unrolling
from layerserve.jit.target import LANES, TILE_HEIGHTS
from layerserve.kernels.epilogue import finish_row, finish_tile
from layerserve.kernels.tiles import (
    Indices,
    Tile,
    add_outer_product,
    get_clamped_pointers,
    get_row_pointers,
    get_strided_pointers,
    load_tile,
    pin_pointers,
    prefetch_for_write,
    prefetch_line,
    store_tile,
)
from layerserve.kernels.vector_math import maximum

# A row of the `tasks` table: the ranges of groups, rows and columns that one task computes.
GROUP_START, GROUP_END, ROW_START, ROW_END, COLUMN_START, COLUMN_END, TASK_FIELD_COUNT = range(7)
# A row of the `groups` table: the offset of each operand.
_X_OFFSET, _WEIGHTS_OFFSET, _BIAS_OFFSET, _ADDEND_OFFSET, _OUT_OFFSET, GROUP_FIELD_COUNT = range(6)
# A row of the `x_vectors` table of the sparse and narrow kernels, which describes one vector of a row of x: its offset
# in the row, its item count, and the depth index of its first item.
VECTOR_OFFSET, VECTOR_ITEM_COUNT, VECTOR_DEPTH_INDEX, VECTOR_FIELD_COUNT = range(4)
_POOL_SIZE = 4  # consecutive rows that the "pooled" mode reduces to their maximum


def get_tile_shape(vector_count: int, mode: str) -> tuple[int, int]:
    """Return the row count and the panel count of a tile whose panels are `vector_count` vectors wide."""
    if mode == "row":  # a single row spans several panels, because hiding the FMA latency takes eight accumulators
        return 1, 8 // vector_count
    height = TILE_HEIGHTS[vector_count]
    if mode == "pooled":
        return height - height % _POOL_SIZE, 1
    return height, 1


@jit_intrinsic
def _pool_rows(sums: Tile) -> Tile:
    windows = [sums[start : start + _POOL_SIZE] for start in range(0, len(sums), _POOL_SIZE)]
    return tuple(tuple(reduce(maximum, column) for column in zip(*window, strict=True)) for window in windows)


@jit_intrinsic
def _select_window_starts(row_indices: Indices) -> Indices:
    return row_indices[::_POOL_SIZE]


@jit_intrinsic
def _keep_all_rows(rows: Any) -> Any:
    return rows


@kernel_template("gemm", ((count, mode) for count in TILE_HEIGHTS for mode in ("tile", "row", "pooled")))
def get_gemm_kernel(vector_count: int, mode: str) -> KernelFunction:
    """Return the kernel for panels of `vector_count` vectors.

    `mode` is "tile" in general, "row" for a single row, or "pooled" to store the maximum of each `_POOL_SIZE` rows.
    """
    height, panel_count = get_tile_shape(vector_count, mode)
    is_single_row = mode == "row"
    is_pooled = mode == "pooled"
    short_height = height if is_pooled else -(-2 * height // 3)
    reduce_rows = _pool_rows if is_pooled else _keep_all_rows
    select_stored_rows = _select_window_starts if is_pooled else _keep_all_rows
    rows_per_result = _POOL_SIZE if is_pooled else 1
    panel_width = vector_count * LANES
    tile_width = panel_count * panel_width
    full_tile_rows = tuple(range(height))
    short_tile_rows = tuple(range(short_height))
    panel_indices = tuple(range(panel_count))
    panel_vectors = tuple(range(vector_count))
    tile_vectors = tuple(range(panel_count * vector_count))

    def run_gemm(
        task_index: int,
        scratch: FloatPointer,
        x: FloatPointer,
        x_row_offsets: Int32Pointer,
        x_item_offsets: Int32Pointer,
        depth: int,
        pass_depth: int,
        weights: FloatPointer,
        weight_row_stride: int,
        panel_stride: int,
        bias: FloatPointer,
        addend: FloatPointer,
        addend_row_offsets: Int32Pointer,
        epilogue_flags: int,
        bounds: FloatPointer,
        out: FloatPointer,
        out_row_offsets: Int32Pointer,
        groups: Int32Pointer,
        tasks: Int32Pointer,
        rows_per_block: int,
        prefetch_stride: int,
        reverse_columns: Int32Pointer,
    ) -> int:
        """Compute `out[row] = clamp(bias + x[row] @ weights + addend[row])`.

        A row of `x` is read in place at `x_item_offsets`, so the same kernel computes convolutions. `weights` is stored
        in panels of `panel_width` columns; it and `bias` must be readable up to a full tile. Each pass sums
        `pass_depth` terms. The order of summation does not depend on the tile, block, pass or task.

        A scan sets `reverse_columns[0]` in every other iteration, so that the "row" mode starts with the weights that
        are still in cache.
        """
        task = tasks + TASK_FIELD_COUNT * task_index
        for group_index in range(task[GROUP_START], task[GROUP_END]):
            group = groups + GROUP_FIELD_COUNT * group_index
            for block_start in range(task[ROW_START], task[ROW_END], rows_per_block):
                block_end = min(block_start + rows_per_block, task[ROW_END])
                for pass_start in range(0, depth, pass_depth):
                    item_offsets = x_item_offsets + pass_start
                    item_count = min(pass_depth, depth - pass_start)
                    is_last_pass = pass_start + item_count == depth
                    partial_sums = scratch  # holds the sums of each tile between passes
                    first_plus_last_column = (
                        task[COLUMN_START]
                        + task[COLUMN_START]
                        + (task[COLUMN_END] - task[COLUMN_START] - 1) // tile_width * tile_width
                    )
                    for forward_column in range(task[COLUMN_START], task[COLUMN_END], tile_width):
                        column = (
                            first_plus_last_column - forward_column
                            if is_single_row and reverse_columns[0]
                            else forward_column
                        )
                        remaining_columns = task[COLUMN_END] - column
                        panel = weights + (
                            group[_WEIGHTS_OFFSET]
                            + column // panel_width * panel_stride
                            + pass_start * weight_row_stride
                        )
                        group_x = pin_pointer(x + group[_X_OFFSET])
                        tile_bias = pin_pointer(bias + (group[_BIAS_OFFSET] + column))
                        tile_out = pin_pointer(out + (group[_OUT_OFFSET] + column))
                        tile_addend = pin_pointer(addend + (group[_ADDEND_OFFSET] + column))
                        next_panel = panel + panel_stride

                        def compute_tile(
                            rows: Indices, first_row: int, next_panel: FloatPointer, partial_sums: FloatPointer
                        ) -> FloatPointer:
                            """Run one pass over one tile, and return `next_panel` advanced past what was prefetched."""
                            if pass_start == 0:
                                sums = load_tile(get_strided_pointers(tile_bias, 0, rows), 0, tile_vectors)
                            else:
                                sums = load_tile(get_strided_pointers(partial_sums, tile_width, rows), 0, tile_vectors)
                            if is_last_pass and not is_single_row:
                                prefetch_for_write(
                                    get_row_pointers(tile_out, out_row_offsets + first_row, select_stored_rows(rows)),
                                    tile_vectors,
                                )
                            x_rows = pin_pointers(get_row_pointers(group_x, x_row_offsets + first_row, rows))
                            remaining_panels = -(-remaining_columns // panel_width)
                            panels = pin_pointers(
                                get_clamped_pointers(panel, panel_stride, remaining_panels, panel_indices)
                            )
                            weight_offset = 0
                            for k in range(item_count):
                                prevent_unrolling()
                                sums = add_outer_product(
                                    sums, x_rows, item_offsets[k], load_tile(panels, weight_offset, panel_vectors)
                                )
                                weight_offset += weight_row_stride
                                if not is_single_row:
                                    prefetch_line(next_panel)
                                    next_panel += prefetch_stride
                            if not is_last_pass:
                                store_tile(get_strided_pointers(partial_sums, tile_width, rows), sums)
                            elif remaining_columns >= tile_width:
                                finish_tile(
                                    reduce_rows(sums),
                                    select_stored_rows(rows),
                                    tile_vectors,
                                    epilogue_flags,
                                    tile_addend,
                                    addend_row_offsets + first_row,
                                    bounds,
                                    tile_out,
                                    out_row_offsets + first_row,
                                )
                            else:
                                staging_rows = get_strided_pointers(partial_sums, tile_width, select_stored_rows(rows))
                                store_tile(staging_rows, reduce_rows(sums))
                                for row in range(first_row, min(first_row + len(rows), block_end), rows_per_result):
                                    finish_row(
                                        partial_sums + (row - first_row) * tile_width,
                                        remaining_columns,
                                        epilogue_flags,
                                        tile_addend + addend_row_offsets[row],
                                        bounds,
                                        tile_out + out_row_offsets[row],
                                    )
                            return next_panel

                        first_row = block_start
                        while first_row < block_end:
                            remaining_rows = block_end - first_row
                            if (
                                is_single_row
                                or remaining_rows > 2 * short_height
                                or short_height < remaining_rows <= height
                            ):
                                next_panel = compute_tile(full_tile_rows, first_row, next_panel, partial_sums)
                                first_row += height
                            else:
                                next_panel = compute_tile(short_tile_rows, first_row, next_panel, partial_sums)
                                first_row += short_height
                            if pass_depth < depth:
                                partial_sums += height * tile_width
        return 0

    return run_gemm
