"""The emitter for `scan`, which becomes a loop over a nested command buffer.

Two independent scans, as in a Bidirectional layer, run in parallel.
"""

from collections.abc import Hashable

from layerserve import graph as g
from layerserve.engine.constants import compute_digest, compute_fingerprint
from layerserve.engine.memory import (
    FALSE_SHARING_PADDING_ITEMS,
    Buffer,
    View,
    compute_dense_strides,
    get_int32_constant,
    get_storage_dtype,
)
from layerserve.engine.plan import BASE_ADDRESS_TABLE_VIEW, Argument, CommandBuffer, PlanStep, collect_buffers
from layerserve.engine.planner import MIN_TASK_CYCLES, Planner, register_emitter
from layerserve.engine.runtime.commands import ARENA_REGISTER
from layerserve.errors import UnsupportedError
from layerserve.graph import Graph, Value, interpreter
from layerserve.graph.passes import optimize_graph
from layerserve.jit.target import CACHE_LINE_ITEMS

# Iteration masks. In iteration i, a base register is advanced by `stride * (i & mask)` from its start address.
EVERY_ITERATION = -1
_ALTERNATE_ITERATIONS = 1


def encode_loop(body: Argument, iteration_count: int, register_updates: list[list[Argument]]) -> list[Argument]:
    """Encode a loop for the `run_loop` kernel.

    Each of the `register_updates` is (base register, start address, stride in bytes, iteration mask).
    """
    return [body, iteration_count, len(register_updates), *[word for update in register_updates for word in update]]


def _compute_body_key(scan: Value, constants: dict[Value, Value], outputs: list[Value]) -> Hashable:
    """Return a cache key that is equal for scans with the same body structure, `constants` and `outputs`."""
    body = scan.attrs["body"]
    ids: dict[Value, Hashable] = {x: (index, x.shape, x.dtype) for index, x in enumerate(body.inputs)}
    ids |= {placeholder: compute_digest(x) for placeholder, x in constants.items()}

    def get_id(x: Value) -> Hashable:
        return ids[x] if x in ids else compute_digest(x)

    key: list[Hashable] = [scan.layer_name, *ids.values()]
    for x in body.non_constant_values:
        if x not in ids:
            ids[x] = len(key)
            attributes = repr([*map(compute_fingerprint, x.attrs.values())])
            key.append((x.op, x.shape, x.dtype, attributes, *map(get_id, x.inputs)))
    return (*key, *map(get_id, outputs))


def _get_optimized_body(planner: Planner, scan: Value, output_indices: tuple[int, ...]) -> Graph:
    """Return the optimized body of `scan` with only the outputs at `output_indices`.

    Constant outer inputs are substituted into the body, so that they are folded and packed.
    """
    body = scan.attrs["body"]
    outer_start = scan.attrs["states"] + scan.attrs["sequences"]
    outer_inputs = zip(body.inputs[outer_start:], scan.inputs[outer_start:], strict=True)
    constants = {placeholder: x for placeholder, x in outer_inputs if x.is_constant}
    outputs = [body.outputs[index] for index in output_indices]
    key = _compute_body_key(scan, constants, outputs)
    optimized_body = planner.context.loop_bodies.get(key)
    if optimized_body is None:
        inputs = [x for x in body.inputs if x not in constants]
        optimized_body = optimize_graph(Graph(inputs, g.substitute_values(outputs, constants)))
        if any(map(interpreter.is_host_only, optimized_body.non_constant_values)):
            raise UnsupportedError(
                f'layer "{scan.layer_name}": a recurrent step does not support text or 64-bit integers'
            )
        planner.context.loop_bodies[key] = optimized_body
    return optimized_body


class _ScanLoop:
    """The planned `steps` of a scan's body, and the base registers that change in each iteration."""

    def __init__(self, planner: Planner, scan: Value, thread_count: int) -> None:
        state_count = scan.attrs["states"]
        outer_start = state_count + scan.attrs["sequences"]
        self._planner = planner
        self._is_reversed = scan.attrs["reverse"]
        self.iteration_count = scan.inputs[state_count].shape[1]
        self.register_updates: list[list[Argument]] = []
        results = {x.attrs["position"]: x for x in planner.graph.users[scan] if x is not None}

        inputs = []
        outputs = []
        for index, initial_state in enumerate(scan.inputs[:state_count]):
            current_state, next_state, final_state = self._allocate_state(initial_state)
            inputs.append(current_state)
            outputs.append(next_state)
            if index in results:
                planner.views[results[index]] = final_state
        inputs += [self._create_timestep_view(planner.get_view(x)) for x in scan.inputs[state_count:outer_start]]
        sequence_indices = sorted(index for index in results if index >= state_count)
        outputs += [self._create_timestep_view(planner.bind_output(results[index])) for index in sequence_indices]

        body = _get_optimized_body(planner, scan, (*range(state_count), *sequence_indices))
        outer_views = [planner.get_view(x) for x in scan.inputs[outer_start:] if not x.is_constant]
        # Loop-invariant values are computed before the loop, so their planner appends to the enclosing steps.
        outer_graph = Graph(body.inputs[outer_start:], [])
        outer_planner = Planner(outer_graph, outer_views, planner.context, planner.thread_count)
        outer_planner.steps = planner.steps
        outer_planner.layer_name = planner.layer_name
        body_planner = Planner(body, inputs + outer_views, planner.context, thread_count)
        body_planner.outer_planner = outer_planner
        body_planner.layer_name = planner.layer_name
        body_planner.iteration_parity = self._create_moving_view(get_int32_constant((0, 1)), 1, _ALTERNATE_ITERATIONS)
        self.steps: list[PlanStep] = body_planner.plan_steps(outputs)

    def _create_moving_view(self, start: View, stride: int, iteration_mask: int) -> View:
        """Return a view on a new base register that begins at `start` and advances by `stride` items."""
        buffer = Buffer(start.size, next(self._planner.context.unused_registers), start.buffer.dtype)
        self.register_updates.append([buffer.base_register, start, stride * start.itemsize, iteration_mask])
        return start._replace(buffer=buffer, offset=0)

    def _allocate_state(self, initial_state: Value) -> tuple[View, View, View]:
        """Double-buffer a state. Return the view that the body reads, the view that it writes, and the final state."""
        shape = initial_state.shape
        stride = -(-initial_state.size // CACHE_LINE_ITEMS) * CACHE_LINE_ITEMS
        buffer = Buffer(2 * stride, ARENA_REGISTER, get_storage_dtype(initial_state))
        first, second = (View(buffer, offset, shape, compute_dense_strides(shape)) for offset in (0, stride))
        self._planner.copy_if_needed(initial_state, first)
        current_state = self._create_moving_view(first, stride, _ALTERNATE_ITERATIONS)
        next_state = self._create_moving_view(second, -stride, _ALTERNATE_ITERATIONS)
        return current_state, next_state, second if self.iteration_count % 2 else first

    def _create_timestep_view(self, sequence: View) -> View:
        """Return a view of the current timestep of `sequence`, whose axis 1 is time."""
        stride = sequence.strides[1]
        start = sequence.select_axes([0, *range(2, len(sequence.shape))])
        if self._is_reversed:
            start = start._replace(offset=start.offset + (self.iteration_count - 1) * stride)
            stride = -stride
        return self._create_moving_view(start, stride, EVERY_ITERATION)


def _prepare_parallel_scan(planner: Planner, scan: Value) -> Value | None:
    """If the next scan does not depend on `scan`, emit its inputs and return it."""
    later_values = planner.ordered_values[planner.ordered_values.index(scan) + 1 :]
    next_scan = next((x for x in later_values if x.op == "scan"), None)
    if next_scan is None or next_scan in planner.views:
        return None
    dependencies = g.topological_sort(next_scan.inputs, stop=planner.views)
    if scan in dependencies:
        return None
    planner.emit_values(dependencies)
    return next_scan


def _add_false_sharing_padding(loops: list[_ScanLoop]) -> None:
    """Enlarge the arena buffers of `loops`, which run on different threads."""
    arguments: list[Argument] = [[CommandBuffer(loop.steps), *loop.register_updates] for loop in loops]
    for buffer in set(collect_buffers(arguments)):
        if buffer.base_register == ARENA_REGISTER:
            buffer.size += FALSE_SHARING_PADDING_ITEMS


@register_emitter("scan")
def _emit_scan(planner: Planner, scan: Value) -> None:
    parallel_scan = _prepare_parallel_scan(planner, scan) if planner.thread_count > 1 else None
    if parallel_scan is None:
        scans = [scan]
        loops = [_ScanLoop(planner, scan, planner.thread_count)]
    else:
        scans = [scan, parallel_scan]
        loops = [_ScanLoop(planner, x, 1) for x in scans]
        _add_false_sharing_padding(loops)
    planner.views.update(dict.fromkeys(scans, BASE_ADDRESS_TABLE_VIEW))  # a scan has no array; this marks it as emitted
    cycles = sum(loop.iteration_count * step.cycles for loop in loops for step in loop.steps)
    loop_groups = [loops] if cycles > 2 * MIN_TASK_CYCLES else [[loop] for loop in loops]
    for group in loop_groups:
        planner.emit_loops(
            [encode_loop(CommandBuffer(loop.steps), loop.iteration_count, loop.register_updates) for loop in group],
            cycles * len(group) / len(loops),
            scratch_size=max([step.scratch_size for loop in group for step in loop.steps], default=0),
            multiply_adds=sum(loop.iteration_count * step.multiply_adds for loop in group for step in loop.steps),
        )


@register_emitter("result")
def _emit_duplicate_result(planner: Planner, x: Value) -> None:
    """Give `x` the view of an equal result. The scan binds only one result for each output position."""
    results = planner.graph.users[x.inputs[0]]
    bound_result = next(result for result in results if result in planner.views and result.attrs == x.attrs)
    planner.views[x] = planner.views[bound_result]
