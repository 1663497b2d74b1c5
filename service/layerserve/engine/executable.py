"""The Executable protocol, and its implementation for a graph that is one plan."""

import math
from collections.abc import Sequence
from typing import NamedTuple, Protocol

import numpy as np

from layerserve.engine.memory import FALSE_SHARING_PADDING_ITEMS
from layerserve.engine.native_call import (
    CONTIGUOUS_ALIGNED_FLAGS,
    WRITABLE_FLAG,
    NativeCall,
    check_object_layouts,
    create_builtin_function,
)
from layerserve.engine.plan import Plan
from layerserve.engine.profiler import StepProfile, time_steps
from layerserve.engine.runtime.commands import FIRST_ARRAY_REGISTER
from layerserve.engine.runtime.entry_points import (
    ARGUMENT_MISMATCH,
    MAX_STACK_WORKSPACE_ITEMS,
    get_gil_holding_launcher,
    get_gil_releasing_launcher,
)
from layerserve.engine.thread_pool import get_thread_pool_address
from layerserve.engine.workspaces import workspace_pool
from layerserve.errors import InputError, ShapeError
from layerserve.graph import Shape
from layerserve.spec import Array

_MAX_SHORT_PLAN_CYCLES = 400_000  # below this, a sleeping worker would wake too late to run a task
_MIN_GIL_RELEASE_CYCLES = 150_000  # below this, reacquiring the GIL from another thread can take longer than the run


class Executable(Protocol):
    """A graph compiled for its exact shapes. Any thread may run it."""

    output_bytes: int
    plans: Sequence[Plan]  # all that it runs, including nested ones

    def run(self, arrays: Sequence[Array], out: Sequence[Array] | None = None) -> list[Array]:
        """Return the outputs for `arrays`, which have the inputs' shapes and any memory layout.

        `out` holds contiguous arrays to write the outputs to; they must not overlap `arrays`, except as
        `can_overwrite_input` allows. Raises ShapeError for other shapes, and InputError for an id that is out of range.
        """

    def can_overwrite_input(self, input_index: int, output_index: int) -> bool:
        """Return whether `run` may get one array as both this input and this output."""

    def profile_steps(self, arrays: Sequence[Array]) -> list[StepProfile]:
        """Return the time of each step."""


class ArraySpec(NamedTuple):
    shape: Shape
    dtype: np.dtype[np.generic]


def check_shapes(arrays: Sequence[Array], expected_shapes: Sequence[Shape]) -> None:
    shapes = [array.shape if type(array) is np.ndarray else np.shape(array) for array in arrays]
    if shapes != list(expected_shapes):
        raise ShapeError(f"expected arrays of shapes {list(expected_shapes)}, got {shapes}")


class NativeExecutable:
    """Runs one plan with one call of compiled code."""

    def __init__(
        self,
        plan: Plan,
        inputs: Sequence[ArraySpec],
        outputs: Sequence[ArraySpec],
        thread_count: int,
        error_prefixes: Sequence[str],
        inner_executables: Sequence["NativeExecutable"],
    ) -> None:
        check_object_layouts()
        self.plan = plan
        self.inputs = inputs
        self.outputs = outputs
        self.output_bytes = sum(math.prod(shape) * dtype.itemsize for shape, dtype in outputs)
        self.plans: Sequence[Plan] = [plan, *[executable.plan for executable in inner_executables]]
        self._inner_executables = inner_executables  # other batch sizes reuse them for as long as they are alive
        self._error_prefixes = error_prefixes
        if not plan.is_parallel:
            thread_count = 1
        scratch_size = plan.scratch_size + (FALSE_SHARING_PADDING_ITEMS if thread_count > 1 else 0)
        self.workspace_size = plan.arena_size + thread_count * scratch_size
        self._has_heap_workspace = self.workspace_size > MAX_STACK_WORKSPACE_ITEMS
        self._header = self._encode_header(thread_count, scratch_size)
        self._header_address = self._header.ctypes.data
        self._is_gil_held = plan.cycles < _MIN_GIL_RELEASE_CYCLES
        self._launch_plan = get_gil_holding_launcher() if self._is_gil_held else get_gil_releasing_launcher()
        self._single_output = outputs[0] if len(outputs) == 1 else None

    def run(self, arrays: Sequence[Array], out: Sequence[Array] | None = None) -> list[Array]:
        if out is not None:
            results = list(out)
        elif spec := self._single_output:
            results = [np.empty(spec.shape, spec.dtype)]
        else:
            results = [np.empty(shape, dtype) for shape, dtype in self.outputs]
        arguments = (*arrays, *results)
        if self._has_heap_workspace:
            workspace = workspace_pool.acquire_workspace(self.workspace_size)
            status = self._launch_plan(self._header_address, workspace.address, id(arguments))
            workspace_pool.release_workspace(workspace)
        else:
            status = self._launch_plan(self._header_address, 0, id(arguments))
        return self._handle_failure(status, arrays, results) if status else results

    def can_overwrite_input(self, input_index: int, output_index: int) -> bool:
        output_register = FIRST_ARRAY_REGISTER + len(self.inputs) + output_index
        return self.plan.can_share_memory(FIRST_ARRAY_REGISTER + input_index, output_register)

    def create_native_call(self) -> NativeCall | None:
        """Return a built-in function for this plan, or None unless it has one input and output and holds the GIL."""
        if len(self.inputs) != 1 or len(self.outputs) != 1 or not self._is_gil_held:
            return None
        workspace = workspace_pool.get_shared_workspace(self.workspace_size) if self._has_heap_workspace else None
        workspace_address = 0 if workspace is None else workspace.address
        return create_builtin_function(self._header_address, workspace_address, *self.outputs[0], (self, workspace))

    def profile_steps(self, arrays: Sequence[Array]) -> list[StepProfile]:
        arguments = (*self._convert_inputs(arrays), *self.run(arrays))
        command_buffers = self.plan.split_commands()
        headers = [np.append(commands.buffer_info()[0], self._header[1:]) for commands in command_buffers]
        addresses = [header.ctypes.data for header in headers]
        workspace = workspace_pool.acquire_workspace(self.workspace_size)
        try:
            return time_steps(
                self.plan.steps, lambda index: self._launch_plan(addresses[index], workspace.address, id(arguments))
            )
        finally:
            workspace_pool.release_workspace(workspace)

    def _encode_header(self, thread_count: int, scratch_size: int) -> Array:
        """Return the header in the format that `runtime/entry_points.py` reads."""
        words = [
            self.plan.address,
            self.plan.register_count,
            get_thread_pool_address(thread_count),
            self.plan.cycles < _MAX_SHORT_PLAN_CYCLES,
            self.plan.arena_size,
            scratch_size,
            id(np.ndarray),
            len(self.inputs) + len(self.outputs),
        ]
        for shape, dtype in self.inputs:
            words += [id(dtype), CONTIGUOUS_ALIGNED_FLAGS, len(shape), *shape]
        for shape, dtype in self.outputs:
            words += [id(dtype), CONTIGUOUS_ALIGNED_FLAGS | WRITABLE_FLAG, len(shape), *shape]
        return np.array(words, np.int64)

    def _handle_failure(self, status: int, arrays: Sequence[Array], results: list[Array]) -> list[Array]:
        """Raise a kernel's error, or retry an argument mismatch with converted inputs and then with new outputs."""
        if status != ARGUMENT_MISMATCH:
            # The high half of the status is the error code, and the low half is the invalid id as a signed integer.
            error_prefix = self._error_prefixes[(status >> 32) - 1]
            invalid_id = (status + 2**31) % 2**32 - 2**31
            raise InputError(f"{error_prefix}{invalid_id}")
        converted_arrays = self._convert_inputs(arrays)
        if any(converted is not array for converted, array in zip(converted_arrays, arrays, strict=True)):
            return self.run(converted_arrays, results)
        check_shapes(results, [spec.shape for spec in self.outputs])
        for destination, result in zip(results, self.run(arrays), strict=True):
            destination[...] = result
        return results

    def _convert_inputs(self, arrays: Sequence[Array]) -> list[Array]:
        """Return `arrays` as contiguous, aligned ndarrays of the inputs' dtypes, copying only where necessary."""
        check_shapes(arrays, [spec.shape for spec in self.inputs])
        converted_arrays = []
        for array, spec in zip(arrays, self.inputs, strict=True):
            converted = np.require(array, spec.dtype, ["C", "A", "E"])
            # The launcher compares dtypes by identity, and an unpickled array has an equal but distinct dtype object.
            converted_arrays.append(converted if converted.dtype is spec.dtype else converted.view(spec.dtype))
        return converted_arrays
