"""Raw ops for neural networks that no layer or function in a Keras file corresponds to, and tfjs's fused ops."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import reduce

from layerserve import graph as g
from layerserve.errors import ShapeError
from layerserve.graph import Value
from layerserve.layers import activations
from layerserve.layers.framework_ops import nn
from layerserve.layers.framework_ops.definition import cast_if_specified, graph_op
from layerserve.layers.framework_ops.dynamic import NodeContext
from layerserve.layers.framework_ops.nn import Sizes, apply_in_data_format, build_window
from layerserve.spec import FLOAT_DTYPES

MAX_LRN_RADIUS = 256

Paddings = Sequence[Sequence[int]]


@graph_op("Conv2DBackpropInput Conv3DBackpropInputV2")
def conv_transpose(
    shape: Sequence[int],
    kernel: Value,
    y: Value,
    strides: Sizes,
    padding: str,
    data_format: str = "",
    dilations: Sizes = 1,
    explicit_paddings: Sequence[int] = (),
) -> Value:
    """Return the transposed convolution of `y`. `shape` is that of the result, or of its spatial axes."""
    if len(shape) != y.rank:
        shape = (y.shape[0], *shape, kernel.shape[-2])
    elif data_format.startswith("NC"):
        shape = (shape[0], *shape[2:], shape[1])
    options = (kernel.shape[:-2], strides, dilations)
    window = build_window(tuple(shape), padding, data_format, *options, explicit_paddings=explicit_paddings)
    groups = shape[-1] // kernel.shape[-2]
    return apply_in_data_format(
        y, data_format, lambda y: g.conv_transpose(y, g.cast(kernel, "float32"), window, shape[1:-1], groups)
    )


@graph_op("SpaceToBatchND")
def space_to_batch(
    x: Value, block_shape: Sequence[int], paddings: Paddings, context: NodeContext | None = None
) -> Value:
    count = len(block_shape)
    padded = g.pad(x, [(0, 0), *paddings, *[(0, 0)] * (x.rank - 1 - count)])
    sizes = [size // block for size, block in zip(padded.shape[1:], block_shape, strict=False)]
    inner_shape = x.shape[count + 1 :]
    split_sizes = [size for pair in zip(sizes, block_shape, strict=True) for size in pair]
    blocks = g.reshape(padded, (x.shape[0], *split_sizes, *inner_shape))
    order = [*range(2, 2 * count + 1, 2), 0, *range(1, 2 * count, 2), *range(2 * count + 1, blocks.rank)]
    y = g.reshape(g.transpose(blocks, order), (x.shape[0] * math.prod(block_shape), *sizes, *inner_shape))
    if context is not None:
        context.space_to_batch_operands[y] = (padded, list(block_shape))
    return y


@graph_op("BatchToSpaceND")
def batch_to_space(x: Value, block_shape: Sequence[int], crops: Paddings, context: NodeContext | None = None) -> Value:
    y = None if context is None else _try_restore_dilated_conv(context, x, list(block_shape))
    if y is None:
        count = len(block_shape)
        row_count = x.shape[0] // math.prod(block_shape)
        blocks = g.reshape(x, (*block_shape, row_count, *x.shape[1:]))
        spatial_axes = [axis for index in range(count) for axis in (count + 1 + index, index)]
        sizes = [size * block for size, block in zip(x.shape[1:], block_shape, strict=False)]
        y = g.transpose(blocks, [count, *spatial_axes, *range(2 * count + 1, blocks.rank)])
        y = g.reshape(y, (row_count, *sizes, *x.shape[count + 1 :]))
    for axis, (before, after) in enumerate(crops, 1):
        if min(before, after) < 0 or before + after > y.shape[axis]:
            raise ShapeError(f"cannot crop {before} and {after} elements from an axis of size {y.shape[axis]}")
        y = g.slice_axis(y, axis, before, y.shape[axis] - after)
    return y


def _try_restore_dilated_conv(context: NodeContext, x: Value, block_shape: list[int]) -> Value | None:
    """Return BatchToSpaceND of `x` as one dilated convolution, if `x` is a convolution of a SpaceToBatchND.

    That is how TensorFlow writes most dilated convolutions. The restored one keeps the rows of a batch independent.
    """
    conv = x.inputs[0] if x.op == "reshape" else x
    if conv.op != "conv":
        return None
    images, kernel = conv.inputs
    window = conv.attrs["window"]
    # A 1D convolution is a 2D one between two reshapes, and consecutive reshapes are merged.
    for batched, (padded, source_block_shape) in context.space_to_batch_operands.items():
        added_rank = images.rank - batched.rank
        if (
            (images is batched or (images.op == batched.op == "reshape" and images.inputs == batched.inputs))
            and source_block_shape == block_shape
            and len(block_shape) == batched.rank - 2
            and images.shape == (batched.shape[0], *[1] * added_rank, *batched.shape[1:])
            and conv.shape == (x.shape[0], *[1] * added_rank, *x.shape[1:])
            and window == g.Window.from_padding(images.shape[1:-1], window.size)
        ):
            added_axes = range(1, 1 + added_rank)
            window = replace(window, dilations=(*[1] * added_rank, *block_shape))
            return g.squeeze(
                g.conv(g.expand_dims(padded, added_axes), kernel, window, conv.attrs["groups"]), added_axes
            )
    return None


@graph_op("SpaceToBatch")
def space_to_batch_2d(x: Value, paddings: Paddings, block_size: int, context: NodeContext | None = None) -> Value:
    return space_to_batch(x, [block_size] * 2, paddings, context)


@graph_op("BatchToSpace")
def batch_to_space_2d(x: Value, crops: Paddings, block_size: int, context: NodeContext | None = None) -> Value:
    return batch_to_space(x, [block_size] * 2, crops, context)


@graph_op("FusedBatchNorm FusedBatchNormV2 FusedBatchNormV3")
def fused_batch_norm(
    x: Value,
    scale: Value,
    offset: Value,
    mean: Value,
    variance: Value,
    epsilon: float = 1e-4,
    exponential_avg_factor: float = 1.0,
    data_format: str = "NHWC",
    is_training: bool = True,
) -> list[Value]:
    """Return the result, the updated mean and variance, and the three outputs that only the gradient reads."""
    axis = 1 if data_format.startswith("NC") else x.rank - 1
    if not is_training:
        return [nn.batch_norm(x, mean, variance, offset, scale, axis, epsilon), mean, variance, mean, variance, mean]

    # Keras 2 writes layer normalization in this way, with one channel per vector, a scale of 1 and an offset of 0.
    channels_first = g.move_axis(x, axis, 0)
    is_view = math.prod(x.shape[:axis]) == 1
    rows = g.reshape(x if is_view else channels_first, (x.shape[axis], -1))
    y = g.layer_norm(rows, epsilon)
    y = y if _is_filled_with(scale, 1) else y * scale[:, None]
    y = y if _is_filled_with(offset, 0) else y + offset[:, None]
    y = g.reshape(y, x.shape) if is_view else g.move_axis(g.reshape(y, channels_first.shape), 0, axis)
    new_mean = g.reduce_mean(rows, 1)
    new_variance = g.reduce_sum((rows - new_mean[:, None]) ** 2, 1) / float(max(rows.shape[1] - 1, 1))
    if exponential_avg_factor != 1:
        new_mean = mean + (new_mean - mean) * exponential_avg_factor
        new_variance = variance + (new_variance - variance) * exponential_avg_factor
    return [y, new_mean, new_variance, new_mean, new_variance, new_mean]


def _is_filled_with(x: Value, fill: float) -> bool:
    source = x.inputs[0] if x.op == "broadcast" else x
    return source.op == "constant" and bool((source.attrs["array"] == fill).all())


@graph_op("BatchNormWithGlobalNormalization")
def batch_norm_v1(
    x: Value,
    mean: Value,
    variance: Value,
    offset: Value,
    scale: Value,
    variance_epsilon: float,
    scale_after_normalization: bool,
) -> Value:
    return nn.batch_normalization(
        x, mean, variance, offset, scale if scale_after_normalization else None, variance_epsilon
    )


@graph_op("LRN")
def local_response_norm(
    x: Value, depth_radius: int = 5, bias: float = 1.0, alpha: float = 1.0, beta: float = 0.5
) -> Value:
    if depth_radius > MAX_LRN_RADIUS:
        raise NotImplementedError(f"depth_radius={depth_radius}, which exceeds {MAX_LRN_RADIUS},")
    squares = g.pad(x * x, [*[(0, 0)] * (x.rank - 1), (depth_radius, depth_radius)])
    total = reduce(Value.__add__, [squares[..., start : start + x.shape[-1]] for start in range(2 * depth_radius + 1)])
    return x * (bias + alpha * total) ** -float(beta)


@graph_op("L2Loss")
def l2_loss(x: Value) -> Value:
    return g.reduce_sum(x * x) * 0.5


@graph_op("BatchMatMulV3", Tout="dtype")
def batch_matmul(x: Value, y: Value, dtype: str, adj_x: bool = False, adj_y: bool = False) -> Value:
    return cast_if_specified(nn.matmul(x, y, adj_x, adj_y), dtype)


@graph_op("FakeQuantWithMinMaxVars FakeQuantWithMinMaxVarsPerChannel FakeQuantWithMinMaxArgs", min="low", max="high")
def fake_quantize(x: Value, low: Value, high: Value, num_bits: int = 8, narrow_range: bool = False) -> Value:
    """Round `x` to the nearest level of a range that is shifted from [`low`, `high`], so that 0 is a level."""
    if not 2 <= num_bits <= 16:
        raise ShapeError(f"expected num_bits from 2 to 16, got {num_bits}")
    min_level = float(narrow_range)
    max_level = 2.0**num_bits - 1
    step = (high - low) / (max_level - min_level)
    inverse_step = (max_level - min_level) / (high - low)
    zero_level = g.floor(g.clip(min_level - low / step, min_level, max_level) + 0.5)
    nudged_low = (min_level - zero_level) * step
    clamped = g.maximum(g.minimum(x, (max_level - zero_level) * step), nudged_low)
    y = g.floor((clamped - nudged_low) * inverse_step + 0.5) * step + nudged_low
    return g.where(g.equal(low, 0) & g.equal(high, 0), 0.0, y)


@graph_op("Relu")
def relu(x: Value) -> Value:
    return g.relu(x) if x.dtype in FLOAT_DTYPES else g.maximum(x, 0)


@graph_op("Prelu")
def prelu(x: Value, alpha: Value) -> Value:
    return activations.leaky_relu(x, alpha)


def _apply_fused_ops(
    x: Value, operands: Sequence[Value], fused_ops: Sequence[str], data_format: str, leakyrelu_alpha: float
) -> Value:
    """Apply `fused_ops` to `x` in order. BiasAdd, Add and Prelu each take the next of `operands`."""
    remaining_operands = list(operands)
    for name in fused_ops:
        if name == "BiasAdd":
            x = nn.bias_add(x, remaining_operands.pop(0), data_format)
        elif name == "Add":
            x = x + remaining_operands.pop(0)
        elif name in ("Prelu", "LeakyRelu"):
            x = activations.leaky_relu(x, remaining_operands.pop(0) if name == "Prelu" else leakyrelu_alpha)
        elif name in ("Relu", "Relu6", "Elu", "Sigmoid", "Tanh"):
            x = activations.ACTIVATIONS[name.lower()](x)
        elif name in ("GeluApproximate", "GeluExact"):
            x = nn.gelu(x, approximate=name == "GeluApproximate")
        else:
            raise NotImplementedError(f"the fused op {name}")
    return x


def _register_fused_conv(name: str, convolve: Callable[..., Value]) -> None:
    @graph_op(name)
    def fused_conv(
        x: Value,
        kernel: Value,
        *operands: Value,
        strides: Sizes,
        padding: str,
        data_format: str = "NHWC",
        filter_format: str = "HWIO",
        dilations: Sizes = 1,
        explicit_paddings: Sequence[int] = (),
        fused_ops: Sequence[str] = (),
        leakyrelu_alpha: float = 0.2,
        # The counts are those of `operands`, and `epsilon` belongs to a fused FusedBatchNorm, which is rejected.
        num_args: int = 0,
        num_host_args: int = 0,
        epsilon: float = 0.0,
    ) -> Value:
        if filter_format != "HWIO":
            raise NotImplementedError(f"the filter_format {filter_format}")
        y = convolve(x, kernel, strides, padding, data_format, dilations, explicit_paddings)
        return _apply_fused_ops(y, operands, fused_ops, data_format, leakyrelu_alpha)


_register_fused_conv("_FusedConv2D", nn.conv)
_register_fused_conv("FusedDepthwiseConv2dNative _FusedDepthwiseConv2dNative", nn.depthwise_conv)


@graph_op("_FusedMatMul")
def fused_matmul(
    x: Value,
    y: Value,
    *operands: Value,
    transpose_a: bool = False,
    transpose_b: bool = False,
    fused_ops: Sequence[str] = (),
    leakyrelu_alpha: float = 0.2,
    num_args: int = 0,
    epsilon: float = 0.0,
) -> Value:
    return _apply_fused_ops(nn.matmul(x, y, transpose_a, transpose_b), operands, fused_ops, "", leakyrelu_alpha)
