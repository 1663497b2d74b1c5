"""Passing of masks as call arguments, because Keras 3.16.0 does not propagate a mask through a recurrent layer."""

from dataclasses import replace
from itertools import pairwise

from layerserve.formats.keras.dialects import RECURRENT_CLASSES
from layerserve.formats.keras.export.rewriting import is_mask_source, trace_network
from layerserve.formats.keras.names import reserve_name
from layerserve.graph import Value
from layerserve.spec import CallSpec, LayerSpec, TensorRef

_MASK_ARGUMENT_CLASSES = (*RECURRENT_CLASSES, "GlobalAveragePooling1D")


def add_explicit_masks(network: LayerSpec) -> LayerSpec:
    """Return `network` as a Functional whose layers receive their masks through the `mask` argument.

    Ops are added to compute each mask that comes unchanged from a top-level Embedding or Masking layer.
    """
    network = _convert_to_functional(network)
    lowered = trace_network(network)
    layer_inputs = {layer: lowered.layer_inputs.get(layer, []) for layer in network.layers if len(layer.calls) == 1}
    masks_by_value = {x.value: x.mask for inputs in layer_inputs.values() for x in inputs}
    used_names = {layer.name for layer in network.layers}
    mask_ops: list[LayerSpec] = []

    def add_op(class_name: str, *args: object, **config: object) -> TensorRef:
        name = reserve_name("mask", used_names)
        mask_ops.append(LayerSpec(f"keras.ops.{class_name}", name, dict(config), [CallSpec(args)]))
        return TensorRef(name)

    refs_by_mask: dict[Value, TensorRef] = {}
    for layer in filter(is_mask_source, layer_inputs):
        mask_ref = add_op("NotEqual", layer.calls[0].sources[0], layer.config.get("mask_value", 0))
        if layer.class_name == "Masking":
            mask_ref = add_op("Squeeze", add_op("Any", mask_ref, axis=-1, keepdims=True), axis=-1)
        output = lowered.layer_outputs[(layer.name,)][0][0]
        if (mask := masks_by_value.get(output)) is not None:
            refs_by_mask[mask] = mask_ref

    def add_mask_argument(layer: LayerSpec) -> LayerSpec:
        if layer.class_name not in _MASK_ARGUMENT_CLASSES or layer not in layer_inputs:
            return layer
        mask = layer_inputs[layer][0].mask
        if mask is None or mask not in refs_by_mask:
            return layer
        (call,) = layer.calls
        return replace(layer, calls=[CallSpec(call.args, call.kwargs | {"mask": refs_by_mask[mask]})])

    return replace(network, layers=[*map(add_mask_argument, network.layers), *mask_ops])


def _convert_to_functional(network: LayerSpec) -> LayerSpec:
    if network.class_name == "Functional":
        return network
    input_layer = network.layers[0]
    output_layer = network.layers[-1]
    connected_layers = [
        replace(layer, calls=[CallSpec((TensorRef(previous.name),))]) for previous, layer in pairwise(network.layers)
    ]
    return replace(
        network,
        class_name="Functional",
        layers=[input_layer, *connected_layers],
        inputs={input_layer.name: TensorRef(input_layer.name)},
        outputs={output_layer.name: TensorRef(output_layer.name)},
    )
