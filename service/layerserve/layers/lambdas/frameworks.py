"""The functions of keras.backend, keras.activations, keras.applications and tf that are not the function of one op.

Each takes a NodeBuilder and then the framework's own parameters. They prefer the ops of Keras 3, which can be exported.
"""

import math
import string
from collections.abc import Callable
from functools import partial, reduce
from itertools import accumulate
from typing import Any

import numpy as np

from layerserve import graph as g
from layerserve.graph import Value
from layerserve.layers.activations import ACTIVATIONS
from layerserve.layers.framework_ops.static import evaluate_static
from layerserve.layers.lambdas.nodes import NodeBuilder
from layerserve.layers.lambdas.operators import apply_operator, has_tensor
from layerserve.layers.registry import Function
from layerserve.layers.regularizers import EPSILON, TF_MIN_SQUARED_NORM
from layerserve.spec import FLOAT_DTYPES
from layerserve.utils.nest import flatten_structure

FUNCTIONS: dict[str, Callable[..., Any]] = {}

_V1_RESIZE_METHODS = ("bilinear", "nearest", "bicubic", "area")
_KERAS3_RESIZE_METHODS = ("bilinear", "nearest", "bicubic", "lanczos3", "lanczos5")
_APPLICATIONS_BY_MODE = {
    "caffe": "resnet resnet50 vgg16 vgg19",
    "tf": "inception_resnet_v2 inception_v3 mobilenet mobilenet_v2 nasnet resnet_v2 xception",
    "torch": "densenet",
    None: "convnext efficientnet efficientnet_v2 mobilenet_v3 regnet resnet_rs",  # the model does the preprocessing
}


def define(names: str) -> Callable[[Function], Function]:
    """Register a function under the space-separated `names`, in which "K." stands for "keras.backend."."""

    def register_function(function: Function) -> Function:
        FUNCTIONS.update(dict.fromkeys(names.replace("K.", "keras.backend.").split(), function))
        return function

    return register_function


def _define_alias(name: str, op_name: str, parameters: str = "", **defaults: Any) -> None:
    """Define `name` as the function `op_name`, with other `parameters` (by position) or other `defaults`."""

    @define(name)
    def call_alias(builder: NodeBuilder, *args: Any, **kwargs: Any) -> Any:
        kwargs = defaults | kwargs
        for parameter in parameters.split()[: len(args)]:
            kwargs.pop(parameter, None)
        args += tuple(kwargs.pop(parameter) for parameter in parameters.split()[len(args) :])
        return builder.call_op(op_name, *args, **kwargs)


for _name in (
    *("abs", "all", "any", "cos", "elu", "exp", "log", "logsumexp", "max", "min", "ones_like", "prod", "round"),
    *("sigmoid", "sign", "sin", "softmax", "softplus", "softsign", "square", "stack", "std", "stop_gradient", "sum"),
    *("tanh", "transpose", "var", "zeros_like"),
):
    _define_alias(f"K.{_name}", f"keras.ops.{_name}")
for _name in ("dot", "equal", "greater", "greater_equal", "less", "less_equal", "maximum", "minimum", "not_equal"):
    _define_alias(f"K.{_name}", f"keras.ops.{_name}", "x y")
for _name in (
    *("celu", "elu", "glu", "hard_shrink", "leaky_relu", "log_softmax", "soft_shrink", "softmax", "sparsemax"),
    "squareplus",
):
    _define_alias(f"keras.activations.{_name}", f"keras.ops.{_name}")
_define_alias("K.argmax", "tf.math.argmax", "x axis", axis=-1)
_define_alias("K.argmin", "tf.math.argmin", "x axis", axis=-1)
_define_alias("K.arange", "tf.range", "start stop step dtype", stop=None, step=1, dtype="int32")
_define_alias("K.concatenate", "keras.ops.concatenate", "tensors axis", axis=-1)
_define_alias("K.cumprod", "keras.ops.cumprod", "x axis", axis=0)
_define_alias("K.cumsum", "keras.ops.cumsum", "x axis", axis=0)
_define_alias("K.expand_dims", "keras.ops.expand_dims", "x axis", axis=-1)
_define_alias("K.eye keras.ops.eye np.eye", "tf.eye")
_define_alias("K.flatten", "keras.ops.ravel")
_define_alias("K.gather", "tf.gather", "reference indices")
_define_alias("K.identity", "tf.identity")
_define_alias("K.one_hot", "keras.ops.one_hot", "indices num_classes")
_define_alias("K.ones keras.ops.ones", "tf.ones")
_define_alias("K.permute_dimensions", "keras.ops.transpose", "x pattern")
_define_alias("K.pow", "keras.ops.power", "x a")
_define_alias("K.repeat_elements", "keras.ops.repeat", "x rep axis")
_define_alias("K.reshape", "keras.ops.reshape", "x shape")
_define_alias("K.reverse", "keras.ops.flip", "x axes")
_define_alias("K.shape", "tf.shape")
_define_alias("K.squeeze", "keras.ops.squeeze", "x axis")
_define_alias("K.tile", "keras.ops.tile", "x n")
_define_alias("K.zeros keras.ops.zeros", "tf.zeros")
_define_alias("tf.einsum tf.linalg.einsum", "keras.ops.einsum")
_define_alias("tf.tensordot", "keras.ops.tensordot", "a b axes")
_define_alias("tf.image.grayscale_to_rgb", "keras.ops.repeat", "images repeats axis", repeats=3, axis=-1)
_define_alias("tf.to_float K.cast_to_floatx", "tf.cast", "x dtype", dtype="float32")
_define_alias("tf.to_int32", "tf.cast", "x dtype", dtype="int32")
_define_alias("keras.activations.gelu", "keras.ops.gelu", "x approximate", approximate=False)
_define_alias("keras.activations.swish", "keras.ops.silu")

define("K.epsilon keras.config.epsilon")(lambda builder: EPSILON)
define("K.floatx keras.config.floatx")(lambda builder: "float32")
define("K.image_data_format keras.config.image_data_format")(lambda builder: "channels_last")
define("K.learning_phase")(lambda builder: builder.layer.training)
define("K.dtype keras.ops.dtype")(lambda builder, x: x.dtype)
define("K.ndim keras.ops.ndim np.ndim")(lambda builder, x: len(x.shape))


@define("K.int_shape keras.ops.shape np.shape")
def get_shape(builder: NodeBuilder, x: Any) -> tuple[Any, ...]:
    """Return the sizes of `x`. The batch size is a tensor, so that computing with it keeps the rows in one batch."""
    if not isinstance(x, Value) or x.is_constant or not x.rank:
        return tuple(x.shape)
    return apply_operator(builder, "[]", builder.call_op("tf.shape", x), 0), *x.shape[1:]


@define("K.cast keras.ops.cast keras.ops.convert_to_tensor")
def cast(builder: NodeBuilder, x: Any, dtype: str | None = None) -> Any:
    return builder.call_op("tf.convert_to_tensor" if dtype is None else "tf.cast", x, dtype)


@define("tf.constant")
def create_constant(builder: NodeBuilder, value: Any, dtype: str | None = None, shape: Any = None) -> Any:
    y = cast(builder, value, dtype)
    return y if shape is None else builder.call_op("tf.reshape" if y.size > 1 else "tf.broadcast_to", y, shape)


@define("K.constant K.variable")
def create_float_constant(builder: NodeBuilder, value: Any, dtype: str | None = None, shape: Any = None) -> Any:
    return create_constant(builder, value, dtype or "float32", shape)


@define("K.mean")
def compute_mean(builder: NodeBuilder, x: Value, axis: Any = None, keepdims: bool = False) -> Any:
    return builder.call_op("tf.reduce_mean", cast(builder, x, "float32") if _is_boolean(x) else x, axis, keepdims)


def _is_boolean(x: Any) -> bool:
    return isinstance(x, Value) and x.dtype == "bool"


@define("K.sqrt")
def compute_clipped_sqrt(builder: NodeBuilder, x: Any) -> Any:
    return builder.call_op("keras.ops.sqrt", builder.call_op("keras.ops.maximum", x, 0.0))


@define("K.clip")
def clip(builder: NodeBuilder, x: Value, min_value: Any, max_value: Any) -> Any:
    if min_value is None or max_value is None:
        bound = max_value if min_value is None else min_value
        return builder.call_op("keras.ops.minimum" if min_value is None else "keras.ops.maximum", x, bound)
    return builder.call_op("keras.ops.clip", x, min_value, max_value)


@define("np.clip")
def clip_as_numpy(builder: NodeBuilder, a: Value, a_min: Any, a_max: Any) -> Any:
    """Clip `a`. If `a_min` exceeds `a_max`, NumPy returns `a_max`, whereas TensorFlow returns `a_min`."""
    if a_min is None or a_max is None:
        return clip(builder, a, a_min, a_max)
    return clip(builder, clip(builder, a, a_min, None), None, a_max)


@define("K.l2_normalize tf.math.l2_normalize")
def l2_normalize(
    builder: NodeBuilder, x: Value, axis: Any = None, epsilon: float = TF_MIN_SQUARED_NORM, dim: Any = None
) -> Any:
    axes = g.normalize_axes(evaluate_static(dim if axis is None else axis), x.rank)
    return builder.call_op("keras.ops.normalize", x, list(axes), 2, math.sqrt(epsilon))


@define("tf.math.squared_difference")
def compute_squared_difference(builder: NodeBuilder, x: Any, y: Any) -> Any:
    return builder.call_op("keras.ops.square", builder.call_op("keras.ops.subtract", x, y))


@define("tf.linalg.matmul")
def multiply_matrices(
    builder: NodeBuilder, a: Any, b: Any, transpose_a: bool = False, transpose_b: bool = False, **kwargs: Any
) -> Any:
    a = builder.call_op("keras.ops.swapaxes", a, -2, -1) if transpose_a else a
    b = builder.call_op("keras.ops.swapaxes", b, -2, -1) if transpose_b else b
    return builder.call_op("tf.linalg.matmul", a, b, **kwargs)


@define("tf.norm")
def compute_norm(
    builder: NodeBuilder, tensor: Value, ord: Any = 2, axis: Any = None, keepdims: bool = False, keep_dims: bool = False
) -> Any:
    keepdims = keepdims or keep_dims
    name = "keras.ops.norm" if isinstance(axis, int) else "tf.norm"
    return builder.call_op(name, tensor, 2 if ord == "euclidean" and isinstance(axis, int) else ord, axis, keepdims)


@define("tf.split")
def split_by_size(builder: NodeBuilder, value: Value, num_or_size_splits: Any, axis: int = 0, num: Any = None) -> Any:
    sizes = evaluate_static(num_or_size_splits)
    if isinstance(sizes, int) or min(sizes) < 0 or sum(sizes) != value.shape[axis]:
        return builder.call_op("tf.split", value, sizes, axis)
    return builder.call_op("keras.ops.split", value, list(accumulate(sizes[:-1])), axis)


@define("tf.gather")
def gather(builder: NodeBuilder, params: Any, indices: Any, *args: Any, **kwargs: Any) -> Any:
    """Use keras.ops.take unless an index can be negative: it would then wrap, where tf.gather fails."""
    if not args and kwargs.keys() <= {"axis"} and not has_tensor(indices) and np.min(indices) >= 0:
        return builder.call_op("keras.ops.take", params, indices, kwargs.get("axis") or 0)
    return builder.call_op("tf.gather", params, indices, *args, **kwargs)


@define("tf.slice")
def slice_by_size(builder: NodeBuilder, input_: Value, begin: Any, size: Any) -> Any:
    spans = zip(evaluate_static(begin), evaluate_static(size), input_.shape, strict=True)
    key = []
    for start, length, axis_size in spans:
        if not 0 <= start <= start + max(length, 0) <= axis_size:
            raise ValueError(f"expected a slice within size {axis_size}, got begin={start} and size={length}")
        key.append(slice(start, None if length == -1 else start + length))
    return apply_operator(builder, "[]", input_, tuple(key))


@define("tf.one_hot")
def encode_one_hot(builder: NodeBuilder, indices: Value, depth: Any, *args: Any, **kwargs: Any) -> Any:
    return builder.call_op("tf.one_hot" if args or kwargs else "keras.ops.one_hot", indices, depth, *args, **kwargs)


@define("tf.math.add_n")
def add_terms(builder: NodeBuilder, inputs: list[Any]) -> Any:
    if not isinstance(inputs, list | tuple):
        raise NotImplementedError("the sum of anything but a list or a tuple")
    return reduce(partial(apply_operator, builder, "+"), inputs)


@define("tf.div")
def divide_as_python2(builder: NodeBuilder, x: Any, y: Any) -> Any:
    is_integer = all(type(a) is int or (isinstance(a, Value) and "int" in a.dtype) for a in (x, y))
    return apply_operator(builder, "//" if is_integer else "/", x, y)


@define("K.batch_flatten")
def flatten_rows(builder: NodeBuilder, x: Value) -> Any:
    return builder.call_op("keras.ops.reshape", x, (-1, math.prod(x.shape[1:])))


@define("K.repeat")
def repeat_rows(builder: NodeBuilder, x: Value, n: int) -> Any:
    return builder.call_op("keras.ops.repeat", builder.call_op("keras.ops.expand_dims", x, 1), n, 1)


@define("K.batch_dot")
def compute_batch_dot(builder: NodeBuilder, x: Value, y: Value, axes: Any = None) -> Any:
    if max(x.rank, y.rank) > 3 and builder.origin["tensorflow_version"] != 2:
        raise NotImplementedError("K.batch_dot above rank 3, whose result depends on the release of Keras 2,")
    if axes is None:
        axes = (x.rank - 1, max(y.rank - 2, 1))
    x_axis, y_axis = (axes, axes) if isinstance(axes, int) else axes
    x_labels = list(string.ascii_lowercase[: x.rank])
    y_labels = ["a", *string.ascii_uppercase[1 : y.rank]]
    x_labels[x_axis] = y_labels[y_axis] = "z"
    output_labels = "".join(x_labels + y_labels[1:]).replace("z", "")
    product = builder.call_op("keras.ops.einsum", f"{''.join(x_labels)},{''.join(y_labels)}->{output_labels}", x, y)
    return product if product.rank > 1 else builder.call_op("keras.ops.expand_dims", product, 1)


@define("keras.ops.pad")
def pad(builder: NodeBuilder, x: Value, pad_width: Any, mode: str = "constant", constant_values: Any = None) -> Any:
    if isinstance(pad_width, int) or isinstance(pad_width[0], int):
        pad_width = [(pad_width, pad_width) if isinstance(pad_width, int) else pad_width]
    config = {"pad_width": list(pad_width) * (x.rank if len(pad_width) == 1 else 1), "mode": mode.lower()}
    return builder.add_node("keras.ops.Pad", config, x, constant_values=constant_values or None)


@define("tf.pad")
def pad_in_tf(
    builder: NodeBuilder, tensor: Value, paddings: Any, mode: str = "constant", constant_values: Any = 0
) -> Any:
    return pad(builder, tensor, evaluate_static(paddings), mode, constant_values)


@define("K.temporal_padding")
def pad_timesteps(builder: NodeBuilder, x: Value, padding: Any = (1, 1)) -> Any:
    return pad(builder, x, [(0, 0), padding, (0, 0)])


@define("K.spatial_2d_padding")
def pad_images(builder: NodeBuilder, x: Value, padding: Any = ((1, 1), (1, 1)), data_format: Any = None) -> Any:
    return pad(
        builder, x, [(0, 0), (0, 0), *padding] if data_format == "channels_first" else [(0, 0), *padding, (0, 0)]
    )


@define("keras.ops.diff")
def compute_differences(builder: NodeBuilder, a: Value, n: int = 1, axis: int = -1) -> Any:
    return builder.add_node("keras.ops.Diff", {"n": n, "axis": axis}, a)


@define("K.switch tf.compat.v1.where")
def select_by_leading_axes(builder: NodeBuilder, condition: Value, x: Any, y: Any) -> Any:
    """Select with a `condition` that covers the leading axes of `x`. NumPy would broadcast it over the last axes."""
    if 0 < condition.rank < len(getattr(x, "shape", ())):
        condition = builder.call_op("keras.ops.expand_dims", condition, list(range(condition.rank, len(x.shape))))
    return builder.call_op("keras.ops.where", condition, x, y)


@define("tf.where")
def select_elements(builder: NodeBuilder, condition: Value, x: Any = None, y: Any = None) -> Any:
    is_version_dependent = condition.rank == 1 and len(getattr(x, "shape", ())) > 1
    if is_version_dependent and _get_tensorflow_version(builder, "tf.where with a condition of rank 1") == 1:
        return select_by_leading_axes(builder, condition, x, y)
    return builder.call_op("tf.where", condition, x, y)


def _get_tensorflow_version(builder: NodeBuilder, feature: str) -> int:
    if builder.origin["tensorflow_version"] is None:
        raise NotImplementedError(f"{feature} differs between TensorFlow 1 and 2, and a file that may be from either")
    return int(builder.origin["tensorflow_version"])


@define("tf.image.resize_images tf.compat.v1.image.resize")
def resize_in_tf1(builder: NodeBuilder, images: Value, size: Any, method: Any = 0, align_corners: bool = False) -> Any:
    method = _V1_RESIZE_METHODS[method] if isinstance(method, int) else method
    if method not in ("bilinear", "nearest"):
        raise NotImplementedError(f"TensorFlow 1's resize method {method}")
    if images.dtype not in FLOAT_DTYPES and tuple(evaluate_static(size)) == images.shape[-3:-1]:
        return images  # TensorFlow skips the op, and so the conversion to float32
    name = "tf.image.resize_bilinear" if method == "bilinear" else "tf.image.resize_nearest_neighbor"
    return builder.call_op(name, images, size, align_corners)


@define("tf.image.resize")
def resize(builder: NodeBuilder, images: Value, size: Any, method: Any = "bilinear", *args: Any, **kwargs: Any) -> Any:
    has_v1_arguments = "align_corners" in kwargs or isinstance(method, int)
    if has_v1_arguments or ("antialias" not in kwargs and _get_tensorflow_version(builder, "tf.image.resize") == 1):
        return resize_in_tf1(builder, images, size, method, *args, **kwargs)
    if images.dtype == "float32" and method in _KERAS3_RESIZE_METHODS and not args and kwargs.keys() <= {"antialias"}:
        return builder.call_op("keras.ops.image.resize", images, size, method, data_format="channels_last", **kwargs)
    return builder.call_op("tf.image.resize", images, size, method, *args, **kwargs)


@define("tf.image.crop_to_bounding_box")
def crop_images(
    builder: NodeBuilder, image: Value, offset_height: int, offset_width: int, target_height: int, target_width: int
) -> Any:
    begin = [0, offset_height, offset_width, 0][-image.rank :]
    return slice_by_size(builder, image, begin, [-1, target_height, target_width, -1][-image.rank :])


@define("tf.nn.local_response_normalization tf.nn.lrn tf.python.ops.gen_nn_ops.lrn")
def normalize_local_response(
    builder: NodeBuilder, input: Value, depth_radius: int = 5, bias: float = 1, alpha: float = 1, beta: float = 0.5
) -> Any:
    apply = partial(apply_operator, builder)
    depth = input.shape[-1]
    radius = min(depth_radius, depth)
    squares = pad(builder, apply("*", input, input), [(0, 0), (0, 0), (0, 0), (radius, radius)])
    windows = [apply("[]", squares, (..., slice(start, start + depth))) for start in range(2 * radius + 1)]
    return apply("*", input, apply("**", _apply_affine(builder, add_terms(builder, windows), alpha, bias), -beta))


@define("K.resize_images")
def enlarge_images(
    builder: NodeBuilder,
    x: Value,
    height_factor: int,
    width_factor: int,
    data_format: str,
    interpolation: str = "nearest",
) -> Any:
    if interpolation == "bilinear" and builder.origin["is_multi_backend"]:
        interpolation = "bilinear_corner"
    elif interpolation != "nearest" and builder.origin["tensorflow_version"] != 2:
        raise NotImplementedError(f"K.resize_images with {interpolation} interpolation in TensorFlow before 2.2")
    config = {"size": [height_factor, width_factor], "data_format": data_format, "interpolation": interpolation}
    return builder.add_node("UpSampling2D", config, x)


@define("K.relu keras.activations.relu")
def apply_relu(
    builder: NodeBuilder, x: Value, alpha: float = 0.0, max_value: Any = None, threshold: float = 0.0, **kwargs: Any
) -> Any:
    config = {"negative_slope": alpha, "max_value": max_value, "threshold": threshold}
    return builder.add_node("ReLU" if x.dtype in FLOAT_DTYPES else "keras.ops.ReLU", config | kwargs, x)


def _apply_activation(name: str, builder: NodeBuilder, x: Value) -> Any:
    if name == "hard_sigmoid" and builder.origin["keras_version"] == 2:
        name = "hard_sigmoid_fifth"
    if name == "relu6" and x.dtype not in FLOAT_DTYPES:
        return builder.call_op("keras.ops.relu6", x)
    return x if name == "linear" else builder.add_node("Activation", {"activation": name}, x)


define("K.hard_sigmoid")(partial(_apply_activation, "hard_sigmoid_fifth"))
for _name in ACTIVATIONS:
    FUNCTIONS.setdefault(f"keras.activations.{_name}", partial(_apply_activation, _name))


@define("K.in_train_phase")
def select_by_mode(builder: NodeBuilder, x: Any, alt: Any, training: bool | None = None) -> Any:
    return x if (builder.layer.training if training is None else training) else alt


@define("K.dropout")
def apply_dropout(builder: NodeBuilder, x: Value, level: float, noise_shape: Any = None, seed: Any = None) -> Any:
    noise_shape = None if noise_shape is None else list(evaluate_static(noise_shape))
    return builder.add_node("Dropout", {"rate": level, "noise_shape": noise_shape}, x, training=True)


@define("keras.random.dropout tf.nn.dropout")
def apply_dropout_by_rate(builder: NodeBuilder, x: Value, *args: Any, rate: Any = None, **kwargs: Any) -> Any:
    if "keep_prob" in kwargs:
        rate = 1 - kwargs.pop("keep_prob")
    elif rate is None:  # the second parameter is keep_prob in TensorFlow 1
        rate = args[0] if _get_tensorflow_version(builder, "tf.nn.dropout") == 2 else 1 - args[0]
    return apply_dropout(builder, x, rate, *args[1:], **kwargs)


@define("tf.compat.v1.nn.dropout")
def apply_dropout_in_tf1(builder: NodeBuilder, x: Value, keep_prob: Any = None, rate: Any = None, **kwargs: Any) -> Any:
    return apply_dropout(builder, x, rate if keep_prob is None else 1 - keep_prob, **kwargs)


@define("K.random_normal keras.random.normal tf.random.normal tf.random_normal")
def sample_normal(
    builder: NodeBuilder, shape: Any, mean: Any = 0.0, stddev: Any = 1.0, dtype: Any = None, seed: Any = None
) -> Any:
    """Add noise to zeros. If they take their shape from an input, the export can express an unknown batch size."""
    sizes = tuple(evaluate_static(shape))
    templates = [x for x in flatten_structure(builder.record.inputs) if (x.shape, x.dtype) == (sizes, "float32")]
    zeros = builder.call_op("keras.ops.zeros_like", templates[0]) if templates else builder.call_op("tf.zeros", sizes)
    noise = builder.add_node("GaussianNoise", {"stddev": 1.0}, zeros, training=True)
    return _apply_affine(builder, noise, stddev, mean)


@define("K.random_uniform keras.random.uniform tf.random.uniform tf.random_uniform")
def sample_uniform(
    builder: NodeBuilder, shape: Any, minval: Any = 0.0, maxval: Any = None, dtype: Any = None, seed: Any = None
) -> Any:
    width = apply_operator(builder, "-", 1.0 if maxval is None else maxval, minval)
    samples = _apply_affine(builder, builder.layer.uniform(g.full(evaluate_static(shape), 0.0).shape), width, minval)
    return cast(builder, g.floor(samples), dtype) if "int" in (dtype or "") else samples


def _apply_affine(builder: NodeBuilder, x: Value, scale: Any, offset: Any) -> Any:
    for symbol, operand, identity in (("*", scale, 1), ("+", offset, 0)):
        if not isinstance(operand, int | float) or operand != identity:
            x = apply_operator(builder, symbol, x, operand)
    return x


@define("keras.applications.imagenet_utils.preprocess_input")
def preprocess_images(builder: NodeBuilder, x: Value, data_format: Any = None, mode: Any = "caffe") -> Any:
    if mode not in ("caffe", "tf", "torch") or data_format not in (None, "channels_last", "channels_first"):
        raise ValueError(f"expected a known mode and data_format, got {mode!r} and {data_format!r}")
    apply = partial(apply_operator, builder)
    if mode == "tf":
        return apply("-", apply("/", x, 127.5), 1.0)
    channel_axis = (0 if x.rank == 3 else 1) if data_format == "channels_first" else x.rank - 1
    shape = (3, *[1] * (x.rank - 1 - channel_axis))
    if mode == "caffe":
        if x.dtype not in FLOAT_DTYPES:
            raise NotImplementedError(f"preprocess_input of {x.dtype} pixels, which casts the means to their dtype,")
        bgr = builder.call_op("keras.ops.flip", x, channel_axis)
        return apply("-", bgr, np.reshape([103.939, 116.779, 123.68], shape))
    centered = apply("-", apply("/", x, 255.0), np.reshape([0.485, 0.456, 0.406], shape))
    return apply("/", centered, np.reshape([0.229, 0.224, 0.225], shape))


def _preprocess_for_application(mode: str | None, builder: NodeBuilder, x: Value, data_format: Any = None) -> Any:
    return x if mode is None else preprocess_images(builder, x, data_format, mode)


for _mode, _applications in _APPLICATIONS_BY_MODE.items():
    for _name in _applications.split():
        define(f"keras.applications.{_name}.preprocess_input")(partial(_preprocess_for_application, _mode))
