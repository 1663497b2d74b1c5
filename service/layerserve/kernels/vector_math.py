"""Elementwise functions on `Vector`s, accurate to a few ULPs over the full float32 range.

NaN always propagates, and so does infinity where the function has no finite limit. Each op has the name of the graph's
elementwise function that it implements. Functions of a Python `float` are the targets of polynomial fits.
"""

import math
from collections.abc import Callable
from functools import cache

import numpy as np

from layerserve.jit.simd import F32, F64, I32, I64, Vector, call_per_lane, emit_unlikely_branch, splat
from layerserve.jit.target import HAS_FMA

_LN2_HIGH = 0.693359375  # has few significant bits, so that its product with a small integer is exact
_LN2_LOW = math.log(2) - _LN2_HIGH
_ROUNDING_CONSTANT = 1.5 * 2**23  # adding it rounds a float32 to an integer, which is then in the low mantissa bits
_SIGN_BIT = -(2**31)
_LARGE_ARGUMENT = 1e4  # above this, an angle needs libm's exact range reduction, and x * x + 1 rounds to x * x


@cache
def _fit_polynomial(function: Callable[[float], float], low: float, high: float, degree: int) -> list[float]:
    """Return the coefficients, highest degree first, of the Chebyshev interpolant, which is close to minimax."""
    series = np.polynomial.Chebyshev.interpolate(np.vectorize(function), degree, (low, high))
    return [float(coefficient) for coefficient in series.convert(kind=np.polynomial.Polynomial).coef[::-1]]


def _evaluate_polynomial(x: Vector, coefficients: list[float]) -> Vector:
    """Apply Horner's rule. A long polynomial is split into its even and odd terms, which halves the latency."""
    if len(coefficients) > 7:
        even, odd = (_evaluate_polynomial(x * x, coefficients[::-1][start::2][::-1]) for start in (0, 1))
        return odd.multiply_add(x, even)
    result = x.multiply_add(coefficients[0], coefficients[1])
    for coefficient in coefficients[2:]:
        result = result.multiply_add(x, coefficient)
    return result


def _copy_sign(magnitude: Vector, x: Vector) -> Vector:
    """Return `magnitude`, whose sign bit must be clear, with the sign of `x`."""
    return (magnitude.bitcast(I32) | x.bitcast(I32) & _SIGN_BIT).bitcast(F32)


def _sqrt(x: Vector) -> Vector:
    return x.call_intrinsic("sqrt")


# Exponentials, logarithms and activations


def _compute_exp_remainder(r: float) -> float:
    """Return (exp(r) - 1 - r) / r**2."""
    return sum(r**n / math.factorial(n + 2) for n in range(12))


def _decompose_exp(x: Vector, exponent_bias: int = 127) -> tuple[Vector, Vector, Vector]:
    """Return (s, r, q) with exp(x) = s * (1 + r * q) * 2 ** (127 - exponent_bias). `s` must not overflow."""
    shifted = x.multiply_add(1 / math.log(2), _ROUNDING_CONSTANT + exponent_bias)
    n = shifted - (_ROUNDING_CONSTANT + exponent_bias)
    # ln 2 is unusually close to a float32, so one fused step is within 2.5e-7 even at the ends of the range.
    r = n.multiply_add(-math.log(2), x) if HAS_FMA else n.multiply_add(-_LN2_LOW, n.multiply_add(-_LN2_HIGH, x))
    scale = (shifted.bitcast(I32) << 23).bitcast(F32)
    return scale, r, _evaluate_polynomial(r, [*_fit_polynomial(_compute_exp_remainder, -0.347, 0.347, 4), 1.0])


def exp(x: Vector) -> Vector:
    half_scale, r, q = _decompose_exp(x.maximum(-87.4).minimum(89.0), exponent_bias=126)
    return (r + r).multiply_add(q, 2.0) * half_scale


def compute_nonpositive_exp(x: Vector) -> Vector:
    """Return exp(x) for x <= 0, in fewer instructions than `exp`."""
    scale, r, q = _decompose_exp(x.maximum(-88.0))
    return r.multiply_add(q, 1.0) * scale


def _compute_unclamped_expm1(x: Vector) -> Vector:
    scale, r, q = _decompose_exp(x)
    return (r * q).multiply_add(scale, scale - 1.0)


def expm1(x: Vector) -> Vector:
    return (x > 20.0).select(exp(x), _compute_unclamped_expm1(x.maximum(-20.0)))


def _compute_sigmoid_denominator(x: Vector) -> Vector:
    scale, r, q = _decompose_exp((-x).maximum(-30.0).minimum(88.5))
    return r.multiply_add(q, 1.0).multiply_add(scale, 1.0)


def sigmoid(x: Vector) -> Vector:
    return 1.0 / _compute_sigmoid_denominator(x)


def gated(gate: Vector, x: Vector) -> Vector:
    """Return sigmoid(gate) * x."""
    return x / _compute_sigmoid_denominator(gate)


def silu(x: Vector) -> Vector:
    return gated(x, x)


def tanh(x: Vector) -> Vector:
    magnitude = abs(x).minimum(10.0)
    expm1_2x = _compute_unclamped_expm1(magnitude + magnitude)
    return _copy_sign(expm1_2x / (expm1_2x + 2.0), x)


def gated_tanh(gate: Vector, x: Vector) -> Vector:
    return gated(gate, tanh(x))


def _compute_atanh_remainder(square: float) -> float:
    """Return (2 * atanh(s) - 2 * s) / s**3 for `square` = s**2."""
    return sum(2 * square**n / (2 * n + 3) for n in range(20))


def log(x: Vector) -> Vector:
    exponent = x.bitcast(I32) - 0x3F3504F3 >> 23  # leaves a mantissa between sqrt(1/2) and sqrt(2)
    f = (x.bitcast(I32) - (exponent << 23)).bitcast(F32) - 1.0
    s = f / (f + 2.0)
    coefficients = _fit_polynomial(_compute_atanh_remainder, 0, 0.0295, 2)
    correction = (s * s).multiply_add(_evaluate_polynomial(s * s, coefficients), -f)
    n = exponent.astype(F32)
    result = n.multiply_add(_LN2_HIGH, s.multiply_add(correction, n.multiply_add(_LN2_LOW, f)))
    is_regular = (x > 0.0) & (x < math.inf)
    return is_regular.select(result, x.equal(0.0).select(-math.inf, (x < 0.0).select(math.nan, x)))


def log1p(x: Vector) -> Vector:
    rounded = x + 1.0
    rounding_error = (x - (rounded - 1.0)) / rounded
    return log(rounded) + (abs(rounding_error) < 1.0).select(rounding_error, 0.0)


def softplus(x: Vector) -> Vector:
    return x.maximum(0.0) + log1p(compute_nonpositive_exp(-abs(x)))


def _compute_scaled_normal_tail(u: float) -> float:
    """Return P(Z > z) * exp(z**2 / 2) * (z + 4) for a standard normal Z and `u` = 4 / (z + 4) - 0.6."""
    z = 4 / (u + 0.6) - 4
    return math.erfc(z / math.sqrt(2)) / 2 * math.exp(z * z / 2) * (z + 4)


def _compute_normal_tail(z: Vector) -> Vector:
    """Return the probability that a standard normal variable exceeds `z` >= 0."""
    z = z.minimum(14.0)
    t = 1.0 / (z + 4.0)
    half = z * -0.5
    exponent = half * z
    coefficients = _fit_polynomial(_compute_scaled_normal_tail, 4 / 18 - 0.6, 0.4, 8)
    factor = _evaluate_polynomial(t.multiply_add(4.0, -0.6), coefficients) * t
    # The rounding error of the exponent would cost dozens of ULPs for a large z, so it is compensated.
    if HAS_FMA:
        rounding_error = half.multiply_add(z, -exponent)
    else:
        rounding_error = (half.astype(F64) * z.astype(F64) - exponent.astype(F64)).astype(F32)
    return compute_nonpositive_exp(exponent) * rounding_error.multiply_add(factor, factor)


def gelu(x: Vector) -> Vector:
    factor = -abs(x).minimum(14.0)
    return factor.multiply_add(_compute_normal_tail(abs(x)), (x > -math.inf).select(x.maximum(0.0), math.nan))


def _compute_erf_ratio(square: float) -> float:
    """Return erf(x) / x for `square` = x**2."""
    return math.erf(math.sqrt(square)) / math.sqrt(square)


def erf(x: Vector) -> Vector:
    large_result = _copy_sign(_compute_normal_tail(abs(x) * math.sqrt(2)).multiply_add(-2.0, 1.0), x)
    coefficients = _fit_polynomial(_compute_erf_ratio, 0, 1, 6)
    return (abs(x) < 1.0).select(x * _evaluate_polynomial(x * x, coefficients), large_result)


def _compute_log2_ratio(square: float) -> float:
    """Return log2((1 + s) / (1 - s)) / s for `square` = s**2."""
    return (2 + square * _compute_atanh_remainder(square)) / math.log(2)


def _compute_exp2(fraction: float) -> float:
    return math.pow(2, fraction)


def power(x: Vector, y: Vector) -> Vector:
    """Return 2 ** (y * log2(x)), computed in float64. libm handles the special cases: x <= 0, infinity and NaN."""
    bits = x.astype(F64).bitcast(I64)
    exponent = bits - 0x3FE6A09E667F3BCD >> 52  # leaves a mantissa between sqrt(1/2) and sqrt(2)
    mantissa = (bits - (exponent << 52)).bitcast(F64)
    s = (mantissa - 1.0) / (mantissa + 1.0)
    log2_ratio = _evaluate_polynomial(s * s, _fit_polynomial(_compute_log2_ratio, 0, 0.0295, 5))
    log2 = s.multiply_add(log2_ratio, exponent.astype(I32).astype(F64))
    scaled = (log2 * y.astype(F64)).maximum(-200.0).minimum(200.0)
    shifted = scaled + (1.5 * 2**52 + 1023)
    fraction = scaled - (shifted - (1.5 * 2**52 + 1023))
    exp2_fraction = _evaluate_polynomial(fraction, _fit_polynomial(_compute_exp2, -0.5, 0.5, 8))
    result = (exp2_fraction * (shifted.bitcast(I64) << 52).bitcast(F64)).astype(F32)
    is_special = ((x > 0.0) & (x < math.inf) & (abs(y) < math.inf)) ^ 1
    return emit_unlikely_branch(
        is_special.any(), result, lambda: is_special.select(call_per_lane("powf", x, y), result)
    )


# Comparison and division, for floats and integers


def _propagate_nan(x: Vector, y: Vector) -> Vector:
    """Return `x`, or NaN where `y` is NaN. A true comparison sign-extends to all ones, which is a NaN."""
    return (x.bitcast(I32) | y.not_equal(y).astype(I32)).bitcast(F32) if x.is_float else x


def maximum(x: Vector, y: Vector) -> Vector:
    return _propagate_nan(x.maximum(y), y)


def minimum(x: Vector, y: Vector) -> Vector:
    return _propagate_nan(x.minimum(y), y)


def sign(x: Vector) -> Vector:
    return (x > 0).select(1, (x < 0).select(-1, x))


def mod(x: Vector, y: Vector) -> Vector:
    """Return the remainder with the sign of `y`. Integer division by zero gives 0, as in NumPy, and does not trap."""
    remainder = x.fmod(y if x.is_float else (y.equal(0) | y.equal(-1)).select(1, y))
    return (remainder.not_equal(0) & ((remainder < 0) ^ (y < 0))).select(remainder + y, remainder)


def floor_divide(x: Vector, y: Vector) -> Vector:
    if x.is_float:
        return (x / y).call_intrinsic("floor")
    return y.equal(0).select(0, (x.astype(F64) / y.astype(F64)).call_intrinsic("floor").astype(I32))


# Trigonometric and hyperbolic functions, and their inverses


def _compute_sine_ratio(square: float) -> float:
    """Return sin(pi * x) / x for `square` = x**2."""
    return math.sin(math.pi * math.sqrt(square)) / math.sqrt(square)


def _compute_shifted_sine(x: Vector, phase: float, libm_name: str) -> Vector:
    """Return sin(x + phase * pi), with range reduction in float64. Large angles use the libm function `libm_name`."""
    half_periods = x.astype(F64).multiply_add(1 / math.pi, phase)
    n = half_periods.call_intrinsic("rint")
    fraction = half_periods - n
    is_odd = (n * 0.5).call_intrinsic("floor").not_equal(n * 0.5)
    coefficients = _fit_polynomial(_compute_sine_ratio, 0, 0.25, 5)
    reduced_sine = (fraction * _evaluate_polynomial(fraction * fraction, coefficients)).astype(F32)
    result = is_odd.select(-reduced_sine, reduced_sine)
    is_large = abs(x) > _LARGE_ARGUMENT
    return emit_unlikely_branch(is_large.any(), result, lambda: is_large.select(call_per_lane(libm_name, x), result))


def sin(x: Vector) -> Vector:
    return _compute_shifted_sine(x, 0.0, "sinf")


def cos(x: Vector) -> Vector:
    return _compute_shifted_sine(x, 0.5, "cosf")


def tan(x: Vector) -> Vector:
    return sin(x) / cos(x)


def _compute_arctan_remainder(square: float) -> float:
    """Return (atan(x) - x) / x**3 for `square` = x**2."""
    return (math.atan(math.sqrt(square)) / math.sqrt(square) - 1) / square


def arctan2(y: Vector, x: Vector) -> Vector:
    is_steep = abs(y) > abs(x)
    ratio = is_steep.select(abs(x), abs(y)) / is_steep.select(abs(y), abs(x))
    ratio = abs(x).equal(abs(y)).select(x.equal(0.0).select(0.0, 1.0), ratio)  # handles 0 / 0 and inf / inf
    coefficients = _fit_polynomial(_compute_arctan_remainder, 0, 1, 8)
    angle = (ratio * ratio * ratio).multiply_add(_evaluate_polynomial(ratio * ratio, coefficients), ratio)
    angle = is_steep.select(math.pi / 2 - angle, angle)
    return _copy_sign(abs((x.bitcast(I32) < 0).select(math.pi - angle, angle)), y)


def arctan(x: Vector) -> Vector:
    return arctan2(x, splat(1.0))


def arcsin(x: Vector) -> Vector:
    return arctan2(x, _sqrt((1.0 - x) * (1.0 + x)))


def arccos(x: Vector) -> Vector:
    return arctan2(_sqrt((1.0 - x) * (1.0 + x)), x)


def _compute_half_exp(x: Vector) -> Vector:
    """Return exp(x) / 2, which is finite slightly beyond the point where exp(x) overflows."""
    root = exp(x * 0.5)
    return root * 0.5 * root


def sinh(x: Vector) -> Vector:
    expm1_x = expm1(abs(x))
    is_large = abs(x) > 80.0
    return _copy_sign(is_large.select(_compute_half_exp(abs(x)), abs(expm1_x + expm1_x / (expm1_x + 1.0)) * 0.5), x)


def cosh(x: Vector) -> Vector:
    exp_x = exp(abs(x))
    return (abs(x) > 80.0).select(_compute_half_exp(abs(x)), (exp_x + 1.0 / exp_x) * 0.5)


def arcsinh(x: Vector) -> Vector:
    small_result = log1p(abs(x) + x * x / (1.0 + _sqrt(x.multiply_add(x, 1.0))))
    return _copy_sign((abs(x) > _LARGE_ARGUMENT).select(log(abs(x)) + math.log(2), abs(small_result)), x)


def arccosh(x: Vector) -> Vector:
    return (x > _LARGE_ARGUMENT).select(log(x) + math.log(2), log1p(x - 1.0 + _sqrt(x - 1.0) * _sqrt(x + 1.0)))


def arctanh(x: Vector) -> Vector:
    magnitude = log1p((abs(x) + abs(x)) / (1.0 - abs(x))) * 0.5
    return _copy_sign((abs(x) > 1.0).select(math.nan, abs(magnitude)), x)
