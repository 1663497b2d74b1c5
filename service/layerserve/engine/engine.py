"""The engine's entry points."""

from collections.abc import Callable

from layerserve.engine.chunking import Shapes
from layerserve.engine.compiler import Compiler
from layerserve.engine.executable import Executable
from layerserve.engine.plan_cache import PlanCache
from layerserve.engine.runner import Runner
from layerserve.engine.runtime import dispatch, entry_points, scheduler
from layerserve.errors import InputError
from layerserve.graph import Graph
from layerserve.jit.compiler import CompiledFunction, list_registered_functions
from layerserve.kernels import elementwise
from layerserve.utils.system import get_available_core_count


class Engine:
    """Compiles the graphs of one loaded model. Its executables share folded and packed weights."""

    def __init__(self, threads: int | None = None, *, max_workspace: int | None = None) -> None:
        """Create an engine for `threads` threads, by default one per available core.

        A call that needs more than `max_workspace` bytes for activations and outputs raises LimitError.
        """
        if threads is not None and threads < 1:
            raise InputError(f"threads: expected 1 or more, got {threads}")
        self.thread_count = get_available_core_count() if threads is None else threads
        self._compiler = Compiler(max_workspace)

    def compile_graph(self, graph: Graph) -> Executable:
        """Return an executable for the exact shapes of `graph`."""
        return self._compiler.compile_graph(graph, self.thread_count)

    def create_runner(self, build_graph: Callable[[Shapes], Graph], *, has_dependent_rows: bool = False) -> Runner:
        """Return a runner that compiles `build_graph(shapes)` for each set of input shapes.

        With `has_dependent_rows`, it never splits a batch, and does not analyze the graph to find out whether it can.
        """
        return Runner(build_graph, self._compiler, self.thread_count, has_dependent_rows)

    def create_plan_cache(self) -> PlanCache:
        """Return a cache for the results of `compile_graph`, which evicts them as a runner does."""
        return PlanCache(self._compiler.memory)

    def precompile_batch_kernels(self) -> None:
        """Compile what the graphs so far need for any other row count, unless it is in the kernel cache."""
        functions: list[CompiledFunction] = [
            *self._compiler.batch_kernels,
            # Layouts that are dense for one row can need copies and padding for several.
            elementwise.elementwise,
            elementwise.get_microkernel("copy", "float"),
            elementwise.copy_strided_block,
            elementwise.fill_runs,
            dispatch.run_loop,
            entry_points.get_gil_holding_launcher,
            entry_points.get_gil_releasing_launcher,
            entry_points.run_native_call,
        ]
        if self.thread_count > 1:
            functions.append(scheduler.get_worker_loop)
        for function in functions:
            function.precompile()

    @property
    def nbytes(self) -> int:
        """The size of the plans and their constants, such as packed weights."""
        return self._compiler.memory.tables.nbytes + self._compiler.memory.weights.nbytes


def compile_all_kernels() -> None:
    """Fill the kernel cache for this processor."""
    for function in list_registered_functions():
        function.load_code()
