"""Serialization of layers to the JSON format of Keras 3."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from layerserve.formats.keras.arguments import SLICE_KEYS
from layerserve.formats.keras.dialects import NETWORK_CLASSES, Producer, normalize_config
from layerserve.spec import CallSpec, Config, LayerSpec, Structure, TensorRef

KERAS_PRODUCER = Producer("keras3", (3, 16, 0))
KERAS_VERSION = ".".join(map(str, KERAS_PRODUCER.version))

_IMAGE_OPS = ("Resize", "RGBToGrayscale", "ExtractPatches", "PadImages", "CropImages")
# The classes that are in neither keras.layers nor keras.src.ops.
_MODULES_BY_CLASS = {
    "Sequential": "keras",
    "Functional": "keras.src.models.functional",
    "CustomScaleLayer": "keras.src.applications.inception_resnet_v2",
    **dict.fromkeys(("LayerScale", "StochasticDepth"), "keras.src.applications.convnext"),
    **dict.fromkeys(("keras.ops.ReLU", "keras.ops.Mish"), "keras.src.activations.activations"),
    **{f"keras.ops.{name}": "keras.src.ops.image" for name in _IMAGE_OPS},
}


def serialize_model_config(network: LayerSpec) -> Config:
    """Return the result of `Model.get_config`: the full config, including the values that only layerserve defines."""

    def build_explicit_config(layer: LayerSpec) -> Config:
        """Return the config of `layer`, with False for each absent flag that KERAS_VERSION would imply."""
        implied_config: Config = {}
        normalize_config(layer.class_name, implied_config, KERAS_PRODUCER)
        return dict.fromkeys(implied_config, False) | layer.config

    entry = serialize_keras_layer(network, build_explicit_config, include_shared_ids=True)
    return {**entry["config"], "keras_version": KERAS_VERSION}


def serialize_keras_layer(
    layer: LayerSpec, select_config: Callable[[LayerSpec], Config], *, include_shared_ids: bool = False
) -> Config:
    """Return the JSON entry of `layer` and its sublayers. `select_config` returns the config items to write for each.

    Keras cannot reload a layer that two models share, so each model gets a copy unless `include_shared_ids` is true.
    """
    serialize_sublayer = partial(
        serialize_keras_layer, select_config=select_config, include_shared_ids=include_shared_ids
    )
    config = {"name": layer.name} | {key: _serialize_config_value(value) for key, value in select_config(layer).items()}
    if _has_trainable_key(layer):
        config["trainable"] = layer.trainable
    for attribute, child in layer.children.items():
        config["layer" if attribute == "forward_layer" else attribute] = serialize_sublayer(child)
    sublayer_entries = list(map(serialize_sublayer, layer.layers))
    if sublayer_entries:
        config["cells" if layer.class_name == "StackedRNNCells" else "layers"] = sublayer_entries
    if layer.class_name == "Functional":
        for sublayer_entry, sublayer in zip(sublayer_entries, layer.layers, strict=True):
            inbound_nodes = [_serialize_call(sublayer, call) for call in sublayer.calls]
            sublayer_entry |= {"name": sublayer.name, "inbound_nodes": inbound_nodes}
        config["input_layers"] = _serialize_tensor_refs(layer, layer.inputs, layer.input_structure)
        config["output_layers"] = _serialize_tensor_refs(layer, layer.outputs, layer.output_structure)
    default_module = "keras.src.ops" if layer.class_name.startswith("keras.ops.") else "keras.layers"
    entry: Config = {
        "module": _MODULES_BY_CLASS.get(layer.class_name, default_module),
        "class_name": layer.class_name.removeprefix("keras.ops."),
        "config": config,
        "registered_name": None,
    }
    if layer.class_name == "Sequential" and layer.layers and (shape := layer.layers[0].config.get("batch_shape")):
        entry["build_config"] = {"input_shape": shape}
    if include_shared_ids and layer.shared_id:
        entry["shared_object_id"] = layer.shared_id
    return entry


def _has_trainable_key(layer: LayerSpec) -> bool:
    """Return whether the serialized config of `layer` includes `trainable`."""
    # Keras propagates a model's flag to all its layers, so `trainable=True` would unfreeze them.
    if layer.class_name in NETWORK_CLASSES and layer.trainable:
        return False
    # Pipeline, and some layers with no weights, reject the key.
    return layer.class_name != "Pipeline" and len(layer.list_weights()) > 0


def _serialize_call(layer: LayerSpec, call: CallSpec) -> Config:
    # Keras 2 saves null for arguments that the layers of Keras 3 lack. For an op, null can be significant.
    is_op = layer.class_name.startswith("keras.ops.")
    kwargs = {key: value for key, value in call.kwargs.items() if is_op or value is not None}
    return {"args": _serialize_argument(call.args), "kwargs": _serialize_argument(kwargs)}


def _serialize_tensor_refs(network: LayerSpec, refs_by_name: dict[str, TensorRef], structure: Structure) -> Any:
    """Return `input_layers` or `output_layers`. Only in these do the call indices of a nested Functional start at 1."""
    nested_names = {layer.name for layer in network.layers if layer.class_name == "Functional"}
    serialized_by_name = {
        name: [ref.layer, ref.call + 1 if ref.layer in nested_names else ref.call, ref.index]
        for name, ref in refs_by_name.items()
    }
    if structure == "dict":
        return serialized_by_name
    serialized_refs = list(serialized_by_name.values())
    return serialized_refs if len(serialized_refs) > 1 else serialized_refs[0]


def _serialize_config_value(value: Any) -> Any:
    if isinstance(value, np.ndarray | np.generic):
        return value.tolist()
    if isinstance(value, dict):
        return {key: _serialize_config_value(item) for key, item in value.items()}
    return [_serialize_config_value(item) for item in value] if isinstance(value, list | tuple) else value


def _serialize_argument(value: Any) -> Any:
    match value:
        case TensorRef(layer, call, index):
            # Keras resolves the tensor from keras_history, and ignores the shape and dtype.
            return _build_tagged_value("keras_tensor", shape=[], dtype="float32", keras_history=[layer, call, index])
        case np.ndarray():
            return _build_tagged_value("numpy", value=value.tolist(), dtype=value.dtype.name)
        case slice():
            return _build_tagged_value("slice", **{key: _serialize_argument(getattr(value, key)) for key in SLICE_KEYS})
        case list() | tuple():
            return [_serialize_argument(item) for item in value]
        case dict():
            return {key: _serialize_argument(item) for key, item in value.items()}
    return _build_tagged_value("ellipsis") if value is Ellipsis else value


def _build_tagged_value(tag: str, **config: Any) -> Config:
    return {"class_name": f"__{tag}__", "config": config}
