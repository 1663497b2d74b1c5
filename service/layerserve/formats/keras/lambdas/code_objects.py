"""A bounded parser for the code objects that `marshal.dumps` writes in Python 3.5 to 3.15."""

from dataclasses import dataclass
from typing import Any, TypeVar

from layerserve.formats.keras.lambdas.readings import InvalidReadingError, Reading

T = TypeVar("T")

MAX_DEPTH = 32
# The Python 3 minor versions that share each layout of a code object.
LAYOUTS = (range(11, 16), range(8, 11), range(5, 8))
_REFERENCE_FLAG = 0x80
_FREE_VARIABLE_KIND = 0x80
_SINGLETONS = {"N": None, "T": True, "F": False, ".": Ellipsis}
_INCOMPLETE = object()


@dataclass(frozen=True)
class CodeObject:
    name: str
    file_name: str
    flags: int
    positional_count: int
    keyword_only_count: int
    bytecode: bytes
    constants: tuple[Any, ...]
    names: tuple[str, ...]
    local_names: tuple[str, ...]  # the parameters come first
    cell_names: tuple[str, ...]  # the table that LOAD_DEREF indexes
    free_names: tuple[str, ...]  # the variables of the closure
    has_exception_table: bool


def parse_code_object(data: bytes, layout: range, reading: Reading) -> CodeObject:
    """Return the code object in `data`. Raises InvalidReadingError unless all of `data` has the `layout`."""
    parser = _MarshalParser(data, layout.start, reading)
    code = parser.read_typed(CodeObject, 0)
    if parser.offset != len(data):
        raise InvalidReadingError
    return code


class _MarshalParser:
    def __init__(self, data: bytes, minor_version: int, reading: Reading) -> None:
        self.offset = 0
        self._data = data
        self._minor_version = minor_version
        self._reading = reading
        self._references: list[Any] = []

    def read_typed(self, expected_type: type[T], depth: int) -> T:
        value = self._read_object(depth)
        if not isinstance(value, expected_type):
            raise InvalidReadingError
        return value

    def _read_bytes(self, count: int) -> bytes:
        self.offset += count
        if self.offset > len(self._data):
            raise InvalidReadingError
        return self._data[self.offset - count : self.offset]

    def _read_integer(self, byte_count: int = 4, *, signed: bool = False) -> int:
        return self._reading.choose_integer(self._read_bytes(byte_count), signed=signed)

    def _read_object(self, depth: int) -> Any:
        if depth > MAX_DEPTH:
            raise InvalidReadingError
        (tag,) = self._read_bytes(1)
        if not tag & _REFERENCE_FLAG:
            return self._read_payload(chr(tag), depth + 1)
        index = len(self._references)
        self._references.append(_INCOMPLETE)
        self._references[index] = self._read_payload(chr(tag & ~_REFERENCE_FLAG), depth + 1)
        return self._references[index]

    def _read_payload(self, tag: str, depth: int) -> Any:
        match tag:
            case "N" | "T" | "F" | ".":
                return _SINGLETONS[tag]
            case "r" if (value := self._references[self._read_integer()]) is not _INCOMPLETE:
                return value
            case "i":
                return self._read_integer(signed=True)
            case "l":  # a signed count of 15-bit digits
                count = self._read_integer(signed=True)
                digits = [self._read_integer(2) for _ in range(abs(count))]
                # Only the magnitude of a longer integer matters, because it is rejected if it is used.
                magnitude = sum(digit << 15 * index for index, digit in enumerate(digits[-8:]))
                return -magnitude if count < 0 else magnitude
            case "g":
                return self._reading.choose_float(self._read_bytes(8))
            case "y":
                self._read_bytes(16)
                return 0j
            case "s":
                return self._read_bytes(self._read_integer())
            case "z" | "Z" | "a" | "A" | "u" | "t":
                return self._read_bytes(self._read_integer(1 if tag in "zZ" else 4)).decode(errors="replace")
            case ")" | "(" | ">":
                items = tuple(self._read_object(depth) for _ in range(self._read_integer(1 if tag == ")" else 4)))
                return frozenset() if tag == ">" else items
            case ":":
                return slice(*[self._read_object(depth) for _ in range(3)])
            case "c":
                return self._read_code(depth)
        raise InvalidReadingError

    def _read_names(self, depth: int) -> tuple[str, ...]:
        names = self.read_typed(tuple, depth)
        if not all(isinstance(name, str) for name in names):
            raise InvalidReadingError
        return names

    def _read_code(self, depth: int) -> CodeObject:
        has_merged_locals = self._minor_version >= 11
        positional_count = self._read_integer()
        self._read_bytes(4 if self._minor_version >= 8 else 0)  # the count of positional-only parameters
        keyword_only_count = self._read_integer()
        self._read_bytes(4 if has_merged_locals else 8)  # the count of local variables, and the stack size
        flags = int.from_bytes(self._read_bytes(4), "little")
        bytecode = self.read_typed(bytes, depth)
        constants = self.read_typed(tuple, depth)
        names = self._read_names(depth)
        local_names = self._read_names(depth)
        if has_merged_locals:
            kinds = self.read_typed(bytes, depth)
            free_names = tuple(
                name for name, kind in zip(local_names, kinds, strict=False) if kind & _FREE_VARIABLE_KIND
            )
            cell_names = local_names
        else:
            free_names = self._read_names(depth)
            cell_names = self._read_names(depth) + free_names
        file_name = self.read_typed(str, depth)
        name = self.read_typed(str, depth)
        if has_merged_locals:
            self.read_typed(str, depth)  # the qualified name
        self._read_bytes(4)  # the first line number
        self.read_typed(bytes, depth)  # the line table
        has_exception_table = has_merged_locals and len(self.read_typed(bytes, depth)) > 0
        return CodeObject(
            *(name, file_name, flags, positional_count, keyword_only_count, bytecode, constants),
            *(names, local_names, cell_names, free_names, has_exception_table),
        )
