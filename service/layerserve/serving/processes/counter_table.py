"""Counters in memory that the workers of a server share, so that they outlive the worker that incremented them.

A row holds one time series: its key, a hash of the key, and a column of cells for each worker. A worker writes only its
own column, so an increment needs no lock, and its replacement continues in a vacant column.
"""

import contextlib
import fcntl
import hashlib
import mmap
import os
import threading
import time
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np

MAX_ROW_COUNT = 10_000  # a full table reuses its least recently used row
TOTAL_CELL = 0  # each use of a row increases it

_FILE_NAME = "counters"
_WORD_BYTES = 8
_KEY_BYTES = 1000
_ALLOCATION_LOCK_OFFSET = 0  # the byte at 1 + a column's index is the lock of that column


class CounterRow(NamedTuple):
    """This worker's `cells` of a row. They belong to another key once `header[0]` differs from `key_hash`."""

    cells: "memoryview[float]"
    header: memoryview
    key_hash: int


class CounterTable:
    """Rows of `cell_count` float64 cells by key. Any thread may call its methods."""

    def __init__(self, run_directory: Path | None, worker_count: int, cell_count: int) -> None:
        is_shared = run_directory is not None and worker_count > 1
        column_count = 2 * worker_count if is_shared else 1  # a replacement can start before its predecessor exits
        fields = [("hash", "i8"), ("last_used", "f8"), ("last_total", "f8"), ("key", f"S{_KEY_BYTES}")]
        row_type = np.dtype([*fields, ("cells", "f8", (column_count, cell_count))])
        size_bytes = _WORD_BYTES + MAX_ROW_COUNT * row_type.itemsize  # only the rows in use occupy memory
        self._descriptor = -1
        self._column_index = 0
        if run_directory and is_shared:
            self._descriptor = os.open(run_directory / _FILE_NAME, os.O_RDWR | os.O_CREAT, 0o600)
            os.ftruncate(self._descriptor, size_bytes)
            self._column_index = self._acquire_column(column_count)
            with self._lock_file():
                os.pwrite(self._descriptor, os.pread(self._descriptor, _WORD_BYTES, 0), 0)  # see `_allocate_row`
        memory = mmap.mmap(self._descriptor, size_bytes)
        self._row_count = memoryview(memory)[:_WORD_BYTES].cast("q")
        self._rows = np.frombuffer(memory, row_type, offset=_WORD_BYTES)
        self._thread_lock = threading.Lock()

    def get_row(self, key: str) -> CounterRow:
        """Return the row of `key`, which starts with zeros. If it cannot be stored, increments to it are discarded."""
        encoded_key = key.encode()
        key_hash = int.from_bytes(hashlib.blake2b(encoded_key, digest_size=7).digest()) + 1
        with self._thread_lock, self._lock_file():
            indices = np.flatnonzero(self._rows["hash"][: self._row_count[0]] == key_hash)
            row = self._rows[indices[0] :] if indices.size else self._allocate_row(encoded_key, key_hash)
        return CounterRow(row["cells"][0, self._column_index].data, row["hash"][:1].data.cast("B").cast("q"), key_hash)

    def read_rows(self) -> Iterator[tuple[str, list[float]]]:
        """Yield the key of each row, and its cells summed over all workers."""
        self._update_last_used()
        hashes = self._rows["hash"]
        keys = self._rows["key"]
        cells = self._rows["cells"]
        for index in range(self._row_count[0]):
            key_hash = hashes[index]
            key = keys[index]
            totals = cells[index].sum(axis=0)
            if key_hash and key_hash == hashes[index]:  # otherwise the row was reused during the read
                yield key.decode(), totals.tolist()

    def _update_last_used(self) -> None:
        """Timestamp the rows that have changed since the previous call, so that an increment need not read a clock."""
        rows = self._rows[: self._row_count[0]]
        totals = rows["cells"][:, :, TOTAL_CELL].sum(axis=1)
        rows["last_used"][totals != rows["last_total"]] = time.monotonic()
        rows["last_total"] = totals

    def _allocate_row(self, key: bytes, key_hash: int) -> np.ndarray:
        """Return an array whose first row is new."""
        index = self._row_count[0]
        row_bytes = self._rows.itemsize
        is_storable = len(key) <= _KEY_BYTES
        if index == MAX_ROW_COUNT:
            self._update_last_used()
            index = int(self._rows["last_used"].argmin())
        elif self._descriptor >= 0:
            # On a full disk this fails with an error, whereas a write through the mapping would raise SIGBUS.
            try:
                is_storable &= (
                    os.pwrite(self._descriptor, bytes(row_bytes), _WORD_BYTES + index * row_bytes) == row_bytes
                )
            except OSError:
                is_storable = False
        row = self._rows[index : index + 1] if is_storable else np.zeros(1, self._rows.dtype)
        row["hash"] = 0
        row["key"] = key
        row["cells"] = 0
        row["last_total"] = 0
        row["last_used"] = time.monotonic()
        row["hash"] = key_hash
        if is_storable:
            self._row_count[0] = max(self._row_count[0], index + 1)
        return row

    def _acquire_column(self, column_count: int) -> int:
        """Return a column that no running worker uses. The kernel releases its lock on exit, even on SIGKILL."""
        for index in range(column_count):
            with contextlib.suppress(BlockingIOError, PermissionError):
                fcntl.lockf(self._descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB, 1, 1 + index)
                return index
        return os.getpid() % column_count  # SIGTTIN has added workers; two in one column can lose increments

    @contextlib.contextmanager
    def _lock_file(self) -> Iterator[None]:
        if self._descriptor < 0:
            yield
            return
        fcntl.lockf(self._descriptor, fcntl.LOCK_EX, 1, _ALLOCATION_LOCK_OFFSET)
        try:
            yield
        finally:
            fcntl.lockf(self._descriptor, fcntl.LOCK_UN, 1, _ALLOCATION_LOCK_OFFSET)
