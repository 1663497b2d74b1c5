"""Raw ops on sparse and ragged tensors. A sparse tensor is the three arrays indices, values and dense shape."""

import math
from collections.abc import Sequence
from functools import partial, reduce
from typing import Any

import numpy as np

from layerserve.errors import ShapeError
from layerserve.layers.framework_ops.definition import graph_op
from layerserve.layers.framework_ops.static import check_host_size
from layerserve.layers.preprocessing.hashing import compute_fingerprints, concatenate_fingerprints
from layerserve.spec import Array


def build_row_splits(lengths: Sequence[int] | Array, dtype: str = "int64") -> Array:
    """Return the index at which each row starts, and then the total length."""
    return np.concatenate([[0], np.cumsum(lengths)]).astype(dtype)


def compute_row_positions(lengths: Sequence[int] | Array) -> tuple[Array, Array]:
    """Return the row and the column of each element of a ragged matrix whose rows have `lengths`."""
    splits = build_row_splits(lengths)
    check_host_size(splits[-1:].tolist())
    rows = np.repeat(np.arange(len(lengths)), lengths)
    return rows, np.arange(len(rows)) - splits[rows]


def build_sparse_tensor(lengths: Sequence[int] | Array, values: Array) -> list[Array]:
    """Return the sparse matrix whose rows start with `lengths` of the `values`."""
    shape = np.array([len(lengths), np.max(lengths, initial=0)], np.int64)
    return [np.stack(compute_row_positions(lengths), 1), values, shape]


def allocate_filled(shape: Sequence[int], fill: Any, dtype: np.dtype[Any]) -> Array:
    check_host_size(shape)
    return np.full(shape, fill, dtype)


def validate_indices(indices: Array, shape: int | Sequence[int]) -> Array:
    """Return `indices`. Raises ShapeError if one is out of range for `shape`, which broadcasts to them."""
    if (is_invalid := (indices < 0) | (indices >= np.array(shape))).any():
        raise ShapeError(f"expected indices within the shape {shape}, got {indices[is_invalid][0]}")
    return indices


def _flatten_indices(indices: Array, shape: Sequence[int]) -> Array:
    return np.asarray(np.ravel_multi_index(tuple(validate_indices(indices, shape).T), np.maximum(shape, 1)))


@graph_op("SparseToDense")
def convert_sparse_to_dense(indices: Array, shape: Sequence[int], values: Array, default: Array) -> Array:
    dense = allocate_filled(shape, default, values.dtype)
    dense.reshape(-1)[_flatten_indices(indices.reshape(-1, len(shape)), shape)] = values
    return dense


@graph_op("SparseReshape")
def reshape_sparse(indices: Array, shape: Sequence[int], new_shape: Sequence[int]) -> list[Array]:
    element_count = math.prod(shape)
    new_shape = [element_count // (-math.prod(new_shape) or 1) if size == -1 else size for size in new_shape]
    if math.prod(new_shape) != element_count:
        raise ShapeError(f"cannot reshape {list(shape)} to {new_shape}")
    columns = np.unravel_index(_flatten_indices(indices, shape), np.maximum(new_shape, 1))
    return [np.stack(columns, 1), np.array(new_shape, np.int64)]


@graph_op("SparseReorder")
def reorder_sparse(indices: Array, values: Array, shape: Array) -> list[Array]:
    order = np.lexsort(indices.T[::-1])
    return [indices[order], values[order]]


@graph_op("SparseSlice")
def slice_sparse(indices: Array, values: Array, shape: Array, start: Array, size: Array) -> list[Array]:
    is_selected = ((indices >= start) & (indices - start < size)).all(1)
    return [indices[is_selected] - start, values[is_selected], np.clip(shape - start, 0, size)]


@graph_op("SparseConcat")
def concatenate_sparse(*operands: Array, concat_dim: int) -> list[Array]:
    count = len(operands) // 3
    shapes = np.stack(operands[2 * count :])
    offsets = np.zeros_like(shapes)
    offsets[:, concat_dim] = build_row_splits(shapes[:, concat_dim])[:-1]
    indices = np.concatenate([part + offset for part, offset in zip(operands[:count], offsets, strict=True)])
    shape = shapes[-1] + offsets[-1]
    return [*reorder_sparse(indices, np.concatenate(operands[count : 2 * count]), shape), shape]


@graph_op("SparseFillEmptyRows")
def fill_empty_rows(indices: Array, values: Array, shape: Sequence[int], default: Array) -> list[Array]:
    """Return the filled indices and values, whether each row was empty, and the new position of each of `values`."""
    is_empty = allocate_filled(shape[:1], True, np.dtype(bool))
    is_empty[validate_indices(indices[:, 0], shape[0])] = False
    new_indices = np.zeros((is_empty.sum(), len(shape)), np.int64)
    new_indices[:, 0] = np.flatnonzero(is_empty)
    all_indices = np.concatenate([indices, new_indices])
    all_values = np.concatenate([values, np.full(len(new_indices), default, values.dtype)])
    order = all_indices[:, 0].argsort(kind="stable")
    return [all_indices[order], all_values[order], is_empty, order.argsort()[: len(values)]]


@graph_op("SparseTensorDenseMatMul")
def multiply_sparse_dense(
    indices: Array, values: Array, shape: Sequence[int], y: Array, adjoint_a: bool = False, adjoint_b: bool = False
) -> Array:
    rows, columns = validate_indices(indices, shape).T[:: -1 if adjoint_a else 1]
    y = y.T if adjoint_b else y
    check_host_size([len(values), y.shape[1]])
    product = allocate_filled([shape[adjoint_a], y.shape[1]], 0, y.dtype)
    np.add.at(product, rows, values[:, None] * y[columns])
    return product


@graph_op("SparseCross")
def cross_sparse(
    *operands: Array,
    hashed_output: bool,
    num_buckets: int,
    hash_key: int,
    # These only describe the operands.
    sparse_types: Sequence[str] = (),
    dense_types: Sequence[str] = (),
    out_type: str = "",
    internal_type: str = "",
) -> list[Array]:
    """Return, for each row, the hash of every combination of one value per feature. The last feature varies fastest."""
    if not hashed_output:
        raise NotImplementedError("hashed_output=false")
    count = len(sparse_types)
    dense_features = operands[3 * count :]
    row_count = int(operands[2 * count][0]) if count else len(dense_features[0])
    check_host_size([row_count])
    feature_lengths = [np.bincount(indices[:, 0], minlength=row_count) for indices in operands[:count]]
    feature_lengths += [np.full(row_count, x.shape[1]) for x in dense_features]
    check_host_size([int(np.prod(feature_lengths, 0, np.float64).sum()), len(feature_lengths)])
    cross_lengths = np.prod(feature_lengths, 0)
    rows, positions = compute_row_positions(cross_lengths)
    columns: list[Array] = []
    for values, lengths in zip(
        [*operands[count : 2 * count], *dense_features][::-1], feature_lengths[::-1], strict=True
    ):
        positions, offsets = np.divmod(positions, lengths[rows])
        columns.insert(0, compute_fingerprints(values)[build_row_splits(lengths)[rows] + offsets])
    fingerprints: Any = reduce(concatenate_fingerprints, columns, hash_key % 2**64)
    return build_sparse_tensor(cross_lengths, (fingerprints % (num_buckets or 2**63 - 1)).astype(np.int64))


@graph_op("RaggedTensorToTensor")
def convert_ragged_to_dense(
    shape: Array,
    values: Array,
    default: Array,
    *partitions: Array,
    row_partition_types: Sequence[str],
    num_row_partition_tensors: int = 0,
) -> Array:
    """Pad or truncate a ragged tensor to `shape`, in which -1 is the size of the longest row."""
    has_row_count = row_partition_types[0] == "FIRST_DIM_SIZE"
    sizes = [int(partitions[0]) if has_row_count else len(partitions[0]) - 1]
    check_host_size(sizes)
    coordinates = [np.arange(sizes[0])]
    for kind, partition in list(zip(row_partition_types, partitions, strict=True))[has_row_count:]:
        if kind not in ("ROW_SPLITS", "VALUE_ROWIDS"):
            raise NotImplementedError(f"the row partition {kind}")
        row_count = len(coordinates[0])
        is_splits = kind == "ROW_SPLITS"
        lengths = np.diff(partition) if is_splits else np.bincount(validate_indices(partition, row_count))
        rows, columns = compute_row_positions(lengths)
        coordinates = [*(axis_coordinates[rows] for axis_coordinates in coordinates), columns]
        sizes.append(int(lengths.max(initial=0)))
    sizes += values.shape[1:]
    if shape.ndim:
        sizes = [size if requested < 0 else requested for size, requested in zip(sizes, shape.tolist(), strict=True)]
    if tuple(sizes[len(coordinates) :]) != values.shape[1:]:
        raise NotImplementedError("a shape that changes the size of a dense axis")
    dense = allocate_filled(sizes, default, values.dtype)
    is_kept = (np.stack(coordinates, 1) < sizes[: len(coordinates)]).all(1)
    dense[tuple(axis_coordinates[is_kept] for axis_coordinates in coordinates)] = values[is_kept]
    return dense


@graph_op("RaggedTensorToSparse")
def convert_ragged_to_sparse(*operands: Array) -> list[Array]:
    *nested_splits, values = operands
    sizes = [len(nested_splits[0]) - 1]
    indices = np.arange(sizes[0])[:, None]
    dense_lengths = [np.full(math.prod(values.shape[:axis]), values.shape[axis]) for axis in range(1, values.ndim)]
    for lengths in [*map(np.diff, nested_splits), *dense_lengths]:
        rows, columns = compute_row_positions(lengths)
        indices = np.column_stack([indices[rows], columns])
        sizes.append(int(lengths.max(initial=0)))
    return [indices, values.ravel(), np.array([*sizes[: len(operands)], *values.shape[1:]], np.int64)]


@graph_op("RaggedRange", Tsplits="dtype")
def build_ragged_range(starts: Array, limits: Array, deltas: Array, dtype: str = "int64") -> list[Array]:
    starts, limits, deltas = np.broadcast_arrays(*np.atleast_1d(starts, limits, deltas))
    if not deltas.all():
        raise ShapeError("expected nonzero deltas, got 0")
    lengths = np.clip(np.ceil((limits.astype(np.float64) - starts) / deltas), 0, 2**31).astype(np.int64)
    rows, columns = compute_row_positions(lengths)
    return [build_row_splits(lengths, dtype), (starts[rows] + columns * deltas[rows]).astype(starts.dtype)]


@graph_op("RaggedGather")
def gather_ragged(*operands: Array) -> list[Array]:
    *nested_splits, values, ids = operands
    build_splits = partial(build_row_splits, dtype=nested_splits[0].dtype.name)
    new_splits = [build_splits(np.full(math.prod(ids.shape[:axis]), ids.shape[axis])) for axis in range(1, ids.ndim)]
    ids = validate_indices(ids.ravel(), len(nested_splits[0]) - 1)
    for splits in nested_splits:
        lengths = np.diff(splits)[ids]
        rows, columns = compute_row_positions(lengths)
        new_splits.append(build_splits(lengths))
        ids = splits[ids][rows] + columns
    check_host_size([len(ids), *values.shape[1:]])
    return [*new_splits, values[ids]]
