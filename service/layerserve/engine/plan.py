"""A plan: a list of steps whose buffers have arena offsets, encoded as a command buffer."""

from __future__ import annotations

from array import array
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

from layerserve.engine.memory import CACHE_LINE_BYTES, ITEM_BYTES, Buffer, View
from layerserve.engine.runtime.commands import (
    ABSOLUTE_REGISTER,
    ARENA_REGISTER,
    BASE_TABLE_REGISTER,
    MAX_ARGUMENT_COUNT,
    SHORT_ARGUMENT_COUNT,
    STEP_ARGUMENT_COUNT,
    STEP_ARGUMENTS,
)
from layerserve.errors import LimitError
from layerserve.jit.compiler import Kernel
from layerserve.jit.operands import REGISTER_BITS
from layerserve.jit.target import CACHE_LINE_ITEMS

_MAX_REGISTER_COUNT = 1 << REGISTER_BITS
_ESTIMATED_BUFFER_BYTES = 200  # a buffer argument's share of the plan's Python objects and command words


class CommandBuffer(NamedTuple):
    """A kernel argument that is passed as the address of a command buffer for `steps`."""

    steps: Sequence[PlanStep]


# A list is passed as the address of an array that holds each of its items as an encoded argument.
Argument: TypeAlias = "int | View | CommandBuffer | list[Argument]"
BASE_ADDRESS_TABLE_VIEW = View(Buffer(0, BASE_TABLE_REGISTER), 0, (), ())


@dataclass
class PlanStep:
    """A kernel that is called `task_count` times, with the same arguments. The tasks are independent."""

    kernel: Kernel
    task_count: int
    arguments: list[Argument]
    scratch_size: int  # the items that one task needs
    layer_name: str
    cycles: float  # the estimated cost on one core
    multiply_adds: int = 0  # of the direct algorithm
    is_parallel: bool = False  # whether the step needs the thread pool
    in_place_registers: tuple[tuple[int, int], ...] = ()  # (read, written) registers that may have equal addresses


class EncodedStep(NamedTuple):
    """What a plan retains of a step. The arguments of many cached plans would slow down every garbage collection."""

    kernel: Kernel
    layer_name: str
    multiply_adds: int
    registers: tuple[int, ...]  # the base registers of its arguments
    in_place_registers: tuple[tuple[int, int], ...]


def collect_buffers(arguments: list[Argument]) -> list[Buffer]:
    """Return the buffer of each view in `arguments`, including those in nested lists and command buffers."""
    buffers = []
    queue = list(arguments)
    for argument in queue:
        if type(argument) is View:
            buffers.append(argument.buffer)
        elif type(argument) is list:
            queue += argument
        elif type(argument) is CommandBuffer:
            queue += [step.arguments for step in argument.steps]
    return buffers


def assign_buffer_offsets(lifetimes: dict[Buffer, tuple[int, int]]) -> int:
    """Set each buffer's offset in the arena, and return the arena's size.

    `lifetimes` holds (first step index, last step index) for each buffer, ordered by first step. A buffer gets the
    lowest offset that is free, where the memory is most likely to be cached.
    """
    allocations: list[tuple[int, int, int]] = []  # (start, end, last step index) of the live buffers
    arena_size = 0
    for buffer, (first_step_index, last_step_index) in lifetimes.items():
        allocations = sorted([allocation for allocation in allocations if allocation[2] >= first_step_index])
        size = -(-buffer.nbytes // CACHE_LINE_BYTES) * CACHE_LINE_ITEMS
        start = 0
        for allocated_start, allocated_end, _ in allocations:
            if start + size <= allocated_start:
                break
            start = allocated_end
        allocations.append((start, start + size, last_step_index))
        buffer.byte_offset = ITEM_BYTES * start
        arena_size = max(arena_size, start + size)
    return arena_size


class CommandEncoder:
    """Encodes steps as command buffers. The addresses that it returns are valid for as long as it is alive."""

    def __init__(self) -> None:
        self.arrays: list[array[int]] = []

    def encode_steps(self, steps: Sequence[PlanStep]) -> int:
        """Return the address of a command buffer for `steps`, whose buffers must already have their offsets."""
        words = []
        for step in steps:
            argument_count = len(step.arguments)
            if argument_count > MAX_ARGUMENT_COUNT:
                raise ValueError(
                    f"kernel {step.kernel.name}: expected at most {MAX_ARGUMENT_COUNT} arguments "
                    f"after task_index and scratch, got {argument_count}"
                )
            padded_count = SHORT_ARGUMENT_COUNT if argument_count <= SHORT_ARGUMENT_COUNT else MAX_ARGUMENT_COUNT
            words += [step.kernel.address, step.task_count, padded_count, *self._encode_arguments(step.arguments)]
            words += [0] * (padded_count - argument_count)
        return self._store_words([*words, 0])

    def _encode_arguments(self, arguments: list[Argument]) -> list[int]:
        return [
            x.buffer.byte_offset + x.buffer.itemsize * x.offset << REGISTER_BITS | x.buffer.base_register
            if type(x) is View
            else (x if type(x) is int else self._convert_to_integer(x)) << REGISTER_BITS
            for x in arguments
        ]

    def _convert_to_integer(self, argument: Any) -> int:
        if isinstance(argument, CommandBuffer):
            return self.encode_steps(argument.steps)
        return self._store_words(self._encode_arguments(argument)) if isinstance(argument, list) else int(argument)

    def _store_words(self, words: list[int]) -> int:
        self.arrays.append(array("q", words))
        return self.arrays[-1].buffer_info()[0]


class Plan:
    """An immutable, encoded list of steps. It keeps alive every array whose address is in its command buffer."""

    def __init__(self, steps: Sequence[PlanStep], register_count: int, min_arena_size: int = 0) -> None:
        if register_count > _MAX_REGISTER_COUNT:
            raise LimitError(
                f"expected at most {_MAX_REGISTER_COUNT} inputs, outputs and recurrent states, got {register_count}"
            )
        self.steps: list[EncodedStep] = []
        self.register_count = register_count
        lifetimes: dict[Buffer, tuple[int, int]] = {}
        self.constants: set[Buffer] = set()
        self._tables: set[Buffer] = set()
        buffer_count = 0
        for step_index, step in enumerate(steps):
            buffers = collect_buffers(step.arguments)
            buffer_count += len(buffers)
            registers = tuple({buffer.base_register for buffer in buffers})
            self.steps.append(
                EncodedStep(step.kernel, step.layer_name, step.multiply_adds, registers, step.in_place_registers)
            )
            for buffer in buffers:
                if buffer.base_register == ARENA_REGISTER:
                    first_step_index = lifetimes[buffer][0] if buffer in lifetimes else step_index
                    lifetimes[buffer] = first_step_index, step_index
                elif buffer.base_register == ABSOLUTE_REGISTER:
                    (self._tables if buffer.source is None else self.constants).add(buffer)
        # The constant cache counts the constants, because other plans share them.
        self.table_bytes = sum([buffer.nbytes for buffer in self._tables]) + _ESTIMATED_BUFFER_BYTES * buffer_count
        self.arena_size = max(assign_buffer_offsets(lifetimes), min_arena_size)
        max_scratch_size = max([step.scratch_size for step in steps], default=0)
        self.scratch_size = -(-max_scratch_size // CACHE_LINE_ITEMS) * CACHE_LINE_ITEMS
        self.cycles = sum([step.cycles for step in steps])
        self.is_parallel = any(step.is_parallel for step in steps)
        self._encoder = CommandEncoder()
        self.address = self._encoder.encode_steps(steps)

    def split_commands(self) -> list[array[int]]:
        """Return a command buffer for each step. They are valid for as long as this plan is alive."""
        words = self._encoder.arrays[-1]  # nested command buffers are stored before the one that refers to them
        command_buffers = []
        for _ in self.steps:
            word_count = STEP_ARGUMENTS + words[STEP_ARGUMENT_COUNT]
            command_buffers.append(array("q", [*words[:word_count], 0]))
            words = words[word_count:]
        return command_buffers

    def can_share_memory(self, input_register: int, output_register: int) -> bool:
        """Return whether every item of an input is read before the item of an output at the same offset is written."""
        is_written = False
        for step in self.steps:
            is_in_place = not is_written and (input_register, output_register) in step.in_place_registers
            is_written = is_written or output_register in step.registers
            if is_written and input_register in step.registers and not is_in_place:
                return False
        return True
