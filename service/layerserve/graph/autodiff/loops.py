"""The gradient of a scan: another scan, which runs in the opposite direction over values that the first one recorded.

The backward scan computes only what depends on its state. A weight's gradient is a sum of small matmuls over the time
steps, so the backward scan outputs their operands, and one large matmul follows it.
"""

from collections.abc import Callable, Mapping, Sequence

from layerserve import graph as g
from layerserve.errors import UnsupportedError
from layerserve.graph import Graph, Value
from layerserve.graph.autodiff.rules import reshape_to_matrix
from layerserve.graph.autodiff.terms import GradientTerm, sum_terms, sum_values

# These are cheaper to recompute in the backward scan than to record.
_RECOMPUTED_FUNCTIONS = frozenset({"add", "subtract", "multiply", "negative", "cast", "logical_not"})


class ScanGradient:
    """Builds the gradient of one scan.

    The caller differentiates the body from `step_seeds` to `step_sources`, and passes the terms to
    `build_input_gradients`. The forward scan's body must then have the outputs `recorded_outputs`.
    """

    def __init__(self, scan: Value, seeds: Sequence[tuple[int, Value]], is_input_active: Sequence[bool]) -> None:
        """`seeds` holds (result index, gradient) pairs. `is_input_active` selects the inputs that need a gradient."""
        self._scan = scan
        self._body: Graph = scan.attrs["body"]
        if any(value.op == "scan" for value in self._body.values):
            raise UnsupportedError(f'layer "{scan.layer_name}" has a nested loop, which cannot be trained')
        state_count = scan.attrs["states"]
        outer_start = state_count + scan.attrs["sequences"]
        body_inputs = self._body.inputs
        input_pairs = list(zip(body_inputs, scan.inputs, strict=True))
        self._length = scan.inputs[state_count].shape[1]
        self._float_states = [x for x in body_inputs[:state_count] if x.dtype == "float32"]
        self._sequences_by_item = dict(input_pairs[state_count:outer_start])
        self._outer_values = dict(input_pairs[outer_start:])
        self._active_inputs = [x for x, is_active in zip(body_inputs, is_input_active, strict=True) if is_active]
        self.recorded_outputs = list(self._body.outputs)

        # Placeholders for the incoming gradients of one step. Those of the next states are the backward scan's states,
        # and map to their initial values. Those of the step outputs are its items, and map to their sequences.
        self._state_gradients: dict[Value, Value] = {}
        self._output_gradients: dict[Value, Value] = {}
        self.step_seeds: list[tuple[Value, Value]] = []
        for output_index, output in enumerate(self._body.outputs):
            output_seeds = [gradient for result_index, gradient in seeds if result_index == output_index]
            is_state = output_index < state_count
            if output.dtype == "float32" and (output_seeds or is_state):
                step_gradient = g.placeholder(output.shape)
                gradients = self._state_gradients if is_state else self._output_gradients
                gradients[step_gradient] = sum_values(output_seeds) if output_seeds else g.full(output.shape)
                self.step_seeds.append((output, step_gradient))
        self.step_sources = list(dict.fromkeys([*self._float_states, *self._active_inputs]))

    def build_input_gradients(self, terms: Mapping[Value, Sequence[GradientTerm]]) -> list[Value | None]:
        """Return the gradient of each scan input, from the `terms` of one step. Appends to `recorded_outputs`."""
        next_states = [sum_terms(terms[x], x.shape) if terms[x] else g.full(x.shape) for x in self._float_states]

        # The backward scan's outputs are known only after their users are built, so the users first read placeholders.
        forward_values = {*self._body.inputs, *self._body.values}
        placeholders: dict[Value, Value] = {}

        def stack_steps(x: Value) -> Value:
            if x in forward_values:
                return self._record_sequence(x)
            return placeholders.setdefault(x, g.placeholder((x.shape[0], self._length, *x.shape[1:])))

        gradients = {
            x: stack_steps(sum_terms(terms[x], x.shape))
            for x in self._active_inputs
            if x in self._sequences_by_item and terms[x]
        }
        for x in self._active_inputs:
            if x in self._outer_values and terms[x]:
                gradients[x] = sum_values(_sum_over_steps(sum_terms([term], x.shape), stack_steps) for term in terms[x])

        final_states, stacked_outputs = self._build_backward_scan(next_states, list(placeholders), forward_values)
        replacements = dict(zip(placeholders.values(), stacked_outputs, strict=True))
        gradients = dict(zip(gradients, g.substitute_values(list(gradients.values()), replacements), strict=True))
        gradients.update(zip(self._float_states, final_states, strict=True))
        return [gradients.get(x) for x in self._body.inputs]

    def _build_backward_scan(
        self, next_states: list[Value], outputs: list[Value], forward_values: set[Value]
    ) -> tuple[list[Value], list[Value]]:
        body_outputs = [*next_states, *outputs]
        # With a leading axis of size 1, the time axis precedes the batch axis, so each step's record is contiguous.
        records = {
            x: x if x in self._sequences_by_item else g.expand_dims(x, 0)
            for x in self._select_recorded_values(body_outputs, forward_values)
        }
        sequences = self._output_gradients | {x: self._record_sequence(record) for x, record in records.items()}
        if not sequences:  # a scan takes its length from a sequence
            sequences = dict([next(iter(self._sequences_by_item.items()))])

        def build_step(states: list[Value], items: list[Value]) -> tuple[list[Value], list[Value]]:
            step_inputs = zip([*self._state_gradients, *sequences], [*states, *items], strict=True)
            replacements = self._outer_values | {x: g.reshape(step_input, x.shape) for x, step_input in step_inputs}
            values = g.substitute_values(body_outputs, replacements)
            return values[: len(next_states)], values[len(next_states) :]

        initial_states = list(self._state_gradients.values())
        return g.scan(build_step, initial_states, list(sequences.values()), not self._scan.attrs["reverse"])

    def _select_recorded_values(self, body_outputs: list[Value], forward_values: set[Value]) -> list[Value]:
        """Return the forward values that `body_outputs` read, except those that one cheap op computes from the rest."""
        loop_variant_values = set(self._body.inputs) - set(self._outer_values)
        for value in self._body.values:
            if not loop_variant_values.isdisjoint(value.inputs):
                loop_variant_values.add(value)
        dependencies = g.topological_sort(body_outputs, stop=loop_variant_values)
        required_values = [x for x in dependencies if x in loop_variant_values]
        available_values = {*required_values, *(forward_values - loop_variant_values)}
        return [
            x
            for x in required_values
            if not (x.attrs.get("function") in _RECOMPUTED_FUNCTIONS and available_values.issuperset(x.inputs))
        ]

    def _record_sequence(self, x: Value) -> Value:
        """Return a value of the forward body at every step, and add it to `recorded_outputs` if necessary."""
        if x in self._sequences_by_item:
            return self._sequences_by_item[x]
        if not x.rank:
            x = g.reshape(x, [1])
        state_count = self._scan.attrs["states"]
        if x not in self.recorded_outputs[state_count:]:
            self.recorded_outputs.append(x)
        shape = (x.shape[0], self._length, *x.shape[1:])
        return Value("result", (self._scan,), shape, x.dtype, position=self.recorded_outputs.index(x, state_count))


def _sum_over_steps(term: Value, stack_steps: Callable[[Value], Value]) -> Value:
    """Return the sum of `term` over all time steps. `stack_steps(x)` returns `x` at every step, with time on axis 1.

    If `term` is already a sum over the batch axis, the time axis is merged into that axis.
    """

    def merge_time_into_batch(x: Value) -> Value:
        return g.reshape(stack_steps(x), (-1, *x.shape[1:]))

    match term.op:
        case "reshape":
            return g.reshape(_sum_over_steps(term.inputs[0], stack_steps), term.shape)
        case "matmul" if term.rank == 2:
            left, right = term.inputs
            stacked_left = g.swap_axes(reshape_to_matrix(stack_steps(g.swap_axes(left))))
            return stacked_left @ reshape_to_matrix(stack_steps(right))
        case "conv_kernel_gradient":
            x, gradient = map(merge_time_into_batch, term.inputs)
            return g.conv_kernel_gradient(x, gradient, **term.attrs)
        case "reduce" if term.attrs["reducer"] == "sum" and 0 in term.attrs["axes"]:
            return g.reduce_sum(merge_time_into_batch(term.inputs[0]), term.attrs["axes"], keep_dims=True)
    return g.reshape(g.reduce_sum(stack_steps(term if term.rank else g.reshape(term, [1])), 1), term.shape)
