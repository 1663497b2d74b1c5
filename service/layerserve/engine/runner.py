"""The cache of executables by input shapes, which runs a model on inputs of any shape."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import lru_cache, partial
from time import monotonic
from typing import Any
from weakref import WeakValueDictionary

import numpy as np

from layerserve.engine.chunking import RowAnalysis, Shapes, analyze_rows, compile_batch
from layerserve.engine.compiler import Compiler
from layerserve.engine.executable import Executable, NativeExecutable
from layerserve.engine.native_call import NativeCall
from layerserve.engine.plan_cache import CacheEntry, PlanCache
from layerserve.engine.profiler import StepProfile
from layerserve.errors import LimitError
from layerserve.graph import Graph
from layerserve.spec import Array
from layerserve.utils.locks import lock_key

_ROW_ANALYSIS_CACHE_SIZE = 4096


class Runner:
    """Runs the graphs that `build_graph(shapes)` returns, and compiles one executable for each set of input shapes.

    `build_graph` is also called with other batch sizes: to determine whether rows are independent, and to run a large
    batch in chunks. If it rejects those with a LayerserveError, batches run unchunked.
    """

    def __init__(
        self,
        build_graph: Callable[[Shapes], Graph],
        compiler: Compiler,
        thread_count: int,
        has_dependent_rows: bool = False,
    ) -> None:
        self._build_graph = build_graph
        self._has_dependent_rows = has_dependent_rows
        self._compiler = compiler
        self._thread_count = thread_count
        self._cache = PlanCache(compiler.memory)
        self._entries = self._cache.entries
        # By shapes and thread count. Batches of different sizes share the executable for one chunk.
        self._unchunked_executables: WeakValueDictionary[tuple[Shapes, int], Executable] = WeakValueDictionary()
        self._analyze_rows = lru_cache(_ROW_ANALYSIS_CACHE_SIZE)(partial(analyze_rows, build_graph))

    def run(self, arrays: Sequence[Array]) -> list[Array]:
        """Return the graph's outputs for one array per input."""
        shapes = (arrays[0].shape,) if len(arrays) == 1 else tuple([array.shape for array in arrays])
        entry = self._entries.get(shapes) or self._get_entry(shapes)
        entry.last_use_time = monotonic()
        return entry.executable.run(arrays)

    def is_planned(self, shapes: Shapes) -> bool:
        """Return whether `run` would neither plan nor compile for inputs of these shapes."""
        return shapes in self._entries

    def has_independent_rows(self, shapes: Shapes) -> bool:
        """Return whether requests of these shapes, with any batch size, may be merged."""
        return self._get_row_analysis(shapes) is not None

    def get_executable(self, shapes: Shapes) -> Executable:
        """Return the executable for `shapes`, compiling it if necessary. It stays valid after it is evicted."""
        return (self._entries.get(shapes) or self._get_entry(shapes)).executable

    def get_native_call(self, x: Array) -> NativeCall:
        """Return the fastest function that runs a graph with one input and one output on arrays like `x`.

        The function returns None for an argument of another type, shape or dtype.
        """
        shape = x.shape
        dtype = x.dtype
        entry = self._get_entry((shape,))
        if entry.native_call is None and isinstance(entry.executable, NativeExecutable):
            entry.native_call = entry.executable.create_native_call()

        def run_array(x: Any) -> Array | None:  # it does not reference the executable, so that eviction frees that
            is_compatible = type(x) is np.ndarray and x.shape == shape and x.dtype is dtype
            return self.run((x,))[0] if is_compatible else None

        return entry.native_call or run_array

    def profile_steps(self, arrays: Sequence[Array]) -> list[StepProfile]:
        """Return the time of each step when this batch runs unchunked."""
        graph = self._build_graph(tuple(array.shape for array in arrays))
        return self._compiler.compile_graph(graph, self._thread_count).profile_steps(arrays)

    def _get_entry(self, shapes: Shapes) -> CacheEntry:
        return self._cache.get_entry(shapes, partial(self._compile_within_limit, shapes))

    def _compile_within_limit(self, shapes: Shapes) -> Executable:
        """Compile for all threads, or for fewer if their working memory, which grows with their count, is too large."""

        def compile_for_threads(thread_count: int) -> Executable:
            return compile_batch(
                self._compiler, shapes, thread_count, self._get_row_analysis, self._get_unchunked_executable
            )

        thread_count = self._thread_count
        if thread_count > 1:
            with suppress(LimitError):
                return compile_for_threads(thread_count)
        single_thread_executable = compile_for_threads(1)  # before the other counts, so that a rejection is quick
        while (thread_count := thread_count // 2) > 1:
            with suppress(LimitError):
                return compile_for_threads(thread_count)
        return single_thread_executable

    def _get_row_analysis(self, shapes: Shapes) -> RowAnalysis | None:
        return None if self._has_dependent_rows else self._analyze_rows(tuple([shape[1:] for shape in shapes]))

    def _get_unchunked_executable(self, shapes: Shapes, thread_count: int) -> Executable:
        with lock_key(self, shapes, thread_count):
            executable = self._unchunked_executables.get((shapes, thread_count))
            if executable is None:
                executable = self._compiler.compile_graph(self._build_graph(shapes), thread_count)
                self._unchunked_executables[shapes, thread_count] = executable
            return executable
