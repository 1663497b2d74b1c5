"""Storage for a body that waits for its client, so that a slow client holds neither a thread nor much memory."""

import io
import tempfile
import threading
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import IO

from layerserve.errors import OverloadedError
from layerserve.serving.processes import executors
from layerserve.utils.memory_budget import transfer_budget

CHUNK_BYTES = 256 << 10

_file_closer = ThreadPoolExecutor(1, "close")  # freeing the pages of a large file is too slow for the event loop


class Spool:
    """A sequence of bytes: in memory up to `max_memory_bytes` and the transfer budget, and then in a temporary file.

    Use it as a context manager. It may be closed while a thread still uses it.
    """

    def __init__(self, max_memory_bytes: int) -> None:
        self.size_bytes = 0
        self._max_memory_bytes = max_memory_bytes
        self._chunks: list[bytes] = []
        self._reserved_bytes = 0
        self._file: IO[bytes] | None = None
        self._lock = threading.Lock()

    @property
    def is_in_memory(self) -> bool:
        return self._file is None

    async def append_chunk(self, chunk: bytes) -> None:
        """Like `write_chunk`, on the event loop."""
        if not self.try_append_in_memory(chunk):
            await executors.run_io_task(self._append_to_file, chunk)

    def write_chunk(self, chunk: bytes) -> None:
        """Append `chunk`. Blocks. Raises OverloadedError if neither the memory nor the disk can hold it."""
        if not self.try_append_in_memory(chunk):
            self._append_to_file(chunk)

    def iter_chunks(self) -> Iterator[bytes]:
        """Yield the content in chunks of 1 to CHUNK_BYTES bytes. Blocks unless `is_in_memory`."""
        sources: list[IO[bytes]] = [*map(io.BytesIO, self._chunks)]
        if self._file:
            self._file.seek(0)
            sources.append(self._file)
        for source in sources:
            yield from iter(partial(source.read, CHUNK_BYTES), b"")

    def take_chunks(self) -> list[bytes]:
        """Remove and return the content, which must be in memory. It stays reserved until `close`."""
        chunks = self._chunks
        self._chunks = []
        return chunks

    def close(self) -> None:
        self._release_memory()
        if self._file and not self._file.closed:
            _file_closer.submit(self._file.close)

    def __enter__(self) -> "Spool":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def try_append_in_memory(self, chunk: bytes) -> bool:
        size_bytes = len(chunk)
        if not size_bytes:
            return True
        with self._lock:
            fits = self._file is None and self.size_bytes + size_bytes <= self._max_memory_bytes
            if not fits or not transfer_budget.try_reserve_bytes(size_bytes):
                return False
            self._chunks.append(chunk)
            self._reserved_bytes += size_bytes
        self.size_bytes += size_bytes
        return True

    def _release_memory(self) -> None:
        with self._lock:
            transfer_budget.release_bytes(self._reserved_bytes)
            self._reserved_bytes = self._max_memory_bytes = 0
            self._chunks = []

    __del__ = _release_memory  # not `close`, because a finalizer may run while its thread holds the executor's lock

    def _append_to_file(self, chunk: bytes) -> None:
        try:
            self._file = self._file or tempfile.TemporaryFile(buffering=0)  # noqa: SIM115 - `close` closes it
            unwritten = memoryview(chunk)
            while unwritten:
                unwritten = unwritten[self._file.write(unwritten) :]
        except OSError as error:
            raise OverloadedError(
                "the server is overloaded: the body does not fit in the memory budget, and writing it to a temporary "
                f"file failed ({error.strerror}); retry the request"
            ) from None
        self.size_bytes += len(chunk)
