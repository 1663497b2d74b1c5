"""The pass that avoids computing pixels that no later op reads.

A pooling drops an odd last row, and a 1x1 convolution with stride 2 skips three pixels in four. The convolutions and
elementwise ops before them then need not compute those pixels.
"""

import math
from typing import TypeAlias

from layerserve.graph.ops.convolution import Window
from layerserve.graph.ops.shape import strided_slice
from layerserve.graph.ops.traits import ELEMENTWISE_OPS
from layerserve.graph.value import Graph, Value

_Region: TypeAlias = tuple[range, ...]  # the indices on each axis; every range starts at 0

_WINDOW_OPS = frozenset(("conv", "pool"))
_CROPPABLE_OPS = _WINDOW_OPS | ELEMENTWISE_OPS


def propagate_crops(graph: Graph) -> Graph:
    """Return `graph` with each convolution, pooling and elementwise op cropped to the region that its users read."""
    if not any(max(x.attrs["window"].strides) > 1 for x in graph.non_constant_values if x.op in _WINDOW_OPS):
        return graph
    required_regions = {x: _get_full_region(x) for x in graph.outputs}
    input_regions: dict[Value, list[_Region]] = {}
    for x in reversed(graph.non_constant_values):
        if x.op not in _CROPPABLE_OPS or not x.size:
            required_regions[x] = _get_full_region(x)
            input_regions[x] = [_get_full_region(source) for source in x.inputs]
        else:
            input_regions[x] = [_compute_input_region(x, required_regions[x], index) for index in range(len(x.inputs))]
        for source, region in zip(x.inputs, input_regions[x], strict=True):
            if source.is_constant:
                required_regions[source] = _get_full_region(source)
            else:
                required_regions[source] = _merge_regions(required_regions.get(source, region), region)

    def crop_value(original: Value, x: Value) -> Value:
        region = required_regions[original]
        input_pairs = list(zip(original.inputs, x.inputs, strict=True))
        if region == _get_full_region(original) and all(old.shape == new.shape for old, new in input_pairs):
            return x
        inputs = [
            _slice_region(new, required_regions[old], input_region)
            for (old, new), input_region in zip(input_pairs, input_regions[original], strict=True)
        ]
        attrs = dict(x.attrs)
        if "window" in attrs:
            attrs["window"] = _compute_cropped_window(original.attrs["window"], region, input_regions[original][0])
        result = Value(x.op, inputs, tuple(map(len, region)), x.dtype, **attrs)
        result.layer_name = x.layer_name
        return result

    return graph.rewrite_values(crop_value)


def _get_full_region(x: Value) -> _Region:
    return tuple(map(range, x.shape))


def _merge_regions(first: _Region, second: _Region) -> _Region:
    """Return a region that contains both."""
    axes = zip(first, second, strict=True)
    return tuple(a if a == b else range(0, max(a[-1], b[-1]) + 1, math.gcd(a.step, b.step)) for a, b in axes)


def _compute_input_region(x: Value, output_region: _Region, input_index: int) -> _Region:
    """Return the region of one input that `x` reads to compute `output_region`."""
    source = x.inputs[input_index]
    if "window" in x.attrs and input_index == 1:  # a convolution's kernel
        return _get_full_region(source)
    if "window" not in x.attrs or input_index > 1:  # an operand that broadcasts
        aligned_region = output_region[len(output_region) - source.rank :]
        axes = zip(source.shape, aligned_region, strict=True)
        return tuple(range(1) if size == 1 else indices for size, indices in axes)
    window = x.attrs["window"]
    spatial_ranges = []
    for axis, indices in enumerate(output_region[1:-1]):
        stride = window.strides[axis]
        length = source.shape[axis + 1]
        padding_before = window.pads[axis][0]
        end = indices[-1] * stride + window.dilated_size[axis] - padding_before
        is_subsampling = window.size[axis] == 1 and not padding_before and end <= length
        spatial_ranges.append(
            range(0, end, stride * indices.step) if is_subsampling else range(max(min(end, length), 1))
        )
    return (output_region[0], *spatial_ranges, range(source.shape[-1]))


def _compute_cropped_window(window: Window, output_region: _Region, input_region: _Region) -> Window:
    """Return the window that computes `output_region` from an input that holds only `input_region`."""
    strides = []
    pads = []
    for axis, (output_indices, input_indices) in enumerate(zip(output_region[1:-1], input_region[1:-1], strict=True)):
        stride = window.strides[axis] * output_indices.step // input_indices.step
        padding_before = window.pads[axis][0]
        padded_length = (len(output_indices) - 1) * stride + window.dilated_size[axis]
        strides.append(stride)
        pads.append((padding_before, max(padded_length - padding_before - len(input_indices), 0)))
    return Window(window.size, tuple(strides), window.dilations, tuple(pads))


def _slice_region(x: Value, stored_region: _Region, requested_region: _Region) -> Value:
    """Return `requested_region` of a value of which `x` holds only `stored_region`."""
    ranges = []
    for stored, requested in zip(stored_region, requested_region, strict=True):
        step = max(requested.step // stored.step, 1)
        ranges.append(range(0, len(requested) * step, step))
    return strided_slice(x, ranges)
