"""The parts of a lowered model that evaluate and fit use: output tensors, RNN states and regularization penalties."""

from collections.abc import Callable, Sequence
from typing import Protocol, TypeAlias

import numpy as np

from layerserve import graph as g
from layerserve.errors import InputError, ModelError, UnsupportedError
from layerserve.graph import Shape, Value
from layerserve.graph.autodiff.terms import sum_values
from layerserve.layers import LoweredModel, lower_model, regularizers
from layerserve.objectives.objective import Objective, OutputTensors
from layerserve.spec import NUMPY_TYPES, Array, LayerSpec

# The dimensions that depend on input values, such as the largest token count in a batch of strings.
DynamicSizes: TypeAlias = tuple[int, ...]
# Computes those dimensions from the input arrays of a batch.
DynamicSizeFunction: TypeAlias = Callable[[Sequence[Array]], DynamicSizes]


class ImportedGraph(Protocol):
    """A model that has no layers. It can be evaluated, but not trained."""

    @property
    def input_count(self) -> int: ...

    def lower_to_graph(
        self, input_shapes: Sequence[Shape], *, carry_state: bool, dynamic_sizes: DynamicSizes
    ) -> LoweredModel: ...


Network: TypeAlias = LayerSpec | ImportedGraph


def lower_for_batch(
    network: Network, input_shapes: Sequence[Shape], dynamic_sizes: DynamicSizes, *, training: bool
) -> LoweredModel:
    """Lower `network` for a batch of `input_shapes`.

    The model was validated when it was loaded, so a layer that rejects these shapes raises InputError.
    """
    try:
        if not isinstance(network, LayerSpec):
            return network.lower_to_graph(input_shapes, carry_state=True, dynamic_sizes=dynamic_sizes)
        return lower_model(network, input_shapes, training=training, carry_state=True, dynamic_sizes=dynamic_sizes)
    except UnsupportedError:
        raise
    except ModelError as error:
        shapes = [list(shape) for shape in input_shapes]
        raise InputError(f"input shapes {shapes} are incompatible with the model: {error}") from None


def create_initial_states(lowered: LoweredModel) -> list[Array]:
    """Return the zero states from which a stateful RNN starts each call. Later batches continue from earlier ones."""
    return [np.zeros(state.initial.shape, NUMPY_TYPES[state.initial.dtype]) for state in lowered.states.values()]


def check_state_batch_size(states: Sequence[Array], row_count: int) -> None:
    if states and len(states[0]) != row_count:
        raise InputError(f"a stateful model requires full batches: expected {len(states[0])} rows, got {row_count}")


def get_output_tensors(lowered: LoweredModel, objective: Objective) -> list[OutputTensors]:
    """Return the predictions, logits and mask of each output that has a loss or a metric."""
    conventions = objective.conventions
    output_tensors = []
    for output_objective in objective.output_objectives:
        index = output_objective.output_index
        predictions = lowered.outputs[index]
        logits = lowered.logits[index]
        if logits and not (logits.is_last_axis or conventions.uses_logits_of_any_axis):
            logits = None
        if predictions.dtype == "string":
            raise InputError(
                f'output "{output_objective.output_name}" has dtype string; a loss or metric requires a numeric output'
            )
        output_tensors.append(
            OutputTensors(
                predictions=predictions,
                logits=logits.value if logits and conventions.uses_logits else None,
                mask=lowered.masks[index] if conventions.applies_masks else None,
                is_probability=logits is not None,
            )
        )
    return output_tensors


def compute_weight_penalty(lowered: LoweredModel, network: Network, objective: Objective) -> Value | None:
    """Return the sum of the weight regularizers, or None if there are none."""
    if not isinstance(network, LayerSpec):
        return None
    if objective.conventions.regularizes_frozen_weights:
        regularized_weights = set(network.list_weights())
    else:
        regularized_weights = set(network.list_trainable_weights())
    penalties_by_weight = lowered.compute_weight_penalties(objective.conventions.min_squared_norm)
    penalties = [penalty for weight, penalty in penalties_by_weight.items() if weight in regularized_weights]
    return sum_values(penalties) if penalties else None


def compute_activity_penalty(lowered: LoweredModel, objective: Objective) -> Value | None:
    """Return one value per row, whose mean over a batch is the activity penalty of that batch, or None."""
    row_count = lowered.inputs[0].shape[0]
    penalties = [g.broadcast(added_loss, [row_count]) for added_loss in lowered.added_losses]
    for output, regularizer in lowered.activity_regularizers:
        penalty = regularizers.compute_penalty(
            *regularizer, output, objective.conventions.min_squared_norm, range(1, output.rank)
        )
        if penalty.rank == 0:  # the regularizer reduces over the batch axis too
            penalties.append(g.broadcast(penalty / float(output.shape[0]), [row_count]))
        elif penalty.size % row_count != 0:
            penalties.append(g.broadcast(g.reduce_mean(penalty), [row_count]))
        else:
            penalties.append(g.reduce_mean(g.reshape(penalty, (row_count, -1)), 1))
    return sum_values(penalties) if penalties else None
