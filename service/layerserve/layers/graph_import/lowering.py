"""GraphLowering, which lowers the steps of a block in order, and the registry of the ops that it implements itself."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeAlias

from layerserve import graph as g
from layerserve.errors import InputError, LayerserveError, LimitError, ModelError, ShapeError, UnsupportedError
from layerserve.graph import Value, interpreter
from layerserve.graph_spec import GraphSpec, NodeOutput, NodeSpec
from layerserve.layers.framework_ops.graph_nodes import NodeContext, get_rejection_reason, is_random_op, lower_node
from layerserve.layers.framework_ops.static import MAX_STATIC_SIZE, DataDependentError, evaluate_constants
from layerserve.layers.graph_import.patterns import simplify_value
from layerserve.layers.graph_import.selection import CALL_OPS, Block, Step, check_node_count
from layerserve.layers.layer_context import MAX_ELEMENTS, MAX_RANK
from layerserve.layers.lowered_model import LoweredModel
from layerserve.spec import Array, Weight
from layerserve.utils.formatting import quote_value

# A Value, a DynamicTensor, a TensorList, a Variable or a LookupTable; or None if it is not used.
Tensor: TypeAlias = Any
NodeHandler: TypeAlias = Callable[["GraphLowering", Step, list[Tensor]], Sequence[Tensor]]

NODE_HANDLERS: dict[str, NodeHandler] = {}
# The output of a Switch that its predicate does not select, and of every node that depends on it.
DEAD = object()
# Results of constants up to this size are computed at once. It covers shapes, axes and paddings.
MAX_FOLDED_SIZE = 64
# Exceptions that an op raises for an attribute or an input that TensorFlow never writes.
_INVALID_NODE_ERRORS = (ArithmeticError, AttributeError, LookupError, TypeError, ValueError)


def node_handler(*ops: str) -> Callable[[NodeHandler], NodeHandler]:
    """Return a decorator that registers a function as the lowering of `ops`."""

    def register_handler(handler: NodeHandler) -> NodeHandler:
        NODE_HANDLERS.update(dict.fromkeys(ops, handler))
        return handler

    return register_handler


class Variable(NamedTuple):
    """The handle of a variable. A TensorFlow 1 reference is read by any op that does not assign to it."""

    name: str
    is_reference: bool


class Assertion(NamedTuple):
    """A check on the data: every element of `condition` must be true."""

    condition: Value
    message: str


class NodeCall(NamedTuple):
    """One lowered node, for the summary. `path` includes the name scopes of the calls around it."""

    path: str
    op: str
    inputs: Sequence[Tensor]
    outputs: Sequence[Tensor]


@dataclass
class Resources:
    """What all lowerings of a graph share. Only the initializers modify the variables and the tables."""

    graph: GraphSpec
    variables: dict[str, Value] = field(default_factory=dict)
    tables: dict[str, Tensor] = field(default_factory=dict)
    constants: dict[NodeSpec, Value] = field(default_factory=dict)
    weights: dict[Value, Weight] = field(default_factory=dict)


class GraphLowering:
    """The state of one lowering."""

    def __init__(self, resources: Resources, lowered: LoweredModel) -> None:
        self.resources = resources
        self.lowered = lowered
        self.context = NodeContext(lowered, resources.graph.assets)
        self.variables = dict(resources.variables)
        self.assertions: list[Assertion] = []
        self.node_calls: list[NodeCall] = []
        self.branch_choices: list[int] = []  # the outcome of each condition that was folded
        self.resolved_scalars: dict[Value, int] = {}
        self.node_count = 0
        self.random_node_count = 0
        self._scope = ""

    def lower_block(self, block: Block, arguments: Sequence[Tensor]) -> list[Tensor]:
        """Return the outputs of `block`. Raises ModelError if a node cannot take its inputs."""
        tensors: dict[NodeOutput | None, Tensor] = {None: None}
        tensors.update(zip(block.inputs, arguments, strict=True))
        dead_nodes: set[str] = set()

        def get_tensor(source: NodeOutput | None) -> Tensor:
            if source is None or source in tensors:
                return tensors[source]
            if source.node not in dead_nodes:
                raise ModelError(f"node {quote_value(source.node)} has no output {source.index}")
            return DEAD

        for step in block.steps:
            node = step.node
            inputs = list(map(get_tensor, step.inputs))
            is_merge = node.op in ("Merge", "RefMerge")
            if (all if is_merge else any)(x is DEAD for x in inputs) or (
                not is_merge and not dead_nodes.isdisjoint(node.control_inputs)
            ):
                dead_nodes.add(node.name)
                continue
            for index, y in enumerate(self._lower_step(step, inputs)):
                tensors.setdefault(NodeOutput(node.name, index), y)
        return list(map(get_tensor, block.outputs))

    def _lower_step(self, step: Step, inputs: list[Tensor]) -> Sequence[Tensor]:
        node = step.node
        self.node_count += 1 + len(inputs) // 16
        check_node_count(self.node_count)
        path = node.name if not self._scope or node.name.startswith(self._scope) else self._scope + node.name
        outer_scope = self._scope
        call_count = len(self.node_calls)
        try:
            with g.name_scope(path):
                if step.blocks:
                    self._scope = path[: path.rfind("/") + 1]
                if not node.op.startswith("Assign"):
                    inputs = list(map(self.read_reference, inputs))
                handler = NODE_HANDLERS.get(node.op)
                outputs = handler(self, step, inputs) if handler else self.apply_op(node.op, inputs, node.attributes)
        except NotImplementedError as error:
            raise UnsupportedError(f'node "{path}" ({node.op}): {error} is not supported') from None
        except (ShapeError, InputError) as error:  # an InputError is from an op on constants
            raise ModelError(f'node "{path}" ({node.op}): {error}') from error
        except LayerserveError:
            raise
        except _INVALID_NODE_ERRORS as error:
            raise ModelError(f'node "{path}" ({node.op}): invalid attributes or inputs: {error}') from error
        finally:
            self._scope = outer_scope
        for y in outputs:
            if not isinstance(y, Value):
                continue
            self.node_count += len(y.inputs) // 8
            if y.rank > MAX_RANK or y.size > MAX_ELEMENTS:
                raise LimitError(f'node "{path}": an output of shape {list(y.shape[: MAX_RANK + 1])} is too large')
        self.node_count += len(outputs) // 4
        if node.op not in CALL_OPS:  # a loop or a conditional is listed instead of its nodes
            self.node_calls[call_count:] = [NodeCall(path, node.op, inputs, outputs)]
        return outputs

    def apply_op(self, op: str, inputs: Sequence[Tensor], attributes: Mapping[str, Any]) -> list[Tensor]:
        """Return the outputs of an op of `framework_ops`."""
        if reason := get_rejection_reason(op):
            raise UnsupportedError(f"{op}: {reason}")
        self.random_node_count += is_random_op(op)
        outputs = lower_node(self.context, op, inputs, dict(attributes))
        is_foldable = all(isinstance(x, Value) and x.op == "constant" for x in inputs)
        rewrite_value = _fold_value if is_foldable else simplify_value
        return [rewrite_value(y) if isinstance(y, Value) else y for y in outputs]

    def read_variable(self, variable: Variable) -> Value:
        if variable.name not in self.variables:
            raise ShapeError(f"the variable {quote_value(variable.name)} has no saved value")
        return self.variables[variable.name]

    def read_reference(self, x: Tensor) -> Tensor:
        return self.read_variable(x) if isinstance(x, Variable) and x.is_reference else x

    def resolve_scalar(self, x: Tensor, assumed_value: int) -> int:
        """Return the integer or boolean `x`.

        If it depends on the data, the model is lowered again for each of its values; until then it is `assumed_value`.
        """
        x = self.context.convert_to_static(x)
        if (value := try_evaluate_scalar(x)) is not None:
            return value
        if x not in self.resolved_scalars:
            lowered = self.lowered
            index = len(lowered.dynamic_dimensions)
            lowered.dynamic_dimensions.append((_convert_to_integer, g.reshape(x, ())))
            self.resolved_scalars[x] = (
                lowered.dynamic_sizes[index] if index < len(lowered.dynamic_sizes) else assumed_value
            )
        return self.resolved_scalars[x]

    @contextmanager
    def forbid_side_effects(self) -> Iterator[None]:
        """Lower nodes that may run more or less often than in TensorFlow.

        Raises ModelError, and undoes the effects, if they assign a variable or add a dynamic dimension.
        """
        variables = dict(self.variables)
        resolved_scalars = dict(self.resolved_scalars)
        dimension_count = len(self.lowered.dynamic_dimensions)
        assertion_count = len(self.assertions)
        try:
            yield
            if self.variables != variables or len(self.lowered.dynamic_dimensions) > dimension_count:
                raise ModelError("the nodes have side effects")
        except ModelError:
            self.variables = variables
            self.resolved_scalars = resolved_scalars
            del self.lowered.dynamic_dimensions[dimension_count:]
            del self.assertions[assertion_count:]
            raise


def _convert_to_integer(array: Array) -> int:
    return int(array.item())


def try_evaluate_scalar(x: Value) -> int | None:
    """Return the integer or boolean `x`, or None if it is not known while the model is lowered."""
    if x.size != 1 or x.dtype not in ("bool", "int32", "int64"):
        raise ShapeError(f"expected one integer or boolean, got {x.dtype}{list(x.shape)}")
    try:
        return _convert_to_integer(*evaluate_constants([x], MAX_STATIC_SIZE))
    except (DataDependentError, LimitError):
        return None


def _fold_value(y: Value) -> Value:
    """Return a small result of constants as a constant. A broadcast stays one, since it may have a batch axis."""
    if not y.is_constant or y.op == "constant" or y.size > MAX_FOLDED_SIZE:
        return y
    for x in g.topological_sort([y]):
        if x.op in ("broadcast", "host") or x.size > MAX_STATIC_SIZE or not interpreter.can_evaluate(x):
            return y
    return g.constant(evaluate_constants([y])[0], y.dtype)
