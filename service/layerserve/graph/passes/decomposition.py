"""The pass that expresses some ops in terms of others, so that the engine needs fewer kernels. It runs after fusion."""

import itertools
import math

from layerserve.graph.ops.convolution import Window, conv
from layerserve.graph.ops.elementwise import clip
from layerserve.graph.ops.epilogue import Epilogue
from layerserve.graph.ops.shape import broadcast, full, move_axis, reshape, strided_slice
from layerserve.graph.value import Graph, Shape, Value, name_scope


def decompose_ops(graph: Graph) -> Graph:
    """Return `graph` without transposed convolutions and depthwise convolutions that have a depth multiplier."""
    if not any(x.op in _DECOMPOSITIONS for x in graph.non_constant_values):
        return graph
    return graph.rewrite_values(_decompose_value)


def _decompose_value(original: Value, x: Value) -> Value:
    if x.op not in _DECOMPOSITIONS or not x.size:
        return x
    with name_scope(x.layer_name):
        return _DECOMPOSITIONS[x.op](x)


def _remove_depth_multiplier(x: Value) -> Value:
    """Replace a depthwise convolution that has a depth multiplier with one over repeated channels."""
    images = x.inputs[0]
    group_count = x.attrs["groups"]
    filter_count = x.shape[-1]
    if not 1 < group_count == images.shape[-1] < filter_count:
        return x
    repeated = broadcast(images[..., None], (*images.shape, filter_count // group_count))
    return x.replace_inputs([reshape(repeated, (*images.shape[:-1], filter_count)), *x.inputs[1:]], groups=filter_count)


def _decompose_conv_transpose(x: Value) -> Value:
    """Replace a transposed convolution with one convolution per phase (offset within a stride): none multiplies zeros.

    The `interleave` op writes each of its inputs to the corresponding `ranges` of its result.
    """
    images, kernel = x.inputs[:2]
    window = x.attrs["window"]
    group_count = x.attrs["groups"]
    epilogue = Epilogue.from_value(x)
    grouped_kernel = reshape(kernel, (*kernel.shape[:-1], group_count, -1))
    transposed_kernel = move_axis(move_axis(grouped_kernel, -3, -1), -3, -2)
    kernel = reshape(transposed_kernel, (*window.size, -1, x.shape[-1]))
    parts = []
    regions = []
    for phase in itertools.product(*map(range, map(min, window.strides, x.shape[1:-1]))):
        spatial_ranges = map(range, phase, x.shape[1:-1], window.strides)
        region = (range(x.shape[0]), *spatial_ranges, range(x.shape[-1]))
        addend = None if epilogue.addend is None else strided_slice(broadcast(epilogue.addend, x.shape), region)
        parts.append(_build_phase(images, kernel, window, group_count, region, epilogue._replace(addend=addend)))
        regions.append(region)
    return parts[0] if len(parts) == 1 else Value("interleave", parts, x.shape, x.dtype, ranges=tuple(regions))


def _build_phase(
    images: Value, kernel: Value, window: Window, group_count: int, region: tuple[range, ...], epilogue: Epilogue
) -> Value:
    """Return the elements `region` of a transposed convolution, which all have the same phase."""
    tap_ranges = []
    input_ranges = []
    dilations = []
    pads = []
    for axis, output_indices in enumerate(region[1:-1]):
        stride = window.strides[axis]
        dilation = window.dilations[axis]
        length = images.shape[axis + 1]
        padded_start = output_indices.start + window.pads[axis][0]
        active_taps = [tap for tap in range(window.size[axis]) if (padded_start - tap * dilation) % stride == 0]
        if not active_taps:
            return _apply_epilogue_to_zeros(tuple(map(len, region)), epilogue)
        input_start = (padded_start - active_taps[-1] * dilation) // stride
        input_end = (padded_start - active_taps[0] * dilation) // stride + len(output_indices)
        input_indices = range(max(input_start, 0), min(input_end, length))
        if not input_indices:
            return _apply_epilogue_to_zeros(tuple(map(len, region)), epilogue)
        tap_ranges.append(range(active_taps[-1], -1, -stride // math.gcd(stride, dilation)))
        input_ranges.append(input_indices)
        dilations.append(dilation // math.gcd(stride, dilation))
        pads.append((max(-input_start, 0), max(input_end - length, 0)))
    phase_window = Window(tuple(map(len, tap_ranges)), (1,) * len(tap_ranges), tuple(dilations), tuple(pads))
    phase_images = strided_slice(images, [range(images.shape[0]), *input_ranges, range(images.shape[-1])])
    phase_kernel = strided_slice(kernel, [*tap_ranges, *map(range, kernel.shape[-2:])])
    return _remove_depth_multiplier(epilogue.attach_to_op(conv(phase_images, phase_kernel, phase_window, group_count)))


def _apply_epilogue_to_zeros(shape: Shape, epilogue: Epilogue) -> Value:
    result = full(shape) if epilogue.bias is None else broadcast(epilogue.bias, shape)
    if epilogue.addend is not None:
        result = result + epilogue.addend
    return clip(result, epilogue.low, epilogue.high) if epilogue.has_bounds else result


_DECOMPOSITIONS = {
    "conv": _remove_depth_multiplier,
    "conv_kernel_gradient": _remove_depth_multiplier,
    "conv_transpose": _decompose_conv_transpose,
}
