"""Rewrites of the op sequences that TensorFlow traces for one Keras function, so that they reach the same kernels.

Each applies to the result of one node. None depends on the batch size, since most of them change the rounding.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

from layerserve import graph as g
from layerserve.graph import Value
from layerserve.layers.activations import apply_over_axes

_MAX_EXPRESSION_DEPTH = 3


class _Product(NamedTuple):
    coefficient: float
    factors: list[Value]


def simplify_value(y: Value) -> Value:
    """Return `y`, or an equivalent value that runs faster."""
    if y.is_constant:
        return y
    if y.op in ("slice", "transpose"):
        return merge_views(y)
    if y.dtype == "float32":
        for try_rewrite in _REWRITES.get(y.attrs.get("function", y.op), ()):
            if (replacement := try_rewrite(y)) is not None and replacement.shape == y.shape:
                return replacement
    return y


def merge_views(y: Value) -> Value:
    """Return a slice or a transpose of a slice as one slice of a transpose, so that opposite ones cancel."""
    if y.op not in ("slice", "transpose") or y.inputs[0].op != "slice":
        return y
    (source,) = y.inputs[0].inputs
    ranges = y.inputs[0].attrs["ranges"]
    if y.op == "transpose":
        return g.strided_slice(g.transpose(source, y.attrs["order"]), [ranges[axis] for axis in y.attrs["order"]])
    merged_ranges = [
        outer[inner.start :: inner.step][: len(inner)] for outer, inner in zip(ranges, y.attrs["ranges"], strict=True)
    ]
    return g.strided_slice(source, merged_ranges)


def _get_operands(x: Value, function: str) -> Sequence[Value]:
    return x.inputs if x.attrs.get("function") == function else ()


def _get_scalar(x: Value) -> float | None:
    return float(x.attrs["array"].item()) if x.op == "constant" and x.size == 1 and x.dtype != "string" else None


def _is_close(actual: float | None, expected: float) -> bool:
    return actual is not None and math.isclose(actual, expected, rel_tol=3e-7)


def _split_product(x: Value, depth: int = _MAX_EXPRESSION_DEPTH) -> _Product:
    """Return `x` as a number times tensors."""
    if (scalar := _get_scalar(x)) is not None:
        return _Product(scalar, [])
    if depth:
        match x.attrs.get("function"), x.inputs:
            case "multiply", operands:
                left, right = (_split_product(operand, depth - 1) for operand in operands)
                return _Product(left.coefficient * right.coefficient, left.factors + right.factors)
            case "negative", [operand]:
                coefficient, factors = _split_product(operand, depth - 1)
                return _Product(-coefficient, factors)
            case "divide", [operand, divisor] if scalar := _get_scalar(divisor):
                coefficient, factors = _split_product(operand, depth - 1)
                return _Product(coefficient / scalar, factors)
    return _Product(1.0, [x])


def _try_remove_factor(product: Value, x: Value, depth: int = _MAX_EXPRESSION_DEPTH) -> _Product | None:
    """Return `product` divided by `x`, or None if `x` is not one of its factors."""
    for expansion_depth in range(depth + 1):  # `x` may itself be a product
        coefficient, factors = _split_product(product, expansion_depth)
        if x in factors:
            factors.remove(x)
            parts = [_split_product(factor) for factor in factors]
            coefficient *= math.prod(part.coefficient for part in parts)
            return _Product(coefficient, [factor for part in parts for factor in part.factors])
    return None


def _try_drop_unit_factor(y: Value) -> Value | None:
    return next((x for x, other in (y.inputs, y.inputs[::-1]) if _get_scalar(other) == 1), None)


def _try_create_clip(y: Value) -> Value | None:
    for x, other in (y.inputs, y.inputs[::-1]):
        if (bound := _get_scalar(other)) is not None and not math.isnan(bound):
            low, high = (bound, math.inf) if y.attrs["function"] == "maximum" else (-math.inf, bound)
            if x.op == "clip" and max(low, x.attrs["low"]) <= min(high, x.attrs["high"]):
                return g.clip(x.inputs[0], max(low, x.attrs["low"]), min(high, x.attrs["high"]))
            return g.clip(x, low, high)
    return None


def _try_create_gelu(y: Value) -> Value | None:
    """Match x / 2 * (1 + erf(x / sqrt(2))), the same with erfc, and the approximation x / 2 * (1 + tanh(u))."""
    for gate in _split_product(y, 2).factors:
        sign = {"add": 1, "subtract": -1}.get(gate.attrs.get("function", ""))
        if sign is None:
            continue
        one, function = gate.inputs[::-1] if sign == 1 and _get_scalar(gate.inputs[1]) == 1 else gate.inputs
        if _get_scalar(one) != 1 or function.attrs.get("function") not in ("erf", "tanh"):
            continue
        for depth in (1, 2):
            coefficient, factors = _split_product(y, depth)
            if coefficient != 0.5 or len(factors) != 2 or gate not in factors:
                continue
            x = factors[factors[0] is gate]
            if function.attrs["function"] == "tanh":
                scale, terms = _split_product(function.inputs[0], 1)
                return x * g.sigmoid(math.prod(terms[1:], start=terms[0]) * (2 * sign * scale)) if terms else None
            ratio = _try_remove_factor(function.inputs[0], x)
            if ratio and not ratio.factors and _is_close(sign * ratio.coefficient, math.sqrt(0.5)):
                return g.gelu(x)
    return None


def _match_mean(mean: Value) -> tuple[Value, tuple[int, ...]] | None:
    """Return the operand and the axes of a mean that keeps its axes."""
    match _get_operands(mean, "divide"):
        case [total, count] if total.attrs.get("reducer") == "sum" and total.op == "reduce" and total.size:
            if _get_scalar(count) == total.inputs[0].size // total.size:
                return total.inputs[0], total.attrs["axes"]
    return None


def _match_square(x: Value) -> Value | None:
    operands = _get_operands(x, "multiply")
    return operands[0] if operands and operands[0] is operands[1] else None


def _match_centered(x: Value) -> tuple[Value, tuple[int, ...]] | None:
    """Return the operand and the axes if `x` is a tensor minus its mean."""
    operands = _get_operands(x, "subtract")
    mean = _match_mean(operands[1]) if operands else None
    return mean if mean and mean[0] is operands[0] else None


def _match_variance(variance: Value) -> tuple[Value, tuple[int, ...]] | None:
    """Return the operand and the axes of mean(d * d), for a centered d, or of mean(d * d) - mean(d) ** 2 for any d."""
    if variance.op == "clip" and variance.attrs == {"low": 0, "high": math.inf}:
        variance = variance.inputs[0]
    second_moment, *correction = _get_operands(variance, "subtract") or [variance]
    if (mean := _match_mean(second_moment)) is None or (x := _match_square(mean[0])) is None:
        return None
    axes = mean[1]
    centered = _match_centered(x)
    if centered is not None and centered[1] != axes:
        centered = None
    if not correction:
        return centered
    first_moment = _match_square(correction[0])
    return (centered or (x, axes)) if first_moment is not None and _match_mean(first_moment) == (x, axes) else None


def _match_stddev(stddev: Value) -> tuple[Value, tuple[int, ...], float] | None:
    """Return the operand, the axes and epsilon of sqrt(variance + epsilon)."""
    terms = _get_operands(stddev.inputs[0], "add") if _get_operands(stddev, "sqrt") else ()
    if terms and (epsilon := _get_scalar(terms[1])) is not None and (match := _match_variance(terms[0])):
        return None if 0 in match[1] else (*match, epsilon)
    return None


def _match_inverse_stddev(factor: Value) -> tuple[Value, tuple[int, ...], float] | None:
    operands = _get_operands(factor, "divide")
    return _match_stddev(operands[1]) if operands and _get_scalar(operands[0]) == 1 else None


def _build_layer_norm(x: Value, axes: Sequence[int], epsilon: float, scales: Sequence[Value] = ()) -> Value:
    if list(axes) == [x.rank - 1]:
        return math.prod(scales, start=g.layer_norm(x, epsilon))
    return math.prod(scales, start=apply_over_axes(x, axes, lambda merged: g.layer_norm(merged, epsilon)))


def _try_create_centered_layer_norm(y: Value) -> Value | None:
    """Match (x - mean) / stddev, and (x - mean) * (1 / stddev) * scales."""
    if y.attrs["function"] == "divide":
        match = _match_stddev(y.inputs[1])
        return _build_layer_norm(*match) if match and _match_centered(y.inputs[0]) == match[:2] else None
    coefficient, factors = _split_product(y, 2)
    for inverse in factors if coefficient == 1 else ():
        if match := _match_inverse_stddev(inverse):
            for centered in factors:
                if _match_centered(centered) == match[:2]:
                    factors.remove(inverse)
                    factors.remove(centered)
                    return _build_layer_norm(*match, factors)
    return None


def _try_create_expanded_layer_norm(y: Value) -> Value | None:
    """Match x * k + (offset - mean * k), in which k is (1 / stddev) * scales, as in tf.nn.batch_normalization."""
    scaled, shift = y.inputs
    match _get_operands(scaled, "multiply"):
        case [x, multiplier]:
            coefficient, scales = _split_product(multiplier, 1)
        case _:
            return None
    match = _match_inverse_stddev(scales[0]) if scales and coefficient == 1 else None
    if match is None or match[0] is not x:
        return None
    candidates: list[tuple[Value, int, Value | None]] = [(shift, -1, None)]
    if operands := _get_operands(shift, "subtract"):
        candidates = [(operands[1], 1, operands[0])]
    elif operands := _get_operands(shift, "add"):
        candidates = [(operands[0], -1, operands[1]), (operands[1], -1, operands[0])]
    for term, sign, offset in candidates:
        for mean, other in (operands, operands[::-1]) if (operands := _get_operands(term, "multiply")) else ():
            is_negated = bool(_get_operands(mean, "negative"))
            mean = mean.inputs[0] if is_negated else mean
            if other is multiplier and is_negated == (sign < 0) and _match_mean(mean) == match[:2]:
                normalized = _build_layer_norm(*match, scales[1:])
                return normalized if offset is None else normalized + offset
    return None


def _try_move_bias(y: Value) -> Value | None:
    """Rewrite (a @ b + c) + bias as (a @ b + bias) + c. In an RNN, the first sum is then hoisted out of the loop."""
    total, bias = y.inputs
    match _get_operands(total, "add"):
        case [product, other] if product.op == "matmul" and bias.is_constant and not other.is_constant:
            return (product + bias) + other if bias.shape == product.shape[-1:] else None
    return None


def _try_move_score_scale(y: Value) -> Value | None:
    """Rewrite (queries @ keys) * scale as (queries * scale) @ keys, so that the scale is folded into the projection."""
    coefficient, factors = _split_product(y, 1)
    if len(factors) != 1 or not math.isfinite(coefficient) or not 0 < abs(coefficient) < 1:
        return None
    product = _strip_layout_ops(factors[0])
    if product.op != "matmul" or any(operand.is_constant for operand in product.inputs):
        return None
    queries, keys = product.inputs
    projection = _strip_layout_ops(queries)
    scaled_queries = _replace_source(queries, projection, projection * coefficient)
    return _replace_source(factors[0], product, product.replace_inputs([scaled_queries, keys]))


def _strip_layout_ops(x: Value) -> Value:
    for _ in range(2 * _MAX_EXPRESSION_DEPTH):
        x = x.inputs[0] if x.op in ("reshape", "transpose") else x
    return x


def _replace_source(view: Value, source: Value, replacement: Value) -> Value:
    return (
        replacement if view is source else view.replace_inputs([_replace_source(view.inputs[0], source, replacement)])
    )


def _try_restore_row_axes(y: Value) -> Value | None:
    """Remove the reshapes with which tf.tensordot merges the leading axes, so that an embedding can be folded."""
    product = y.inputs[0]
    if product.op != "matmul" or product.inputs[0].op != "reshape" or product.inputs[1].rank != 2:
        return None
    source = product.inputs[0].inputs[0]
    if source.rank < 2 or source.shape[:-1] != y.shape[:-1] or source.shape[-1] != product.inputs[1].shape[0]:
        return None
    with g.name_scope(product.layer_name):
        return source @ product.inputs[1]


_REWRITES = {
    "add": (_try_create_expanded_layer_norm, _try_move_bias),
    "divide": (_try_create_centered_layer_norm, _try_move_score_scale),
    "maximum": (_try_create_clip,),
    "minimum": (_try_create_clip,),
    "multiply": (_try_drop_unit_factor, _try_create_gelu, _try_create_centered_layer_norm, _try_move_score_scale),
    "reshape": (_try_restore_row_axes,),
}
