"""The columns that the keep option copies from a data set to its predictions."""

from collections import deque
from collections.abc import Mapping, Sequence
from typing import TypeAlias

from layerserve.errors import InputError
from layerserve.utils.formatting import format_list

FILE_COLUMN = "file"  # the name of an image's file


class JsonLiteral(str):
    """The source text of a JSON number, boolean or null, which JSON output must not quote."""


KeptColumns: TypeAlias = Mapping[str, Sequence[str]]


class KeptColumnQueue:
    """The kept cells of rows that have been read, but whose predictions have not been written.

    Rows are rebatched between a reader and the writer, but their order never changes.
    """

    def __init__(self, *, discards_rows: bool = False) -> None:
        """`discards_rows` keeps memory constant if no writer consumes the queue."""
        self._max_length = 0 if discards_rows else None
        self._columns: dict[str, deque[str]] = {}

    @property
    def names(self) -> list[str]:
        return list(self._columns)

    def append_rows(self, columns: KeptColumns) -> None:
        """Append the cells of `columns`. The first call determines the column names."""
        self._columns = self._columns or {name: deque(maxlen=self._max_length) for name in columns}
        for queue, cells in zip(self._columns.values(), columns.values(), strict=True):
            queue.extend(cells)

    def pop_rows(self, row_count: int) -> list[list[str]]:
        """Remove and return the first `row_count` cells of each column."""
        if any(len(queue) < row_count for queue in self._columns.values()):
            raise InputError(f"cannot keep {format_list(self.names)}: the model returns more rows than it receives")
        return [[queue.popleft() for _ in range(row_count)] for queue in self._columns.values()]

    def check_empty(self) -> None:
        """Raise InputError if rows remain after the last prediction was written."""
        if any(self._columns.values()):
            raise InputError(f"cannot keep {format_list(self.names)}: the model returns fewer rows than it receives")
