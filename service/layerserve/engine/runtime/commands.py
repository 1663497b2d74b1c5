"""The format of a command buffer: a list of kernel calls that runs with no Python code and no allocation.

A step is [kernel address, task count, argument count, arguments...], and a zero word ends the command buffer. An
argument is one word that holds an offset and a base register: its value is the offset plus that register's entry in
the base address table. So a command buffer is immutable, and any thread can run it on its own workspace, inputs and
outputs.
"""

from typing import Any

from layerserve.jit.compiler import jit_inline
from layerserve.jit.intrinsics import call_address
from layerserve.jit.operands import resolve_argument
from layerserve.jit.simd import FloatPointer, Int64Pointer, jit_intrinsic

# Word indices in a step.
STEP_KERNEL, STEP_TASK_COUNT, STEP_ARGUMENT_COUNT, STEP_ARGUMENTS = range(4)

# A step's arguments are padded to one of these two counts.
SHORT_ARGUMENT_COUNT = 12
MAX_ARGUMENT_COUNT = 30

# Indices in the base address table.
ABSOLUTE_REGISTER = 0  # always 0: for integers and absolute addresses
BASE_TABLE_REGISTER = 1  # the address of the table itself
ARENA_REGISTER = 2
REGISTER_COUNT_INDEX = 3  # the length of the table
THREAD_POOL_INDEX = 4  # the pool's address, or 0 if steps must run on the calling thread
SCRATCH_SIZE_INDEX = 5  # the scratch items of each thread
FIRST_ARRAY_REGISTER = 6  # inputs, outputs and loop variables follow


def _define_kernel_call(argument_count: int) -> Any:
    def call_kernel(step: Int64Pointer, base_table: Int64Pointer, task_index: int, scratch: FloatPointer) -> Any:
        arguments = (resolve_argument(step[STEP_ARGUMENTS + index], base_table) for index in range(argument_count))
        return call_address(step[STEP_KERNEL], task_index, scratch, *arguments)

    return jit_intrinsic(call_kernel)


_call_short_kernel = _define_kernel_call(SHORT_ARGUMENT_COUNT)
_call_long_kernel = _define_kernel_call(MAX_ARGUMENT_COUNT)


@jit_inline
def run_task(step: Int64Pointer, base_table: Int64Pointer, task_index: int, scratch: FloatPointer) -> Any:
    """Run one task of `step`, and return its kernel's error code, or 0."""
    if step[STEP_ARGUMENT_COUNT] == SHORT_ARGUMENT_COUNT:
        return _call_short_kernel(step, base_table, task_index, scratch)
    return _call_long_kernel(step, base_table, task_index, scratch)
