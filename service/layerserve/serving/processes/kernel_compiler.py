"""Compiles kernels in child processes, from which they reach the server through the disk cache.

In the server, a compilation would compete for the GIL, cause long garbage collections, and leave its memory behind.
"""

import contextlib
import importlib
import logging
from collections.abc import Callable

from layerserve.jit.compiler import CompiledFunction, list_registered_functions
from layerserve.serving.processes.fork_server import ChildDiedError, ForkServer
from layerserve.utils.locks import lock_key

_logger = logging.getLogger("layerserve.kernels")


def _compile_function(report: Callable[[object], None], module_name: str, function_name: str) -> None:
    importlib.import_module(module_name)
    next(function for function in list_registered_functions() if function.name == function_name).load_code()


class KernelCompiler:
    def __init__(self) -> None:
        self.fork_server = ForkServer("layerserve.engine", "layerserve.jit.preload", __name__)

    def install_hook(self) -> None:
        CompiledFunction.fill_cache = self._fill_cache

    def remove_hook(self) -> None:
        CompiledFunction.fill_cache = None

    def _fill_cache(self, function: CompiledFunction) -> None:
        """Try to add `function` to the disk cache. If that fails, its first use compiles it in this process."""
        with lock_key(self):  # one child at a time limits the memory
            if CompiledFunction.fill_cache is None or function.is_cached():
                return
            _logger.info("compiling kernel %s (once on this machine)", function.name)
            arguments = function.function.__module__, function.name
            with (
                contextlib.suppress(ChildDiedError, OSError),
                self.fork_server.run_child(_compile_function, *arguments) as child,
            ):
                list(child)
                if not function.is_cached():  # no cache directory is writable
                    self.remove_hook()
