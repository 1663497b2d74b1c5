"""The compiled functions through which Python runs a command buffer.

They read CPython's and NumPy's objects directly: unboxing arrays, or checking them in Python, would take longer than
running a small model. `engine/native_call.py` checks the object layouts before the first call.
"""

from typing import Any

from layerserve.engine.runtime.commands import (
    ABSOLUTE_REGISTER,
    ARENA_REGISTER,
    BASE_TABLE_REGISTER,
    FIRST_ARRAY_REGISTER,
    REGISTER_COUNT_INDEX,
    SCRATCH_SIZE_INDEX,
    THREAD_POOL_INDEX,
)
from layerserve.engine.runtime.dispatch import run_steps
from layerserve.engine.runtime.scheduler import IS_ACQUIRED, try_acquire_pool
from layerserve.jit.compiler import define_entry_point, jit_helper, kernel
from layerserve.jit.intrinsics import (
    allocate_stack_words,
    as_float_pointer,
    as_int64_pointer,
    atomic_store_release,
    call_address,
    flush_denormals,
    get_address,
    set_float_mode,
)
from layerserve.jit.simd import Int64Pointer, jit_intrinsic

ARGUMENT_MISMATCH = -1  # the status when the arrays do not match the header's specs
MAX_STACK_WORKSPACE_ITEMS = 8192

# Word indices in an executable's header.
_HEADER_COMMANDS = 0
_HEADER_REGISTER_COUNT = 1
_HEADER_THREAD_POOL = 2  # an address, or 0
_HEADER_IS_SHORT_PLAN = 3
_HEADER_ARENA_SIZE = 4
_HEADER_SCRATCH_SIZE = 5
_HEADER_ARRAY_TYPE = 6  # id(np.ndarray)
_HEADER_ARRAY_COUNT = 7
_HEADER_SPECS = 8  # one spec for each input and output follows

# Word indices in a spec: id(dtype), the required flags, the rank, and one word per axis.
_SPEC_DTYPE, _SPEC_FLAGS, _SPEC_RANK, _SPEC_SHAPE = range(4)

# Word indices in the context of `run_native_call`: the header, the workspace, the ids of np.empty, its argument tuple
# and None, and the addresses of PyObject_CallObject, Py_IncRef and Py_DecRef.
_HEADER, _WORKSPACE, _NUMPY_EMPTY, _EMPTY_ARGUMENTS, _NONE, _CALL_OBJECT, _INCREF, _DECREF = range(8)

OBJECT_HEADER_BYTES = object.__basicsize__
TUPLE_HEADER_BYTES = tuple.__basicsize__

# Word indices in an ndarray, from the end of its object header.
OBJECT_TYPE = -1
ARRAY_DATA = 0
ARRAY_RANK = 1  # a 32-bit field
ARRAY_SHAPE = 2
ARRAY_DTYPE = 5
ARRAY_FLAGS = 6


@jit_intrinsic
def _allocate_stack_workspace() -> Any:
    """Return the address of MAX_STACK_WORKSPACE_ITEMS items on the stack, aligned to a cache line."""
    return get_address(allocate_stack_words(MAX_STACK_WORKSPACE_ITEMS // 2 + 8)) + 63 & -64


@jit_helper
def _is_matching_array(object_id: int, array_type: int, spec: Int64Pointer) -> bool:
    array = as_int64_pointer(object_id + OBJECT_HEADER_BYTES)
    if array[OBJECT_TYPE] != array_type or array[ARRAY_DTYPE] != spec[_SPEC_DTYPE]:
        return False
    if array[ARRAY_FLAGS] & spec[_SPEC_FLAGS] != spec[_SPEC_FLAGS]:
        return False
    if array[ARRAY_RANK] & 0xFFFFFFFF != spec[_SPEC_RANK]:
        return False
    axis = 0
    while axis < spec[_SPEC_RANK] and as_int64_pointer(array[ARRAY_SHAPE])[axis] == spec[_SPEC_SHAPE + axis]:
        axis += 1
    return bool(axis == spec[_SPEC_RANK])


@jit_helper
def _run_plan(header: Int64Pointer, workspace_address: int, array_ids: Int64Pointer) -> int:
    base_table = allocate_stack_words(header[_HEADER_REGISTER_COUNT])
    spec = header + _HEADER_SPECS
    for index in range(header[_HEADER_ARRAY_COUNT]):
        if not _is_matching_array(array_ids[index], header[_HEADER_ARRAY_TYPE], spec):
            return ARGUMENT_MISMATCH
        base_table[FIRST_ARRAY_REGISTER + index] = as_int64_pointer(array_ids[index] + OBJECT_HEADER_BYTES)[ARRAY_DATA]
        spec += _SPEC_SHAPE + spec[_SPEC_RANK]
    if not workspace_address:
        workspace_address = _allocate_stack_workspace()
    base_table[ABSOLUTE_REGISTER] = 0
    base_table[BASE_TABLE_REGISTER] = get_address(base_table)
    base_table[ARENA_REGISTER] = workspace_address
    base_table[REGISTER_COUNT_INDEX] = header[_HEADER_REGISTER_COUNT]
    base_table[SCRATCH_SIZE_INDEX] = header[_HEADER_SCRATCH_SIZE]
    pool_address = header[_HEADER_THREAD_POOL]
    has_pool = pool_address != 0 and try_acquire_pool(as_int64_pointer(pool_address), header[_HEADER_IS_SHORT_PLAN])
    base_table[THREAD_POOL_INDEX] = pool_address if has_pool else 0
    previous_float_mode = flush_denormals()
    scratch = as_float_pointer(workspace_address) + header[_HEADER_ARENA_SIZE]
    error_code: int = run_steps(as_int64_pointer(header[_HEADER_COMMANDS]), base_table, scratch)
    set_float_mode(previous_float_mode)
    if has_pool:
        atomic_store_release(as_int64_pointer(pool_address) + IS_ACQUIRED, 0)
    return error_code


def _launch_plan(header_address: int, workspace_address: int, tuple_id: int) -> int:
    """Run a plan, and return 0, a kernel's error code, or ARGUMENT_MISMATCH.

    `tuple_id` is the id() of a tuple of the input and output arrays. A `workspace_address` of 0 selects the stack.
    """
    if as_int64_pointer(tuple_id + OBJECT_HEADER_BYTES)[0] != as_int64_pointer(header_address)[_HEADER_ARRAY_COUNT]:
        return ARGUMENT_MISMATCH
    array_ids = as_int64_pointer(tuple_id + TUPLE_HEADER_BYTES)
    return _run_plan(as_int64_pointer(header_address), workspace_address, array_ids)


get_gil_releasing_launcher = define_entry_point(_launch_plan, "int64(int64, int64, int64)", nogil=True)
get_gil_holding_launcher = define_entry_point(_launch_plan, "int64(int64, int64, int64)", nogil=False)


@kernel
def run_native_call(self_id: int, input_id: int) -> int:
    """Implement a CPython METH_O function: return the output array, or None on an argument mismatch or a kernel error.

    `self_id` is the id() of a tuple whose first item is the context array. The GIL is held, and guards the workspace.
    """
    context_id = as_int64_pointer(self_id + TUPLE_HEADER_BYTES)[0]
    context = as_int64_pointer(as_int64_pointer(context_id + OBJECT_HEADER_BYTES)[ARRAY_DATA])
    header = as_int64_pointer(context[_HEADER])
    if _is_matching_array(input_id, header[_HEADER_ARRAY_TYPE], header + _HEADER_SPECS):
        array_ids = allocate_stack_words(2)
        output_id = call_address(context[_CALL_OBJECT], context[_NUMPY_EMPTY], context[_EMPTY_ARGUMENTS])
        array_ids[0] = input_id
        array_ids[1] = output_id
        # If np.empty failed, returning NULL propagates its exception.
        if output_id == 0 or _run_plan(header, context[_WORKSPACE], array_ids) == 0:
            return int(output_id)
        call_address(context[_DECREF], output_id)
    call_address(context[_INCREF], context[_NONE])
    return int(context[_NONE])
