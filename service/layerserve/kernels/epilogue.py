"""The epilogue of the GEMM kernels: add the addend to the finished sums, clamp them and store them."""

from layerserve.jit.compiler import jit_helper, jit_inline
from layerserve.jit.simd import FloatPointer, Int32Pointer, prevent_unrolling
from layerserve.jit.target import LANES
from layerserve.kernels.tiles import (
    Indices,
    Tile,
    add_tiles,
    add_vectors,
    apply_lower_bound,
    apply_upper_bound,
    clamp_vector,
    get_row_pointers,
    load_tile,
    load_vector,
    store_tile,
    store_vector,
)

# The bits of `epilogue_flags`. A bound costs as much as a multiply-add, so unused bounds are skipped.
HAS_ADDEND = 1
HAS_LOWER_BOUND = 2
HAS_UPPER_BOUND = 4


@jit_inline
def clamp_tile(sums: Tile, epilogue_flags: int, bounds: FloatPointer) -> Tile:
    if epilogue_flags & HAS_LOWER_BOUND:
        prevent_unrolling()  # also stops LLVM from converting the branch into a select
        sums = apply_lower_bound(sums, bounds)
    if epilogue_flags & HAS_UPPER_BOUND:
        prevent_unrolling()
        sums = apply_upper_bound(sums, bounds + 1)
    return sums


@jit_inline
def finish_tile(
    sums: Tile,
    row_indices: Indices,
    vector_indices: Indices,
    epilogue_flags: int,
    addend: FloatPointer,
    addend_row_offsets: Int32Pointer,
    bounds: FloatPointer,
    out: FloatPointer,
    out_row_offsets: Int32Pointer,
) -> None:
    """Apply the epilogue to a tile of full width, and store the tile."""
    if epilogue_flags & HAS_ADDEND:
        sums = add_tiles(sums, load_tile(get_row_pointers(addend, addend_row_offsets, row_indices), 0, vector_indices))
    store_tile(get_row_pointers(out, out_row_offsets, row_indices), clamp_tile(sums, epilogue_flags, bounds))


@jit_helper
def finish_row(
    sums: FloatPointer,
    column_count: int,
    epilogue_flags: int,
    addend: FloatPointer,
    bounds: FloatPointer,
    out: FloatPointer,
) -> None:
    """Apply the epilogue to one row that is narrower than a tile, and store the row."""
    for column in range(0, column_count, LANES):
        prevent_unrolling()
        y = load_vector(sums + column)
        if epilogue_flags & HAS_ADDEND:
            y = add_vectors(y, load_vector(addend + column, column_count - column))
        if column_count - column >= LANES:
            store_vector(out + column, clamp_vector(y, bounds))
        else:
            store_vector(out + column, clamp_vector(y, bounds), column_count - column)
