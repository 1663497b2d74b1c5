"""Python's operators: op nodes for tensors, and bounded arithmetic for numbers, arrays and sequences."""

import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from layerserve.graph import Value
from layerserve.layers.framework_ops.static import MAX_STATIC_SIZE, evaluate_static
from layerserve.layers.lambdas.nodes import NodeBuilder
from layerserve.utils.nest import flatten_structure

MAX_INTEGER = 2**64
# The Python function and the keras.ops class of each operator.
_OPERATORS: dict[str, tuple[Callable[..., Any], str]] = {
    "+": (operator.add, "Add"),
    "-": (operator.sub, "Subtract"),
    "*": (operator.mul, "Multiply"),
    "/": (operator.truediv, "TrueDivide"),
    "//": (operator.floordiv, "FloorDivide"),
    "%": (operator.mod, "Mod"),
    "**": (operator.pow, "Power"),
    "@": (operator.matmul, "Matmul"),
    "&": (operator.and_, "BitwiseAnd"),
    "|": (operator.or_, "BitwiseOr"),
    "^": (operator.xor, "BitwiseXor"),
    "~": (operator.invert, "BitwiseNot"),
    "<<": (operator.lshift, "LeftShift"),
    ">>": (operator.rshift, "RightShift"),
    "<": (operator.lt, "Less"),
    "<=": (operator.le, "LessEqual"),
    "==": (operator.eq, "Equal"),
    "!=": (operator.ne, "NotEqual"),
    ">": (operator.gt, "Greater"),
    ">=": (operator.ge, "GreaterEqual"),
    "negative": (operator.neg, "Negative"),
}


def has_tensor(structure: Any) -> bool:
    return any(isinstance(leaf, Value) for leaf in flatten_structure(structure))


def check_static_size(*operands: Any) -> None:
    """Reject operands whose broadcast, which NumPy would allocate, is larger than any of them and than the limit."""
    size = math.prod(np.broadcast_shapes(*map(np.shape, operands)))
    if size > max([MAX_STATIC_SIZE, *map(np.size, operands)]):
        raise NotImplementedError(f"computing a constant of more than {MAX_STATIC_SIZE:,} elements")


def apply_operator(builder: NodeBuilder, symbol: str, *operands: Any) -> Any:
    if symbol == "[]":
        return _get_item(builder, *operands)
    if symbol not in _OPERATORS:  # an augmented assignment, which would also change the aliases of a mutable object
        if isinstance(operands[0], list | np.ndarray):
            raise NotImplementedError(f"the operator {symbol} on a list or an array")
        symbol = symbol.removesuffix("=")
    function, class_name = _OPERATORS[symbol]
    if any(isinstance(x, Value) for x in operands):
        if symbol in ("==", "!=") and builder.origin["tensorflow_version"] != 2:
            raise NotImplementedError(f"the operator {symbol}, which compares tensors by identity in TensorFlow 1,")
        boolean_count = sum(isinstance(x, Value) and x.dtype == "bool" for x in operands)
        if symbol == "*" and boolean_count == 1 and builder.origin["tensorflow_version"] == 2:
            raise NotImplementedError("the operator * on a boolean tensor and a number, which depends on the backend,")
        if all(x.dtype == "bool" for x in operands if isinstance(x, Value)):
            class_name = class_name.replace("Bitwise", "Logical")
        return builder.add_node(f"keras.ops.{class_name}", {}, *operands)
    match symbol, operands:
        case "+", (list() | tuple() as first, list() | tuple() as second):
            return type(first)([*first, *second])  # JSON does not distinguish a saved tuple from a list
        case "*", (list() | tuple() as items, int(count)) | (int(count), list() | tuple() as items):
            builder.count_values(len(items) * max(count, 0))
            return items * count
    # Keras 2 saves an array as a list, so any other operator on a list was applied to an array.
    operands = tuple(np.array(x) if isinstance(x, list) and not has_tensor(x) else x for x in operands)
    if not all(isinstance(x, int | float | np.ndarray) and np.asarray(x).dtype.kind in "biuf" for x in operands):
        raise TypeError(f"expected numbers or tensors, got {' and '.join(type(x).__name__ for x in operands)}")
    if symbol == "@":
        return builder.add_node("keras.ops.Matmul", {}, *operands)
    check_static_size(*operands)
    if symbol in ("**", "<<") and all(isinstance(x, int) for x in operands) and operands[1] > MAX_INTEGER.bit_length():
        raise OverflowError("the result exceeds 64 bits")
    with np.errstate(all="ignore"):
        return function(*operands)


def _get_item(builder: NodeBuilder, container: Any, key: Any) -> Any:
    if not isinstance(container, Value | np.ndarray):
        return container[evaluate_static(key)]
    items = key if isinstance(key, tuple) else (key,)
    if any(isinstance(item, bool | list | tuple) or getattr(item, "shape", ()) for item in items):
        raise NotImplementedError("indexing with a list, an array or a tensor")
    if isinstance(container, np.ndarray):
        return container[evaluate_static(items)]
    return builder.add_node("keras.ops.GetItem", {}, container, items)
