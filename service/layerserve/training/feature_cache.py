"""The frozen prefix of a model, which fit runs separately from the training step, and caches of its outputs.

The frozen prefix is the part of the graph that depends only on the inputs and on frozen weights. Its outputs are the
features. When a new head is trained, the prefix is nearly all of the work. Run separately, it is split into chunks that
fit in the CPU cache, as in predict. Its outputs are the same in every epoch, so later epochs over the same arrays or
file neither run it nor read the file.
"""

from collections.abc import Collection, Sequence
from typing import NamedTuple

import numpy as np

from layerserve import graph as g
from layerserve.data.batches import Batch, concatenate_batches
from layerserve.engine import Runner
from layerserve.graph import Shape, Value
from layerserve.graph.ops.traits import VIEW_OPS, is_compute_heavy
from layerserve.layers import LoweredModel
from layerserve.spec import Array, LayerSpec, Weight
from layerserve.training.forward_pass import lower_for_batch

MAX_FEATURE_CACHE_BYTES = 2**28  # the features of in-memory inputs may also be as large as those inputs
_ARRAY_OVERHEAD_BYTES = 256
_NON_SLICING_VIEW_OPS = VIEW_OPS - {"slice"}


def get_frozen_weights(lowered: LoweredModel, network: LayerSpec) -> frozenset[Weight]:
    """Return the weights that a training step does not update. `lowered` must be lowered for training."""
    return frozenset(network.list_weights()) - {*network.list_trainable_weights(), *lowered.updates}


def _find_features(lowered: LoweredModel, frozen_weights: Collection[Weight]) -> list[Value]:
    """Return the outputs of the frozen prefix, or an empty list if it contains no compute-heavy op."""
    step_dependent = {lowered.seed, *(state.initial for state in lowered.states.values())}
    step_dependent |= {parameter for weight, parameter in lowered.parameters.items() if weight not in frozen_weights}
    roots = [
        *lowered.outputs,
        *(mask for mask in lowered.masks if mask is not None),
        *(logits.value for logits in lowered.logits if logits),
        *(output for output, _ in lowered.activity_regularizers),
        *lowered.added_losses,
        *lowered.updates.values(),
        *(state.final for state in lowered.states.values()),
    ]
    prefix = set(lowered.inputs)
    step_operands: list[Value] = []
    for value in g.topological_sort(roots):
        if not step_dependent.isdisjoint(value.inputs):
            step_dependent.add(value)
            step_operands += value.inputs
        elif not prefix.isdisjoint(value.inputs):
            prefix.add(value)
    if not any(map(is_compute_heavy, prefix)):
        return []
    return list(dict.fromkeys(_get_view_base(value) for value in (*step_operands, *roots) if value in prefix))


def _get_view_base(value: Value) -> Value:
    """Return the value that `value` is a view of. Consecutive reshapes are merged, so a view cannot be a feature."""
    while value.op in _NON_SLICING_VIEW_OPS:
        value = value.inputs[0]
    return value


def remove_frozen_prefix(
    lowered: LoweredModel, frozen_weights: Collection[Weight], results: Sequence[Value]
) -> tuple[list[Value], list[Value]]:
    """Return a placeholder for each feature, and `results` computed from those placeholders.

    If there is no frozen prefix, return `lowered.inputs` itself and the unchanged `results`.
    """
    features = _find_features(lowered, frozen_weights)
    if not features:
        return lowered.inputs, list(results)
    placeholders = [g.placeholder(feature.shape, feature.dtype) for feature in features]
    return placeholders, g.substitute_values(results, dict(zip(features, placeholders, strict=True)))


def build_prefix_graph(
    network: LayerSpec, frozen_weights: Collection[Weight], input_shapes: Sequence[Shape], *, training: bool
) -> g.Graph:
    """Return the graph that computes the features from the inputs."""
    lowered = lower_for_batch(network, input_shapes, (), training=training)
    return g.Graph(lowered.inputs, _find_features(lowered, frozen_weights))


class FeatureCache:
    """The features of a data set, addressed by row index."""

    def __init__(self, input_row_shapes: Sequence[Shape], features: list[Array]) -> None:
        self._input_row_shapes = input_row_shapes
        self._features = features

    def get_input_shapes(self, row_count: int) -> list[Shape]:
        """Return the shapes of the model inputs for a batch of `row_count` rows."""
        return [(row_count, *shape) for shape in self._input_row_shapes]

    def get_features(self, row_indices: Array) -> list[Array]:
        return [feature.take(row_indices, axis=0) for feature in self._features]


class LazyFeatureCache(FeatureCache):
    """The features of in-memory inputs. Each row is computed on first use, and cached if all rows fit in the limit."""

    def __init__(self, inputs: Sequence[Array], prefix_runner: Runner) -> None:
        super().__init__([array.shape[1:] for array in inputs], [])
        self._inputs = inputs
        self._prefix_runner = prefix_runner
        self._is_row_cached = np.zeros(len(inputs[0]), bool)

    def get_features(self, row_indices: Array) -> list[Array]:
        if self._is_row_cached[row_indices].all():
            return super().get_features(row_indices)
        features = self._prefix_runner.run([array.take(row_indices, axis=0) for array in self._inputs])
        total_row_count = len(self._is_row_cached)
        required_bytes = total_row_count * sum(feature.nbytes for feature in features) // len(row_indices)
        if required_bytes <= max(MAX_FEATURE_CACHE_BYTES, sum(array.nbytes for array in self._inputs)):
            if not self._features:
                self._features = [np.empty((total_row_count, *array.shape[1:]), array.dtype) for array in features]
            for cached_feature, feature in zip(self._features, features, strict=True):
                cached_feature[row_indices] = feature
            self._is_row_cached[row_indices] = True
        return features


class CachedDataset(NamedTuple):
    feature_cache: FeatureCache
    indexed_batch: Batch  # all rows, with their indices in `feature_cache` as the only input


class FeatureCacheBuilder:
    """Runs the frozen prefix over one pass of a data set, and collects the features.

    `is_cacheable` becomes false if the rows are not independent, their shapes change, or the features exceed
    MAX_FEATURE_CACHE_BYTES.
    """

    def __init__(self, prefix_runner: Runner) -> None:
        self.is_cacheable = True
        self._prefix_runner = prefix_runner
        self._feature_batches: list[Batch] = []
        self._row_shapes: list[Shape] = []
        self._input_count = 0
        self._total_bytes = 0

    def add_batch(self, batch: Batch) -> list[Array]:
        """Compute and return the features of `batch`, and retain them while `is_cacheable` is true."""
        features = self._prefix_runner.run(batch.inputs)
        row_shapes = batch.get_row_shapes()
        if not self._row_shapes:
            self._row_shapes = row_shapes
            self._input_count = len(batch.inputs)
            self.is_cacheable = self._prefix_runner.has_independent_rows(tuple(array.shape for array in batch.inputs))
        # The targets are copied, because a view would keep its entire base array alive.
        feature_batch = Batch(features, [targets.copy() for targets in batch.targets or ()])
        self._total_bytes += sum(array.nbytes + _ARRAY_OVERHEAD_BYTES for array in feature_batch.arrays)
        if row_shapes != self._row_shapes or self._total_bytes > MAX_FEATURE_CACHE_BYTES:
            self.is_cacheable = False
        if self.is_cacheable:
            self._feature_batches.append(feature_batch)
        else:
            self._feature_batches.clear()
        return features

    def build_dataset(self) -> CachedDataset | None:
        """Return the collected features and targets, or None if they could not be cached."""
        if not self._feature_batches:
            return None
        merged = concatenate_batches(self._feature_batches)
        self._feature_batches = []
        return CachedDataset(
            FeatureCache(self._row_shapes[: self._input_count], merged.inputs),
            Batch([np.arange(merged.row_count)], merged.targets),
        )
