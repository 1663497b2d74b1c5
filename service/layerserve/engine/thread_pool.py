"""The lifecycle of the worker threads. They run the compiled loop of `runtime/scheduler.py`, and never hold the GIL."""

import atexit
import ctypes
import os
import sys
import threading
from contextlib import suppress

import numpy as np

from layerserve.engine.memory import allocate_aligned
from layerserve.engine.runtime import scheduler
from layerserve.utils.locks import lock_key

_NO_THREAD_ID = -1  # an id of 0 would select the calling thread


def get_function_address(function: object) -> int:
    """Return the address of a ctypes function."""
    address = ctypes.cast(function, ctypes.c_void_p).value  # type: ignore[arg-type]
    return 0 if address is None else address


def _get_slot_offset(thread_index: int) -> int:
    return scheduler.FIRST_SLOT + thread_index * scheduler.SLOT_WORDS


class ThreadPool:
    """`thread_count - 1` worker threads, and the words that they share with the calling thread.

    Idle workers sleep on CPython's own locks, which work without the GIL on every platform.
    """

    def __init__(self, thread_count: int) -> None:
        self._thread_count = thread_count
        self._run_worker_loop = scheduler.get_worker_loop()
        self._words = allocate_aligned((_get_slot_offset(thread_count),), np.int64)
        self.address = int(self._words.ctypes.data)
        self.start_workers()

    def start_workers(self) -> None:
        """Reset the shared words and start the workers. A forked child process calls this again.

        If the process has no memory for a worker, the other threads steal that worker's tasks.
        """
        python_api = ctypes.pythonapi
        words = self._words
        words[:] = 0
        words[scheduler.THREAD_COUNT] = self._thread_count
        words[scheduler.EXCLUDED_CORE] = -1
        if sys.platform == "win32":
            words[scheduler.YIELD_THREAD] = get_function_address(ctypes.windll.kernel32.SwitchToThread)
        else:
            words[scheduler.YIELD_THREAD] = get_function_address(ctypes.CDLL(None).sched_yield)
        if sys.platform == "linux":
            libc = ctypes.CDLL(None)
            words[scheduler.GET_CORE] = get_function_address(libc.sched_getcpu)
            words[scheduler.GET_AFFINITY] = get_function_address(libc.sched_getaffinity)
            words[scheduler.SET_AFFINITY] = get_function_address(libc.sched_setaffinity)
        words[scheduler.ACQUIRE_LOCK] = get_function_address(python_api.PyThread_acquire_lock)
        words[scheduler.RELEASE_LOCK] = get_function_address(python_api.PyThread_release_lock)
        allocate_lock = ctypes.PYFUNCTYPE(ctypes.c_void_p)(get_function_address(python_api.PyThread_allocate_lock))
        self._workers: dict[int, threading.Thread] = {}  # by slot offset
        for thread_index in range(1, self._thread_count):
            slot_offset = _get_slot_offset(thread_index)
            words[slot_offset + scheduler.SLOT_THREAD_ID] = _NO_THREAD_ID
            if not (lock := allocate_lock()):
                continue
            words[slot_offset + scheduler.SLOT_LOCK] = lock
            python_api.PyThread_acquire_lock(ctypes.c_void_p(lock), 1)
            worker = threading.Thread(
                target=self._run_worker_loop,
                name=f"layerserve-engine-{thread_index}",
                args=(self.address, thread_index),
                daemon=True,
            )
            with suppress(RuntimeError, MemoryError):
                worker.start()
                self._workers[slot_offset] = worker
                words[slot_offset + scheduler.SLOT_THREAD_ID] = worker.native_id or _NO_THREAD_ID

    def stop_workers(self) -> None:
        """Stop the workers: one that still spins when the interpreter frees compiled code would crash the process."""
        self._words[scheduler.IS_STOPPING] = 1
        for slot_offset, worker in self._workers.items():
            lock = int(self._words[slot_offset + scheduler.SLOT_LOCK])
            ctypes.pythonapi.PyThread_release_lock(ctypes.c_void_p(lock))
            worker.join(1)


_pools_by_thread_count: dict[int, ThreadPool] = {}


def get_thread_pool_address(thread_count: int) -> int:
    """Return the address of the pool that all models with `thread_count` threads share, or 0 for one thread."""
    if thread_count == 1:
        return 0
    with lock_key(ThreadPool, thread_count):
        if thread_count not in _pools_by_thread_count:
            _pools_by_thread_count[thread_count] = ThreadPool(thread_count)
        return _pools_by_thread_count[thread_count].address


@atexit.register
def _stop_pools() -> None:
    for pool in _pools_by_thread_count.values():
        pool.stop_workers()


def _restart_pools() -> None:
    for pool in _pools_by_thread_count.values():
        pool.start_workers()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_restart_pools)
