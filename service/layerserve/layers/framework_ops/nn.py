"""The ops of tf.nn and keras.ops.nn: activations, matrix products, convolutions, pooling and normalization."""

import math
import string
from collections.abc import Callable, Sequence
from typing import Literal, TypeAlias

from layerserve import graph as g
from layerserve.graph import Operand, Value
from layerserve.graph.ops.elementwise import cast_to_float
from layerserve.graph.ops.reductions import Axes
from layerserve.layers import activations
from layerserve.layers.framework_ops.arithmetic import register_unary_op
from layerserve.layers.framework_ops.definition import graph_op, op
from layerserve.layers.framework_ops.indexing import lower_triangle
from layerserve.layers.normalization import apply_affine
from layerserve.spec import FLOAT_DTYPES

Sizes: TypeAlias = int | Sequence[int]

for _activation, _names in {
    "selu": ("Selu", "nn.selu", "Selu"),
    "sigmoid": ("Sigmoid", "math.sigmoid", "Sigmoid"),
    "softplus": ("Softplus", "math.softplus", "Softplus"),
    "softsign": ("Softsign", "nn.softsign", "Softsign"),
    "log_sigmoid": ("LogSigmoid", "math.log_sigmoid", ""),
    "hard_sigmoid": ("HardSigmoid", "", ""),
    "hard_silu": ("HardSilu", "", ""),
    "hard_tanh": ("HardTanh", "", ""),
    "mish": ("Mish", "", ""),
    "sparse_plus": ("SparsePlus", "", ""),
    "sparse_sigmoid": ("SparseSigmoid", "", ""),
    "tanh_shrink": ("TanhShrink", "", ""),
}.items():
    register_unary_op(_names, activations.ACTIVATIONS[_activation])

op("Elu", "nn.elu", "Elu")(activations.elu)
op("Celu")(activations.celu)
op("Glu")(activations.glu)
op("HardShrink")(activations.hard_shrink)
op("SoftShrink")(activations.soft_shrink)
op("Squareplus")(activations.squareplus)
op("Sparsemax")(activations.sparsemax)
op("LogSoftmax", "nn.log_softmax", "LogSoftmax")(g.log_softmax)


@op("ReLU")
def relu(x: Value, negative_slope: float = 0.0, max_value: float | None = None, threshold: float = 0.0) -> Value:
    """Apply Keras's relu. Integers keep their dtype, unless the arguments are those of leaky_relu."""
    if x.dtype in FLOAT_DTYPES or (negative_slope and not threshold and max_value is None):
        return activations.relu(cast_to_float(x), negative_slope, max_value, threshold)
    if negative_slope:
        raise NotImplementedError(f"relu of {x.dtype} with negative_slope and either threshold or max_value")
    y = g.where(x > int(threshold), x, 0)
    return y if max_value is None else g.minimum(g.maximum(y, 0), int(max_value))


register_unary_op(("Relu", "nn.relu", "Relu"), lambda x: g.relu(x) if x.dtype in FLOAT_DTYPES else relu(x))
register_unary_op(("Relu6", "nn.relu6", "Relu6"), lambda x: relu(x, max_value=6.0))


@op("LeakyRelu", "nn.leaky_relu", "LeakyRelu", alpha="negative_slope")
def leaky_relu(x: Value, negative_slope: float = 0.2) -> Value:
    return activations.leaky_relu(cast_to_float(x), negative_slope)


@op("Silu", "nn.silu nn.swish")
def silu(x: Value, beta: float = 1.0) -> Value:
    return g.silu(x) if beta == 1 else x * g.sigmoid(x * beta)


@op("Gelu", "nn.gelu")
def gelu(x: Value, approximate: bool = False) -> Value:
    return activations.gelu_tanh(x) if approximate else g.gelu(x)


@op("Threshold")
def threshold(x: Value, threshold: float, default_value: float) -> Value:
    return g.where(x > threshold, x, default_value)


@op("Softmax", "nn.softmax", "Softmax")
def softmax(x: Value, axis: Axes = -1) -> Value:
    return activations.softmax(x, g.normalize_axes(axis, x.rank))


@op("Matmul", "linalg.matmul", "MatMul BatchMatMul BatchMatMulV2", b="y", adj_x="adjoint_a", adj_y="adjoint_b")
def matmul(
    x: Value,
    y: Value,
    transpose_a: bool = False,
    transpose_b: bool = False,
    adjoint_a: bool = False,
    adjoint_b: bool = False,
) -> Value:
    if x.rank == 1:
        return matmul(x[None], y)[..., 0, :] if y.rank > 1 else g.reduce_sum(x * y)
    if y.rank == 1:
        return matmul(x, y[:, None])[..., 0]
    x, y = g.promote_types(x, y)
    x = g.swap_axes(x) if transpose_a or adjoint_a else x
    y = g.swap_axes(y) if transpose_b or adjoint_b else y
    product = x @ y
    if x.dtype == "int64":  # the kernel would round it to float32
        return g.reduce_sum(x[..., None] * y[..., None, :, :], -2)
    return g.cast(product, x.dtype)


@op("Tensordot", "tensordot", b="y")
def tensordot(x: Value, y: Value, axes: int | Sequence[Sizes] = 2) -> Value:
    axes_pair = (range(x.rank - axes, x.rank), range(axes)) if isinstance(axes, int) else axes
    contracted_axes = dict(
        zip(g.normalize_axes(axes_pair[1], y.rank), g.normalize_axes(axes_pair[0], x.rank), strict=True)
    )
    x_labels = string.ascii_lowercase[: x.rank]
    y_labels = "".join(
        x_labels[contracted_axes[axis]] if axis in contracted_axes else string.ascii_uppercase[axis]
        for axis in range(y.rank)
    )
    output_labels = "".join(label for label in x_labels + y_labels if (label in x_labels) != (label in y_labels))
    return einsum(x, y, subscripts=f"{x_labels},{y_labels}->{output_labels}")


@op("Dot")
def dot(x: Value, y: Value) -> Value:
    return tensordot(x, y, [-1, max(y.rank - 2, 0)]) if x.rank and y.rank else x * y


@op("Einsum", raw="Einsum", equation="subscripts")
def einsum(*operands: Value, subscripts: str) -> Value:
    product = g.einsum(subscripts, *operands)
    dtype = g.promote_types(*operands)[0].dtype
    return product if dtype in FLOAT_DTYPES else g.cast(product, dtype)


def apply_in_data_format(x: Value, data_format: str, transform: Callable[[Value], Value]) -> Value:
    """Apply `transform`, which expects channels last, to `x` in `data_format`."""
    if data_format == "channels_first" or (data_format.startswith("NC") and x.rank > 2):
        return g.move_axis(transform(g.move_axis(x, 1, -1)), -1, 1)
    return transform(x)


def build_window(
    shape: g.Shape, padding: str, data_format: str, *window_options: Sizes, explicit_paddings: Sequence[int] = ()
) -> g.Window:
    """Return a window on a channels-last `shape` from `window_options`: its size, strides and optional dilations.

    Each is a scalar, or has one entry per spatial axis, or one per axis in `data_format`. `explicit_paddings` has two
    entries per axis in `data_format`.
    """
    rank = len(shape)

    def expand_to_spatial_axes(sizes: Sizes) -> Sequence[int]:
        sizes = [sizes] if isinstance(sizes, int) else sizes
        if len(sizes) != rank:
            return list(sizes) * (rank - 2) if len(sizes) == 1 else list(sizes)
        spatial_sizes = sizes[2:] if data_format.startswith("NC") else sizes[1:-1]
        if math.prod(spatial_sizes) != math.prod(sizes):
            raise NotImplementedError("a window over the batch axis or the channel axis")
        return spatial_sizes

    size, strides, dilations = map(expand_to_spatial_axes, (*window_options, 1)[:3])
    if padding != "EXPLICIT":
        return g.Window.from_padding(shape[1:-1], size, strides, dilations, padding.lower())
    pairs = list(zip(explicit_paddings[::2], explicit_paddings[1::2], strict=True))
    pads = pairs[2:] if data_format.startswith("NC") else pairs[1:-1]
    if sum(map(sum, pads)) != sum(explicit_paddings):
        raise NotImplementedError("padding of the batch axis or the channel axis")
    return g.Window(tuple(size), tuple(strides), tuple(dilations), tuple(pads))


@op(tf="nn.bias_add", raw="BiasAdd")
@graph_op("BiasAddV1")
def bias_add(x: Value, bias: Value, data_format: str = "") -> Value:
    return apply_in_data_format(x, data_format, lambda x: x + bias)


def _register_pool_op(reducer: Literal["max", "mean"], keras: str, tf: str, raw: str) -> None:
    @op(keras, " ".join(f"nn.{tf}{suffix}" for suffix in ("", "1d", "2d", "3d")), raw, pool_size="ksize")
    @graph_op(f"{raw}3D {raw}V2" if reducer == "max" else f"{raw}3D")
    def pool(
        x: Value,
        ksize: Sizes,
        strides: Sizes = 0,
        padding: str = "valid",
        data_format: str = "",
        explicit_paddings: Sequence[int] = (),
    ) -> Value:
        def pool_channels_last(x: Value) -> Value:
            options = (ksize, strides or ksize)
            return g.pool(
                x, reducer, build_window(x.shape, padding, data_format, *options, explicit_paddings=explicit_paddings)
            )

        y = apply_in_data_format(x, data_format, pool_channels_last)
        return y if reducer == "mean" or x.dtype in FLOAT_DTYPES else g.cast(y, x.dtype)


_register_pool_op("max", "MaxPool", "max_pool", "MaxPool")
_register_pool_op("mean", "AveragePool", "avg_pool", "AvgPool")

_CONV_ARGUMENT_ALIASES = {"filter": "kernel", "filters": "kernel", "stride": "strides"}
_CONV_ARGUMENT_ALIASES |= {"dilation_rate": "dilations", "rate": "dilations"}


@op("Conv", "nn.conv1d nn.conv2d nn.conv3d nn.convolution", "Conv2D", **_CONV_ARGUMENT_ALIASES)
@graph_op("Conv3D")
def conv(
    x: Value,
    kernel: Value,
    strides: Sizes = 1,
    padding: str = "valid",
    data_format: str = "",
    dilations: Sizes = 1,
    explicit_paddings: Sequence[int] = (),
) -> Value:
    def convolve_channels_last(x: Value) -> Value:
        window = build_window(
            x.shape, padding, data_format, kernel.shape[:-2], strides, dilations, explicit_paddings=explicit_paddings
        )
        return g.conv(x, g.cast(kernel, "float32"), window, x.shape[-1] // kernel.shape[-2])

    return apply_in_data_format(x, data_format, convolve_channels_last)


@op("DepthwiseConv", "nn.depthwise_conv2d", "DepthwiseConv2dNative", **_CONV_ARGUMENT_ALIASES)
def depthwise_conv(
    x: Value,
    kernel: Value,
    strides: Sizes = 1,
    padding: str = "valid",
    data_format: str = "",
    dilations: Sizes = 1,
    explicit_paddings: Sequence[int] = (),
) -> Value:
    kernel = g.reshape(kernel, (*kernel.shape[:-2], 1, -1))
    return conv(x, kernel, strides, padding, data_format, dilations, explicit_paddings)


@op(tf="nn.batch_normalization", variance_epsilon="epsilon")
def batch_normalization(
    x: Value,
    mean: Value,
    variance: Value,
    offset: Operand | None = None,
    scale: Operand | None = None,
    epsilon: float = 0.0,
) -> Value:
    return apply_affine((x - mean) / g.sqrt(variance + epsilon), scale, offset)


@op("BatchNorm")
def batch_norm(
    x: Value,
    mean: Value,
    variance: Value,
    offset: Value | None = None,
    scale: Value | None = None,
    axis: int = -1,
    epsilon: float = 1e-3,
) -> Value:
    return g.move_axis(batch_normalization(g.move_axis(x, axis, -1), mean, variance, offset, scale, epsilon), -1, axis)


@op("RMSNorm")
def rms_norm(x: Value, scale: Value | None = None, axis: Axes = -1, epsilon: float = 1e-7) -> Value:
    floats = cast_to_float(x)
    y = floats / g.sqrt(g.reduce_mean(floats * floats, axis, keep_dims=True) + epsilon)
    return g.cast(apply_affine(y, scale, None), x.dtype)


@op("LayerNorm")
def layer_norm(
    x: Value, gamma: Value | None = None, beta: Value | None = None, axis: Axes = -1, epsilon: float = 1e-7
) -> Value:
    axes = g.normalize_axes(axis, x.rank)
    broadcast_shape = [size if axis in axes else 1 for axis, size in enumerate(x.shape)]
    y = rms_norm(x - g.reduce_mean(x, axes, keep_dims=True), None, axes, epsilon)
    y = apply_affine(y, *(None if factor is None else g.reshape(factor, broadcast_shape) for factor in (gamma, beta)))
    return g.cast(y, x.dtype)


@op("DotProductAttention")
def dot_product_attention(
    query: Value,
    key: Value,
    value: Value,
    bias: Value | None = None,
    mask: Value | None = None,
    scale: Operand | None = None,
    is_causal: bool = False,
) -> Value:
    scores = apply_affine(
        g.einsum("btnh,bsnh->bnts", query, key), key.shape[-1] ** -0.5 if scale is None else scale, bias
    )
    if is_causal:
        scores = g.where(lower_triangle(g.full(scores.shape[-2:], True, "bool")), scores, activations.MASKED_SCORE)
    if mask is not None:
        scores = g.where(mask, scores, activations.MASKED_SCORE)
    return g.einsum("bnts,bsnh->btnh", g.softmax(scores), value)
