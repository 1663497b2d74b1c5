"""The memory budget of the process, which models, plans, workspaces, request bodies and responses share.

Reserve memory before allocating it, and release it when it is freed. Caches register reclaimers, which a reservation
calls if it does not fit. Any thread may call any method.
"""

import os
import threading
import time
import weakref
from collections.abc import Callable
from enum import IntEnum
from functools import partial

from layerserve.errors import LimitError, OverloadedError
from layerserve.utils.system import get_memory_limit

DEFAULT_TIMEOUT_SECONDS = 5.0
# The workspace of a small prediction may exceed the limit, so that large requests cannot make it fail.
_MIN_HEADROOM_BYTES = 16 << 20
_HEADROOM_DIVISOR = 16  # of the limit
_SMALL_RESERVATION_DIVISOR = 2  # of the headroom
_TRANSFER_DIVISOR = 4  # of the limit
# Waiters poll, because a workspace that becomes idle is reclaimable without any call to the budget.
_POLL_INTERVAL_SECONDS = 0.01
_MODEL_EVICTION_DELAY_SECONDS = 0.5  # requests in progress usually release their memory sooner than a model reloads


class ReclaimPriority(IntEnum):
    """The order in which caches are asked to free memory."""

    WORKSPACES = 0
    PLANS = 1
    MODELS = 2


# Frees about the given number of bytes if it can, and releases them, now or soon. It runs on any thread, inside any
# reservation, so it must not block.
Reclaimer = Callable[[int], object]


class _ThreadState(threading.local):
    held_bytes = 0  # the reservations that cannot be released while this thread waits


class MemoryBudget:
    """A count of reserved bytes, with a limit."""

    def __init__(self, limit_bytes: int) -> None:
        self.limit_bytes = limit_bytes
        self.used_bytes = 0
        # Only a server rejects work. Elsewhere, `reserve_bytes` reclaims what it can and then exceeds the limit.
        self.is_enforced = False
        self.thread_state = _ThreadState()
        self._reclaimers: list[tuple[ReclaimPriority, Reclaimer]] = []
        self.reset_lock()

    def reset_lock(self) -> None:
        self.lock = threading.RLock()  # reentrant, because a finalizer can release bytes during a reservation

    def add_reclaimer(self, priority: ReclaimPriority, reclaimer: Reclaimer) -> None:
        with self.lock:
            self._reclaimers = sorted([*self._reclaimers, (priority, reclaimer)], key=lambda entry: entry[0])

    def remove_reclaimer(self, reclaimer: Reclaimer) -> None:
        with self.lock:
            self._reclaimers = [entry for entry in self._reclaimers if entry[1] != reclaimer]

    def reclaim_bytes(self, size_bytes: int = 0, max_priority: ReclaimPriority = ReclaimPriority.PLANS) -> None:
        """Call the reclaimers up to `max_priority`, in order, until `size_bytes` more fit within the limit."""
        for priority, reclaimer in self._reclaimers:
            excess_bytes = self.used_bytes + size_bytes - self.limit_bytes
            if excess_bytes <= 0 or priority > max_priority:
                return
            reclaimer(excess_bytes)

    def try_reserve_bytes(
        self, size_bytes: int, max_priority: ReclaimPriority = ReclaimPriority.PLANS, *, uses_headroom: bool = True
    ) -> bool:
        """Reserve `size_bytes` if they fit after reclaiming up to `max_priority`, and return whether they did."""
        max_bytes = self.limit_bytes
        headroom_bytes = max(_MIN_HEADROOM_BYTES, max_bytes // _HEADROOM_DIVISOR)
        if uses_headroom and size_bytes <= headroom_bytes // _SMALL_RESERVATION_DIVISOR:
            max_bytes += headroom_bytes
        if size_bytes <= max_bytes:
            self.reclaim_bytes(size_bytes, max_priority)
        with self.lock:
            fits = self.used_bytes + size_bytes <= max_bytes
            if fits:
                self.used_bytes += size_bytes
        return fits

    def reserve_bytes(
        self,
        size_bytes: int,
        description: str,
        timeout_seconds: float = DEFAULT_TIMEOUT_SECONDS,
        try_reserve: Callable[[ReclaimPriority], bool] | None = None,
    ) -> None:
        """Reserve `size_bytes` for `description`, blocking for up to `timeout_seconds`, but never on an event loop.

        `try_reserve` replaces `try_reserve_bytes`. Raises LimitError if the bytes can never fit, and OverloadedError
        after the timeout.
        """
        try_reserve = try_reserve or partial(self.try_reserve_bytes, size_bytes)
        priority = ReclaimPriority.PLANS
        start_time = time.monotonic()
        while not try_reserve(priority):
            if not self.is_enforced:
                return self.force_reserve_bytes(size_bytes)
            if (total_bytes := size_bytes + self.thread_state.held_bytes) > self.limit_bytes:
                raise LimitError(
                    f"{description} raises the memory for this request to {total_bytes:,} bytes, which exceeds a "
                    f"worker's memory budget of {self.limit_bytes:,}; reduce its size, or increase --memory-budget"
                )
            elapsed_seconds = time.monotonic() - start_time
            if elapsed_seconds >= timeout_seconds or _is_on_event_loop():
                raise OverloadedError(
                    f"the server is overloaded: {description} needs {size_bytes:,} bytes of memory, and the memory "
                    "budget is in use; retry the request"
                )
            if elapsed_seconds >= min(_MODEL_EVICTION_DELAY_SECONDS, timeout_seconds / 2):
                priority = ReclaimPriority.MODELS
            time.sleep(_POLL_INTERVAL_SECONDS)

    def force_reserve_bytes(self, size_bytes: int) -> None:
        """Count memory that is already allocated, even above the limit. It reclaims nothing."""
        with self.lock:
            self.used_bytes += size_bytes

    def release_bytes(self, size_bytes: int) -> None:
        """Undo a reservation. A finalizer may call it."""
        self.force_reserve_bytes(-size_bytes)

    def track_object(self, owner: object, size_bytes: int) -> None:
        """Count `size_bytes`, which are already allocated, until `owner` is freed."""
        self.force_reserve_bytes(size_bytes)
        weakref.finalize(owner, self.release_bytes, size_bytes)


class TransferBudget:
    """The part of `budget` for memory whose lifetime a client controls: request bodies and unsent responses."""

    def __init__(self, budget: MemoryBudget) -> None:
        self.used_bytes = 0
        self._budget = budget

    def try_reserve_bytes(self, size_bytes: int) -> bool:
        """Reserve `size_bytes` if they fit, and return whether they did. It evicts no plan and no model."""
        budget = self._budget
        if self.used_bytes + size_bytes > budget.limit_bytes // _TRANSFER_DIVISOR:
            return False
        if not budget.try_reserve_bytes(size_bytes, ReclaimPriority.WORKSPACES, uses_headroom=False):
            return False
        with budget.lock:
            self.used_bytes += size_bytes
        return True

    def force_reserve_bytes(self, size_bytes: int) -> None:
        with self._budget.lock:
            self.used_bytes += size_bytes
            self._budget.used_bytes += size_bytes

    def release_bytes(self, size_bytes: int) -> None:
        self.force_reserve_bytes(-size_bytes)


def _is_on_event_loop() -> bool:
    import asyncio  # only a server needs it, and it is slow to import

    return asyncio._get_running_loop() is not None


memory_budget = MemoryBudget(get_memory_limit() // 2)
transfer_budget = TransferBudget(memory_budget)

if hasattr(os, "register_at_fork"):  # another thread may hold the lock during a fork
    os.register_at_fork(after_in_child=memory_budget.reset_lock)
