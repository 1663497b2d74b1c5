"""Model edits. Each takes a spec with bound weights and returns a new spec. Unchanged layers share their weights."""

import difflib
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from layerserve.errors import InputError, ModelError, UnsupportedError
from layerserve.formats import LoadLimits, bind_weights, read_layer
from layerserve.formats.keras.export import serialize_model_config
from layerserve.layers.lowering import infer_shapes
from layerserve.spec import Array, CallSpec, Config, LayerSpec, ModelSpec, TensorRef, Weight, deduplicate_names
from layerserve.utils.formatting import truncate_text
from layerserve.utils.nest import map_structure

_LABEL_METADATA_KEYS = ("labels", "wordLabels")
_GRAPH_DESCRIPTIONS = {
    "saved_model": "a SavedModel",
    "frozen_graph": "a frozen graph",
    "tfjs_graph": "a tfjs graph model",
}


def require_keras_model(spec: ModelSpec, operation: str) -> None:
    """Raise UnsupportedError if `spec` is a graph, which has no layers for `operation` to work on."""
    if spec.graph is not None:
        raise UnsupportedError(
            f"{operation} needs the model's Keras file (.keras, .h5 or tfjs Layers), but this model is "
            f"{_GRAPH_DESCRIPTIONS[spec.graph.format]}, which holds only a traced graph"
        )


def add_layer(spec: ModelSpec, layer: Config, *, seed: int = 0, max_bytes: int = LoadLimits.max_bytes) -> ModelSpec:
    """Append `layer`, a dict {"class_name", "config"}, to the model's single output, and initialize its weights.

    Raises ModelError if the layer is invalid, does not accept that output, or has several outputs.
    """
    require_keras_model(spec, "editing")
    network = _propagate_frozen_flags(spec.network)
    new_layer = _assign_unique_name(read_layer(layer, spec.dialect), layer, network)
    if network.class_name == "Sequential":
        network = replace(network, layers=_append_sequential_layer(network.layers, new_layer))
    else:
        new_layer = replace(new_layer, calls=[CallSpec((_get_single_output(network, "add a layer to"),))])
        network = _prune_to_outputs(replace(network, layers=[*network.layers, new_layer]), [TensorRef(new_layer.name)])
    # The seed depends on the layer count, so that two added layers of the same shape get different weights.
    layer_seed = seed * 1009 + len(network.layers)
    edited_spec = bind_weights(
        replace(spec, network=network), initialize=True, seed=layer_seed, max_bytes=max_bytes
    ).spec
    output_count = len(_infer_output_shapes(edited_spec))
    if output_count > 1:
        raise ModelError(
            f'layer "{new_layer.name}" ({new_layer.class_name}) has {output_count} outputs, but an added layer must '
            "have exactly 1. For several outputs, upload a functional model"
        )
    return _replace_network(spec, edited_spec.network)


def _assign_unique_name(layer: LayerSpec, layer_config: Config, network: LayerSpec) -> LayerSpec:
    """Add a suffix to a default name that `network` already uses. Raises ModelError for a duplicate explicit name."""
    existing_names = [existing.name for existing in network.layers]
    if layer.name in existing_names and layer.name in (
        layer_config.get("name"),
        layer_config.get("config", {}).get("name"),
    ):
        raise ModelError(f'the model already has a layer named "{layer.name}"')
    return replace(layer, name=deduplicate_names([*existing_names, layer.name])[-1])


def _append_sequential_layer(layers: list[LayerSpec], new_layer: LayerSpec) -> list[LayerSpec]:
    """Return `layers` followed by `new_layer`. A first layer with an input shape defines the model's input."""
    is_first = all(layer.class_name == "InputLayer" for layer in layers)
    if new_layer.class_name == "InputLayer":
        if not is_first:
            raise ModelError(f'layer "{new_layer.name}" is an InputLayer, which can only be the first layer')
        return [new_layer]
    if is_first and (batch_shape := new_layer.config.get("batch_shape")):
        input_config = {"batch_shape": batch_shape, "dtype": new_layer.config.get("dtype") or "float32"}
        return [LayerSpec("InputLayer", f"{new_layer.name}_input", input_config), new_layer]
    return [*layers, new_layer]


def pop_layer(spec: ModelSpec) -> ModelSpec:
    """Remove the layer that produces the model's single output."""
    require_keras_model(spec, "editing")
    network = spec.network
    if all(layer.class_name == "InputLayer" for layer in network.layers):
        raise ModelError("the model is empty: it has no layer to pop")
    if network.class_name == "Sequential":
        return _replace_network(spec, replace(network, layers=network.layers[:-1]))
    output = _get_single_output(network, "pop a layer from")
    sources = _get_layer(network, output.layer).calls[output.call].sources
    if len(set(sources)) != 1:
        raise ModelError(
            f'cannot pop "{output.layer}", which merges {len(sources)} tensors; cut the model at one of them'
        )
    return _replace_network(spec, _prune_to_outputs(network, sources[:1]))


def cut_at_layer(spec: ModelSpec, name: str) -> ModelSpec:
    """Make the top-level layer `name` the last layer, and remove the layers and inputs that it does not depend on."""
    require_keras_model(spec, "editing")
    network = spec.network
    layer = _get_layer(network, name)
    if network.class_name == "Sequential":
        return _replace_network(spec, replace(network, layers=network.layers[: network.layers.index(layer) + 1]))
    if len(layer.calls) > 1:
        raise ModelError(f'cannot cut at "{name}", which is called {len(layer.calls)} times; specify a later layer')
    output_count = len(infer_shapes(network)[0].layer_outputs[(name,)][0])
    outputs = [TensorRef(name, 0, index) for index in range(output_count)]
    return _replace_network(spec, _prune_to_outputs(network, outputs))


def _get_layer(network: LayerSpec, name: str) -> LayerSpec:
    layers_by_name = {layer.name: layer for layer in network.layers}
    if name not in layers_by_name:
        raise _create_unknown_name_error("layer", name, layers_by_name)
    return layers_by_name[name]


def _create_unknown_name_error(object_type: str, name: object, valid_names: Iterable[str]) -> InputError:
    text = truncate_text(str(name))
    suggestions = difflib.get_close_matches(text, valid_names, n=5, cutoff=0)
    return InputError(
        f'the model has no {object_type} "{text}"; the nearest names are {", ".join(suggestions) or "none"}'
    )


def _get_single_output(network: LayerSpec, action: str) -> TensorRef:
    if len(network.outputs) != 1:
        names = ", ".join(network.outputs)
        raise ModelError(f"cannot {action} a model with several outputs ({names}); cut it at one layer first")
    return next(iter(network.outputs.values()))


def _prune_to_outputs(network: LayerSpec, outputs: list[TensorRef]) -> LayerSpec:
    """Return the functional `network` with `outputs`, and only the layer calls that they depend on."""
    layers_by_name = {layer.name: layer for layer in network.layers}
    required_calls: dict[str, set[int]] = {}  # call indices, by layer name
    pending = list(outputs)
    while pending:
        source = pending.pop()
        call_indices = required_calls.setdefault(source.layer, set())
        if source.call not in call_indices:
            call_indices.add(source.call)
            layer_calls = layers_by_name[source.layer].calls
            if source.call < len(layer_calls):  # an input layer has no calls
                pending += layer_calls[source.call].sources

    def reindex_call(source: TensorRef) -> TensorRef:
        return replace(source, call=sorted(required_calls[source.layer]).index(source.call))

    def remove_unused_calls(layer: LayerSpec) -> LayerSpec:
        calls = [
            CallSpec(*map_structure([call.args, call.kwargs], TensorRef, reindex_call))
            for index, call in enumerate(layer.calls)
            if index in required_calls[layer.name]
        ]
        return replace(layer, calls=calls)

    inputs = {name: source for name, source in network.inputs.items() if source.layer in required_calls}
    output_names = deduplicate_names(source.layer for source in outputs)
    return replace(
        network,
        layers=[remove_unused_calls(layer) for layer in network.layers if layer.name in required_calls],
        inputs=inputs,
        input_structure="single" if len(inputs) == 1 and network.input_structure == "list" else network.input_structure,
        outputs=dict(zip(output_names, map(reindex_call, outputs), strict=True)),
        output_structure="single" if len(outputs) == 1 else "list",
    )


def _infer_output_shapes(spec: ModelSpec) -> list[tuple[int, ...]]:
    return [output.shape for output in infer_shapes(spec.network)[0].outputs]


def _replace_network(spec: ModelSpec, network: LayerSpec) -> ModelSpec:
    """Return `spec` with `network` and no optimizer state, since that state belongs to the previous layers.

    The labels are retained only if the weights and output shapes, and therefore the classes, are unchanged.
    """
    edited_spec = replace(spec, network=network, optimizer_state={})
    if spec.labels is None:
        return edited_spec
    has_same_weights = network.list_weights() == spec.network.list_weights()
    if has_same_weights and _infer_output_shapes(edited_spec) == _infer_output_shapes(spec):
        return edited_spec
    metadata = {key: value for key, value in spec.metadata.items() if key not in _LABEL_METADATA_KEYS}
    return replace(edited_spec, labels=None, metadata=metadata)


def freeze_layers(spec: ModelSpec, names: Sequence[str] | None = None) -> ModelSpec:
    """Make the layers in `names`, or all, non-trainable. A layer of a nested model is "model/layer" or "layer"."""
    return _set_trainable(spec, names, trainable=False)


def unfreeze_layers(spec: ModelSpec, names: Sequence[str] | None = None) -> ModelSpec:
    """Make the layers in `names`, or all, trainable."""
    return _set_trainable(spec, names, trainable=True)


def _set_trainable(spec: ModelSpec, names: Sequence[str] | None, *, trainable: bool) -> ModelSpec:
    require_keras_model(spec, "editing")
    network = _propagate_frozen_flags(spec.network)
    selected = _select_layers(network, [names] if isinstance(names, str) else names)
    network = network.map_layers(
        lambda layer: {"trainable": trainable} if layer in selected and not layer.layers else {}
    )
    if network.list_trainable_weights() == spec.network.list_trainable_weights():
        return replace(spec, network=network)
    return replace(spec, network=network, optimizer_state={})


def _select_layers(network: LayerSpec, names: Sequence[str] | None) -> set[LayerSpec]:
    """Return the layers whose path or name is in `names`, and their sublayers. None selects all layers."""
    if names is None:
        return set(network.iter_layers())
    layers_by_path = _get_layers_by_path(network)
    selected: set[LayerSpec] = set()
    for name in names:
        if name in layers_by_path:
            matches = [layers_by_path[name]]
        else:
            matches = [layer for layer in layers_by_path.values() if layer.name == name]
        if not matches:
            raise _create_unknown_name_error("layer", name, layers_by_path)
        selected.update(sublayer for layer in matches for sublayer in layer.iter_layers())
    return selected


def _propagate_frozen_flags(network: LayerSpec) -> LayerSpec:
    """Move `trainable=False` from each model to the layers inside it. The same weights remain frozen."""
    frozen = {sublayer for layer in network.iter_layers() if not layer.trainable for sublayer in layer.iter_layers()}
    return network.map_layers(lambda layer: {"trainable": bool(layer.layers) or layer not in frozen})


def _get_layers_by_path(network: LayerSpec) -> dict[str, LayerSpec]:
    layers_by_path: dict[str, LayerSpec] = {}
    for layer in network.sublayers:
        layers_by_path[layer.name] = layer
        layers_by_path |= {f"{layer.name}/{path}": sublayer for path, sublayer in _get_layers_by_path(layer).items()}
    return layers_by_path


def get_named_weights(spec: ModelSpec) -> dict[str, Weight]:
    """Return all weights in layer order, keyed by a name such as "dense/kernel" or "backbone/conv/bias"."""
    if spec.graph is not None:
        return dict(spec.network.weights)
    names_by_weight: dict[Weight, str] = {}
    for path, layer in _get_layers_by_path(spec.network).items():
        for weight_name, weight in layer.weights.items():
            names_by_weight.setdefault(weight, f"{path}/{weight_name}")
    return dict(zip(deduplicate_names(names_by_weight.values()), names_by_weight, strict=True))


def get_weights(spec: ModelSpec) -> list[Array]:
    """Return copies of the weight arrays, so that modifying them does not affect the model."""
    return [weight.array.copy() for weight in get_named_weights(spec).values()]


def set_weights(spec: ModelSpec, arrays: Sequence[Any] | Mapping[str, Any]) -> ModelSpec:
    """Replace all weights from a list in the order of `get_weights`, or a subset from a dict by weight name.

    Raises InputError for an unknown name, a wrong count or shape, or a value that is not finite.
    """
    require_keras_model(spec, "setting weights")
    weights = get_named_weights(spec)
    if not isinstance(arrays, Mapping | list | tuple):
        raise InputError(f"expected a list of arrays, or arrays by name, got {type(arrays).__name__}")
    if not isinstance(arrays, Mapping):
        if len(arrays) != len(weights):
            raise InputError(
                f"expected {len(weights)} weight arrays, got {len(arrays)}; to set a subset, pass them by name"
            )
        arrays = dict(zip(weights, arrays, strict=True))
    if unknown_names := [name for name in arrays if name not in weights]:
        raise _create_unknown_name_error("weight", unknown_names[0], weights)
    return spec.replace_weights(
        {weights[name]: _convert_weight_value(value, weights[name].array, name) for name, value in arrays.items()}
    )


def _convert_weight_value(value: Any, current: Array, name: str) -> Array:
    """Return a copy of `value` with the dtype of `current`, after checking its shape and that it is finite."""
    error_prefix = f'weight "{name}": expected finite numbers of shape {list(current.shape)}'
    try:
        array = np.asarray(value)
    except ValueError:
        raise InputError(f"{error_prefix}, got a ragged list") from None
    if array.dtype.kind not in "fiu" or array.shape != current.shape:
        raise InputError(f"{error_prefix}, got {array.dtype}{list(array.shape)}")
    with np.errstate(all="ignore"):
        converted = array.astype(current.dtype, order="C")
    if not (np.isfinite(array).all() and np.isfinite(converted).all()):
        raise InputError(f"{error_prefix}, got NaN or infinity")
    return converted


def get_config(spec: ModelSpec) -> Config:
    """Return the topology in Keras 3's JSON format. It loads as the same model, whatever the original dialect."""
    require_keras_model(spec, "the configuration")
    return serialize_model_config(spec.network)
