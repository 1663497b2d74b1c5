"""The analysis of whether each output row of a graph depends only on the same input row.

Only then may a batch be split into chunks, or merged from several requests. The analysis traces the batch axis through
every op. It is conservative: a graph that it cannot trace runs unchunked.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

from layerserve.graph.value import Graph, Value


class _BatchLayout(NamedTuple):
    """The location of the batch in a value. A value that depends on no input has the layout None."""

    axis: int
    items_per_row: int  # the number of consecutive indices on `axis` that belong to one row


_INPUT_LAYOUT = _BatchLayout(0, 1)


class _DependentRowsError(Exception):
    pass


def has_independent_rows(graph: Graph) -> bool:
    """Return whether the rows of `graph` are independent.

    `graph` must be built for a batch of more than one row, preferably with a size that no other axis has.
    """
    batch_sizes = {x.shape[0] if x.rank else 0 for x in graph.inputs}
    if len(batch_sizes) != 1 or (row_count := batch_sizes.pop()) < 2:
        return False
    try:
        layouts = _BatchAxisTracer(row_count).trace_graph(graph, [_INPUT_LAYOUT] * len(graph.inputs))
    except _DependentRowsError:
        return False
    return all(
        x.shape[:1] == (row_count,) and (layout == _INPUT_LAYOUT or (layout is None and _is_uniform(x, 0)))
        for x, layout in zip(graph.outputs, layouts, strict=True)
    )


def _require_independence(condition: bool) -> None:
    if not condition:
        raise _DependentRowsError


def _is_uniform(x: Value, axis: int) -> bool:
    """Return whether `x`, which depends on no input, is provably the same at every index of `axis`."""
    pending = [(x, axis)]
    visited = set(pending)
    while pending:
        x, axis = pending.pop()
        if axis < 0 or x.shape[axis] == 1:
            continue
        if (operands := _trace_uniform_axis(x, axis)) is None:
            return False
        pending += set(operands) - visited
        visited.update(operands)
    return True


def _trace_uniform_axis(x: Value, axis: int) -> list[tuple[Value, int]] | None:
    """Return the inputs of `x`, each with an axis, that make `x` uniform on `axis` if they are. None if none do."""
    match x.op:
        case "broadcast" | "map" | "clip":
            return [(source, axis - x.rank + source.rank) for source in x.inputs]
        case "slice" | "reduce":
            return [(x.inputs[0], axis)]
        case "transpose":
            return [(x.inputs[0], x.attrs["order"][axis])]
        case "concatenate" if axis != x.attrs["axis"]:
            return [(source, axis) for source in x.inputs]
        case "conv" if axis == 0:
            return [(x.inputs[0], axis)]
        case "matmul" if axis < x.rank - 1 and x.inputs[1].rank == 2:
            return [(x.inputs[0], axis)]
        case "reshape":
            source = x.inputs[0]
            for source_axis, size in enumerate(source.shape):
                if size == x.shape[axis] and math.prod(source.shape[:source_axis]) == math.prod(x.shape[:axis]):
                    return [(source, source_axis)]
    return None


class _BatchAxisTracer:
    """Each method returns a value's layout from those of its inputs, or raises _DependentRowsError."""

    def __init__(self, row_count: int) -> None:
        self._row_count = row_count

    def trace_graph(self, graph: Graph, input_layouts: Sequence[_BatchLayout | None]) -> list[_BatchLayout | None]:
        layouts_by_value = dict(zip(graph.inputs, input_layouts, strict=True))
        for x in graph.non_constant_values:
            if x not in layouts_by_value:
                layouts = [layouts_by_value.get(source) for source in x.inputs]
                layouts_by_value[x] = self._trace_op(x, layouts) if any(layouts) else None
        return [layouts_by_value.get(x) for x in graph.outputs]

    def _trace_op(self, x: Value, layouts: list[_BatchLayout | None]) -> _BatchLayout | None:
        match x.op:
            case "result":
                return layouts[0]
            case "map" | "clip" | "stop_gradient" | "broadcast":
                return self._trace_broadcasting_op(x, layouts)
            case "concatenate" | "take_along_axis" | "softmax" | "layer_norm" | "argsort":
                layout = self._trace_broadcasting_op(x, layouts)
                _require_independence(layout.axis != x.attrs.get("axis", x.rank - 1))
                return layout
            case "matmul":
                return self._trace_matmul(x, layouts)
            case "scan":
                return self._trace_scan(x, layouts)
            case "host":
                _require_independence(x.attrs["rowwise"] and x.shape[:1] == (self._row_count,))
                _require_independence(all(layout in (_INPUT_LAYOUT, None) for layout in layouts))
                return _INPUT_LAYOUT
            case "gather" if layouts[0] is None and layouts[1]:
                return _BatchLayout(x.attrs["axis"] + layouts[1].axis, layouts[1].items_per_row)
        if layouts[0] is None or any(layouts[1:]):
            raise _DependentRowsError
        return self._trace_first_input(x, layouts[0])

    def _trace_first_input(self, x: Value, layout: _BatchLayout) -> _BatchLayout:
        """Trace an op of which only the first input contains the batch."""
        source = x.inputs[0]
        axis, items_per_row = layout
        match x.op:
            case "reshape":
                row_stride = items_per_row * math.prod(source.shape[axis + 1 :])
                for new_axis, size in enumerate(x.shape):
                    stride = math.prod(x.shape[new_axis + 1 :])
                    if stride and row_stride % stride == 0 and size == self._row_count * row_stride // stride:
                        return _BatchLayout(new_axis, row_stride // stride)
                raise _DependentRowsError
            case "transpose":
                return _BatchLayout(x.attrs["order"].index(axis), items_per_row)
            case "slice":
                _require_independence(x.attrs["ranges"][axis] == range(source.shape[axis]))
            case "pad":
                _require_independence(x.shape[axis] == source.shape[axis])
            case "reduce":
                _require_independence(axis not in x.attrs["axes"])
            case "cumulative_reduce" | "resample" | "gather":
                _require_independence(axis != x.attrs["axis"])
                return _BatchLayout(axis if axis < x.attrs["axis"] else axis + x.rank - source.rank, items_per_row)
            case "argmax":
                _require_independence(axis < x.rank)
            case _:
                _require_independence(x.op in ("conv", "conv_transpose", "pool") and axis == 0)
        return layout

    @staticmethod
    def _trace_broadcasting_op(x: Value, layouts: list[_BatchLayout | None]) -> _BatchLayout:
        """Trace an op whose inputs are aligned at their last axis."""
        operands = list(zip(x.inputs, layouts, strict=True))
        aligned_layouts = {
            _BatchLayout(layout.axis + x.rank - source.rank, layout.items_per_row)
            for source, layout in operands
            if layout is not None
        }
        _require_independence(len(aligned_layouts) == 1)
        result = aligned_layouts.pop()
        for source, layout in operands:
            _require_independence(layout is not None or _is_uniform(source, result.axis - x.rank + source.rank))
        return result

    def _trace_matmul(self, x: Value, layouts: list[_BatchLayout | None]) -> _BatchLayout:
        left, right = layouts
        if right is None and left is not None and left.axis == x.inputs[0].rank - 2:
            return _BatchLayout(x.rank - 2, left.items_per_row)
        layout = self._trace_broadcasting_op(x, layouts)
        _require_independence(layout.axis < x.rank - 2)
        return layout

    def _trace_scan(self, x: Value, layouts: list[_BatchLayout | None]) -> _BatchLayout:
        outer_start = x.attrs["states"] + x.attrs["sequences"]
        scan_layout = next(filter(None, layouts))
        _require_independence(scan_layout.axis == 0)
        for source, layout in zip(x.inputs[:outer_start], layouts, strict=False):
            _require_independence(layout == scan_layout or (layout is None and _is_uniform(source, 0)))
        body_layouts: list[_BatchLayout | None] = [scan_layout] * outer_start
        batch_axis_size = self._row_count * scan_layout.items_per_row
        for source, layout in zip(x.inputs[outer_start:], layouts[outer_start:], strict=True):
            # An outer value that has a batch axis but depends on no input, such as zeros, also counts as rows.
            is_uniform_batch = layout is None and source.shape[:1] == (batch_axis_size,) and _is_uniform(source, 0)
            body_layouts.append(scan_layout if is_uniform_batch else layout)
        _require_independence(all(layout == scan_layout for layout in self.trace_graph(x.attrs["body"], body_layouts)))
        return scan_layout
