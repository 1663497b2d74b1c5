"""The `scan` op, which runs a body graph once per time step. Every recurrent layer, and its gradient, is a scan.

The inputs of a scan value, and those of its body, are the states, the sequences, and then the outer values. The scan
value has no array: each `result` op selects one of the body's outputs, which are the states and then the step outputs.
"""

from collections.abc import Callable, Sequence
from typing import TypeAlias

from layerserve.errors import ShapeError
from layerserve.graph.ops.sources import placeholder
from layerserve.graph.value import Graph, Value, substitute_values, topological_sort

StepFunction: TypeAlias = Callable[[list[Value], list[Value]], tuple[Sequence[Value], Sequence[Value]]]


def scan(
    step: StepFunction, states: Sequence[Value], sequences: Sequence[Value], reverse: bool = False
) -> tuple[list[Value], list[Value]]:
    """Run `step(states, items) -> (next_states, outputs)` along axis 1 of `sequences`, starting from `states`.

    Returns the final states, and each output stacked on axis 1. With `reverse`, the steps run from last to first, and
    each output still has the index of its item. `step` may use any outer value. Compute whatever does not depend on
    the states, such as a cell's input projection, on the full sequence before the scan: that is much faster.
    """
    lengths = {x.shape[1] if x.rank > 1 else 0 for x in sequences}
    if len(lengths) != 1 or 0 in lengths:
        raise ShapeError(f"expected sequences of one length, at least 1, got {[list(x.shape) for x in sequences]}")
    length = lengths.pop()
    body_states = [placeholder(x.shape, x.dtype) for x in states]
    items = [placeholder((x.shape[0], *x.shape[2:]), x.dtype) for x in sequences]
    next_states, outputs = step(list(body_states), list(items))
    if [(x.shape, x.dtype) for x in next_states] != [(x.shape, x.dtype) for x in states]:
        raise ShapeError(f"expected the step to return states like {list(states)}, got {list(next_states)}")

    body_outputs = [*next_states, *outputs]
    placeholders = {x: placeholder(x.shape, x.dtype) for x in _find_outer_values(body_outputs, [*body_states, *items])}
    body = Graph([*body_states, *items, *placeholders.values()], substitute_values(body_outputs, placeholders))
    loop = Value(
        "scan",
        [*states, *sequences, *placeholders],
        (),
        "float32",
        body=body,
        states=len(states),
        sequences=len(sequences),
        reverse=reverse,
    )
    shapes = [x.shape for x in states] + [(x.shape[0], length, *x.shape[1:]) for x in outputs]
    results = [Value("result", (loop,), shapes[index], x.dtype, position=index) for index, x in enumerate(body_outputs)]
    return results[: len(states)], results[len(states) :]


def _find_outer_values(body_outputs: list[Value], loop_variables: list[Value]) -> list[Value]:
    """Return the loop-invariant values that the body reads. Scalar constants are excluded, and stay in the body."""
    inner_values = set(loop_variables)
    operands: list[Value] = []
    for value in topological_sort(body_outputs, include_constants=False):
        if not inner_values.isdisjoint(value.inputs):
            inner_values.add(value)
            operands += value.inputs
    candidates = dict.fromkeys([*operands, *body_outputs])
    return [x for x in candidates if x not in inner_values and (x.op != "constant" or x.shape)]
