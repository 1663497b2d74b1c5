"""Emitters for the ops that run along an axis: reductions, softmax, layer normalization, argmax and argsort."""

import math

from layerserve import graph as g
from layerserve.engine.memory import View, get_float32_constant
from layerserve.engine.plan import Argument
from layerserve.engine.planner import Planner, register_emitter, register_preparer
from layerserve.graph import Value
from layerserve.graph.ops.epilogue import Epilogue
from layerserve.jit.compiler import Kernel
from layerserve.jit.target import LANES
from layerserve.kernels import reductions, rowwise


def emit_axis_reduction(planner: Planner, reducer: str, x: View, out: View, length: int, column_count: int) -> None:
    """Reduce a dense `x` [planes, length, column_count] to a dense `out` [planes, column_count]."""
    if column_count == 1:
        kernel = reductions.get_row_reduction_kernel(reducer)
        cycles = out.size * (20 + length / LANES)
        planner.emit_parallel_for(kernel, out.size, cycles, x=x, out=out, row_count=out.size, length=length)
        return
    strip_count = out.size // column_count * math.ceil(column_count / reductions.STRIP_WIDTH)
    planner.emit_parallel_for(
        reductions.get_column_reduction_kernel(reducer),
        strip_count,
        strip_count * (20 + 4 * length),
        x=x,
        out=out,
        strip_count=strip_count,
        length=length,
        column_count=column_count,
    )


@register_emitter("reduce")
def _emit_reduce(planner: Planner, x: Value) -> None:
    """Emit one step for each run of adjacent reduced axes, starting with the last run."""
    shape = list(x.inputs[0].shape)
    axes = list(x.attrs["axes"])
    source = planner.get_dense_view(x.inputs[0])
    while axes:
        first_axis = last_axis = axes.pop()
        while axes and axes[-1] == first_axis - 1:
            first_axis = axes.pop()
        length = math.prod(shape[first_axis : last_axis + 1])
        column_count = math.prod(shape[last_axis + 1 :])
        shape[first_axis : last_axis + 1] = [1] * (last_axis + 1 - first_axis)
        out = View.create_temporary(tuple(shape)) if axes else planner.bind_output(x, dense=True)
        if out.size:
            emit_axis_reduction(planner, x.attrs["reducer"], source, out, length, column_count)
        source = out


@register_emitter("cumulative_reduce")
def _emit_cumulative_reduce(planner: Planner, x: Value) -> None:
    axis = x.attrs["axis"]
    plane_count = math.prod(x.shape[:axis])
    column_count = math.prod(x.shape[axis + 1 :])
    planner.emit_parallel_for(
        reductions.get_cumulative_reduction_kernel(x.attrs["reducer"]),
        plane_count,
        4 * x.size / min(column_count, LANES),
        x=planner.get_dense_view(x.inputs[0]),
        out=planner.bind_output(x, dense=True),
        plane_count=plane_count,
        length=x.shape[axis],
        column_count=column_count,
    )


def _emit_rowwise_step(
    planner: Planner, kernel: Kernel, source: View, cycles_per_row: float, **arguments: Argument
) -> None:
    length = source.shape[-1]
    row_count = source.size // length
    planner.emit_parallel_for(
        kernel,
        row_count,
        row_count * cycles_per_row,
        x=source,
        x_row_offsets=source.get_offset_table(),
        row_count=row_count,
        length=length,
        **arguments,
    )


@register_preparer("softmax", "layer_norm")
def _prepare_in_place_normalization(planner: Planner, x: Value) -> None:
    """Let a matmul whose only consumer is `x` write into the output buffer of `x`."""
    source = x.inputs[0]
    if source.op == "matmul" and len(planner.graph.users[source]) == 1:
        planner.propose_output_buffer(source, planner.get_output_buffer(x))


@register_emitter("softmax")
def _emit_softmax(planner: Planner, x: Value) -> None:
    source = planner.get_dense_rows_view(x.inputs[0])
    out = planner.bind_output(x)
    _emit_rowwise_step(
        planner,
        rowwise.softmax,
        source,
        40 + 9 * math.ceil(x.shape[-1] / LANES),
        scratch=rowwise.NORMALIZATION_SCRATCH_SIZE,
        out=out,
        out_row_offsets=out.get_offset_table(),
    )


@register_emitter("layer_norm")
def _emit_layer_norm(planner: Planner, x: Value) -> None:
    source = planner.get_dense_rows_view(x.inputs[0])
    out = planner.bind_output(x)
    length = x.shape[-1]
    shift = Epilogue.from_value(x).bias
    _emit_rowwise_step(
        planner,
        rowwise.layer_norm,
        source,
        40 + 5 * math.ceil(length / LANES),
        scratch=rowwise.NORMALIZATION_SCRATCH_SIZE,
        out=out,
        out_row_offsets=out.get_offset_table(),
        epsilon=get_float32_constant(x.attrs["epsilon"]),
        scale=planner.get_dense_view(x.inputs[1] if len(x.inputs) > 1 else g.full((length,), 1)),
        shift=planner.get_dense_view(g.full((length,)) if shift is None else shift),
    )


@register_emitter("argmax")
def _emit_argmax(planner: Planner, x: Value) -> None:
    source = planner.get_dense_rows_view(x.inputs[0])
    cycles_per_row = 30 + 6 * math.ceil(source.shape[-1] / LANES)
    _emit_rowwise_step(planner, rowwise.argmax, source, cycles_per_row, out=planner.bind_output(x, dense=True))


@register_emitter("argsort")
def _emit_argsort(planner: Planner, x: Value) -> None:
    source = planner.get_dense_rows_view(x.inputs[0])
    length = source.shape[-1]
    out = planner.bind_output(x, dense=True)
    _emit_rowwise_step(planner, rowwise.argsort, source, 12 * length * math.log2(length + 1), scratch=length, out=out)
