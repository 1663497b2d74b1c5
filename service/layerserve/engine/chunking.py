"""Splitting a large batch into chunks of rows, so that activations stay in cache and working memory is bounded."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias, cast

import numpy as np

from layerserve.engine.compiler import Compiler
from layerserve.engine.emitters.recurrence import EVERY_ITERATION, encode_loop
from layerserve.engine.executable import ArraySpec, Executable, NativeExecutable
from layerserve.engine.memory import ITEM_BYTES, Buffer, View
from layerserve.engine.partition import has_host_stages
from layerserve.engine.plan import BASE_ADDRESS_TABLE_VIEW, Argument, Plan, PlanStep
from layerserve.engine.planner import MIN_TASK_CYCLES
from layerserve.engine.profiler import StepProfile
from layerserve.engine.runtime.commands import FIRST_ARRAY_REGISTER
from layerserve.engine.runtime.dispatch import run_loop
from layerserve.errors import LayerserveError
from layerserve.graph import Graph, Shape, Value
from layerserve.graph.batch_axis import has_independent_rows
from layerserve.graph.ops.traits import GEMM_OPS, VIEW_OPS
from layerserve.jit.target import L2_BYTES, LANES
from layerserve.spec import Array

Shapes: TypeAlias = tuple[Shape, ...]

_PROBE_ROW_COUNT = 1009  # a prime, which no other axis is likely to have as its size
_MAX_CHUNK_BYTES = 16 * 2**20  # of activations: about one core's part of the last-level cache
_MAX_CHUNK_ROWS = 192
_CHUNK_ROW_MULTIPLE = 12  # the rows of two register tiles
_COMPUTE_TO_FETCH_RATIO = 24  # a chunk should compute for this many times as long as it takes to fetch the weights
# Host stages cost Python calls, so graphs that have them use larger chunks.
_HOST_CHUNK_BYTES = 4 * 2**20
_MAX_HOST_CHUNK_ROWS = 2048


@dataclass(frozen=True)
class RowCost:
    """The estimated cost of one row of a batch."""

    multiply_adds: float
    activation_bytes: float
    weight_bytes: int
    is_recurrent: bool

    @staticmethod
    def from_graph(graph: Graph, row_count: int) -> RowCost:
        multiply_adds, weight_count = _count_gemm_work(graph)
        stored_values = [x for x in (*graph.inputs, *graph.non_constant_values) if x.op not in VIEW_OPS and x.shape]
        max_activation_size = max(x.size for x in stored_values if x.shape[0] % row_count == 0)
        return RowCost(
            multiply_adds=multiply_adds / row_count,
            activation_bytes=2 * ITEM_BYTES * max_activation_size / row_count,  # a step's input and output
            weight_bytes=ITEM_BYTES * weight_count,
            is_recurrent=any(x.op == "scan" for x in graph.non_constant_values),
        )

    @property
    def cycles(self) -> float:
        return self.multiply_adds / (2 * LANES) + self.activation_bytes / 8

    def choose_rows_per_chunk(self) -> int:
        """Return the row count whose activations fit in L2, or more if that is needed to amortize weight fetches."""
        target_rows = L2_BYTES / 4 / max(self.activation_bytes, 1)
        if self.weight_bytes > L2_BYTES / 2:
            bytes_per_cycle = 20 if self.weight_bytes < 32 * L2_BYTES else 6
            min_cycles = _COMPUTE_TO_FETCH_RATIO * self.weight_bytes / bytes_per_cycle
            target_rows = max(target_rows, min_cycles / max(self.cycles, 1))
        if self.is_recurrent:  # a time step of one row cannot fill a register tile
            target_rows = max(target_rows, _CHUNK_ROW_MULTIPLE)
        row_count = max(1, int(min(target_rows, _MAX_CHUNK_BYTES / max(self.activation_bytes, 1), _MAX_CHUNK_ROWS)))
        return row_count - row_count % _CHUNK_ROW_MULTIPLE if row_count > _CHUNK_ROW_MULTIPLE else row_count

    def split_batch(self, row_count: int, thread_count: int) -> tuple[int, int]:
        """Return (rows_per_chunk, chunk_count) for a graph that is one plan.

        Each chunk runs on one thread. The remaining rows run together, on all threads.
        """
        rows_per_chunk = self.choose_rows_per_chunk()
        is_worth_parallelizing = thread_count > 1 and row_count * self.cycles > 2 * MIN_TASK_CYCLES
        if row_count < rows_per_chunk * thread_count and is_worth_parallelizing:
            # With large weights and few rows, it is faster for each thread to read only its part of the weights.
            if self.is_recurrent or self.weight_bytes < L2_BYTES or row_count // thread_count >= rows_per_chunk / 2:
                rows_per_chunk = max(row_count // thread_count, 1)
        elif row_count < 1.5 * rows_per_chunk:
            return rows_per_chunk, 0
        return rows_per_chunk, row_count // (rows_per_chunk * thread_count) * thread_count

    def split_partitioned_batch(self, row_count: int) -> tuple[int, int]:
        """Return (rows_per_chunk, chunk_count) for a graph with host stages. Each chunk runs on all threads."""
        host_row_count = min(int(_HOST_CHUNK_BYTES / max(self.activation_bytes, 1)), _MAX_HOST_CHUNK_ROWS)
        rows_per_chunk = max(self.choose_rows_per_chunk(), host_row_count)
        return rows_per_chunk, (row_count // rows_per_chunk if row_count > rows_per_chunk else 0)


def _count_gemm_work(graph: Graph, outer_values: Sequence[Value] = ()) -> tuple[int, int]:
    """Return the number of multiply-adds in one run of `graph`, and the number of weight elements that they read."""
    multiply_adds = 0
    weight_count = 0
    for x in graph.non_constant_values:
        if x.op in GEMM_OPS and x.size:
            kernel = x.inputs[1]
            images = x.inputs[0] if x.op == "conv_transpose" else x
            multiply_adds += images.size * (kernel.shape[-2] if x.op == "matmul" else math.prod(kernel.shape[:-1]))
            if kernel.is_constant or kernel in outer_values:
                weight_count += kernel.size
        elif x.op == "scan":
            body = x.attrs["body"]
            outer_start = x.attrs["states"] + x.attrs["sequences"]
            body_multiply_adds, body_weight_count = _count_gemm_work(body, body.inputs[outer_start:])
            multiply_adds += body_multiply_adds * x.inputs[outer_start - 1].shape[1]
            weight_count += body_weight_count
    return multiply_adds, weight_count


class RowAnalysis(NamedTuple):
    """The properties of a graph with independent rows that determine how its batches are split."""

    cost: RowCost
    has_host_stages: bool
    output_items_per_row: int


def analyze_rows(build_graph: Callable[[Shapes], Graph], row_shapes: Shapes) -> RowAnalysis | None:
    """Analyze the graph for inputs whose rows have `row_shapes`.

    Returns None if its rows depend on each other, or if `build_graph` rejects the probe batch size.
    """
    try:
        graph = build_graph(tuple([(_PROBE_ROW_COUNT, *shape) for shape in row_shapes]))
    except LayerserveError:
        return None
    if not has_independent_rows(graph):
        return None
    output_items_per_row = sum(math.prod(x.shape[1:]) for x in graph.outputs)
    return RowAnalysis(RowCost.from_graph(graph, _PROBE_ROW_COUNT), has_host_stages(graph), output_items_per_row)


def compile_batch(
    compiler: Compiler,
    shapes: Shapes,
    thread_count: int,
    get_row_analysis: Callable[[Shapes], RowAnalysis | None],
    get_unchunked_executable: Callable[[Shapes, int], Executable],
) -> Executable:
    """Return an executable for inputs of `shapes`, which runs in chunks if the batch is large and can be split.

    `get_unchunked_executable(shapes, thread_count)` provides the executables for a full batch, for one chunk and for
    the remaining rows. Raises LimitError if the outputs exceed the compiler's memory limit.
    """
    batch_sizes = {shape[0] if shape else 0 for shape in shapes}
    row_count = batch_sizes.pop() if len(batch_sizes) == 1 else 0
    if row_count < 2 or (analysis := get_row_analysis(shapes)) is None:
        return get_unchunked_executable(shapes, thread_count)
    compiler.check_memory_limit(row_count * analysis.output_items_per_row, f"a batch of {row_count:,} rows")
    if analysis.has_host_stages:
        rows_per_chunk, chunk_count = analysis.cost.split_partitioned_batch(row_count)
    else:
        rows_per_chunk, chunk_count = analysis.cost.split_batch(row_count, thread_count)
    if not chunk_count:
        return get_unchunked_executable(shapes, thread_count)

    chunk_thread_count = thread_count if analysis.has_host_stages else 1
    chunk = get_unchunked_executable(_replace_row_count(shapes, rows_per_chunk), chunk_thread_count)
    remainder = None
    if remaining_row_count := row_count - chunk_count * rows_per_chunk:
        remainder = get_unchunked_executable(_replace_row_count(shapes, remaining_row_count), thread_count)
    if analysis.has_host_stages:
        return ChunkedExecutable(chunk, rows_per_chunk, remainder, row_count)
    native_chunk = cast(NativeExecutable, chunk)
    native_remainder = cast(NativeExecutable | None, remainder)
    return _compile_chunk_loop(compiler, native_chunk, chunk_count, native_remainder, row_count, thread_count)


def _replace_row_count(shapes: Shapes, row_count: int) -> Shapes:
    return tuple([(row_count, *shape[1:]) for shape in shapes])


def _compile_chunk_loop(
    compiler: Compiler,
    chunk: NativeExecutable,
    chunk_count: int,
    remainder: NativeExecutable | None,
    row_count: int,
    thread_count: int,
) -> Executable:
    """Return a native executable that runs the plan of `chunk` `chunk_count` times, then that of `remainder` once."""

    def create_loop_step(plan: Plan, first_chunk_index: int, task_count: int, task_arena_size: int) -> PlanStep:
        register_updates: list[list[Argument]] = []
        for register, spec in enumerate((*chunk.inputs, *chunk.outputs), FIRST_ARRAY_REGISTER):
            chunk_size = math.prod(spec.shape)
            start = View(Buffer(0, register, spec.dtype), first_chunk_index * chunk_size, (), ())
            register_updates.append([register, start, start.itemsize * chunk_size, EVERY_ITERATION])
        loop = encode_loop(plan.address, 1, register_updates)
        return PlanStep(
            kernel=run_loop,
            task_count=task_count,
            arguments=[BASE_ADDRESS_TABLE_VIEW, [loop], task_count, task_arena_size],
            scratch_size=task_arena_size + plan.scratch_size,
            layer_name="",
            cycles=task_count * plan.cycles,
            multiply_adds=task_count * sum(step.multiply_adds for step in plan.steps),
            is_parallel=plan.is_parallel or task_count > 1,
        )

    steps = [create_loop_step(chunk.plan, 0, chunk_count, chunk.plan.arena_size)]
    register_count = chunk.plan.register_count
    min_arena_size = 0
    if remainder is not None:
        steps.append(create_loop_step(remainder.plan, chunk_count, 1, 0))
        register_count = max(register_count, remainder.plan.register_count)
        min_arena_size = remainder.plan.arena_size
    inputs = [ArraySpec((row_count, *spec.shape[1:]), spec.dtype) for spec in chunk.inputs]
    outputs = [ArraySpec((row_count, *spec.shape[1:]), spec.dtype) for spec in chunk.outputs]
    plan = Plan(steps, register_count, min_arena_size)
    return compiler.create_executable(plan, inputs, outputs, thread_count, [chunk, remainder] if remainder else [chunk])


class ChunkedExecutable:
    """Loops over the chunks in Python, for a graph with host stages."""

    def __init__(self, chunk: Executable, rows_per_chunk: int, remainder: Executable | None, row_count: int) -> None:
        self._chunk = chunk
        self._rows_per_chunk = rows_per_chunk
        self._remainder = chunk if remainder is None else remainder
        self._row_count = row_count
        self.output_bytes = chunk.output_bytes * row_count // rows_per_chunk
        self.plans: Sequence[Plan] = [*chunk.plans, *(remainder.plans if remainder else ())]

    def run(self, arrays: Sequence[Array], out: Sequence[Array] | None = None) -> list[Array]:
        for start in range(0, self._row_count, self._rows_per_chunk):
            end = start + self._rows_per_chunk
            executable = self._chunk if end <= self._row_count else self._remainder
            results = executable.run([array[start:end] for array in arrays])
            if not out:
                out = [np.empty((self._row_count, *result.shape[1:]), result.dtype) for result in results]
            for destination, result in zip(out, results, strict=True):
                destination[start:end] = result
        return list(out) if out else []

    def can_overwrite_input(self, input_index: int, output_index: int) -> bool:
        return False

    def profile_steps(self, arrays: Sequence[Array]) -> list[StepProfile]:
        return self._chunk.profile_steps([array[: self._rows_per_chunk] for array in arrays])
