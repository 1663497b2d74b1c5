"""Binding of saved arrays to the weights of layers, and initialization of the weights that a file lacks."""

import math
from dataclasses import dataclass, field, replace

import numpy as np

from layerserve.errors import ModelError
from layerserve.formats.containers.limits import LimitTracker, LoadLimits
from layerserve.formats.keras.legacy import convert_weight_layouts
from layerserve.formats.keras.weights.matching import WeightKey, WeightSpecsByLayer, match_saved_weights
from layerserve.formats.keras.weights.paths import SavedArrayKey, iter_layer_paths
from layerserve.graph import Shape
from layerserve.layers import collect_weight_specs
from layerserve.layers.lowered_model import WeightSpec
from layerserve.spec import NUMPY_TYPES, Array, LayerSpec, ModelSpec, SavedWeights, Weight
from layerserve.utils.working_memory import require_working_bytes

MAX_REPORTED_WEIGHTS = 12


@dataclass(frozen=True)
class WeightBinding:
    spec: ModelSpec
    # The weights that were initialized because the file lacks them.
    missing_weights: list[str] = field(default_factory=list)
    # The saved arrays that no layer uses.
    extra_weights: list[str] = field(default_factory=list)


def bind_weights(
    spec: ModelSpec,
    *,
    strict: bool = True,
    initialize: bool = False,
    seed: int = 0,
    max_bytes: int = LoadLimits.max_bytes,
) -> WeightBinding:
    """Validate the model, and move `spec.saved_weights` into its layers. A layer keeps the weights that it already has.

    Args:
        strict: If false, unused arrays are dropped, and missing weights are initialized unless the file has no weights.
        initialize: If true, missing weights are initialized.
        seed: The seed of the initializers.
        max_bytes: The limit on the total size of the initialized weights.

    Raises:
        ModelError: The model is invalid, an array has the wrong shape, or the options do not allow a missing or unused
            weight. The message names the weights.
    """
    # An empty Sequential is valid with `initialize`: it is the starting point for adding layers.
    weight_specs = collect_weight_specs(spec.network) if spec.network.layers or not initialize else {}
    saved_weights = spec.saved_weights or SavedWeights("names", {"": {}})
    saved_weight_specs = {
        layer: {name: weight_spec for name, weight_spec in layer_specs.items() if weight_spec.is_saved}
        for layer, layer_specs in weight_specs.items()
    }
    matches = match_saved_weights(spec, saved_weight_specs, saved_weights)
    weights = _collect_weights(weight_specs, saved_weights, matches)
    _tie_shared_weights(weight_specs, weights)
    unbound_keys = [
        (layer, name)
        for layer, layer_specs in weight_specs.items()
        for name in layer_specs
        if (layer, name) not in weights
    ]

    missing_names = [f"{layer.name}/{name}" for layer, name in unbound_keys if weight_specs[layer][name].is_saved]
    extra_names = _find_extra_arrays(spec.network, saved_weights, matches)
    required_names = [] if initialize else missing_names
    if required_names and not any(saved_weights.groups.values()):
        raise ModelError(
            f"the model has no weights, and requires {_format_weight_names(required_names)}. "
            "Send its weights too, or set initialize=true for random initial values"
        )
    if strict:
        _check_complete_match(required_names, extra_names)

    weights |= _initialize_weights(unbound_keys, weight_specs, seed, max_bytes)
    network = spec.network.map_layers(
        lambda layer: {"weights": {name: weights[layer, name] for name in weight_specs.get(layer, {})}}
    )
    return WeightBinding(replace(spec, network=network, saved_weights=None), missing_names, extra_names)


def _collect_weights(
    weight_specs: WeightSpecsByLayer, saved_weights: SavedWeights, matches: dict[WeightKey, SavedArrayKey]
) -> dict[WeightKey, Weight]:
    """Return the weights that the layers already have, and those in `matches`. One saved array gives one Weight."""
    weights: dict[WeightKey, Weight] = {}
    weights_by_array_key: dict[SavedArrayKey, Weight] = {}
    for layer, layer_specs in weight_specs.items():
        array_keys = {name: matches[layer, name] for name in layer_specs if (layer, name) in matches}
        arrays = {name: saved_weights.groups[key.group][key.name] for name, key in array_keys.items()}
        expected_shapes = {name: weight_spec.shape for name, weight_spec in layer_specs.items()}
        arrays = convert_weight_layouts(layer, arrays, expected_shapes)
        for name, weight_spec in layer_specs.items():
            if name in layer.weights and layer.weights[name].array.shape == weight_spec.shape:
                weights[layer, name] = layer.weights[name]
            elif name in array_keys:
                array = arrays[name]
                if array.shape != weight_spec.shape or array.dtype.kind not in "fiub":
                    raise ModelError(
                        f'layer "{layer.name}": expected a numeric {name} of shape {list(weight_spec.shape)}, but the '
                        f'saved weight "{_format_array_key(array_keys[name], saved_weights)}" is '
                        f"{array.dtype}{list(array.shape)}"
                    )
                weight = _create_weight(layer, name, weight_spec, array)
                weights[layer, name] = weights_by_array_key.setdefault(array_keys[name], weight)
    return weights


def _tie_shared_weights(weight_specs: WeightSpecsByLayer, weights: dict[WeightKey, Weight]) -> None:
    """Update `weights` so that all occurrences of a shared layer use one Weight, unless their saved values differ."""
    shared_weights: dict[tuple[str, str, Shape], Weight] = {}
    keys = [(layer, name) for layer, layer_specs in weight_specs.items() if layer.shared_id for name in layer_specs]
    for layer, name in sorted(keys, key=lambda key: key not in weights):  # the bound weights come first
        shared_key = (layer.shared_id, name, weight_specs[layer][name].shape)
        if (weight := weights.get((layer, name))) is not None:
            shared_weight = shared_weights.setdefault(shared_key, weight)
            if np.array_equal(weight.array, shared_weight.array):
                weights[layer, name] = shared_weight
        elif shared_key in shared_weights:
            weights[layer, name] = shared_weights[shared_key]


def _find_extra_arrays(
    network: LayerSpec, saved_weights: SavedWeights, matches: dict[WeightKey, SavedArrayKey]
) -> list[str]:
    """Return the names of the saved arrays that no weight uses."""
    used_keys = set(matches.values())
    if saved_weights.layout == "tree":
        # SpectralNormalization saves a redundant copy of the wrapped layer's kernel.
        used_keys.update(
            SavedArrayKey(path, "0")
            for layer, path in iter_layer_paths(network)
            if layer.class_name == "SpectralNormalization"
        )
    array_keys = (SavedArrayKey(group, name) for group, arrays in saved_weights.groups.items() for name in arrays)
    return [_format_array_key(key, saved_weights) for key in array_keys if key not in used_keys]


def _check_complete_match(missing_names: list[str], extra_names: list[str]) -> None:
    problems = []
    if missing_names:
        problems.append(f"no weight was saved for {_format_weight_names(missing_names)}")
    if extra_names:
        problems.append(f"no layer uses the saved weight(s) {_format_weight_names(extra_names)}")
    if problems:
        raise ModelError(
            f"the weights do not match the layers: {'; '.join(problems)}. Set strict=false to load the model anyway"
        )


def _initialize_weights(
    keys: list[WeightKey], weight_specs: WeightSpecsByLayer, seed: int, max_bytes: int
) -> dict[WeightKey, Weight]:
    """Return a new weight for each of `keys`. Raises LimitError, before any allocation, if they exceed `max_bytes`."""
    tracker = LimitTracker(LoadLimits(max_bytes=max_bytes))
    for layer, name in keys:
        tracker.add_weight(f"{layer.name}/{name}", 4 * math.prod(weight_specs[layer][name].shape))
    require_working_bytes(2 * tracker.weight_bytes, "initializing the weights")  # and their snapshot
    weights: dict[WeightKey, Weight] = {}
    shared_weights: dict[object, Weight] = {}
    for index, (layer, name) in enumerate(keys):
        weight_spec = weight_specs[layer][name]
        shared_key = (layer.shared_id or layer, name, weight_spec.shape)
        if shared_key not in shared_weights:
            weight_seed = (seed % 2**32) << 32 | index
            shared_weights[shared_key] = _create_weight(layer, name, weight_spec, weight_spec.initialize(weight_seed))
        weights[layer, name] = shared_weights[shared_key]
    return weights


def _create_weight(layer: LayerSpec, name: str, weight_spec: WeightSpec, array: Array) -> Weight:
    with np.errstate(all="ignore"):
        array = np.asarray(array, NUMPY_TYPES[weight_spec.dtype], order="C")
    return Weight(f"{layer.name}/{name}", array, weight_spec.trainable)


def _format_weight_names(names: list[str]) -> str:
    """Return the first MAX_REPORTED_WEIGHTS `names`. A name is not truncated, because its end identifies the weight."""
    text = ", ".join(f'"{name}"' for name in names[:MAX_REPORTED_WEIGHTS])
    omitted_count = len(names) - MAX_REPORTED_WEIGHTS
    return f"{text} and {omitted_count} more" if omitted_count > 0 else text


def _format_array_key(key: SavedArrayKey, saved_weights: SavedWeights) -> str:
    if saved_weights.layout == "tree":
        return f"{key.group}/vars/{key.name}"
    return key.name if key.group in key.name else f"{key.group}/{key.name}"
