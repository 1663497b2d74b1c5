"""The grouping of a graph's nodes by name scope. Keras opens one per layer, so the groups stand for the layers."""

from collections import defaultdict
from typing import NamedTuple

from layerserve.graph import Value, topological_sort
from layerserve.layers.graph_import.lowering import GraphLowering, NodeCall, Tensor, Variable
from layerserve.layers.graph_import.selection import WHILE_OPS
from layerserve.layers.graph_import.sources import IDENTITY_OPS
from layerserve.spec import FLOAT_DTYPES, Weight

_UNLISTED_OPS = {*IDENTITY_OPS, "Shape", "ShapeN", "Size", "Rank"}
# The op that describes a scope is the first of these that it has, or else its last one.
_MAIN_OPS = (
    *WHILE_OPS,
    *("Einsum", "DepthwiseConv2dNative", "Conv2D", "Conv3D", "Conv2DBackpropInput"),
    *("MatMul", "BatchMatMulV2", "ResourceGather", "GatherV2", "FusedBatchNormV3", "LookupTableFindV2"),
)


class NameScope(NamedTuple):
    name: str
    main_op: str
    inputs: tuple[str, ...]  # names of scopes and of the model's inputs
    parameter_count: int
    is_trainable: bool


def _is_computed(x: Tensor) -> bool:
    """Return whether `x` depends on the model's inputs, or is a list or a ragged tensor that may."""
    return not x.is_constant if isinstance(x, Value) else x is not None and not isinstance(x, Variable)


def _list_computing_calls(lowering: GraphLowering) -> list[tuple[NodeCall, list[Weight]]]:
    """Return the calls between the inputs and the outputs, each with the weights that it is the first to read."""
    resources = lowering.resources
    used_ids = {id(y.inputs[0] if y.attrs.get("is_identity") else y) for y in lowering.lowered.outputs}
    used_calls = []
    for call in reversed(lowering.node_calls):
        if call.op not in _UNLISTED_OPS and not used_ids.isdisjoint(id(y) for y in call.outputs if y is not None):
            used_ids.update(map(id, call.inputs))
            used_calls.append(call)
    calls = []
    visited: set[Value] = set()
    for call in reversed(used_calls):
        if any(map(_is_computed, call.inputs)) and any(map(_is_computed, call.outputs)):
            tensors = [resources.variables.get(x.name) if isinstance(x, Variable) else x for x in call.inputs]
            constants = [x for x in tensors if isinstance(x, Value) and x.is_constant]
            sources = set(topological_sort(constants, stop=visited)) - visited
            visited |= sources
            calls.append((call, [resources.weights[x] for x in sources if x in resources.weights]))
    return calls


def _name_scopes(calls: list[NodeCall]) -> list[str]:
    """Return the scope of each call: the first part of its path below the scopes that contain the whole model."""
    paths = [call.path.split("/") for call in calls]
    depth = 0
    while len({path[depth] for path in paths if len(path) > depth + 1}) == 1:
        direct_ops = {call.op for call, path in zip(calls, paths, strict=True) if len(path) == depth + 2}
        if not direct_ops.isdisjoint(WHILE_OPS) or all(len(path) <= depth + 2 for path in paths):
            break  # the scope is a layer
        depth += 1
    return [path[min(depth, len(path) - 1)] for path in paths]


def group_by_name_scope(lowering: GraphLowering) -> dict[NameScope, Value]:
    """Return each scope that computes a tensor for other scopes, in execution order, with its last such tensor.

    A float tensor is preferred, because a layer also passes on its mask.
    """
    calls = _list_computing_calls(lowering)
    producers = {id(x): (x.attrs["name"], -1) for x in lowering.lowered.inputs}  # the scope and the call's index
    ops: dict[str, list[str]] = defaultdict(list)
    inputs: dict[str, dict[str, None]] = defaultdict(dict)
    weights: dict[str, list[Weight]] = defaultdict(list)
    outputs: dict[str, tuple[tuple[bool, int], Value]] = {}

    def record_use(x: Tensor, consumer: str | None) -> None:
        scope, call_index = producers.get(id(x), (consumer, -1))
        if scope != consumer and consumer is not None:
            inputs[consumer][scope] = None
        if scope != consumer and isinstance(x, Value) and call_index >= 0:
            priority = (x.dtype in FLOAT_DTYPES, call_index)
            if scope not in outputs or priority > outputs[scope][0]:
                outputs[scope] = (priority, x)

    scopes = _name_scopes([call for call, _ in calls])
    for index, ((call, call_weights), scope) in enumerate(zip(calls, scopes, strict=True)):
        ops[scope].append(call.op)
        weights[scope] += call_weights
        for x in call.inputs:
            record_use(x, scope)
        producers |= {id(y): (scope, index) for y in call.outputs if _is_computed(y)}
    for y in lowering.lowered.outputs:
        record_use(y.inputs[0] if y.attrs.get("is_identity") else y, None)
    return {
        NameScope(
            name=scope,
            main_op=next((op for op in _MAIN_OPS if op in ops[scope]), ops[scope][-1]),
            inputs=tuple(inputs[scope]),
            parameter_count=sum(weight.array.size for weight in weights[scope]),
            is_trainable=any(weight.trainable for weight in weights[scope]),
        ): y
        for scope, (_, y) in sorted(outputs.items(), key=lambda item: item[1][0][1])
    }
