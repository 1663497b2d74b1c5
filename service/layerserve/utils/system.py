"""Operating system resources: CPU and memory limits, heap trimming, and temporary directories."""

import contextlib
import ctypes
import os
import shutil
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

from layerserve.utils import cgroups

if sys.platform != "win32":
    import fcntl
    import resource

_LIBC = None if sys.platform == "win32" else ctypes.CDLL(None)
# From glibc's malloc.h
_M_TRIM_THRESHOLD = -1
_M_MMAP_THRESHOLD = -3
_M_ARENA_MAX = -8
_SMALL_MEMORY_BYTES = 2 << 30
# A quota is rounded down, because threads that exceed it are all paused until the next period, typically of 100 ms.
# This much is rounded up: a pause of a few milliseconds under full load costs less than an unused core.
_QUOTA_TOLERANCE = 0.15

_TEMPORARY_PREFIX = "layerserve-"
_MAX_SOCKET_PARENT_BYTES = 64  # of the 103 bytes that macOS allows, 39 remain for the directory and socket names
_MARKER_FILE = ".held"  # identifies a directory whose owner locks it while in use


def get_available_core_count() -> int:
    """Return the number of cores in this process's affinity mask, capped by the cgroup's CPU quota."""
    core_count = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else (os.cpu_count() or 1)
    return max(1, int(min(core_count, cgroups.read_cpu_quota() + _QUOTA_TOLERANCE)))


def get_memory_limit() -> int:
    """Return the minimum of the physical memory, the cgroup's limits and the process's rlimits, in bytes."""
    if sys.platform == "win32":
        status = (ctypes.c_uint64 * 8)(64)  # MEMORYSTATUSEX starts with its own size, and then ullTotalPhys
        ctypes.windll.kernel32.GlobalMemoryStatusEx(status)
        return int(status[1])
    limits = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"), *cgroups.read_memory_limits()]
    for resource_id in (resource.RLIMIT_AS, resource.RLIMIT_DATA):
        soft_limit, _ = resource.getrlimit(resource_id)
        if soft_limit != resource.RLIM_INFINITY:
            limits.append(soft_limit)
    return min(limits)


def limit_malloc_arenas() -> None:
    """Make all threads share glibc's main arena. They allocate under the GIL, so they rarely contend for it.

    Each further arena reserves 64 MB against the rlimits, and `trim_heap` cannot return the free memory at its end.
    """
    if mallopt := getattr(_LIBC, "mallopt", None):
        mallopt(_M_ARENA_MAX, 1)
        # Reusing heap blocks saves page faults, but the memory budget does not count the heap's gaps.
        is_small = get_memory_limit() < _SMALL_MEMORY_BYTES
        mallopt(_M_MMAP_THRESHOLD, 4 << 20 if is_small else 32 << 20)
        mallopt(_M_TRIM_THRESHOLD, 16 << 20 if is_small else 128 << 20)


def trim_heap() -> None:
    """Return freed memory to the system. Otherwise glibc retains the peak allocation of each thread."""
    if malloc_trim := getattr(_LIBC, "malloc_trim", None):
        malloc_trim(0)


@contextlib.contextmanager
def create_temporary_directory(*, for_sockets: bool = False) -> Iterator[Path]:
    """Yield a temporary directory. If this process is killed, the next call in any process removes the directory.

    With `for_sockets`, it is in /tmp if TMPDIR is too long for the path of a Unix socket.
    """
    parent = _get_socket_parent() if for_sockets else Path(tempfile.gettempdir())
    _remove_stale_directories(parent)
    with (
        tempfile.TemporaryDirectory(prefix=_TEMPORARY_PREFIX, dir=parent, ignore_cleanup_errors=True) as directory,
        _lock_directory(Path(directory)),
    ):
        # Created after the lock is acquired, or another process could remove the new directory as stale.
        Path(directory, _MARKER_FILE).touch()
        yield Path(directory)


def find_run_files(name: str) -> list[Path]:
    """Return the files called `name` in the existing results of `create_temporary_directory(for_sockets=True)`."""
    return list(_get_socket_parent().glob(f"{_TEMPORARY_PREFIX}*/{name}"))


def _get_socket_parent() -> Path:
    parent = tempfile.gettempdir()
    return Path("/tmp" if len(os.fsencode(parent)) > _MAX_SOCKET_PARENT_BYTES else parent)


def _remove_stale_directories(parent: Path) -> None:
    for marker in parent.glob(f"{_TEMPORARY_PREFIX}*/{_MARKER_FILE}"):
        with contextlib.suppress(OSError), _lock_directory(marker.parent, fcntl.LOCK_NB):
            if marker.parent.lstat().st_uid == os.getuid():
                shutil.rmtree(marker.parent)


@contextlib.contextmanager
def _lock_directory(directory: Path, flags: int = 0) -> Iterator[None]:
    """Hold an exclusive `flock` on `directory`. The kernel releases it when the process exits, even on SIGKILL."""
    descriptor = os.open(directory, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | flags)
        yield
    finally:
        os.close(descriptor)
