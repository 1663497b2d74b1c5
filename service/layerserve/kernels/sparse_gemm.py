"""Matrix multiplication that skips zero inputs. After a relu, half of the inputs or more are zero.

Skipping changes no sum if the weights are finite, which the engine checks. Each row has different zeros, so a tile is
one row and every weight is loaded for a single use. The weights of one pass must therefore fit in the L1 cache.
"""

from typing import Any

from layerserve.jit.compiler import KernelFunction, kernel_template
from layerserve.jit.intrinsics import as_int32_pointer, get_address
from layerserve.jit.simd import (
    FloatPointer,
    Int32Pointer,
    get_lane_indices,
    jit_intrinsic,
    pin_pointer,
    prevent_unrolling,
)
from layerserve.jit.target import CACHE_LINE_ITEMS, HAS_AVX2, LANES
from layerserve.kernels.epilogue import finish_row, finish_tile
from layerserve.kernels.gemm import (
    COLUMN_END,
    COLUMN_START,
    ROW_END,
    ROW_START,
    TASK_FIELD_COUNT,
    VECTOR_DEPTH_INDEX,
    VECTOR_FIELD_COUNT,
    VECTOR_ITEM_COUNT,
    VECTOR_OFFSET,
)
from layerserve.kernels.tiles import add_outer_product, load_tile, prefetch_for_write, prefetch_line, store_tile

VECTOR_COUNTS = (8, 10, 12)  # of a panel; fewer than eight accumulators cannot hide the FMA latency
# For each 8-bit mask, the permutation that moves the selected lanes to the front. AVX2 has no compress instruction.
COMPRESS_PERMUTATIONS = [sorted(range(8), key=lambda lane: not mask >> lane & 1) for mask in range(256)]


@jit_intrinsic
def _append_nonzeros(
    x: FloatPointer,
    item_count: int,
    depth_index: int,
    panel_width: int,
    permutations: Int32Pointer,
    values: FloatPointer,
    weight_offsets: Int32Pointer,
) -> Any:
    """Store the nonzero items of one vector of `x` and the offsets of their weight rows, and return their count."""
    inputs = x.load_vector(item_count)
    is_nonzero = inputs.not_equal(0.0)
    mask_bits = is_nonzero.pack_bits()
    if HAS_AVX2 and LANES == 8:
        lane_indices = (permutations + mask_bits * 8).load_vector()
        nonzeros = inputs.permute_lanes(lane_indices)
    else:
        nonzeros = inputs.compress_lanes(is_nonzero)
        lane_indices = get_lane_indices().compress_lanes(is_nonzero)
    values.store_vector(nonzeros)
    weight_offsets.store_vector((lane_indices + depth_index) * panel_width)
    return mask_bits.call_intrinsic("ctpop")


@kernel_template("sparse_gemm", ((vector_count,) for vector_count in VECTOR_COUNTS))
def get_sparse_gemm_kernel(vector_count: int) -> KernelFunction:
    """Return the kernel for panels of `vector_count` vectors."""
    panel_width = vector_count * LANES
    panel_vectors = tuple(range(vector_count))
    single_row = (0,)

    def run_sparse_gemm(
        task_index: int,
        scratch: FloatPointer,
        x: FloatPointer,
        x_row_offsets: Int32Pointer,
        x_vectors: Int32Pointer,
        x_vector_count: int,
        vectors_per_pass: int,
        permutations: Int32Pointer,
        weights: FloatPointer,
        panel_stride: int,
        bias: FloatPointer,
        addend: FloatPointer,
        addend_row_offsets: Int32Pointer,
        epilogue_flags: int,
        bounds: FloatPointer,
        out: FloatPointer,
        out_row_offsets: Int32Pointer,
        tasks: Int32Pointer,
        rows_per_block: int,
        nonzero_capacity: int,
        prefetch_stride: int,
    ) -> int:
        """Compute one group as `run_gemm` does.

        `scratch` holds the sums of a block between passes, and then the block's nonzero inputs for each pass in
        compressed sparse row form: `nonzero_capacity` values, as many weight offsets, and the end index of each row.
        """
        task = tasks + TASK_FIELD_COUNT * task_index
        pass_count = -(-x_vector_count // vectors_per_pass)
        nonzeros = scratch + rows_per_block * panel_width
        pass_stride = 2 * nonzero_capacity + (rows_per_block + CACHE_LINE_ITEMS) // CACHE_LINE_ITEMS * CACHE_LINE_ITEMS
        for block_start in range(task[ROW_START], task[ROW_END], rows_per_block):
            row_count = min(rows_per_block, task[ROW_END] - block_start)
            for row in range(row_count):
                x_row = x + x_row_offsets[block_start + row]
                for pass_index in range(pass_count):
                    values = nonzeros + pass_index * pass_stride
                    weight_offsets = as_int32_pointer(get_address(values + nonzero_capacity))
                    row_ends = weight_offsets + nonzero_capacity
                    end = row_ends[row - 1] + 0 if row else 0  # adding 0 widens the int32 to int64
                    for vector_index in range(
                        pass_index * vectors_per_pass, min((pass_index + 1) * vectors_per_pass, x_vector_count)
                    ):
                        prevent_unrolling()
                        vector = x_vectors + VECTOR_FIELD_COUNT * vector_index
                        end += _append_nonzeros(
                            x_row + vector[VECTOR_OFFSET],
                            vector[VECTOR_ITEM_COUNT],
                            vector[VECTOR_DEPTH_INDEX],
                            panel_width,
                            permutations,
                            values + end,
                            weight_offsets + end,
                        )
                    row_ends[row] = end

            for column in range(task[COLUMN_START], task[COLUMN_END], panel_width):
                panel = pin_pointer(weights + column // panel_width * panel_stride)
                remaining_columns = task[COLUMN_END] - column
                for pass_index in range(pass_count):
                    values = pin_pointer(nonzeros + pass_index * pass_stride)
                    weight_offsets = pin_pointer(as_int32_pointer(get_address(values + nonzero_capacity)))
                    row_ends = weight_offsets + nonzero_capacity
                    index = 0
                    initial_sums, initial_stride = (scratch, panel_width) if pass_index else (bias + column, 0)
                    pass_end = min((pass_index + 1) * vectors_per_pass, x_vector_count)
                    next_weights = panel + x_vectors[VECTOR_FIELD_COUNT * pass_end + VECTOR_DEPTH_INDEX] * panel_width
                    for row in range(row_count):
                        sums = load_tile((initial_sums + row * initial_stride,), 0, panel_vectors)
                        for offset in range(0, prefetch_stride, CACHE_LINE_ITEMS):
                            prevent_unrolling()
                            prefetch_line(next_weights + offset)
                        next_weights += prefetch_stride
                        if pass_index == pass_count - 1:
                            prefetch_for_write((out + (column + out_row_offsets[block_start + row]),), panel_vectors)
                        end = row_ends[row]
                        while index < end:
                            prevent_unrolling()
                            weight_row = load_tile((pin_pointer(panel + weight_offsets[index]),), 0, panel_vectors)
                            sums = add_outer_product(sums, (values,), index, weight_row)
                            index += 1
                        out_row = block_start + row
                        if pass_index == pass_count - 1 and remaining_columns >= panel_width:
                            target = out + column
                            row_addend = addend + column
                            finish_tile(
                                sums,
                                single_row,
                                panel_vectors,
                                epilogue_flags,
                                row_addend,
                                addend_row_offsets + out_row,
                                bounds,
                                target,
                                out_row_offsets + out_row,
                            )
                            continue
                        store_tile((scratch + row * panel_width,), sums)
                        if pass_index == pass_count - 1:
                            target = out + (column + out_row_offsets[out_row])
                            row_addend = addend + (column + addend_row_offsets[out_row])
                            row_sums = scratch + row * panel_width
                            finish_row(row_sums, remaining_columns, epilogue_flags, row_addend, bounds, target)
        return 0

    return run_sparse_gemm
