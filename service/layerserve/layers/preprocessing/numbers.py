"""Layers that rescale, standardize and discretize numeric features."""

import numpy as np

from layerserve import graph as g
from layerserve.config_reader import ConfigReader
from layerserve.graph import Value
from layerserve.layers.framework_ops.dtypes import computes_in_float64
from layerserve.layers.layer_context import Layer
from layerserve.layers.preprocessing.encoding import OUTPUT_MODES, encode_ids
from layerserve.layers.registry import layer
from layerserve.layers.regularizers import EPSILON
from layerserve.spec import Array, DType, LayerSpec


def read_float_array(options: ConfigReader, key: str, default: float | None = None, dtype: DType = "float32") -> Array:
    """Return the value of `key`, a number or nested lists of numbers, as an array of `dtype`."""
    try:
        array = np.asarray(options.get(key, default))
    except ValueError:
        array = np.asarray(None)
    if array.dtype.kind not in "fiu":
        options.raise_invalid_value(key, "a number or a list of numbers")
    if array.dtype.kind == "f" and not isinstance(options.get(key), np.ndarray):
        array = array.astype(np.float32)  # TensorFlow converts Python floats to float32 before any cast to `dtype`
    return array.astype(dtype, copy=False)


def _get_compute_dtype(layer: Layer, x: Value) -> DType:
    """Return float64 if the layer has that dtype and `x` can have more digits than float32 holds."""
    return "float64" if computes_in_float64(layer.spec) and x.dtype != "float32" else "float32"


@layer("Rescaling", keeps_mask=True)
def rescaling(layer: Layer, x: Value) -> Value:
    dtype = _get_compute_dtype(layer, x)
    scaled = g.cast(x, dtype) * read_float_array(layer, "scale", dtype=dtype)
    offset = read_float_array(layer, "offset", 0.0, dtype)
    return scaled + offset if offset.shape or offset else scaled


@layer("Normalization", keeps_mask=True)
def normalization(layer: Layer, x: Value) -> Value:
    # A null axis does not select the default: it means one mean for all elements.
    axes = sorted(layer.axes("axis", x.rank, [] if "axis" in layer.config else -1))
    statistics_shape = [x.shape[axis] for axis in axes]
    dtype = _get_compute_dtype(layer, x)
    if layer.has_value("mean"):
        mean, variance = (
            g.broadcast(g.constant(read_float_array(layer, key, dtype=dtype), dtype), statistics_shape)
            for key in ("mean", "variance")
        )
    else:
        mean = layer.weight("mean", statistics_shape, initializer="zeros", trainable=False, dtype=dtype)
        variance = layer.weight("variance", statistics_shape, initializer="ones", trainable=False, dtype=dtype)
        layer.weight("count", (), initializer="zeros", trainable=False, dtype="int64")
    broadcast_shape = [size if axis in axes else 1 for axis, size in enumerate(x.shape)]
    mean = g.reshape(mean, broadcast_shape)
    stddev = g.reshape(g.maximum(g.sqrt(variance), EPSILON), broadcast_shape)
    return x * stddev + mean if layer.flag("invert") else (x - mean) / stddev


def compute_bin_indices(x: Value, boundaries: Array) -> Value:
    """Return, for each element of `x`, how many of the ascending `boundaries` are less than or equal to it."""
    return g.host_callback(
        lambda x: np.asarray(np.searchsorted(boundaries, x, "right"), np.int32), [x], x.shape, "int32"
    )


def read_bin_boundaries(options: ConfigReader, spec: LayerSpec) -> Array:
    """Return the bin boundaries of a Discretization layer.

    An adapted Keras 2 layer saves a summary instead: ascending values and their sample counts.
    """
    if options.has_value("bin_boundaries"):
        return read_float_array(options, "bin_boundaries")
    summary = next(iter(spec.assets.values()), None)
    if not isinstance(summary, np.ndarray) or summary.ndim != 2 or not summary.size:
        options.raise_error("the file contains no bin boundaries; adapt the layer before saving the model")
    values, counts = summary
    step = 1 / options.integer("num_bins")
    if len(values) * step >= 1:
        values = np.interp(step + np.arange(0, 1, step), counts.cumsum() / counts.cumsum()[-1], values)
    return np.asarray(values[:-1], np.float32)


@layer("Discretization", ignores=("num_bins", "epsilon"))
def discretization(layer: Layer, x: Value) -> Value:
    boundaries = read_bin_boundaries(layer, layer.spec)
    if boundaries.ndim != 1 or (np.diff(boundaries) < 0).any():
        layer.raise_invalid_value("bin_boundaries", "a list of ascending numbers")
    bins = compute_bin_indices(g.cast(x, "float32"), boundaries)
    return encode_ids(bins, layer.choice("output_mode", OUTPUT_MODES, "int"), len(boundaries) + 1)
