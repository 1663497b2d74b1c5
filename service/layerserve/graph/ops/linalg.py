"""Matrix multiplication and einsum."""

import math
from collections import Counter

from layerserve.errors import ShapeError
from layerserve.graph.ops.elementwise import broadcast_shapes, cast
from layerserve.graph.ops.reductions import reduce_sum
from layerserve.graph.ops.shape import broadcast, reshape, transpose
from layerserve.graph.value import Operand, Value


def matmul(left: Operand, right: Operand) -> Value:
    """Multiply [..., m, k] by [..., k, n], in float32; the same as `left @ right`. Leading axes broadcast."""
    left = cast(left, "float32")
    right = cast(right, "float32")
    if left.rank < 2 or right.rank < 2 or left.shape[-1] != right.shape[-2]:
        raise ShapeError(f"cannot multiply matrices of shapes {list(left.shape)} and {list(right.shape)}")
    shape = (*broadcast_shapes(left.shape[:-2], right.shape[:-2]), left.shape[-2], right.shape[-1])
    return Value("matmul", (left, right), shape, "float32")


def einsum(equation: str, *operands: Operand) -> Value:
    """Compute `np.einsum` in float32, contracting from left to right. No operand may repeat a subscript."""
    values = [cast(operand, "float32") for operand in operands]
    input_subscripts, output_subscripts = _parse_equation(equation, [value.rank for value in values])
    x = values[0]
    subscripts = input_subscripts[0]
    for index in range(1, len(values)):
        required_subscripts = set(output_subscripts).union(*input_subscripts[index + 1 :])
        x, subscripts = _contract_pair(x, subscripts, values[index], input_subscripts[index], required_subscripts)
    x, subscripts = _sum_unused_axes(x, subscripts, set(output_subscripts))
    return _reorder_axes(x, subscripts, output_subscripts)


def _parse_equation(equation: str, ranks: list[int]) -> tuple[list[str], str]:
    """Return the subscripts of each operand and of the result. An ellipsis expands to generated subscripts."""
    input_text, arrow, output = equation.replace(" ", "").partition("->")
    inputs = input_text.split(",")
    error = ShapeError(f"einsum equation {equation!r} is invalid for operands of ranks {ranks}")
    if len(inputs) != len(ranks):
        raise error
    ellipsis_ranks = [max(rank - len(term.replace("...", "")), 0) for term, rank in zip(inputs, ranks, strict=True)]
    generated = "".join(chr(0x100 + axis) for axis in range(max(ellipsis_ranks)))
    if not arrow:
        counts = Counter(input_text)
        output = "..." + "".join(sorted(letter for letter in counts if letter.isalpha() and counts[letter] == 1))
    inputs = [
        term.replace("...", generated[len(generated) - rank :])
        for term, rank in zip(inputs, ellipsis_ranks, strict=True)
    ]
    output = output.replace("...", generated)
    has_repeats = any(len(set(term)) < len(term) for term in (*inputs, output))
    if has_repeats or list(map(len, inputs)) != ranks or not set(output) <= set("".join(inputs)):
        raise error
    return inputs, output


def _reorder_axes(x: Value, subscripts: str, new_subscripts: str) -> Value:
    return transpose(x, [subscripts.index(letter) for letter in new_subscripts])


def _sum_unused_axes(x: Value, subscripts: str, required_subscripts: set[str]) -> tuple[Value, str]:
    unused_axes = [axis for axis, letter in enumerate(subscripts) if letter not in required_subscripts]
    return reduce_sum(x, unused_axes), "".join(letter for letter in subscripts if letter in required_subscripts)


def _contract_pair(
    left: Value, left_subscripts: str, right: Value, right_subscripts: str, required_subscripts: set[str]
) -> tuple[Value, str]:
    """Contract two operands with one matmul, and return the result and its subscripts."""
    left, left_subscripts = _sum_unused_axes(left, left_subscripts, required_subscripts | set(right_subscripts))
    right, right_subscripts = _sum_unused_axes(right, right_subscripts, required_subscripts | set(left_subscripts))
    sizes = dict(zip(left_subscripts, left.shape, strict=True))
    for letter, size in zip(right_subscripts, right.shape, strict=True):
        (sizes[letter],) = broadcast_shapes((sizes.get(letter, 1),), (size,))
    common = [letter for letter in left_subscripts if letter in right_subscripts]
    batch = "".join(letter for letter in common if letter in required_subscripts)
    contracted = "".join(letter for letter in common if letter not in required_subscripts)
    rows = "".join(letter for letter in left_subscripts if letter not in right_subscripts)
    columns = "".join(letter for letter in right_subscripts if letter not in left_subscripts)

    def merge_axis_groups(x: Value, subscripts: str, *groups: str) -> Value:
        x = _reorder_axes(broadcast(x, [sizes[letter] for letter in subscripts]), subscripts, "".join(groups))
        return reshape(x, [math.prod(sizes[letter] for letter in group) for group in groups])

    # If the right operand is one matrix, the row axes are not merged, so the batch axis remains a separate axis.
    row_groups = [rows] if batch or not rows else list(rows)
    product = matmul(
        merge_axis_groups(left, left_subscripts, *batch, *row_groups, contracted),
        merge_axis_groups(right, right_subscripts, *batch, contracted, columns),
    )
    subscripts = batch + rows + columns
    return reshape(product, [sizes[letter] for letter in subscripts]), subscripts
