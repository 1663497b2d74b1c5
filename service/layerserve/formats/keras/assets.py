"""Layer assets: saved state that is not a weight, such as a vocabulary."""

import posixpath
from collections.abc import Iterable
from dataclasses import replace

from layerserve.formats.containers.files import ModelFile
from layerserve.formats.keras.weights.paths import LayerPathNormalizer, iter_layer_paths
from layerserve.spec import Array, LayerSpec, ModelSpec, SavedWeights

# These layers save an untrained table whose size is not in the config.
TABLE_LAYER_CLASSES = ("StringLookup", "IntegerLookup", "TextVectorization", "Discretization")


def attach_assets(
    spec: ModelSpec, files: dict[str, ModelFile], directory: str, weight_paths: Iterable[str] = ()
) -> ModelSpec:
    """Return `spec` with each layer's files from the assets/ subdirectory of `directory`.

    The saved arrays of table layers become assets too, and are removed from `spec.saved_weights` in place.
    `weight_paths` are the paths in the weights file, whose numbering the assets share.
    """
    saved_weights = spec.saved_weights
    normalize_path = LayerPathNormalizer(weight_paths)
    assets_directory = f"{directory}assets"
    files_by_path: dict[str, list[ModelFile]] = {}
    for name, file in files.items():
        if name.startswith(f"{assets_directory}/"):
            path = normalize_path(posixpath.dirname(name).removeprefix(assets_directory))
            files_by_path.setdefault(path, []).append(file)
    top_layers = {layer: top_layer for top_layer in spec.network.layers for layer in top_layer.iter_layers()}
    assets_by_layer: dict[LayerSpec, dict[str, bytes | Array]] = {}
    for layer, layer_path in iter_layer_paths(spec.network):
        assets: dict[str, bytes | Array] = {}
        is_table_layer = layer.class_name in TABLE_LAYER_CLASSES
        for path in (f"{layer_path}/lookup_layer", layer_path) if is_table_layer else (layer_path,):
            assets |= {file.base_name: file.read_bytes() for file in files_by_path.get(path, [])}
            if is_table_layer and saved_weights and saved_weights.layout == "tree":
                assets |= saved_weights.groups.pop(path, {})
        if is_table_layer and saved_weights and saved_weights.layout != "tree":
            assets |= _pop_table_arrays(saved_weights, layer, top_layers[layer])
        if assets:
            assets_by_layer[layer] = assets
    if not assets_by_layer:
        return spec
    return replace(spec, network=spec.network.map_layers(lambda layer: {"assets": assets_by_layer.get(layer, {})}))


def _pop_table_arrays(saved_weights: SavedWeights, layer: LayerSpec, top_layer: LayerSpec) -> dict[str, Array]:
    """Remove and return the arrays of `layer`, which is the top-level layer `top_layer` or is nested in it."""
    if layer is top_layer and saved_weights.layout == "lists":
        return saved_weights.groups.pop(layer.name, {})
    arrays = saved_weights.groups.get(top_layer.name if saved_weights.layout == "lists" else "", {})
    # An adapted Discretization saves its weight as "summary", with no scope.
    has_summary = layer.class_name == "Discretization" and not layer.config.get("bin_boundaries")
    return {
        name: arrays.pop(name)
        for name in list(arrays)
        if (has_summary and name.removesuffix(":0") == "summary") or layer.name in name.split("/")
    }
