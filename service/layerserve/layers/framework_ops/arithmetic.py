"""Elementwise ops."""

import math
from collections.abc import Callable
from functools import partial, reduce

import numpy as np

from layerserve import graph as g
from layerserve.graph import Operand, Value
from layerserve.graph.ops.elementwise import cast_to_float
from layerserve.layers.framework_ops.definition import get_storage_dtype, graph_op, op
from layerserve.spec import FLOAT_DTYPES

NARROW_INTEGER_DTYPES = ("int8", "uint8", "int16", "uint16")


def _is_nan(x: Operand) -> Value:
    return g.not_equal(x, x)


def _build_rounding_op(function: str) -> Callable[[Value], Value]:
    return lambda x: g.elementwise(function, x) if x.dtype in FLOAT_DTYPES else g.cast(x, "float32")


def _build_boolean_preserving_op(function: str) -> Callable[..., Value]:
    """Return the elementwise `function`, with a boolean result if all its operands are boolean tensors."""

    def apply_function(*operands: Operand) -> Value:
        y = g.elementwise(function, *operands)
        return g.cast(y, "bool") if all(isinstance(x, Value) and x.dtype == "bool" for x in operands) else y

    return apply_function


def _shift_bits(function: str, x: Operand, y: Operand) -> Value:
    """Shift `x` by `y` bits. As in TensorFlow, `y` is clamped to the range from 0 to the bit width minus 1."""
    max_shift = 63 if g.promote_types(x, y)[0].dtype == "int64" else 31
    return g.elementwise(function, x, g.minimum(g.maximum(y, 0), max_shift))


def _has_sign_bit(x: Operand) -> Value:
    """Return whether `x` is negative or negative zero."""
    return g.elementwise("less", x, 0) | (g.elementwise("divide", 1.0, x) < 0)


def _copy_sign(x: Operand, y: Operand) -> Value:
    magnitude = g.absolute(g.promote_types(x, y, min_dtype="float32")[0])
    return g.where(_has_sign_bit(y), -magnitude, magnitude)


def _compute_log_add_exp(x: Operand, y: Operand) -> Value:
    distance = g.where(g.equal(x, y), 0.0, g.absolute(g.elementwise("subtract", x, y)))
    return g.maximum(x, y) + g.log1p(g.exp(-distance))


def _raise_to_power(x: Operand, y: Operand) -> Value:
    dtype = g.promote_types(x, y, min_dtype="int32")[0].dtype
    if dtype in FLOAT_DTYPES:
        return g.elementwise("power", x, y)
    if type(y) is int and y == 2:
        return g.elementwise("multiply", x, x)
    return g.cast(g.elementwise("rint", g.elementwise("power", g.cast(x, "float64"), y)), dtype)


def _truncate_modulo(x: Operand, y: Operand) -> Value:
    return g.sign(x) * g.elementwise("mod", g.absolute(x), g.absolute(y))


def truncate_divide(x: Operand, y: Operand) -> Value:
    """Return the quotient, rounded toward zero."""
    return g.sign(x) * g.sign(y) * g.elementwise("floor_divide", g.absolute(x), g.absolute(y))


def _divide_operands(x: Operand, y: Operand) -> Value:
    return g.elementwise("divide", x, y)


# The keys are the arguments of `op`: Keras 3 classes, tf functions and raw ops.
UNARY_OPS: dict[tuple[str, str, str], Callable[[Value], Value]] = {
    **{
        (name.title(), f"math.{name}", name.title()): partial(g.elementwise, name)
        for name in ("exp", "expm1", "log", "sqrt", "sin", "cos", "tan", "sinh", "cosh", "tanh", "erf", "sign")
    },
    **{
        (f"Arc{name}", f"math.a{name}", f"A{name}"): partial(g.elementwise, f"arc{name}")
        for name in ("sin", "cos", "tan", "sinh", "cosh", "tanh")
    },
    ("Abs Absolute", "math.abs", "Abs"): lambda x: x if x.dtype == "bool" else g.absolute(x),
    ("Fabs", "", ""): lambda x: g.absolute(cast_to_float(x)),
    ("Negative", "math.negative", "Neg"): lambda x: -x,
    ("Square", "math.square", "Square"): lambda x: x * x,
    ("Rsqrt", "math.rsqrt", "Rsqrt"): lambda x: 1.0 / g.sqrt(x),
    ("Reciprocal", "math.reciprocal", "Reciprocal"): lambda x: 1.0 / x,
    ("Cbrt", "", ""): lambda x: g.sign(x) * g.absolute(x) ** (1 / 3),
    ("Exp2", "", ""): lambda x: g.elementwise("power", 2.0, x),
    ("Log1p", "math.log1p", "Log1p"): g.log1p,
    ("Log2", "", ""): lambda x: g.log(x) / math.log(2),
    ("Log10", "", ""): lambda x: g.log(x) / math.log(10),
    ("Erfc", "math.erfc", "Erfc"): lambda x: 1.0 - g.erf(x),
    ("Sinc", "", ""): lambda x: g.where(g.equal(x, 0), 1.0, g.elementwise("sin", math.pi * x) / (math.pi * x)),
    ("Deg2rad", "", ""): lambda x: x * (math.pi / 180),
    ("Rad2deg", "", ""): lambda x: x * (180 / math.pi),
    ("Floor", "math.floor", "Floor"): _build_rounding_op("floor"),
    ("Ceil", "math.ceil", "Ceil"): _build_rounding_op("ceil"),
    ("Trunc", "", ""): lambda x: g.elementwise("trunc", x) if x.dtype in FLOAT_DTYPES else x,
    ("Signbit", "", ""): _has_sign_bit,
    ("Isnan", "math.is_nan", "IsNan"): _is_nan,
    ("Isinf", "math.is_inf", "IsInf"): lambda x: g.equal(g.absolute(x), math.inf),
    ("Isposinf", "", ""): lambda x: g.equal(x, math.inf),
    ("Isneginf", "", ""): lambda x: g.equal(x, -math.inf),
    ("Isfinite", "math.is_finite", "IsFinite"): lambda x: g.absolute(x) < math.inf,
    ("LogicalNot", "math.logical_not", "LogicalNot"): lambda x: ~x,
    ("BitwiseNot BitwiseInvert", "bitwise.invert", "Invert"): lambda x: ~x if x.dtype == "bool" else -1 - x,
    ("Copy Real Conj Conjugate", "identity math.real", "Identity"): lambda x: x,
    ("StopGradient", "stop_gradient", "StopGradient"): g.stop_gradient,
}

BINARY_OPS: dict[tuple[str, str, str], Callable[[Operand, Operand], Value]] = {
    ("Add", "math.add __operators__.add", "Add AddV2"): _build_boolean_preserving_op("add"),
    ("Subtract", "math.subtract", "Sub"): partial(g.elementwise, "subtract"),
    ("Multiply", "math.multiply math.scalar_mul", "Mul"): _build_boolean_preserving_op("multiply"),
    ("Divide TrueDivide", "math.divide math.truediv realdiv", "RealDiv"): _divide_operands,
    ("DivideNoNan", "math.divide_no_nan", "DivNoNan"): lambda x, y: g.where(g.equal(y, 0), 0.0, _divide_operands(x, y)),
    ("", "math.multiply_no_nan", "MulNoNan"): lambda x, y: g.where(g.equal(y, 0), 0.0, g.convert_to_value(x) * y),
    ("FloorDivide", "math.floordiv floor_div", "FloorDiv"): partial(g.elementwise, "floor_divide"),
    ("Mod", "math.floormod", "FloorMod"): partial(g.elementwise, "mod"),
    ("Fmod", "truncatemod", ""): _truncate_modulo,
    ("Power", "math.pow", "Pow"): _raise_to_power,
    ("FloatPower", "", ""): partial(g.elementwise, "power"),
    ("Maximum", "math.maximum", "Maximum"): _build_boolean_preserving_op("maximum"),
    ("Minimum", "math.minimum", "Minimum"): _build_boolean_preserving_op("minimum"),
    ("Fmax", "", ""): lambda x, y: g.where(_is_nan(y) | g.elementwise("less", y, x), x, y),
    ("Fmin", "", ""): lambda x, y: g.where(_is_nan(y) | g.elementwise("less", x, y), x, y),
    ("", "math.squared_difference", "SquaredDifference"): lambda x, y: _raise_to_power(
        g.elementwise("subtract", x, y), 2
    ),
    ("", "math.xlogy", "Xlogy"): lambda x, y: g.where(g.equal(x, 0), 0.0, g.log(y) * x),
    ("Arctan2", "math.atan2", "Atan2"): partial(g.elementwise, "arctan2"),
    ("Hypot", "", ""): lambda x, y: g.sqrt(g.elementwise("power", x, 2) + g.elementwise("power", y, 2)),
    ("Logaddexp", "", ""): _compute_log_add_exp,
    ("Logaddexp2", "", ""): lambda x, y: _compute_log_add_exp(x * math.log(2), y * math.log(2)) / math.log(2),
    ("Copysign", "", ""): _copy_sign,
    ("Heaviside", "", ""): lambda x, y: g.where(g.equal(x, 0), y, g.maximum(g.sign(x), 0.0)),
    ("Equal", "math.equal", "Equal"): g.equal,
    ("NotEqual", "math.not_equal", "NotEqual"): g.not_equal,
    ("Less", "math.less", "Less"): partial(g.elementwise, "less"),
    ("LessEqual", "math.less_equal", "LessEqual"): partial(g.elementwise, "less_equal"),
    ("Greater", "math.greater", "Greater"): lambda x, y: g.elementwise("less", y, x),
    ("GreaterEqual", "math.greater_equal", "GreaterEqual"): lambda x, y: g.elementwise("less_equal", y, x),
    ("LogicalAnd", "math.logical_and", "LogicalAnd"): partial(g.elementwise, "logical_and"),
    ("LogicalOr", "math.logical_or", "LogicalOr"): partial(g.elementwise, "logical_or"),
    ("LogicalXor", "math.logical_xor", ""): lambda x, y: g.not_equal(g.cast(x, "bool"), g.cast(y, "bool")),
    ("BitwiseAnd", "bitwise.bitwise_and", "BitwiseAnd"): _build_boolean_preserving_op("bitwise_and"),
    ("BitwiseOr", "bitwise.bitwise_or", "BitwiseOr"): _build_boolean_preserving_op("bitwise_or"),
    ("BitwiseXor", "bitwise.bitwise_xor", "BitwiseXor"): _build_boolean_preserving_op("bitwise_xor"),
    ("LeftShift BitwiseLeftShift", "bitwise.left_shift", "LeftShift"): partial(_shift_bits, "left_shift"),
    ("RightShift BitwiseRightShift", "bitwise.right_shift", "RightShift"): partial(_shift_bits, "right_shift"),
    ("", "__operators__.eq", ""): g.equal,
    ("", "__operators__.ne", ""): g.not_equal,
}


def register_unary_op(names: tuple[str, str, str], function: Callable[[Value], Value]) -> None:
    @op(*names)
    def apply_unary_op(x: Value) -> Value:
        return function(x)


def _register_binary_op(names: tuple[str, str, str], function: Callable[[Operand, Operand], Value]) -> None:
    # The second operand's name is x for atan2(y, x) and scalar_mul(scalar, x).
    @op(*names, x="y", other="y")
    def apply_binary_op(first: Operand, y: Operand, incompatible_shape_error: bool = True) -> Value:
        return function(first, y)


for _names, _unary_function in UNARY_OPS.items():
    register_unary_op(_names, _unary_function)
for _names, _binary_function in BINARY_OPS.items():
    _register_binary_op(_names, _binary_function)


@op("Round", "math.round math.rint", "Round Rint")
def round_(x: Value, decimals: int = 0) -> Value:
    if x.dtype not in FLOAT_DTYPES and decimals >= 0:
        return x
    if decimals == 0:
        return g.elementwise("rint", x)
    return g.cast(g.elementwise("rint", x * 10.0**decimals) / 10.0**decimals, x.dtype)


@op("Clip", "clip_by_value", "ClipByValue", x_min="low", x_max="high", clip_value_min="low", clip_value_max="high")
def clip(x: Value, low: Operand = -math.inf, high: Operand = math.inf) -> Value:
    return g.maximum(g.minimum(x, high), low)


@op("Where", "where", "SelectV2")
def where(condition: Value, x: Operand | None = None, y: Operand | None = None) -> Value:
    if x is None or y is None:
        raise NotImplementedError("where without x and y, whose output shape depends on the data,")
    return g.where(condition, x, y)


@op("Cast Array ConvertToTensor", "cast convert_to_tensor", "Cast", DstT="dtype")
def cast(x: Value, dtype: str | None = None) -> Value:
    if dtype is None:
        return x
    y = g.cast(x, get_storage_dtype(dtype))
    if dtype in NARROW_INTEGER_DTYPES:
        limits = np.iinfo(dtype)
        return g.elementwise("mod", y - limits.min, 2**limits.bits) + limits.min
    return y


@op("NanToNum")
def nan_to_num(x: Value, nan: float = 0.0, posinf: float = 3.4028235e38, neginf: float = -3.4028235e38) -> Value:
    if x.dtype not in FLOAT_DTYPES:
        return x
    return g.where(_is_nan(x), nan, g.where(g.equal(x, math.inf), posinf, g.where(g.equal(x, -math.inf), neginf, x)))


@op("Isclose")
def is_close(x: Value, y: Value, rtol: float = 1e-5, atol: float = 1e-8, equal_nan: bool = False) -> Value:
    close = (g.absolute(x - y) <= atol + rtol * g.absolute(y)) | g.equal(x, y)
    return close | (_is_nan(x) & _is_nan(y)) if equal_nan else close


@op(tf="math.add_n")
def add_n(terms: list[Value]) -> Value:
    return reduce(Value.__add__, terms)


@op(raw="AddN")
def raw_add_n(*terms: Value) -> Value:
    return add_n(list(terms))


@graph_op("Div RealDiv")
def raw_divide(x: Value, y: Value) -> Value:
    return x / y if x.dtype in FLOAT_DTYPES else truncate_divide(x, y)


@graph_op("TruncateDiv")
def raw_truncate_divide(x: Value, y: Value) -> Value:
    return g.elementwise("trunc", x / y) if x.dtype in FLOAT_DTYPES else truncate_divide(x, y)


@graph_op("FloorDiv")
def raw_floor_divide(x: Value, y: Value) -> Value:
    """Round the quotient down. NumPy's floor_divide differs if the quotient of floats is rounded up to an integer."""
    return g.floor(x / y) if x.dtype in FLOAT_DTYPES else g.elementwise("floor_divide", x, y)


@graph_op("Mod TruncateMod")
def raw_modulo(x: Value, y: Value) -> Value:
    return _truncate_modulo(x, y)


@graph_op("Minimum")
def raw_minimum(x: Value, y: Value) -> Value:
    """Return the smaller operand. tf.math.bincount's min(max(size, n), n) is folded, so that its shape is static."""
    for bound, other in ((x, y), (y, x)):
        if bound.dtype not in FLOAT_DTYPES and other.attrs.get("function") == "maximum" and not other.rank:
            lower_bounds = [source.attrs["array"] for source in other.inputs if source.op == "constant"]
            if bound.op == "constant" and any((bound.attrs["array"] <= low).all() for low in lower_bounds):
                return bound
    return g.minimum(x, y)


@graph_op("Inv")
def raw_invert(x: Value) -> Value:
    return 1.0 / x


@graph_op("Xdivy")
def x_divide_y(x: Value, y: Value) -> Value:
    return g.where(g.equal(x, 0), 0.0, x / y)


@graph_op("Xlog1py")
def x_log1p_y(x: Value, y: Value) -> Value:
    return g.where(g.equal(x, 0), 0.0, x * g.log1p(y))


@graph_op("ApproximateEqual")
def approximate_equal(x: Value, y: Value, tolerance: float = 1e-5) -> Value:
    return g.absolute(x - y) < tolerance


@graph_op("Select")
def select(condition: Value, x: Value, y: Value) -> Value:
    """Select elements. Unlike in SelectV2, a vector `condition` selects along the first axis."""
    return g.where(g.reshape(condition, (-1, *[1] * (x.rank - 1))) if condition.rank == 1 < x.rank else condition, x, y)


@graph_op("Cast", DstT="dtype", SrcT="source_dtype", Truncate="truncates")
def raw_cast(x: Value, dtype: str, source_dtype: str = "", truncates: bool = False) -> Value:
    if truncates and x.dtype in FLOAT_DTYPES and "float" in dtype and dtype not in (source_dtype, "float64"):
        raise NotImplementedError("Truncate=true")
    if dtype == "uint32":  # stored in 64 bits, like a constant of this dtype
        return g.elementwise("mod", g.cast(x, "int64"), 2**32)
    return cast(x, dtype)
