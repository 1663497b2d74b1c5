"""The CPU and memory limits of this process's cgroup, in cgroup v1 and v2. The limits of every ancestor also apply."""

import contextlib
import math
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

_PROCESS_DIRECTORY = Path("/proc/self")
# The quota and the period: in one file in v2, and in two in v1.
_CPU_FILES = (("cpu.max",), ("cpu.cfs_quota_us", "cpu.cfs_period_us"))
# Above memory.high, the kernel throttles the process almost to a halt.
_MEMORY_FILES = ("memory.max", "memory.high", "memory.limit_in_bytes")


def read_cpu_quota() -> float:
    """Return the number of cores' time that this process may use, or infinity if it has no quota."""
    quotas = [math.inf]
    for directory in _iter_group_directories("cpu"):
        for file_names in _CPU_FILES:
            with contextlib.suppress(OSError, ValueError):  # the other version's files, or a quota of "max"
                quota, period = map(int, " ".join((directory / name).read_text() for name in file_names).split())
                if quota > 0:
                    quotas.append(quota / period)
    return min(quotas)


def read_memory_limits() -> list[int]:
    """Return each limit, in bytes, that applies to this process's memory."""
    limits = []
    for directory in _iter_group_directories("memory"):
        for name in _MEMORY_FILES:
            with contextlib.suppress(OSError, ValueError):
                limits.append(int((directory / name).read_text()))
    return limits


def _iter_group_directories(controller: str) -> Iterator[Path]:
    """Yield the directories of this process's group and its visible ancestors, in each hierarchy with `controller`."""
    try:
        memberships, mounts = (
            (_PROCESS_DIRECTORY / name).read_text(errors="surrogateescape").splitlines()
            for name in ("cgroup", "mountinfo")
        )
    except OSError:  # not Linux
        return
    group_paths = {}  # by file system type
    for membership in memberships:
        _, controllers, path = membership.split(":", 2)
        if not controllers or controller in controllers.split(","):
            group_paths["cgroup" if controllers else "cgroup2"] = PurePosixPath(path)
    for mount in mounts:
        _, _, _, root, mount_point, *_, filesystem_type, _, options = mount.split(" ")
        group_path = group_paths.get(filesystem_type)
        if group_path is None or (filesystem_type == "cgroup" and controller not in options.split(",")):
            continue
        # A container's mount starts at its own group. If the path is not below that, only the mount's limits are known.
        is_visible = group_path.is_relative_to(root) and ".." not in group_path.parts
        relative_path = group_path.relative_to(root) if is_visible else PurePosixPath()
        yield from (Path(mount_point, path) for path in (relative_path, *relative_path.parents))
