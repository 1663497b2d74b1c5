"""Compilation of one graph to an executable, and the state that all of a model's executables share."""

import itertools
import math
from collections.abc import Hashable, Sequence
from functools import partial

from layerserve.engine.accounting import reserve_temporarily
from layerserve.engine.constants import ConstantCache
from layerserve.engine.deferred_constants import MIN_DEFERRED_ITEMS, defer_large_constants
from layerserve.engine.emitters.elementwise import emit_copy
from layerserve.engine.executable import ArraySpec, Executable, NativeExecutable
from layerserve.engine.memory import ITEM_BYTES, Buffer, View, get_storage_dtype
from layerserve.engine.partition import PartitionedExecutable, has_host_stages
from layerserve.engine.plan import Plan
from layerserve.engine.plan_cache import PlanMemory
from layerserve.engine.planner import Planner, PlannerContext
from layerserve.engine.runtime.commands import FIRST_ARRAY_REGISTER
from layerserve.errors import LimitError
from layerserve.graph import Graph, Value
from layerserve.graph.ops.traits import VIEW_OPS
from layerserve.graph.passes import optimize_graph
from layerserve.jit.compiler import CompiledFunction
from layerserve.kernels import hashing, tokenizing
from layerserve.utils.cache import BoundedDict

_LOOP_BODY_CACHE_SIZE = 256
_MAX_ARRAY_ITEMS = 2**30  # offset tables hold 32-bit offsets, and padding enlarges an array
_STRING_KERNELS = (
    hashing.get_string_hasher,
    hashing.get_key_finder,
    tokenizing.get_token_splitter,
    tokenizing.get_ngram_lister,
)


def _may_use_string_kernels(graph: Graph) -> bool:
    """Return whether a host callback of `graph` may call _STRING_KERNELS. It calls some only for certain data."""
    values = graph.non_constant_values
    return any(x.op == "host" for x in values) and any(x.dtype in ("string", "int64") for x in values)


def _get_array_specs(values: Sequence[Value]) -> list[ArraySpec]:
    return [ArraySpec(x.shape, get_storage_dtype(x)) for x in values]


def _compute_padded_size(x: Value) -> int:
    """Return the item count of `x`, or that of its padded input if `x` is a window op and that is larger."""
    if "window" not in x.attrs:
        return x.size
    batch_size, *spatial_shape, channel_count = x.inputs[0].shape
    padded_shape = [size + sum(widths) for size, widths in zip(spatial_shape, x.attrs["window"].pads, strict=True)]
    return max(x.size, batch_size * math.prod(padded_shape) * channel_count)


def _check_memory_limit(max_bytes: int | None, item_count: int, error_context: str) -> None:
    required_bytes = ITEM_BYTES * item_count
    if max_bytes is not None and required_bytes > max_bytes:
        raise LimitError(
            f"{error_context} needs {required_bytes:,} bytes of working memory; the limit is {max_bytes:,}"
        )


def _check_value_size(max_bytes: int | None, x: Value) -> None:
    error_context = f'layer "{x.layer_name}", with a result of shape {list(x.shape)},'
    item_count = _compute_padded_size(x)
    if item_count > _MAX_ARRAY_ITEMS:
        raise LimitError(f"{error_context} exceeds the limit of {_MAX_ARRAY_ITEMS:,} elements per array")
    _check_memory_limit(max_bytes, item_count, error_context)


class Compiler:
    """Owns a model's constants. Several threads may compile at once."""

    def __init__(self, max_workspace_bytes: int | None) -> None:
        self.memory = PlanMemory()
        # Neither callback references `self`, so a model's memory is freed without the cycle collector.
        self.constants = ConstantCache(
            lambda graph: Compiler(None).compile_graph(graph, 1),
            partial(_check_value_size, max_workspace_bytes),
            self.memory.weights,
            self.memory.tables,
        )
        self.batch_kernels: set[CompiledFunction] = set()  # what the graphs so far may need with other row counts
        self._max_workspace_bytes = max_workspace_bytes
        self._error_prefixes: list[str] = []
        self._loop_bodies: dict[Hashable, Graph] = BoundedDict(_LOOP_BODY_CACHE_SIZE)

    def compile_graph(self, graph: Graph, thread_count: int) -> Executable:
        """Optimize and plan `graph`. Raises LimitError if an array or the working memory would be too large."""
        graph = graph.replace_parameter_inputs()
        max_value_size = self._check_graph_sizes(graph)
        if _may_use_string_kernels(graph):
            self.batch_kernels.update(_STRING_KERNELS)
        graph = optimize_graph(graph)
        if max_value_size >= MIN_DEFERRED_ITEMS:
            graph = defer_large_constants(graph)
        # The tables are counted once they exist. Until then, the largest value is an estimate of their size.
        with reserve_temporarily(ITEM_BYTES * max_value_size, "the plan of this call"):
            if has_host_stages(graph):
                compile_stage = partial(self._compile_plan, thread_count=thread_count)
                return PartitionedExecutable(graph, compile_stage, self.constants.create_host_array)
            return self._compile_plan(graph, thread_count)

    def create_executable(
        self,
        plan: Plan,
        inputs: Sequence[ArraySpec],
        outputs: Sequence[ArraySpec],
        thread_count: int,
        inner_executables: Sequence[NativeExecutable] = (),
    ) -> NativeExecutable:
        """Return an executable for `plan`. Raises LimitError if its workspace and outputs exceed the memory limit."""
        self.memory.tables.charge_object(plan, plan.table_bytes)
        executable = NativeExecutable(plan, inputs, outputs, thread_count, self._error_prefixes, inner_executables)
        output_size = sum(math.prod(spec.shape) for spec in outputs)
        self.check_memory_limit(executable.workspace_size + output_size, "this call")
        return executable

    def check_memory_limit(self, item_count: int, error_context: str) -> None:
        _check_memory_limit(self._max_workspace_bytes, item_count, error_context)

    def _compile_plan(self, graph: Graph, thread_count: int) -> NativeExecutable:
        unused_registers = itertools.count(FIRST_ARRAY_REGISTER)

        def create_array_view(x: Value) -> View:
            return View.from_buffer(Buffer(x.size, next(unused_registers), get_storage_dtype(x)), x.shape)

        input_views = [create_array_view(x) for x in graph.inputs]
        output_views = [create_array_view(x) for x in graph.outputs]
        context = PlannerContext(
            self.constants, emit_copy, self._get_error_code, self._loop_bodies, unused_registers, self.batch_kernels
        )
        steps = Planner(graph, input_views, context, thread_count).plan_steps(output_views)
        plan = Plan(steps, register_count=next(unused_registers))
        return self.create_executable(
            plan, _get_array_specs(graph.inputs), _get_array_specs(graph.outputs), thread_count
        )

    def _get_error_code(self, message_prefix: str) -> int:
        """Return the positive code with which a kernel reports the error whose message starts with `message_prefix`."""
        if message_prefix not in self._error_prefixes:
            self._error_prefixes.append(message_prefix)
        return self._error_prefixes.index(message_prefix) + 1

    def _check_graph_sizes(self, graph: Graph) -> int:
        """Check the largest value before planning, as the planner's tables grow with the arrays. Return its size."""
        computed_values = [x for x in graph.non_constant_values if x.inputs]
        if computed_values:
            _check_value_size(self._max_workspace_bytes, max(computed_values, key=_compute_padded_size))
        for x in computed_values:
            if x.op == "scan":
                self._check_graph_sizes(x.attrs["body"])
        return max([x.size for x in computed_values if x.op not in VIEW_OPS], default=0)
