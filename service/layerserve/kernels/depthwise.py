"""Depthwise convolution for the common filter widths and strides. Inputs must be padded already.

Other shapes use the "weighted" mode of the sliding window kernel in `pooling`.
"""

from layerserve.jit.compiler import KernelFunction, kernel_template
from layerserve.jit.simd import FloatPointer, Int32Pointer, Vector, jit_intrinsic, prevent_unrolling
from layerserve.jit.target import CACHE_LINE_ITEMS, LANES
from layerserve.kernels.tiles import (
    Indices,
    TileRow,
    get_strided_pointers,
    load_vector,
    prefetch_for_write,
    store_clamped_vectors,
)

OUTPUT_TILE_WIDTH = 7  # in pixels; the widths in most image networks are multiples of seven
VARIANTS = [(3, 1), (3, 2), (5, 1), (5, 2), (7, 1)]  # (filter width, stride)


@jit_intrinsic
def _repeat_vector(vector: Vector, indices: Indices) -> TileRow:
    return (vector,) * len(indices)


@kernel_template("depthwise", VARIANTS)
def get_depthwise_kernel(filter_width: int, stride: int) -> KernelFunction:
    """Return a kernel that computes adjacent outputs of a row together, so that it loads their shared inputs once."""
    tile_pixels = tuple(range(OUTPUT_TILE_WIDTH))

    @jit_intrinsic
    def add_filter_row(
        sums: TileRow, x_row: FloatPointer, pixel_stride: int, weights: FloatPointer, channel_count: int
    ) -> TileRow:
        taps = [(weights + channel_count * tap).load_vector() for tap in range(filter_width)]
        results = list(sums)
        for input_index in range((OUTPUT_TILE_WIDTH - 1) * stride + filter_width):
            x = (x_row + pixel_stride * input_index).load_vector()
            for output_index in range(OUTPUT_TILE_WIDTH):
                if 0 <= (tap := input_index - output_index * stride) < filter_width:
                    results[output_index] = x.multiply_add(taps[tap], results[output_index])
        return tuple(results)

    @jit_intrinsic
    def prefetch_next_tile(source: FloatPointer, last_row_offset: Int32Pointer, row_step: int) -> None:
        """Prefetch a part of the next tile's uncached input rows, whose strides the hardware prefetcher misses."""
        for row in range(stride):
            for offset in range(0, OUTPUT_TILE_WIDTH * stride * LANES, CACHE_LINE_ITEMS):
                (source + last_row_offset[0 - row_step * row] + offset).prefetch_line()

    def run_depthwise(
        task_index: int,
        scratch: FloatPointer,
        x: FloatPointer,
        x_row_offsets: Int32Pointer,
        x_pixel_stride: int,
        filter_row_offsets: Int32Pointer,
        filter_row_count: int,
        weights: FloatPointer,
        bias: FloatPointer,
        bounds: FloatPointer,
        out: FloatPointer,
        out_row_offsets: Int32Pointer,
        out_pixel_stride: int,
        row_count: int,
        items_per_task: int,
        out_width: int,
        channel_count: int,
    ) -> int:
        """Compute rows of `out_width` pixels. `filter_row_offsets` has the offset in `x` of each row of the window.

        The last tile of a row and the last vector of channels overlap their predecessors, so neither needs a mask.
        """
        for row in range(task_index * items_per_task, min((task_index + 1) * items_per_task, row_count)):
            for tile_start in range(0, out_width, OUTPUT_TILE_WIDTH):
                first_pixel = min(tile_start, out_width - OUTPUT_TILE_WIDTH)
                source = x + (x_row_offsets[row] + first_pixel * stride * x_pixel_stride)
                target = out + (out_row_offsets[row] + first_pixel * out_pixel_stride)
                for vector_start in range(0, channel_count, LANES):
                    channel = min(vector_start, channel_count - LANES)
                    sums = _repeat_vector(load_vector(bias + channel), tile_pixels)
                    prefetch_for_write((target + OUTPUT_TILE_WIDTH * (out_pixel_stride + vector_start),), tile_pixels)
                    prefetch_next_tile(
                        source
                        + (OUTPUT_TILE_WIDTH * stride * x_pixel_stride + vector_start * OUTPUT_TILE_WIDTH * stride),
                        filter_row_offsets + (filter_row_count - 1),
                        min(filter_row_count, 2) - 1,
                    )
                    for filter_row in range(filter_row_count):
                        prevent_unrolling()
                        row_weights = weights + (filter_row * filter_width * channel_count + channel)
                        x_row = source + (filter_row_offsets[filter_row] + channel)
                        sums = add_filter_row(sums, x_row, x_pixel_stride, row_weights, channel_count)
                    targets = get_strided_pointers(target + channel, out_pixel_stride, tile_pixels)
                    store_clamped_vectors(targets, sums, bounds, None)
        return 0

    return run_depthwise
