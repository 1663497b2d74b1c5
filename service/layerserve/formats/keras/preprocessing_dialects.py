"""Normalization of the configs of preprocessing layers whose semantics in Keras 2 or tfjs differ from Keras 3's."""

from layerserve.errors import UnsupportedError
from layerserve.spec import Config, Dialect

_OUTPUT_MODE_ALIASES = {"binary": "multi_hot", "tf-idf": "tf_idf", "multiHot": "multi_hot", "oneHot": "one_hot"}
# The keys of TensorFlow 2.4 and earlier, with their current names.
_LEGACY_KEY_ALIASES = {
    "CategoryEncoding": {"max_tokens": "num_tokens"},
    "Discretization": {"bins": "bin_boundaries"},
    "IntegerLookup": {"max_values": "max_tokens", "mask_value": "mask_token", "oov_value": "oov_token"},
}
_KERAS2_IMPLIED_CONFIGS: dict[str, Config] = {
    "CategoryEncoding": {"checks_range": True},
    "RandomContrast": {"one_factor_per_batch": True},
    "RandomCrop": {"resizes_at_inference": True},
    "RandomFlip": {"flips_apart": True},
}
UNSUPPORTED_TFJS_LAYERS = {
    "CenterCrop": "its output is undefined inside a tfjs model",
    "RandomWidth": "its output width is random in tfjs, even at inference",
}


def normalize_preprocessing_config(class_name: str, config: Config, dialect: Dialect) -> None:
    """Normalize `config` in place. Raises UnsupportedError for a tfjs layer in UNSUPPORTED_TFJS_LAYERS."""
    if isinstance(output_mode := config.get("output_mode"), str):
        config["output_mode"] = _OUTPUT_MODE_ALIASES.get(output_mode, output_mode)
    if class_name == "RandomContrast" and isinstance(factor := config.get("factor"), int | float):
        # The bounds of the decrease and the increase. In Keras 3, a scalar factor only increases the contrast.
        config["factor"] = [0 if dialect == "keras3" else factor, factor]
    if dialect == "keras3":
        return
    for legacy_key, key in _LEGACY_KEY_ALIASES.get(class_name, {}).items():
        if legacy_key in config:
            config[key] = config.pop(legacy_key)
    config.update(_KERAS2_IMPLIED_CONFIGS.get(class_name, {}))
    if dialect == "tfjs" and class_name in UNSUPPORTED_TFJS_LAYERS:
        raise UnsupportedError(
            f"{class_name} cannot be served: {UNSUPPORTED_TFJS_LAYERS[class_name]}; save the model without it"
        )
    if dialect == "tfjs" and class_name == "Resizing":
        # tfjs never crops. It uses crop_to_aspect_ratio to select the pixel alignment.
        config["alignment"] = "origin" if config.pop("crop_to_aspect_ratio", False) else "corners"
