"""Analysis of a SavedModel's restore op, which alone states which checkpoint tensor belongs to which variable."""

from collections import deque
from collections.abc import Mapping
from dataclasses import dataclass
from typing import TypeAlias

from layerserve.errors import ModelError
from layerserve.formats.tensorflow.graphs import CALL_OPS, GraphReader, NodeTable
from layerserve.formats.tensorflow.schemas import Message
from layerserve.graph_spec import NodeOutput
from layerserve.spec import Array
from layerserve.utils.formatting import quote_value

ASSIGN_OPS = ("AssignVariableOp", "Assign")
_TABLE_IMPORT_OPS = ("LookupTableImportV2", "LookupTableImport")
_MAX_IDENTITY_CHAIN = 8


@dataclass(frozen=True)
class SavedTensor:
    key: str
    # Empty, or for one partition of a variable the full shape and each axis's start and length: "10 4 0,5:-".
    slice_spec: str

    def select_values(self, array: Array) -> Array:
        if not self.slice_spec:
            return array
        axes = [axis.partition(",") for axis in self.slice_spec.split()[-1].split(":")]
        return array[
            tuple(slice(int(start), int(start) + int(size)) if size else slice(None) for start, _, size in axes)
        ]


# The name of a node in the main graph, a checkpoint tensor, or None for any other value.
_Origin: TypeAlias = str | SavedTensor | None


def trace_restore_op(graph: GraphReader, op_name: str) -> dict[str, list[SavedTensor]]:
    """Return, by node name, what `op_name` restores: the tensor of a variable, or the keys and values of a table."""
    tensors: dict[str, list[SavedTensor]] = {}
    calls = deque([(_Scope(graph.nodes, None), _list_dependencies(graph.nodes, op_name.partition(":")[0]))])
    traced_functions: set[str] = set()  # each restores its own tensors, so it is called once
    while calls:
        scope, nodes = calls.popleft()
        for node in nodes:
            if node.op in ASSIGN_OPS or node.op in _TABLE_IMPORT_OPS:
                target, *origins = scope.trace_inputs(node)
                values = [origin for origin in origins if isinstance(origin, SavedTensor)]
                if isinstance(target, str) and len(values) == (1 if node.op in ASSIGN_OPS else 2):
                    tensors[target] = values
            elif node.op in CALL_OPS and (name := node.attr["f"].func.name) not in traced_functions:
                traced_functions.add(name)
                function, table = graph.open_function(name)
                names = (item.name for item in function.signature.input_arg)
                calls.append(
                    (_Scope(table, dict(zip(names, scope.trace_inputs(node), strict=False))), function.node_def)
                )
    # tf.saved_model.save() restores only a copy of each Keras 3 variable, while the signatures use the original.
    for node in graph.nodes.messages.values():
        if node.op == "AssignVariableOp" and node.input[0] in tensors:
            value = graph.nodes.get_message(node.input[1].partition(":")[0])
            if value.op == "ReadVariableOp":
                tensors.setdefault(value.input[0], tensors[node.input[0]])
    return tensors


def _list_dependencies(table: NodeTable, root_name: str) -> list[Message]:
    names = [root_name]
    seen_names = {root_name}
    for name in names:
        new_names = {text.lstrip("^").partition(":")[0] for text in table.get_message(name).input} - seen_names
        seen_names |= new_names
        names += sorted(new_names)
    return [table.messages[name] for name in names]


@dataclass(frozen=True)
class _Scope:
    """The main graph, or one call of a function with the origins of its `arguments`."""

    table: NodeTable
    arguments: Mapping[str, _Origin] | None

    def trace_inputs(self, node: Message) -> list[_Origin]:
        return [self._trace_output(self.table.resolve_output(text)) for text in node.input if not text.startswith("^")]

    def _trace_output(self, output: NodeOutput) -> _Origin:
        for _ in range(_MAX_IDENTITY_CHAIN):
            if self.arguments and output.node in self.arguments:
                return self.arguments[output.node]
            node = self.table.get_message(output.node)
            if node.op == "RestoreV2":
                return SavedTensor(*(self._read_string(node, text, output.index) for text in node.input[1:3]))
            if node.op != "Identity":
                return output.node if self.arguments is None else None
            output = self.table.resolve_output(node.input[0])
        return None

    def _read_string(self, restore_node: Message, text: str, index: int) -> str:
        node = self.table.read_node(self.table.resolve_output(text).node)
        if node.op != "Const" or not isinstance(value := node.attributes["value"].flat[index], str):
            raise ModelError(f"expected the tensor names of {quote_value(restore_node.name)} to be constant strings")
        return value
