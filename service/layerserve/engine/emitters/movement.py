"""Emitters for concatenation, padding and indexing.

Where possible, the producer of a concatenated or padded value writes it directly into the larger array.
"""

import math
from collections.abc import Sequence
from typing import TypeAlias

import numpy as np

from layerserve.engine.memory import View, get_float32_constant, get_int32_constant, get_storage_dtype
from layerserve.engine.planner import Planner, register_emitter, register_preparer
from layerserve.graph import Value
from layerserve.graph.interpreter import format_id_error_prefix
from layerserve.jit.target import LANES
from layerserve.kernels import elementwise, indexing
from layerserve.spec import Array

Padding: TypeAlias = Sequence[tuple[int, int]]  # (before, after) for each axis
_MAX_FILL_RUN_ITEMS = 8192


def _get_input_slices(x: Value, out: View) -> list[tuple[Value, View]]:
    """Pair each input of the concatenation or interleaving `x` with the slice of `out` that it occupies."""
    if x.op == "interleave":
        return list(zip(x.inputs, map(out.slice_axes, x.attrs["ranges"]), strict=True))
    axis = x.attrs["axis"]
    ranges = list(map(range, x.shape))
    slices = []
    start = 0
    for part in x.inputs:
        ranges[axis] = range(start, start + part.shape[axis])
        slices.append((part, out.slice_axes(ranges)))
        start += part.shape[axis]
    return slices


@register_preparer("concatenate", "interleave")
def _prepare_concatenation(planner: Planner, x: Value) -> None:
    for part, target in _get_input_slices(x, planner.get_output_buffer(x)):
        planner.propose_output_buffer(part, target)


@register_emitter("concatenate", "interleave")
def _emit_concatenation(planner: Planner, x: Value) -> None:
    for part, target in _get_input_slices(x, planner.bind_output(x)):
        planner.copy_if_needed(part, target)


def _has_padding(padding: Padding) -> bool:
    return any(map(any, padding))


def _slice_interior(padded: View, padding: Padding, steps: Sequence[int] | None = None) -> View:
    axes = zip(padded.shape, padding, steps or [1] * len(padding), strict=True)
    return padded.slice_axes([range(before, size - after, step) for size, (before, after), step in axes])


def _create_padded_temporary(x: Value, padding: Padding) -> View:
    shape = tuple(before + size + after for size, (before, after) in zip(x.shape, padding, strict=True))
    return View.create_temporary(shape, get_storage_dtype(x))


def prepare_padding(planner: Planner, consumer: Value, padding: Padding) -> None:
    """Propose that the first input of `consumer` be written directly into the interior of a padded array."""
    if _has_padding(padding):
        x = consumer.inputs[0]
        padded = planner.padded_inputs[consumer] = _create_padded_temporary(x, padding)
        planner.propose_output_buffer(x, _slice_interior(padded, padding))


def get_padded_input(planner: Planner, consumer: Value, padding: Padding, fill_value: float = 0.0) -> View:
    """Emit the steps that pad the first input of `consumer`, and return the result, whose last axis is dense."""
    x = consumer.inputs[0]
    if not _has_padding(padding):
        return planner.get_dense_rows_view(x)
    padded = planner.padded_inputs.get(consumer)
    if padded is None:
        padded = _create_padded_temporary(x, padding)
    interior = _slice_interior(padded, padding)
    planner.copy_if_needed(x, interior)
    runs = []
    for axis, (before, after) in enumerate(padding):
        if before or after:
            outer_offset = sum(padding[outer_axis][0] * padded.strides[outer_axis] for outer_axis in range(axis))
            starts = interior.compute_offsets(0, axis) + outer_offset
            stride = padded.strides[axis]
            for first_index, width in ((0, before), (padded.shape[axis] - after, after)):
                if width:
                    runs.append(np.stack([starts + first_index * stride, np.full_like(starts, width * stride)], 1))
    emit_fill(planner, padded, fill_value, x.dtype, np.concatenate(runs))
    return padded


def emit_fill(
    planner: Planner, out: View, fill_value: float, dtype: str = "float32", runs: Array | None = None
) -> None:
    """Write `fill_value` over `runs` of (offset, length) in `out`, or over all of a dense `out` if `runs` is None."""
    if runs is None:
        starts = np.arange(0, out.size, _MAX_FILL_RUN_ITEMS)
        runs = np.stack([starts, np.minimum(_MAX_FILL_RUN_ITEMS, out.size - starts)], 1)
    elif planner.thread_count > 1:  # sorted by offset, so that each thread fills the part that it reads next
        runs = runs[np.argsort(runs[:, 0])]
    if dtype == "int32":
        fill_vector = get_int32_constant((int(fill_value),) * LANES)
    else:
        fill_vector = get_float32_constant(*[fill_value] * LANES)
    planner.emit_parallel_for(
        elementwise.fill_runs,
        len(runs),
        int(runs[:, 1].sum()) / 4 + 10 * len(runs),
        out=out,
        runs=get_int32_constant(runs),
        run_count=len(runs),
        fill_vector=fill_vector,
    )


@register_preparer("pad")
def _prepare_pad(planner: Planner, x: Value) -> None:
    if set(x.attrs["steps"]) == {1}:
        prepare_padding(planner, x, x.attrs["widths"])


@register_emitter("pad")
def _emit_pad(planner: Planner, x: Value) -> None:
    padding = x.attrs["widths"]
    steps = x.attrs["steps"]
    if set(steps) == {1} and x.inputs[0].size:
        planner.views[x] = get_padded_input(planner, x, padding, x.attrs["fill"])
    else:
        out = planner.bind_output(x, dense=True)
        emit_fill(planner, out, x.attrs["fill"], x.dtype)
        planner.copy_if_needed(x.inputs[0], _slice_interior(out, padding, steps))


def _get_id_error_code(planner: Planner, x: Value, axis_size: int) -> int:
    return planner.context.get_error_code(format_id_error_prefix(x, axis_size))


@register_emitter("gather", "take_along_axis")
def _emit_gather(planner: Planner, x: Value) -> None:
    table, ids = x.inputs
    axis = x.attrs.get("axis", table.rank - 1)
    row_length = math.prod(table.shape[axis + 1 :])
    row_count = x.size // row_length
    id_count = ids.size if x.op == "gather" else ids.shape[-1]
    table_view = planner.get_dense_view(table)
    ids_view = planner.get_dense_view(ids)
    out = planner.bind_output(x, dense=table.rank - axis != 2)
    out_rows = out.try_reshape((row_count, row_length))
    planner.emit_parallel_for(
        indexing.gather,
        row_count,
        row_count * (10 + row_length / 2),
        table=table_view,
        ids=ids_view,
        out=out,
        out_row_offsets=(out if out_rows is None else out_rows).get_offset_table(),
        row_count=row_count,
        id_count=id_count,
        ids_plane_stride=0 if x.op == "gather" else id_count,
        axis_size=table.shape[axis],
        row_length=row_length,
        error_code=_get_id_error_code(planner, x, table.shape[axis]),
    )


@register_emitter("scatter_add")
def _emit_scatter_add(planner: Planner, x: Value) -> None:
    updates, ids = x.inputs
    axis = x.attrs["axis"]
    updates_view = planner.get_dense_view(updates)
    ids_view = planner.get_dense_view(ids)
    out = planner.bind_output(x, dense=True)
    emit_fill(planner, out, 0.0)
    planner.emit_step(
        indexing.scatter_add,
        updates.size / 2,
        updates=updates_view,
        ids=ids_view,
        out=out,
        plane_count=math.prod(x.shape[:axis]),
        id_count=ids.size,
        axis_size=x.shape[axis],
        row_length=math.prod(x.shape[axis + 1 :]),
        error_code=_get_id_error_code(planner, x, x.shape[axis]),
    )


@register_emitter("resample")
def _emit_resample(planner: Planner, x: Value) -> None:
    axis = x.attrs["axis"]
    tap_count = x.attrs["source_indices"].shape[1]
    row_count = math.prod(x.shape[: axis + 1])
    row_length = math.prod(x.shape[axis + 1 :])
    planner.emit_parallel_for(
        indexing.resample,
        row_count,
        row_count * math.ceil(row_length / LANES) * (4 + 2 * tap_count),
        x=planner.get_dense_view(x.inputs[0]),
        out=planner.bind_output(x, dense=True),
        tap_indices=View.from_array(x.attrs["source_indices"]),
        tap_weights=View.from_array(x.attrs["weights"]),
        tap_count=tap_count,
        row_count=row_count,
        input_size=x.inputs[0].shape[axis],
        output_size=x.shape[axis],
        row_length=row_length,
    )
