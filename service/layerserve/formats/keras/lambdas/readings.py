"""A search over the readings of marshalled code, which has more than one for two reasons.

The file does not record the Python version. And on Windows, Keras before 3.13 replaces each byte 0x5c with 0x2f.
"""

import itertools
import struct
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from typing import TypeVar

import numpy as np

from layerserve.errors import UnsupportedError

T = TypeVar("T")

BACKSLASH = 0x5C
SLASH = 0x2F
MAX_READINGS = 500
MAX_SLASHES_PER_NUMBER = 4
# The lengths of the repr of a float that was typed, and of one whose mantissa has an arbitrary byte.
_MAX_LITERAL_LENGTH = 10
_MIN_ARBITRARY_LENGTH = 13


class InvalidReadingError(Exception):
    """No Python compiler writes the code as this reading interprets it."""


class Reading:
    """One path through the choices. It replays the option indices in `path`, and then selects each first option."""

    def __init__(self, path: list[int], pending_paths: list[list[int]], restores_backslashes: bool) -> None:
        self._path = path
        self._pending_paths = pending_paths
        self._restores_backslashes = restores_backslashes
        self._choice_count = 0

    def choose_option(self, options: Sequence[T]) -> T:
        if not options:
            raise InvalidReadingError
        if len(options) == 1:
            return options[0]
        if self._choice_count == len(self._path):
            if len(self._pending_paths) > MAX_READINGS:
                raise create_ambiguity_error()
            self._pending_paths += [[*self._path, index] for index in range(len(options) - 1, 0, -1)]
            self._path.append(0)
        self._choice_count += 1
        return options[self._path[self._choice_count - 1]]

    def list_originals(self, data: bytes) -> list[bytes]:
        """Return `data`, followed by the other byte strings that Keras would have saved as `data`."""
        if not self._restores_backslashes or SLASH not in data:
            return [data]
        if data.count(SLASH) > MAX_SLASHES_PER_NUMBER:
            raise create_ambiguity_error()
        return list(map(bytes, itertools.product(*[(SLASH, BACKSLASH) if byte == SLASH else (byte,) for byte in data])))

    def choose_integer(self, data: bytes, *, signed: bool = False) -> int:
        return int.from_bytes(self.choose_option(self.list_originals(data)), "little", signed=signed)

    def choose_float(self, data: bytes) -> float:
        """Return a float. Values that are equal in float32 are one reading, and 0.456 excludes 0.4587465820312500."""
        values: list[float] = [struct.unpack("<d", original)[0] for original in self.list_originals(data)]
        if any(len(repr(value)) <= _MAX_LITERAL_LENGTH for value in values):
            values = [value for value in values if len(repr(value)) < _MIN_ARBITRARY_LENGTH]
        with np.errstate(all="ignore"):
            return self.choose_option(list({np.float32(value): value for value in reversed(values)}.values()))


def create_ambiguity_error() -> UnsupportedError:
    return UnsupportedError(
        "its bytecode has more than one reading. Keras does not record the Python version, and before release 3.13 it "
        "replaces each byte 0x5c with 0x2f on Windows"
    )


def iter_valid_readings(read: Callable[[Reading], T], *, restores_backslashes: bool) -> Iterator[T]:
    """Yield the result of `read` for each path through its choices that does not raise InvalidReadingError."""
    pending_paths: list[list[int]] = [[]]
    for _ in range(MAX_READINGS):
        with suppress(InvalidReadingError, IndexError):  # an index outside a table of the code object
            yield read(Reading(pending_paths.pop(), pending_paths, restores_backslashes))
        if not pending_paths:
            return
    raise create_ambiguity_error()
