"""Raw ops that search a tensor, or write to data-dependent indices. They run on the host."""

import math
from collections.abc import Sequence

import numpy as np

from layerserve import graph as g
from layerserve.errors import InputError, ShapeError
from layerserve.graph import Value
from layerserve.layers.framework_ops.definition import INTEGER_DTYPES, NUMBER_DTYPES, graph_op, require_dtype
from layerserve.layers.framework_ops.sparse import allocate_filled, compute_row_positions, validate_indices
from layerserve.layers.framework_ops.static import check_host_size
from layerserve.layers.preprocessing.encoding import count_ids
from layerserve.spec import Array, Config

MAX_PARTITIONS = 4096


def _sample_condition(index: int, operands: list[Array], attributes: Config) -> list[Array]:
    """Return a condition that is true nowhere, everywhere, or everywhere but in its first element."""
    (condition,) = operands
    return [(np.arange(condition.size) >= (condition.size, 0, 1)[index]).reshape(condition.shape)]


@graph_op("Where", _sample_condition)
def find_nonzero(condition: Array) -> Array:
    check_host_size([int(np.count_nonzero(condition)), condition.ndim])
    return np.argwhere(condition)


def _sample_distinct_ids(index: int, operands: list[Array], attributes: Config) -> list[Array]:
    """Return a first operand with one or two distinct elements."""
    x = operands[0]
    ids = (np.arange(x.size) % max(index, 1)).reshape(x.shape)
    return [(ids.astype(str) if x.dtype == object else ids).astype(x.dtype), *operands[1:]]


@graph_op("Unique UniqueWithCounts", _sample_distinct_ids)
def find_unique(x: Array, out_idx: str = "int32") -> list[Array]:
    """Return the distinct elements in order of appearance, the index of each element among them, and their counts."""
    _, first_indices, inverse, counts = np.unique(x, True, True, True, equal_nan=False)
    order = first_indices.argsort()
    return [x[first_indices[order]], order.argsort()[inverse].astype(out_idx), counts[order].astype(out_idx)]


@graph_op("ListDiff", _sample_distinct_ids)
def subtract_sets(x: Array, y: Array, out_idx: str = "int32") -> list[Array]:
    excluded = set(y.tolist())
    indices = np.flatnonzero([item not in excluded for item in x.tolist()])
    return [x[indices], indices.astype(out_idx)]


def _sample_partitions(index: int, operands: list[Array], attributes: Config) -> list[Array]:
    """Return ids that all select the last partition, or all the first one, or else the given ones."""
    x, ids = operands
    return [x, np.full_like(ids, (attributes["num_partitions"] - 1, 0)[index]) if index < 2 else ids]


@graph_op("DynamicPartition", _sample_partitions)
def partition_rows(x: Array, ids: Array, num_partitions: int) -> list[Array]:
    if num_partitions > MAX_PARTITIONS:
        raise NotImplementedError(f"num_partitions={num_partitions}, which exceeds {MAX_PARTITIONS:,},")
    validate_indices(ids, num_partitions)
    return [x[ids == index] for index in range(num_partitions)]


@graph_op("DynamicStitch ParallelDynamicStitch")
def stitch_rows(*operands: Array) -> Array:
    id_parts = operands[: len(operands) // 2]
    parts = operands[len(id_parts) :]
    row_count = max(int(ids.max(initial=-1)) for ids in id_parts) + 1
    fill = "" if parts[0].dtype == object else 0
    merged = allocate_filled([row_count, *parts[0].shape[id_parts[0].ndim :]], fill, parts[0].dtype)
    for ids, part in zip(id_parts, parts, strict=True):
        merged[validate_indices(ids, row_count)] = part
    return merged


def _register_segment_ops(name: str, reducer: np.ufunc) -> None:
    @graph_op(f"UnsortedSegment{name}")
    def reduce_unsorted(x: Array, ids: Array, segment_count: int) -> Array:
        """Reduce the slices of `x` that have the same id. Those with a negative id are dropped."""
        limits = np.finfo(x.dtype) if x.dtype.kind == "f" else np.iinfo(x.dtype)
        identity = {"Max": limits.min, "Min": limits.max}.get(name, reducer.identity)
        y = allocate_filled([segment_count, *x.shape[ids.ndim :]], identity, x.dtype)
        reducer.at(y, validate_indices(ids[ids >= 0], segment_count), x[ids >= 0])
        return y

    @graph_op(f"Segment{name}")
    def reduce_sorted(x: Array, ids: Array) -> Array:
        y = reduce_unsorted(x, ids, int(ids.max(initial=-1)) + 1)
        y[np.bincount(ids) == 0] = reducer.identity or 0
        return y


_register_segment_ops("Sum", np.add)
_register_segment_ops("Prod", np.multiply)
_register_segment_ops("Max", np.maximum)
_register_segment_ops("Min", np.minimum)


def _combine_rows(table: Array, indices: Array, ids: Array, segment_count: int | None, exponent: float) -> Array:
    """Add the rows `indices` of `table` by segment, and divide each sum by its row count to the power `exponent`."""
    segment_count = int(ids.max(initial=-1)) + 1 if segment_count is None else segment_count
    check_host_size([len(indices), *table.shape[1:]])
    y = allocate_filled([segment_count, *table.shape[1:]], 0, table.dtype)
    np.add.at(y, validate_indices(ids, segment_count), table[validate_indices(indices, len(table))])
    if not exponent:
        return y
    divisors = np.maximum(np.bincount(ids, minlength=segment_count), 1) ** exponent
    return np.asarray((y.T / divisors).T, table.dtype)


def _register_sparse_segment_op(name: str, exponent: float) -> None:
    @graph_op(f"SparseSegment{name} SparseSegment{name}WithNumSegments")
    def combine_rows(table: Array, indices: Array, ids: Array, segment_count: int | None = None) -> Array:
        return _combine_rows(table, indices, ids, segment_count, exponent)


_register_sparse_segment_op("Sum", 0)
_register_sparse_segment_op("Mean", 1)
_register_sparse_segment_op("SqrtN", 0.5)


@graph_op("SegmentMean")
def average_segments(x: Array, ids: Array) -> Array:
    return _combine_rows(x, np.arange(len(x)), ids, None, 1)


def _register_scatter_op(name: str, reducer: np.ufunc | None) -> None:
    @graph_op(f"TensorScatter{name}")
    def scatter(x: Array, indices: Array, updates: Array) -> Array:
        y = x.copy()
        key = tuple(np.moveaxis(validate_indices(indices, x.shape[: indices.shape[-1]]), -1, 0))
        if reducer is None:
            y[key] = updates
        else:
            reducer.at(y, key, updates)
        return y

    if reducer is np.add:

        @graph_op("ScatterNd")
        def scatter_to_zeros(indices: Array, updates: Array, shape: Sequence[int]) -> Array:
            return scatter(
                allocate_filled(shape, "" if updates.dtype == object else 0, updates.dtype), indices, updates
            )


_register_scatter_op("Update", None)
_register_scatter_op("Add", np.add)
_register_scatter_op("Sub", np.subtract)
_register_scatter_op("Max", np.maximum)
_register_scatter_op("Min", np.minimum)


def _count_by_row(rows: Array, ids: Array, shape: tuple[int, ...], weights: Array, binary_output: bool) -> Array:
    """Count `ids` in the dtype of `weights`, which are all 1 if the array is empty."""
    if (ids < 0).any():
        raise InputError(f"expected non-negative ids to count, got {ids.min()}")
    check_host_size(shape)
    return count_ids(rows, ids.ravel(), shape, binary_output, weights.ravel() if weights.size else None, weights.dtype)


@graph_op("Bincount")
def count_all(ids: Value, size: int, weights: Value) -> Value:
    return count_dense(g.reshape(ids, (ids.size,)), size, weights)


@graph_op("DenseBincount")
def count_dense(ids: Value, size: int, weights: Value, binary_output: bool = False) -> Value:
    require_dtype(INTEGER_DTYPES, ids)
    require_dtype(NUMBER_DTYPES, weights)
    if ids.rank > 2 or size < 0 or weights.size not in (0, ids.size):
        raise ShapeError(f"expected ids of rank 1 or 2, a size and a weight per id, got {ids!r}, {size}, {weights!r}")
    shape = (*ids.shape[:-1], size)

    def count_rows(ids: Array, weights: Array) -> Array:
        rows = np.repeat(np.arange(math.prod(shape[:-1])), math.prod(ids.shape[-1:]))
        return _count_by_row(rows, ids, shape, weights, binary_output)

    return g.host_callback(count_rows, [ids, weights], shape, weights.dtype, rowwise=ids.rank == 2)


@graph_op("RaggedBincount")
def count_ragged(splits: Array, ids: Array, size: int, weights: Array, binary_output: bool = False) -> Array:
    rows, _ = compute_row_positions(np.diff(splits))
    return _count_by_row(rows, ids, (len(splits) - 1, size), weights, binary_output)


@graph_op("SparseBincount")
def count_sparse(
    indices: Array, ids: Array, shape: Sequence[int], size: int, weights: Array, binary_output: bool = False
) -> Array:
    rows = validate_indices(indices[:, 0], shape[0]) if len(shape) > 1 else np.zeros(len(ids), np.int64)
    return _count_by_row(rows, ids, (*shape[:-1], size), weights, binary_output)
