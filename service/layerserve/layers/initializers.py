"""Initial values for weights that a file does not contain.

They have the same distributions as in Keras, but not the same random numbers.
"""

import math

import numpy as np

from layerserve.config_reader import ConfigReader
from layerserve.errors import LimitError
from layerserve.graph import Shape
from layerserve.layers.regularizers import normalize_name, read_named_options
from layerserve.spec import Array, Config

# The scale and mode of each named variant of VarianceScaling.
SCALING_PRESETS = {"glorot": (1.0, "fanavg"), "he": (2.0, "fanin"), "lecun": (1.0, "fanin")}
# The standard deviation of a standard normal distribution that is truncated to [-2, 2].
TRUNCATED_NORMAL_STDDEV = 0.87962566103423978
# A QR decomposition costs rows * columns * min(rows, columns). The limit allows an LSTM of 2,048 units.
MAX_QR_COST = 2**35


def create_initial_values(
    layer_options: ConfigReader, key: str, default: str | Config, shape: Shape, seed: int
) -> Array:
    """Return a float32 array of `shape` from the initializer in the config entry `key`, or from `default`.

    `seed` is used unless the initializer has its own.
    """
    name, options = read_named_options(layer_options, key, default)
    rng = np.random.default_rng(options.integer("seed", seed, low=-(2**63), high=2**64) % 2**64)
    values: Array
    match name.removesuffix("initializer").removesuffix("v2"):
        case "zeros" | "zero":
            values = np.zeros(shape, np.float32)
        case "ones" | "one":
            values = np.ones(shape, np.float32)
        case "constant":
            values = _create_constant(options, shape)
        case "randomuniform" | "uniform":
            values = _sample_uniform(rng, shape, options.number("minval", -0.05), options.number("maxval", 0.05))
        case "randomnormal" | "normal" | "truncatednormal" as base_name:
            samples = _sample_normal(rng, shape, truncated=base_name == "truncatednormal")
            values = samples * options.number("stddev", 0.05) + options.number("mean", 0.0)
        case "variancescaling":
            mode = normalize_name(options.text("mode", "fan_in"))
            distribution = normalize_name(options.text("distribution", "normal"))
            scale = options.number("scale", 1.0, low=0)
            values = _sample_variance_scaling(options, rng, shape, scale, mode, distribution)
        case base_name if (preset := base_name.removesuffix("normal").removesuffix("uniform")) in SCALING_PRESETS:
            scale, mode = SCALING_PRESETS[preset]
            values = _sample_variance_scaling(options, rng, shape, scale, mode, base_name.removeprefix(preset))
        case "orthogonal" if len(shape) > 1:
            if math.prod(shape) * min(math.prod(shape[:-1]), shape[-1]) > MAX_QR_COST:
                raise LimitError(
                    f"{layer_options.error_context}: shape {list(shape)} is too large for {key}=orthogonal; "
                    "use another initializer"
                )
            values = _sample_orthogonal(rng, shape) * options.number("gain", 1.0)
        case "identity" if len(shape) == 2:
            values = np.eye(shape[0], shape[1], dtype=np.float32) * options.number("gain", 1.0)
        case _:
            layer_options.raise_unsupported(f"the {key} {name!r}, for shape {list(shape)},")
    return np.asarray(values, np.float32, order="C")


def _create_constant(options: ConfigReader, shape: Shape) -> Array:
    try:
        return np.full(shape, options.get("value", 0.0), np.float32)
    except (TypeError, ValueError, OverflowError):
        options.raise_invalid_value("value", f"a number or an array of shape {list(shape)}")


def _sample_uniform(rng: np.random.Generator, shape: Shape, low: float, high: float) -> Array:
    return rng.random(shape, np.float32) * (high - low) + low


def _sample_normal(rng: np.random.Generator, shape: Shape, *, truncated: bool) -> Array:
    values = rng.standard_normal(math.prod(shape), np.float32)
    while truncated and (outlier_indices := np.flatnonzero(np.abs(values) > 2)).size:
        values[outlier_indices] = rng.standard_normal(outlier_indices.size, np.float32)
    return values.reshape(shape)


def _sample_variance_scaling(
    options: ConfigReader, rng: np.random.Generator, shape: Shape, scale: float, mode: str, distribution: str
) -> Array:
    receptive_field_size = math.prod(shape[:-2])
    if len(shape) > 1:
        fan_in = receptive_field_size * shape[-2]
        fan_out = receptive_field_size * shape[-1]
    else:
        fan_in = fan_out = math.prod(shape)
    fans = {"fanin": fan_in, "fanout": fan_out, "fanavg": (fan_in + fan_out) / 2}
    if mode not in fans:
        options.raise_invalid_value("mode", "fan_in, fan_out or fan_avg")
    stddev = math.sqrt(scale / max(fans[mode], 1))
    if distribution == "uniform":
        return _sample_uniform(rng, shape, -math.sqrt(3) * stddev, math.sqrt(3) * stddev)
    if distribution == "untruncatednormal":
        return _sample_normal(rng, shape, truncated=False) * stddev
    if distribution not in ("normal", "truncatednormal"):
        options.raise_invalid_value("distribution", "uniform, truncated_normal or untruncated_normal")
    return _sample_normal(rng, shape, truncated=True) * (stddev / TRUNCATED_NORMAL_STDDEV)


def _sample_orthogonal(rng: np.random.Generator, shape: Shape) -> Array:
    row_count = math.prod(shape[:-1])
    column_count = shape[-1]
    samples = _sample_normal(rng, (max(row_count, column_count), min(row_count, column_count)), truncated=False)
    q, r = np.linalg.qr(samples)
    matrix: Array = q * np.sign(np.diag(r))
    return (matrix.T if row_count < column_count else matrix).reshape(shape)
