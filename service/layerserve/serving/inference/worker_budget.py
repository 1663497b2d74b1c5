"""The size of a worker's memory budget."""

import os
import threading

from layerserve.serving.settings import GIB, MIB, Settings
from layerserve.utils.memory_budget import memory_budget
from layerserve.utils.system import get_memory_limit

_WORKER_BASE_BYTES = 256 * MIB  # the interpreter, libraries and compiled code, and the two idle fork servers
_BUDGET_FRACTION = 0.8  # the rest is for small allocations, thread stacks and heap fragmentation
_MIN_BUDGET_FRACTION = 0.25
# RLIMIT_DATA and RLIMIT_AS count each stack in full, and a worker has up to 110 threads. The default is 8 MiB.
_SMALL_STACK_BYTES = 2 * MIB
_SMALL_STACK_MEMORY_LIMIT = 8 * GIB


def compute_worker_budget(settings: Settings, memory_limit: int) -> int:
    """Return one worker's memory budget in bytes, where all workers together may use `memory_limit`."""
    if settings.memory_budget:
        return settings.memory_budget // settings.workers
    worker_bytes = memory_limit // settings.workers
    return int(max(_BUDGET_FRACTION * (worker_bytes - _WORKER_BASE_BYTES), _MIN_BUDGET_FRACTION * worker_bytes))


def configure_memory_budget(settings: Settings) -> None:
    """Set this process's budget, and make it reject the reservations that do not fit."""
    memory_limit = get_memory_limit()
    memory_budget.limit_bytes = compute_worker_budget(settings, memory_limit)
    memory_budget.is_enforced = True
    # glibc maps a block of this size afresh. It would zero a smaller one from the heap, while Pillow holds the GIL.
    os.environ.setdefault("PILLOW_BLOCK_SIZE", "64m")
    if memory_limit < _SMALL_STACK_MEMORY_LIMIT:
        threading.stack_size(_SMALL_STACK_BYTES)
