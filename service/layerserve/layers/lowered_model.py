"""LoweredModel: the graph values of a model's outputs, and the other values that evaluate and fit need."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from layerserve import graph as g
from layerserve.config_reader import ConfigReader
from layerserve.graph import Shape, Value
from layerserve.layers import regularizers
from layerserve.spec import Array, DType, LayerSpec, Weight


@dataclass(frozen=True, slots=True)
class MaskedValue:
    """A tensor passed between layers. The mask is boolean and covers the leading axes of the value."""

    value: Value
    mask: Value | None = None


class Logits(NamedTuple):
    """The input of an output's final activation."""

    activation: Literal["softmax", "sigmoid"]
    value: Value
    is_last_axis: bool = True  # false for a softmax over another axis


class RecurrentState(NamedTuple):
    """One state of a stateful RNN. `initial` is zeros, or a placeholder if `carry_state` is set."""

    initial: Value
    final: Value


class WeightSpec(NamedTuple):
    """The declaration of a weight that a layer requires."""

    shape: Shape
    dtype: DType
    trainable: bool
    is_saved: bool  # false if files never contain it
    initialize: Callable[[int], Array]  # takes a random seed


class ConfigRef(NamedTuple):
    """The config entry of a regularizer or constraint. It is parsed lazily, so predict accepts unknown ones."""

    options: ConfigReader
    key: str


@dataclass
class LoweredModel:
    """The result of lowering a model for one set of input shapes. Layer functions add to it as they run."""

    training: bool = False
    carry_state: bool = False
    inputs: list[Value] = field(default_factory=list)
    outputs: list[Value] = field(default_factory=list)
    masks: list[Value | None] = field(default_factory=list)
    # An int32 scalar. In training it is a placeholder that takes a new value on every step.
    seed: Value = field(default_factory=lambda: g.placeholder((), "int32", "seed"))
    parameters: dict[Weight, Value] = field(default_factory=dict)
    # The values of non-gradient updates, such as moving averages, after the step. Empty unless training.
    updates: dict[Weight, Value] = field(default_factory=dict)
    states: dict[str, RecurrentState] = field(default_factory=dict)
    # The outputs of each call of each layer, by the path of layer names from the model.
    layer_outputs: dict[tuple[str, ...], list[list[Value]]] = field(default_factory=dict)
    # Data-dependent sizes: the function and operand of each, and the known results. See `Layer.add_dynamic_dimension`.
    dynamic_dimensions: list[tuple[Callable[[Array], int], Value]] = field(default_factory=list)
    dynamic_sizes: tuple[int, ...] = ()
    trial_size: int = 256
    # Set only while weight specs are collected, which lowers a model that has no weights yet.
    layer_inputs: dict[LayerSpec, list[MaskedValue]] = field(default_factory=dict)
    lambda_calls: dict[LayerSpec, list[Any]] = field(default_factory=dict)  # the op nodes of each call, for export
    weight_specs: dict[LayerSpec, dict[str, WeightSpec]] | None = None

    weight_regularizers: dict[Weight, ConfigRef] = field(default_factory=dict)
    activity_regularizers: list[tuple[Value, ConfigRef]] = field(default_factory=list)
    # Scalars that a Keras 2 model adds to its loss with add_loss.
    added_losses: list[Value] = field(default_factory=list)
    constraints: dict[Weight, ConfigRef] = field(default_factory=dict)
    # Values whose masks an attention layer has removed for all later consumers, as in Keras 3.
    unmasked_values: set[Value] = field(default_factory=set)
    # The latest mask that a top-level layer received. tfjs also passes it to the following layers.
    latest_mask: Value | None = None
    random_stream_count: int = 0
    value_count: int = 0

    @property
    def logits(self) -> list[Logits | None]:
        """The input of each output's final softmax or sigmoid, or None if it has neither."""
        return [_find_logits(y) for y in self.outputs]

    def compute_weight_penalties(self, min_squared_norm: float) -> dict[Weight, Value]:
        """Return a scalar penalty for each regularized weight, including frozen ones."""
        return {
            weight: regularizers.compute_penalty(*regularizer, self.parameters[weight], min_squared_norm)
            for weight, regularizer in self.weight_regularizers.items()
        }

    def apply_constraint(self, weight: Weight, value: Value) -> Value:
        """Return `value`, the next value of `weight`, after the weight's constraint if it has one."""
        if weight not in self.constraints:
            return value
        return regularizers.apply_constraint(*self.constraints[weight], value)


def _find_logits(y: Value) -> Logits | None:
    if y.attrs.get("is_identity"):  # a check of an imported graph, which returns its first input
        return _find_logits(y.inputs[0])
    if y.op == "softmax":
        return Logits("softmax", y.inputs[0])
    # A softmax over another axis ends in a transpose. A Permute layer also does, but Keras loses the logits there.
    if y.op == "transpose" and y.inputs[0].op == "softmax" and y.inputs[0].layer_name == y.layer_name:
        return Logits("softmax", g.transpose(y.inputs[0].inputs[0], y.attrs["order"]), is_last_axis=False)
    return Logits("sigmoid", y.inputs[0]) if y.attrs.get("function") == "sigmoid" else None
