"""Export to tfjs Layers: a model.json and its weight shards."""

import json
import re
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from layerserve.errors import UnsupportedError
from layerserve.formats.keras.dialects import NETWORK_CLASSES, Producer
from layerserve.formats.keras.export.equivalence import check_equivalence
from layerserve.formats.keras.export.lambdas import expand_lambdas
from layerserve.formats.keras.export.norm_bounds import convert_norm_bounds
from layerserve.formats.keras.export.rewriting import NetworkRewriter, raise_export_error, select_keys
from layerserve.formats.keras.export.tfjs_layers import resolve_reshape_sizes, rewrite_layer_for_tfjs
from layerserve.formats.keras.export.tfjs_limits import TFJS_ACTIVATION_NAMES, TFJS_CONFIG_KEYS, find_graph_rejections
from layerserve.formats.keras.export.weight_settings import convert_weight_settings
from layerserve.formats.keras.training_config.export import export_tfjs_training_config
from layerserve.spec import Array, Config, Dialect, LayerSpec, ModelSpec, TensorRef, TensorSpec

_TARGET = "tfjs"
TFJS_PRODUCER = Producer("tfjs", (4, 22, 0))
TFJS_VERSION = ".".join(map(str, TFJS_PRODUCER.version))
# The shard size of the tfjs converter, which is small enough for browsers to cache.
SHARD_BYTES = 4 * 2**20
_KEY_ALIASES = {"batch_shape": "batch_input_shape", "negative_slope": "alpha"}
# The defaults of Keras 3 that differ from those of tfjs, and must therefore be written.
_KERAS3_DEFAULTS: dict[str, Config] = {
    **{name: {"recurrent_activation": "sigmoid"} for name in ("LSTM", "LSTMCell", "GRU", "GRUCell", "ConvLSTM2D")},
    "Softmax": {"axis": -1},
}


def write_tfjs(spec: ModelSpec, outputs: Sequence[TensorSpec]) -> dict[str, bytes]:
    """Return model.json and its shards. Raises an UnsupportedError that names the layers tfjs cannot reproduce."""
    rewriter = NetworkRewriter(_TARGET, rewrite_layer_for_tfjs, _sanitize_name, has_global_names=True)
    network = convert_norm_bounds(expand_lambdas(spec.network, _TARGET), TFJS_PRODUCER)
    network = rewriter.rewrite_model(resolve_reshape_sizes(network))
    if rejections := list(find_graph_rejections(network)):
        raise_export_error(_TARGET, rejections)
    topology = _serialize_tfjs_layer(network, spec.dialect)
    check_equivalence(network, topology, TFJS_PRODUCER, _TARGET)

    training_config, optimizer_state = export_tfjs_training_config(spec, outputs)
    if network.list_trainable_weights() != spec.network.list_trainable_weights():
        optimizer_state = {}  # the rewrite replaced the weights that the state refers to
    weight_entries, shards = _serialize_weights(network, optimizer_state)
    document = {
        "format": "layers-model",
        "generatedBy": "layerserve",
        "modelTopology": topology | {"keras_version": f"tfjs-layers {TFJS_VERSION}", "backend": "tensor_flow.js"},
        "weightsManifest": [{"paths": list(shards), "weights": weight_entries}],
    }
    if training_config:
        document["trainingConfig"] = training_config
    if metadata := spec.metadata | ({"labels": spec.labels} if spec.labels else {}):
        document["userDefinedMetadata"] = metadata
    try:
        return {"model.json": json.dumps(document, allow_nan=False).encode(), **shards}
    except ValueError:
        raise UnsupportedError(
            "the model cannot be exported to tfjs: a config or metadata value is NaN or infinite"
        ) from None


def _sanitize_name(name: str) -> str:
    return re.sub(r"[^-\w.]", "_", name if re.match(r"[A-Za-z0-9]", name) else f"layer{name}", flags=re.ASCII)


def _serialize_tfjs_layer(layer: LayerSpec, source_dialect: Dialect) -> Config:
    config: Config = {"name": layer.name}
    sublayer_entries = [_serialize_tfjs_layer(sublayer, source_dialect) for sublayer in layer.layers]
    if layer.class_name in NETWORK_CLASSES:
        config["layers"] = sublayer_entries
    else:
        options = select_keys(layer.config, TFJS_CONFIG_KEYS[layer.class_name].split())
        options = _KERAS3_DEFAULTS.get(layer.class_name, {}) | options
        config |= {_KEY_ALIASES.get(key, key): _convert_config_value(key, value) for key, value in options.items()}
        config |= convert_weight_settings(layer, source_dialect, "tfjs") | {"trainable": layer.trainable}
        config.pop("activity_regularizer", None)  # with one, even predict fails in tfjs
        if sublayer_entries:
            config["cells"] = sublayer_entries
    for attribute, child in layer.children.items():
        if attribute != "backward_layer":  # tfjs derives the backward layer from the forward layer
            config[attribute.removeprefix("forward_")] = _serialize_tfjs_layer(child, source_dialect)
    if layer.class_name != "Functional":
        return {"class_name": layer.class_name, "config": config}

    nested_names = {sublayer.name for sublayer in layer.layers if sublayer.class_name in NETWORK_CLASSES}

    def serialize_ref(ref: TensorRef) -> list[Any]:
        # The call indices of a nested model start at 1.
        return [ref.layer, ref.call + 1 if ref.layer in nested_names else ref.call, ref.index]

    for entry, sublayer in zip(sublayer_entries, layer.layers, strict=True):
        inbound_nodes: list[Any] = [[[*serialize_ref(ref), {}] for ref in call.sources] for call in sublayer.calls]
        entry |= {"name": sublayer.name, "inbound_nodes": inbound_nodes}
    config["input_layers"] = list(map(serialize_ref, layer.inputs.values()))
    config["output_layers"] = list(map(serialize_ref, layer.outputs.values()))
    return {"class_name": "Model", "config": config}


def _convert_config_value(key: str, value: Any) -> Any:
    if key.endswith("activation"):
        return TFJS_ACTIVATION_NAMES[value]
    return "bilinear" if key == "interpolation" and value == "bilinear_corner" else value


def _serialize_weights(network: LayerSpec, optimizer_state: dict[str, Array]) -> tuple[list[Config], dict[str, bytes]]:
    """Return the entries of the weights manifest, and the shards by file name."""
    arrays = dict(_iter_named_arrays(network, ""))
    entries = [{"name": name, "shape": array.shape, "dtype": "float32"} for name, array in arrays.items()]
    entries += [
        {"name": name, "shape": array.shape, "dtype": array.dtype.name, "group": "optimizer"}
        for name, array in optimizer_state.items()
    ]
    data = b"".join(np.ascontiguousarray(array).data for array in (*arrays.values(), *optimizer_state.values()))
    offsets = range(0, max(len(data), 1), SHARD_BYTES)
    shards = {
        f"group1-shard{index + 1}of{len(offsets)}.bin": data[offset : offset + SHARD_BYTES]
        for index, offset in enumerate(offsets)
    }
    return entries, shards


def _iter_named_arrays(layer: LayerSpec, scope: str) -> Iterator[tuple[str, Array]]:
    """Yield each weight with its tfjs name, which consists of the scopes in which tfjs builds it.

    A model adds no scope. A wrapped layer adds none either, except in Bidirectional.
    """
    if layer.class_name in NETWORK_CLASSES:
        for sublayer in layer.layers:
            yield from _iter_named_arrays(sublayer, sublayer.name)
        return
    for name, weight in layer.weights.items():
        is_depthwise_kernel = layer.class_name == "DepthwiseConv2D" and name == "kernel"
        base_name = "depthwise_kernel" if is_depthwise_kernel else name.rpartition("/")[2]
        yield f"{scope}/{base_name}", weight.array
    for attribute, child in layer.children.items():
        child_scope = scope
        if attribute in ("forward_layer", "backward_layer"):
            child_scope = f"{scope}/{attribute.removesuffix('_layer')}_{layer.children['forward_layer'].name}"
        yield from _iter_named_arrays(child, child_scope)
    for index, cell in enumerate(layer.layers):
        yield from _iter_named_arrays(cell, f"{scope}/RNNCell_{index}")
