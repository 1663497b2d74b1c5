"""Matching of saved arrays to the weights of layers, for each layout of SavedWeights.

names (tfjs)    by name. Each converter and release adds its own prefixes, scopes and suffixes.
lists (.h5)     by order or by name, within one list for each top-level layer.
tree  (.keras)  by path.
"""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

from layerserve.formats.keras.weights.paths import SavedArrayKey, compute_array_keys, iter_layer_paths
from layerserve.graph import Shape
from layerserve.layers.lowered_model import WeightSpec
from layerserve.spec import Array, Dialect, LayerSpec, ModelSpec, SavedWeights

# A layer, and the name of one of its weights.
WeightKey: TypeAlias = tuple[LayerSpec, str]
WeightSpecsByLayer: TypeAlias = dict[LayerSpec, dict[str, WeightSpec]]

# The scope under which Keras saves the weights of each projection of an attention layer.
_ATTENTION_SCOPES = {
    **{f"{projection}_dense": projection for projection in ("query", "key", "value", "gate")},
    "output_dense": "attention_output",
}
_BASE_NAME_ALIASES = {"depthwise_kernel": ("depthwise_kernel", "kernel")}
_OPPOSITE_DIRECTIONS = {"forward": "backward", "backward": "forward"}


def match_saved_weights(
    spec: ModelSpec, weight_specs: WeightSpecsByLayer, saved_weights: SavedWeights
) -> dict[WeightKey, SavedArrayKey]:
    """Return the key in `saved_weights` of each weight in `weight_specs`. Weights with no match are omitted."""
    if saved_weights.layout == "lists":
        return _match_list_layout(spec, weight_specs, saved_weights)
    if saved_weights.layout == "tree":
        return _match_tree_layout(spec.network, weight_specs, saved_weights)
    arrays = saved_weights.groups[""]
    if not arrays:
        return {}
    return {key: SavedArrayKey("", name) for key, name in _match_names(spec.network, weight_specs, arrays).items()}


def _compute_layer_array_keys(
    layer: LayerSpec, path: str, weight_specs: WeightSpecsByLayer
) -> dict[str, SavedArrayKey]:
    trainable_flags = {name: weight_spec.trainable for name, weight_spec in weight_specs.get(layer, {}).items()}
    return compute_array_keys(layer, path, trainable_flags)


def _match_tree_layout(
    network: LayerSpec, weight_specs: WeightSpecsByLayer, saved_weights: SavedWeights
) -> dict[WeightKey, SavedArrayKey]:
    matches: dict[WeightKey, SavedArrayKey] = {}
    for layer, path in iter_layer_paths(network):
        for weight_name, array_key in _compute_layer_array_keys(layer, path, weight_specs).items():
            if array_key.name in saved_weights.groups.get(array_key.group, {}):
                matches[layer, weight_name] = array_key
    return matches


def _match_list_layout(
    spec: ModelSpec, weight_specs: WeightSpecsByLayer, saved_weights: SavedWeights
) -> dict[WeightKey, SavedArrayKey]:
    saved_orders = {
        layer: saved_order
        for layer in spec.network.layers
        if (saved_order := _compute_saved_order(layer, weight_specs, spec.dialect))
    }
    groups = [group for group, arrays in saved_weights.groups.items() if arrays]
    # A file from save_weights may come from a copy of the model with other layer names. If the names differ but the
    # counts are equal, the groups are assigned to the layers in order.
    if {layer.name for layer in saved_orders} == set(groups) or len(saved_orders) != len(groups):
        groups = [layer.name for layer in saved_orders]
    matches: dict[WeightKey, SavedArrayKey] = {}
    for (layer, saved_order), group in zip(saved_orders.items(), groups, strict=True):
        saved_names = _match_layer_list(layer, saved_order, weight_specs, saved_weights.groups.get(group, {}))
        matches |= {key: SavedArrayKey(group, name) for key, name in saved_names.items()}
    return matches


def _match_layer_list(
    top_layer: LayerSpec, saved_order: list[WeightKey], weight_specs: WeightSpecsByLayer, arrays: dict[str, Array]
) -> dict[WeightKey, str]:
    """Return the name in `arrays` of each weight of `top_layer`."""
    # The order depends on which layers were frozen when the file was saved, so exact names take precedence.
    saved_names = _match_names(top_layer, weight_specs, arrays, exact=True) if top_layer.layers else {}
    if len(saved_names) >= len(saved_order) and all(
        arrays[saved_name].shape == weight_specs[layer][weight_name].shape
        for (layer, weight_name), saved_name in saved_names.items()
    ):
        return saved_names
    if len(saved_order) == len(arrays):
        return dict(zip(saved_order, arrays, strict=True))
    return _match_names(top_layer, weight_specs, arrays)


class _WeightPartition(NamedTuple):
    """A layer's weights, in the orders of Keras's `trainable_weights`, `non_trainable_weights` and `weights`."""

    trainable: list[WeightKey]
    non_trainable: list[WeightKey]
    combined: list[WeightKey]


def _compute_saved_order(top_layer: LayerSpec, weight_specs: WeightSpecsByLayer, dialect: Dialect) -> list[WeightKey]:
    """Return the order of `top_layer`'s list in an .h5 file: all sublayers' trainable weights, then the others."""

    def partition_weights(layer: LayerSpec) -> _WeightPartition:
        layer_specs = weight_specs.get(layer, {})
        trainable = [(layer, name) for name, weight_spec in layer_specs.items() if weight_spec.trainable]
        non_trainable = [(layer, name) for name, weight_spec in layer_specs.items() if not weight_spec.trainable]
        partitions = [partition_weights(sublayer) for sublayer in layer.sublayers]
        nested_trainable = [key for partition in partitions for key in partition.trainable]
        nested_non_trainable = [key for partition in partitions for key in partition.non_trainable]
        combined = trainable + non_trainable + [key for partition in partitions for key in partition.combined]
        if dialect == "keras3":
            unfrozen = trainable + nested_trainable if layer.trainable else []
            unfrozen_keys = set(unfrozen)
            return _WeightPartition(unfrozen, [key for key in combined if key not in unfrozen_keys], combined)
        if not layer.trainable:
            return _WeightPartition([], nested_trainable + nested_non_trainable if layer.layers else combined, combined)
        return _WeightPartition(trainable + nested_trainable, non_trainable + nested_non_trainable, combined)

    partition = partition_weights(top_layer)
    unique_keys: dict[object, WeightKey] = {}  # a shared layer is saved once
    for layer, weight_name in partition.trainable + partition.non_trainable:
        unique_keys.setdefault((layer.shared_id or layer, weight_name), (layer, weight_name))
    return list(unique_keys.values())


@dataclass(frozen=True)
class _WeightQuery:
    """The criteria for finding the saved name of one weight."""

    layer: LayerSpec
    weight_name: str
    shape: Shape
    # The name of the enclosing layer that a model lists directly. tfjs starts the saved name with it.
    owner_name: str
    # Scopes that distinguish this weight from same-named weights of the same owner, or of other nested models.
    scope_hints: tuple[str, ...]
    # The accepted last segments of the saved name.
    base_names: tuple[str, ...]
    # The saved name in a tfjs model that an early converter created from a .keras file.
    positional_name: str

    @property
    def key(self) -> WeightKey:
        return self.layer, self.weight_name

    @property
    def owner_scope(self) -> str:
        return self.owner_name.rpartition("/")[2]


class _SavedNameIndex:
    """The names of saved arrays, indexed by scope and base name. Each method returns the candidates for a query."""

    def __init__(self, arrays: dict[str, Array]) -> None:
        self._arrays = arrays
        self._by_scope: dict[tuple[str, str], list[str]] = defaultdict(list)
        self._by_scope_stem: dict[tuple[str, str], list[str]] = defaultdict(list)
        self._by_scope_path: dict[tuple[str, str], list[str]] = defaultdict(list)
        for name in arrays:
            *scopes, last_segment = name.removesuffix(":0").split("/")
            base_name = _strip_numeric_suffix(last_segment)
            self._by_scope_path["/".join(scopes), base_name].append(name)
            for scope in dict.fromkeys(scopes):
                self._by_scope[scope, base_name].append(name)
                self._by_scope_stem[_strip_numeric_suffix(scope), base_name].append(name)

    def find_by_position(self, query: _WeightQuery) -> list[str]:
        return [query.positional_name] if query.positional_name in self._arrays else []

    def find_by_owner(self, query: _WeightQuery) -> list[str]:
        names = (name for base_name in query.base_names for name in self._by_scope[query.owner_scope, base_name])
        return [name for name in names if f"/{query.owner_name}/" in f"/{name}"]

    def find_by_renumbered_scope(self, query: _WeightQuery) -> list[str]:
        """Return the names in a scope that is the name of the owner or the layer, with or without a numeric suffix."""
        names = (
            name
            for base_name in query.base_names
            for scope in (query.owner_scope, query.layer.name)
            for name in (*self._by_scope[scope, base_name], *self._by_scope_stem[scope, base_name])
        )
        return self._filter_by_shape(names, query.shape)

    def find_by_enclosing_scope(self, query: _WeightQuery) -> list[str]:
        """Return the names that have no scope, or whose only scope is an enclosing wrapper or model."""
        names = (
            name
            for base_name in query.base_names
            for scope in (*query.scope_hints, "")
            for name in self._by_scope_path[scope, base_name]
        )
        return self._filter_by_shape(names, query.shape)

    def _filter_by_shape(self, names: Iterable[str], shape: Shape) -> list[str]:
        return [name for name in names if self._arrays[name].shape == shape]


def _match_names(
    root: LayerSpec, weight_specs: WeightSpecsByLayer, arrays: dict[str, Array], *, exact: bool = False
) -> dict[WeightKey, str]:
    """Return the name in `arrays` of each weight under `root`. Unless `exact`, a scope may be renumbered or missing."""
    queries = _build_weight_queries(root, weight_specs)
    index = _SavedNameIndex(arrays)
    strategies = [index.find_by_position, index.find_by_owner]
    if not exact:
        strategies += [index.find_by_renumbered_scope, index.find_by_enclosing_scope]

    matches: dict[WeightKey, str] = {}
    used_names: set[str] = set()
    for find_candidates in strategies:
        for query in queries:
            if query.key in matches:
                continue
            candidates = [name for name in find_candidates(query) if name not in used_names]
            if saved_name := _select_best_name(query, candidates):
                matches[query.key] = saved_name
                used_names.add(saved_name)
    if exact:
        return matches

    # A layer that two nested models share is saved once, with its own name as the first scope.
    shared_names = {
        (layer.name, weight_name): saved_name
        for (layer, weight_name), saved_name in matches.items()
        if saved_name.startswith(f"{layer.name}/")
    }
    shared_matches = {
        query.key: shared_names[query.layer.name, query.weight_name]
        for query in queries
        if query.layer.name == query.owner_name and (query.layer.name, query.weight_name) in shared_names
    }
    return shared_matches | matches


def _strip_numeric_suffix(segment: str) -> str:
    return re.sub(r"_\d+$", "", segment)


def _select_best_name(query: _WeightQuery, candidates: list[str]) -> str | None:
    """Return the candidate that best matches the scope hints of `query`, or None if there is none or there is a tie."""

    def score_name(name: str) -> tuple[int, bool]:
        scopes = name.split("/")[:-1]
        directions = (scope.partition("_")[0] for scope in scopes if "ward_" in scope)  # forward_lstm, backward_lstm
        stems = {*map(_strip_numeric_suffix, scopes), *directions}
        exact_count = len([hint for hint in query.scope_hints if hint in scopes])
        stem_count = len([hint for hint in query.scope_hints if hint in stems])
        return 2 * exact_count + stem_count, name.startswith(f"{query.owner_name}/")

    opposite_scopes = [f"/{_OPPOSITE_DIRECTIONS[hint]}_" for hint in query.scope_hints if hint in _OPPOSITE_DIRECTIONS]
    candidates = [name for name in dict.fromkeys(candidates) if not any(scope in name for scope in opposite_scopes)]
    if len(candidates) < 2:
        return candidates[0] if candidates else None
    best, second_best = sorted(candidates, key=score_name, reverse=True)[:2]
    return best if score_name(best) > score_name(second_best) else None


def _build_weight_queries(root: LayerSpec, weight_specs: WeightSpecsByLayer) -> list[_WeightQuery]:
    paths = dict(iter_layer_paths(root))

    def visit_layer(layer: LayerSpec, owner: LayerSpec, hints: tuple[str, ...]) -> Iterator[_WeightQuery]:
        array_keys = _compute_layer_array_keys(layer, paths.get(layer, ""), weight_specs)
        for weight_name, weight_spec in weight_specs.get(layer, {}).items():
            *scopes, base_name = weight_name.split("/")
            array_key = array_keys[weight_name]
            yield _WeightQuery(
                layer,
                weight_name,
                weight_spec.shape,
                owner_name=owner.name,
                scope_hints=(*hints, *(_ATTENTION_SCOPES.get(scope, scope) for scope in scopes)),
                base_names=_BASE_NAME_ALIASES.get(base_name, (_strip_numeric_suffix(base_name),)),
                positional_name=f"{owner.name}{array_key.group.removeprefix(paths.get(owner, ''))}/{array_key.name}",
            )
        for attribute, child in layer.children.items():
            yield from visit_layer(child, owner, (*hints, child.name, attribute.removesuffix("_layer")))
        for index, sublayer in enumerate(layer.layers):
            if layer.class_name == "StackedRNNCells":
                yield from visit_layer(sublayer, owner, (*hints, sublayer.name, f"RNNCell_{index}"))
            else:
                yield from visit_layer(sublayer, sublayer, (*hints, layer.name, owner.name))

    return list(visit_layer(root, root, ()))
