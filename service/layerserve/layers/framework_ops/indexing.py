"""Ops that select elements of a tensor."""

import math
from collections.abc import Sequence
from typing import Any

from layerserve import graph as g
from layerserve.errors import ShapeError
from layerserve.graph import Value
from layerserve.layers.framework_ops.creation import build_indices, narrow_ids
from layerserve.layers.framework_ops.definition import op
from layerserve.layers.framework_ops.static import get_shape_dimensions
from layerserve.layers.layer_context import MAX_RANK


@op("GetItem", "__operators__.getitem", slice_spec="key")
def get_item(x: Value, key: Any = None) -> Value:
    items = tuple(key) if isinstance(key, list | tuple) else (key,)
    if len(items) == 1 and (sizes := get_shape_dimensions(x)):
        if isinstance(items[0], int):
            return sizes[items[0]][0]
        if isinstance(items[0], slice) and sizes[items[0]]:
            return g.concatenate(sizes[items[0]])
    return x[items]


@op(tf="strided_slice", raw="StridedSlice")
def strided_slice(
    x: Value,
    begin: Sequence[int],
    end: Sequence[int],
    strides: Sequence[int] | None = None,
    begin_mask: int = 0,
    end_mask: int = 0,
    ellipsis_mask: int = 0,
    new_axis_mask: int = 0,
    shrink_axis_mask: int = 0,
) -> Value:
    if len(begin) > MAX_RANK:
        raise ShapeError(f"expected at most {MAX_RANK} ranges, got {len(begin)}")
    key: list[Any] = []
    for index, (start, stop, step) in enumerate(zip(begin, end, strides or [1] * len(begin), strict=True)):
        bit = 1 << index
        if ellipsis_mask & bit:
            key.append(...)
        elif new_axis_mask & bit:
            key.append(None)
        elif shrink_axis_mask & bit:
            key.append(start)
        else:
            key.append(slice(None if begin_mask & bit else start, None if end_mask & bit else stop, step))
    return get_item(x, key)


@op("Slice", "slice", "Slice", start_indices="begin", shape="size")
def slice_(x: Value, begin: Sequence[int], size: Sequence[int]) -> Value:
    spans = zip(begin, size, x.shape, strict=True)
    ranges = [range(start, axis_size if length == -1 else start + length) for start, length, axis_size in spans]
    if any(indices.start < 0 or indices.stop > axis_size for indices, axis_size in zip(ranges, x.shape, strict=True)):
        raise ShapeError(f"the slice with begin={list(begin)} and size={list(size)} exceeds shape {list(x.shape)}")
    return g.strided_slice(x, ranges)


def _wrap_negative_indices(ids: Value, size: int) -> Value:
    ids = g.cast(ids, "int32")
    return g.where(ids < 0, ids + size, ids)


@op("Take")
def take(x: Value, indices: Value, axis: int | None = None) -> Value:
    if axis is None:
        x = g.reshape(x, [-1])
        axis = 0
    return g.gather(x, _wrap_negative_indices(indices, x.shape[axis]), axis)


@op("TakeAlongAxis")
def take_along_axis(x: Value, indices: Value, axis: int | None = None) -> Value:
    if axis is None:
        x = g.reshape(x, [-1])
        axis = 0
    x = g.move_axis(x, axis, -1)
    ids = g.move_axis(_wrap_negative_indices(indices, x.shape[-1]), axis, -1)
    leading_shape = g.broadcast_shapes(x.shape[:-1], ids.shape[:-1])
    selected = g.take_along_axis(
        g.broadcast(x, (*leading_shape, x.shape[-1])), g.broadcast(ids, (*leading_shape, ids.shape[-1]))
    )
    return g.move_axis(selected, -1, axis)


@op(tf="gather", raw="GatherV2")
def gather(x: Value, indices: Value, axis: int | None = None, batch_dims: int = 0) -> Value:
    """Select `indices` along `axis`. A negative index is an error, as in TensorFlow on the CPU; only `take` wraps."""
    batch_dims = batch_dims + indices.rank if batch_dims < 0 else batch_dims
    axis = g.normalize_axis(batch_dims if axis is None else axis, x.rank)
    if not batch_dims:
        return g.gather(x, indices, axis)
    batch_shape = indices.shape[:batch_dims]
    index_shape = indices.shape[batch_dims:]
    ids = g.reshape(narrow_ids(indices), (*batch_shape, *[1] * (x.rank - batch_dims - 1), math.prod(index_shape)))
    rows = g.move_axis(x, axis, -1)
    selected = g.take_along_axis(rows, g.broadcast(ids, (*rows.shape[:-1], ids.shape[-1])))
    return g.reshape(g.move_axis(selected, -1, axis), (*x.shape[:axis], *index_shape, *x.shape[axis + 1 :]))


@op(tf="nn.embedding_lookup")
def embedding_lookup(table: Value, ids: Value, max_norm: float | None = None, partition_strategy: str = "") -> Value:
    """Select rows of `table`, scaled down to at most `max_norm`. The strategy matters only for a list of tables."""
    rows = g.gather(table, ids)
    if max_norm is None:
        return rows
    norms = g.sqrt(g.reduce_sum(rows * rows, range(ids.rank, rows.rank), keep_dims=True))
    return rows * (float(max_norm) / g.maximum(norms, float(max_norm)))


@op(tf="gather_nd", raw="GatherNd")
def gather_nd(x: Value, indices: Value, batch_dims: int = 0) -> Value:
    end = batch_dims + indices.shape[-1]
    flat_indices = g.full((), 0, "int32")
    for index, size in enumerate(x.shape[batch_dims:end]):
        # Gathering from a range checks each index against the size of its own axis.
        flat_indices = flat_indices * size + g.gather(build_indices(size), indices[..., index])
    merged = g.reshape(x, (*x.shape[:batch_dims], math.prod(x.shape[batch_dims:end]), *x.shape[end:]))
    return gather(merged, flat_indices, batch_dims=batch_dims)


def _compute_diagonal_offsets(x: Value) -> Value:
    """Return the column index minus the row index, for the last two axes of `x`."""
    return build_indices(x.shape[-1]) - build_indices(x.shape[-2])[:, None]


def _zero_unselected(is_selected: Value, x: Value) -> Value:
    return g.where(is_selected, x, g.constant(0, x.dtype))


@op("Tril")
def lower_triangle(x: Value, k: int = 0) -> Value:
    return _zero_unselected(_compute_diagonal_offsets(x) <= k, x)


@op("Triu")
def upper_triangle(x: Value, k: int = 0) -> Value:
    return _zero_unselected(_compute_diagonal_offsets(x) >= k, x)


@op(tf="linalg.band_part", raw="MatrixBandPart")
def band_part(x: Value, num_lower: int, num_upper: int) -> Value:
    x = x if num_lower < 0 else upper_triangle(x, -num_lower)
    return x if num_upper < 0 else lower_triangle(x, num_upper)


@op("Diagonal")
def diagonal(x: Value, offset: int = 0, axis1: int = 0, axis2: int = 1) -> Value:
    axes = g.normalize_axes((axis1, axis2), x.rank)
    x = g.transpose(x, [*(axis for axis in range(x.rank) if axis not in axes), *axes])
    x = x[..., max(-offset, 0) :, max(offset, 0) :]
    return g.reshape(x, (*x.shape[:-2], x.shape[-2] * x.shape[-1]))[..., :: x.shape[-1] + 1][..., : min(x.shape[-2:])]


@op(tf="linalg.diag_part")
def diag_part(x: Value, k: int = 0) -> Value:
    return diagonal(x, k, -2, -1)


@op("Trace")
def trace(x: Value, offset: int = 0, axis1: int = 0, axis2: int = 1) -> Value:
    return g.reduce_sum(diagonal(x, offset, axis1, axis2), -1)


@op("ExtractSequences", "signal.frame", sequence_length="frame_length", sequence_stride="frame_step")
def extract_frames(x: Value, frame_length: int, frame_step: int, axis: int = -1) -> Value:
    frame_count = max((x.shape[axis] - frame_length) // frame_step + 1, 0)
    return g.gather(x, build_indices(frame_count)[:, None] * frame_step + build_indices(frame_length), axis)
