"""The Trainer, which runs training steps on working copies of a model's weights."""

import math
from dataclasses import replace
from functools import lru_cache, partial
from typing import TypeAlias

import numpy as np

from layerserve.data.batches import Batch
from layerserve.engine import Engine, Executable
from layerserve.errors import DivergedError, InputError
from layerserve.formats.keras.training_config.optimizer import OptimizerState, read_optimizer
from layerserve.graph import Shape
from layerserve.layers import get_input_specs
from layerserve.objectives.objective import Objective
from layerserve.spec import Array, ModelSpec, Weight
from layerserve.training.feature_cache import FeatureCache, FeatureCacheBuilder, LazyFeatureCache, build_prefix_graph
from layerserve.training.forward_pass import DynamicSizeFunction, DynamicSizes, check_state_batch_size
from layerserve.training.metric_accumulator import MetricAccumulator
from layerserve.training.train_step import TrainStep, VariableKey, build_train_step
from layerserve.training.variables import Variables

_STEP_CACHE_SIZE = 64
_MAX_FLOAT32 = float(np.finfo(np.float32).max)
_DIVERGENCE_HINT = "Reduce learning_rate, set the optimizer's clipnorm, or check the data for NaN and very large values"

_StepKey: TypeAlias = tuple[DynamicSizes, tuple[Shape, ...]]


class Trainer:
    """Runs training steps. A step that fails leaves the variables unchanged, unless `is_in_place` is set.

    In place, large variables take half the memory, and each step changes the arrays that `get_weights` returned.
    """

    def __init__(
        self,
        spec: ModelSpec,
        objective: Objective,
        engine: Engine,
        resolve_dynamic_sizes: DynamicSizeFunction | None,
        *,
        is_in_place: bool = False,
    ) -> None:
        if not is_in_place:  # `_release_initial_values` modifies these Weight objects, so they must be private
            spec = spec.replace_weights({weight: weight.array for weight in spec.network.list_weights()})
        network = spec.network
        self.objective = objective
        self._spec = spec
        self._is_in_place = is_in_place
        self._engine = engine
        self._resolve_dynamic_sizes = resolve_dynamic_sizes
        self._input_count = len(get_input_specs(network))

        self._optimizer_config = read_optimizer(spec)
        self._optimizer = self._optimizer_config.build_optimizer()
        self._saved_state = self._optimizer_config.read_state(spec.optimizer_state, network.list_trainable_weights())
        self.iterations = self._saved_state.iterations

        self._get_step = lru_cache(_STEP_CACHE_SIZE)(partial(build_train_step, network, objective, self._optimizer))
        self._plan_cache = engine.create_plan_cache()
        self._current_step_key: _StepKey | None = None
        self._variables = Variables([], [], is_in_place=is_in_place)
        self._states: list[Array] | None = None
        # The learning rate, the iteration and the seed.
        self._scalar_inputs = [np.zeros((), np.float32), np.zeros((), np.float32), np.zeros((), np.int32)]

        # The first step sets this to the frozen weights, if the model has a frozen prefix.
        self.prefix_weights: frozenset[Weight] = frozenset()
        self._get_prefix_runner = lru_cache(1)(
            lambda weights: engine.create_runner(partial(build_prefix_graph, network, weights, training=True))
        )
        self._feature_cache: FeatureCache | None = None
        self._cache_builder: FeatureCacheBuilder | None = None
        self._is_collecting_features = False

    def enable_lazy_feature_cache(self, data: Batch, batch_size: int) -> Batch:
        """Cache the features of in-memory `data` on first use, and return the data to train on.

        The result has row indices as its only input. If there is no frozen prefix, or its rows are not independent,
        the result is `data`.
        """
        first_batch = data.select_rows(slice(batch_size))
        step = self._get_step(*self._compute_step_key(first_batch.arrays))
        if not step.has_frozen_prefix:
            return data
        prefix_runner = self._get_prefix_runner(step.frozen_weights)
        if not prefix_runner.has_independent_rows(tuple(array.shape for array in first_batch.inputs)):
            return data
        self._feature_cache = LazyFeatureCache(data.inputs, prefix_runner)
        return Batch([np.arange(data.row_count)], data.targets)

    def start_feature_collection(self) -> None:
        """Retain the features of the following steps, if the model has a frozen prefix."""
        self._is_collecting_features = True

    def finish_feature_collection(self) -> Batch | None:
        """Return the data that replaces the stream in later steps, or None if its features were not cached."""
        dataset = self._cache_builder.build_dataset() if self._cache_builder else None
        self._is_collecting_features = False
        self._cache_builder = None
        if dataset is None:
            return None
        self._feature_cache = dataset.feature_cache
        return dataset.indexed_batch

    def validate_batch_shapes(self, arrays: list[Array]) -> list[str]:
        """Build the step for the shapes of `arrays` without running it, and return the names of its metrics."""
        return self._get_step(*self._compute_step_key(arrays)).metrics.names

    def _compute_step_key(self, arrays: list[Array]) -> _StepKey:
        if self._feature_cache:
            input_shapes = self._feature_cache.get_input_shapes(len(arrays[0]))
            return (), (*input_shapes, *(array.shape for array in arrays[1:]))
        dynamic_sizes = self._resolve_dynamic_sizes(arrays[: self._input_count]) if self._resolve_dynamic_sizes else ()
        return dynamic_sizes, tuple([array.shape for array in arrays])

    def _select_step(self, key: _StepKey) -> None:
        step = self._get_step(*key)
        executable = self._plan_cache.get_entry(key, partial(self._compile_step, step, key[1])).executable
        self._current_step = step, executable, np.empty(step.metrics.vector.shape, np.float32)
        self._current_step_key = key

    def _compile_step(self, step: TrainStep, shapes: tuple[Shape, ...]) -> Executable:
        executable = self._engine.compile_graph(step.graph)
        if not self._variables.keys:
            self._initialize_variables(step.variables)
            if step.has_frozen_prefix:
                self.prefix_weights = step.frozen_weights
        elif step.variables != self._variables.keys:
            raise InputError(
                f"a batch of shapes {[list(shape) for shape in shapes]} updates different weights than the first batch"
            )
        self._variables.prepare_executable(executable)
        return executable

    def _initialize_variables(self, keys: list[VariableKey]) -> None:
        """Move the saved slots into the variables, so that this trainer does not keep them alive after a step."""
        saved_slots = self._saved_state.slots
        default_slots = self._optimizer.rule.slots
        initial_values = [
            weight.array if name is None else saved_slots.get(weight, {}).get(name, default_slots[name])
            for weight, name in keys
        ]
        self._variables = Variables(keys, initial_values, is_in_place=self._is_in_place)
        for weight, name in keys:
            if name is not None:
                saved_slots.get(weight, {}).pop(name, None)
        self._spec = replace(self._spec, optimizer_state={})

    def run_step(
        self, arrays: list[Array], seed: int, metrics: MetricAccumulator, *, check_weights: bool = False
    ) -> None:
        """Train on one batch, whose `arrays` are its inputs, targets and sample weights, and update `metrics`.

        Raises DivergedError if the loss is not finite or, with `check_weights`, if an updated weight is not.
        """
        key = self._compute_step_key(arrays)
        if key != self._current_step_key:
            self._select_step(key)
        step, executable, metric_buffer = self._current_step
        variables = self._variables
        states = step.initial_states
        next_states = []
        if states:
            states = self._states or states
            check_state_batch_size(states, len(arrays[0]))
            next_states = [np.empty_like(state) for state in states]
        if self._feature_cache:
            arrays = [*self._feature_cache.get_features(arrays[0]), *arrays[1:]]
        elif step.has_frozen_prefix:
            arrays = self._run_frozen_prefix(step, arrays)
        learning_rate, iteration, step_seed = self._scalar_inputs
        try:
            learning_rate[()] = min(self._optimizer.learning_rate_schedule(self.iterations), _MAX_FLOAT32)
        except OverflowError:
            raise DivergedError(f"the learning rate schedule overflowed at iteration {self.iterations}") from None
        iteration[()] = self.iterations + 1
        step_seed[()] = (seed * 0x9E3779B1 + self.iterations) & 0x7FFFFFFF
        executable.run(
            [*variables.arrays, *states, *self._scalar_inputs, *arrays],
            [*variables.allocate_next_arrays(), *next_states, metric_buffer],
        )
        loss_sum = metric_buffer[0]
        if not math.isfinite(loss_sum):
            raise DivergedError(f"the loss is {'NaN' if math.isnan(loss_sum) else 'infinite'}. {_DIVERGENCE_HINT}")
        if check_weights:
            self._check_weights_finite(checks_next=True)
        variables.swap_arrays()
        self._states = next_states
        self.iterations += 1
        metrics.add_sums(step.metrics, metric_buffer)

    def _run_frozen_prefix(self, step: TrainStep, arrays: list[Array]) -> list[Array]:
        """Return `arrays` with the inputs replaced by their features."""
        inputs = arrays[: self._input_count]
        targets = arrays[self._input_count :]
        prefix_runner = self._get_prefix_runner(step.frozen_weights)
        if not self._is_collecting_features:
            return [*prefix_runner.run(inputs), *targets]
        if self._cache_builder is None:
            self._cache_builder = FeatureCacheBuilder(prefix_runner)
        return [*self._cache_builder.add_batch(Batch(inputs, targets)), *targets]

    def reset_states(self) -> None:
        self._states = None

    def get_weights(self) -> dict[Weight, Array]:
        """Return the current weight values, keyed by the original Weight. Raises DivergedError if one is not finite."""
        self._check_weights_finite(checks_next=False)
        arrays = self._variables.export_arrays(is_slot=False)
        return {weight: array.astype(weight.array.dtype, copy=False) for (weight, _), array in arrays.items()}

    def copy_weights(self) -> dict[Weight, Array]:
        """Return the result of `get_weights` as arrays that no later step changes."""
        weights = self.get_weights()
        return {weight: array.copy() for weight, array in weights.items()} if self._is_in_place else weights

    def build_spec(self, weights: dict[Weight, Array]) -> ModelSpec:
        """Return the model's spec with `weights` and the current optimizer state."""
        if not self._variables.keys:
            return self._spec
        slots = {weight: dict(saved_slots) for weight, saved_slots in self._saved_state.slots.items()}
        for (weight, slot_name), array in self._variables.export_arrays(is_slot=True).items():
            assert slot_name is not None
            slots.setdefault(weight, {})[slot_name] = array
        optimizer_state = self._optimizer_config.write_state(
            OptimizerState(self.iterations, slots), self._spec.network.list_trainable_weights()
        )
        if not self._is_in_place:
            self._release_initial_values(weights)
        return replace(self._spec.replace_weights(weights), optimizer_state=optimizer_state)

    @staticmethod
    def _release_initial_values(weights: dict[Weight, Array]) -> None:
        """Point the Weight objects at their new arrays: the steps' graphs would otherwise keep the first ones alive."""
        for weight, array in weights.items():
            object.__setattr__(weight, "array", array)

    def _check_weights_finite(self, *, checks_next: bool) -> None:
        if not self._variables.has_finite_weights(checks_next=checks_next):
            raise DivergedError(f"a weight became NaN or infinite. {_DIVERGENCE_HINT}")
