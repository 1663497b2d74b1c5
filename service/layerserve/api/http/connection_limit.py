"""Limits a worker's connections and their pipelined work, so that a new client is always served."""

import asyncio
import contextlib
import contextvars
import heapq
import sys
from collections import OrderedDict
from collections.abc import Callable, Collection
from typing import Protocol

from layerserve.utils.system import get_memory_limit

TARGET_OPEN_FILE_LIMITS = (65_536, 10_240)  # macOS rejects more than the second
MIN_RESERVED_FILES = 64  # for the store, child processes and the event loop; or a quarter of the limit if more
MAX_CONNECTION_BYTES = 256 << 10  # the buffers of one connection that the memory budget does not count
EVICTION_FRACTION = 1 / 32  # of the limit, so that the cost of ranking the connections is amortized
MAX_TURNS_PER_ITERATION = 8


class Connection(Protocol):
    def get_stall_start_time(self) -> float | None:
        """Return since when the connection has waited for its client, or None if it waits for the server."""

    def abort_connection(self) -> None: ...


def raise_open_file_limit() -> int:
    """Raise the soft limit on this process's file descriptors, which is often only 1,024, and return it."""
    if sys.platform == "win32":
        return TARGET_OPEN_FILE_LIMITS[0]
    import resource

    soft_limit, hard_limit = (
        sys.maxsize if limit == resource.RLIM_INFINITY else limit
        for limit in resource.getrlimit(resource.RLIMIT_NOFILE)
    )
    for target_limit in TARGET_OPEN_FILE_LIMITS:
        new_limit = min(target_limit, hard_limit)
        if new_limit > soft_limit:
            with contextlib.suppress(ValueError, OSError):
                resource.setrlimit(resource.RLIMIT_NOFILE, (new_limit, resource.getrlimit(resource.RLIMIT_NOFILE)[1]))
                return new_limit
    return soft_limit


class ConnectionLimiter:
    def __init__(self, worker_count: int) -> None:
        file_limit = raise_open_file_limit()
        available_file_count = file_limit - max(file_limit // 4, MIN_RESERVED_FILES)
        self._max_count = min(available_file_count, get_memory_limit() // worker_count // MAX_CONNECTION_BYTES)
        self.connections: set[Connection] = set()
        self._waiting_turns: OrderedDict[Callable[[], None], None] = OrderedDict()  # an ordered set

    def enforce_limit(self, current: Connection, asgi_tasks: Collection[object]) -> None:
        """If the limit is exceeded, close the connections that have been stalled the longest, except `current`.

        Each of `asgi_tasks` counts as one more connection, because a request may hold a temporary file.
        """
        excess_count = len(self.connections) + len(asgi_tasks) - self._max_count
        if excess_count <= 0:
            return
        start_times = {
            connection: start_time
            for connection in self.connections
            if connection is not current and (start_time := connection.get_stall_start_time()) is not None
        }
        eviction_count = excess_count + int(min(self._max_count, len(start_times)) * EVICTION_FRACTION)
        for connection in heapq.nsmallest(eviction_count, start_times, key=start_times.__getitem__):
            self.connections.discard(connection)
            connection.abort_connection()

    def schedule_turn(self, callback: Callable[[], None]) -> None:
        """Call `callback` after the earlier ones, unless it is already waiting.

        The event loop accepts one connection per iteration, so many pipelines must not make an iteration long.
        """
        if not self._waiting_turns:
            asyncio.get_running_loop().call_soon(self._start_turns, context=contextvars.Context())  # no request id
        self._waiting_turns[callback] = None

    def _start_turns(self) -> None:
        loop = asyncio.get_running_loop()
        for _ in range(min(len(self._waiting_turns), MAX_TURNS_PER_ITERATION)):
            loop.call_soon(self._waiting_turns.popitem(last=False)[0])
        if self._waiting_turns:
            loop.call_soon(self._start_turns)
