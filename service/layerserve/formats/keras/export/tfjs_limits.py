"""The layers and config keys that tfjs supports, and the cases in which it fails or computes wrong outputs."""

from collections.abc import Iterator

import numpy as np

from layerserve.formats.keras.dialects import NETWORK_CLASSES
from layerserve.formats.keras.export.rewriting import (
    LayerRejection,
    UnsupportedExportError,
    has_masked_input,
    is_mask_source,
    trace_network,
)
from layerserve.layers.lowered_model import MaskedValue
from layerserve.spec import Config, LayerSpec

_CONV_KEYS = "kernel_size strides padding data_format activation use_bias"
_CELL_KEYS = "units activation use_bias dropout recurrent_dropout"
_RNN_KEYS = "return_sequences return_state go_backwards stateful"
TFJS_ELEMENTWISE_MERGE_CLASSES = ("Add", "Multiply", "Average", "Maximum", "Minimum")

# The config keys of each class, separated by spaces. A key that tfjs silently ignores is omitted, so the equivalence
# check rejects a model that depends on it.
TFJS_CONFIG_KEYS = {
    **dict.fromkeys((*TFJS_ELEMENTWISE_MERGE_CLASSES, "TimeDistributed", "StackedRNNCells"), ""),
    **dict.fromkeys(("Concatenate", "Softmax"), "axis"),
    **dict.fromkeys(("Conv1D", "Conv2D", "Conv3D"), f"filters dilation_rate {_CONV_KEYS}"),
    **dict.fromkeys(("Conv2DTranspose", "Conv3DTranspose"), f"filters {_CONV_KEYS}"),
    **{
        f"{mode}Pooling{rank}D": "pool_size strides padding data_format" for mode in ("Max", "Average") for rank in "23"
    },
    **dict.fromkeys(("MaxPooling1D", "AveragePooling1D"), "pool_size strides padding"),
    **dict.fromkeys(("GlobalMaxPooling1D", "GlobalAveragePooling1D"), ""),
    **dict.fromkeys(("GlobalMaxPooling2D", "GlobalAveragePooling2D", "Flatten"), "data_format"),
    **dict.fromkeys(("SpatialDropout1D", "GaussianDropout", "AlphaDropout"), "rate"),
    "Activation": "activation",
    "BatchNormalization": "axis momentum epsilon center scale",
    "Bidirectional": "merge_mode",
    "CategoryEncoding": "num_tokens output_mode",
    "ConvLSTM2D": f"filters {_CONV_KEYS} recurrent_activation unit_forget_bias {_RNN_KEYS}",
    "Cropping2D": "cropping data_format",
    "Dense": "units activation use_bias",
    "DepthwiseConv2D": f"depth_multiplier {_CONV_KEYS}",
    "Dot": "axes normalize",
    "Dropout": "rate noise_shape",
    "ELU": "",
    "Embedding": "input_dim output_dim mask_zero",
    "GRU": f"{_CELL_KEYS} recurrent_activation {_RNN_KEYS}",
    "GRUCell": f"{_CELL_KEYS} recurrent_activation",
    "GaussianNoise": "stddev",
    "InputLayer": "batch_shape dtype",
    "LSTM": f"{_CELL_KEYS} recurrent_activation unit_forget_bias {_RNN_KEYS}",
    "LSTMCell": f"{_CELL_KEYS} recurrent_activation unit_forget_bias",
    "LayerNormalization": "axis epsilon center scale",
    "LeakyReLU": "negative_slope",
    "Masking": "mask_value",
    "PReLU": "shared_axes",
    "Permute": "dims",
    "RNN": _RNN_KEYS,
    "ReLU": "max_value",
    "RepeatVector": "n",
    "Rescaling": "scale offset",
    "Reshape": "target_shape",
    "SeparableConv2D": f"filters depth_multiplier dilation_rate {_CONV_KEYS}",
    "SimpleRNN": f"{_CELL_KEYS} {_RNN_KEYS}",
    "SimpleRNNCell": _CELL_KEYS,
    "ThresholdedReLU": "theta",
    "UpSampling2D": "size data_format interpolation",
    "ZeroPadding2D": "padding",
}
TFJS_ACTIVATION_NAMES = {
    **{name: name for name in ("elu", "selu", "relu", "relu6", "linear", "sigmoid", "softplus", "softsign", "tanh")},
    **{name: name for name in ("softmax", "log_softmax", "gelu", "mish")},
    "silu": "swish",
    "hard_sigmoid_fifth": "hard_sigmoid",
}
_TFJS_RECURRENT_CLASSES = ("RNN", "SimpleRNN", "GRU", "LSTM", "Bidirectional", "ConvLSTM2D")
_MASK_CONSUMER_CLASSES = {
    *_TFJS_RECURRENT_CLASSES,
    *("InputLayer", "Dense", "Activation", "Dropout", "SpatialDropout1D", "GaussianNoise", "Masking"),
    *("GaussianDropout", "AlphaDropout", "BatchNormalization", "LayerNormalization", "TimeDistributed", "PReLU"),
    *("GlobalAveragePooling1D", "GlobalMaxPooling1D", "Conv1D", "MaxPooling1D", "Flatten", "ReLU", "LeakyReLU"),
}
_DEFAULT_MAX_RANK = 6
_MAX_RANKS = {"BatchNormalization": 4, "LayerNormalization": 4, "Dot": 3}
_CHANNELS_FIRST_CLASSES = {
    *("Conv2D", "MaxPooling2D", "AveragePooling2D", "GlobalMaxPooling2D", "GlobalAveragePooling2D", "Flatten"),
}


def check_tfjs_support(layer: LayerSpec, inputs: list[MaskedValue]) -> None:
    """Raise UnsupportedExportError if tfjs would reject `layer`, or would silently compute wrong outputs."""
    class_name = layer.class_name
    config = layer.config
    rank = inputs[0].value.rank if inputs else 0
    if class_name not in TFJS_CONFIG_KEYS:
        raise UnsupportedExportError("the target has no equivalent layer")
    for key in ("activation", "recurrent_activation"):
        if key in layer.children:
            raise UnsupportedExportError(f"the target does not support a layer as {key}")
        if config.get(key, "linear") not in TFJS_ACTIVATION_NAMES:
            raise UnsupportedExportError(f"the target has no activation {config[key]}")
    if class_name not in _MASK_CONSUMER_CLASSES and has_masked_input(inputs):
        raise UnsupportedExportError("the target does not support a masked input for this layer")
    for call in layer.calls:
        keywords = [key for key, value in call.kwargs.items() if key != "initial_state" and value not in (None, False)]
        if keywords:
            raise UnsupportedExportError(f"the target does not support the call argument {', '.join(keywords)}")
        if len(call.args) > 1:
            raise UnsupportedExportError(f"the target supports one positional call argument, got {len(call.args)}")
    axis = config.get("axis", -1)
    if class_name in ("BatchNormalization", "Softmax") and np.ravel(axis).tolist() not in ([-1], [rank - 1]):
        raise UnsupportedExportError(f"the target computes correct outputs only for the last axis, got axis={axis}")
    max_rank = _MAX_RANKS.get(class_name, _DEFAULT_MAX_RANK)
    if rank > max_rank:
        raise UnsupportedExportError(f"the target supports an input rank of at most {max_rank}, got {rank}")
    _check_config_values(class_name, config)


def _check_config_values(class_name: str, config: Config) -> None:
    if config.get("padding") == "causal":
        raise UnsupportedExportError("the target does not support padding=causal")
    if config.get("data_format") == "channels_first" and class_name not in _CHANNELS_FIRST_CLASSES:
        raise UnsupportedExportError("the target does not reliably support data_format=channels_first")
    if class_name.startswith("GRU") and config.get("reset_after", True):
        raise UnsupportedExportError("the target does not support reset_after=true")
    if class_name == "InputLayer" and config["dtype"] == "string":
        raise UnsupportedExportError("the target does not support string inputs")
    interpolation = config.get("interpolation", "nearest")
    if class_name == "UpSampling2D" and interpolation not in ("nearest", "bilinear_corner"):
        raise UnsupportedExportError(f"the target samples pixels differently for interpolation={interpolation}")
    if "3D" in class_name and config.get("padding") == "same":
        window_size = config.get("kernel_size") or config.get("pool_size", 2)
        if np.any(np.greater(config.get("strides") or window_size, window_size)):
            raise UnsupportedExportError("the target pads incorrectly for padding=same if a stride exceeds the window")


def find_graph_rejections(network: LayerSpec) -> Iterator[LayerRejection]:
    """Yield the layers that tfjs supports in isolation, but would execute incorrectly in `network`."""
    layer_inputs = trace_network(network).layer_inputs
    masked_layers = {layer for layer, inputs in layer_inputs.items() if has_masked_input(inputs)}
    for model in network.iter_layers():
        if model.class_name not in NETWORK_CLASSES:
            continue
        consumed = {(ref.layer, ref.index) for layer in model.layers for call in layer.calls for ref in call.sources}
        consumed_or_returned = consumed | {(ref.layer, ref.index) for ref in model.outputs.values()}
        has_masks = not masked_layers.isdisjoint(model.layers)
        for layer in model.layers:
            config = layer.config
            is_masked = layer in masked_layers
            is_recurrent = layer.class_name in _TFJS_RECURRENT_CLASSES
            if layer.class_name in NETWORK_CLASSES and (is_masked or any(map(is_mask_source, layer.iter_layers()))):
                yield layer, "the target does not propagate masks into or out of a nested model"
            elif is_recurrent and has_masks and not is_masked and "takes_stale_mask" not in config:
                yield layer, "its input has no mask, and the target would apply the mask of an earlier layer"
            elif config.get("return_state") and not config.get("return_sequences"):
                output_and_state = {(layer.name, 0), (layer.name, 1)}
                if output_and_state <= consumed_or_returned and not output_and_state.isdisjoint(consumed):
                    yield layer, "the target uses one tensor for the output and the state, and frees it while in use"
