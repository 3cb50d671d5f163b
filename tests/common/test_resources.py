import os

import pytest

from patchid_common import resources
from patchid_common.resources import compute_worker_count, get_cpu_count, get_memory_bytes

V1_MOUNTS = (
    "1 0 0:1 /docker/a {0}/cpu rw - cgroup cgroup rw,cpu,cpuacct\n"
    "2 0 0:2 /docker/a {0}/memory rw shared:9 - cgroup cgroup rw,memory\n"
)
V1_MEMBERSHIPS = "2:cpu,cpuacct:/docker/a\n1:memory:/docker/a\n"
V2_MOUNTS = "1 0 0:1 / {0} rw shared:4 - cgroup2 cgroup2 rw\n"


@pytest.fixture
def create_cgroup(tmp_path, monkeypatch):
    """Simulate a host with 64 CPUs and 64 GB, and return a function that writes its cgroup."""
    monkeypatch.setattr(resources, "PROCESS_DIRECTORY", tmp_path)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(64), raising=False)
    monkeypatch.setattr(os, "sysconf", {"SC_PAGE_SIZE": 1000, "SC_PHYS_PAGES": 64 * 10**6}.get)

    def write_files(mounts, memberships, files):
        for name, content in {"mountinfo": mounts, "cgroup": memberships, **files}.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(str(content).format(tmp_path))

    return write_files


def test_v2_limits_include_those_of_ancestors(create_cgroup):
    files = {"a/cpu.max": "250000 100000", "a/b/cpu.max": "max 100000"}
    create_cgroup(V2_MOUNTS, "0::/a/b\n", files | {"a/memory.max": "max", "a/b/memory.max": 10**9})
    assert (get_cpu_count(), get_memory_bytes()) == (3, 10**9)


@pytest.mark.parametrize(("quota", "expected_count"), [(50000, 1), (-1, 64)])
def test_v1_limits_are_read_at_container_mount(create_cgroup, quota, expected_count):
    files = {"cpu/cpu.cfs_quota_us": quota, "cpu/cpu.cfs_period_us": 100000}
    create_cgroup(V1_MOUNTS, V1_MEMBERSHIPS, files | {"memory/memory.limit_in_bytes": 10**9})
    assert (get_cpu_count(), get_memory_bytes()) == (expected_count, 10**9)


@pytest.mark.usefixtures("create_cgroup")
def test_host_resources_apply_without_cgroups():
    assert (get_cpu_count(), get_memory_bytes()) == (64, 64 * 10**9)


@pytest.mark.parametrize(("memory_gb", "expected_count"), [(1, 1), (4, 3), (60, 8)])
def test_worker_count_fits_cpu_and_memory_limits(create_cgroup, memory_gb, expected_count):
    files = {"cpu.max": "800000 100000", "memory.max": memory_gb * 10**9}
    create_cgroup(V2_MOUNTS, "0::/\n", files)
    assert compute_worker_count(100, 10**9) == expected_count
