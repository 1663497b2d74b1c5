"""The interface between the store and its storage backends."""

import contextlib
import errno
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Protocol

from layerserve.errors import DiskFullError, StorageError


class ReadOnlyStoreError(StorageError):
    """The store denies this server's writes."""


class StorageBackend(Protocol):
    """Objects addressed by relative, '/'-separated keys.

    All methods block, and raise StorageError on failure. A write is atomic, and durable when it returns.
    """

    owner_id: str  # identifies this process among all that share the store

    def read_object(self, key: str) -> bytes | None:
        """Return the content at `key`, or None if there is no such object."""

    def write_object(self, key: str, content: bytes) -> None: ...

    def update_object(self, key: str, transform: Callable[[bytes | None], bytes]) -> None:
        """Atomically replace the content at `key` with `transform(content)`. A conflict calls `transform` again."""

    def check_atomic_updates(self) -> None:
        """Raise UnusableStoreError if `update_object` would not be atomic on this storage."""

    def list_children(self, key: str) -> list[str]:
        """Return the names directly below `key`."""

    def remove_tree(self, key: str) -> None:
        """Remove the object at `key`, or all objects below it."""

    def get_scratch_directory(self) -> Path:
        """Return this process's local directory for files in transfer. It is removed after the process exits."""

    def put_directory(self, key: str, directory: Path) -> None:
        """Store the files of `directory` below `key`. It must be inside the scratch directory, and may be moved."""

    def open_directory(self, key: str) -> AbstractContextManager[Path]:
        """Yield a local directory that contains the objects below `key`."""

    def release_reserved_space(self) -> AbstractContextManager[None]:
        """Free the reserved disk space during the block, because a deletion must write a record first."""

    def keep_heartbeat(self) -> AbstractContextManager[None]:
        """Write frequent heartbeats during the block, on backends without locks. Otherwise they are hourly."""

    def is_owner_alive(self, owner_id: str, heartbeat_timeout_seconds: float) -> bool:
        """Return whether process `owner_id` holds its lock or, on backends without locks, wrote a heartbeat within
        `heartbeat_timeout_seconds`."""

    def close(self) -> None: ...


@contextlib.contextmanager
def translate_os_errors() -> Iterator[None]:
    """Convert an OSError to a StorageError that is safe to send to a client: it has the cause, but no path."""
    try:
        yield
    except OSError as error:
        if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            raise DiskFullError(
                f"the store's disk is full ({error.strerror}), and nothing was changed; delete versions or add space"
            ) from error
        raise StorageError(f"the store is unavailable: {error.strerror or type(error).__name__}") from error
