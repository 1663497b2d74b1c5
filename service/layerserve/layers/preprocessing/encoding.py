"""The output modes of the lookup, hashing, discretization and text layers, and the CategoryEncoding layer."""

import math
from collections.abc import Callable, Sequence

import numpy as np
from numpy.typing import DTypeLike

from layerserve import graph as g
from layerserve.errors import InputError
from layerserve.graph import Value
from layerserve.layers.layer_context import Layer
from layerserve.layers.registry import layer
from layerserve.spec import Array

OUTPUT_MODES = ("int", "one_hot", "multi_hot", "count")


def build_ids(compute_ids: Callable[..., Array], inputs: Sequence[Value], shape: Sequence[int]) -> Value:
    """Return the ids of a host callback, which must fit int32, as int64. `narrow_ids` removes the cast for kernels."""
    return g.cast(g.host_callback(compute_ids, inputs, shape, "int32"), "int64")


def encode_ids(ids: Value, mode: str, depth: int, weights: Value | None = None) -> Value:
    """Encode `ids` in the output `mode`. Ids outside [0, `depth`) are ignored.

    multi_hot and count sum over axis 1, or over the only axis.
    """
    if mode == "int":
        return ids
    if mode == "one_hot":
        return _build_counts(ids if ids.rank > 1 and ids.shape[-1] == 1 else ids[..., None], depth, binary=False)
    operands = [ids] if weights is None else [ids, g.broadcast(weights, ids.shape)]
    bags, *bag_weights = [g.move_axis(x, 1, -1) if x.rank > 2 else x for x in operands]
    return _build_counts(bags, depth, *bag_weights, binary=mode == "multi_hot")


def _build_counts(ids: Value, depth: int, *weights: Value, binary: bool) -> Value:
    def compute_counts(ids: Array, *weights: Array) -> Array:
        bag_count = math.prod(ids.shape[:-1])
        bag_indices = np.repeat(np.arange(bag_count), ids.shape[-1])
        flat_weights = weights[0].ravel() if weights else None
        return count_ids(bag_indices, ids.ravel(), (*ids.shape[:-1], depth), binary, flat_weights)

    counts = g.host_callback(compute_counts, [ids, *weights], (*ids.shape[:-1], depth), "float32", rowwise=ids.rank > 1)
    return counts.replace_inputs(counts.inputs, is_one_hot=ids.shape[-1] == 1 and not weights)  # see `fold_one_hot`


def count_ids(
    bag_indices: Array,
    ids: Array,
    shape: tuple[int, ...],
    binary: bool,
    weights: Array | None = None,
    dtype: DTypeLike = np.float32,
) -> Array:
    """Return an array of `shape` with the count of each id in each bag.

    `bag_indices` holds the flat index of each id over all axes of `shape` except the last.
    """
    is_valid = (ids >= 0) & (ids < shape[-1])
    flat_indices = bag_indices[is_valid] * shape[-1] + ids[is_valid]
    counts = np.zeros(math.prod(shape), dtype)
    if binary:
        counts[flat_indices] = 1
    else:
        np.add.at(counts, flat_indices, counts.dtype.type(1) if weights is None else weights[is_valid])
    return counts.reshape(shape)


@layer("CategoryEncoding")
def category_encoding(layer: Layer, x: Value, count_weights: Value | None = None) -> Value:
    depth = layer.integer("num_tokens")
    error_context = layer.error_context

    def validate_ids(ids: Array) -> Array:
        if (invalid_ids := ids[(ids < 0) | (ids >= depth)]).size:
            raise InputError(f"{error_context}: expected ids in [0, {depth}), got {invalid_ids[0]}")
        return ids

    ids = g.cast(x, "int32") if x.dtype != "int64" else x
    if layer.flag("checks_range"):
        ids = build_ids(validate_ids, [ids], ids.shape)
    return encode_ids(ids, layer.choice("output_mode", OUTPUT_MODES[1:], "multi_hot"), depth, count_weights)
