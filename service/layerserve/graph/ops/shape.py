"""Ops that rearrange or select elements. Reshapes, transposes, slices and broadcasts are views, free at run time."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from layerserve.errors import ShapeError
from layerserve.graph.ops.elementwise import broadcast_shapes, cast, promote_types
from layerserve.graph.ops.sources import constant, convert_to_value
from layerserve.graph.value import Operand, Value
from layerserve.spec import Array, DType


def normalize_axis(axis: int, rank: int) -> int:
    """Return `axis` as an index in [0, rank). A negative axis counts from the end."""
    if not -rank <= axis < rank:
        raise ShapeError(f"axis {axis} is out of range for rank {rank}")
    return axis % rank


def normalize_axes(axes: int | Sequence[int] | None, rank: int) -> tuple[int, ...]:
    """Return the distinct `axes` as indices in [0, rank), in the given order. None selects all axes."""
    if axes is None:
        return tuple(range(rank))
    normalized_axes = tuple(normalize_axis(axis, rank) for axis in ([axes] if isinstance(axes, int) else axes))
    if len(set(normalized_axes)) < len(normalized_axes):
        raise ShapeError(f"expected distinct axes, got {axes}")
    return normalized_axes


def reshape(x: Value, shape: Sequence[int]) -> Value:
    """Return the elements of `x` in `shape`, in row-major order. One size may be -1, and is then inferred."""
    new_shape = tuple(map(int, shape))
    if new_shape.count(-1) == 1 and (explicit_size := -math.prod(new_shape)):
        new_shape = tuple([x.size // explicit_size if size == -1 else size for size in new_shape])
    if math.prod(new_shape) != x.size or (new_shape and min(new_shape) < 0):
        raise ShapeError(f"cannot reshape {list(x.shape)} to {list(shape)}")
    source = x.inputs[0] if x.op == "reshape" else x
    return x if new_shape == x.shape else Value("reshape", (source,), new_shape, x.dtype)


def expand_dims(x: Value, axes: int | Sequence[int]) -> Value:
    """Insert an axis of size 1 at each of `axes`, which are axes of the result."""
    shape = list(x.shape)
    for axis in sorted(normalize_axes(axes, x.rank + (1 if isinstance(axes, int) else len(axes)))):
        shape.insert(axis, 1)
    return reshape(x, shape)


def squeeze(x: Value, axes: int | Sequence[int]) -> Value:
    """Remove `axes`, each of which must have size 1."""
    removed_axes = normalize_axes(axes, x.rank)
    return reshape(x, [size for axis, size in enumerate(x.shape) if axis not in removed_axes])


def transpose(x: Value, order: Sequence[int]) -> Value:
    """Permute the axes: axis i of the result is axis `order[i]` of `x`."""
    order = normalize_axes(order, x.rank)
    if len(order) != x.rank:
        raise ShapeError(f"expected a permutation of all {x.rank} axes, got {list(order)}")
    if x.op == "transpose":
        return transpose(x.inputs[0], [x.attrs["order"][axis] for axis in order])
    if order == tuple(range(x.rank)):
        return x
    return Value("transpose", (x,), tuple(x.shape[axis] for axis in order), x.dtype, order=order)


def move_axis(x: Value, source: int, destination: int) -> Value:
    """Move axis `source` to `destination`. The other axes keep their order."""
    order = list(range(x.rank))
    order.insert(normalize_axis(destination, x.rank), order.pop(normalize_axis(source, x.rank)))
    return transpose(x, order)


def swap_axes(x: Value, first: int = -2, second: int = -1) -> Value:
    """Exchange two axes, by default the last two."""
    first = normalize_axis(first, x.rank)
    second = normalize_axis(second, x.rank)
    order = list(range(x.rank))
    order[first], order[second] = second, first
    return transpose(x, order)


def broadcast(x: Operand, shape: Sequence[int]) -> Value:
    """Broadcast `x` to `shape`, as `np.broadcast_to` does."""
    x = convert_to_value(x)
    shape = tuple(shape)
    if broadcast_shapes(x.shape, shape) != shape or min(shape, default=0) < 0:
        raise ShapeError(f"cannot broadcast {list(x.shape)} to {list(shape)}")
    return x if x.shape == shape else Value("broadcast", (x,), shape, x.dtype)


def full(shape: Sequence[int], fill: float = 0, dtype: DType = "float32") -> Value:
    """Return a value of `shape` whose elements are all `fill`.

    Use this instead of `constant` for anything with a batch axis, so that the engine can split and merge batches.
    """
    return broadcast(constant(fill, dtype), shape)


def strided_slice(x: Value, ranges: Sequence[range]) -> Value:
    """Select one `range` of indices on each axis. The ranges must be within bounds; they are not checked."""
    ranges = tuple(ranges)
    if ranges == tuple(map(range, x.shape)):
        return x
    return Value("slice", (x,), tuple(map(len, ranges)), x.dtype, ranges=ranges)


def get_item(x: Value, key: Any) -> Value:
    """Return `x[key]`, with NumPy's basic indexing: integers, slices, None and one ellipsis."""
    items = list(key) if isinstance(key, tuple) else [key]
    unindexed_axis_count = x.rank - len([item for item in items if item is not None and item is not Ellipsis])
    if unindexed_axis_count < 0 or items.count(Ellipsis) > 1:
        raise ShapeError(f"cannot index {list(x.shape)} with {key}")
    ellipsis_index = items.index(Ellipsis) if Ellipsis in items else len(items)
    items[ellipsis_index : ellipsis_index + 1] = [slice(None)] * unindexed_axis_count
    ranges: list[range] = []
    shape: list[int] = []
    for item in items:
        if item is None:
            shape.append(1)
            continue
        axis = len(ranges)
        try:
            selection = range(x.shape[axis])[item]
        except (IndexError, TypeError, ValueError):
            raise ShapeError(f"cannot index axis {axis} of {list(x.shape)} with {item!r}") from None
        if isinstance(selection, range):
            shape.append(len(selection))
            ranges.append(selection)
        else:
            ranges.append(range(selection, selection + 1))
    return reshape(strided_slice(x, ranges), shape)


def slice_axis(x: Value, axis: int, start: int | None = None, stop: int | None = None, step: int = 1) -> Value:
    """Apply the Python slice `start:stop:step` to one axis."""
    axis = normalize_axis(axis, x.rank)
    if not step:
        raise ShapeError("slice step: expected a nonzero integer, got 0")
    ranges = list(map(range, x.shape))
    ranges[axis] = ranges[axis][start:stop:step]
    return strided_slice(x, ranges)


def flip(x: Value, axis: int) -> Value:
    """Reverse the order of the elements along `axis`."""
    return slice_axis(x, axis, step=-1)


def split(x: Value, count: int, axis: int = -1) -> list[Value]:
    """Split `x` along `axis` into a list of `count` parts of equal size."""
    size = x.shape[normalize_axis(axis, x.rank)]
    if count < 1 or size % count:
        raise ShapeError(f"cannot split an axis of size {size} into {count} equal parts")
    return [slice_axis(x, axis, index * size // count, (index + 1) * size // count) for index in range(count)]


def concatenate(operands: Sequence[Operand], axis: int = -1) -> Value:
    """Join `operands` along an existing axis, in their widest dtype. Their other sizes must match."""
    parts = promote_types(*operands)
    if not parts or len({part.dtype for part in parts}) > 1:
        raise ShapeError("expected one or more tensors to concatenate, all numbers or all text")
    axis = normalize_axis(axis, parts[0].rank)
    if len({(part.rank, part.shape[:axis], part.shape[axis + 1 :]) for part in parts}) > 1:
        raise ShapeError(f"shapes {[list(part.shape) for part in parts]} must match except on axis {axis}")
    if len(parts) == 1:
        return parts[0]
    shape = list(parts[0].shape)
    shape[axis] = sum(part.shape[axis] for part in parts)
    return Value("concatenate", parts, tuple(shape), parts[0].dtype, axis=axis)


def stack(parts: Sequence[Value], axis: int = 0) -> Value:
    """Join `parts`, which have equal shapes, along a new axis."""
    return concatenate([expand_dims(part, axis) for part in parts], axis)


def pad(x: Value, widths: Sequence[Sequence[int]], fill: float = 0.0, steps: Sequence[int] | None = None) -> Value:
    """Add elements of value `fill`, as one (before, after) pair of `widths` per axis specifies.

    With `steps`, the elements of `x` are that far apart on each axis of the result, with `fill` between them.
    """
    pairs = tuple((int(before), int(after)) for before, after in widths)
    if len(pairs) != x.rank or any(width < 0 for pair in pairs for width in pair):
        raise ShapeError(f"expected {x.rank} pairs of non-negative widths to pad {list(x.shape)}, got {list(widths)}")
    steps = tuple(steps) if steps else (1,) * x.rank
    shape = tuple(
        sum(pair) + max((size - 1) * step + 1, 0) for size, pair, step in zip(x.shape, pairs, steps, strict=True)
    )
    return x if shape == x.shape else Value("pad", (x,), shape, x.dtype, widths=pairs, fill=float(fill), steps=steps)


def gather(x: Operand, ids: Operand, axis: int = 0) -> Value:
    """Select the slices `ids` along `axis`, as `np.take` does.

    Float ids are truncated. An id outside [0, size), including a negative one, raises InputError at run time.
    """
    x = convert_to_value(x)
    ids = convert_to_value(ids)
    if ids.dtype != "int64":
        ids = cast(ids, "int32")
    axis = normalize_axis(axis, x.rank)
    return Value("gather", (x, ids), (*x.shape[:axis], *ids.shape, *x.shape[axis + 1 :]), x.dtype, axis=axis)


def scatter_add(updates: Value, ids: Value, size: int, axis: int = 0) -> Value:
    """Add the slices of `updates` at `ids` to zeros that have `size` elements on `axis`: the gradient of `gather`.

    An id outside [0, size) raises InputError at run time.
    """
    ids = cast(ids, "int32")
    updates = cast(updates, "float32")
    if updates.shape[axis : axis + ids.rank] != ids.shape:
        raise ShapeError(f"updates: expected the sizes {list(ids.shape)} from axis {axis}, got {list(updates.shape)}")
    shape = (*updates.shape[:axis], size, *updates.shape[axis + ids.rank :])
    return Value("scatter_add", (updates, ids), shape, "float32", axis=axis)


def take_along_axis(x: Value, ids: Value) -> Value:
    """Select elements on the last axis, as `np.take_along_axis(x, ids, -1)` does.

    The other axes of `ids` must match those of `x`. An id outside [0, size) raises InputError at run time.
    """
    if not x.rank or ids.shape[:-1] != x.shape[:-1] or ids.rank != x.rank:
        raise ShapeError(f"ids: expected shape {list(x.shape)} except on the last axis, got {list(ids.shape)}")
    return Value("take_along_axis", (x, cast(ids, "int32")), ids.shape, x.dtype)


def resample(x: Value, axis: int, source_indices: Array, weights: Array) -> Value:
    """Compute out[i] = sum over j of weights[i, j] * x[source_indices[i, j]] along `axis`.

    Both tables are NumPy arrays of shape [output size, taps]. Every method of image resizing is a case of this op.
    """
    axis = normalize_axis(axis, x.rank)
    size = x.shape[axis]
    source_indices = np.ascontiguousarray(source_indices, np.int32)
    weights = np.ascontiguousarray(weights, np.float32)
    if source_indices.ndim != 2 or source_indices.shape != weights.shape:
        raise ShapeError(
            "resample: expected source_indices and weights of one shape of rank 2, "
            f"got {list(source_indices.shape)} and {list(weights.shape)}"
        )
    if (invalid_indices := source_indices[(source_indices < 0) | (source_indices >= size)]).size:
        raise ShapeError(f"resample: expected source_indices in [0, {size}), got {invalid_indices[0]}")
    shape = (*x.shape[:axis], len(source_indices), *x.shape[axis + 1 :])
    return Value(
        "resample", (cast(x, "float32"),), shape, "float32", axis=axis, source_indices=source_indices, weights=weights
    )
