"""The working memory of a server's threads: decompressed and decoded data, outputs, and their encoding.

A server runs each task in a `WorkingMemoryScope`. Code that is about to allocate in proportion to its input calls
`require_working_bytes`, which has no effect outside a scope.

Tasks wait for memory while they hold some. So that they cannot all wait for each other, all tasks except the largest
share a third of the budget: the largest can always grow into the rest, finish, and release its memory.
"""

import threading
from functools import partial

from layerserve.errors import LimitError, OverloadedError
from layerserve.utils.memory_budget import DEFAULT_TIMEOUT_SECONDS, ReclaimPriority, memory_budget

MAX_UNCOUNTED_BYTES = 256 << 10  # the number of threads bounds the total of smaller allocations
_SHARED_DIVISOR = 3
_BUSY_DIVISOR = 8
_SMALL_TASK_BYTES = 4 << 20  # such a task does not wait for the shared third


class WorkingMemoryScope:
    """A context in which the current thread reserves working memory. Leaving it releases that memory.

    `model_bytes` is the size of the model that the task uses, which no reclaimer can free for it. With a
    `request_count` above 1, kept bytes may belong to other requests, so they never cause a LimitError.
    """

    def __init__(
        self, timeout_seconds: float = DEFAULT_TIMEOUT_SECONDS, model_bytes: int = 0, request_count: int = 1
    ) -> None:
        self._timeout_seconds = timeout_seconds
        self._model_bytes = model_bytes
        self._request_count = request_count
        self._size_bytes = 0
        self._kept_bytes = 0
        self._bytes_by_description: dict[str, int] = {}

    def __enter__(self) -> "WorkingMemoryScope":
        _thread_state.scope = self
        memory_budget.thread_state.held_bytes = self._model_bytes
        return self

    def __exit__(self, *_: object) -> None:
        self._kept_bytes = 0
        self.keep_bytes(0)
        _thread_state.scope = None
        memory_budget.thread_state.held_bytes = 0

    def require_bytes(self, size_bytes: int, description: str) -> None:
        """Raise the reservation for `description` to `size_bytes`. See `MemoryBudget.reserve_bytes` for the errors."""
        added_bytes = size_bytes - self._bytes_by_description.get(description, 0)
        if added_bytes > 0:
            try_grow = partial(self._try_grow, added_bytes)
            memory_budget.reserve_bytes(added_bytes, description, self._timeout_seconds, try_grow)
            self._bytes_by_description[description] = size_bytes
            self._set_size(self._size_bytes + added_bytes)

    def keep_bytes(self, size_bytes: int) -> None:
        """Release what was required since the last call, except up to `size_bytes`, which remain until the exit."""
        if self._size_bytes:
            self._bytes_by_description.clear()
            self._kept_bytes = min(self._kept_bytes + size_bytes, self._size_bytes)
            memory_budget.release_bytes(self._size_bytes - self._kept_bytes)
            self._set_size(self._kept_bytes)

    def _try_grow(self, added_bytes: int, max_priority: ReclaimPriority) -> bool:
        size_bytes = self._size_bytes + added_bytes
        with _lock:
            sizes = (_sizes_by_scope | {self: size_bytes}).values()
            exceeds_share = sum(sizes) - max(sizes) > memory_budget.limit_bytes // _SHARED_DIVISOR
            if (
                exceeds_share
                and size_bytes > _SMALL_TASK_BYTES
                and self is not max(_sizes_by_scope, key=_sizes_by_scope.__getitem__)
            ):
                return False
            if not memory_budget.try_reserve_bytes(added_bytes, max_priority, uses_headroom=False):
                return False
            _sizes_by_scope[self] = size_bytes
        return True

    def _set_size(self, size_bytes: int) -> None:
        self._size_bytes = size_bytes
        own_bytes = size_bytes - self._kept_bytes if self._request_count > 1 else size_bytes
        memory_budget.thread_state.held_bytes = self._model_bytes + own_bytes
        with _lock:
            _sizes_by_scope[self] = size_bytes
            if not size_bytes:
                del _sizes_by_scope[self]


class _ThreadState(threading.local):
    scope: WorkingMemoryScope | None = None


_thread_state = _ThreadState()
_lock = threading.Lock()
_sizes_by_scope: dict[WorkingMemoryScope, int] = {}


def require_working_bytes(size_bytes: int, description: str) -> None:
    """Reserve `size_bytes` in this thread's scope. Calls with one `description`, as in a loop, reuse the same bytes."""
    if size_bytes > MAX_UNCOUNTED_BYTES and (scope := _thread_state.scope):
        scope.require_bytes(size_bytes, description)


def keep_working_bytes(size_bytes: int) -> None:
    """Call `WorkingMemoryScope.keep_bytes` on this thread's scope, if it has one."""
    if scope := _thread_state.scope:
        scope.keep_bytes(size_bytes)


def create_allocation_error(description: str) -> LimitError | OverloadedError:
    """Return the error for a MemoryError. It is retryable if much of the budget is reserved for anything else."""
    other_bytes = memory_budget.used_bytes - memory_budget.thread_state.held_bytes
    if other_bytes > memory_budget.limit_bytes // _BUSY_DIVISOR:
        return OverloadedError(f"the server is overloaded: it has no memory left for {description}; retry the request")
    return LimitError(f"the server has insufficient memory for {description}; reduce its size")
