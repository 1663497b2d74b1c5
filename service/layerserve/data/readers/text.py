"""Reading of a text file in blocks of complete lines."""

import io
from collections.abc import Iterator
from typing import IO

from layerserve.data.options import BLOCK_BYTES, ReadOptions
from layerserve.errors import InputError, LimitError

MAX_LINE_LENGTH = 64 << 20
MAX_CONTINUATION_LENGTH = 1 << 20


class LineReader:
    """A reader of UTF-8 text with any line endings. Each result ends in a newline, or is empty at the end of file."""

    def __init__(self, stream: IO[bytes], options: ReadOptions) -> None:
        self._text = io.TextIOWrapper(stream, encoding="utf-8-sig")
        self._max_line_length = min(MAX_LINE_LENGTH, options.max_bytes)
        self.is_exhausted = False

    def read_block(self) -> str:
        return self._read_to_line_end(BLOCK_BYTES)

    def read_line(self) -> str:
        return self._read_to_line_end(0)

    def read_continuation_lines(self) -> Iterator[str]:
        """Yield more lines, up to about MAX_CONTINUATION_LENGTH characters, for a row that continues past a block."""
        remaining_length = MAX_CONTINUATION_LENGTH
        while remaining_length > 0 and (line := self.read_line()):
            remaining_length -= len(line)
            yield line

    def _read_to_line_end(self, min_length: int) -> str:
        try:
            head = self._text.read(min_length)
            tail = self._text.readline(self._max_line_length)
        except UnicodeDecodeError:
            raise InputError("expected UTF-8 text, got other bytes; save the file as UTF-8") from None
        if len(tail) == self._max_line_length:
            raise LimitError(f"line length exceeds the limit of {self._max_line_length:,} characters")
        self.is_exhausted = not tail.endswith("\n")
        text = head + tail
        return text if text.endswith("\n") or not text else text + "\n"
