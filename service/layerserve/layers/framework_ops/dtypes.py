"""The rules that determine which layers receive float64 tensors unrounded.

Keras casts the float inputs of a layer to the layer's own dtype. Ops, models and the layers that take ids do not.
"""

from collections import defaultdict
from itertools import pairwise
from typing import Any

import numpy as np

from layerserve import graph as g
from layerserve.graph import Value
from layerserve.spec import DType, LayerSpec
from layerserve.utils.nest import flatten_structure, map_structure

_OP_PREFIXES = ("keras.ops.", "tf.")
_NON_CASTING_CLASSES = frozenset(
    {"InputLayer", "Sequential", "Functional", "Pipeline"}
    | {"IntegerLookup", "StringLookup", "Hashing", "CategoryEncoding", "Embedding"}
)
_DATA_MOVEMENT_CLASSES = frozenset(
    {"Identity", "Reshape", "Flatten", "Permute", "RepeatVector", "Concatenate", "Dropout"}
    | {f"{stem}{rank}D" for stem in ("Cropping", "ZeroPadding") for rank in (1, 2, 3)}
)
# Any other class computes in float32 regardless of its dtype, because kernels and trainable weights are float32.
_FLOAT64_CLASSES = _DATA_MOVEMENT_CLASSES | {
    *("Add", "Subtract", "Multiply", "Average", "Maximum", "Minimum"),
    *("Rescaling", "Normalization", "Masking", "Activation", "ReLU", "TimeDistributed"),
    *("GlobalAveragePooling1D", "GlobalMaxPooling1D"),
}
# If `autocast` is false, these compute their statistics in the dtype of the input, and return float32.
NORMALIZATION_CLASSES = ("LayerNormalization", "GroupNormalization")
# The ops that return floats, and so convert an int64 operand to float64 if `promotes_int64` is set.
INT64_PROMOTING_OPS = frozenset(
    f"keras.ops.{name}"
    for names in (
        "Divide TrueDivide DivideNoNan Reciprocal Sqrt Rsqrt Cbrt Log Log1p Log2 Log10 Logaddexp Logsumexp Softmax",
        "Sin Cos Tan Tanh Arctan Arctan2 Arcsinh Deg2rad Floor Ceil Copysign Mean Average Var Std Median Norm",
    )
    for name in names.split()
)
# Keras 3 converts a Python float operand of these ops to float32, even if the other operand is float64.
_SCALAR_ROUNDING_OPS = frozenset(
    f"keras.ops.{name}"
    for name in ("Mod", "Arctan2", "Logaddexp", "Equal", "NotEqual", "Less", "LessEqual", "Greater", "GreaterEqual")
)
# A float64 array operand of these ops promotes an int64 tensor.
_ARRAY_PROMOTING_OPS = _SCALAR_ROUNDING_OPS | {
    f"keras.ops.{name}" for name in ("Add", "Subtract", "Multiply", "Divide", "FloorDivide", "Maximum", "Minimum")
}
_TF_DIVISION_OPS = ("tf.math.divide", "tf.math.truediv")


def computes_in_float64(layer: LayerSpec) -> bool:
    """Return whether `layer` has the dtype float64, and its class supports that."""
    return layer.config.get("dtype") == "float64" and layer.class_name in _FLOAT64_CLASSES


def accepts_float64(layer: LayerSpec) -> bool:
    """Return whether `layer` receives a float64 argument without a cast to float32."""
    class_name = layer.class_name
    if class_name in NORMALIZATION_CLASSES:
        return layer.config.get("autocast") is False
    return class_name in _NON_CASTING_CLASSES or class_name.startswith(_OP_PREFIXES) or computes_in_float64(layer)


def convert_op_arguments(op: LayerSpec, arguments: Any) -> tuple[Any, DType]:
    """Return the nested `arguments` with the framework's 64-bit conversions, and the dtype for float constants."""
    leaves = flatten_structure(arguments)
    dtypes = {x.dtype for x in leaves if isinstance(x, Value)}
    if "int64" in dtypes:
        array_dtypes = {x.dtype.name for x in leaves if isinstance(x, np.ndarray)}
        if op.class_name in _TF_DIVISION_OPS or (op.class_name in _ARRAY_PROMOTING_OPS and "float64" in array_dtypes):
            is_promoted = True
        else:  # with a float32 operand, which includes a Python float, the result is float32
            has_float32 = "float32" in dtypes | array_dtypes or any(isinstance(x, float) for x in leaves)
            is_promoted = bool(op.config.get("promotes_int64")) and not has_float32
        if is_promoted:
            arguments = map_structure(arguments, Value, lambda x: g.cast(x, "float64") if x.dtype == "int64" else x)
            dtypes.add("float64")
    if "float64" not in dtypes:
        return arguments, "float32"
    if op.class_name in _SCALAR_ROUNDING_OPS:
        arguments = map_structure(arguments, float, g.constant)
    return arguments, "float64"


def requires_float64(network: LayerSpec, input_layer_name: str) -> bool:
    """Return whether rounding an input of `network` to float32 in advance could change an output."""
    consumers: dict[str, list[LayerSpec]] = defaultdict(list)
    if network.class_name == "Functional":
        output_names = {ref.layer for ref in network.outputs.values()}
        for layer in network.layers:
            for source in [source for call in layer.calls for source in call.sources]:
                consumers[source.layer].append(layer)
    else:
        output_names = {network.layers[-1].name}
        for previous, layer in pairwise(network.layers):
            consumers[previous.name].append(layer)
    pending_names = [input_layer_name]
    while pending_names:
        name = pending_names.pop()
        if name in output_names:
            return True
        for layer in filter(accepts_float64, consumers.pop(name, [])):
            cast_dtype = _get_cast_dtype(layer)
            if layer.class_name in _DATA_MOVEMENT_CLASSES or cast_dtype == "float64":
                pending_names.append(layer.name)
            elif cast_dtype != "float32" and not _rounds_all_inputs(layer):
                return True
    return False


def _get_cast_dtype(layer: LayerSpec) -> str | None:
    """Return the dtype to which `layer` converts its input, or None if it is not a cast op."""
    dtype = layer.config.get("dtype") if layer.class_name == "keras.ops.Cast" else None
    if layer.class_name == "tf.cast" and len(layer.calls) == 1:
        dtype = layer.calls[0].kwargs.get("dtype")
    return dtype if isinstance(dtype, str) else None


def _rounds_all_inputs(layer: LayerSpec) -> bool:
    """Return whether `layer` is a nested model, none of whose inputs requires float64."""
    input_names = [sublayer.name for sublayer in layer.layers if sublayer.class_name == "InputLayer"]
    return bool(input_names) and not any(requires_float64(layer, name) for name in input_names)
