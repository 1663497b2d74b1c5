"""CPU and memory limits from cgroup files."""

import os

import pytest

from layerserve.utils import cgroups, system

GIB = 2**30
V2_MOUNT = "35 24 0:30 / {root} rw,nosuid shared:9 - cgroup2 cgroup2 rw,nsdelegate"
V1_MOUNTS = (
    "37 36 0:33 {group} {root}/cpu rw - cgroup cgroup rw,cpu,cpuacct\n"
    "38 36 0:34 {group} {root}/cpuset rw - cgroup cgroup rw,cpuset\n"
    "40 36 0:36 {group} {root}/memory rw - cgroup cgroup rw,memory"
)
V1_MEMBERSHIPS = "4:memory:/docker/a\n3:cpuset:/\n2:cpu,cpuacct:/docker/a\n0::/"
# Each layout is /proc/self/cgroup, /proc/self/mountinfo, the cgroup files, and the expected cores and bytes.
LAYOUTS = {
    "v2-container": ("0::/", V2_MOUNT, {"cpu.max": "250000 100000", "memory.max": GIB}, 2, GIB),
    "v2-systemd-unit": (
        "0::/system.slice/a.service",
        V2_MOUNT,
        {
            "system.slice/a.service/cpu.max": "200000 100000",
            "system.slice/a.service/memory.max": GIB,
            "system.slice/other.service/cpu.max": "100000 100000",
        },
        2,
        GIB,
    ),
    "v2-limited-ancestor": (
        "0::/slurm/job/step",
        V2_MOUNT,
        {
            "slurm/job/cpu.max": "300000 100000",
            "slurm/job/step/cpu.max": "max 100000",
            "slurm/memory.max": GIB // 2,
            "slurm/job/step/memory.max": GIB,
        },
        3,
        GIB // 2,
    ),
    "v2-memory-high": ("0::/a:b", V2_MOUNT, {"a:b/memory.max": "max", "a:b/memory.high": GIB}, 8, GIB),
    "v2-group-outside-namespace": ("0::/../b", V2_MOUNT, {"../b/memory.max": 1, "memory.max": GIB}, 8, GIB),
    "v2-quota-below-one": ("0::/", V2_MOUNT, {"cpu.max": "50000 100000", "memory.max": GIB}, 1, GIB),
    "v2-quota-just-below-two": ("0::/", V2_MOUNT, {"cpu.max": "190000 100000", "memory.max": GIB}, 2, GIB),
    "v1-host": (
        V1_MEMBERSHIPS,
        V1_MOUNTS.replace("{group}", "/"),
        {
            "cpu/cpu.cfs_quota_us": -1,
            "cpu/cpu.cfs_period_us": 100000,
            "cpu/docker/a/cpu.cfs_quota_us": 300000,
            "cpu/docker/a/cpu.cfs_period_us": 100000,
            "memory/docker/a/memory.limit_in_bytes": GIB,
        },
        3,
        GIB,
    ),
    "v1-container": (
        V1_MEMBERSHIPS,
        V1_MOUNTS.replace("{group}", "/docker/a"),
        {"cpu/cpu.cfs_quota_us": 400000, "cpu/cpu.cfs_period_us": 100000, "memory/memory.limit_in_bytes": GIB},
        4,
        GIB,
    ),
}


@pytest.fixture(autouse=True)
def large_machine(tmp_path, monkeypatch):
    monkeypatch.setattr(cgroups, "_PROCESS_DIRECTORY", tmp_path)
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: set(range(8)), raising=False)
    monkeypatch.setattr(os, "sysconf", {"SC_PHYS_PAGES": 2**24, "SC_PAGE_SIZE": 4096}.get)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_limits_follow_own_cgroup_and_its_ancestors(tmp_path, layout):
    memberships, mounts, files, expected_core_count, expected_bytes = LAYOUTS[layout]
    root = tmp_path / "sys/cgroup"
    (tmp_path / "cgroup").write_text(memberships)
    (tmp_path / "mountinfo").write_text(f"22 1 8:1 / / rw - ext4 /dev/sda1 rw\n{mounts.format(root=root)}\n")
    for name, content in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(f"{content}\n")
    assert system.get_available_core_count() == expected_core_count
    assert system.get_memory_limit() == expected_bytes


def test_limits_without_cgroups_are_those_of_the_machine():
    assert system.get_available_core_count() == 8
    assert system.get_memory_limit() == 64 * GIB
