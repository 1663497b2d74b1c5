"""Pruning: the selection of the nodes that a signature needs, through function calls, branches and loops."""

from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from layerserve.errors import LimitError, ModelError
from layerserve.graph_spec import FunctionRef, FunctionSpec, NodeOutput, NodeSpec
from layerserve.utils.formatting import quote_value

CALL_OPS = ("PartitionedCall", "StatefulPartitionedCall")
IF_OPS = ("If", "StatelessIf")
CASE_OPS = ("Case", "StatelessCase")
WHILE_OPS = ("While", "StatelessWhile")
# Calls multiply with each level of nesting, so a small file can describe an exponentially large graph.
MAX_NODE_COUNT = 100_000
MAX_CALL_DEPTH = 40
_MAX_SCANNED_NODE_COUNT = 20 * MAX_NODE_COUNT


class Step(NamedTuple):
    """A node to lower. An input that no used output depends on is None."""

    node: NodeSpec
    inputs: Sequence[NodeOutput | None]
    used_outputs: frozenset[int]
    # The function of a call, the branches of an If or a Case, or the condition and the body of a While.
    blocks: Sequence["Block"] = ()


@dataclass(frozen=True, eq=False)
class Block:
    """The steps that compute some outputs of a function or of the main graph. The other outputs are None."""

    inputs: Sequence[NodeOutput]
    steps: Sequence[Step]
    outputs: Sequence[NodeOutput | None]
    used_inputs: frozenset[int]
    node_count: int  # with all calls inlined
    depth: int

    def iter_nodes(self) -> Iterator[NodeSpec]:
        """Yield the nodes of this block and of the blocks that it calls."""
        blocks = [self]
        visited = {self}
        while blocks:
            for step in blocks.pop().steps:
                yield step.node
                blocks += [block for block in dict.fromkeys(step.blocks) if block not in visited]
                visited.update(step.blocks)


def check_node_count(node_count: int) -> None:
    if node_count > MAX_NODE_COUNT:
        raise LimitError(
            f"the model is too large: with its calls and loops expanded, it has more than {MAX_NODE_COUNT:,} nodes"
        )


class BlockSelector:
    """Selects blocks. Calls that use the same outputs of a function share one block."""

    def __init__(self, functions: Mapping[str, FunctionSpec]) -> None:
        self._functions = functions
        self._blocks: dict[tuple[str, frozenset[int]], Block] = {}
        self._scanned_node_count = 0

    def select_block(
        self,
        nodes: Mapping[str, NodeSpec],
        inputs: Sequence[NodeOutput],
        outputs: Sequence[NodeOutput | None],
        control_outputs: Collection[str] = (),
        depth: int = 0,
    ) -> Block:
        """Return the steps between `inputs` and `outputs`. `nodes` is in topological order."""
        self._scanned_node_count += len(nodes) + len(inputs)
        if self._scanned_node_count > _MAX_SCANNED_NODE_COUNT:
            check_node_count(self._scanned_node_count)
        input_indices = {source: index for index, source in enumerate(inputs)}
        used_inputs: set[int] = set()
        used_outputs: dict[str, set[int]] = defaultdict(set)

        def mark_used(sources: Sequence[NodeOutput | None], control_sources: Collection[str]) -> None:
            for source in filter(None, sources):
                if source in input_indices:
                    used_inputs.add(input_indices[source])
                else:
                    used_outputs[source.node].add(source.index)
            for name in control_sources:
                if NodeOutput(name) not in input_indices:
                    used_outputs.setdefault(name, set())

        mark_used(outputs, control_outputs)
        steps = []
        for name, node in reversed(list(nodes.items())):
            if name in used_outputs:
                steps.append(self._create_step(node, frozenset(used_outputs[name]), nodes, depth))
                mark_used(steps[-1].inputs, node.control_inputs)
        blocks = [block for step in steps for block in step.blocks]
        node_count = len(steps) + sum(block.node_count for block in blocks)
        block_depth = 1 + max((block.depth for block in blocks), default=0)
        check_node_count(node_count)
        _check_call_depth(block_depth)
        return Block(inputs, steps[::-1], outputs, frozenset(used_inputs), node_count, block_depth)

    def _create_step(
        self, node: NodeSpec, used_outputs: frozenset[int], nodes: Mapping[str, NodeSpec], depth: int
    ) -> Step:
        def select_function(reference: object, outputs: frozenset[int], argument_count: int) -> Block:
            function = self._functions.get(reference.name) if isinstance(reference, FunctionRef) else None
            if function is None or len(function.parameters) != argument_count:
                raise ModelError(
                    f"node {quote_value(node.name)} ({node.op}): expected a function of {argument_count} parameters"
                )
            return self._select_function(function, outputs, depth + 1)

        attributes = node.attributes
        input_count = len(node.inputs)
        used_inputs: Collection[int]
        if node.op in CALL_OPS:
            blocks = [select_function(attributes.get("f"), used_outputs, input_count)]
            used_inputs = blocks[0].used_inputs
        elif node.op in IF_OPS + CASE_OPS:
            branches = attributes.get("branches") or [attributes.get("then_branch"), attributes.get("else_branch")]
            branches = branches if isinstance(branches, list) else [branches]
            blocks = [select_function(branch, used_outputs, input_count - 1) for branch in branches]
            used_inputs = {0, *(index + 1 for block in blocks for index in block.used_inputs)}
        elif node.op in WHILE_OPS:
            condition = select_function(attributes.get("cond"), frozenset([0]), input_count)
            used_outputs |= condition.used_inputs
            while (
                body := select_function(attributes.get("body"), used_outputs, input_count)
            ).used_inputs - used_outputs:
                used_outputs |= body.used_inputs
            blocks = [condition, body]
            used_inputs = used_outputs
        elif node.op in ("Assert", "Print", "PrintV2"):  # of a message, only the constant parts are kept
            blocks = []
            used_inputs = {
                index
                for index, source in enumerate(node.inputs)
                if (index == 0 and node.op != "PrintV2") or (source.node in nodes and nodes[source.node].op == "Const")
            }
        else:
            return Step(node, node.inputs, used_outputs)
        inputs = [source if index in used_inputs else None for index, source in enumerate(node.inputs)]
        return Step(node, inputs, used_outputs, blocks)

    def _select_function(self, function: FunctionSpec, used_outputs: frozenset[int], depth: int) -> Block:
        key = (function.name, used_outputs)
        if key not in self._blocks:
            _check_call_depth(depth)
            inputs = list(map(NodeOutput, function.parameters))
            outputs = [source if index in used_outputs else None for index, source in enumerate(function.outputs)]
            self._blocks[key] = self.select_block(function.nodes, inputs, outputs, function.control_outputs, depth)
        return self._blocks[key]


def _check_call_depth(depth: int) -> None:
    if depth > MAX_CALL_DEPTH:
        raise LimitError(f"the model is too large: its functions are nested more than {MAX_CALL_DEPTH} levels deep")
