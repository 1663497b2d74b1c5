"""GraphProgram, the lowering of one signature of a graph, and LoadedGraph, what the signatures share."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from layerserve import graph as g
from layerserve.errors import ModelError, UnsupportedError
from layerserve.graph import Shape, Value
from layerserve.graph_spec import GraphSpec, NodeSpec
from layerserve.layers.framework_ops.graph_nodes import get_rejection_reason
from layerserve.layers.graph_import.branches import attach_assertions
from layerserve.layers.graph_import.frames import convert_frames
from layerserve.layers.graph_import.lowering import NODE_HANDLERS, GraphLowering, Resources
from layerserve.layers.graph_import.selection import BlockSelector
from layerserve.layers.graph_import.sources import TABLE_OPS, convert_dtype
from layerserve.layers.lowered_model import LoweredModel
from layerserve.spec import NUMPY_TYPES, Weight
from layerserve.utils.formatting import format_list, quote_value, truncate_text

_LOOP_OPS = ("Enter", "RefEnter", "Exit", "LoopCond", "NextIteration")


class LoadedGraph:
    """A graph whose variables are converted and whose initializers have run. It is pickled as its GraphSpec."""

    def __init__(self, spec: GraphSpec) -> None:
        self.spec = spec
        graph = convert_frames(spec)
        self.resources = resources = Resources(graph)
        for name, variable in graph.variables.items():
            if variable.array.dtype.kind != "c":
                dtype = convert_dtype(variable.array.dtype.name)
                array = np.asarray(variable.array, NUMPY_TYPES[dtype], order="C")
                weight = Weight(variable.name, array, variable.trainable)
                resources.variables[name] = value = g.parameter(weight, dtype)
                resources.weights[value] = weight
        self.variable_weights = list(resources.weights.values())
        # A failed initializer blocks only the signatures that use a table.
        self.initializer_error: ModelError | None = None
        self.initializer = BlockSelector(graph.functions).select_block(graph.nodes, [], [], graph.initializers)
        lowering = GraphLowering(resources, LoweredModel())
        try:
            lowering.lower_block(self.initializer, [])
        except ModelError as error:
            self.initializer_error = error
        resources.variables = lowering.variables

    def __reduce__(self) -> tuple[Any, ...]:
        return LoadedGraph, (self.spec,)


class GraphProgram:
    """The nodes of the signature `name`."""

    def __init__(self, graph: LoadedGraph, name: str) -> None:
        self.graph = graph
        self.name = name
        self.lowered_node_count = 0  # in all calls of `lower_signature`
        spec = graph.resources.graph
        self.signature = spec.signatures[name]
        self.block = BlockSelector(spec.functions).select_block(
            spec.nodes,
            [tensor.source for tensor in self.signature.inputs.values()],
            [tensor.source for tensor in self.signature.outputs.values()],
        )
        self.ops = {node.op for node in self.block.iter_nodes()}
        if graph.initializer_error and not self.ops.isdisjoint(TABLE_OPS):
            self.reject_unsupported_ops(graph.initializer.iter_nodes())
            raise graph.initializer_error
        if not self.ops.isdisjoint(_LOOP_OPS):
            self.reject_unsupported_ops()

    def __reduce__(self) -> tuple[Any, ...]:
        return GraphProgram, (self.graph, self.name)

    def lower_signature(
        self, lowered: LoweredModel, shapes: Sequence[Shape], variables: Mapping[str, Value] | None = None
    ) -> GraphLowering:
        """Set the inputs and outputs of `lowered`. Raises ModelError if a node cannot take `shapes`.

        The shape of a scalar input is (1,). `variables` replaces saved values.
        """
        arguments = []
        for (name, tensor), shape in zip(self.signature.inputs.items(), shapes, strict=True):
            lowered.inputs.append(g.placeholder(shape, convert_dtype(tensor.dtype or "float32"), name))
            is_scalar = tensor.shape == () and shape == (1,)
            arguments.append(g.reshape(lowered.inputs[-1], ()) if is_scalar else lowered.inputs[-1])
        lowering = GraphLowering(self.graph.resources, lowered)
        lowering.variables |= variables or {}
        try:
            outputs = lowering.lower_block(self.block, arguments)
        finally:
            self.lowered_node_count += lowering.node_count
        for name, y in zip(self.signature.outputs, outputs, strict=True):
            y = lowering.context.convert_to_static(lowering.read_reference(y))
            if not isinstance(y, Value):
                raise UnsupportedError(f"output {quote_value(name)}: expected a tensor, got a list or a resource")
            lowered.outputs.append(attach_assertions(y, lowering.assertions))
            lowered.masks.append(None)
        return lowering

    def reject_unsupported_ops(self, other_nodes: Iterable[NodeSpec] = ()) -> None:
        """Raise UnsupportedError, which names them all, if the signature or `other_nodes` have undefined ops."""
        names_by_op: dict[str, dict[str, None]] = defaultdict(dict)
        for node in (*self.block.iter_nodes(), *other_nodes):
            if node.op not in NODE_HANDLERS and get_rejection_reason(node.op):
                names_by_op[node.op][node.name] = None
        if names_by_op:
            descriptions = (
                f"{truncate_text(op)} ({format_list(list(names)[:3])}): {get_rejection_reason(op)}"
                for op, names in sorted(names_by_op.items())
            )
            raise UnsupportedError(
                f"signature {quote_value(self.name)} has ops that cannot be served: {'; '.join(descriptions)}"
            ) from None
