"""A storage backend in a directory. Several machines can share it if the file system implements `flock`."""

import contextlib
import fcntl
import os
import secrets
import shutil
import threading
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import BinaryIO

from layerserve.errors import StorageError
from layerserve.serving.storage.base import translate_os_errors

_RESERVE_FILE = "reserve"
_RESERVE_BYTES = 1 << 20  # enough for a record with several thousand versions
_MODELS_LOCK_FILE = "models.lock"
_WORK_LOCK_FILE = "work.lock"


class FilesystemBackend:
    def __init__(self, root: Path) -> None:
        self.owner_id = secrets.token_hex(8)
        self._root = root
        self._work_directory = root / "work" / self.owner_id
        self._liveness_lock: BinaryIO | None = None
        self._initialization_lock = threading.Lock()

    @translate_os_errors()
    def read_object(self, key: str) -> bytes | None:
        try:
            return (self._root / key).read_bytes()
        except (FileNotFoundError, NotADirectoryError):
            return None

    @translate_os_errors()
    def write_object(self, key: str, content: bytes) -> None:
        temporary_path = self.get_scratch_directory() / secrets.token_hex(8)
        try:
            temporary_path.write_bytes(content)
            self._move_path(temporary_path, self._root / key)
        finally:
            temporary_path.unlink(missing_ok=True)

    @translate_os_errors()
    def update_object(self, key: str, transform: Callable[[bytes | None], bytes]) -> None:
        with self._hold_lock(_MODELS_LOCK_FILE):
            self.write_object(key, transform(self.read_object(key)))

    def check_atomic_updates(self) -> None:
        self.get_scratch_directory()  # acquires a lock, which fails on a file system without locks

    @translate_os_errors()
    def list_children(self, key: str) -> list[str]:
        try:
            return [path.name for path in (self._root / key).iterdir()]
        except (FileNotFoundError, NotADirectoryError):
            return []

    @translate_os_errors()
    def remove_tree(self, key: str) -> None:
        path = self._root / key
        with contextlib.suppress(FileNotFoundError):
            if not path.is_dir():
                path.unlink()
                return
            shutil.rmtree(path)
        with self._hold_lock(_MODELS_LOCK_FILE), contextlib.suppress(OSError):
            if path.parent.parent != self._root:
                path.parent.rmdir()  # succeeds only for a model whose first upload was not committed

    @translate_os_errors()
    def get_scratch_directory(self) -> Path:
        """Create the directory at first use, so that a server that never writes can run on a read-only store."""
        with self._initialization_lock:
            if self._liveness_lock is None:
                # The kernel releases the liveness lock when the process exits, even on SIGKILL. Until it is acquired,
                # the work lock prevents other processes from collecting the new directory as garbage.
                with self._hold_lock(_WORK_LOCK_FILE):
                    self._work_directory.mkdir(parents=True, exist_ok=True)
                    liveness_lock = (self._work_directory / "alive").open("wb")
                    fcntl.flock(liveness_lock, fcntl.LOCK_EX)
                self._liveness_lock = liveness_lock
        return self._work_directory

    @translate_os_errors()
    def put_directory(self, key: str, directory: Path) -> None:
        self._reserve_space()
        for path in directory.iterdir():
            _sync_path(path)
        with self._hold_lock(_MODELS_LOCK_FILE):
            self._move_path(directory, self._root / key)

    @contextlib.contextmanager
    def open_directory(self, key: str) -> Iterator[Path]:
        yield self._root / key

    @contextlib.contextmanager
    def release_reserved_space(self) -> Iterator[None]:
        with translate_os_errors():
            (self._root / _RESERVE_FILE).unlink(missing_ok=True)
        try:
            yield
        finally:
            with contextlib.suppress(StorageError):  # the next upload retries
                self._reserve_space()

    def keep_heartbeat(self) -> contextlib.AbstractContextManager[None]:
        return contextlib.nullcontext()

    @translate_os_errors()
    def is_owner_alive(self, owner_id: str, heartbeat_timeout_seconds: float) -> bool:
        if owner_id == self.owner_id:
            return True
        try:
            with self._hold_lock(_WORK_LOCK_FILE), (self._root / "work" / owner_id / "alive").open("rb") as lock_file:
                fcntl.flock(lock_file, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except BlockingIOError:
            return True
        except (FileNotFoundError, NotADirectoryError):
            pass
        return False

    def close(self) -> None:
        if self._liveness_lock:
            self._liveness_lock.close()

    def _reserve_space(self) -> None:
        if not (self._root / _RESERVE_FILE).exists():
            # Random bytes, because a file system may compress zeros.
            self.write_object(_RESERVE_FILE, secrets.token_bytes(_RESERVE_BYTES))

    @contextlib.contextmanager
    def _hold_lock(self, file_name: str) -> Iterator[None]:
        self._root.mkdir(parents=True, exist_ok=True)
        with (self._root / file_name).open("ab") as lock_file:
            fcntl.flock(lock_file, fcntl.LOCK_EX)
            yield

    def _move_path(self, source: Path, destination: Path) -> None:
        """Rename `source` to `destination` atomically and durably."""
        _sync_path(source)
        _create_directory(destination.parent)
        source.replace(destination)
        _sync_path(destination.parent)


def _create_directory(directory: Path) -> None:
    """Create `directory` and its missing parents durably."""
    if not directory.is_dir():
        _create_directory(directory.parent)
        directory.mkdir(exist_ok=True)
        _sync_path(directory.parent)


def _sync_path(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
