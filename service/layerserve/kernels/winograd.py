"""Convolution by Winograd's minimal filtering algorithm, which needs up to four times fewer multiplications.

Along one axis, F(m, r) computes m outputs of a filter with r taps from m + r - 1 products. The inputs and the filter
are evaluated as polynomials at that many points (zero, pairs +p and -p, and infinity), multiplied, and interpolated.
With channels, the product at each point is a matrix multiplication.

Patches with a non-finite or disproportionately large input are computed again by `winograd_fallback`.
"""

# ruff: noqa: B023 - numba inlines the inner functions at each call, once for each tile size

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from layerserve.jit.compiler import KernelFunction, kernel_template
from layerserve.jit.simd import FloatPointer, Int32Pointer, Vector, jit_intrinsic, pin_pointer, prevent_unrolling
from layerserve.jit.target import CACHE_LINE_ITEMS, LANES, TILE_HEIGHTS
from layerserve.kernels.epilogue import HAS_ADDEND, clamp_tile
from layerserve.kernels.tiles import (
    Indices,
    Pointers,
    Tile,
    add_outer_product,
    add_vectors,
    clamp_vector,
    create_zero_tile,
    get_strided_pointers,
    load_tile,
    load_vector,
    store_tile,
    store_vector,
)
from layerserve.kernels.vector_math import maximum
from layerserve.kernels.winograd_fallback import (
    MAX_ENERGY_RATIO,
    convolve_patch,
    create_zero_energy,
    has_outlier,
    sum_lanes,
)

# The positive points for each point count. They are exact in binary, and 5/8 with 3/2 gives a third of the rounding
# error of the conventional 1 and 2.
_POSITIVE_POINTS = {4: (1.0,), 6: (0.625, 1.5), 8: (0.5, 1.0, 2.0)}
VECTOR_COUNTS = (2, 4) if 4 in TILE_HEIGHTS else (2,)  # of a panel
TILE_HEIGHT = 6  # in patches
SHORT_TILE_HEIGHT = 4
MAX_PATCHES_PER_BLOCK = 60
# A row of the `patches` table: the offset of each operand, and the size of the part that lies inside the output.
_X_OFFSET, _OUT_OFFSET, _ADDEND_OFFSET, _PATCH_HEIGHT, _PATCH_WIDTH, _PATCH_FIELD_COUNT = range(6)
# A row of the `tasks` table: the ranges of patches and panels that one task computes.
_PATCH_START, _PATCH_END, _PANEL_START, _PANEL_END, _TASK_FIELD_COUNT = range(5)


class WinogradTransform(NamedTuple):
    """The transforms of F(output_count, tap_count) along one axis."""

    output_count: int
    tap_count: int

    def __str__(self) -> str:
        return f"{self.output_count}of{self.tap_count}"

    @property
    def point_count(self) -> int:
        return self.output_count + self.tap_count - 1

    def build_filter_matrix(self) -> NDArray[np.float64]:
        """Return the [point_count, tap_count] filter transform, which includes the divisors of the interpolation."""
        if self.point_count == 1:
            return np.ones((1, 1))
        points = np.array([0.0, *[sign * point for point in _POSITIVE_POINTS[self.point_count] for sign in (1, -1)]])
        divisors = (points[:, None] - points + np.eye(len(points))).prod(1)
        finite_rows = np.vander(points, self.tap_count, increasing=True) / divisors[:, None]
        return np.vstack([finite_rows, np.eye(self.tap_count)[-1]])

    def transform_inputs(self, x: Sequence[Vector]) -> list[Vector]:
        """Map the inputs `x` to the points. The points +p and -p share their even and odd terms."""
        if self.point_count == 1:
            return list(x)
        points = _POSITIVE_POINTS[self.point_count]
        squares = [point * point for point in points]
        results = [_compute_weighted_sum(np.poly(squares)[::-1], x[0::2])]
        for point in points:
            coefficients = np.atleast_1d(np.poly([square for square in squares if square != point * point]))[::-1]
            even = _compute_weighted_sum(coefficients, x[2::2])
            odd = _compute_weighted_sum(coefficients, x[1:-1:2])
            results += [_compute_weighted_sum((point, 1), (odd, even)), _compute_weighted_sum((-point, 1), (odd, even))]
        return [*results, _compute_weighted_sum(np.poly(squares)[::-1], x[1::2])]

    def transform_outputs(self, x: Sequence[Vector]) -> list[Vector]:
        """Map the products `x` at the points to the outputs."""
        if self.point_count == 1:
            return list(x)
        pairs = list(zip(x[1:-1:2], x[2:-1:2], strict=True))
        sums = [a + b for a, b in pairs]
        differences = [a - b for a, b in pairs]
        results = []
        for output_index in range(self.output_count):
            factors = [point**output_index for point in _POSITIVE_POINTS[self.point_count]]
            terms = list(differences if output_index % 2 else sums)
            if output_index in (0, self.output_count - 1):  # the points zero and infinity contribute only here
                factors.append(1.0)
                terms.append(x[0] if output_index == 0 else x[-1])
            results.append(_compute_weighted_sum(factors, terms))
        return results


def _compute_weighted_sum(factors: Any, vectors: Sequence[Vector]) -> Vector:
    *terms, (last_factor, last_vector) = zip(map(float, factors), vectors, strict=True)
    total = last_vector if last_factor == 1 else last_vector * last_factor
    for factor, vector in terms:
        if factor == 1:
            total = total + vector
        elif factor == -1:
            total = total - vector
        else:
            total = vector.multiply_add(factor, total)
    return total


IDENTITY_TRANSFORM = WinogradTransform(1, 1)
# (vertical, horizontal). Eight points are accurate enough along one axis only.
TRANSFORM_PAIRS = [
    (WinogradTransform(4, 3), WinogradTransform(4, 3)),
    (WinogradTransform(2, 3), WinogradTransform(2, 3)),
    (IDENTITY_TRANSFORM, WinogradTransform(4, 3)),
    (IDENTITY_TRANSFORM, WinogradTransform(4, 5)),
]


def _add_squares(total: Vector | None, vectors: Sequence[Vector]) -> Vector:
    """Return `total` plus the squares of `vectors`. It is added last, which keeps the dependency chains short."""
    squares = vectors[0] * vectors[0]
    for vector in vectors[1:]:
        squares = vector.multiply_add(vector, squares)
    return squares if total is None else total + squares


def _iterate_pointers(start: FloatPointer, stride: int, count: int) -> Iterator[FloatPointer]:
    """Advance one pinned pointer. Otherwise LLVM would precompute every offset and spill them all to the stack."""
    for _ in range(count):
        yield start
        start = pin_pointer(start + stride)


def compute_product_stride(vector_count: int) -> int:
    """Return the stride between the products of adjacent points, for panels of `vector_count` vectors.

    It is an odd number of cache lines, which maps the points to different cache sets.
    """
    line_count = (MAX_PATCHES_PER_BLOCK + SHORT_TILE_HEIGHT) * vector_count * LANES // CACHE_LINE_ITEMS
    return (line_count + 1) * CACHE_LINE_ITEMS


@kernel_template("winograd", ((*pair, vector_count) for pair in TRANSFORM_PAIRS for vector_count in VECTOR_COUNTS))
def get_winograd_kernel(
    vertical: WinogradTransform, horizontal: WinogradTransform, vector_count: int
) -> KernelFunction:
    """Return the kernel for these transforms and for panels of `vector_count` vectors."""
    point_count = vertical.point_count * horizontal.point_count
    panel_width = vector_count * LANES
    product_stride = compute_product_stride(vector_count)
    patch_width = horizontal.output_count
    full_tile_rows = tuple(range(TILE_HEIGHT))
    short_tile_rows = tuple(range(SHORT_TILE_HEIGHT))
    panel_vectors = tuple(range(vector_count))
    prefetch_count = panel_width * LANES // (2 * CACHE_LINE_ITEMS)  # half of the weight lines of one channel vector

    @jit_intrinsic
    def transform_input_patch(
        source: FloatPointer,
        row_stride: int,
        pixel_stride: int,
        target: FloatPointer,
        point_stride: int,
        mean_squares: FloatPointer,
        energy: FloatPointer,
    ) -> None:
        """Transform one vector of channels of one patch, and add to its `energy`. Points are in column-major order."""
        rows = []
        squares = None
        for row in _iterate_pointers(source, row_stride, vertical.point_count):
            inputs = [pixel.load_vector() for pixel in _iterate_pointers(row, pixel_stride, horizontal.point_count)]
            squares = _add_squares(squares, inputs)
            rows.append(horizontal.transform_inputs(inputs))
        assert squares is not None
        energy.store_vector(squares.multiply_add(mean_squares.load_vector(), energy.load_vector()))
        results = (vector for column in zip(*rows, strict=True) for vector in vertical.transform_inputs(column))
        for vector, pointer in zip(results, _iterate_pointers(target, point_stride, point_count), strict=True):
            pointer.store_vector(vector)

    @jit_intrinsic
    def transform_output_patch(source: FloatPointer) -> Tile:
        pointers = [source + product_stride * point for point in range(point_count)]
        columns = [
            vertical.transform_outputs([x.load_vector() for x in pointers[start : start + vertical.point_count]])
            for start in range(0, point_count, vertical.point_count)
        ]
        return tuple(tuple(horizontal.transform_outputs(row)) for row in zip(*columns, strict=True))

    @jit_intrinsic
    def pool_patch(patch: Tile) -> Tile:
        """Return the maximum of each 2x2 window. The case of a single row must compile, but never runs."""
        rows: Sequence[Sequence[Vector]] = patch
        if len(patch) > 1:
            rows = [list(map(maximum, *pair)) for pair in zip(patch[::2], patch[1::2], strict=True)]
        return tuple(tuple(map(maximum, row[::2], row[1::2])) for row in rows)

    @jit_intrinsic
    def add_bias(patch: Tile, bias: FloatPointer) -> Tile:
        return tuple(tuple(vector + bias.load_vector() for vector in row) for row in patch)

    @jit_intrinsic
    def store_patch(target: FloatPointer, row_stride: int, pixel_stride: int, patch: Tile) -> None:
        for row, vectors in zip(_iterate_pointers(target, row_stride, len(patch)), patch, strict=True):
            for pixel, vector in zip(_iterate_pointers(row, pixel_stride, len(vectors)), vectors, strict=True):
                pixel.store_vector(vector)

    @jit_intrinsic
    def prefetch_weights(start: FloatPointer, stride: int) -> None:
        for pointer in _iterate_pointers(start, stride, prefetch_count):
            pointer.prefetch_line()

    @jit_intrinsic
    def add_channel_vector(sums: Tile, source: FloatPointer, weights: FloatPointer, rows: Indices) -> Tile:
        for lane in range(LANES):
            weight_row = load_tile((weights,), lane * panel_width, panel_vectors)
            sums = add_outer_product(sums, get_strided_pointers(source, LANES, rows), lane, weight_row)
        return sums

    def run_winograd(
        task_index: int,
        scratch: FloatPointer,
        x: FloatPointer,
        x_row_stride: int,
        x_pixel_stride: int,
        channel_offsets: Int32Pointer,
        depth: int,
        weights: FloatPointer,
        bias: FloatPointer,
        column_offsets: Int32Pointer,
        addend: FloatPointer,
        addend_row_stride: int,
        addend_pixel_stride: int,
        epilogue_flags: int,
        is_pooled: int,
        bounds: FloatPointer,
        out: FloatPointer,
        out_row_stride: int,
        out_pixel_stride: int,
        patches: Int32Pointer,
        tasks: Int32Pointer,
        patches_per_block: int,
        input_point_stride: int,
        prefetch_stride: int,
        mean_squares: FloatPointer,
        direct_weights: FloatPointer,
        tap_offsets: Int32Pointer,
        tap_count: int,
        channel_count: int,
        filter_count: int,
    ) -> int:
        """Convolve a range of `patches` with a range of weight panels.

        The sum runs over `depth` vectors of input channels, at `channel_offsets`. `weights` has shape
        [panels, points, depth * LANES, panel_width]. Each vector of a panel is stored at its entry in
        `column_offsets`, or skipped if that is negative. If `is_pooled`, `out` gets the maximum of each 2x2 window.

        `mean_squares` has shape [depth, LANES], and holds the mean square of each channel's weights. `direct_weights`
        has shape [tap_count, channel_count, filter_count], and each tap is at its entry in `tap_offsets`.

        `scratch` holds the transformed inputs of one block, [points, tiles, depth, rows, LANES], then the products of
        one panel, [points, patches, panel_width], then one output patch, and then the energies, [patches, LANES].
        """
        task = tasks + _TASK_FIELD_COUNT * task_index
        products = scratch + point_count * input_point_stride
        staging_patch = products + point_count * product_stride
        energies = staging_patch + point_count * LANES
        for block_start in range(task[_PATCH_START], task[_PATCH_END], patches_per_block):
            patch_count = min(patches_per_block, task[_PATCH_END] - block_start)
            for row in range(patch_count):
                store_vector(energies + row * LANES, create_zero_energy())
            # Full tiles, followed by up to two short ones where that wastes fewer rows.
            short_tile_count = (0, 2, 2, 1, 1, 0)[patch_count % TILE_HEIGHT] if patch_count > SHORT_TILE_HEIGHT else 1
            full_tile_count = -(-(patch_count - short_tile_count * SHORT_TILE_HEIGHT) // TILE_HEIGHT)
            for tile in range(full_tile_count + short_tile_count):
                first_row = tile * TILE_HEIGHT - max(tile - full_tile_count, 0) * (TILE_HEIGHT - SHORT_TILE_HEIGHT)
                height = TILE_HEIGHT if tile < full_tile_count else SHORT_TILE_HEIGHT
                for vector_index in range(depth):
                    target = scratch + (first_row * depth + vector_index * height) * LANES
                    for row in range(min(height, patch_count - first_row)):
                        prevent_unrolling()
                        x_offset = patches[_PATCH_FIELD_COUNT * (block_start + first_row + row) + _X_OFFSET]
                        source = x + (x_offset + channel_offsets[vector_index])
                        transform_input_patch(
                            source,
                            x_row_stride,
                            x_pixel_stride,
                            target + row * LANES,
                            input_point_stride,
                            mean_squares + vector_index * LANES,
                            energies + (first_row + row) * LANES,
                        )

            for panel in range(task[_PANEL_START], task[_PANEL_END]):
                for point in range(point_count):
                    matrix = pin_pointer(weights + (panel * point_count + point) * depth * LANES * panel_width)
                    source = pin_pointer(scratch + point * input_point_stride)
                    target = pin_pointer(products + point * product_stride)
                    next_weights = matrix + max(depth, 16) * LANES * panel_width

                    def multiply_tile(
                        rows: Indices, source: FloatPointer, target: FloatPointer, next_weights: FloatPointer
                    ) -> Pointers:
                        """Multiply one tile of inputs by `matrix`, and return the three pointers for the next tile."""
                        sums = create_zero_tile(rows, panel_vectors)
                        for vector_index in range(depth):
                            prevent_unrolling()
                            if prefetch_stride:
                                prefetch_weights(next_weights, prefetch_stride)
                            sums = add_channel_vector(sums, source, matrix + vector_index * LANES * panel_width, rows)
                            source = source + len(rows) * LANES
                            next_weights = next_weights + prefetch_count * prefetch_stride
                        store_tile(get_strided_pointers(target, panel_width, rows), sums)
                        return source, target + len(rows) * panel_width, next_weights

                    for _ in range(full_tile_count):
                        source, target, next_weights = multiply_tile(full_tile_rows, source, target, next_weights)
                    for _ in range(short_tile_count):
                        source, target, next_weights = multiply_tile(short_tile_rows, source, target, next_weights)

                for row in range(patch_count):
                    patch = patches + _PATCH_FIELD_COUNT * (block_start + row)
                    for vector_index in range(vector_count):
                        prevent_unrolling()
                        column = column_offsets[panel * vector_count + vector_index]
                        if column < 0:
                            break

                        def finish_patch(results: Tile) -> None:
                            target = out + (patch[_OUT_OFFSET] + column)
                            is_full = patch[_PATCH_HEIGHT] * patch[_PATCH_WIDTH] == len(results) * len(results[0])
                            if is_full and not epilogue_flags & HAS_ADDEND:
                                clamped = clamp_tile(results, epilogue_flags, bounds)
                                store_patch(target, out_row_stride, out_pixel_stride, clamped)
                                return
                            store_patch(staging_patch, patch_width * LANES, LANES, results)
                            for i in range(patch[_PATCH_HEIGHT]):
                                for j in range(patch[_PATCH_WIDTH]):
                                    prevent_unrolling()
                                    y = load_vector(staging_patch + (i * patch_width + j) * LANES)
                                    if epilogue_flags & HAS_ADDEND:
                                        addend_offset = (
                                            patch[_ADDEND_OFFSET]
                                            + column
                                            + i * addend_row_stride
                                            + j * addend_pixel_stride
                                        )
                                        y = add_vectors(y, load_vector(addend + addend_offset))
                                    out_offset = i * out_row_stride + j * out_pixel_stride
                                    store_vector(target + out_offset, clamp_vector(y, bounds))

                        patch_products = products + (row * panel_width + vector_index * LANES)
                        if is_pooled:
                            finish_patch(add_bias(pool_patch(transform_output_patch(patch_products)), bias + column))
                        else:
                            finish_patch(add_bias(transform_output_patch(patch_products), bias + column))

            # Overwriting the results afterwards keeps the loops above free of branches.
            for row in range(patch_count):
                prevent_unrolling()
                energy = sum_lanes(load_vector(energies + row * LANES))
                if energy <= MAX_ENERGY_RATIO:
                    continue
                patch = patches + _PATCH_FIELD_COUNT * (block_start + row)
                pool_size = 2 if is_pooled else 1
                if has_outlier(
                    energy,
                    x + patch[_X_OFFSET],
                    x_row_stride,
                    x_pixel_stride,
                    patch[_PATCH_HEIGHT] * pool_size,
                    patch[_PATCH_WIDTH] * pool_size,
                    tap_offsets,
                    tap_count,
                    channel_count,
                    mean_squares,
                ):
                    convolve_patch(
                        products,
                        x + patch[_X_OFFSET],
                        x_row_stride,
                        x_pixel_stride,
                        patch[_PATCH_HEIGHT],
                        patch[_PATCH_WIDTH],
                        tap_offsets,
                        tap_count,
                        channel_count,
                        direct_weights,
                        filter_count,
                        bias,
                        column_offsets + task[_PANEL_START] * vector_count,
                        (task[_PANEL_END] - task[_PANEL_START]) * vector_count,
                        addend + patch[_ADDEND_OFFSET],
                        addend_row_stride,
                        addend_pixel_stride,
                        epilogue_flags,
                        is_pooled,
                        bounds,
                        out + patch[_OUT_OFFSET],
                        out_row_stride,
                        out_pixel_stride,
                    )
        return 0

    return run_winograd
