"""The loss registry, and the weighting and reduction of loss values to one scalar per batch."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal, NamedTuple, TypeAlias

from layerserve import graph as g
from layerserve.config_reader import ConfigReader
from layerserve.graph import Value
from layerserve.objectives.loss_inputs import LossInputs, divide_or_zero, multiply_weights


class UnreducedLoss(NamedTuple):
    """Loss values before weighting and reduction, with the rows on axis 0."""

    values: Value
    mask: Value | None = None  # false for the values that the loss function excludes
    is_per_batch: bool = False  # each row holds the value of its entire batch


LossFunction: TypeAlias = Callable[[LossInputs], Value | UnreducedLoss]
LossFactory: TypeAlias = Callable[[ConfigReader], LossFunction]
TargetType: TypeAlias = Literal["values", "binary", "one_hot", "class_ids", "other"]


class LossDefinition(NamedTuple):
    factory: LossFactory
    target_type: TargetType


LOSSES: dict[str, LossDefinition] = {}
REDUCTIONS = ("sum_over_batch_size", "auto", "mean", "mean_with_sample_weight", "sum", "none")


def register_loss(class_name: str, target_type: TargetType = "values") -> Callable[[LossFactory], LossFactory]:
    """Return a decorator that adds a factory to LOSSES under `class_name`."""

    def register_factory(factory: LossFactory) -> LossFactory:
        LOSSES[class_name] = LossDefinition(factory, target_type)
        return factory

    return register_factory


def create_shape_dispatcher(binary: LossFunction, sparse: LossFunction, categorical: LossFunction) -> LossFunction:
    """Return a function that selects a variant by shape only, as Keras does for "accuracy" and "crossentropy"."""

    def dispatch_by_shape(inputs: LossInputs) -> Value | UnreducedLoss:
        if inputs.predictions.shape[-1] == 1 or inputs.predictions.rank == 1:
            return binary(inputs)
        return sparse(inputs) if inputs.has_class_ids() else categorical(inputs)

    return dispatch_by_shape


def compute_unreduced_loss(function: LossFunction, inputs: LossInputs) -> UnreducedLoss:
    result = function(inputs)
    return UnreducedLoss(result) if isinstance(result, Value) else result


def combine_masks(inputs: LossInputs, loss: UnreducedLoss, output_mask: Value | None) -> Value | None:
    """Return the product of `output_mask` and `loss.mask` as weights for `loss.values`.

    A mask of higher rank than the values is ignored, such as a timestep mask for a loss over entire sequences.
    """
    masks = [
        None if mask is None or mask.rank > loss.values.rank else inputs.align_weights(mask, loss.values)
        for mask in (output_mask, loss.mask)
    ]
    return multiply_weights(*masks)


@dataclass(frozen=True)
class Loss:
    function: LossFunction
    target_type: TargetType
    reduction: str
    from_logits: bool
    ignored_class: int | None

    def compute_batch_losses(
        self, inputs: LossInputs, sample_weights: Value | None, output_mask: Value | None
    ) -> tuple[Value, Value]:
        """Return (reported loss, training loss), each of shape [batch_count]. They differ only for reduction "none"."""
        loss = compute_unreduced_loss(self.function, inputs)
        values = loss.values
        mask = combine_masks(inputs, loss, output_mask)
        aligned_weights = None if sample_weights is None else inputs.align_weights(sample_weights, values)
        weights = multiply_weights(aligned_weights, mask)
        total = inputs.sum_batches(values if weights is None else values * weights)
        mean = total / float(values.size // inputs.batch_count)
        if loss.is_per_batch and weights is None:
            return mean, mean
        if self.reduction == "sum":
            return total, total
        if self.reduction == "none":
            return mean, total
        if self.reduction == "mean_with_sample_weight" and weights is not None:
            mean = divide_or_zero(total, inputs.sum_batches(weights))
        elif mask is not None:
            mean = divide_or_zero(total, inputs.sum_batches(g.broadcast(mask, values.shape)))
        return mean, mean
