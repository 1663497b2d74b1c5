"""Thread pools for blocking work, separate from the event loop and from the inference threads."""

import asyncio
import contextlib
from collections.abc import Callable, Coroutine
from concurrent.futures import ThreadPoolExecutor
from typing import Any, ParamSpec, TypeVar

from layerserve.utils.working_memory import WorkingMemoryScope

_MEMORY_TIMEOUT_SECONDS = 30  # a load may wait for other loads, which take longer than predictions

_P = ParamSpec("_P")
_T = TypeVar("_T")


class AsyncExecutor:
    """A thread pool. `await executor(function, *args, **kwargs)` runs the function on one of its threads.

    Each call has its own WorkingMemoryScope.
    """

    def __init__(self, name: str, thread_count: int) -> None:
        self._executor = ThreadPoolExecutor(thread_count, name)

    async def __call__(self, function: Callable[_P, _T], *args: _P.args, **kwargs: _P.kwargs) -> _T:
        def call() -> _T:
            with WorkingMemoryScope(_MEMORY_TIMEOUT_SECONDS):
                return function(*args, **kwargs)

        return await asyncio.get_running_loop().run_in_executor(self._executor, call)


# Separate pools, so that a store read never queues behind model loads, nor a model load behind uploads.
run_io_task = AsyncExecutor("store", 8)
run_load_task = AsyncExecutor("load", 4)
run_management_task = AsyncExecutor("manage", 8)


async def run_shielded(coroutine: Coroutine[Any, Any, _T]) -> _T:
    """Run `coroutine` to completion and return its result. A cancellation of the caller is discarded."""
    task = asyncio.ensure_future(coroutine)
    while not task.done():
        with contextlib.suppress(asyncio.CancelledError):
            await asyncio.wait([task])
    return task.result()
