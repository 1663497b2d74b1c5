"""While loops. A counted loop becomes a `scan`; one that cannot, such as one whose shapes change, is unrolled."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from layerserve import graph as g
from layerserve.errors import LimitError, ModelError
from layerserve.graph import Value
from layerserve.graph.value import get_scope_name
from layerserve.graph_spec import NodeOutput
from layerserve.layers.graph_import.hoisting import Counter, NotScannableError, build_scan
from layerserve.layers.graph_import.lowering import GraphLowering, Tensor, node_handler, try_evaluate_scalar
from layerserve.layers.graph_import.selection import WHILE_OPS, Block, Step, check_node_count
from layerserve.layers.graph_import.sources import IDENTITY_OPS
from layerserve.layers.graph_import.tensor_lists import ListWrite, TensorList
from layerserve.spec import Array

# Until a limit that depends on the data is known. Any sequence has one element.
_ASSUMED_ITERATION_COUNT = 1
MAX_ITERATION_COUNT = 2**20
MAX_UNCOUNTED_ITERATION_COUNT = 1024  # of a loop whose condition is not a limit on a counter


@node_handler(*WHILE_OPS)
def lower_while(lowering: GraphLowering, step: Step, inputs: list[Tensor]) -> list[Tensor]:
    condition, body = step.blocks
    if len(body.outputs) != len(inputs):
        raise ValueError(f"expected a body with {len(inputs)} outputs, got {len(body.outputs)}")
    variables = list(map(lowering.context.convert_to_static, inputs))
    loop = _Loop(lowering, body, variables)
    iteration_count = loop.count_iterations(condition)
    if iteration_count is None:
        for _ in range(MAX_UNCOUNTED_ITERATION_COUNT + 1):
            if not _evaluate_condition(lowering, condition, variables):
                return variables
            variables = lowering.lower_block(body, variables)
    if iteration_count is None or iteration_count > MAX_ITERATION_COUNT:
        limit = MAX_UNCOUNTED_ITERATION_COUNT if iteration_count is None else MAX_ITERATION_COUNT
        raise LimitError(f'node "{get_scope_name()}": the loop exceeds the limit of {limit:,} iterations')
    if iteration_count > 1 and (outputs := loop.try_scan(iteration_count)) is not None:
        return outputs
    check_node_count(lowering.node_count + iteration_count * body.node_count)
    for _ in range(iteration_count):
        variables = lowering.lower_block(body, variables)
    return variables


def _evaluate_condition(lowering: GraphLowering, condition: Block, variables: Sequence[Tensor]) -> int:
    (result,) = lowering.lower_block(condition, variables)
    if not isinstance(result, Value) or (is_true := try_evaluate_scalar(result)) is None:
        raise NotImplementedError("a loop whose condition depends on the results of its body")
    return is_true


def _find_increments(body: Block, variables: Sequence[Tensor]) -> dict[int, int]:
    """Return, by index, the constant that `body` adds to each counter. It is 0 for a variable that does not change."""
    nodes = {step.node.name: step.node for step in body.steps}
    origins: dict[NodeOutput | None, NodeOutput] = {}
    arrays: dict[NodeOutput, Array] = {}
    for node in nodes.values():
        if node.op in IDENTITY_OPS:
            origins |= {NodeOutput(node.name, index): origins.get(x, x) for index, x in enumerate(node.inputs)}
        elif node.op == "Const":
            arrays[NodeOutput(node.name)] = node.attributes["value"]
    outputs = [origins.get(output, output) for output in body.outputs]
    increments = {index: 0 for index, output in enumerate(outputs) if output in (None, body.inputs[index])}
    for index in increments:
        if isinstance(x := variables[index], Value) and x.op == "constant":
            arrays[body.inputs[index]] = x.attrs["array"]
    for index, (parameter, output) in enumerate(zip(body.inputs, outputs, strict=True)):
        if output and (adder := nodes.get(output.node)) and adder.op in ("Add", "AddV2", "Sub"):
            left, right = (origins.get(x, x) for x in adder.inputs)
            if right == parameter and adder.op != "Sub":
                left, right = right, left
            array = arrays.get(right)
            if left == parameter and array is not None and array.dtype.kind == "i" and not array.ndim:
                increments[index] = -int(array) if adder.op == "Sub" else int(array)
    return increments


class _Loop:
    """The variables of a loop, with a placeholder for each counter and each state."""

    def __init__(self, lowering: GraphLowering, body: Block, variables: Sequence[Tensor]) -> None:
        self._lowering = lowering
        self._body = body
        self._variables = variables
        self._arguments = list(variables)
        self._counters: dict[Value, Counter] = {}
        self._changing_indices = []
        increments = _find_increments(body, variables)
        for index, x in enumerate(variables):
            if increments.get(index) == 0:
                continue
            self._changing_indices.append(index)
            if isinstance(x, TensorList):
                self._arguments[index] = ListWrite(index)
            elif isinstance(x, Value):
                self._arguments[index] = g.placeholder(x.shape, x.dtype)
                if index in increments and not x.rank and (start := try_evaluate_scalar(x)) is not None:
                    self._counters[self._arguments[index]] = Counter(start, increments[index])

    def count_iterations(self, condition: Block) -> int | None:
        """Return the iteration count if `condition` only compares counters with limits, and otherwise None."""
        lowering = self._lowering
        assertion_count = len(lowering.assertions)
        try:
            with lowering.forbid_side_effects():
                terms = lowering.lower_block(condition, self._arguments)
                if len(lowering.assertions) > assertion_count or not isinstance(terms[0], Value):
                    raise NotScannableError
        except ModelError:
            return None
        placeholders = {x for index in self._changing_indices if isinstance(x := self._arguments[index], Value)}
        comparisons = []
        for _ in range(condition.node_count + 1):
            if not terms:
                break
            term = terms.pop()
            function = term.attrs.get("function")
            if function == "logical_and":
                terms += term.inputs
                continue
            if function not in ("less", "less_equal"):
                return None
            is_ascending = term.inputs[0] in self._counters
            placeholder, limit = term.inputs if is_ascending else term.inputs[::-1]
            counter = self._counters.get(placeholder)
            if counter is None or (counter.step > 0) != is_ascending or placeholders & set(g.topological_sort([limit])):
                return None
            comparisons.append((counter, limit, function == "less_equal"))
        if terms:
            return None
        counts = []
        for counter, limit, is_inclusive in comparisons:
            sign = 1 if counter.step > 0 else -1
            stop = lowering.resolve_scalar(limit, counter.start + counter.step * _ASSUMED_ITERATION_COUNT)
            counts.append(len(range(counter.start, stop + sign * is_inclusive, counter.step)))
        return min(counts)

    def try_scan(self, iteration_count: int) -> list[Tensor] | None:
        """Return the final variables, or None if the loop must be unrolled."""
        lowering = self._lowering
        effect_counts = (len(lowering.assertions), lowering.random_node_count)
        try:
            with lowering.forbid_side_effects():
                results = lowering.lower_block(self._body, self._arguments)
                if effect_counts != (len(lowering.assertions), lowering.random_node_count):
                    raise NotScannableError
                return self._build_outputs(results, iteration_count)
        except ModelError:
            return None

    def _build_outputs(self, results: Sequence[Tensor], iteration_count: int) -> list[Tensor]:
        outputs = list(self._variables)
        states: dict[Value, tuple[Value, Value]] = {}
        state_indices = []
        items_by_index: dict[int, Value] = {}
        for index in self._changing_indices:
            initial = self._variables[index]
            argument = self._arguments[index]
            result = results[index]
            if isinstance(result, ListWrite) and result.variable_index == index and result.item is not None:
                items_by_index[index] = result.item
            elif not isinstance(argument, Value) or not isinstance(result, Value):
                raise NotScannableError
            elif counter := self._counters.get(argument):
                outputs[index] = g.constant(counter.start + counter.step * iteration_count, argument.dtype)
            elif (result.shape, result.dtype) == (argument.shape, argument.dtype):
                states[argument] = (initial, result)
                state_indices.append(index)
            else:
                raise NotScannableError
        if all(x is None or (isinstance(x, Value) and x.op == "constant") for x in self._variables):
            raise NotScannableError  # the results may be needed as shapes

        final_states, sequences = build_scan(states, self._counters, list(items_by_index.values()), iteration_count)
        for index, final_state in zip(state_indices, final_states, strict=True):
            outputs[index] = final_state
        final_values = {results[index]: outputs[index] for index in state_indices}
        for index, sequence in zip(items_by_index, sequences, strict=True):
            outputs[index] = self._build_list(self._variables[index], results[index], sequence, final_values)
        return outputs

    def _build_list(
        self, initial: TensorList, write: ListWrite, sequence: Value, final_values: Mapping[Value, Value]
    ) -> TensorList:
        """Return `initial` after the `write` of every iteration. `sequence` has the items on axis 0."""
        assert write.item is not None
        if write.index is not None and write.index.is_constant:
            last_item = final_values[write.item] if write.item in final_values else sequence[-1]
            return initial.set_item(write.index, last_item, resizes=write.resizes)
        count = sequence.shape[0]
        counter = Counter(initial.length, 1) if write.index is None else self._counters.get(write.index)
        is_blank = initial.stacked is None and not initial.items
        is_valid_length = is_blank if count < initial.length else write.resizes or initial.is_resizable
        if counter == Counter(count - 1, -1) and count == initial.length:
            sequence = g.flip(sequence, 0)
        elif counter != Counter(0, 1) or (count != initial.length and not is_valid_length):
            raise NotScannableError
        length = max(count, initial.length)
        return replace(initial, length=length, element_shape=write.item.shape, stacked=sequence, items={})
