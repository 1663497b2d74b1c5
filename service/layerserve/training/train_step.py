"""One training step as a single graph: forward pass, backward pass and optimizer update."""

from collections.abc import Sequence
from typing import NamedTuple, TypeAlias

from layerserve import graph as g
from layerserve.errors import InputError
from layerserve.graph import Shape, Value
from layerserve.graph.autodiff import compute_gradients
from layerserve.graph.autodiff.terms import sum_values
from layerserve.layers import LoweredModel, get_input_specs
from layerserve.objectives.objective import Objective, PackedMetrics
from layerserve.optimizers.update_rules import Optimizer
from layerserve.spec import Array, LayerSpec, Weight
from layerserve.training.feature_cache import get_frozen_weights, remove_frozen_prefix
from layerserve.training.forward_pass import (
    DynamicSizes,
    compute_activity_penalty,
    compute_weight_penalty,
    create_initial_states,
    get_output_tensors,
    lower_for_batch,
)

# (weight, None) is the weight itself, and (weight, name) is the optimizer slot of that name.
VariableKey: TypeAlias = tuple[Weight, str | None]


class TrainStep(NamedTuple):
    """The graph of a training step.

    Its inputs are the variables, the RNN states, the learning rate, the iteration (from 1), a seed, and the arrays of
    the batch. Its outputs are the updated variables, the updated RNN states, and `metrics.vector`. Frozen weights are
    constants, so the engine folds and packs them as it does for predict.
    """

    graph: g.Graph
    variables: list[VariableKey]
    initial_states: list[Array]
    metrics: PackedMetrics
    frozen_weights: frozenset[Weight]
    has_frozen_prefix: bool  # if true, the graph takes the features instead of the inputs of the batch


def build_train_step(
    network: LayerSpec, objective: Objective, optimizer: Optimizer, dynamic_sizes: DynamicSizes, shapes: Sequence[Shape]
) -> TrainStep:
    """Build the step for a batch whose inputs, targets and sample weights have `shapes`, in that order.

    Raises InputError if the loss depends on no trainable weight.
    """
    input_count = len(get_input_specs(network))
    lowered = lower_for_batch(network, shapes[:input_count], dynamic_sizes, training=True)
    targets = [g.placeholder(shape) for shape in shapes[input_count:]]
    penalty = _compute_total_penalty(lowered, network, objective)
    metrics = objective.build_metrics(get_output_tensors(lowered, objective), targets, penalty)

    frozen_weights = get_frozen_weights(lowered, network)
    inputs = lowered.inputs
    forward_results = [
        metrics.training_loss,
        metrics.vector,
        *lowered.updates.values(),
        *(state.final for state in lowered.states.values()),
    ]
    if not dynamic_sizes:
        inputs, forward_results = remove_frozen_prefix(lowered, frozen_weights, forward_results)
    loss, *auxiliary_results = forward_results

    trainable_weights = [weight for weight in network.list_trainable_weights() if weight in lowered.parameters]
    parameters = [lowered.parameters[weight] for weight in trainable_weights]
    all_gradients, (metric_vector, *updates_and_states) = compute_gradients(loss, parameters, auxiliary_results)
    layer_updates = updates_and_states[: len(lowered.updates)]
    final_states = updates_and_states[len(lowered.updates) :]
    gradients = {
        weight: gradient
        for weight, gradient in zip(trainable_weights, all_gradients, strict=True)
        if gradient is not None
    }
    if not gradients:
        raise InputError("there is nothing to train: the loss depends on no trainable weight")

    # Some layers, such as spectral normalization, update a trainable weight in the forward pass. The optimizer starts
    # from that updated value.
    variable_outputs: dict[VariableKey, Value] = {
        (weight, None): value for weight, value in zip(lowered.updates, layer_updates, strict=True)
    }
    weight_values = [variable_outputs.get((weight, None), lowered.parameters[weight]) for weight in gradients]
    slots = [{name: g.placeholder(weight.array.shape) for name in optimizer.rule.slots} for weight in gradients]
    learning_rate = g.placeholder(())
    iteration = g.placeholder(())
    with g.name_scope("optimizer"):
        updates = optimizer.apply_gradients(learning_rate, iteration, weight_values, list(gradients.values()), slots)
        for weight, (updated_value, _) in zip(gradients, updates, strict=True):
            variable_outputs[weight, None] = lowered.apply_constraint(weight, updated_value)
    variable_inputs = [lowered.parameters[weight] for weight, _ in variable_outputs]
    for weight, weight_slots, (_, updated_slots) in zip(gradients, slots, updates, strict=True):
        variable_inputs += weight_slots.values()
        variable_outputs |= {(weight, name): updated_slots[name] for name in weight_slots}

    state_inputs = [state.initial for state in lowered.states.values()]
    graph = g.Graph(
        [*variable_inputs, *state_inputs, learning_rate, iteration, lowered.seed, *inputs, *targets],
        [*variable_outputs.values(), *final_states, metric_vector],
    )
    return TrainStep(
        graph=graph,
        variables=list(variable_outputs),
        initial_states=create_initial_states(lowered),
        metrics=metrics,
        frozen_weights=frozen_weights,
        has_frozen_prefix=inputs is not lowered.inputs,
    )


def _compute_total_penalty(lowered: LoweredModel, network: LayerSpec, objective: Objective) -> Value:
    activity_penalty = compute_activity_penalty(lowered, objective)
    weight_penalty = compute_weight_penalty(lowered, network, objective)
    penalties = [g.constant(0.0, "float32")]
    if weight_penalty is not None:
        penalties.append(weight_penalty)
    if activity_penalty is not None:
        penalties.append(g.reduce_mean(activity_penalty))
    return sum_values(penalties)
