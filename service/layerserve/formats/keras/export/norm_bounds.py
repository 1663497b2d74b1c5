"""Conversion of L2 normalizations to the target's lower bound on the squared norm, which no config key sets.

Normalizing `scale * x` with the bound `scale**2 * bound` equals normalizing `x` with `bound`, so a Rescaling layer on
the inputs makes the target compute the model's outputs for small vectors too.
"""

import math
from dataclasses import replace

from layerserve.config_reader import ConfigReader
from layerserve.formats.keras.defaults import get_min_squared_norm
from layerserve.formats.keras.dialects import Producer
from layerserve.formats.keras.export.rewriting import override_config
from layerserve.formats.keras.names import reserve_name
from layerserve.layers.regularizers import read_min_squared_norm
from layerserve.spec import CallSpec, LayerSpec, TensorRef
from layerserve.utils.nest import map_structure


def convert_norm_bounds(layer: LayerSpec, target: Producer) -> LayerSpec:
    """Return the model or wrapper `layer` with a Rescaling before each normalization whose bound is not `target`'s."""
    if all(_compute_input_scale(nested, target) == 1 for nested in layer.iter_layers()):
        return layer
    used_names = {sublayer.name for sublayer in layer.layers}
    sublayers = [part for sublayer in layer.layers for part in _rescale_inputs(sublayer, target, used_names)]
    children = {}
    for key, child in layer.children.items():
        parts = _rescale_inputs(child, target, used_names)
        children[key] = parts[0] if len(parts) == 1 else LayerSpec("Sequential", f"{child.name}_scaled", layers=parts)
    return replace(layer, layers=sublayers, children=children)


def _compute_input_scale(layer: LayerSpec, target: Producer) -> float:
    """Return the factor by which `target` needs the inputs of `layer` multiplied: 1 unless it normalizes them."""
    if layer.class_name != "UnitNormalization" and not (layer.class_name == "Dot" and layer.config.get("normalize")):
        return 1.0
    source_bound = read_min_squared_norm(ConfigReader(layer.config, f'layer "{layer.name}"'))
    return math.sqrt(get_min_squared_norm(layer.class_name, target) / source_bound)


def _rescale_inputs(layer: LayerSpec, target: Producer, used_names: set[str]) -> list[LayerSpec]:
    """Return the converted `layer`, after a Rescaling if it needs one. The Rescaling has a call for each input."""
    scale = _compute_input_scale(layer, target)
    if scale == 1:
        return [convert_norm_bounds(layer, target)]
    name = reserve_name(f"{layer.name}_scale", used_names)
    rescaling_calls: list[CallSpec] = []

    def rescale_input(source: TensorRef) -> TensorRef:
        rescaling_calls.append(CallSpec((source,)))
        return TensorRef(name, len(rescaling_calls) - 1)

    calls = [CallSpec(*map_structure([call.args, call.kwargs], TensorRef, rescale_input)) for call in layer.calls]
    converted = override_config(layer, smallest_squared_norm=get_min_squared_norm(layer.class_name, target))
    rescaling = LayerSpec("Rescaling", name, {"scale": scale, "offset": 0.0}, rescaling_calls)
    return [rescaling, replace(converted, calls=calls)]
