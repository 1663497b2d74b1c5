"""The command loop, which runs the steps of a command buffer, and the kernel that runs one repeatedly."""

from typing import Any

from layerserve.engine.runtime.commands import (
    ARENA_REGISTER,
    BASE_TABLE_REGISTER,
    REGISTER_COUNT_INDEX,
    STEP_ARGUMENT_COUNT,
    STEP_ARGUMENTS,
    STEP_KERNEL,
    STEP_TASK_COUNT,
    THREAD_POOL_INDEX,
    run_task,
)
from layerserve.engine.runtime.scheduler import run_parallel_step
from layerserve.jit.compiler import jit_helper, kernel
from layerserve.jit.intrinsics import allocate_stack_words, as_int64_pointer, get_address
from layerserve.jit.operands import REGISTER_BITS, resolve_argument
from layerserve.jit.simd import FloatPointer, Int64Pointer, prevent_unrolling

# Word indices in a loop, and in each of its register updates. Every word is encoded as a kernel argument.
_LOOP_COMMANDS, _LOOP_ITERATION_COUNT, _LOOP_UPDATE_COUNT, _LOOP_UPDATES = range(4)
_UPDATE_REGISTER, _UPDATE_START, _UPDATE_STRIDE_BYTES, _UPDATE_ITERATION_MASK, _UPDATE_WORDS = range(5)


@jit_helper
def run_steps(step: Int64Pointer, base_table: Int64Pointer, scratch: FloatPointer) -> Any:
    """Run the command buffer that starts at `step`. Stop at the first error and return its code, or return 0."""
    while step[STEP_KERNEL]:
        error_code = 0
        if step[STEP_TASK_COUNT] > 1 and base_table[THREAD_POOL_INDEX]:
            error_code = run_parallel_step(as_int64_pointer(base_table[THREAD_POOL_INDEX]), step, base_table, scratch)
        else:
            for task_index in range(step[STEP_TASK_COUNT]):
                prevent_unrolling()
                if not error_code:
                    error_code = run_task(step, base_table, task_index, scratch)
        if error_code:
            return error_code
        step += STEP_ARGUMENTS + step[STEP_ARGUMENT_COUNT]
    return 0


@kernel
def run_loop(
    task_index: int,
    scratch: FloatPointer,
    outer_table: Int64Pointer,
    loops: Int64Pointer,
    tasks_per_loop: int,
    task_arena_size: int,
) -> int:
    """Run a command buffer once per time step of a scan, or per chunk of a batch, advancing base registers each time.

    `loops` holds the address of each loop: [command buffer, iterations per task, update count, updates...]. An update
    is (base register, start address, bytes per iteration, iteration mask); a mask of 1 makes the register alternate
    between two addresses. Tasks of the same loop need separate arenas: each uses the first `task_arena_size` items of
    its scratch.
    """
    loop = as_int64_pointer(resolve_argument(loops[task_index // tasks_per_loop], outer_table))
    commands = as_int64_pointer(resolve_argument(loop[_LOOP_COMMANDS], outer_table))
    iteration_count = loop[_LOOP_ITERATION_COUNT] >> REGISTER_BITS
    base_table = allocate_stack_words(outer_table[REGISTER_COUNT_INDEX])
    for register in range(outer_table[REGISTER_COUNT_INDEX]):
        base_table[register] = outer_table[register]
    base_table[BASE_TABLE_REGISTER] = get_address(base_table)
    if task_arena_size:
        base_table[ARENA_REGISTER] = get_address(scratch)
    first_iteration = task_index % tasks_per_loop * iteration_count
    for iteration in range(first_iteration, first_iteration + iteration_count):
        for update_index in range(loop[_LOOP_UPDATE_COUNT] >> REGISTER_BITS):
            prevent_unrolling()
            update = loop + (_LOOP_UPDATES + _UPDATE_WORDS * update_index)
            stride_bytes = update[_UPDATE_STRIDE_BYTES] >> REGISTER_BITS
            byte_offset = stride_bytes * (iteration & update[_UPDATE_ITERATION_MASK] >> REGISTER_BITS)
            address = resolve_argument(update[_UPDATE_START], outer_table) + byte_offset
            base_table[update[_UPDATE_REGISTER] >> REGISTER_BITS] = address
        error_code: int = run_steps(commands, base_table, scratch + task_arena_size)
        if error_code:
            return error_code
    return 0
