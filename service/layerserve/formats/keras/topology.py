"""Conversion of a model's JSON config to a tree of LayerSpecs.

An entry is the JSON object of one layer: its `class_name`, its `config` and, in a functional model, `inbound_nodes`.
"""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import numpy as np

from layerserve.errors import ModelError, UnsupportedError
from layerserve.formats.containers.documents import require_type
from layerserve.formats.containers.limits import LimitTracker
from layerserve.formats.keras import legacy
from layerserve.formats.keras.arguments import decode_tagged_values, is_tensor_ref, parse_tensor_ref, read_call
from layerserve.formats.keras.defaults import apply_defaults
from layerserve.formats.keras.dialects import (
    MERGE_CLASSES,
    NETWORK_CLASSES,
    RECURRENT_CLASSES,
    Producer,
    normalize_class_name,
    normalize_config,
    normalize_keys,
)
from layerserve.formats.keras.lambdas.config import convert_lambda_config
from layerserve.formats.keras.names import get_default_layer_name
from layerserve.layers import LAYER_DEFINITIONS
from layerserve.layers.framework_ops.dtypes import INT64_PROMOTING_OPS
from layerserve.spec import CallSpec, Config, LayerSpec, Structure, TensorRef, deduplicate_names
from layerserve.utils.nest import flatten_structure, map_structure

_OP_MODULES = tuple(f"keras.src.{name}" for name in ("ops", "activations", "quantizers", "backend"))
_KERAS_PACKAGES = ("keras", "tf_keras", "tensorflow")
# The config keys whose value may be a layer entry, and by class the key whose value is a list of entries.
_CHILD_KEYS = ("cell", "layer", "backward_layer", "activation", "recurrent_activation")
_SUBLAYER_LIST_KEYS = {"StackedRNNCells": "cells", "Pipeline": "layers"}
# The ops that have the name and the call of a layer, each with a key that Keras writes in the op's config.
_AMBIGUOUS_OP_KEYS = {"Concatenate": "axis", "Softmax": "axis", "ReLU": "threshold"}
_STRING_INPUT_CLASSES = ("TextVectorization", "StringLookup")


class TopologyReader:
    """Reads the entries of one model that `producer` wrote, and counts its layers and calls in `tracker`."""

    def __init__(self, producer: Producer, tracker: LimitTracker) -> None:
        self._producer = producer
        self._tracker = tracker
        # Keras marks a layer that several nested models share, but not at its first occurrence.
        self._shared_layer_names: set[str] = set()

    def read_network(self, entry: Config) -> LayerSpec:
        """Return the top-level model. Raises UnsupportedError unless it is a Sequential or a Functional."""
        entry = normalize_keys(entry)
        if "class_name" not in entry:  # the result of get_config()
            entry = {"class_name": "Functional" if "input_layers" in entry else "Sequential", "config": entry}
        network = self.read_layer(entry, "model")
        if network.class_name not in NETWORK_CLASSES:
            raise UnsupportedError(
                f"the model is of the custom class {network.class_name}, whose code is not in the file. "
                "Save it as a Sequential or functional model: keras.Model(inputs, model.call(inputs))"
            )
        shared_names = self._shared_layer_names
        if not shared_names:
            return network
        return network.map_layers(lambda layer: {"shared_id": layer.name if layer.name in shared_names else ""})

    def read_layer(self, entry: Any, default_name: str = "") -> LayerSpec:
        """Return the layer, op or nested model in `entry`. `default_name` applies if the entry has no name."""
        self._tracker.add_layer()
        entry = normalize_keys(require_type(entry, dict, "a layer"))
        class_name = _resolve_class_name(entry)
        config = entry.get("config", {})
        if class_name == "Sequential" and isinstance(config, list):
            config = {"layers": config}
        config = require_type(config, dict, f"the config of a {class_name} layer")
        name = entry.get("name") or config.get("name") or default_name or get_default_layer_name(class_name)
        name = require_type(name, str, "a layer's name")
        if "shared_object_id" in entry:
            self._shared_layer_names.add(name)
        layer = LayerSpec(class_name, name, trainable=config.get("trainable") is not False)
        if class_name == "Sequential":
            layer = self._read_sequential(layer, normalize_keys(config), entry.get("build_config"))
        elif class_name == "Functional":
            layer = self._read_functional(layer, normalize_keys(config))
        else:
            layer = self._read_layer_config(layer, config)
        if self._producer.dialect == "keras3" and class_name in NETWORK_CLASSES:
            # In Keras 3, freezing a model only sets the flags of its layers, which can be unfrozen individually.
            layer = replace(layer, trainable=True)
        return layer

    def _is_keras1_layer(self, class_name: str, config: Config) -> bool:
        if self._producer.dialect != "keras2" or ">" in class_name:
            return False
        if class_name == "Merge":  # Keras 2.0 and 2.1 retain it unchanged
            return True
        version = self._producer.version
        return version[0] == 1 if version else legacy.is_keras1_config(config)

    def _read_layer_config(self, layer: LayerSpec, config: Config) -> LayerSpec:
        """Return `layer`, which is not a model, with its normalized `config` and the layers that it wraps."""
        class_name = layer.class_name
        if self._is_keras1_layer(class_name, config):
            class_name, config = legacy.convert_keras1_layer(class_name, config)
        if class_name in ("CuDNNLSTM", "CuDNNGRU"):
            class_name, config = legacy.convert_cudnn_layer(class_name, config)
        config = {key: value for key, value in config.items() if key not in ("name", "trainable")}
        if class_name in ("TFOpLambda", "SlicingOpLambda"):
            function_name = require_type(config.get("function"), str, "the function of an op")
            return replace(layer, class_name=f"tf.{function_name}")
        if class_name == "TensorFlowOpLayer":
            node_def = require_type(config.get("node_def"), dict, "an op's node_def")
            attributes = require_type(node_def.get("attr", {}), dict, "an op's attr")
            return replace(layer, class_name=f"tf.raw_ops.{node_def.get('op')}", config=attributes)
        is_op = class_name.startswith("keras.ops.")
        if ">" not in class_name and not is_op:
            config = normalize_keys(config)
        apply_defaults(class_name, config, self._producer)
        if is_op:
            if class_name in INT64_PROMOTING_OPS and self._producer.version >= (3, 16):
                config["promotes_int64"] = True
            return replace(layer, config=decode_tagged_values(config))
        normalize_config(class_name, config, self._producer)
        children = {key: self.read_layer(config.pop(key)) for key in _CHILD_KEYS if _is_layer_entry(config.get(key))}
        if class_name == "RNN" and isinstance(config.get("cell"), list):
            stacked_entry = {"class_name": "StackedRNNCells", "config": {"cells": config.pop("cell")}}
            children["cell"] = self.read_layer(stacked_entry)
        if class_name == "Bidirectional" and "layer" in children:
            children = self._build_bidirectional_children(children)
        list_key = _SUBLAYER_LIST_KEYS.get(class_name)
        sublayers = self._read_sublayers(config.pop(list_key, None), layer.name) if list_key else []
        if class_name == "StackedRNNCells" and self._producer.dialect == "tfjs":
            config = {"reverse_state_order": True}
        config = decode_tagged_values(config)
        if class_name == "Lambda":
            config = convert_lambda_config(config, layer.name, self._producer, self._tracker)
        return replace(layer, class_name=class_name, config=config, children=children, layers=sublayers)

    def _build_bidirectional_children(self, children: dict[str, LayerSpec]) -> dict[str, LayerSpec]:
        """Return the forward and backward layers. A missing backward layer is a copy of the forward one."""
        forward_layer = children["layer"]
        name = forward_layer.name.removeprefix("forward_")
        if (backward_layer := children.get("backward_layer")) is None:
            for _ in forward_layer.iter_layers():
                self._tracker.add_layer()
            config = forward_layer.config | {"go_backwards": not forward_layer.config.get("go_backwards")}
            backward_layer = replace(forward_layer.map_layers(lambda _: {}), name=f"backward_{name}", config=config)
        return {"forward_layer": replace(forward_layer, name=f"forward_{name}"), "backward_layer": backward_layer}

    def _read_sublayers(self, entries: Any, parent_name: str) -> list[LayerSpec]:
        """Return the layers in `entries`. A layer with no name gets its class's name and an index, as in Keras."""
        entries = _normalize_entries(entries, parent_name)
        default_names = deduplicate_names(get_default_layer_name(_resolve_class_name(entry)) for entry in entries)
        return [self.read_layer(entry, name) for entry, name in zip(entries, default_names, strict=True)]

    def _read_sequential(self, network: LayerSpec, config: Config, build_config: Any) -> LayerSpec:
        sublayers = self._read_sublayers(config.get("layers"), network.name)
        _check_unique_names(network, sublayers)
        if sublayers and (input_layer := _infer_input_layer(sublayers[0], config, build_config)):
            sublayers.insert(0, input_layer)
        return replace(network, layers=sublayers)

    def _read_functional(self, network: LayerSpec, config: Config) -> LayerSpec:
        entries = _normalize_entries(config.get("layers"), network.name)
        entries = [entry | {"module": _OP_MODULES[0]} if _is_op_entry(entry, config) else entry for entry in entries]
        sublayers = self._read_sublayers(entries, network.name)
        _check_unique_names(network, sublayers)
        layer_names = {layer.name for layer in sublayers}
        sublayers = [
            replace(layer, calls=self._read_calls(layer, entry, layer_names))
            for layer, entry in zip(sublayers, entries, strict=True)
        ]
        inputs, input_structure = _read_named_tensor_refs(config.get("input_layers"), "input_layers")
        outputs, output_structure = _read_named_tensor_refs(config.get("output_layers"), "output_layers")
        input_layer_names = {layer.name for layer in sublayers if layer.class_name == "InputLayer"}
        if len({ref.layer for ref in inputs.values()} & input_layer_names) < len(inputs):
            raise ModelError(f'model "{network.name}": expected input_layers to name distinct InputLayers of the model')

        one_based_in_calls, one_based_in_outputs = _find_one_based_models(sublayers, entries, outputs.values())
        if one_based_in_calls:
            sublayers = [
                replace(layer, calls=[_convert_call_to_zero_based(call, one_based_in_calls) for call in layer.calls])
                for layer in sublayers
            ]
        return replace(
            network,
            layers=sublayers,
            inputs={name: TensorRef(ref.layer) for name, ref in inputs.items()},
            outputs={name: _convert_ref_to_zero_based(ref, one_based_in_outputs) for name, ref in outputs.items()},
            input_structure=input_structure,
            output_structure=output_structure,
        )

    def _read_calls(self, layer: LayerSpec, entry: Config, layer_names: set[str]) -> list[CallSpec]:
        if layer.class_name == "InputLayer":
            return []
        calls = []
        for node in _get_inbound_nodes(entry):
            self._tracker.add_entries(1)
            call = read_call(node, layer_names, is_op=layer.class_name.startswith("tf."))
            if layer.class_name.startswith("tf.raw_ops."):
                call = _insert_constants(call, entry["config"].get("constants"))
            elif layer.class_name in RECURRENT_CLASSES:
                call = _extract_initial_state(call)
            if self._producer.dialect == "keras3" and self._producer.version < (3, 16):
                # These releases save `training` by default, and override it with the mode of the enclosing model.
                call.kwargs.pop("training", None)
            calls.append(call)
        return calls


def _normalize_entries(entries: Any, parent_name: str) -> list[Config]:
    entries = require_type(entries, list, f'the layers of "{parent_name}"')
    return [normalize_keys(require_type(entry, dict, "a layer")) for entry in entries]


def _resolve_class_name(entry: Config) -> str:
    """Return the canonical class name. A prefix distinguishes ops and custom layers from built-in layers."""
    name = require_type(entry.get("class_name"), str, "a layer's class_name")
    module = str(entry.get("module") or "")
    if module.startswith(_OP_MODULES):
        return f"keras.ops.{name}"
    registered_name = entry.get("registered_name")
    if isinstance(registered_name, str) and "module" in entry and module.partition(".")[0] not in _KERAS_PACKAGES:
        name = registered_name if ">" in registered_name else f"Custom>{name}"
    return normalize_class_name(name)


def _is_op_entry(entry: Config, model_config: Config) -> bool:
    """Return whether an entry with no `module`, as .h5 files and the tfjs converter write it, is a Keras 3 op.

    Keras writes `trainable` in the config of every layer and model, and of no op. A config that Keras did not write
    may omit any key, so a name that an op shares with a layer means the layer unless only the op fits the entry.
    """
    match entry:
        case {"class_name": str(name), "inbound_nodes": [{"args": list(args)}, *_]} if "module" not in entry:
            config = entry.get("config")
        case _:
            return False
    if not isinstance(config, dict) or "trainable" in config or f"keras.ops.{name}" not in LAYER_DEFINITIONS:
        return False
    if name in _AMBIGUOUS_OP_KEYS:
        return _AMBIGUOUS_OP_KEYS[name] in config and "dtype" not in config and "trainable" in model_config
    if name in (*MERGE_CLASSES, "Dot"):
        return not (args and isinstance(args[0], list))
    return name != "Reshape" or "newshape" in config


def _is_layer_entry(value: Any) -> bool:
    return isinstance(value, dict) and "class_name" in normalize_keys(value) and isinstance(value.get("config"), dict)


def _get_inbound_nodes(entry: Config) -> list[Any]:
    return require_type(entry.get("inbound_nodes") or [], list, "inbound_nodes")


def _check_unique_names(network: LayerSpec, sublayers: Iterable[LayerSpec]) -> None:
    seen_names: set[str] = set()
    for layer in sublayers:
        if layer.name in seen_names:
            raise ModelError(f'model "{network.name}" has two layers named "{layer.name}"')
        seen_names.add(layer.name)


def _infer_input_layer(first_layer: LayerSpec, sequential_config: Config, build_config: Any) -> LayerSpec | None:
    """Return the implicit InputLayer of a Sequential, or None if it has an explicit one or declares no input shape."""
    if first_layer.class_name == "InputLayer":
        return None
    is_nested_model = first_layer.class_name in NETWORK_CLASSES and len(first_layer.layers) > 0
    source = first_layer.layers[0] if is_nested_model else first_layer
    shape = source.config.get("batch_shape") or decode_tagged_values(sequential_config.get("build_input_shape"))
    if not shape and isinstance(build_config, dict):
        shape = decode_tagged_values(build_config.get("input_shape"))
    if not shape:
        return None
    dtype = source.config.get("dtype") if "batch_shape" in source.config else None
    if source.class_name in _STRING_INPUT_CLASSES and not source.config.get("invert"):
        dtype = "string"
    config = {"batch_shape": shape, "dtype": str(dtype or "float32").removeprefix("mixed_")}
    return LayerSpec("InputLayer", f"{first_layer.name}_input", config)


def _find_one_based_models(
    sublayers: list[LayerSpec], entries: list[Config], outputs: Iterable[TensorRef]
) -> tuple[set[str], set[str]]:
    """Return the names of the nested models whose call indices start at 1: in `inbound_nodes`, and in `output_layers`.

    Keras 3 starts at 1 only in `output_layers`, and only for a Functional. In earlier files the first index varies,
    but every saved call is referenced, so the indices start at 1 unless there is a reference to call 0.
    """
    nested_models = [layer for layer in sublayers if layer.class_name in NETWORK_CLASSES]
    if any(isinstance(node, dict) and "args" in node for entry in entries for node in _get_inbound_nodes(entry)):
        return set(), {model.name for model in nested_models if model.class_name == "Functional"}
    source_refs = [ref for layer in sublayers for call in layer.calls for ref in call.sources]
    zero_based_names = {ref.layer for ref in (*source_refs, *outputs) if ref.call == 0}
    one_based_names = {model.name for model in nested_models} - zero_based_names
    return one_based_names, one_based_names


def _convert_ref_to_zero_based(ref: TensorRef, one_based_names: set[str]) -> TensorRef:
    return replace(ref, call=max(ref.call - 1, 0)) if ref.layer in one_based_names else ref


def _convert_call_to_zero_based(call: CallSpec, one_based_names: set[str]) -> CallSpec:
    arguments = [call.args, call.kwargs]
    return CallSpec(*map_structure(arguments, TensorRef, lambda ref: _convert_ref_to_zero_based(ref, one_based_names)))


def _insert_constants(call: CallSpec, constants: Any) -> CallSpec:
    """Return `call` with the `constants` of a TensorFlowOpLayer, keyed by argument index, in its arguments."""
    args = flatten_structure(call.args)
    indexed_constants = [(int(key), value) for key, value in require_type(constants or {}, dict, "constants").items()]
    for index, value in sorted(indexed_constants):
        args.insert(index, np.array(value))
    return CallSpec(tuple(args))


def _extract_initial_state(call: CallSpec) -> CallSpec:
    """Convert an RNN call whose first argument is [input, *states] to a call with `initial_state`."""
    match call.args:
        case [list([x, *states]), *_] if states:
            return CallSpec((x,), call.kwargs | {"initial_state": states})
    return call


def _read_named_tensor_refs(value: Any, config_key: str) -> tuple[dict[str, TensorRef], Structure]:
    """Return the tensors in `input_layers` or `output_layers` by name, and the structure that groups them.

    A tensor is named after its key in a dict, or else after its layer. Keras flattens a dict in sorted key order.
    """

    def flatten_refs(item: Any, key: str | None) -> list[tuple[str, TensorRef]]:
        if is_tensor_ref(item):
            ref = parse_tensor_ref(item)
            return [(ref.layer if key is None else key, ref)]
        if isinstance(item, dict):
            return [named_ref for name in sorted(item) for named_ref in flatten_refs(item[name], name)]
        return [
            named_ref for element in require_type(item, list, config_key) for named_ref in flatten_refs(element, key)
        ]

    value = decode_tagged_values(value)
    named_refs = flatten_refs(value, None)
    if not named_refs:
        raise ModelError(f"expected {config_key} to name one or more tensors")
    names = deduplicate_names(name for name, _ in named_refs)
    refs_by_name = dict(zip(names, (ref for _, ref in named_refs), strict=True))
    if isinstance(value, dict):
        return refs_by_name, "dict"
    return refs_by_name, "list" if len(named_refs) > 1 else "single"
