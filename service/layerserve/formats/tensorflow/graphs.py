"""Conversion of a GraphDef and its functions to NodeSpecs. Only the nodes that are needed are decoded."""

import json
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import accumulate
from pathlib import Path
from typing import Any

import numpy as np

from layerserve.errors import LimitError, ModelError
from layerserve.formats.containers.limits import LimitTracker
from layerserve.formats.tensorflow.schemas import Message
from layerserve.formats.tensorflow.tensors import decode_attribute, decode_dtype, decode_shape, get_dtype_name
from layerserve.graph_spec import FunctionRef, FunctionSpec, NodeOutput, NodeSpec, SignatureTensor
from layerserve.spec import Array
from layerserve.utils.formatting import quote_value

CALL_OPS = ("PartitionedCall", "StatefulPartitionedCall")
VARIABLE_OPS = ("VarHandleOp", "VariableV2", "Variable")
PLACEHOLDER_OPS = ("Placeholder", "PlaceholderV2", "PlaceholderWithDefault")
# Written by scripts/write_op_registry.py.
_OP_REGISTRY: dict[str, dict[str, dict[str, Any]]] = json.loads(
    Path(__file__).with_name("op_registry.json").read_bytes()
)
# Up to this GraphDef version, a Placeholder's empty shape means an unknown rank.
_LAST_AMBIGUOUS_SHAPE_VERSION = 21
# A larger constant with one repeated value becomes a Fill, so that its size in memory follows its size in the file.
_MAX_SPLAT_ELEMENTS = 2**16


def create_constant(name: str, value: Array) -> NodeSpec:
    return NodeSpec(name, "Const", (), {"dtype": get_dtype_name(value), "value": value})


def create_identity(name: str, source: NodeOutput) -> NodeSpec:
    return NodeSpec(name, "Identity", (source,))


def count_outputs(op: str, get_attribute: Callable[[str], Any]) -> dict[str, int]:
    """Return the number of tensors in each output argument of `op`. An op with one output is not in the registry."""
    counts = {}
    for name, size_attribute in _OP_REGISTRY.get(op, {}).get("outputs", {"": ""}).items():
        size = get_attribute(size_attribute) if size_attribute else 1
        counts[name] = len(size) if isinstance(size, list) else int(size or 0)
    return counts


class NodeTable:
    """The nodes of a graph or function by name. An entry of `specs` takes precedence over the saved node."""

    def __init__(self, nodes: Sequence[Message], graph: "GraphReader", parameters: Iterable[str] = ()) -> None:
        graph.tracker.add_graph_nodes(len(nodes))
        self._graph = graph
        self.tracker = graph.tracker
        self.parameters = set(parameters)
        self.messages = {node.name: node for node in nodes}
        self.specs: dict[str, NodeSpec] = {}
        self._output_offsets: dict[str, dict[str, int]] = {}
        if len(self.messages.keys() - self.parameters) < len(nodes):
            raise ModelError("the graph is invalid: two of its nodes have the same name")

    def get_message(self, name: str) -> Message:
        if name not in self.messages:
            raise ModelError(f"the graph is invalid: it refers to node {quote_value(name)}, which does not exist")
        return self.messages[name]

    def read_node(self, name: str) -> NodeSpec:
        if name not in self.specs:
            self.tracker.add_entries(1)
            self.specs[name] = self._decode_node(self.get_message(name))
        return self.specs[name]

    def _decode_node(self, node: Message) -> NodeSpec:
        op = node.op
        attributes = dict(_OP_REGISTRY.get(op, {}).get("defaults", {}))
        for key in sorted(node.attr):
            if not key.startswith("_"):
                attributes[key] = decode_attribute(node.name, node.attr[key], self.tracker)
        if op == "Placeholder" and attributes["shape"] == () and self._graph.version <= _LAST_AMBIGUOUS_SHAPE_VERSION:
            attributes["shape"] = None
        if function := self._graph.library.get(op):
            self.tracker.add_graph_nodes(len(function.signature.output_arg))
            attributes = {
                "f": FunctionRef(op),
                "Tout": [decode_dtype(item.type) for item in function.signature.output_arg],
            }
            op = "PartitionedCall"
        inputs = tuple(self.resolve_output(text) for text in node.input if not text.startswith("^"))
        control_names = (text[1:] for text in node.input if text.startswith("^"))
        control_inputs = tuple(name for name in control_names if name not in self.parameters)
        return NodeSpec(node.name, op, inputs, attributes, control_inputs)

    def resolve_output(self, text: str) -> NodeOutput:
        """Return the output that `text` names: "node", "node:index" or, in a function, "node:argument:index"."""
        name, *parts = text.split(":")
        index = int(parts.pop()) if parts and parts[-1].isdecimal() else 0
        if not parts:
            return NodeOutput(name, index)
        offsets = self._get_output_offsets(name)
        if len(offsets) > 1 and parts[0] not in offsets:
            raise ModelError(f"the graph is invalid: it refers to {quote_value(text)}, which is not an output")
        return NodeOutput(name, offsets.get(parts[0], 0) + index)

    def _get_output_offsets(self, name: str) -> dict[str, int]:
        """Return the index of the first tensor in each output argument of a node."""
        if name not in self._output_offsets:
            node = self.get_message(name)
            if function := self._graph.library.get(node.op):
                self.tracker.add_graph_nodes(len(function.signature.output_arg))
                counts = {argument.name: 1 for argument in function.signature.output_arg}
            else:
                counts = count_outputs(node.op, lambda key: decode_attribute(name, node.attr[key], self.tracker))
            self._output_offsets[name] = dict(zip(counts, accumulate(counts.values(), initial=0), strict=False))
        return self._output_offsets[name]

    def sort_nodes(self, root_names: Iterable[str]) -> dict[str, NodeSpec]:
        """Return the nodes that `root_names` depend on, each after its inputs. Raises ModelError for a cycle."""
        nodes: dict[str, NodeSpec] = {}
        roots = list(root_names)
        started_names: set[str] = set()
        for root_name in roots:
            stack = [(root_name, False)]
            while stack:
                name, has_inputs = stack.pop()
                if name in nodes or name in self.parameters:
                    continue
                node = self.read_node(name)
                if has_inputs:
                    nodes |= {part.name: part for part in _expand_splat(node)}
                    continue
                if name in started_names:
                    raise ModelError(f"the graph is invalid: node {quote_value(name)} depends on itself")
                started_names.add(name)
                stack.append((name, True))
                for source in reversed([*(output.node for output in node.inputs), *node.control_inputs]):
                    if source in self.messages and self.messages[source].op.endswith("NextIteration"):
                        roots.append(source)  # the back edge of a TensorFlow 1 loop
                    else:
                        stack.append((source, False))
        return nodes

    def describe_tensor(self, source: NodeOutput, tensor_info: Message = None) -> SignatureTensor:
        """Return the dtype and shape that a signature's `tensor_info` states, or else those of the placeholder."""
        node = self.read_node(source.node)
        attributes = node.attributes if node.op in PLACEHOLDER_OPS else {}
        dtype = decode_dtype(tensor_info.dtype) if tensor_info and tensor_info.dtype else attributes.get("dtype")
        shape = decode_shape(tensor_info.tensor_shape) if tensor_info and tensor_info.HasField("tensor_shape") else None
        shape = attributes.get("shape") if shape is None else shape
        if not isinstance(dtype, str | None) or not isinstance(shape, tuple | None):
            raise ModelError(f"the graph is invalid: placeholder {quote_value(node.name)} has no valid dtype and shape")
        return SignatureTensor(source, dtype, shape)


def _expand_splat(node: NodeSpec) -> list[NodeSpec]:
    value = node.attributes.get("value")
    if not isinstance(value, np.ndarray) or value.size <= _MAX_SPLAT_ELEMENTS or any(value.strides):
        return [node]
    # The name of a saved node has no colon.
    dims = create_constant(f"{node.name}:dims", np.array(value.shape, np.int64))
    element = create_constant(f"{node.name}:value", value.flat[:1].reshape(()))
    return [
        dims,
        element,
        replace(node, op="Fill", inputs=(NodeOutput(dims.name), NodeOutput(element.name)), attributes={}),
    ]


class GraphReader:
    """A GraphDef. `nodes` is its main graph, and `functions` the functions that `read_functions` has read."""

    def __init__(self, graph_def: Message, tracker: LimitTracker) -> None:
        self.tracker = tracker
        self.version: int = graph_def.versions.producer
        tracker.add_entries(len(graph_def.library.function))
        self.library = {function.signature.name: function for function in graph_def.library.function}
        self.nodes = NodeTable(graph_def.node, self)
        self.functions: dict[str, FunctionSpec] = {}
        # By function and node name, for a format that stores their values outside the graph.
        self.function_constants: dict[str, dict[str, NodeSpec]] = {}
        # The node count and the call depth of each function, with its calls expanded.
        self._expanded_sizes: dict[str, tuple[int, int]] = {}

    def open_function(self, name: str) -> tuple[Message, NodeTable]:
        if name not in self.library:
            raise ModelError(f"the graph is invalid: it calls function {quote_value(name)}, which does not exist")
        function = self.library[name]
        table = NodeTable(function.node_def, self, (item.name for item in function.signature.input_arg))
        table.specs |= self.function_constants.get(name, {})
        return function, table

    def read_functions(self, nodes: Mapping[str, NodeSpec], callers: tuple[str, ...] = ()) -> tuple[int, int]:
        """Read every function that `nodes` refer to. Return their node count and call depth, with calls expanded."""
        limits = self.tracker.limits
        node_count = len(nodes)
        depth = 0
        for name in _iter_function_names(nodes.values()):
            if name in callers:
                raise ModelError(f"function {quote_value(name)} is recursive, which is not supported")
            if name not in self.functions and len(callers) < limits.max_call_depth:
                function = self._read_function(name)
                self._expanded_sizes[name] = self.read_functions(function.nodes, (*callers, name))
                self.functions[name] = function
            callee_count, callee_depth = self._expanded_sizes.get(name, (0, 0))
            node_count += callee_count
            depth = max(depth, callee_depth + 1)
            if len(callers) + depth > limits.max_call_depth:
                raise LimitError(f"the graph's function calls are nested more than {limits.max_call_depth} levels deep")
        if node_count > limits.max_graph_nodes:
            raise LimitError(
                f"the model is too large: its graph has at least {node_count:,} nodes with the function calls "
                f"expanded, and the limit is {limits.max_graph_nodes:,}"
            )
        return node_count, depth

    def _read_function(self, name: str) -> FunctionSpec:
        function, table = self.open_function(name)
        outputs = tuple(table.resolve_output(function.ret[item.name]) for item in function.signature.output_arg)
        control_outputs = tuple(sorted(set(function.control_ret.values()) - table.parameters))
        nodes = table.sort_nodes([*(output.node for output in outputs), *control_outputs])
        parameters = {item.name: decode_dtype(item.type) for item in function.signature.input_arg}
        return FunctionSpec(name, parameters, nodes, outputs, control_outputs)


def _iter_function_names(nodes: Iterable[NodeSpec]) -> Iterator[str]:
    for node in nodes:
        for value in node.attributes.values():
            for item in value if isinstance(value, list) else [value]:
                if isinstance(item, FunctionRef):
                    yield item.name
