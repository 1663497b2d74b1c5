"""The gradient rules of the elementwise functions.

A rule takes the gradient `dy` of the result, the result `y` and the operands, and returns one gradient per operand,
still in the result's shape. Rules read `y` instead of the operands where possible: an activation's operand then need
not be stored, and the activation can still be fused into the GEMM before it.
"""

import math
from collections.abc import Callable, Sequence

from layerserve import graph as g
from layerserve.graph import Value

# Piecewise constant, or not defined on floats.
NON_DIFFERENTIABLE_FUNCTIONS = frozenset(
    {"floor", "ceil", "rint", "trunc", "sign", "floor_divide"}
    | {"bitwise_and", "bitwise_or", "bitwise_xor", "left_shift", "right_shift"}
    | {name for name, signature in g.ELEMENTWISE_FUNCTIONS.items() if signature.returns_bool}
)


def _differentiate_gelu(dy: Value, y: Value, x: Value) -> list[Value]:
    normal_cdf = g.erf(x * math.sqrt(0.5)) * 0.5 + 0.5
    return [dy * (normal_cdf + x * g.exp(x * x * -0.5) * (1 / math.sqrt(2 * math.pi)))]


def _differentiate_silu(dy: Value, y: Value, x: Value) -> list[Value]:
    gate = g.sigmoid(x)
    return [dy * (gate + y * (1.0 - gate))]


def _differentiate_power(dy: Value, y: Value, base: Value, exponent: Value) -> list[Value]:
    base_derivative = g.where(g.equal(exponent, 0.0), 0.0, exponent * base ** (exponent - 1.0))
    return [dy * base_derivative, dy * y * g.log(g.where(base > 0.0, base, 1.0))]


def _differentiate_arctan2(dy: Value, y: Value, a: Value, b: Value) -> list[Value]:
    scaled = dy / (a * a + b * b)
    return [scaled * b, -scaled * a]


def _double_gradient(dy: Value) -> Value:
    """Return 2 * dy. A square is usually summed, as in a variance, so `dy` is often a broadcast of few elements."""
    return g.broadcast(dy.inputs[0] * 2.0, dy.shape) if dy.op == "broadcast" else dy * 2.0


def _route_gradient(condition: Value, dy: Value) -> list[Value]:
    return [g.where(condition, dy, 0.0), g.where(condition, 0.0, dy)]


ELEMENTWISE_GRADIENT_RULES: dict[str, Callable[..., Sequence[Value | None]]] = {
    "exp": lambda dy, y, x: [dy * y],
    "expm1": lambda dy, y, x: [dy * (y + 1.0)],
    "log": lambda dy, y, x: [dy / x],
    "log1p": lambda dy, y, x: [dy / (x + 1.0)],
    "sqrt": lambda dy, y, x: [dy * 0.5 / y],
    "tanh": lambda dy, y, x: [dy * (1.0 - y * y)],
    "sigmoid": lambda dy, y, x: [dy * (y * (1.0 - y))],
    "softplus": lambda dy, y, x: [dy * g.sigmoid(x)],
    "erf": lambda dy, y, x: [dy * g.exp(-(x * x)) * (2 / math.sqrt(math.pi))],
    "gelu": _differentiate_gelu,
    "silu": _differentiate_silu,
    "sin": lambda dy, y, x: [dy * g.elementwise("cos", x)],
    "cos": lambda dy, y, x: [-dy * g.elementwise("sin", x)],
    "tan": lambda dy, y, x: [dy * (1.0 + y * y)],
    "arcsin": lambda dy, y, x: [dy / g.sqrt(1.0 - x * x)],
    "arccos": lambda dy, y, x: [-dy / g.sqrt(1.0 - x * x)],
    "arctan": lambda dy, y, x: [dy / (1.0 + x * x)],
    "sinh": lambda dy, y, x: [dy * g.elementwise("cosh", x)],
    "cosh": lambda dy, y, x: [dy * g.elementwise("sinh", x)],
    "arcsinh": lambda dy, y, x: [dy / g.sqrt(x * x + 1.0)],
    "arccosh": lambda dy, y, x: [dy / g.sqrt(x * x - 1.0)],
    "arctanh": lambda dy, y, x: [dy / (1.0 - x * x)],
    "cast": lambda dy, y, x: [g.cast(dy, x.dtype)],
    "negative": lambda dy, y, x: [-dy],
    "abs": lambda dy, y, x: [dy * g.sign(x)],
    "add": lambda dy, y, a, b: [dy, dy],
    "subtract": lambda dy, y, a, b: [dy, -dy],
    "multiply": lambda dy, y, a, b: [_double_gradient(dy) * b, None] if a is b else [dy * b, dy * a],
    "divide": lambda dy, y, a, b: [dy / b, -dy * y / b],
    "mod": lambda dy, y, a, b: [dy, -dy * g.elementwise("floor_divide", a, b)],
    "power": _differentiate_power,
    "arctan2": _differentiate_arctan2,
    # In a tie, the gradient goes to the first operand, as in TensorFlow and tfjs.
    "maximum": lambda dy, y, a, b: _route_gradient(a >= b, dy),
    "minimum": lambda dy, y, a, b: _route_gradient(a <= b, dy),
    "where": lambda dy, y, condition, a, b: [None, *_route_gradient(condition, dy)],
}
