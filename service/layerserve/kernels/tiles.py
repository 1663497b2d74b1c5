"""Intrinsics on vectors and register tiles, from which the GEMM, Winograd and window kernels are built.

A tile is a tuple of rows, each a tuple of `Vector`s. A kernel specifies the size of a tile with a tuple of indices,
such as (0, 1, 2): the tuple's length is part of its numba type, and its items become constants.
"""

from typing import Any, TypeAlias

from layerserve.jit.simd import FloatPointer, Int32Pointer, Vector, convert_to_int64, jit_intrinsic, pin_pointer, splat
from layerserve.jit.target import CACHE_LINE_ITEMS, LANES

Indices: TypeAlias = tuple[int, ...]
TileRow: TypeAlias = tuple[Vector, ...]
Tile: TypeAlias = tuple[TileRow, ...]
Pointers: TypeAlias = tuple[FloatPointer, ...]


@jit_intrinsic
def get_strided_pointers(base: FloatPointer, stride: int, indices: Indices) -> Pointers:
    return tuple(base + stride * index for index in indices)


@jit_intrinsic
def get_clamped_pointers(base: FloatPointer, stride: int, count: int, indices: Indices) -> Pointers:
    """Return strided pointers, with each index limited to `count - 1`."""
    return tuple(base + stride * _clamp_index(index, count) for index in indices)


def _clamp_index(index: int, count: int) -> Any:
    return convert_to_int64(index).minimum(count - 1)


@jit_intrinsic
def get_row_pointers(base: FloatPointer, row_offsets: Int32Pointer, indices: Indices) -> Pointers:
    """Look up rows in an offset table. Tables repeat their last offset, so a partial tile needs no special code."""
    return tuple(base + row_offsets[index] for index in indices)


@jit_intrinsic
def pin_pointers(pointers: Pointers) -> Pointers:
    return tuple(map(pin_pointer, pointers))


@jit_intrinsic
def create_zero_tile(row_indices: Indices, vector_indices: Indices) -> Tile:
    return ((splat(0.0),) * len(vector_indices),) * len(row_indices)


@jit_intrinsic
def load_tile(rows: Pointers, offset: int, vector_indices: Indices) -> Tile:
    return tuple(tuple((row + offset + index * LANES).load_vector() for index in vector_indices) for row in rows)


@jit_intrinsic
def store_tile(rows: Pointers, tile: Tile) -> None:
    for row, vectors in zip(rows, tile, strict=True):
        for index, vector in enumerate(vectors):
            (row + index * LANES).store_vector(vector)


@jit_intrinsic
def add_outer_product(sums: Tile, rows: Pointers, offset: int, weights: Tile) -> Tile:
    """Add to each row of `sums` its input at `offset` times the concatenated rows of `weights`.

    This is the micro-kernel of the dense, sparse and Winograd matrix multiplications.
    """
    weight_vectors = [vector for panel in weights for vector in panel]
    inputs = (splat(row[offset]) for row in rows)
    return tuple(
        tuple(x.multiply_add(weight, total) for weight, total in zip(weight_vectors, row_sums, strict=True))
        for x, row_sums in zip(inputs, sums, strict=True)
    )


@jit_intrinsic
def add_tiles(first: Tile, second: Tile) -> Tile:
    return tuple(tuple(a + b for a, b in zip(*rows, strict=True)) for rows in zip(first, second, strict=True))


@jit_intrinsic
def clamp_vector(vector: Vector, bounds: FloatPointer) -> Vector:
    """Clamp `vector` to the range from `bounds[0]` to `bounds[1]`."""
    return vector.maximum(splat(bounds[0])).minimum(splat(bounds[1]))


@jit_intrinsic
def apply_lower_bound(tile: Tile, bound: FloatPointer) -> Tile:
    return tuple(tuple(vector.maximum(splat(bound[0])) for vector in row) for row in tile)


@jit_intrinsic
def apply_upper_bound(tile: Tile, bound: FloatPointer) -> Tile:
    return tuple(tuple(vector.minimum(splat(bound[0])) for vector in row) for row in tile)


@jit_intrinsic
def store_clamped_vectors(targets: Pointers, vectors: TileRow, bounds: FloatPointer, item_count: int | None) -> None:
    for target, vector in zip(targets, [clamp_vector(vector, bounds) for vector in vectors], strict=True):
        target.store_vector(vector, item_count)


@jit_intrinsic
def load_vector(source: FloatPointer, item_count: int | None = None) -> Vector:
    return source.load_vector(item_count)


@jit_intrinsic
def store_vector(target: FloatPointer, vector: Vector, item_count: int | None = None) -> None:
    target.store_vector(vector, item_count)


@jit_intrinsic
def add_vectors(first: Vector, second: Vector) -> Vector:
    return first + second


@jit_intrinsic
def prefetch_for_write(rows: Pointers, vector_indices: Indices) -> None:
    """Request the cache lines of a tile before it is stored. Buffers are reused, so another core may own the lines."""
    for row in rows:
        for offset in range(0, len(vector_indices) * LANES, CACHE_LINE_ITEMS):
            (row + offset).prefetch_line(for_write=True)


@jit_intrinsic
def prefetch_line(source: FloatPointer) -> None:
    source.prefetch_line()
