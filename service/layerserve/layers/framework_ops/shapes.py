"""Ops that rearrange a tensor."""

import operator
from collections.abc import Sequence
from itertools import accumulate, pairwise

from layerserve import graph as g
from layerserve.errors import LimitError, ShapeError
from layerserve.graph import Value
from layerserve.graph.ops.reductions import Axes
from layerserve.layers.framework_ops.arithmetic import register_unary_op
from layerserve.layers.framework_ops.definition import op
from layerserve.layers.framework_ops.indexing import get_item
from layerserve.layers.framework_ops.static import evaluate_static

MAX_PARTS = 4096


def _convert_to_list(numbers: int | Sequence[int]) -> list[int]:
    return [numbers] if isinstance(numbers, int) else list(map(operator.index, numbers))


@op("Reshape", "reshape", "Reshape", newshape="shape")
def reshape(x: Value, shape: int | Sequence[int]) -> Value:
    return g.reshape(x, _convert_to_list(shape))


@op("Ravel")
def ravel(x: Value) -> Value:
    return g.reshape(x, [-1])


@op(tf="ensure_shape")
def ensure_shape(x: Value, shape: Sequence[int | None]) -> Value:
    if len(shape) != x.rank or any(expected not in (None, size) for expected, size in zip(shape, x.shape, strict=True)):
        raise ShapeError(f"expected shape {list(shape)}, got {list(x.shape)}")
    return x


@op("ExpandDims", "expand_dims", "ExpandDims")
def expand_dims(x: Value, axis: int | Sequence[int]) -> Value:
    return g.expand_dims(x, axis)


@op("Squeeze", "squeeze", "Squeeze", squeeze_dims="axis")
def squeeze(x: Value, axis: Axes = None) -> Value:
    """Remove axes of size 1. Without `axis`, the batch axis is kept even for one row, as in the declared shape."""
    if axis is None or axis == []:
        axis = [index for index in range(1, x.rank) if x.shape[index] == 1]
    return g.squeeze(x, axis)


@op("Transpose", "transpose", "Transpose", perm="axes")
def transpose(x: Value, axes: Sequence[int] | None = None) -> Value:
    return g.transpose(x, range(x.rank)[::-1] if axes is None else axes)


@op("Swapaxes", "linalg.matrix_transpose")
def swap_axes(x: Value, axis1: int = -2, axis2: int = -1) -> Value:
    return g.swap_axes(x, axis1, axis2)


@op("Moveaxis")
def move_axis(x: Value, source: int | Sequence[int], destination: int | Sequence[int]) -> Value:
    source_axes = dict(zip(g.normalize_axes(destination, x.rank), g.normalize_axes(source, x.rank), strict=True))
    remaining_axes = (axis for axis in range(x.rank) if axis not in source_axes.values())
    order = [source_axes[axis] if axis in source_axes else next(remaining_axes) for axis in range(x.rank)]
    return g.transpose(x, order)


@op("BroadcastTo", "broadcast_to", "BroadcastTo")
def broadcast_to(x: Value, shape: Sequence[int]) -> Value:
    return g.broadcast(x, shape)


@op("Concatenate", "concat")
def concatenate(parts: list[Value], axis: int = 0) -> Value:
    return g.concatenate(parts, axis)


@op("Append")
def append(x: Value, y: Value, axis: int | None = None) -> Value:
    return g.concatenate([ravel(x), ravel(y)], 0) if axis is None else g.concatenate([x, y], axis)


@op("Stack", "stack")
def stack(parts: list[Value], axis: int = 0) -> Value:
    return g.stack(parts, axis)


@op("Hstack")
def hstack(parts: list[Value]) -> Value:
    return g.concatenate(parts, min(parts[0].rank - 1, 1))


@op("Vstack")
def vstack(parts: list[Value]) -> Value:
    return g.concatenate([x[None] if x.rank == 1 else x for x in parts], 0)


@op("Dstack")
def dstack(parts: list[Value]) -> Value:
    return g.concatenate([g.expand_dims(x, {1: (0, 2), 2: (2,)}.get(x.rank, ())) for x in parts], 2)


def _split_at_indices(x: Value, axis: int, indices: Sequence[int]) -> list[Value]:
    if len(indices) >= MAX_PARTS:
        raise LimitError(f"a tensor can be split into at most {MAX_PARTS:,} parts, got {len(indices) + 1:,}")
    return [g.slice_axis(x, axis, start, stop) for start, stop in pairwise([0, *indices, x.shape[axis]])]


@op("ArraySplit")
def array_split(x: Value, indices_or_sections: int | Sequence[int], axis: int = 0) -> list[Value]:
    if not isinstance(indices_or_sections, int):
        return _split_at_indices(x, axis, indices_or_sections)
    size, remainder = divmod(x.shape[axis], indices_or_sections)
    indices = [part * size + min(part, remainder) for part in range(1, min(indices_or_sections, MAX_PARTS + 1))]
    return _split_at_indices(x, axis, indices)


@op("Split")
def split(x: Value, indices_or_sections: int | Sequence[int], axis: int = 0) -> list[Value]:
    if isinstance(indices_or_sections, int) and x.shape[axis] % indices_or_sections:
        raise ShapeError(f"cannot split an axis of size {x.shape[axis]} into {indices_or_sections} equal parts")
    return array_split(x, indices_or_sections, axis)


@op(tf="split", raw="SplitV", num_or_size_splits="sizes", indices_or_sections="sizes", num_split="num")
def split_by_size(x: Value, sizes: int | Sequence[int], axis: int = 0, num: int | None = None) -> list[Value]:
    if isinstance(sizes, int):
        return split(x, sizes, axis)
    sizes = [x.shape[axis] - sum(sizes) - 1 if size == -1 else size for size in sizes]
    if sum(sizes) != x.shape[axis] or min(sizes) < 0:
        raise ShapeError(f"cannot split an axis of size {x.shape[axis]} into sizes {sizes}")
    return _split_at_indices(x, axis, list(accumulate(sizes[:-1])))


@op("Unstack", "unstack", "Unpack")
def unstack(x: Value, num: int | None = None, axis: int = 0) -> list[Value]:
    if x.shape[axis] > MAX_PARTS:
        raise LimitError(f"a tensor can be split into at most {MAX_PARTS:,} parts, got {x.shape[axis]:,}")
    leading_slices = [slice(None)] * g.normalize_axis(axis, x.rank)
    return [get_item(x, (*leading_slices, index)) for index in range(x.shape[axis])]


@op("Tile", "tile", "Tile", multiples="repeats")
def tile(x: Value, repeats: int | Sequence[int]) -> Value:
    repeats = _convert_to_list(repeats)
    x = g.expand_dims(x, range(max(len(repeats) - x.rank, 0)))
    for axis, count in enumerate(repeats, x.rank - len(repeats)):
        x = _repeat_along_axis(x, axis, count, axis)
    return x


def _repeat_along_axis(x: Value, axis: int, count: int, new_axis: int) -> Value:
    """Broadcast `x` to `count` copies along `new_axis`, and merge that axis into `axis`."""
    shape = (*x.shape[:axis], x.shape[axis] * count, *x.shape[axis + 1 :])
    if count == 1 or x.shape[axis] == 1:
        return g.broadcast(x, shape)
    return g.reshape(g.broadcast(g.expand_dims(x, new_axis), (*x.shape[:new_axis], count, *x.shape[new_axis:])), shape)


@op("Repeat", "repeat")
def repeat(x: Value, repeats: int | Sequence[int], axis: int | None = None) -> Value:
    if axis is None:
        x = ravel(x)
        axis = 0
    axis = g.normalize_axis(axis, x.rank)
    counts = _convert_to_list(repeats)
    if len(counts) == 1:
        return _repeat_along_axis(x, axis, counts[0], axis + 1)
    slices = zip(split(x, x.shape[axis], axis), counts, strict=True)
    return g.concatenate([_repeat_along_axis(part, axis, count, axis) for part, count in slices if count], axis)


@op("Flip", "reverse", "ReverseV2")
def flip(x: Value, axis: Axes = None) -> Value:
    flipped_axes = g.normalize_axes(axis, x.rank)
    return x[tuple(slice(None, None, -1 if axis in flipped_axes else 1) for axis in range(x.rank))]


register_unary_op(("Flipud", "", ""), lambda x: g.flip(x, 0))
register_unary_op(("Fliplr", "", ""), lambda x: g.flip(x, 1))


@op("Roll", "roll", "Roll")
def roll(x: Value, shift: int | Sequence[int], axis: Axes = None) -> Value:
    if axis is None:
        return g.reshape(roll(ravel(x), shift, 0), x.shape)
    axes = _convert_to_list(axis)
    for roll_axis, offset in zip(axes, [shift] * len(axes) if isinstance(shift, int) else shift, strict=True):
        if offset % x.shape[roll_axis]:
            x = g.concatenate(_split_at_indices(x, roll_axis, [-offset % x.shape[roll_axis]])[::-1], roll_axis)
    return x


@op("Rot90")
def rot90(x: Value, k: int = 1, axes: Sequence[int] = (0, 1)) -> Value:
    for _ in range(k % 4):
        x = g.swap_axes(g.flip(x, axes[1]), *axes)
    return x


@op("Pad", "pad", "Pad", pad_width="paddings")
def pad(x: Value, paddings: Sequence[Sequence[int]], mode: str = "constant", constant_values: float = 0) -> Value:
    paddings = list(paddings) * x.rank if len(paddings) == 1 else list(paddings)
    if mode.lower() == "constant":
        return g.pad(x, paddings, constant_values)
    edge_offset = {"reflect": 1, "symmetric": 0}[mode.lower()]
    for axis, ((before, after), size) in enumerate(zip(paddings, x.shape, strict=True)):
        if not 0 <= min(before, after) <= max(before, after) <= size - edge_offset:
            raise ShapeError(f"cannot mirror {max(before, after)} elements of an axis of size {size}")
        head = g.slice_axis(x, axis, edge_offset, edge_offset + before)
        tail = g.slice_axis(x, axis, size - edge_offset - after, size - edge_offset)
        x = g.concatenate([part for part in (g.flip(head, axis), x, g.flip(tail, axis)) if part.shape[axis]], axis)
    return x


# Raw ops whose operand order differs from that of their tf functions.


@op(raw="ConcatV2")
def raw_concatenate(*operands: Value) -> Value:
    return g.concatenate(operands[:-1], evaluate_static(operands[-1]))


@op(raw="Pack")
def raw_stack(*parts: Value, axis: int = 0) -> Value:
    return g.stack(parts, axis)


@op(raw="Split")
def raw_split(axis: int, x: Value, num_split: int) -> list[Value]:
    return split(x, num_split, axis)


@op(raw="PadV2 MirrorPad")
def raw_pad(x: Value, paddings: Sequence[Sequence[int]], constant_values: float = 0, mode: str = "constant") -> Value:
    return pad(x, paddings, mode, constant_values)
