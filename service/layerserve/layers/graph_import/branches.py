"""Calls, conditionals and assertions.

A condition that is known while the model is lowered selects its branch. For one that depends on the data, both branches
are computed and their results selected if that is safe. Otherwise the model is planned once for each outcome.
"""

from collections.abc import Sequence
from functools import partial

from layerserve import graph as g
from layerserve.errors import InputError, ModelError, ShapeError, UnsupportedError
from layerserve.graph import Value
from layerserve.graph.value import get_scope_name
from layerserve.layers.framework_ops.graph_nodes import DynamicTensor
from layerserve.layers.graph_import.lowering import (
    DEAD,
    Assertion,
    GraphLowering,
    Tensor,
    node_handler,
    try_evaluate_scalar,
)
from layerserve.layers.graph_import.selection import CALL_OPS, CASE_OPS, IF_OPS, Block, Step
from layerserve.spec import Array
from layerserve.utils.formatting import truncate_text

# The ops that raise an error for some data, which the condition may exist to exclude.
_FALLIBLE_OPS = ("gather", "take_along_axis", "scatter_add", "host", "scan")
_MAX_MESSAGE_LENGTH = 300


@node_handler(*CALL_OPS)
def lower_call(lowering: GraphLowering, step: Step, inputs: list[Tensor]) -> list[Tensor]:
    return lowering.lower_block(step.blocks[0], inputs)


def _choose_branch(lowering: GraphLowering, selector: Tensor, assumed_value: int) -> int:
    lowering.branch_choices.append(lowering.resolve_scalar(selector, assumed_value))
    return lowering.branch_choices[-1]


@node_handler(*CASE_OPS)
def lower_case(lowering: GraphLowering, step: Step, inputs: list[Tensor]) -> list[Tensor]:
    index = _choose_branch(lowering, inputs[0], 0)
    return lowering.lower_block(step.blocks[index if 0 <= index < len(step.blocks) else -1], inputs[1:])


@node_handler(*IF_OPS)
def lower_if(lowering: GraphLowering, step: Step, inputs: list[Tensor]) -> list[Tensor]:
    condition = lowering.context.convert_to_static(inputs[0])
    condition = g.constant(condition.size > 0) if condition.rank else g.cast(condition, "bool")
    arguments = inputs[1:]
    assumed_value = True
    if try_evaluate_scalar(condition) is None:
        results = [_try_lower_branch(lowering, block, arguments) for block in step.blocks]
        if results[0] and results[1] and (outputs := _try_select(condition, results[0][0], results[1][0])) is not None:
            for (_, assertions), is_skipped in ((results[0], ~condition), (results[1], condition)):
                lowering.assertions += [
                    Assertion(is_skipped if check is is_skipped else is_skipped | check, message)
                    for check, message in assertions
                ]
            return outputs
        assumed_value = bool(results[0] or not results[1])
    return lowering.lower_block(step.blocks[not _choose_branch(lowering, condition, assumed_value)], arguments)


def _try_lower_branch(
    lowering: GraphLowering, block: Block, arguments: Sequence[Tensor]
) -> tuple[list[Tensor], list[Assertion]] | None:
    """Return the outputs and the assertions of a branch, or None if it must not run when it is not selected."""
    assertion_count = len(lowering.assertions)
    static_values = {x: x.static_value for x in arguments if isinstance(x, DynamicTensor)}
    try:
        with lowering.forbid_side_effects():
            outputs = lowering.lower_block(block, arguments)
    except UnsupportedError:
        raise
    except ModelError:
        for x, static_value in static_values.items():  # the dynamic dimensions of a new one were removed
            x.static_value = static_value
        return None
    assertions = lowering.assertions[assertion_count:]
    del lowering.assertions[assertion_count:]
    outer_values = {x for x in arguments if isinstance(x, Value)}
    results = [y for y in outputs if isinstance(y, Value)] + [assertion.condition for assertion in assertions]
    values = g.topological_sort(results, stop=outer_values)
    return None if any(x.op in _FALLIBLE_OPS and x not in outer_values for x in values) else (outputs, assertions)


def _try_select(condition: Value, if_true: list[Tensor], if_false: list[Tensor]) -> list[Tensor] | None:
    outputs = []
    for x, y in zip(if_true, if_false, strict=True):
        if x is not y and not (isinstance(x, Value) and isinstance(y, Value) and x.shape == y.shape):
            return None
        outputs.append(x if x is y else g.where(condition, x, y))
    return outputs


@node_handler("Switch", "RefSwitch")
def lower_switch(lowering: GraphLowering, step: Step, inputs: list[Tensor]) -> list[Tensor]:
    x, predicate = inputs
    return [DEAD, x] if _choose_branch(lowering, predicate, True) else [x, DEAD]


@node_handler("Merge", "RefMerge")
def lower_merge(lowering: GraphLowering, step: Step, inputs: list[Tensor]) -> list[Tensor]:
    return next([x, g.constant(index, "int32")] for index, x in enumerate(inputs) if x is not DEAD)


@node_handler("Assert")
def lower_assert(lowering: GraphLowering, step: Step, inputs: list[Tensor]) -> list[Tensor]:
    condition = lowering.context.convert_to_static(inputs[0])
    texts = [x.attrs["array"].item() for x in inputs[1:] if isinstance(x, Value) and x.dtype == "string" and not x.rank]
    message = f"an assertion failed: {truncate_text(' '.join(texts), _MAX_MESSAGE_LENGTH)}".rstrip(": ")
    is_true = try_evaluate_scalar(condition)
    if is_true is None:
        lowering.assertions.append(Assertion(condition, f'node "{get_scope_name()}": {message}'))
    elif not is_true:
        raise ShapeError(message)
    return []


def attach_assertions(y: Value, assertions: Sequence[Assertion]) -> Value:
    """Return `y`, computed only if all `assertions` hold."""
    if not assertions:
        return y
    checks = [(part, message) for condition, message in assertions for part in _split_condition(condition)]
    run = partial(_check_conditions, [message for _, message in checks])
    checked = g.host_callback(run, [y, *(part for part, _ in checks)], y.shape, y.dtype)
    return checked.replace_inputs(checked.inputs, is_identity=True)


def _check_conditions(messages: Sequence[str], y: Array, *conditions: Array) -> Array:
    for message, condition in zip(messages, conditions, strict=True):
        if not condition.all():
            raise InputError(message)
    return y


def _split_condition(condition: Value) -> list[Value]:
    """Return conditions that all hold if `condition` does, without reductions, so that rows stay independent."""
    parts = []
    pending = [condition]
    visited = set()
    while pending:
        if (x := _strip_scalar_ops(pending.pop())) in visited:
            continue
        visited.add(x)
        function = x.attrs.get("function")
        if function == "logical_and":
            pending += x.inputs
            continue
        if function in ("less", "less_equal") and x.size == 1:
            low, high = map(_strip_scalar_ops, x.inputs)
            if high.op == "reduce" and high.attrs["reducer"] == "min" and low.is_constant:
                x = g.elementwise(function, g.reshape(low, ()), high.inputs[0])  # this includes All
            elif low.op == "reduce" and low.attrs["reducer"] == "max" and high.is_constant:
                x = g.elementwise(function, low.inputs[0], g.reshape(high, ()))
        parts.append(x)
    return parts


def _strip_scalar_ops(x: Value) -> Value:
    return x.inputs[0] if x.op == "reshape" and x.size == 1 else x
