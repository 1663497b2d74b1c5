"""Counting the engine's memory against the process's budget, and the timer that frees idle memory."""

import threading
import time
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

from layerserve.utils.locks import lock_key
from layerserve.utils.memory_budget import memory_budget
from layerserve.utils.system import trim_heap

EXPIRY_INTERVAL_SECONDS = 1.5


class MemoryAccount:
    """The bytes of a set of live objects. They also count against the memory budget."""

    def __init__(self) -> None:
        self.nbytes = 0

    def charge_object(self, owner: object, size_bytes: int) -> None:
        """Count `size_bytes` until `owner` is freed."""
        self._add_bytes(size_bytes)
        weakref.finalize(owner, self._add_bytes, -size_bytes).atexit = False

    def _add_bytes(self, size_bytes: int) -> None:
        self.nbytes += size_bytes
        memory_budget.force_reserve_bytes(size_bytes)


@contextmanager
def reserve_temporarily(size_bytes: int, description: str) -> Iterator[None]:
    """Reserve `size_bytes` of the memory budget during the context. In a server, it may wait or raise."""
    memory_budget.reserve_bytes(size_bytes, description)
    try:
        yield
    finally:
        memory_budget.release_bytes(size_bytes)


class ExpiryTimer:
    """Calls `expire_entries` periodically, on a thread that exists only while `has_excess` returns True."""

    def __init__(self, has_excess: Callable[[], bool], expire_entries: Callable[[], object]) -> None:
        self._has_excess = has_excess
        self._expire_entries = expire_entries
        self._thread: threading.Thread | None = None

    def start_thread(self) -> None:
        """Start the thread unless it is running. Call it whenever `has_excess` may have become True."""
        with lock_key(self):
            if self._thread is None or not self._thread.is_alive():  # no thread survives a fork
                self._thread = threading.Thread(target=self._run_loop, name="layerserve-expiry", daemon=True)
                with suppress(RuntimeError):  # the process is out of threads, so the next call retries
                    self._thread.start()

    def _run_loop(self) -> None:
        while True:
            time.sleep(EXPIRY_INTERVAL_SECONDS)
            if self._expire_entries():
                trim_heap()
            with lock_key(self):
                if not self._has_excess():
                    self._thread = None
                    return
