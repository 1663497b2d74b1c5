"""The replacements for the layers and ops that tfjs lacks."""

import math
from dataclasses import replace
from typing import Any

import numpy as np

from layerserve import graph as g
from layerserve.formats.keras.export.framework_ops import convert_to_keras_op
from layerserve.formats.keras.export.rewriting import (
    HARD_SIGMOID_SLOPE_RATIO,
    UnsupportedExportError,
    convert_hard_sigmoid,
    convert_to_scalar_axis,
    create_replacement,
    has_masked_input,
    override_config,
    select_keys,
    split_activation_layer,
)
from layerserve.formats.keras.export.tfjs_limits import TFJS_ELEMENTWISE_MERGE_CLASSES, check_tfjs_support
from layerserve.layers.containers import STORAGE_DTYPES
from layerserve.layers.lowered_model import MaskedValue
from layerserve.layers.lowering import infer_shapes
from layerserve.layers.preprocessing.augmentation import INFERENCE_ONLY_CLASSES
from layerserve.layers.regularizers import EPSILON
from layerserve.spec import CallSpec, Config, LayerSpec, TensorRef, Weight

_ARITHMETIC_OPS = ("Add", "Subtract", "Multiply", "Divide", "TrueDivide")
_ACTIVATION_OPS = ("relu", "relu6", "sigmoid", "tanh", "silu", "selu", "softplus", "softsign", "mish")
_BATCH_NORM_WEIGHT_NAMES = ("gamma", "beta", "moving_mean", "moving_variance")
# These layers are the identity function at inference.
_IDENTITY_CLASSES = {
    *("Identity", "ActivityRegularization", "SpatialDropout2D", "SpatialDropout3D", "StochasticDepth"),
    *("RandomFlip", "RandomRotation", "RandomZoom", "RandomTranslation", "RandomContrast", "RandomBrightness"),
    *INFERENCE_ONLY_CLASSES,
}
_UNSUPPORTED_OP_REASON = "the target has no op nodes, and no equivalent layer"


def resolve_reshape_sizes(network: LayerSpec) -> LayerSpec:
    """Replace -1 in the `target_shape` of each Reshape with its value, if that does not depend on the input shape.

    tfjs treats -1 as an unknown size, which subsequent layers may reject.
    """
    traces = infer_shapes(network, collects_weight_specs=True)

    def resolve_target_shape(layer: LayerSpec) -> Config:
        if layer.class_name != "Reshape":
            return {}
        sample_sizes = {math.prod(x.value.shape[1:]) for trace in traces for x in trace.layer_inputs.get(layer, [])}
        if len(sample_sizes) != 1:
            return {}
        shape = [size or -1 for size in layer.config["target_shape"]]
        inferred_size = sample_sizes.pop() // abs(math.prod(shape))
        return {"config": layer.config | {"target_shape": [inferred_size if size < 0 else size for size in shape]}}

    return network.map_layers(resolve_target_shape)


def rewrite_layer_for_tfjs(layer: LayerSpec, inputs: list[MaskedValue]) -> list[LayerSpec]:
    """Return the sequence of tfjs layers that is equivalent to `layer`, or raise UnsupportedExportError."""
    is_exact_in_float32 = layer.class_name in ("InputLayer", "Embedding", "CategoryEncoding")  # ids below 2^24
    if not is_exact_in_float32 and any(x.value.dtype == "float64" for x in inputs):
        raise UnsupportedExportError("it reads a float64 tensor, which the target would round to float32")
    replacements = []
    for replacement in _create_replacements(layer, inputs):
        for part in split_activation_layer(replacement):
            replacements += convert_hard_sigmoid(
                part, "hard_sigmoid", "hard_sigmoid_fifth", 1 / HARD_SIGMOID_SLOPE_RATIO
            )
    for replacement in replacements:
        check_tfjs_support(replacement, inputs)
    return replacements


def _create_replacements(layer: LayerSpec, inputs: list[MaskedValue]) -> list[LayerSpec]:
    class_name = layer.class_name
    config = layer.config
    shape = inputs[0].value.shape if inputs else ()
    if class_name in _IDENTITY_CLASSES or (class_name == "Flatten" and len(shape) == 2):
        return [create_replacement(layer, "Activation", activation="linear")]
    if class_name.startswith("tf."):
        return [_convert_op_to_layer(convert_to_keras_op(layer, inputs), inputs)]
    if class_name.startswith("keras.ops."):
        return [_convert_op_to_layer(layer, inputs)]
    if class_name.startswith("Global") and config.get("keepdims") and config.get("data_format") != "channels_first":
        target_shape = [*[1] * (len(shape) - 2), shape[-1]]
        return [override_config(layer, keepdims=False), create_replacement(layer, "Reshape", target_shape=target_shape)]
    if class_name == "CategoryEncoding":
        if len(shape) != 2:
            raise UnsupportedExportError(f"the target requires an input of shape [batch, ids], got rank {len(shape)}")
        # tfjs overwrites the shape of this layer's input. An identity Reshape protects the shape of the model's input.
        identity_reshape = create_replacement(layer, "Reshape", target_shape=[1 if shape[1] == 1 else -1])
        return [identity_reshape, override_config(layer, checks_range=True)]
    return [_convert_layer(layer, inputs, len(shape))]


def _convert_layer(layer: LayerSpec, inputs: list[MaskedValue], rank: int) -> LayerSpec:
    """Return the single tfjs layer that replaces `layer`, or `layer` if no conversion applies."""
    config = layer.config
    negative_slope = config.get("negative_slope")
    threshold = config.get("threshold")
    axis = config.get("axis", -1)
    match layer.class_name:
        case "ReLU" if config.get("max_value") is None and threshold and not negative_slope:
            return create_replacement(layer, "ThresholdedReLU", theta=threshold)
        case "ReLU" if config.get("max_value") is None and negative_slope and not threshold:
            return create_replacement(layer, "LeakyReLU", negative_slope=negative_slope)
        case "Normalization" if not config.get("invert"):
            return _convert_normalization(layer, inputs)
        case "Rescaling":
            offset = 0 if config.get("offset") is None else config["offset"]
            return _create_affine_layer(layer, inputs, scale=config["scale"], offset=offset)
        case "LayerScale":
            return _create_affine_layer(layer, inputs, scale=layer.weights["gamma"].array)
        case "Concatenate" if axis is not None and axis < -1:  # tfjs treats every negative axis as the last axis
            return override_config(layer, axis=axis + rank)
        case "LayerNormalization" if axis is not None:  # tfjs orders the dimensions of the weights as `axis` lists them
            return override_config(layer, axis=sorted(g.normalize_axes(axis, rank)))
        case "BatchNormalization":  # the additional statistics of renorm are used only in training
            return replace(convert_to_scalar_axis(layer), weights=select_keys(layer.weights, _BATCH_NORM_WEIGHT_NAMES))
        case "InputLayer":
            dtype = STORAGE_DTYPES[config.get("dtype") or "float32"]
            return override_config(layer, dtype=dtype.replace("64", "32"))
    return layer


def _convert_op_to_layer(op: LayerSpec, inputs: list[MaskedValue]) -> LayerSpec:
    """Return the layer for a Keras 3 `op` that is a merge, an activation, or arithmetic with a constant."""
    op_name = op.class_name.removeprefix("keras.ops.")
    args = op.calls[0].args
    tensor_refs = [arg for arg in args if isinstance(arg, TensorRef)]
    constants = [arg for arg in args if not isinstance(arg, TensorRef)]
    if len(op.calls) > 1 or has_masked_input(inputs) or any(x.value.dtype != "float32" for x in inputs):
        raise UnsupportedExportError(_UNSUPPORTED_OP_REASON)
    is_merge = op_name in TFJS_ELEMENTWISE_MERGE_CLASSES and len(tensor_refs) == 2
    if is_merge and inputs[0].value.rank == inputs[1].value.rank:
        return replace(create_replacement(op, op_name), calls=[CallSpec((tensor_refs,))])
    op = replace(op, calls=[CallSpec(tuple(tensor_refs))])
    if op_name.lower() in _ACTIVATION_OPS:
        return create_replacement(op, "Activation", activation=op_name.lower())
    if len(tensor_refs) == len(constants) == len(inputs) == 1 and op_name in _ARITHMETIC_OPS:
        constant = np.asarray(constants[0], float)
        is_tensor_first = isinstance(args[0], TensorRef)
        match op_name:
            case "Multiply":
                return _create_affine_layer(op, inputs, scale=constant)
            case "Divide" | "TrueDivide" if is_tensor_first and constant.all():
                return _create_affine_layer(op, inputs, scale=1 / constant)
            case "Add":
                return _create_affine_layer(op, inputs, offset=constant)
            case "Subtract" if is_tensor_first:
                return _create_affine_layer(op, inputs, offset=-constant)
            case "Subtract":
                return _create_affine_layer(op, inputs, scale=-1, offset=constant)
    raise UnsupportedExportError(_UNSUPPORTED_OP_REASON)


def _convert_normalization(layer: LayerSpec, inputs: list[MaskedValue]) -> LayerSpec:
    axis = layer.config.get("axis", -1)
    rank = inputs[0].value.rank
    if axis is not None and [item % rank for item in np.ravel(axis)] not in ([], [rank - 1]):
        raise UnsupportedExportError(f"the target can normalize only the last axis, got axis={axis}")
    statistics = {name: weight.array for name, weight in layer.weights.items()} if layer.weights else layer.config
    scale = 1 / np.maximum(np.sqrt(np.asarray(statistics["variance"], float)), EPSILON)
    return _create_affine_layer(layer, inputs, scale=scale, mean=statistics["mean"])


def _create_affine_layer(
    layer: LayerSpec, inputs: list[MaskedValue], *, scale: Any = 1, offset: Any = 0, mean: Any = 0
) -> LayerSpec:
    """Return a replacement for `layer` that computes (x - mean) * scale + offset.

    Rescaling accepts only scalars in tfjs, so per-channel values require a frozen BatchNormalization.
    """
    if np.ndim(scale) == 0 and np.ndim(offset) == 0 and not np.any(mean):
        return create_replacement(layer, "Rescaling", scale=float(scale), offset=float(offset))
    x = inputs[0].value
    if x.dtype != "float32" or not all(_is_per_channel(value, x.shape[-1]) for value in (scale, offset, mean)):
        raise UnsupportedExportError("the target can scale only the last axis of a float32 input")
    # moving_variance + epsilon is 1, so the layer divides by 1.
    values_by_name = {"gamma": scale, "beta": offset, "moving_mean": mean, "moving_variance": 0.5}
    weights = {
        name: Weight(name, np.broadcast_to(np.ravel(value), x.shape[-1:]).astype(np.float32), name in ("gamma", "beta"))
        for name, value in values_by_name.items()
    }
    return replace(create_replacement(layer, "BatchNormalization", epsilon=0.5), weights=weights, trainable=False)


def _is_per_channel(value: Any, channel_count: int) -> bool:
    """Return whether `value` is a scalar, or varies only along a last axis of at most `channel_count` elements."""
    last_axis_size = np.shape(value)[-1] if np.ndim(value) > 0 else 1
    return np.size(value) == last_axis_size and last_axis_size <= channel_count
