"""Conversion of Keras 2's TensorFlow ops to Keras 3 ops. If they share a definition, only the arguments are moved."""

from dataclasses import replace
from typing import Any

import numpy as np

from layerserve.formats.keras.export.equivalence import is_equivalent_op
from layerserve.formats.keras.export.rewriting import UnsupportedExportError
from layerserve.layers.framework_ops.definition import OP_DEFINITIONS, TENSOR_ANNOTATIONS
from layerserve.layers.lowered_model import MaskedValue
from layerserve.spec import CallSpec, Config, LayerSpec, TensorRef
from layerserve.utils.nest import flatten_structure

# The config keys of each Keras 3 op, separated by spaces. Ops that take only tensors are omitted.
_OP_CONFIG_KEYS = {
    **dict.fromkeys(("Sum", "Prod", "Mean", "Max", "Min", "Var", "Std", "Any", "All", "Logsumexp"), "axis keepdims"),
    **dict.fromkeys(("Concatenate", "Stack", "ExpandDims", "Squeeze", "Flip", "Softmax", "LogSoftmax"), "axis"),
    **dict.fromkeys(("Argmax", "Argmin", "Cumsum", "Cumprod", "Sort", "Argsort", "Unstack"), "axis"),
    "Cast": "dtype",
    "Clip": "x_min x_max",
    "DepthToSpace": "block_size",
    "Elu": "alpha",
    "Gelu": "approximate",
    "LeakyRelu": "negative_slope",
    "Repeat": "repeats axis",
    "Reshape": "newshape",
    "Roll": "shift axis",
    "SpaceToDepth": "block_size",
    "Split": "indices_or_sections axis",
    "Swapaxes": "axis1 axis2",
    "Tile": "repeats",
    "TopK": "k",
    "Transpose": "axes",
}
# TensorFlow functions that have a separate definition, but can equal a Keras 3 op for particular arguments.
_CANDIDATE_KERAS_CLASSES = {
    **{name: name.title() for name in ("argmax", "argmin", "cumsum", "cumprod", "split")},
    **dict.fromkeys(("reduce_mean", "Mean"), "Mean"),
    **dict.fromkeys(("bias_add", "BiasAdd"), "Add"),
}


def convert_to_keras_op(layer: LayerSpec, inputs: list[MaskedValue]) -> LayerSpec:
    """Return the Keras 3 op that is equivalent to the TensorFlow op `layer`.

    Arguments that the Keras 3 op lacks are omitted. Raises UnsupportedExportError if that changes the result, or if
    there is no such op.
    """
    definition = OP_DEFINITIONS.get(layer.class_name)
    keras_class = None
    if definition is not None:
        keras_class = definition.keras_class or _CANDIDATE_KERAS_CLASSES.get(layer.class_name.rpartition(".")[2])
    if definition is None or not keras_class or len(layer.calls) != 1:
        raise UnsupportedExportError("the target has no equivalent op")
    bound = definition.bind_arguments(layer, layer.calls[0].args, layer.calls[0].kwargs)
    bound.apply_defaults()
    config_keys = {
        definition.argument_aliases.get(key, key): key for key in _OP_CONFIG_KEYS.get(keras_class, "").split()
    }
    config: Config = {config_keys[name]: value for name, value in bound.arguments.items() if name in config_keys}
    if _has_tensor_ref(config):
        raise UnsupportedExportError("the target requires constant sizes and bounds, got tensors")
    call_arguments = {name: value for name, value in bound.arguments.items() if name not in config_keys}
    float_type = np.float64 if any(x.value.dtype == "float64" for x in inputs) else np.float32
    args = [
        narrow_constant(value, float_type)
        for name, value in call_arguments.items()
        if definition.get_parameter_annotation(name) in TENSOR_ANNOTATIONS
    ]
    if keras_class == "GetItem":
        key = call_arguments["key"]
        args.append(tuple(key) if isinstance(key, list) else key)
    keras_op = replace(layer, class_name=f"keras.ops.{keras_class}", config=config, calls=[CallSpec(tuple(args))])
    if not is_equivalent_op(layer, keras_op, inputs):
        raise UnsupportedExportError(f"the arguments cannot be converted to keras.ops.{keras_class}")
    return keras_op


def _has_tensor_ref(structure: Any) -> bool:
    return any(isinstance(leaf, TensorRef) for leaf in flatten_structure(structure))


def narrow_constant(value: Any, float_type: type) -> Any:
    """Convert an array constant to `float_type` or int32, because Keras 3 would promote the tensor operand to it."""
    if value is None or isinstance(value, int | float) or _has_tensor_ref(value):
        return value
    array = np.asarray(value)
    return array.astype({"f": float_type, "i": np.int32}.get(array.dtype.kind, array.dtype))
