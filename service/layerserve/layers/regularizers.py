"""Regularizers, which add a penalty to the loss, and constraints, which modify a weight after each step."""

from collections.abc import Sequence

from layerserve import graph as g
from layerserve.config_reader import ConfigReader
from layerserve.graph import Value
from layerserve.spec import Config

# The default value of keras.backend.epsilon().
EPSILON = 1e-7
# The lower bound on the squared norm in tf.math.l2_normalize.
TF_MIN_SQUARED_NORM = 1e-12
DEFAULT_PENALTY_FACTOR = 0.01


def normalize_name(name: str) -> str:
    """Return `name` in lower case without underscores, a form that is the same in every framework."""
    return name.replace("_", "").lower()


def read_named_options(
    layer_options: ConfigReader, key: str, default: str | Config | None = None
) -> tuple[str, ConfigReader]:
    """Return the normalized class name and the options of the component in the config entry `key`."""
    component = layer_options.get_component(key, default)
    if component is None:
        layer_options.raise_invalid_value(key, "set")
    return normalize_name(component.class_name), ConfigReader(component.config, f"{layer_options.error_context}, {key}")


def compute_penalty(
    layer_options: ConfigReader, key: str, x: Value, min_squared_norm: float, axes: Sequence[int] | None = None
) -> Value:
    """Return the penalty on `x` of the regularizer in the config entry `key`, summed over `axes` (default: all).

    An orthogonality penalty is always a scalar. `min_squared_norm` is the lower bound in its L2 normalization.
    """
    name, options = read_named_options(layer_options, key)
    if name in ("orthogonal", "orthogonalregularizer"):
        return _compute_orthogonality_penalty(options, x, min_squared_norm)
    if name not in ("l1", "l2", "l1l2"):
        layer_options.raise_unsupported(f"the {key} {name!r}")
    l1 = options.number("l1", DEFAULT_PENALTY_FACTOR if name == "l1" else 0.0)
    l2 = options.number("l2", DEFAULT_PENALTY_FACTOR if name == "l2" else 0.0)
    total = g.constant(0.0, "float32")
    if l1:
        total = total + l1 * g.reduce_sum(g.absolute(x), axes)
    return total + l2 * g.reduce_sum(x * x, axes) if l2 else total


def _compute_orthogonality_penalty(options: ConfigReader, x: Value, min_squared_norm: float) -> Value:
    if x.rank != 2:
        options.raise_error(f"expected a matrix, got shape {list(x.shape)}")
    if options.choice("mode", ("rows", "columns"), "rows") == "columns":
        x = g.swap_axes(x)
    rows = l2_normalize(x, (1,), min_squared_norm)
    row_count = x.shape[0]
    row_indices = g.cumulative_reduce(g.full((row_count,), 1.0), "sum", 0)
    similarities = g.where(g.equal(row_indices[:, None], row_indices), 0.0, g.absolute(rows @ g.swap_axes(rows)))
    return options.number("factor", 0.01) * g.reduce_sum(similarities) / float(row_count * (row_count - 1))


def read_min_squared_norm(options: ConfigReader) -> float:
    """Return the lower bound of an L2 normalization. The readers set it; only a snapshot can omit it."""
    return options.number("smallest_squared_norm", TF_MIN_SQUARED_NORM, low=1e-37, high=1)


def l2_normalize(x: Value, axes: tuple[int, ...], min_squared_norm: float) -> Value:
    return x / g.sqrt(g.maximum(g.reduce_sum(x * x, axes, keep_dims=True), min_squared_norm))


def apply_constraint(layer_options: ConfigReader, key: str, weight: Value) -> Value:
    """Return `weight` after the constraint in the config entry `key`."""
    name, options = read_named_options(layer_options, key)
    if name == "nonneg":
        return g.relu(weight)
    if name not in ("maxnorm", "unitnorm", "minmaxnorm"):
        layer_options.raise_unsupported(f"the {key} {name!r}")
    norms = g.sqrt(g.reduce_sum(weight * weight, options.axes("axis", weight.rank, 0), keep_dims=True))
    if name == "unitnorm":
        return weight / (EPSILON + norms)
    if name == "maxnorm":
        return weight * (g.clip(norms, 0.0, options.number("max_value", 2.0)) / (EPSILON + norms))
    rate = options.number("rate", 1.0)
    clipped_norms = g.clip(norms, options.number("min_value", 0.0), options.number("max_value", 1.0))
    return weight * ((rate * clipped_norms + (1 - rate) * norms) / (EPSILON + norms))
