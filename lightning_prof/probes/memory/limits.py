"""The host memory limits that can end this process (machine, cgroup, rlimit), each with the usage that it counts."""

from __future__ import annotations

import sys
from pathlib import Path
from typing import NamedTuple

import psutil

from lightning_prof import resources
from lightning_prof.store.state import LimitKind


class Usage(NamedTuple):
    limit: LimitKind
    limit_bytes: int
    used_bytes: int

    @property
    def free_bytes(self) -> int:
        return max(0, self.limit_bytes - self.used_bytes)


class _CgroupFiles(NamedTuple):
    """The names of a cgroup's memory files."""

    limit: str
    usage: str
    statistics: str
    events: str
    prefix: str  # of the statistics that include the cgroups inside it


class MemoryLimits:
    def __init__(self) -> None:
        self._process = psutil.Process()
        machine_bytes = psutil.virtual_memory().total
        # Under SLURM or systemd the limit is set on an inner cgroup, and a container sees its own as the root.
        candidates = [files for group in resources.own_cgroups() for files in _v2_and_v1_files(group)]
        self._cgroups = [each for each in candidates if 0 < (resources.cgroup_number(each.limit) or 0) < machine_bytes]

    def nearest(self) -> Usage:
        """The usage of the limit that has the fewest bytes left."""
        machine = psutil.virtual_memory()
        usages = [Usage("machine", machine.total, machine.total - machine.available)]
        usages += filter(None, map(_cgroup_usage, self._cgroups))
        if sys.platform == "linux":
            own = self._process.memory_info()
            for resource, used_bytes in ((psutil.RLIMIT_AS, own.vms), (psutil.RLIMIT_DATA, own.data)):
                limit_bytes, _ = self._process.rlimit(resource)
                if limit_bytes != psutil.RLIM_INFINITY:
                    usages.append(Usage("address space", limit_bytes, used_bytes))
        return min(usages, key=lambda usage: usage.free_bytes)

    def kills(self) -> int:
        """How many processes the kernel has ever OOM-killed in this process's cgroups."""
        return max((resources.cgroup_counters(each.events).get("oom_kill", 0) for each in self._cgroups), default=0)


def free_bytes() -> int:
    """What the process could still allocate."""
    return MemoryLimits().nearest().free_bytes


def _v2_and_v1_files(group: Path) -> tuple[_CgroupFiles, _CgroupFiles]:
    v2 = (f"{group}/memory.{name}" for name in ("max", "current", "stat", "events"))
    v1 = (f"memory/{group}/memory.{name}" for name in ("limit_in_bytes", "usage_in_bytes", "stat", "oom_control"))
    return _CgroupFiles._make([*v2, ""]), _CgroupFiles._make([*v1, "total_"])


def _cgroup_usage(files: _CgroupFiles) -> Usage | None:
    """A cgroup's usage without the page cache, which counts towards the limit but is evicted before an OOM kill."""
    limit_bytes = resources.cgroup_number(files.limit)
    usage_bytes = resources.cgroup_number(files.usage)
    if limit_bytes is None or usage_bytes is None:
        return None
    statistics = resources.cgroup_counters(files.statistics)
    cached_bytes = sum(statistics.get(files.prefix + name, 0) for name in ("active_file", "inactive_file"))
    return Usage("cgroup", limit_bytes, max(0, usage_bytes - cached_bytes))
