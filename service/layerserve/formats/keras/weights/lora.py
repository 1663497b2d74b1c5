"""Merging of LoRA adapters for export. A file stores a kernel with its low-rank update added, never the two factors."""

from dataclasses import replace

from layerserve.layers.dense import LORA_KEYS
from layerserve.spec import Config, LayerSpec


def merge_lora_weights(network: LayerSpec) -> LayerSpec:
    """Return an equivalent `network` in which each low-rank update is added to its base weight."""

    def merge_layer_weights(layer: LayerSpec) -> Config:
        base_name = next((name for name in layer.weights if f"lora_{name}_a" in layer.weights), None)
        if base_name is None:
            return {}
        weights = dict(layer.weights)
        factor_a = weights.pop(f"lora_{base_name}_a").array
        factor_b = weights.pop(f"lora_{base_name}_b").array
        rank = len(factor_b)
        scale = (layer.config.get("lora_alpha") or rank) / rank
        merged_array = weights[base_name].array + factor_a @ factor_b * float(scale)
        weights[base_name] = replace(weights[base_name], array=merged_array, trainable=True)
        config = {key: value for key, value in layer.config.items() if key not in LORA_KEYS}
        return {"weights": weights, "config": config}

    return network.map_layers(merge_layer_weights)
