"""The layers of Keras 3 with their config keys, and the replacements for the layers that it lacks."""

from dataclasses import replace

import numpy as np

from layerserve.config_reader import ConfigReader
from layerserve.formats.keras.export.framework_ops import convert_to_keras_op
from layerserve.formats.keras.export.rewriting import (
    HARD_SIGMOID_SLOPE_RATIO,
    UnsupportedExportError,
    convert_hard_sigmoid,
    convert_to_scalar_axis,
    create_replacement,
    override_config,
    split_activation_layer,
)
from layerserve.layers.lowered_model import MaskedValue
from layerserve.layers.preprocessing.augmentation import INFERENCE_ONLY_CLASSES
from layerserve.layers.preprocessing.lookups import Vocabulary
from layerserve.layers.preprocessing.numbers import read_bin_boundaries
from layerserve.spec import LayerSpec


def _expand_ranks(*patterns: str, ranks: str = "123") -> list[str]:
    """Return each of `patterns` with "#" replaced by each digit of `ranks`."""
    return [pattern.replace("#", rank) for pattern in patterns for rank in ranks]


_CONV_KEYS = "kernel_size strides padding data_format dilation_rate activation use_bias"
_CELL_KEYS = "units activation use_bias dropout recurrent_dropout seed"
_RNN_KEYS = "return_sequences return_state go_backwards stateful unroll zero_output_for_mask"
_ATTENTION_KEYS = "dropout use_bias sliding_window use_gate seed"
_VOCABULARY_KEYS = "max_tokens output_mode pad_to_max_tokens vocabulary idf_weights"
_LOOKUP_KEYS = f"{_VOCABULARY_KEYS} num_oov_indices mask_token oov_token invert salt"
_IMAGE_TRANSFORM_KEYS = "fill_mode fill_value interpolation data_format seed"

# The config keys of each class, separated by spaces. Keras 3 rejects unknown keys, and other dialects write many.
KERAS_CONFIG_KEYS = {
    **dict.fromkeys(("Add", "Subtract", "Multiply", "Average", "Maximum", "Minimum", "Identity"), ""),
    **dict.fromkeys(("TimeDistributed", "StackedRNNCells", "Pipeline"), ""),
    **dict.fromkeys(("Concatenate", "Softmax", "UnitNormalization"), "axis"),
    **dict.fromkeys(_expand_ranks("Conv#D"), f"filters groups {_CONV_KEYS}"),
    **dict.fromkeys(_expand_ranks("Conv#DTranspose"), f"filters output_padding {_CONV_KEYS}"),
    **dict.fromkeys(_expand_ranks("DepthwiseConv#D", ranks="12"), f"depth_multiplier {_CONV_KEYS}"),
    **dict.fromkeys(_expand_ranks("SeparableConv#D", ranks="12"), f"filters depth_multiplier {_CONV_KEYS}"),
    **dict.fromkeys(
        _expand_ranks("ConvLSTM#D"),
        f"filters {_CONV_KEYS} recurrent_activation unit_forget_bias dropout recurrent_dropout {_RNN_KEYS}",
    ),
    **dict.fromkeys(_expand_ranks("MaxPooling#D", "AveragePooling#D"), "pool_size strides padding data_format"),
    **dict.fromkeys(_expand_ranks("GlobalMaxPooling#D", "GlobalAveragePooling#D"), "data_format keepdims"),
    **dict.fromkeys(_expand_ranks("AdaptiveMaxPooling#D", "AdaptiveAveragePooling#D"), "output_size data_format"),
    **dict.fromkeys(_expand_ranks("ZeroPadding#D"), "padding data_format"),
    **dict.fromkeys(_expand_ranks("Cropping#D", ranks="23"), "cropping data_format"),
    **dict.fromkeys(_expand_ranks("SpatialDropout#D", ranks="23"), "rate data_format seed"),
    **dict.fromkeys(("Dropout", "AlphaDropout"), "rate noise_shape seed"),
    **dict.fromkeys(("SpatialDropout1D", "GaussianDropout"), "rate seed"),
    **dict.fromkeys(("RandomZoom", "RandomTranslation"), f"height_factor width_factor {_IMAGE_TRANSFORM_KEYS}"),
    **dict.fromkeys(("RandomBrightness", "RandomContrast"), "factor value_range data_format seed"),
    **dict.fromkeys(("CenterCrop", "RandomCrop"), "height width data_format"),
    "Activation": "activation",
    "ActivityRegularization": "l1 l2",
    "AdditiveAttention": "use_scale dropout",
    "Attention": "use_scale score_mode dropout seed",
    "BatchNormalization": "axis momentum epsilon center scale renorm renorm_clipping renorm_momentum",
    "Bidirectional": "merge_mode",
    "CategoryEncoding": "num_tokens output_mode",
    "Cropping1D": "cropping",
    "CustomScaleLayer": "scale",
    "Dense": "units activation use_bias",
    "Discretization": "bin_boundaries output_mode",
    "Dot": "axes normalize",
    "ELU": "alpha",
    "EinsumDense": "equation output_shape activation bias_axes",
    "Embedding": "input_dim output_dim mask_zero",
    "Flatten": "data_format",
    "GRU": f"{_CELL_KEYS} recurrent_activation reset_after {_RNN_KEYS}",
    "GRUCell": f"{_CELL_KEYS} recurrent_activation reset_after",
    "GaussianNoise": "stddev seed",
    "GroupNormalization": "groups axis epsilon center scale",
    "GroupedQueryAttention": f"head_dim num_query_heads num_key_value_heads {_ATTENTION_KEYS}",
    "HashedCrossing": "num_bins output_mode",
    "Hashing": "num_bins mask_value salt output_mode",
    "InputLayer": "batch_shape dtype",
    "IntegerLookup": f"{_LOOKUP_KEYS} oov_method",
    "LSTM": f"{_CELL_KEYS} recurrent_activation unit_forget_bias {_RNN_KEYS}",
    "LSTMCell": f"{_CELL_KEYS} recurrent_activation unit_forget_bias",
    "LayerNormalization": "axis epsilon center scale rms_scaling",
    "LayerScale": "init_values projection_dim",
    "LeakyReLU": "negative_slope",
    "Masking": "mask_value",
    "MultiHeadAttention": f"num_heads key_dim value_dim output_shape attention_axes {_ATTENTION_KEYS}",
    "Normalization": "axis mean variance invert",
    "PReLU": "shared_axes",
    "Permute": "dims",
    "RMSNormalization": "axis epsilon",
    "RNN": _RNN_KEYS,
    "RandomFlip": "mode data_format seed",
    "RandomRotation": f"factor {_IMAGE_TRANSFORM_KEYS}",
    "ReLU": "max_value negative_slope threshold",
    "RepeatVector": "n",
    "Rescaling": "scale offset",
    "Reshape": "target_shape",
    "Resizing": "height width interpolation crop_to_aspect_ratio pad_to_aspect_ratio fill_value antialias data_format",
    "SimpleRNN": f"{_CELL_KEYS} {_RNN_KEYS}",
    "SimpleRNNCell": _CELL_KEYS,
    "SpectralNormalization": "power_iterations",
    "StochasticDepth": "drop_path_rate",
    "StringLookup": _LOOKUP_KEYS,
    "TextVectorization": f"{_VOCABULARY_KEYS} standardize split ngrams output_sequence_length",
    "UpSampling1D": "size",
    "UpSampling2D": "size data_format interpolation",
    "UpSampling3D": "size data_format",
}
# Only Keras 3 writes these classes, so their configs are exported unchanged.
_KERAS3_ONLY_CLASSES = {
    "AutoContrast",
    "MaxNumBoundingBoxes",
    "MelSpectrogram",
    "ReversibleEmbedding",
    "STFTSpectrogram",
    "TernaryDense",
    *(name for name in INFERENCE_ONLY_CLASSES if name not in ("RandomHeight", "RandomWidth")),
}
_INTERPOLATIONS = ("nearest", "bilinear", "bicubic", "lanczos3", "lanczos5")


def rewrite_layer_for_keras(layer: LayerSpec, inputs: list[MaskedValue]) -> list[LayerSpec]:
    """Return the sequence of Keras 3 layers that is equivalent to `layer`, or raise UnsupportedExportError."""
    class_name = layer.class_name
    config = layer.config
    if class_name.startswith("tf."):
        return [convert_to_keras_op(layer, inputs)]
    if class_name in ("RandomHeight", "RandomWidth"):
        return [create_replacement(layer, "Identity")]
    if class_name == "ThresholdedReLU" and config.get("theta", 1.0) >= 0:
        return [create_replacement(layer, "ReLU", threshold=config.get("theta", 1.0))]
    if class_name == "RandomCrop" and config.get("resizes_at_inference"):
        size = {"height": config["height"], "width": config["width"]}
        return [create_replacement(layer, "Resizing", **size, crop_to_aspect_ratio=True)]
    _check_keras_support(layer)
    if "activation" in layer.children and layer.children["activation"].weights:
        return split_activation_layer(layer)  # Keras would load the weights before it builds the activation layer
    return convert_hard_sigmoid(_convert_config(layer), "hard_sigmoid_fifth", "hard_sigmoid", HARD_SIGMOID_SLOPE_RATIO)


def _check_keras_support(layer: LayerSpec) -> None:
    class_name = layer.class_name
    if not (
        class_name in KERAS_CONFIG_KEYS or class_name in _KERAS3_ONLY_CLASSES or class_name.startswith("keras.ops.")
    ):
        raise UnsupportedExportError("the target has no equivalent layer")
    if layer.config.get("quantization"):
        raise UnsupportedExportError("quantized weights cannot be exported")
    if layer.config.get("activation") == "gelu_tanh":
        raise UnsupportedExportError("the target has no activation gelu_tanh, the tanh approximation of gelu")
    interpolation = layer.config.get("interpolation", "nearest")
    if class_name in ("Resizing", "UpSampling2D") and interpolation not in _INTERPOLATIONS:
        raise UnsupportedExportError(f"the target samples pixels differently for interpolation={interpolation}")


def _convert_config(layer: LayerSpec) -> LayerSpec:
    """Return `layer` with config values that Keras 3 accepts. State from `adapt` is moved into the config."""
    options = ConfigReader(layer.config, f'layer "{layer.name}"')
    match layer.class_name:
        case "BatchNormalization":
            return convert_to_scalar_axis(layer)
        case "CategoryEncoding":
            return override_config(layer, checks_range=False)
        case "Discretization":
            return replace(override_config(layer, bin_boundaries=read_bin_boundaries(options, layer)), assets={})
        case "Reshape":
            target_shape = [-1 if size is None else size for size in options.get("target_shape")]
            return override_config(layer, target_shape=target_shape)
        case "StringLookup" | "IntegerLookup" | "TextVectorization":
            vocabulary = Vocabulary(options, layer)
            layer = replace(override_config(layer, vocabulary=vocabulary.tokens), assets={})
            if (idf_weights := vocabulary.idf_weights) is not None:
                padded_weights = np.pad(idf_weights, (0, vocabulary.depth - len(idf_weights))).astype(np.float32)
                layer = override_config(layer, idf_weights=idf_weights[: len(vocabulary.tokens)])
                return replace(layer, assets={"idf_weights": padded_weights})
    return layer
