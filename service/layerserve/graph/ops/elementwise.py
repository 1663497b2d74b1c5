"""Elementwise ops. Operands are broadcast, and the function names and semantics are NumPy's."""

from typing import NamedTuple

import numpy as np

from layerserve.errors import ShapeError
from layerserve.graph.ops.sources import constant, convert_to_value
from layerserve.graph.value import Operand, Shape, Value
from layerserve.spec import FLOAT_DTYPES, DType

_PROMOTION_ORDER: list[DType] = ["bool", "int32", "int64", "float32", "float64"]
_TEXT_FUNCTIONS = ("equal", "not_equal", "where")


class ElementwiseSignature(NamedTuple):
    arity: int
    min_dtype: DType  # operands of a narrower dtype are cast to this one
    returns_bool: bool = False


def _define_functions(
    names: str, arity: int, min_dtype: DType, returns_bool: bool = False
) -> dict[str, ElementwiseSignature]:
    return dict.fromkeys(names.split(), ElementwiseSignature(arity, min_dtype, returns_bool))


ELEMENTWISE_FUNCTIONS: dict[str, ElementwiseSignature] = {
    **_define_functions("exp expm1 log log1p sqrt tanh sigmoid softplus erf gelu silu", 1, "float32"),
    **_define_functions("sin cos tan arcsin arccos arctan sinh cosh arcsinh arccosh arctanh", 1, "float32"),
    **_define_functions("floor ceil rint trunc", 1, "float32"),
    **_define_functions("negative abs sign", 1, "int32"),
    **_define_functions("add subtract multiply maximum minimum floor_divide mod", 2, "int32"),
    **_define_functions("bitwise_and bitwise_or bitwise_xor left_shift right_shift", 2, "int32"),
    **_define_functions("divide power arctan2", 2, "float32"),
    **_define_functions("less less_equal equal not_equal", 2, "bool", returns_bool=True),
    **_define_functions("logical_and logical_or", 2, "bool", returns_bool=True),
    **_define_functions("logical_not", 1, "bool", returns_bool=True),
}


def broadcast_shapes(*shapes: Shape) -> Shape:
    """Return the shape that `shapes` broadcast to, as `np.broadcast_shapes` does."""
    non_scalar_shapes = {shape for shape in shapes if shape}
    if len(non_scalar_shapes) < 2:
        return non_scalar_shapes.pop() if non_scalar_shapes else ()
    try:
        return np.broadcast_shapes(*shapes)
    except ValueError:
        raise ShapeError(f"shapes {' and '.join(str(list(shape)) for shape in shapes)} do not broadcast") from None


def _create_map(function: str, operands: list[Value], dtype: DType) -> Value:
    if any(operand.dtype == "string" for operand in operands) and not (
        function in _TEXT_FUNCTIONS and operands[-1].dtype == operands[-2].dtype
    ):
        raise ShapeError(f"{function}: expected numbers, got text")
    return Value("map", operands, broadcast_shapes(*(x.shape for x in operands)), dtype, function=function)


def cast(x: Operand, dtype: DType) -> Value:
    """Convert `x` to `dtype`. Floats are truncated to integers, and every nonzero number is true."""
    if not isinstance(x, Value):
        return constant(x, dtype)
    if x.dtype == dtype:
        return x
    if x.dtype == "float64" and x.attrs.get("function") == "cast" and x.inputs[0].dtype == dtype == "float32":
        return x.inputs[0]
    if dtype == "string":
        raise ShapeError(f"expected text, got {x.dtype}")
    if dtype == "bool":
        return _create_map("not_equal", [x, constant(0, x.dtype)], dtype)
    return _create_map("cast", [x], dtype)


def cast_to_float(x: Value) -> Value:
    """Return `x` if it is float64, and otherwise convert it to float32."""
    return x if x.dtype == "float64" else cast(x, "float32")


def _infer_operand_dtype(x: Operand) -> DType:
    if type(x) is int and -(2**31) <= x < 2**31:
        return "int32"
    return "float32" if isinstance(x, float) else convert_to_value(x).dtype


def promote_types(*operands: Operand, min_dtype: DType = "bool") -> list[Value]:
    """Cast `operands` to the widest of their dtypes and `min_dtype`, in the order bool, int32, int64, float32, float64.

    A Python integer counts as int32 if it is in range, and a Python or NumPy float as float32. If an operand is a
    string, none is cast.
    """
    if all([type(x) is Value and x.dtype == "float32" for x in operands]):  # noqa: C419 - a list is faster here
        return list(operands)  # type: ignore[arg-type]
    dtypes = [min_dtype, *map(_infer_operand_dtype, operands)]
    if "string" in dtypes:
        return [convert_to_value(x) for x in operands]
    dtype = max(dtypes, key=_PROMOTION_ORDER.index)
    return [cast(x, dtype) for x in operands]


def elementwise(function: str, *operands: Operand) -> Value:
    """Apply the function named `function`, a key of ELEMENTWISE_FUNCTIONS such as "cos" or "floor_divide"."""
    signature = ELEMENTWISE_FUNCTIONS[function]
    if len(operands) != signature.arity:
        raise ShapeError(f"{function}: expected {signature.arity} operands, got {len(operands)}")
    if function.startswith("logical_"):
        return _create_map(function, [cast(x, "bool") for x in operands], "bool")
    values = promote_types(*operands, min_dtype=signature.min_dtype)
    if function.startswith("bitwise_") or function.endswith("_shift"):
        if values[0].dtype in FLOAT_DTYPES:
            raise ShapeError(f"{function}: expected integers, got {values[0].dtype}")
    elif values[0].dtype == "float64" and not hasattr(np, function):  # only a kernel implements it
        values = [cast(x, "float32") for x in values]
    elif function == "power" and values[1].op == "constant" and not values[1].shape:
        base = values[0]
        exponent = float(values[1].attrs["array"])
        if exponent == 2:
            return base * base
        if exponent == 3:
            return base * base * base
    return _create_map(function, values, "bool" if signature.returns_bool else values[0].dtype)


def where(condition: Operand, if_true: Operand, if_false: Operand) -> Value:
    """Return `if_true` where `condition` is true or nonzero, and `if_false` elsewhere."""
    branches = promote_types(if_true, if_false)
    return _create_map("where", [cast(condition, "bool"), *branches], branches[0].dtype)


def clip(x: Value, low: float = -np.inf, high: float = np.inf) -> Value:
    """Limit `x` to the constant bounds [low, high], as a float. NaN stays NaN. The gradient is zero at the bounds."""
    x = cast_to_float(x)
    return Value("clip", (x,), x.shape, x.dtype, low=float(low), high=float(high))


def relu(x: Value) -> Value:
    """Return max(x, 0), as a float. The gradient is zero at 0."""
    return clip(x, low=0.0)


def stop_gradient(x: Value) -> Value:
    """Return `x`, with no gradient flowing back through the result."""
    return Value("stop_gradient", (x,), x.shape, x.dtype)


def absolute(x: Operand) -> Value:
    """Return the absolute value of `x`."""
    return elementwise("abs", x)


def sign(x: Operand) -> Value:
    """Return -1, 0 or 1, according to the sign of `x`."""
    return elementwise("sign", x)


def floor(x: Operand) -> Value:
    """Round `x` down, as a float."""
    return elementwise("floor", x)


def sqrt(x: Operand) -> Value:
    """Return the square root of `x`."""
    return elementwise("sqrt", x)


def exp(x: Operand) -> Value:
    """Return e to the power of `x`."""
    return elementwise("exp", x)


def expm1(x: Operand) -> Value:
    """Return exp(x) - 1, accurately for small `x`."""
    return elementwise("expm1", x)


def log(x: Operand) -> Value:
    """Return the natural logarithm of `x`."""
    return elementwise("log", x)


def log1p(x: Operand) -> Value:
    """Return log(1 + x), accurately for small `x`."""
    return elementwise("log1p", x)


def erf(x: Operand) -> Value:
    """Return the error function of `x`."""
    return elementwise("erf", x)


def tanh(x: Operand) -> Value:
    """Return the hyperbolic tangent of `x`."""
    return elementwise("tanh", x)


def sigmoid(x: Operand) -> Value:
    """Return 1 / (1 + exp(-x))."""
    return elementwise("sigmoid", x)


def softplus(x: Operand) -> Value:
    """Return log(1 + exp(x))."""
    return elementwise("softplus", x)


def silu(x: Operand) -> Value:
    """Return x * sigmoid(x), also called swish."""
    return elementwise("silu", x)


def gelu(x: Operand) -> Value:
    """Return the exact GELU, x * (1 + erf(x / sqrt(2))) / 2."""
    return elementwise("gelu", x)


def maximum(x: Operand, y: Operand) -> Value:
    """Return the larger of `x` and `y`. In a tie, the gradient goes to `x`."""
    return elementwise("maximum", x, y)


def minimum(x: Operand, y: Operand) -> Value:
    """Return the smaller of `x` and `y`. In a tie, the gradient goes to `x`."""
    return elementwise("minimum", x, y)


def equal(x: Operand, y: Operand) -> Value:
    """Return a boolean value that is true where `x` equals `y`."""
    return elementwise("equal", x, y)


def not_equal(x: Operand, y: Operand) -> Value:
    """Return a boolean value that is true where `x` differs from `y`."""
    return elementwise("not_equal", x, y)
