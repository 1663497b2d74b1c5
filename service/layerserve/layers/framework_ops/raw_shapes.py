"""Raw ops that create, rearrange or select elements, and that no function in a Keras file corresponds to."""

import math
from collections.abc import Sequence
from typing import Literal

import numpy as np

from layerserve import graph as g
from layerserve.errors import ShapeError
from layerserve.graph import Value
from layerserve.layers.framework_ops import indexing, shapes
from layerserve.layers.framework_ops.creation import build_indices, digitize
from layerserve.layers.framework_ops.definition import NUMBER_DTYPES, get_storage_dtype, graph_op, require_dtype
from layerserve.spec import Array

graph_op("ConjugateTranspose")(shapes.transpose)
graph_op("Gather")(indexing.gather)
graph_op("MatrixDiagPart")(indexing.diag_part)


@graph_op("Shape")
def get_shape(x: Array, out_type: str = "int32") -> Array:
    return np.array(x.shape, get_storage_dtype(out_type))


@graph_op("Size")
def get_size(x: Array, out_type: str = "int32") -> Array:
    return np.array(x.size, get_storage_dtype(out_type))


@graph_op("Squeeze", squeeze_dims="axis")
def squeeze(x: Value, axis: Sequence[int] = ()) -> Value:
    """Remove `axis`, by default every axis of size 1, which includes the batch axis of one row."""
    return g.squeeze(x, axis or [index for index, size in enumerate(x.shape) if size == 1])


@graph_op("EnsureShape")
def ensure_shape(x: Value, shape: Sequence[int | None] | None = None) -> Value:
    # Only the rank is checked for the first axis, so that a batch can be planned in chunks.
    return shapes.ensure_shape(x, [None, *shape[1:]]) if shape else x


@graph_op("Concat")
def concatenate(axis: int, *parts: Value) -> Value:
    return g.concatenate(parts, axis)


@graph_op("PadV2")
def pad(x: Value, paddings: Sequence[Sequence[int]], fill: Value) -> Value:
    if fill.op == "constant" and x.dtype not in ("string", "int64"):
        return g.pad(x, paddings, fill.attrs["array"].item())
    return g.where(g.pad(g.full(x.shape), paddings, 1.0), fill, g.pad(x, paddings))


@graph_op("ZerosLike")
def zeros_like(x: Value) -> Value:
    return g.broadcast(g.constant("" if x.dtype == "string" else 0, x.dtype), x.shape)


@graph_op("Bitcast", T="source_dtype", type="dtype")
def bitcast(x: Value, source_dtype: str, dtype: str) -> Value:
    if "bfloat16" in (source_dtype, dtype):
        raise NotImplementedError("a bitcast of bfloat16")
    require_dtype(NUMBER_DTYPES, x)
    source_bytes = np.dtype(source_dtype).itemsize
    target_bytes = np.dtype(dtype).itemsize
    shape = x.shape
    if source_bytes != target_bytes:
        shape = (*shape, source_bytes // target_bytes) if source_bytes > target_bytes else shape[:-1]
    if math.prod(shape) * target_bytes != x.size * source_bytes:
        raise ShapeError(f"cannot bitcast {source_dtype}{list(x.shape)} to {dtype}")
    result_dtype = "int64" if dtype == "uint32" else get_storage_dtype(dtype)
    return g.host_callback(
        lambda x: x.astype(source_dtype).ravel().view(dtype).reshape(shape), [x], shape, result_dtype
    )


@graph_op("LinSpace")
def linspace(start: Value, stop: Value, num: int) -> Value:
    steps = build_indices(num)
    return g.where(steps < max(num - 1, 1), start + steps * ((stop - start) / float(max(num - 1, 1))), stop)


@graph_op("InvertPermutation")
def invert_permutation(x: Value) -> Value:
    return g.cast(g.argsort(g.cast(x, "int64")), x.dtype)


@graph_op("BroadcastArgs", T="dtype")
def broadcast_args(first: Sequence[int], second: Sequence[int], dtype: str = "int32") -> Value:
    return g.constant(g.broadcast_shapes(tuple(first), tuple(second)), get_storage_dtype(dtype))


@graph_op("ReverseSequence")
def reverse_sequence(x: Value, lengths: Value, seq_dim: int, batch_dim: int = 0) -> Value:
    source_axes = (batch_dim, seq_dim)
    sequences = shapes.move_axis(x, source_axes, (0, 1))
    steps = build_indices(sequences.shape[1])
    lengths = g.cast(lengths, "int32")[:, None]
    ids = g.where(steps < lengths, lengths - 1 - steps, steps)
    return shapes.move_axis(indexing.gather(sequences, ids, batch_dims=1), (0, 1), source_axes)


@graph_op("Bucketize")
def bucketize(x: Value, boundaries: Sequence[float] = ()) -> Value:
    return digitize(x if x.dtype == "float64" else g.cast(x, "float32"), list(boundaries))


def _register_search_op(name: str, side: Literal["left", "right"]) -> None:
    @graph_op(name)
    def search_sorted(rows: Value, values: Value, out_type: str = "int32") -> Value:
        def search_rows(rows: Array, values: Array) -> Array:
            indices = [row.searchsorted(row_values, side) for row, row_values in zip(rows, values, strict=True)]
            return np.reshape(indices, values.shape)

        require_dtype(NUMBER_DTYPES, rows, values)
        if rows.rank != 2 or values.rank != 2 or rows.shape[0] != values.shape[0]:
            raise ShapeError(f"expected matrices with equal row counts, got {list(rows.shape)}, {list(values.shape)}")
        is_rowwise = not rows.is_constant and not values.is_constant
        return g.host_callback(
            search_rows, [rows, values], values.shape, get_storage_dtype(out_type), rowwise=is_rowwise
        )


_register_search_op("LowerBound", "left")
_register_search_op("UpperBound", "right")


def _require_main_diagonal(k: int | Sequence[int]) -> None:
    if np.any(k):
        raise NotImplementedError(f"k={k}, which is not the main diagonal,")


@graph_op("MatrixDiagPartV2 MatrixDiagPartV3")
def diag_part(x: Value, k: int | Sequence[int], padding_value: Value, align: str = "") -> Value:
    """Return one diagonal. `padding_value` and `align` apply only to several."""
    if np.size(k) != 1:
        raise NotImplementedError(f"k={k}, which is a range of diagonals,")
    return indexing.diag_part(x, int(np.ravel(k)[0]))


@graph_op("MatrixSetDiag MatrixSetDiagV2 MatrixSetDiagV3")
def set_diagonal(x: Value, diagonal: Value, k: int | Sequence[int] = 0, align: str = "") -> Value:
    _require_main_diagonal(k)
    row_count, column_count = x.shape[-2:]
    columns = g.pad(diagonal, [*[(0, 0)] * (diagonal.rank - 1), (0, column_count - diagonal.shape[-1])])
    return g.where(g.equal(build_indices(row_count)[:, None], build_indices(column_count)), columns[..., None, :], x)


@graph_op("MatrixDiag MatrixDiagV2 MatrixDiagV3")
def build_diagonal_matrix(
    diagonal: Value,
    k: int | Sequence[int] = 0,
    num_rows: int = -1,
    num_cols: int = -1,
    padding_value: Value | None = None,
    align: str = "",
) -> Value:
    size = diagonal.shape[-1]
    shape = (*diagonal.shape[:-1], max(num_rows, size), max(num_cols, size))
    fill = g.constant(0, diagonal.dtype) if padding_value is None else padding_value
    return set_diagonal(g.broadcast(fill, shape), diagonal, k)
