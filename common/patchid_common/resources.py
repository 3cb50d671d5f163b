"""The CPUs and the memory that this process may use, including the limits of its cgroup.

`os.cpu_count` and `os.sysconf` describe the host. A container or a systemd unit that sizes its
pools by them is throttled, or killed for exceeding its memory limit.
"""

import math
import os
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

PROCESS_DIRECTORY = Path("/proc/self")
BASE_MEMORY_BYTES = 10**9
"""Memory reserved for the interpreter, its libraries and the models."""

_CGROUP_MOUNT_PATTERN = re.compile(r"^(?:\S+ ){3}(\S+) (\S+) .* - (cgroup2?) \S+ (\S+)$", re.M)


def get_cpu_count() -> int:
    """Return the number of CPUs that the affinity mask and the CPU quota allow, at least 1."""
    has_affinity = hasattr(os, "sched_getaffinity")
    counts = [len(os.sched_getaffinity(0)) if has_affinity else os.cpu_count() or 1]
    for directory in _list_cgroup_directories("cpu"):
        match _read_limits(directory, "cpu.max", "cpu.cfs_quota_us", "cpu.cfs_period_us"):
            case [quota, period]:
                counts.append(math.ceil(quota / period))
    return min(counts)


def get_memory_bytes() -> int:
    """Return the physical memory, or the cgroup's memory limit if that is lower."""
    limits = [os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")]
    for directory in _list_cgroup_directories("memory"):
        limits += _read_limits(directory, "memory.max", "memory.high", "memory.limit_in_bytes")
    return min(limits)


def compute_worker_count(max_count: int, memory_per_worker_bytes: int) -> int:
    """Return the number of single-CPU workers that fit the limits, from 1 to `max_count`."""
    memory_slot_count = (get_memory_bytes() - BASE_MEMORY_BYTES) // memory_per_worker_bytes
    return max(min(max_count, get_cpu_count(), memory_slot_count), 1)


def _list_cgroup_directories(controller: str) -> Iterator[Path]:
    """Yield the process's cgroup (v1 or v2) and its visible ancestors, whose limits apply too."""
    try:
        memberships, mounts = (
            os.fsdecode((PROCESS_DIRECTORY / name).read_bytes()) for name in ("cgroup", "mountinfo")
        )
    except OSError:  # Only Linux has cgroups.
        return
    # The v2 hierarchy has an empty controller list.
    cgroup_paths = {
        name: Path(path)
        for _, names, path in (line.split(":", 2) for line in memberships.splitlines())
        for name in names.split(",")
    }
    for mount_root, mount_point, file_system, options in _CGROUP_MOUNT_PATTERN.findall(mounts):
        is_v2 = file_system == "cgroup2"
        cgroup_path = cgroup_paths.get("" if is_v2 else controller)
        if cgroup_path and (is_v2 or controller in options.split(",")):
            for path in (cgroup_path, *cgroup_path.parents):
                if path.is_relative_to(mount_root):
                    yield mount_point / path.relative_to(mount_root)


def _read_limits(directory: Path, *file_names: str) -> list[int]:
    """Read the positive integers in the files that exist. "max" and -1 mean unlimited."""
    fields = []
    for file_name in file_names:
        with suppress(OSError):
            fields += (directory / file_name).read_text().split()
    return [int(field) for field in fields if field.isdigit() and int(field)]
