"""The work-stealing scheduler, which distributes the independent tasks of one step over a thread pool.

Each thread has a range of tasks, and steals from the other ranges when its own is empty. So a thread that is asleep
or descheduled does not delay the step. Thread 0 is the caller, and the others are the pool's workers.

The pool is an array of words, which `engine/thread_pool.py` initializes.
"""

from typing import Any

from layerserve.engine.runtime.commands import SCRATCH_SIZE_INDEX, STEP_TASK_COUNT, THREAD_POOL_INDEX, run_task
from layerserve.jit.compiler import define_entry_point, jit_helper
from layerserve.jit.intrinsics import (
    allocate_stack_words,
    as_float_pointer,
    as_int64_pointer,
    atomic_exchange,
    atomic_fetch_add,
    atomic_load,
    call_address,
    flush_denormals,
    get_address,
    pause_processor,
)
from layerserve.jit.simd import FloatPointer, Int64Pointer

# Word indices in the pool. Words that different threads write are in different groups, and so on different cache lines.
_GROUP_WORDS = 16
# Read-mostly: the thread count, the stop flag, and the addresses of C functions (0 if the platform lacks one).
THREAD_COUNT, ACQUIRE_LOCK, RELEASE_LOCK, YIELD_THREAD, IS_STOPPING, GET_CORE, GET_AFFINITY, SET_AFFINITY = range(8)
# Written by callers.
IS_ACQUIRED, YIELD_LIMIT = range(_GROUP_WORDS, _GROUP_WORDS + 2)
SKIPPED_WAKEUP_COUNT, EXCLUDED_CORE, UNASSISTED_STEP_COUNT, BACKOFF_COUNT = range(_GROUP_WORDS + 8, _GROUP_WORDS + 12)
CURRENT_STEP, CURRENT_BASE_TABLE, CURRENT_SCRATCH = range(2 * _GROUP_WORDS, 2 * _GROUP_WORDS + 3)
# Written by workers.
COMPLETED_TASK_COUNT, ERROR_CODE = range(3 * _GROUP_WORDS, 3 * _GROUP_WORDS + 2)
# One slot for each thread follows.
FIRST_SLOT = 4 * _GROUP_WORDS
SLOT_WORDS = 2 * _GROUP_WORDS

# Word indices in a slot.
SLOT_TASK_RANGE = 0  # (end << 32) + the index of the next task
SLOT_IS_ASLEEP, SLOT_LOCK, SLOT_THREAD_ID = range(_GROUP_WORDS, _GROUP_WORDS + 3)

# A waiting thread spins for a few microseconds, then yields its core for about 0.2 ms, then sleeps.
_MAX_PAUSES = 256
_MAX_YIELDS = 400
# Waking a worker costs a short plan more than it saves, unless such plans run back to back. So after a short plan the
# workers wait only briefly, and only one short plan per interval wakes them to test for that case.
_MAX_YIELDS_AFTER_SHORT_PLAN = 16
_SHORT_PLAN_WAKEUP_INTERVAL = 64
# If no worker runs a task in this many consecutive steps, other processes occupy the cores, and a spinning worker only
# takes time from the caller. The next short plans then run on the calling thread.
_MAX_UNASSISTED_STEPS = 128
_BACKOFF_PLAN_COUNT = 2048
_CPU_SET_WORDS = 16  # the size of a cpu_set_t
_LOW_32_BITS = 0xFFFFFFFF


@jit_helper
def _exclude_current_core(pool: Int64Pointer) -> None:
    """Remove the caller's core from the workers' affinity masks.

    Linux often wakes a thread on the waking thread's core, especially in a virtual machine, and is slow to migrate it.
    """
    core = call_address(pool[GET_CORE]) & _LOW_32_BITS
    if core == pool[EXCLUDED_CORE] or core >= 64 * _CPU_SET_WORDS:
        return
    cpu_set = allocate_stack_words(_CPU_SET_WORDS)
    pool[EXCLUDED_CORE] = core
    if call_address(pool[GET_AFFINITY], 0, 8 * _CPU_SET_WORDS, cpu_set) & _LOW_32_BITS == 0:
        cpu_set[core // 64] &= ~(1 << core % 64)
        for thread_index in range(1, pool[THREAD_COUNT]):
            thread_id = pool[FIRST_SLOT + thread_index * SLOT_WORDS + SLOT_THREAD_ID]
            call_address(pool[SET_AFFINITY], thread_id, 8 * _CPU_SET_WORDS, cpu_set)


@jit_helper
def try_acquire_pool(pool: Int64Pointer, is_short_plan: int) -> bool:
    """Acquire the pool for one run and return True, or return False if the caller should run on its own thread.

    It never waits: if another caller holds the pool, the cores are in use anyway.
    """
    if pool[UNASSISTED_STEP_COUNT] > _MAX_UNASSISTED_STEPS:
        pool[UNASSISTED_STEP_COUNT] = 0
        pool[BACKOFF_COUNT] = _BACKOFF_PLAN_COUNT
    if is_short_plan and pool[BACKOFF_COUNT] > 0:
        pool[BACKOFF_COUNT] -= 1
        return False
    if is_short_plan and atomic_load(pool + (FIRST_SLOT + SLOT_WORDS + SLOT_IS_ASLEEP)):  # the first worker
        pool[SKIPPED_WAKEUP_COUNT] += 1
        if pool[SKIPPED_WAKEUP_COUNT] % _SHORT_PLAN_WAKEUP_INTERVAL:
            return False
    if atomic_exchange(pool + IS_ACQUIRED, 1):
        return False
    pool[YIELD_LIMIT] = _MAX_YIELDS_AFTER_SHORT_PLAN if is_short_plan else _MAX_YIELDS
    if pool[GET_CORE]:
        _exclude_current_core(pool)
    return True


@jit_helper
def _run_pending_tasks(pool: Int64Pointer, thread_index: int) -> int:
    """Run tasks until every range is empty, and return how many this thread ran.

    The current step is read only after a task is claimed, when it cannot change.
    """
    completed_count = 0
    for offset in range(pool[THREAD_COUNT]):
        victim_index = (thread_index + offset) % pool[THREAD_COUNT]
        range_pointer = pool + (FIRST_SLOT + victim_index * SLOT_WORDS + SLOT_TASK_RANGE)
        while True:
            task_range = atomic_load(range_pointer)
            if task_range & _LOW_32_BITS < task_range >> 32:
                task_range = atomic_fetch_add(range_pointer, 1)
            if task_range & _LOW_32_BITS >= task_range >> 32:
                break
            base_table = as_int64_pointer(pool[CURRENT_BASE_TABLE])
            scratch = as_float_pointer(pool[CURRENT_SCRATCH]) + thread_index * base_table[SCRATCH_SIZE_INDEX]
            error_code = run_task(as_int64_pointer(pool[CURRENT_STEP]), base_table, task_range & _LOW_32_BITS, scratch)
            if error_code:
                atomic_exchange(pool + ERROR_CODE, error_code)
            completed_count += 1
    return completed_count


@jit_helper
def run_parallel_step(pool: Int64Pointer, step: Int64Pointer, base_table: Int64Pointer, scratch: FloatPointer) -> Any:
    """Run all tasks of `step` on an acquired pool, and return the error code of a failed task, or 0."""
    task_count = step[STEP_TASK_COUNT]
    thread_count = pool[THREAD_COUNT]
    base_table[THREAD_POOL_INDEX] = 0  # steps nested in a task run on that task's thread
    pool[CURRENT_STEP] = get_address(step)
    pool[CURRENT_BASE_TABLE] = get_address(base_table)
    pool[CURRENT_SCRATCH] = get_address(scratch)
    pool[COMPLETED_TASK_COUNT] = 0
    pool[ERROR_CODE] = 0
    for thread_index in range(thread_count):
        slot = pool + (FIRST_SLOT + thread_index * SLOT_WORDS)
        start = -(-task_count * thread_index // thread_count)
        end = -(-task_count * (thread_index + 1) // thread_count)
        atomic_exchange(slot + SLOT_TASK_RANGE, (end << 32) + start)
        if end > start and atomic_load(slot + SLOT_IS_ASLEEP) and atomic_exchange(slot + SLOT_IS_ASLEEP, 0):
            call_address(pool[RELEASE_LOCK], slot[SLOT_LOCK])
    worker_task_count = task_count - _run_pending_tasks(pool, 0)
    pool[UNASSISTED_STEP_COUNT] = 0 if worker_task_count else pool[UNASSISTED_STEP_COUNT] + 1
    wait_count = 0
    while atomic_load(pool + COMPLETED_TASK_COUNT) < worker_task_count:
        wait_count += 1
        if wait_count < _MAX_PAUSES:
            pause_processor()
        else:
            call_address(pool[YIELD_THREAD])
    base_table[THREAD_POOL_INDEX] = get_address(pool)
    return pool[ERROR_CODE]


def _run_worker_loop(pool_address: int, thread_index: int) -> int:
    """Wait for tasks and run them until the pool stops."""
    pool = as_int64_pointer(pool_address)
    slot = pool + (FIRST_SLOT + thread_index * SLOT_WORDS)
    flush_denormals()
    wait_count = 0
    while not atomic_load(pool + IS_STOPPING):
        task_range = atomic_load(slot + SLOT_TASK_RANGE)
        wait_count += 1
        if task_range & _LOW_32_BITS < task_range >> 32:
            atomic_fetch_add(pool + COMPLETED_TASK_COUNT, _run_pending_tasks(pool, thread_index))
            wait_count = 0
        elif wait_count < _MAX_PAUSES:
            pause_processor()
        elif wait_count < _MAX_PAUSES + (_MAX_YIELDS if atomic_load(pool + IS_ACQUIRED) else pool[YIELD_LIMIT]):
            call_address(pool[YIELD_THREAD])
        else:
            atomic_exchange(slot + SLOT_IS_ASLEEP, 1)
            task_range = atomic_load(slot + SLOT_TASK_RANGE)
            should_wake = task_range & _LOW_32_BITS < task_range >> 32 or atomic_load(pool + IS_STOPPING) != 0
            # If the caller cleared the flag first, it also releases the lock, and that release must be consumed.
            if not (should_wake and atomic_exchange(slot + SLOT_IS_ASLEEP, 0)):
                call_address(pool[ACQUIRE_LOCK], slot[SLOT_LOCK], 1)
            wait_count = 0
    return 0


get_worker_loop = define_entry_point(_run_worker_loop, "int64(int64, int64)", nogil=True)
