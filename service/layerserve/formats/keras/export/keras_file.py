"""Export to a .keras file for Keras 3."""

import io
import json
import zipfile
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, TypeAlias

import h5py

from layerserve.errors import UnsupportedError
from layerserve.formats.keras.export.equivalence import check_equivalence
from layerserve.formats.keras.export.explicit_masks import add_explicit_masks
from layerserve.formats.keras.export.keras_layers import KERAS_CONFIG_KEYS, rewrite_layer_for_keras
from layerserve.formats.keras.export.keras_topology import KERAS_PRODUCER, KERAS_VERSION, serialize_keras_layer
from layerserve.formats.keras.export.lambdas import expand_lambdas
from layerserve.formats.keras.export.norm_bounds import convert_norm_bounds
from layerserve.formats.keras.export.rewriting import NetworkRewriter, select_keys
from layerserve.formats.keras.export.weight_settings import convert_weight_settings
from layerserve.formats.keras.training_config.export import export_keras_compile_config
from layerserve.formats.keras.weights.paths import compute_array_keys, iter_layer_paths
from layerserve.layers.framework_ops.dtypes import computes_in_float64
from layerserve.spec import Array, Config, LayerSpec, ModelSpec, TensorRef, TensorSpec

_TARGET = "Keras 3"

# One call of a layer: the layer name and the call index.
_NodeKey: TypeAlias = tuple[str, int]


def write_keras(spec: ModelSpec, outputs: Sequence[TensorSpec]) -> dict[str, bytes]:
    """Return `{"model.keras": content}`. Raises an UnsupportedError that names the layers Keras 3 cannot reproduce."""
    rewriter = NetworkRewriter(_TARGET, rewrite_layer_for_keras, _sanitize_name, has_global_names=False)
    rewritten = rewriter.rewrite_model(convert_norm_bounds(expand_lambdas(spec.network, _TARGET), KERAS_PRODUCER))

    def select_config(layer: LayerSpec) -> Config:
        if layer.class_name in KERAS_CONFIG_KEYS:
            config = select_keys(layer.config, KERAS_CONFIG_KEYS[layer.class_name].split())
            if computes_in_float64(layer):
                config["dtype"] = "float64"
            return config | convert_weight_settings(layer, spec.dialect, "keras3")
        omitted_key = "promotes_int64" if layer.class_name.startswith("keras.ops.") else "dtype"
        return {key: value for key, value in layer.config.items() if key != omitted_key}

    def serialize_and_verify_network(network: LayerSpec) -> tuple[LayerSpec, Config]:
        network = _sort_layers_by_depth(network)
        topology = serialize_keras_layer(network, select_config)
        check_equivalence(rewritten, topology, KERAS_PRODUCER, _TARGET)
        return network, topology

    try:
        network, topology = serialize_and_verify_network(rewritten)
    except UnsupportedError:
        network, topology = serialize_and_verify_network(add_explicit_masks(rewritten))

    has_dict_outputs = network.output_structure == "dict"
    compile_config, optimizer_state = export_keras_compile_config(spec, outputs, has_dict_outputs=has_dict_outputs)
    if network.list_trainable_weights() != spec.network.list_trainable_weights():
        optimizer_state = {}  # the rewrite replaced or reordered the weights that the state refers to
    metadata = spec.metadata | ({"labels": spec.labels} if spec.labels else {}) | {"keras_version": KERAS_VERSION}
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        archive.writestr(zipfile.ZipInfo("metadata.json"), json.dumps(metadata))
        archive.writestr(zipfile.ZipInfo("config.json"), json.dumps(topology | {"compile_config": compile_config}))
        archive.writestr(zipfile.ZipInfo("model.weights.h5"), _serialize_weights(network, optimizer_state))
    return {"model.keras": buffer.getvalue()}


def _sanitize_name(name: str) -> str:
    return name.replace("/", "_")


def _serialize_weights(network: LayerSpec, optimizer_state: dict[str, Array]) -> bytes:
    """Return the content of model.weights.h5."""
    buffer = io.BytesIO()
    with h5py.File(buffer, "w") as file:
        for layer, path in iter_layer_paths(network):
            variables = file.require_group(f"{path}/vars")
            if (idf_weights := layer.assets.get("idf_weights")) is not None:
                variables["idf_weights"] = idf_weights
                file[f"{path}/_lookup_layer/vars/idf_weights"] = idf_weights
            if layer.class_name == "SpectralNormalization":  # array 0 is a copy of the wrapped layer's kernel
                variables["0"] = next(iter(layer.children["layer"].weights.values())).array
            trainable_flags = {name: weight.trainable for name, weight in layer.weights.items()}
            for weight_name, (group, array_name) in compute_array_keys(layer, path, trainable_flags).items():
                if group.endswith("/gate_dense") or layer.class_name == "GroupedQueryAttention":
                    group = "/_".join(group.rsplit("/", 1))  # Keras stores these sublayers in private attributes
                file[f"{group}/vars/{array_name}"] = layer.weights[weight_name].array
        file.require_group("optimizer/vars").update(optimizer_state)
    return buffer.getvalue()


def _sort_layers_by_depth(layer: LayerSpec) -> LayerSpec:
    """Return `layer` with the sublayers of each Functional in the order of Keras's `model.layers`.

    Keras derives that list from the graph, and finds a layer's weights by its index in the list.
    """
    sublayers = [_sort_layers_by_depth(sublayer) for sublayer in layer.layers]
    children = {key: _sort_layers_by_depth(child) for key, child in layer.children.items()}
    if layer.class_name == "Functional":
        visit_indices, depths = _compute_layer_depths(layer)
        sublayers = [
            sublayer for sublayer in sublayers if sublayer.name in depths or sublayer.class_name == "InputLayer"
        ]
        sublayers.sort(key=lambda sublayer: (-depths.get(sublayer.name, 0), visit_indices.get(sublayer.name, -1)))
    return replace(layer, layers=sublayers, children=children)


def _compute_layer_depths(network: LayerSpec) -> tuple[dict[str, int], dict[str, int]]:
    """Return, by layer name, the preorder index in a depth-first search from the outputs, and the distance to them."""
    parent_nodes = {
        (layer.name, call_index): _list_source_nodes([call.args, call.kwargs])
        for layer in network.layers
        for call_index, call in enumerate(layer.calls)
    }
    visit_indices: dict[str, int] = {}
    postorder: dict[_NodeKey, None] = {}
    stack = [((ref.layer, ref.call), False) for ref in reversed(network.outputs.values())]
    while stack:
        node, is_expanded = stack.pop()
        if is_expanded:
            postorder[node] = None
        elif node not in postorder:
            layer_name, _ = node
            visit_indices.setdefault(layer_name, len(visit_indices))
            stack += [(node, True), *((parent, False) for parent in reversed(parent_nodes.get(node, [])))]
    layer_depths: dict[str, int] = {}
    node_depths: dict[_NodeKey, int] = {}
    for node in reversed(postorder):
        layer_name, _ = node
        depth = max(node_depths.get(node, 0), layer_depths.get(layer_name, 0))
        layer_depths[layer_name] = depth
        for parent in parent_nodes.get(node, []):
            node_depths[parent] = max(depth + 1, node_depths.get(parent, 0))
    return visit_indices, layer_depths


def _list_source_nodes(arguments: Any) -> list[_NodeKey]:
    """Return the nodes that the nested `arguments` refer to. As in Keras, a dict is flattened in sorted key order."""
    if isinstance(arguments, dict):
        arguments = [arguments[key] for key in sorted(arguments)]
    if isinstance(arguments, list | tuple):
        return [node for item in arguments for node in _list_source_nodes(item)]
    return [(arguments.layer, arguments.call)] if isinstance(arguments, TensorRef) else []
