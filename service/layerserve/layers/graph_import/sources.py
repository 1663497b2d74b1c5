"""The ops for constants, shapes, variables and table handles, and those that pass their inputs on."""

from collections.abc import Sequence

import numpy as np

from layerserve import graph as g
from layerserve.errors import ShapeError
from layerserve.graph import Value
from layerserve.layers.framework_ops.definition import get_storage_dtype
from layerserve.layers.framework_ops.graph_nodes import DynamicTensor, lower_node
from layerserve.layers.graph_import.lowering import (
    MAX_FOLDED_SIZE,
    GraphLowering,
    Resources,
    Tensor,
    Variable,
    node_handler,
)
from layerserve.layers.graph_import.selection import Step
from layerserve.spec import FLOAT_DTYPES, NUMPY_TYPES, Array, DType, Weight

IDENTITY_OPS = ("Identity", "IdentityN", "RefIdentity", "StopGradient", "PreventGradient", "Snapshot")
TABLE_OPS = ("HashTable", "HashTableV2", "MutableHashTable", "MutableHashTableV2", "MutableDenseHashTableV2")


def convert_dtype(name: str) -> DType:
    """Return the run-time dtype for the dtype `name` of a graph."""
    return "string" if name in ("string", "object") else "int64" if name == "uint32" else get_storage_dtype(name)


def _create_constant(resources: Resources, name: str, array: Array) -> Value:
    if array.dtype.kind == "c":
        raise NotImplementedError(f"the dtype {array.dtype}")
    dtype = convert_dtype(array.dtype.name)
    if array.size > MAX_FOLDED_SIZE and not any(array.strides):
        return g.broadcast(g.constant(array.flat[0], dtype), array.shape)
    weight = Weight(name, np.asarray(array, NUMPY_TYPES[dtype], order="C"), trainable=False)
    # A parameter is identified without hashing its contents, but shape arithmetic cannot read it.
    is_parameter = dtype in FLOAT_DTYPES and array.size > MAX_FOLDED_SIZE
    value = g.parameter(weight, dtype) if is_parameter else g.constant(weight.array, dtype)
    # In a graph that has variables, the small constants are not weights.
    if dtype in FLOAT_DTYPES and array.size > (MAX_FOLDED_SIZE if resources.graph.variables else 1):
        resources.weights[value] = weight
    return value


@node_handler("Const", "HostConst")
def lower_constant(lowering: GraphLowering, step: Step, inputs: list[Tensor]) -> list[Tensor]:
    resources = lowering.resources
    node = step.node
    if node not in resources.constants:
        resources.constants.setdefault(node, _create_constant(resources, node.name, node.attributes["value"]))
    return [resources.constants[node]]


@node_handler("Placeholder", "PlaceholderV2")
def reject_placeholder(lowering: GraphLowering, step: Step, inputs: list[Tensor]) -> list[Tensor]:
    raise ShapeError("the outputs depend on this placeholder, which is not an input of the signature")


@node_handler(*IDENTITY_OPS, "PlaceholderWithDefault", "CheckNumerics", "CheckNumericsV2")
def pass_inputs(lowering: GraphLowering, step: Step, inputs: list[Tensor]) -> list[Tensor]:
    return inputs


@node_handler("NoOp", "Print", "PrintV2")
def skip_node(lowering: GraphLowering, step: Step, inputs: list[Tensor]) -> list[Tensor]:
    return inputs[:1]


@node_handler("Shape", "ShapeN", "Size", "Rank", "VariableShape")
def lower_shape(lowering: GraphLowering, step: Step, inputs: list[Tensor]) -> list[Tensor]:
    op = step.node.op
    attributes = step.node.attributes
    outputs = []
    for x in inputs:
        if isinstance(x, DynamicTensor):
            outputs += lower_node(lowering.context, "Shape" if op == "ShapeN" else op, [x], attributes)
            continue
        x = lowering.read_variable(x) if op == "VariableShape" else x
        numbers = x.size if op == "Size" else x.rank if op == "Rank" else x.shape
        outputs.append(g.constant(numbers, convert_dtype(attributes.get("out_type", "int32"))))
    return outputs


@node_handler("VarHandleOp", "VariableV2", "Variable")
def lower_variable(lowering: GraphLowering, step: Step, inputs: list[Tensor]) -> list[Tensor]:
    return [Variable(step.node.name, is_reference=step.node.op != "VarHandleOp")]


@node_handler("ReadVariableOp")
def read_variable(lowering: GraphLowering, step: Step, inputs: list[Tensor]) -> list[Tensor]:
    return [lowering.read_variable(inputs[0])]


@node_handler("VarIsInitializedOp")
def check_variable(lowering: GraphLowering, step: Step, inputs: list[Tensor]) -> list[Tensor]:
    return [g.constant(inputs[0].name in lowering.variables)]


@node_handler("AssignVariableOp", "AssignAddVariableOp", "AssignSubVariableOp", "Assign", "AssignAdd", "AssignSub")
def assign_variable(lowering: GraphLowering, step: Step, inputs: list[Tensor]) -> list[Tensor]:
    """Set the value that the later nodes of this call read. The next call starts from the saved value again."""
    variable, value = inputs
    value = lowering.context.convert_to_static(lowering.read_reference(value))
    if not isinstance(variable, Variable) or not isinstance(value, Value):
        raise ShapeError("expected a variable and a tensor")
    if operator := step.node.op.removeprefix("Assign").removesuffix("VariableOp"):
        (value,) = lowering.apply_op(operator, [lowering.read_variable(variable), value], {})
    lowering.variables[variable.name] = value
    return [variable]


@node_handler("ResourceGather", "ResourceGatherNd")
def gather_variable(lowering: GraphLowering, step: Step, inputs: list[Tensor]) -> Sequence[Tensor]:
    variable, indices = inputs
    table = lowering.read_variable(variable)
    if step.node.op == "ResourceGatherNd":
        return lowering.apply_op("GatherNd", [table, indices], {})
    batch_dims = step.node.attributes.get("batch_dims", 0)
    return lowering.apply_op("GatherV2", [table, indices, g.constant(batch_dims, "int32")], {"batch_dims": batch_dims})


@node_handler(*TABLE_OPS)
def get_table(lowering: GraphLowering, step: Step, inputs: list[Tensor]) -> list[Tensor]:
    node = step.node
    tables = lowering.resources.tables
    name = node.attributes.get("shared_name") or node.name
    if name not in tables:
        tables.setdefault(name, lowering.apply_op(node.op, inputs, node.attributes)[0])
    return [tables[name]]
