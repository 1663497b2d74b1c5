"""The construction of a `scan` from a loop's body.

Whatever depends on the counters but not on the states, such as the input projection of an RNN, is hoisted: it is
computed for all iterations before the loop, as a sequence. A sequence has its time axis at 1, or at 0 for a scalar.
"""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from layerserve import graph as g
from layerserve.errors import ModelError
from layerserve.graph import Value, interpreter
from layerserve.graph.ops.traits import ELEMENTWISE_OPS, VIEW_OPS
from layerserve.layers.framework_ops.creation import build_indices
from layerserve.layers.graph_import.patterns import merge_views


class Counter(NamedTuple):
    start: int
    step: int


class NotScannableError(ModelError):
    """The loop must be unrolled."""


def build_scan(
    states: Mapping[Value, tuple[Value, Value]], counters: Mapping[Value, Counter], items: Sequence[Value], length: int
) -> tuple[list[Value], list[Value]]:
    """Return the final states after `length` iterations, and each of `items` stacked on axis 0.

    `states` maps the placeholder of each state to its initial value and its next value. `counters` is by placeholder.
    """
    results = [*(next_state for _, next_state in states.values()), *items]
    values = g.topological_sort(results, include_constants=False)
    reversed_reads = [_is_reversed(x, counters, length) for x in values if x.op == "gather" and x.inputs[1] in counters]
    is_reversed = bool(reversed_reads) and all(reversed_reads)
    hoister = _Hoister(counters, length, is_reversed)
    varying_values = {*states, *counters}
    for x in values:
        if not varying_values.isdisjoint(x.inputs):
            if all(source in hoister.sequences or source not in varying_values for source in x.inputs):
                hoister.hoist_value(x)
            varying_values.add(x)

    # A view is free in the body, where several views can share one sequence.
    hoisted = {x: sequence for x, sequence in hoister.sequences.items() if x.op not in VIEW_OPS}
    body_values = g.topological_sort(results, stop=hoisted, include_constants=False)
    sequences = {x: hoisted[x] if x.rank else hoisted[x][None] for x in body_values if x in hoisted}
    if any(
        (interpreter.is_host_only(x) and x not in hoisted) or x.dtype not in ("float32", "int32", "bool")
        for x in (*states, *(x for x in body_values if x in varying_values), *items)
    ):
        raise NotScannableError

    def run_step(body_states: list[Value], body_items: list[Value]) -> tuple[list[Value], list[Value]]:
        replacements = {x: g.reshape(item, x.shape) for x, item in zip(sequences, body_items, strict=False)}
        replacements |= {x: g.reshape(state, x.shape) for x, state in zip(states, body_states, strict=True)}
        outputs = [y if y.rank else y[None] for y in g.substitute_values(results, replacements)]
        return outputs[: len(states)], outputs[len(states) :]

    initial_states = [x if x.rank else x[None] for x, _ in states.values()]
    row_count = initial_states[0].shape[0] if states else 1
    scanned = list(sequences.values()) or [g.full((row_count, length))]  # a scan takes its length from a sequence
    final_states, stacked_items = g.scan(run_step, initial_states, scanned, is_reversed)
    stacked_items = [g.move_axis(y, 1, 0) if x.rank else y[0] for x, y in zip(items, stacked_items, strict=True)]
    return (
        [g.reshape(y, x.shape) for x, y in zip(states, final_states, strict=True)],
        [g.flip(y, 0) if is_reversed else y for y in stacked_items],
    )


def _try_slice_table(gather: Value, counter: Counter, length: int) -> Value | None:
    """Return the slices that `gather` reads with `counter` as one view, or None if one is out of range."""
    table = gather.inputs[0]
    indices = range(counter.start, counter.start + counter.step * length, counter.step)
    axis = gather.attrs["axis"]
    if min(indices[0], indices[-1]) < 0 or max(indices[0], indices[-1]) >= table.shape[axis]:
        return None
    ranges = [indices if other == axis else range(size) for other, size in enumerate(table.shape)]
    return merge_views(g.strided_slice(table, ranges))


def _is_reversed(gather: Value, counters: Mapping[Value, Counter], length: int) -> bool:
    view = _try_slice_table(gather, counters[gather.inputs[1]], length)
    return view is not None and view.op == "slice" and view.attrs["ranges"][gather.attrs["axis"]].step < 0


class _Hoister:
    """Builds sequences. With `is_reversed`, they are in the order of a reverse scan: the first iteration is last."""

    def __init__(self, counters: Mapping[Value, Counter], length: int, is_reversed: bool) -> None:
        self._length = length
        self._counters = {
            x: Counter(start + step * (length - 1), -step) if is_reversed else Counter(start, step)
            for x, (start, step) in counters.items()
        }
        self.sequences = {
            x: g.cast(build_indices(length), x.dtype) * step + start for x, (start, step) in self._counters.items()
        }

    def hoist_value(self, x: Value) -> None:
        """Add the sequence of `x`, if its op has a rule. Each of its inputs has a sequence or is invariant."""
        with g.name_scope(x.layer_name):
            if (sequence := self._try_build_sequence(x)) is not None:
                self.sequences[x] = sequence

    def _try_build_sequence(self, x: Value) -> Value | None:
        shape = (*x.shape[:1], self._length, *x.shape[1:])
        if x.op in ELEMENTWISE_OPS:
            return Value(x.op, [self._align_operand(source, x.rank) for source in x.inputs], shape, x.dtype, **x.attrs)
        if x.op == "broadcast":
            return g.broadcast(self._align_operand(x.inputs[0], x.rank), shape)
        source = x.inputs[0]
        if x.op == "gather" and source not in self.sequences:
            ids = x.inputs[1]
            axis = x.attrs["axis"]
            result = _try_slice_table(x, self._counters[ids], self._length) if ids in self._counters else None
            if result is None:
                result = g.gather(source, self.sequences[ids], axis)
            return merge_views(g.move_axis(result, axis + min(ids.rank, 1), min(x.rank, 1)))
        if any(other in self.sequences for other in x.inputs[1:]) or not (x.rank and source.rank):
            return None
        sequence = self.sequences[source]
        if x.op == "reshape" and x.shape[0] == source.shape[0]:
            return g.reshape(sequence, shape)
        if x.op == "transpose" and x.attrs["order"][0] == 0:
            return g.transpose(sequence, [0, 1, *(axis + 1 for axis in x.attrs["order"][1:])])
        if x.op == "slice":
            return g.strided_slice(sequence, [x.attrs["ranges"][0], range(self._length), *x.attrs["ranges"][1:]])
        if x.op == "matmul" and x.inputs[1].rank == 2:
            return sequence @ x.inputs[1]
        if x.op == "conv":
            frames = g.reshape(sequence, (source.shape[0] * self._length, *source.shape[1:]))
            return g.reshape(g.conv(frames, x.inputs[1], x.attrs["window"], x.attrs["groups"]), shape)
        return None

    def _align_operand(self, x: Value, result_rank: int) -> Value:
        """Return the invariant `x` or its sequence, so that it broadcasts to a sequence of items of `result_rank`."""
        if x not in self.sequences:
            return g.expand_dims(x, 1) if x.rank == result_rank > 0 else x
        if x.rank == result_rank:
            return self.sequences[x]
        time_major = g.move_axis(self.sequences[x], min(x.rank, 1), 0)
        return g.reshape(time_major, (1, self._length, *[1] * (result_rank - 1 - x.rank), *x.shape))
