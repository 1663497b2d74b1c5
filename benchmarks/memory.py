"""Reads the memory use of processes from /proc. Linux only."""

from pathlib import Path


def list_process_tree(pid: int) -> list[int]:
    """Return `pid` and the ids of all its descendants."""
    pids = [pid]
    for children_path in Path(f"/proc/{pid}/task").glob("*/children"):
        for child_pid in children_path.read_text().split():
            pids += list_process_tree(int(child_pid))
    return pids


def read_memory_bytes(pid: int, field_name: str = "VmRSS") -> int:
    """Return a memory field of /proc/PID/status."""
    fields = dict(line.split(":", 1) for line in Path(f"/proc/{pid}/status").read_text().splitlines())
    return int(fields[field_name].split()[0]) * 1024
