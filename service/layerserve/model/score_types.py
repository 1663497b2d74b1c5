"""Decides whether an output with one number per row is a probability, a logit or neither."""

import math
from collections.abc import Iterable
from typing import NamedTuple

from layerserve.data.ranking import ScoreType
from layerserve.errors import InputError
from layerserve.formats.keras.training_config.objective import expand_per_output, read_loss
from layerserve.formats.keras.training_config.settings import get_compile_settings
from layerserve.graph import Value
from layerserve.graph.ops.traits import VIEW_OPS
from layerserve.graph.value import topological_sort
from layerserve.objectives.loss import LOSSES
from layerserve.spec import FLOAT_DTYPES, ModelSpec


class Interval(NamedTuple):
    low: float
    high: float


_UNBOUNDED = Interval(-math.inf, math.inf)
_UNIT_INTERVAL = Interval(0, 1)
_FIXED_INTERVALS = {
    "sigmoid": _UNIT_INTERVAL,
    "softmax": _UNIT_INTERVAL,
    "tanh": Interval(-1, 1),
    **dict.fromkeys(("exp", "softplus", "abs", "sqrt"), Interval(0, math.inf)),
}
_SELECTING_OPS = VIEW_OPS | {"stop_gradient", "concatenate", "maximum", "minimum"}  # each result is one of the operands
_ROUNDING_TOLERANCE = 1e-6  # the float32 weights of an average may add up to slightly more than 1
_SIGN_LOSSES = ("Hinge", "SquaredHinge")  # they separate the classes at 0


def infer_score_types(values: Iterable[Value]) -> dict[Value, ScoreType]:
    """Return the score type of each of `values`, from the range of the ops that compute it."""
    values = list(values)
    intervals: dict[Value, Interval] = {}
    for value in topological_sort(values):
        intervals[value] = _compute_interval(value, [intervals[operand] for operand in value.inputs])
    return {value: _classify_interval(intervals[value]) if value.dtype in FLOAT_DTYPES else "value" for value in values}


def _classify_interval(interval: Interval) -> ScoreType:
    if interval.low >= -_ROUNDING_TOLERANCE and interval.high <= 1 + _ROUNDING_TOLERANCE:
        return "probability"
    return "logit" if interval.low < 0 < interval.high else "value"


def _compute_interval(value: Value, operands: list[Interval]) -> Interval:
    """Return bounds on the elements of `value`, given the bounds of its inputs."""
    op = value.attrs["function"] if value.op == "map" else value.op
    if op in _FIXED_INTERVALS:
        return _FIXED_INTERVALS[op]
    if value.attrs.get("is_identity"):
        return operands[0]
    if value.dtype == "bool":
        return _UNIT_INTERVAL
    if op in _SELECTING_OPS or op == "cast" or (op == "reduce" and value.attrs["reducer"] in ("max", "min")):
        return _enclose_numbers(bound for operand in operands for bound in operand)
    match op, operands:
        case "constant", _ if value.size == 1 and value.dtype != "string":
            return _enclose_numbers([float(value.attrs["array"].item())])
        case "clip", [x]:
            return _enclose_numbers(min(max(bound, value.attrs["low"]), value.attrs["high"]) for bound in x)
        case "where", [_, x, y]:
            return _enclose_numbers([*x, *y])
        case "gather", [x, _]:
            return x
        case "reduce", [x] if value.attrs["reducer"] == "sum" and value.size:
            return _enclose_numbers(bound * (value.inputs[0].size // value.size) for bound in x)
        case "negative", [x]:
            return Interval(-x.high, -x.low)
        case "add", [x, y]:
            return _enclose_numbers([x.low + y.low, x.high + y.high])
        case "subtract", [x, y]:
            return _enclose_numbers([x.low - y.high, x.high - y.low])
        case "multiply", [x, y]:
            return _enclose_numbers(left * right if left and right else 0 for left in x for right in y)
        case "divide", [x, y] if y.low > 0:
            return _enclose_numbers(left / right for left in x for right in y)
    return _UNBOUNDED


def _enclose_numbers(numbers: Iterable[float]) -> Interval:
    numbers = list(numbers)
    return _UNBOUNDED if any(map(math.isnan, numbers)) else Interval(min(numbers), max(numbers))


def read_unbounded_score_type(
    spec: ModelSpec, output_names: list[str], output_index: int, *, has_two_labels: bool
) -> ScoreType:
    """Return the score type of an output of either sign: a logit, unless the loss that trained it says otherwise."""
    try:
        losses = expand_per_output(get_compile_settings(spec).get("loss") or None, output_names, "loss")
        loss = read_loss(losses[output_index], spec)
    except InputError:  # a custom loss does not prevent predictions
        return "logit"
    if loss is None or loss.config.get("from_logits") or loss.class_name in _SIGN_LOSSES:
        return "logit"
    # Keras's accuracy compares such an output with 0.5.
    is_classifier = LOSSES[loss.class_name].target_type == "binary" or (has_two_labels and len(output_names) == 1)
    return "probability" if is_classifier else "value"
