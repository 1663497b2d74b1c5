"""Decoding of bytecode into instructions, with the opcode table of one Python version."""

import json
from functools import cache
from pathlib import Path
from typing import NamedTuple

from layerserve.formats.keras.lambdas.readings import InvalidReadingError, Reading

# For each Python 3 minor version: "NAME" or "NAME:cache entry count" at the index of each opcode, or "-" for a gap.
# tests/fixtures/generators/lambda_tables.py writes it.
OPCODES_PATH = Path(__file__).with_name("opcodes.json")
_FIRST_OPCODE_WITH_ARGUMENT = 90  # in Python 3.5, where other instructions have one byte


class Instruction(NamedTuple):
    name: str
    argument: int


@cache
def _get_opcodes(minor_version: int) -> dict[int, tuple[str, int]]:
    """Return the name and the number of inline cache bytes of each opcode."""
    entries = [entry.partition(":") for entry in json.loads(OPCODES_PATH.read_text())[str(minor_version)].split()]
    return {opcode: (name, 2 * int(count or 0)) for opcode, (name, _, count) in enumerate(entries) if name != "-"}


def decode_instructions(bytecode: bytes, minor_version: int, reading: Reading) -> list[Instruction]:
    """Raises InvalidReadingError for an undefined opcode, or for an inline cache that is not filled with zeros."""
    opcodes = _get_opcodes(minor_version)

    def find_instruction_end(opcode: int, offset: int) -> int | None:
        if opcode not in opcodes:
            return None
        if minor_version == 5:
            return offset + (3 if opcode >= _FIRST_OPCODE_WITH_ARGUMENT else 1)
        end = offset + 2 + opcodes[opcode][1]
        return None if any(bytecode[offset + 2 : end]) or bytecode[end : end + 1] == b"\0" else end

    instructions = []
    offset = 0
    extension = 0
    while offset < len(bytecode):
        candidates = [opcode for (opcode,) in reading.list_originals(bytecode[offset : offset + 1])]
        opcode, end = reading.choose_option(
            [(opcode, end) for opcode in candidates if (end := find_instruction_end(opcode, offset))]
        )
        name, cache_size = opcodes[opcode]
        if end > len(bytecode) or extension >= 2**32:
            raise InvalidReadingError
        argument = extension | reading.choose_integer(bytecode[offset + 1 : end - cache_size])
        extension = 0
        if name == "EXTENDED_ARG":
            extension = argument << (16 if minor_version == 5 else 8)
        else:
            instructions.append(Instruction(name, argument))
        offset = end
    if minor_version >= 11 and not any(instruction.name == "RESUME" for instruction in instructions):
        raise InvalidReadingError
    return instructions
