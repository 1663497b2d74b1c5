"""The evaluate loop. It has two stages, so that it runs at the speed of predict for any batch size.

The forward stage runs the model on a block of many batches, as predict would. The metric stage then reduces the block
to a few sums, with the same result as if the model's framework had evaluated each batch separately.
"""

from collections.abc import Callable, Iterable, Sequence
from functools import lru_cache, partial
from typing import NamedTuple

import numpy as np

from layerserve import graph as g
from layerserve.data.batches import Batch
from layerserve.engine import Engine, Executable
from layerserve.errors import InputError
from layerserve.graph import Shape
from layerserve.layers import LoweredModel, get_input_specs
from layerserve.objectives.objective import Objective, OutputTensors, PackedMetrics
from layerserve.spec import Array, DType, LayerSpec, Weight
from layerserve.training.callbacks import CallbackList, Progress
from layerserve.training.data_adapter import DataAdapter
from layerserve.training.feature_cache import FeatureCache, remove_frozen_prefix
from layerserve.training.forward_pass import (
    DynamicSizeFunction,
    DynamicSizes,
    Network,
    check_state_batch_size,
    compute_activity_penalty,
    compute_weight_penalty,
    create_initial_states,
    get_output_tensors,
    lower_for_batch,
)
from layerserve.training.metric_accumulator import MetricAccumulator

# This many activations take tens of milliseconds to compute, which bounds the latency of a stop request.
_ACTIVATIONS_PER_BLOCK = 2**25
# A predicted value counts as this many activations: it is retained for the metric stage, which reads it from memory.
_PREDICTION_COST = 32
_MIN_BLOCK_ROWS = 16
_MAX_BLOCK_ROWS = 2**15
_PLAN_CACHE_SIZE = 32


class _OutputLayout(NamedTuple):
    has_logits: bool
    has_mask: bool
    is_probability: bool


class _ForwardLayout(NamedTuple):
    """The results of the forward stage: each output's predictions, logits and mask, then the activity penalty."""

    outputs: tuple[_OutputLayout, ...]
    has_activity_penalty: bool


class _EvaluationPlan(NamedTuple):
    layout: _ForwardLayout
    block_row_count: int
    initial_states: list[Array]
    weight_penalty: g.Value | None


class CachedPrefix(NamedTuple):
    """A frozen prefix that is not run, because its features are cached."""

    frozen_weights: frozenset[Weight]
    feature_cache: FeatureCache


class Evaluator:
    """Evaluates one network with one objective, and caches the compiled stages. It is thread-safe.

    `template` is an evaluator of the same objective with other weights, whose metric stages this one shares. With
    `cached_prefix`, the only input of the data is the row index in its feature cache.
    """

    def __init__(
        self,
        network: Network,
        objective: Objective,
        engine: Engine,
        resolve_dynamic_sizes: DynamicSizeFunction | None,
        template: "Evaluator | None" = None,
        cached_prefix: CachedPrefix | None = None,
    ) -> None:
        self.objective = objective
        self._engine = engine
        self._resolve_dynamic_sizes = resolve_dynamic_sizes
        self._feature_cache = cached_prefix.feature_cache if cached_prefix else None
        self._get_forward_runner = lru_cache(_PLAN_CACHE_SIZE)(
            lambda sizes: engine.create_runner(partial(_build_forward_graph, network, objective, cached_prefix, sizes))
        )
        self._get_plan = lru_cache(_PLAN_CACHE_SIZE)(partial(_build_plan, network, objective))
        self._get_metric_stage: Callable[..., tuple[PackedMetrics, Executable]] = (
            template._get_metric_stage
            if template
            else lru_cache(_PLAN_CACHE_SIZE)(partial(_compile_metric_stage, objective, engine))
        )
        self._weight_penalty: Array | None = None

    def evaluate_data(
        self, data: DataAdapter, batch_size: int, callbacks: CallbackList, progress: Progress, confusion_matrix: bool
    ) -> MetricAccumulator:
        """Return the loss and metrics over `data`, or over the rows before a stop request. Updates `progress`."""
        metrics = MetricAccumulator()
        states: list[Array] | None = None
        begin_hooks = callbacks.get_hooks("on_test_batch_begin")
        end_hooks = callbacks.get_hooks("on_test_batch_end")
        is_single_batch = data.row_count is not None and data.row_count <= batch_size
        has_per_batch_hooks = callbacks.has_per_batch_hooks("test")

        def choose_block_size(first_batch: Batch) -> int:
            if is_single_batch or has_per_batch_hooks or self._resolve_dynamic_sizes:
                return batch_size
            plan = self._get_block_plan(first_batch, batch_size, ())
            if plan.initial_states:
                return batch_size
            input_shapes = _get_shapes(self._get_forward_inputs(first_batch))
            return (
                plan.block_row_count if self._get_forward_runner(()).has_independent_rows(input_shapes) else batch_size
            )

        callbacks.call_hook("on_test_begin", {})
        for block in data.iter_blocks(batch_size, choose_block_size):
            for hook in begin_hooks:
                hook(progress.batch, metrics)
            dynamic_sizes = self._resolve_dynamic_sizes(block.inputs) if self._resolve_dynamic_sizes else ()
            plan = self._get_block_plan(block, batch_size, dynamic_sizes)
            if states is None:
                states = plan.initial_states
            check_state_batch_size(states, block.row_count)
            results = self._get_forward_runner(dynamic_sizes).run([*self._get_forward_inputs(block), *states])
            output_count = len(results) - len(states)
            states = results[output_count:]
            arrays = [*results[:output_count], *(block.targets or ())]
            self._update_metrics(metrics, arrays, plan, batch_size, confusion_matrix)
            progress.batch += -(-block.row_count // batch_size)
            progress.samples += block.row_count
            for hook in end_hooks:
                hook(progress.batch - 1, metrics)
            if callbacks.stop_requested:
                break
        callbacks.call_hook("on_test_end", metrics)
        return metrics

    def _get_forward_inputs(self, block: Batch) -> list[Array]:
        return self._feature_cache.get_features(block.inputs[0]) if self._feature_cache else block.inputs

    def _get_block_plan(self, block: Batch, batch_size: int, dynamic_sizes: DynamicSizes) -> _EvaluationPlan:
        row_count = min(block.row_count, batch_size)
        if self._feature_cache:
            input_shapes = self._feature_cache.get_input_shapes(row_count)
        else:
            input_shapes = [(row_count, *array.shape[1:]) for array in block.inputs]
        return self._get_plan(dynamic_sizes, tuple(input_shapes))

    def _get_weight_penalty(self, plan: _EvaluationPlan) -> Array:
        """Return the weight penalty. It does not depend on the data, so it is computed once."""
        if self._weight_penalty is None:
            if plan.weight_penalty is None:
                self._weight_penalty = np.zeros((), np.float32)
            else:
                self._weight_penalty = self._engine.compile_graph(g.Graph([], [plan.weight_penalty])).run([])[0]
        return self._weight_penalty

    def _update_metrics(
        self,
        metrics: MetricAccumulator,
        arrays: list[Array],
        plan: _EvaluationPlan,
        batch_size: int,
        confusion_matrix: bool,
    ) -> None:
        """Run the metric stage on the full batches of a block, and then on its partial last batch."""
        weight_penalty = self._get_weight_penalty(plan)
        row_count = len(arrays[-1])
        if any(array.shape[:1] != (row_count,) for array in arrays):
            raise InputError(
                f"cannot compute the loss: expected {row_count} rows in each output, got {list(_get_shapes(arrays))}"
            )
        remainder_start = row_count - row_count % batch_size
        for start, stop in ((0, remainder_start), (remainder_start, row_count)):
            if start < stop:
                slices = [array[start:stop] for array in arrays]
                tensor_types = tuple((array.shape, g.infer_dtype(array)) for array in slices)
                batch_count = -(-(stop - start) // batch_size)
                packed, executable = self._get_metric_stage(plan.layout, tensor_types, batch_count, confusion_matrix)
                metrics.add_sums(packed, executable.run([weight_penalty, *slices])[0])


def _get_shapes(arrays: Iterable[Array]) -> tuple[Shape, ...]:
    return tuple([array.shape for array in arrays])


def _compute_reported_activity_penalty(lowered: LoweredModel, objective: Objective) -> g.Value | None:
    return compute_activity_penalty(lowered, objective) if objective.conventions.regularizes_in_evaluate else None


def _build_forward_graph(
    network: Network,
    objective: Objective,
    cached_prefix: CachedPrefix | None,
    dynamic_sizes: DynamicSizes,
    shapes: Sequence[Shape],
) -> g.Graph:
    """Return the forward stage. `shapes` are those of the inputs (or features), followed by the RNN states."""
    if cached_prefix:
        input_shapes: Sequence[Shape] = cached_prefix.feature_cache.get_input_shapes(shapes[0][0])
    else:
        input_count = len(get_input_specs(network)) if isinstance(network, LayerSpec) else network.input_count
        input_shapes = shapes[:input_count]
    lowered = lower_for_batch(network, input_shapes, dynamic_sizes, training=False)
    optional_results: list[g.Value | None] = []
    for output in get_output_tensors(lowered, objective):
        optional_results += [output.predictions, output.logits, output.mask]
    optional_results.append(_compute_reported_activity_penalty(lowered, objective))
    states = lowered.states.values()
    inputs = lowered.inputs
    results = [value for value in optional_results if value is not None] + [state.final for state in states]
    if cached_prefix:
        inputs, results = remove_frozen_prefix(lowered, cached_prefix.frozen_weights, results)
    return g.Graph([*inputs, *(state.initial for state in states)], results)


def _build_plan(
    network: Network, objective: Objective, dynamic_sizes: DynamicSizes, input_shapes: Sequence[Shape]
) -> _EvaluationPlan:
    lowered = lower_for_batch(network, input_shapes, dynamic_sizes, training=False)
    outputs = get_output_tensors(lowered, objective)
    layout = _ForwardLayout(
        outputs=tuple(
            _OutputLayout(output.logits is not None, output.mask is not None, output.is_probability)
            for output in outputs
        ),
        has_activity_penalty=_compute_reported_activity_penalty(lowered, objective) is not None,
    )
    row_count = input_shapes[0][0]
    activation_count = sum(
        value.size
        for value in g.topological_sort(lowered.outputs)
        if value.shape[:1] == (row_count,) and value.op != "parameter"
    )
    activation_count += _PREDICTION_COST * sum(output.predictions.size for output in outputs)
    block_row_count = _ACTIVATIONS_PER_BLOCK * row_count // max(activation_count, 1)
    is_regularized = objective.conventions.regularizes_in_evaluate
    return _EvaluationPlan(
        layout=layout,
        block_row_count=min(max(block_row_count, _MIN_BLOCK_ROWS), _MAX_BLOCK_ROWS),
        initial_states=create_initial_states(lowered),
        weight_penalty=compute_weight_penalty(lowered, network, objective) if is_regularized else None,
    )


def _compile_metric_stage(
    objective: Objective,
    engine: Engine,
    layout: _ForwardLayout,
    tensor_types: Sequence[tuple[Shape, DType]],
    batch_count: int,
    confusion_matrix: bool,
) -> tuple[PackedMetrics, Executable]:
    """Compile the metric stage. Its inputs are the weight penalty, the forward results, the targets and the weights."""
    inputs = [g.placeholder(()), *(g.placeholder(shape, dtype) for shape, dtype in tensor_types)]
    remaining_inputs = iter(inputs)
    penalty = next(remaining_inputs)
    outputs = [
        OutputTensors(
            predictions=next(remaining_inputs),
            logits=next(remaining_inputs) if output.has_logits else None,
            mask=next(remaining_inputs) if output.has_mask else None,
            is_probability=output.is_probability,
        )
        for output in layout.outputs
    ]
    if layout.has_activity_penalty:
        penalty = penalty + g.reduce_mean(next(remaining_inputs))
    packed = objective.build_metrics(
        outputs, list(remaining_inputs), penalty, batch_count=batch_count, confusion_matrix_requested=confusion_matrix
    )
    return packed, engine.compile_graph(g.Graph(inputs, [packed.vector]))
