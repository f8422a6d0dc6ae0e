"""The limits of the host's memory that can end this process, each with what is in use by its own count."""

from __future__ import annotations

import sys
from pathlib import Path
from typing import NamedTuple

import psutil

from lightning_prof import resources
from lightning_prof.store.state import LimitKind


class Use(NamedTuple):
    limit: LimitKind
    limit_bytes: int
    used_bytes: int

    @property
    def free_bytes(self) -> int:
        return max(0, self.limit_bytes - self.used_bytes)


class _Cgroup(NamedTuple):
    """The names of its files."""

    limit: str
    usage: str
    statistics: str
    events: str
    prefix: str  # of the statistics that include the cgroups inside it


class Limits:
    def __init__(self) -> None:
        self._process = psutil.Process()
        machine_bytes = psutil.virtual_memory().total
        # Under SLURM or systemd the limit stands on an inner cgroup, and a container sees its own as the root.
        candidates = [files for group in resources.own_cgroups() for files in _versions(group)]
        self._cgroups = [each for each in candidates if 0 < (resources.cgroup_number(each.limit) or 0) < machine_bytes]

    def nearest(self) -> Use:
        machine = psutil.virtual_memory()
        uses = [Use("machine", machine.total, machine.total - machine.available)]
        uses += filter(None, map(_of_cgroup, self._cgroups))
        if sys.platform == "linux":
            own = self._process.memory_info()
            for resource, used_bytes in ((psutil.RLIMIT_AS, own.vms), (psutil.RLIMIT_DATA, own.data)):
                limit_bytes, _ = self._process.rlimit(resource)
                if limit_bytes != psutil.RLIM_INFINITY:
                    uses.append(Use("address space", limit_bytes, used_bytes))
        return min(uses, key=lambda use: use.free_bytes)

    def kills(self) -> int:
        """How many processes the kernel has ever killed at the cgroups' limits."""
        return max((resources.cgroup_counters(each.events).get("oom_kill", 0) for each in self._cgroups), default=0)


def free_bytes() -> int:
    """What the process could still allocate."""
    return Limits().nearest().free_bytes


def _versions(group: Path) -> tuple[_Cgroup, _Cgroup]:
    second = (f"{group}/memory.{name}" for name in ("max", "current", "stat", "events"))
    first = (f"memory/{group}/memory.{name}" for name in ("limit_in_bytes", "usage_in_bytes", "stat", "oom_control"))
    return _Cgroup._make([*second, ""]), _Cgroup._make([*first, "total_"])


def _of_cgroup(files: _Cgroup) -> Use | None:
    """Cached files count towards the limit, but are given up before anything is killed."""
    limit_bytes = resources.cgroup_number(files.limit)
    usage_bytes = resources.cgroup_number(files.usage)
    if limit_bytes is None or usage_bytes is None:
        return None
    statistics = resources.cgroup_counters(files.statistics)
    cached_bytes = sum(statistics.get(files.prefix + name, 0) for name in ("active_file", "inactive_file"))
    return Use("cgroup", limit_bytes, max(0, usage_bytes - cached_bytes))
