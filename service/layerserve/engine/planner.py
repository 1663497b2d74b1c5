"""The planner, which turns a graph into steps: it makes views, assigns output buffers, and calls each op's emitter."""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import TypeAlias, TypeVar

from layerserve.engine.constants import ConstantCache
from layerserve.engine.memory import View, get_int32_constant, get_storage_dtype
from layerserve.engine.plan import BASE_ADDRESS_TABLE_VIEW, Argument, PlanStep
from layerserve.engine.runtime.dispatch import run_loop
from layerserve.graph import Graph, Value
from layerserve.graph.ops.traits import VIEW_OPS, is_view
from layerserve.jit.compiler import CompiledFunction, Kernel

OpHandler: TypeAlias = Callable[["Planner", Value], None]
_Handler = TypeVar("_Handler", bound=OpHandler)

# An emitter appends the steps that write its value to `planner.bind_output(value)`, or sets `planner.views[value]`.
_EMITTERS: dict[str, OpHandler] = {}
# Preparers run before all emitters, in reverse topological order, and propose output buffers for their inputs.
_PREPARERS: dict[str, OpHandler] = {}

# Dispatching a task to another thread costs about 1,500 cycles, and its data must then move between caches.
MIN_TASK_CYCLES = 4000
_EVEN_PARITY = get_int32_constant([0])


def _register_handler(handlers: dict[str, OpHandler], *ops: str) -> Callable[[_Handler], _Handler]:
    """Return a decorator that adds a function to `handlers` for each of `ops`."""

    def add_handler(handler: _Handler) -> _Handler:
        handlers.update(dict.fromkeys(ops, handler))
        return handler

    return add_handler


register_emitter = partial(_register_handler, _EMITTERS)
register_preparer = partial(_register_handler, _PREPARERS)


@dataclass
class PlannerContext:
    """The state that a plan's planner shares with the planners of its loop bodies."""

    constants: ConstantCache
    emit_copy: Callable[[Planner, View, View], None]
    get_error_code: Callable[[str], int]
    loop_bodies: dict[Hashable, Graph]  # a cache of optimized bodies, which plans for other sequence lengths reuse
    unused_registers: Iterator[int]
    batch_kernels: set[CompiledFunction]  # emitters add the kernels that they would select for other row counts


class Planner:
    """Plans one graph or loop body, whose inputs are stored at the views `inputs`."""

    def __init__(self, graph: Graph, inputs: Sequence[View], context: PlannerContext, thread_count: int) -> None:
        self.graph = graph
        self.context = context
        self.thread_count = thread_count
        self.views: dict[Value, View] = dict(zip(graph.inputs, inputs, strict=True))
        self.output_buffers: dict[Value, View] = {}  # where each value should be written, to avoid a copy
        self.padded_inputs: dict[Value, View] = {}  # the input of each window op, with its padding
        self.group_roots: dict[Value, Value] = {}  # for a fused value, the value whose step computes it
        self.group_members: dict[Value, list[Value]] = {}  # by root, in reverse topological order
        self.in_place_roots: set[Value] = set()  # the groups that overwrite one of their operands
        self.ordered_values = [x for x in graph.non_constant_values if x not in self.views]
        self.steps: list[PlanStep] = []
        self.outer_planner: Planner | None = None  # in a loop body, the planner of the loop-invariant values
        self.iteration_parity = _EVEN_PARITY  # in a loop body, it alternates between 0 and 1
        self.layer_name = ""

    def plan_steps(self, outputs: Sequence[View]) -> list[PlanStep]:
        """Return the steps that compute the graph's outputs into the views `outputs`."""
        for x, view in zip(self.graph.outputs, outputs, strict=True):
            self.propose_output_buffer(x, view)
        for x in reversed(self.ordered_values):
            if x.op in _PREPARERS and x.size:
                _PREPARERS[x.op](self, x)
        self.emit_values(self.ordered_values)
        for x, view in zip(self.graph.outputs, outputs, strict=True):
            self.copy_if_needed(x, view)
        return self.steps

    def emit_values(self, values: Sequence[Value]) -> None:
        """Call the emitter of each value that needs a step of its own and has none yet."""
        for x in values:
            if x not in self.views and x not in self.group_roots and not x.is_constant and not is_view(x):
                previous_layer_name = self.layer_name
                if x.layer_name:
                    self.layer_name = x.layer_name
                if x.size:
                    _EMITTERS[x.op](self, x)
                else:
                    self.bind_output(x)
                self.layer_name = previous_layer_name

    def propose_output_buffer(self, x: Value, view: View) -> None:
        """Request that `x` be written to `view`. Only the first proposal applies; `copy_if_needed` serves the rest."""
        while is_view(x):
            if x.op == "transpose":
                input_view: View | None = view.select_axes(sorted(range(x.rank), key=x.attrs["order"].__getitem__))
            else:
                input_view = None if x.op in ("slice", "broadcast") else view.try_reshape(x.inputs[0].shape)
            if input_view is None:
                return
            x = x.inputs[0]
            view = input_view
        if x.op != "pad" and (view.is_dense if x.op == "scatter_add" else view.has_dense_rows):
            self.output_buffers.setdefault(x, view)

    def get_output_buffer(self, x: Value) -> View:
        """Return the view that was proposed for `x`, or assign it a temporary buffer."""
        if x not in self.output_buffers:
            self.output_buffers[x] = View.create_temporary(x.shape, get_storage_dtype(x))
        return self.output_buffers[x]

    def bind_output(self, x: Value, dense: bool = False) -> View:
        """Record and return the view that the emitter of `x` writes. Its rows are dense; with `dense`, all of it is."""
        view = self.get_output_buffer(x)
        self.views[x] = view if view.is_dense or not dense else View.create_temporary(x.shape, get_storage_dtype(x))
        return self.views[x]

    def get_view(self, x: Value) -> View:
        """Return a view of `x` in any layout, emitting steps if necessary. `x` may be a value that an emitter built."""
        if x in self.views:
            return self.views[x]
        if self.outer_planner is not None and not x.is_constant and self.is_invariant(x):
            return self.outer_planner.get_view(x)
        if x.is_constant and x.op not in VIEW_OPS:
            self.views[x] = self.context.constants.get_view(x)
        elif is_view(x):
            self.views[x] = self._apply_view_op(x, self.get_view(x.inputs[0]))
        else:
            self.emit_values([x])
        return self.views[x]

    def get_dense_view(self, x: Value, aligned: bool = False) -> View:
        """Return a contiguous view of `x`, copying if necessary. With `aligned`, a constant starts at a cache line."""
        if x.is_constant:
            return self.context.constants.get_view(x, aligned)
        if self.outer_planner is not None and self.is_invariant(x):
            return self.outer_planner.get_dense_view(x)
        if not self.get_view(x).is_dense:
            dense_view = View.create_temporary(x.shape, get_storage_dtype(x))
            self.copy_if_needed(x, dense_view)
            self.views[x] = dense_view
        return self.views[x]

    def get_dense_rows_view(self, x: Value) -> View:
        """Return a view of `x` whose last axis is contiguous, copying if necessary."""
        return self.get_view(x) if self.get_view(x).has_dense_rows else self.get_dense_view(x)

    def is_invariant(self, x: Value) -> bool:
        """Return whether `x` is constant or, in a loop body, a rearrangement of an outer value."""
        if x.is_constant or self.outer_planner is None:
            return x.is_constant
        return x in self.outer_planner.views or (x.op in (*VIEW_OPS, "pad") and self.is_invariant(x.inputs[0]))

    def copy_if_needed(self, x: Value, destination: View) -> None:
        """Emit a copy of `x` to `destination`, unless it is already stored there."""
        if x.size and not self.get_view(x).has_same_items(destination):
            self.context.emit_copy(self, self.get_view(x), destination)

    def choose_task_count(self, cycles: float, max_task_count: int) -> int:
        """Return the task count for `cycles` of work. A long step gets several per thread, to allow work stealing."""
        if self.thread_count == 1 or cycles < 2 * MIN_TASK_CYCLES:
            return 1
        tasks_per_thread = 1 if cycles < 40 * MIN_TASK_CYCLES else 4
        task_count = min(max_task_count, int(cycles // MIN_TASK_CYCLES), self.thread_count * tasks_per_thread)
        return task_count - task_count % self.thread_count if task_count > self.thread_count else task_count

    def emit_step(
        self,
        kernel: Kernel,
        cycles: float,
        task_count: int = 1,
        scratch: int = 0,
        multiply_adds: int = 0,
        **kernel_arguments: Argument,
    ) -> None:
        """Append a step that calls `kernel` once per task.

        `cycles` is the estimated cost of all tasks on one core, and `scratch` the item count that one task needs.
        `kernel_arguments` are the kernel's parameters after the first two, by name.
        """
        _, _, *names = kernel.parameters
        assert len(names) == len(kernel_arguments), f"{kernel.name} takes {names}, got {list(kernel_arguments)}"
        arguments = list(map(kernel_arguments.__getitem__, names))
        is_parallel = self.thread_count > 1 and cycles >= 2 * MIN_TASK_CYCLES
        self.steps.append(
            PlanStep(kernel, task_count, arguments, scratch, self.layer_name, cycles, multiply_adds, is_parallel)
        )

    def emit_parallel_for(
        self, kernel: Kernel, item_count: int, cycles: float, /, **kernel_arguments: Argument
    ) -> None:
        """Append a step whose tasks each process `items_per_task` of `item_count` independent items."""
        items_per_task = math.ceil(item_count / self.choose_task_count(cycles, item_count))
        task_count = math.ceil(item_count / items_per_task)
        self.emit_step(kernel, cycles, task_count, items_per_task=items_per_task, **kernel_arguments)  # type: ignore[arg-type]

    def emit_loops(self, loops: list[Argument], cycles: float, scratch_size: int, multiply_adds: int) -> None:
        """Append a step that runs each of the encoded `loops` as one task."""
        self.emit_step(
            run_loop,
            cycles,
            len(loops),
            scratch_size,
            multiply_adds,
            outer_table=BASE_ADDRESS_TABLE_VIEW,
            loops=loops,
            tasks_per_loop=1,
            task_arena_size=0,
        )

    def _apply_view_op(self, x: Value, input_view: View) -> View:
        match x.op:
            case "transpose":
                return input_view.select_axes(x.attrs["order"])
            case "slice":
                return input_view.slice_axes(x.attrs["ranges"])
            case "broadcast":
                return input_view.broadcast_to(x.shape)
        view = input_view.try_reshape(x.shape)
        if view is None:
            view = self.get_dense_view(x.inputs[0]).try_reshape(x.shape)
        assert view is not None  # a dense view can take any shape
        return view
