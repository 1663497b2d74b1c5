"""The inputs of a loss or metric, and the shape conversions between targets, predictions and sample weights."""

from dataclasses import dataclass
from typing import NoReturn

import numpy as np

from layerserve import graph as g
from layerserve.errors import InputError
from layerserve.graph import Value

EPSILON = 1e-7


@dataclass(frozen=True)
class LossInputs:
    """One model output and its targets. The targets are float32, even if they are class ids.

    The rows form `batch_count` consecutive batches of equal size, so that one engine run can evaluate thousands of
    small batches independently. The batch boundaries affect only the losses and metrics that reduce across rows.
    """

    output_name: str
    targets: Value
    predictions: Value
    logits: Value | None = None  # the input of the output's softmax or sigmoid
    batch_count: int = 1

    def raise_shape_mismatch(self, expected: str) -> NoReturn:
        raise InputError(
            f'targets of output "{self.output_name}": expected {expected}, '
            f"got shape {_format_batch_shape(self.targets.shape)}"
        )

    def has_class_ids(self, axis: int = -1) -> bool:
        """Return whether the targets have one value where the predictions have several along `axis`."""
        shape = self.predictions.shape
        axis = g.normalize_axis(axis, self.predictions.rank)
        class_id_shapes = [(*shape[:axis], *class_axis, *shape[axis + 1 :]) for class_axis in ((), (1,))]
        return axis > 0 and shape[axis] > 1 and self.targets.shape in class_id_shapes

    def align_shapes(self) -> tuple[Value, Value]:
        """Return (targets, predictions) with equal shapes of rank 2 or more. Raise InputError if incompatible."""
        targets = self.targets
        predictions = self.predictions
        if predictions.rank == 1:
            predictions = g.expand_dims(predictions, -1)
        if predictions.shape == (*targets.shape, 1) or targets.shape == (*predictions.shape, 1):
            targets = g.reshape(targets, predictions.shape)
        elif targets.shape == (*predictions.shape[:-1], 1):
            targets = g.broadcast(targets, predictions.shape)
        if targets.shape != predictions.shape:
            hint = " (class ids need a crossentropy loss)" if self.has_class_ids() else ""
            self.raise_shape_mismatch(f"shape {_format_batch_shape(self.predictions.shape)}{hint}")
        return targets, predictions

    def align_one_hot(self, axis: int = -1) -> tuple[Value, Value]:
        """Return (targets, predictions) like `align_shapes`, with class ids one-hot encoded along `axis`."""
        if not self.has_class_ids(axis):
            return self.align_shapes()
        class_count = self.predictions.shape[axis]
        class_ids = validate_class_ids(self.get_class_ids(axis), class_count)
        one_hot = g.equal(g.expand_dims(class_ids, -1), np.arange(class_count, dtype=np.int32))
        return g.move_axis(g.cast(one_hot, "float32"), -1, axis), self.predictions

    def get_class_ids(self, axis: int = -1) -> Value:
        """Return the targets as int32, in the shape of the predictions without `axis`. The range is not validated."""
        shape = list(self.predictions.shape)
        del shape[axis]
        if not shape or not (self.targets.shape == tuple(shape) or self.has_class_ids(axis) or self._is_single_class()):
            is_one_hot = self.targets.shape == self.predictions.shape
            hint = " (one-hot targets need a loss that is not sparse)" if is_one_hot else ""
            self.raise_shape_mismatch(f"class ids of shape {_format_batch_shape(tuple(shape))}{hint}")
        return g.cast(g.reshape(self.targets, shape), "int32")

    def _is_single_class(self) -> bool:
        return self.targets.shape == self.predictions.shape and self.targets.shape[-1] == 1

    def split_batches(self, x: Value) -> Value:
        """Reshape `x` from [row_count, ...] to [batch_count, batch_size, ...]."""
        return g.reshape(x, (self.batch_count, x.shape[0] // self.batch_count, *x.shape[1:]))

    def sum_batches(self, x: Value) -> Value:
        """Return the sum of the elements of `x` in each batch, with shape [batch_count]."""
        return g.reduce_sum(g.reshape(x, (self.batch_count, x.size // self.batch_count)), 1)

    def broadcast_to_rows(self, x: Value) -> Value:
        """Expand `x` from [batch_count, ...] to [row_count, ...] by repeating each batch's value for its rows."""
        row_count = self.predictions.shape[0]
        repeated = g.broadcast(g.expand_dims(x, 1), (self.batch_count, row_count // self.batch_count, *x.shape[1:]))
        return g.reshape(repeated, (row_count, *x.shape[1:]))

    def align_weights(self, weights: Value, values: Value) -> Value:
        """Return `weights` as float32, reshaped to broadcast against `values`.

        `weights` holds sample weights or a mask. Raise InputError unless it matches the leading axes of `values`.
        """
        shape = weights.shape
        while len(shape) > values.rank and shape[-1] == 1:
            shape = shape[:-1]
        size_pairs = zip(shape, values.shape, strict=False)
        if len(shape) > values.rank or any(size not in (1, expected_size) for size, expected_size in size_pairs):
            raise InputError(
                f'sample_weight of output "{self.output_name}": expected one weight per row or shape '
                f"{_format_batch_shape(values.shape)}, got shape {_format_batch_shape(weights.shape)}"
            )
        return g.reshape(g.cast(weights, "float32"), shape + (1,) * (values.rank - len(shape)))


def validate_class_ids(class_ids: Value, class_count: int) -> Value:
    """Return `class_ids` through a gather that raises InputError at run time for an id outside [0, class_count)."""
    return g.gather(np.arange(class_count, dtype=np.int32), class_ids)


def multiply_weights(first: Value | None, second: Value | None) -> Value | None:
    """Return the product of the operands that are not None, or None if both are."""
    if first is None:
        return second
    return first if second is None else first * second


def divide_or_zero(numerator: Value, denominator: Value) -> Value:
    """Return `numerator / denominator`, or 0 where `denominator` is 0."""
    is_zero = g.equal(denominator, 0.0)
    return g.where(is_zero, 0.0, numerator / g.where(is_zero, 1.0, denominator))


def _format_batch_shape(shape: tuple[int, ...]) -> str:
    return f"[{', '.join(['batch', *map(str, shape[1:])])}]"
