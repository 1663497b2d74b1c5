"""A NumPy interpreter for single ops.

It runs the ops on strings and 64-bit numbers, which kernels do not support. It also folds weights, and evaluates the
shape arithmetic of framework ops.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from layerserve.errors import InputError
from layerserve.graph.value import Value
from layerserve.spec import NUMPY_TYPES, Array

_REDUCERS: dict[str, np.ufunc] = {"sum": np.add, "prod": np.multiply, "max": np.maximum, "min": np.minimum}
_HOST_DTYPES = frozenset(("int64", "float64", "string"))


def is_host_only(x: Value) -> bool:
    """Return whether no kernel can compute `x`, so that it must run in the interpreter."""
    if x.op == "host" or (
        x.dtype != "float32" and (x.dtype in _HOST_DTYPES or x.op in ("reduce", "cumulative_reduce"))
    ):
        return True
    return not _HOST_DTYPES.isdisjoint([source.dtype for source in x.inputs])


def can_evaluate(x: Value) -> bool:
    """Return whether `evaluate_op` supports the op of `x`."""
    if x.op == "map":
        return x.attrs["function"] == "cast" or hasattr(np, x.attrs["function"])
    if x.op in ("argmax", "argsort"):
        return is_host_only(x)
    return x.op in _EVALUATORS


def evaluate_op(x: Value, *arrays: Array) -> Array:
    """Return the array of `x`, in its dtype, from one array per input. The result may be a view of an input.

    Raises InputError if an id is out of range.
    """
    with np.errstate(all="ignore"):
        result = np.asarray(_EVALUATORS[x.op](x, *arrays)).astype(NUMPY_TYPES[x.dtype], copy=False)
    assert result.shape == x.shape, f"{x.layer_name}: {x} evaluated to shape {result.shape}"
    return result


def format_id_error_prefix(x: Value, size: int) -> str:
    """Return the error message for an id of `x` outside [0, size), up to the id itself."""
    error_context = f'layer "{x.layer_name}": ' if x.layer_name else ""
    return f"{error_context}an id is out of range: expected 0 to {size - 1}, got "


def validate_ids(x: Value, ids: Array, size: int) -> Array:
    """Return `ids`, or raise InputError if one of them is outside [0, size)."""
    if ids.size and not 0 <= ids.min() <= ids.max() < size:
        raise InputError(f"{format_id_error_prefix(x, size)}{ids[(ids < 0) | (ids >= size)][0]}")
    return ids


def _evaluate_map(x: Value, *arrays: Array) -> Any:
    return arrays[0] if x.attrs["function"] == "cast" else getattr(np, x.attrs["function"])(*arrays)


def _convert_to_slice(indices: range) -> slice:
    if not indices:
        return slice(0)
    return slice(indices.start, indices.stop if indices.stop >= 0 else None, indices.step)


def _evaluate_pad(x: Value, array: Array) -> Array:
    padded = np.full(x.shape, "" if x.dtype == "string" else x.attrs["fill"], array.dtype)
    axes = zip(x.shape, x.attrs["widths"], x.attrs["steps"], strict=True)
    padded[tuple(slice(before, size - after, step) for size, (before, after), step in axes)] = array
    return padded


def _evaluate_gather(x: Value, table: Array, ids: Array) -> Any:
    return np.take(table, validate_ids(x, ids, table.shape[x.attrs["axis"]]), x.attrs["axis"])


def _evaluate_reduce(x: Value, array: Array) -> Any:
    reducer = x.attrs["reducer"]
    if array.size or reducer in ("sum", "prod"):
        return _REDUCERS[reducer].reduce(array, x.attrs["axes"], keepdims=True)
    # NumPy has no maximum or minimum of an empty axis.
    low, high = (-np.inf, np.inf) if array.dtype.kind == "f" else (np.iinfo(array.dtype).min, np.iinfo(array.dtype).max)
    return np.full(x.shape, low if reducer == "max" else high)


def _evaluate_resample(x: Value, array: Array) -> Any:
    axis = x.attrs["axis"]
    weights = x.attrs["weights"].reshape(*x.attrs["weights"].shape, *[1] * (x.rank - 1 - axis))
    taps = zip(x.attrs["source_indices"].T, weights.swapaxes(0, 1), strict=True)
    return sum(np.take(array, indices, axis) * tap_weights for indices, tap_weights in taps)


_EVALUATORS: dict[str, Callable[..., Any]] = {
    "stop_gradient": lambda x, array: array,
    "constant": lambda x: x.attrs["array"],
    "parameter": lambda x: x.attrs["weight"].array,
    "host": lambda x, *arrays: x.attrs["run"](*arrays),
    "map": _evaluate_map,
    "clip": lambda x, array: np.clip(array, x.attrs["low"], x.attrs["high"]),
    "reshape": lambda x, array: array.reshape(x.shape),
    "transpose": lambda x, array: array.transpose(x.attrs["order"]),
    "broadcast": lambda x, array: np.broadcast_to(array, x.shape),
    "slice": lambda x, array: array[tuple(map(_convert_to_slice, x.attrs["ranges"]))],
    "concatenate": lambda x, *arrays: np.concatenate(arrays, x.attrs["axis"]),
    "pad": _evaluate_pad,
    "gather": _evaluate_gather,
    "take_along_axis": lambda x, array, ids: np.take_along_axis(array, validate_ids(x, ids, array.shape[-1]), -1),
    "resample": _evaluate_resample,
    "argmax": lambda x, array: array.argmax(-1),
    "argsort": lambda x, array: array.argsort(-1, kind="stable"),
    "reduce": _evaluate_reduce,
    "cumulative_reduce": lambda x, array: _REDUCERS[x.attrs["reducer"]].accumulate(array, x.attrs["axis"]),
}
