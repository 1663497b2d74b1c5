"""Normalization of the differences between the layer configs of tfjs, Keras 2 and Keras 3.

Class names, keys and values are converted to those of Keras 3. A behavior that differs from Keras 3's is recorded as a
config value that Keras does not have. Snapshots store these values, so they must not be renamed.

    activation "hard_sigmoid_fifth"   the slope is 0.2, not 1/6                              tfjs, Keras 2
    activation "gelu_tanh"            the tanh approximation, gelu_new                       tfjs
    interpolation "bilinear_corner"   UpSampling2D samples pixel i at i / scale              tfjs
    mask_rule "all"                   a merge keeps a timestep only if every mask does       before Keras 3.4
    zero_masked false                 Softmax and attention do not zero masked weights       before Keras 3.10 or 3.16
                                      Bidirectional repeats its output at a masked timestep  before tf.keras 1.13
    ignores_mask true                 GlobalAveragePooling1D and Softmax ignore the mask     tfjs
    unbiased_variance true            BatchNormalization's moving variance, for images       Keras 2
    trains_when_frozen true           a frozen BatchNormalization uses batch statistics      tfjs
    repeats_masked true               an RNN outputs its state at a masked timestep          tfjs
    takes_stale_mask true             an RNN with no mask uses an earlier layer's mask       tfjs
    reverse_state_order true          stacked cells list the last cell's states first        tfjs
    state_hides_mask true             an RNN with an initial state ignores implicit masks    Keras 3
    strips_masks true                 MultiHeadAttention removes its inputs' masks, for      Keras 3.8 and later
                                      their other consumers too
    autocast false                    Layer- and GroupNormalization read float64 unrounded   Keras 3
    promotes_int64 true               an op that returns floats converts int64 to float64    Keras 3.16 and later
    drops_mask true                   RNNs and TimeDistributed propagate no mask             Keras 3.16.0
                                      a layer with a list of inputs propagates no mask       Keras 3.0 to 3.3
    smallest_squared_norm             the lower bound in an L2 normalization                 all; see defaults.py
"""

import re
from dataclasses import dataclass
from typing import Any

from layerserve.formats.keras.names import convert_to_snake_case
from layerserve.formats.keras.preprocessing_dialects import normalize_preprocessing_config
from layerserve.layers.activations import ACTIVATIONS
from layerserve.layers.framework_ops.dtypes import NORMALIZATION_CLASSES
from layerserve.layers.recurrent import RNN_CLASSES
from layerserve.spec import Config, Dialect
from layerserve.utils.nest import flatten_structure

NETWORK_CLASSES = ("Sequential", "Functional")
MERGE_CLASSES = ("Add", "Subtract", "Multiply", "Average", "Maximum", "Minimum", "Concatenate")
RECURRENT_CLASSES = (*RNN_CLASSES, "Bidirectional")
_ACTIVATION_CLASSES = ("Activation", "ELU", "LeakyReLU", "PReLU", "ReLU", "Softmax", "ThresholdedReLU")
# The first Keras release in which each layer sets masked weights to zero.
_ZERO_MASKED_MIN_VERSIONS = {
    **dict.fromkeys(("Softmax", "MultiHeadAttention", "GroupedQueryAttention"), (3, 10)),
    **dict.fromkeys(("Attention", "AdditiveAttention"), (3, 16)),
}
# The keys are in lowercase, without underscores.
_ACTIVATION_ALIASES = {name.replace("_", ""): name for name in ACTIVATIONS} | {
    "swish": "silu",
    "hardswish": "hard_silu",
    "gelunew": "gelu_tanh",
    "softmaxv2": "softmax",
    "logsoftmaxv2": "log_softmax",
}
_CLASS_ALIASES = {
    "Model": "Functional",
    "GroupQueryAttention": "GroupedQueryAttention",
    "BatchNormalizationV1": "BatchNormalization",
    "BatchNormalizationV2": "BatchNormalization",
    "SyncBatchNormalization": "BatchNormalization",
    "ZeroPadding": "ZeroPadding2D",
    # The private layers of FeatureSpace.
    "TFDConcat": "Concatenate",
    "TFDIdentity": "Identity",
    # The custom layers that keras.applications defines.
    **{f"Custom>{name}": name for name in ("LayerScale", "StochasticDepth", "CustomScaleLayer")},
}
# These apply before a rank suffix such as "2D".
_CLASS_STEM_ALIASES = {"Convolution": "Conv", "AvgPool": "AveragePooling", "MaxPool": "MaxPooling"}
# The keys of the RNN layer itself. tfjs also copies the options of the cell into the RNN's config.
_RNN_KEYS = ("return_sequences", "return_state", "go_backwards", "stateful", "unroll", "dtype", "batch_shape", "cell")
_KERAS3_MARKERS = ("DTypePolicy", "FloatDTypePolicy", "__keras_tensor__")
# A Keras 3 file with no minor version is assumed to predate the changes to masking in Keras 3.16.
_DEFAULT_KERAS3_VERSION = (3, 15)


@dataclass(frozen=True)
class Producer:
    """The framework and release that wrote a file. `version` is empty if the release is unknown."""

    dialect: Dialect
    version: tuple[int, ...] = ()
    is_standalone: bool = False  # the multi-backend Keras 1.0 to 2.3, or a tf.keras from before the two diverged


def identify_producer(keras_version: str, topology: Any, default_dialect: Dialect) -> Producer:
    """Return the producer of `topology`.

    `keras_version` can be missing or wrong, so values that only Keras 3 writes take precedence over an earlier version.
    """
    version = tuple(map(int, re.findall(r"\d{1,6}", keras_version)[:3]))
    if keras_version.startswith("tfjs"):
        return Producer("tfjs", version)
    if version[:1] >= (3,):
        return Producer("keras3", _DEFAULT_KERAS3_VERSION if version == (3,) else version)
    if any(leaf in _KERAS3_MARKERS for leaf in flatten_structure(topology)):
        return Producer("keras3", _DEFAULT_KERAS3_VERSION)
    is_standalone = () < version < ((2, 2) if keras_version.endswith("-tf") else (2, 4))
    return Producer("keras2" if version else default_dialect, version, is_standalone)


def normalize_keys(config: Config) -> Config:
    """Return `config` with snake_case keys. tfjs also accepts camelCase keys, and manually edited files have them."""
    return {key if key.islower() else convert_to_snake_case(key): value for key, value in config.items()}


def normalize_class_name(name: str) -> str:
    """Return the Keras 3 name of the layer class `name`."""
    for alias, stem in _CLASS_STEM_ALIASES.items():
        if alias in name and ">" not in name:
            name = re.sub(f"{alias}(?=[123]D)", stem, name)
    return _CLASS_ALIASES.get(name, name)


def normalize_config(class_name: str, config: Config, producer: Producer) -> None:
    """Convert `config` in place to the keys of Keras 3, and record the behaviors that are specific to `producer`."""
    _normalize_dtype(config)
    _normalize_input_shape(class_name, config)
    if isinstance(config.get("data_format"), str):
        config["data_format"] = convert_to_snake_case(config["data_format"])
    if class_name == "LeakyReLU" and "alpha" in config:
        config["negative_slope"] = config.pop("alpha")
    normalize_preprocessing_config(class_name, config, producer.dialect)
    if producer.dialect == "keras3":
        _apply_keras3_semantics(class_name, config, producer.version)
    else:
        _apply_pre_keras3_semantics(class_name, config, producer.dialect)
    if producer.is_standalone and class_name == "Bidirectional":
        config["zero_masked"] = False
    if producer.dialect == "tfjs":
        _apply_tfjs_semantics(class_name, config)
    for key in ("activation", "recurrent_activation"):
        if key in config:
            config[key] = _normalize_activation(config[key], producer.dialect) or "linear"


def _normalize_activation(value: Any, dialect: Dialect) -> Any:
    """Return the canonical name of an activation function, or a layer entry if the activation is a layer."""
    match normalize_keys(value) if isinstance(value, dict) else value:
        case str(name) if name in ("LeakyReLU", "PReLU", "ThresholdedReLU"):
            return {"class_name": name, "config": {}}
        case {"class_name": "function", "config": str(name)} | str(name):
            pass
        case {"class_name": str(name), **rest} if name not in _ACTIVATION_CLASSES and not rest.get("config"):
            pass
        case _:
            return value
    name = _ACTIVATION_ALIASES.get(name.replace("_", "").lower(), name)
    return "hard_sigmoid_fifth" if name == "hard_sigmoid" and dialect != "keras3" else name


def _normalize_dtype(config: Config) -> None:
    """Replace the dtype policy with its name. A quantized policy also sets `quantization`."""
    input_dtype = config.pop("input_dtype", None)
    policy = config.get("dtype") or input_dtype
    if isinstance(policy, dict) and isinstance(policy_config := policy.get("config"), dict):
        policy = f"{policy_config['mode']}_from_" if policy_config.get("mode") else policy_config.get("name")
    if isinstance(policy, str) and "_from_" in policy:
        config["quantization"] = policy.partition("_from_")[0]
        policy = "float32"
    if policy is not None:
        config["dtype"] = policy


def _normalize_input_shape(class_name: str, config: Config) -> None:
    """Replace every key that declares the input shape with `batch_shape`."""
    batch_shape = config.pop("batch_input_shape", None)
    batch_size = config.pop("batch_size", None)
    sample_shape = config.pop("input_shape", None)
    if not sample_shape:
        sample_shape = config.pop("shape", None) if class_name == "InputLayer" else None
    if class_name == "Dense" and (input_dim := config.pop("input_dim", None)):
        sample_shape = sample_shape or [input_dim]
    if class_name == "Embedding" and (input_length := config.pop("input_length", None)):
        sample_shape = sample_shape or flatten_structure(input_length)
    if batch_shape is not None:
        config["batch_shape"] = batch_shape
    elif isinstance(sample_shape, list):
        config["batch_shape"] = [batch_size, *flatten_structure(sample_shape)]


def _apply_pre_keras3_semantics(class_name: str, config: Config, dialect: Dialect) -> None:
    if class_name in MERGE_CLASSES:
        config["mask_rule"] = "all"
    elif class_name in _ZERO_MASKED_MIN_VERSIONS:
        config["zero_masked"] = False
    elif class_name == "BatchNormalization" and dialect == "keras2":
        config["unbiased_variance"] = config.pop("fused", None) is not False
    elif class_name in ("GRU", "GRUCell"):  # a null is false here, and does not select the default
        config["reset_after"] = config.get("reset_after") or False


def _apply_keras3_semantics(class_name: str, config: Config, version: tuple[int, ...]) -> None:
    """Record the masking rules of release `version`. They differ between several Keras 3 releases."""
    if class_name in (*MERGE_CLASSES, "Attention", "AdditiveAttention") and version < (3, 4):
        config["drops_mask"] = True
        config.update({"mask_rule": "all"} if class_name in MERGE_CLASSES else {"zero_masked": False})
    elif version < _ZERO_MASKED_MIN_VERSIONS.get(class_name, ()):
        config["zero_masked"] = False
    if class_name in NORMALIZATION_CLASSES:
        config["autocast"] = False
    if class_name == "MultiHeadAttention" and version >= (3, 8):
        config.setdefault("strips_masks", True)
    if class_name in RECURRENT_CLASSES:
        config.setdefault("state_hides_mask", True)
    if class_name in (*RECURRENT_CLASSES, "TimeDistributed") and version == (3, 16, 0):
        config.setdefault("drops_mask", True)


def _apply_tfjs_semantics(class_name: str, config: Config) -> None:
    if class_name == "Softmax":
        config["ignores_mask"] = True
    elif class_name == "Concatenate" and isinstance(axis := config.get("axis"), int):
        config["axis"] = max(axis, -1)  # tfjs treats every negative axis as the last axis
    elif class_name == "BatchNormalization":
        config["trains_when_frozen"] = True
    elif class_name == "UpSampling2D" and config.get("interpolation") == "bilinear":
        config["interpolation"] = "bilinear_corner"
    elif class_name == "GlobalAveragePooling1D":
        config["ignores_mask"] = True
    elif class_name == "RNN":
        for key in [key for key in config if key not in _RNN_KEYS]:
            del config[key]
    if class_name in RECURRENT_CLASSES:
        config["repeats_masked"] = True
        config["takes_stale_mask"] = True
