"""Track how close host memory is to its limit. An OOM kill gives no warning, so the state is saved beforehand."""

from __future__ import annotations

import sys

import psutil

from lightning_prof.probes.hangs import location
from lightning_prof.probes.lines import frames
from lightning_prof.probes.memory.limits import MemoryLimits
from lightning_prof.probes.probe import Probe, ProbeContext
from lightning_prof.store.state import MemoryLimit, OutOfMemoryEvent, State

if sys.platform != "win32":
    import resource

RESERVED_BYTES = 64 << 20  # address space that the stage reserves for writing its last report
_READ_INTERVAL_NS = 2_000_000_000  # or as soon as this process's memory has changed by _MIN_CHANGE_SHARE
_MIN_CHANGE_SHARE = 0.01  # of the limit
_NEAR_LIMIT_SHARE = 0.75  # of the limit, now or within a second. The analysis applies its own threshold
_SNAPSHOT_MAX_AGE_NS = 10_000_000_000


class MemoryLimitProbe(Probe):
    name = "Watching the limit of memory"

    def __init__(self, stage: ProbeContext) -> None:
        super().__init__(stage)
        self._limits = MemoryLimits()
        self._process = psutil.Process()
        self._kills_before = self._limits.kills()
        self._peak_before_bytes = _peak_bytes()
        self._memory_limit: MemoryLimit | None = None
        self._read_ns = 0
        self._virtual_bytes = 0
        self._saved_bytes = 0
        self._near_oom_event: OutOfMemoryEvent | None = None
        self.read()

    @property
    def free_bytes(self) -> int:
        return (
            0 if self._memory_limit is None else max(0, self._memory_limit.limit_bytes - self._memory_limit.used_bytes)
        )

    def tick(self) -> None:
        memory_limit = self._memory_limit
        if (
            memory_limit is not None
            and not _is_near_limit(memory_limit)
            and self._now_ns() - self._read_ns < _READ_INTERVAL_NS
        ):
            process_memory = self._process.memory_info()
            if (
                max(abs(process_memory.rss - memory_limit.own_bytes), abs(process_memory.vms - self._virtual_bytes))
                < _MIN_CHANGE_SHARE * memory_limit.limit_bytes
            ):
                return
        if _is_near_limit(memory_limit := self.read()):
            self._take_snapshot(memory_limit)

    def stop(self, failed: bool) -> None:
        self.read()

    def store(self, state: State) -> None:
        state.memory_limit = self._memory_limit
        state.oom_event = state.oom_event or self._near_oom_event

    def read(self) -> MemoryLimit:
        before = self._memory_limit
        now_ns = self._now_ns()
        usage = self._limits.nearest()
        process_memory = self._process.memory_info()
        peak_bytes = max(process_memory.rss, 0 if before is None else before.peak_bytes)
        if (
            lifetime_peak_bytes := _peak_bytes()
        ) > self._peak_before_bytes:  # else the process had its peak before this stage
            peak_bytes = max(peak_bytes, lifetime_peak_bytes)
        rising_bytes = 0
        if before is not None and before.kind == usage.limit:
            rising_bytes = round(
                (usage.used_bytes - before.used_bytes) * 1e9 / max(now_ns - self._read_ns, 250_000_000)
            )
        kills = self._limits.kills() - self._kills_before
        self._memory_limit = MemoryLimit(*usage, process_memory.rss, peak_bytes, rising_bytes, kills)
        self._read_ns = now_ns
        self._virtual_bytes = process_memory.vms
        return self._memory_limit

    def _take_snapshot(self, memory_limit: MemoryLimit) -> None:
        before = self._near_oom_event
        if before is None or memory_limit.used_bytes > before.memory_limit.used_bytes or self._is_old(before):
            stack = frames.stack_of(self.session.thread)
            at = location.describe(self.session.position(), stack, since_ns=self._now_ns())
            self._near_oom_event = OutOfMemoryEvent(at, memory_limit, phase=location.phase_of(stack))
        if memory_limit.used_bytes >= self._saved_bytes + _MIN_CHANGE_SHARE * memory_limit.limit_bytes:
            self._saved_bytes = memory_limit.used_bytes
            self.stage.save_soon()

    def _is_old(self, oom_event: OutOfMemoryEvent) -> bool:
        return self._now_ns() - (oom_event.at.since_ns or 0) > _SNAPSHOT_MAX_AGE_NS

    def _now_ns(self) -> int:
        return self.session.recorder.now_ns()


def _is_near_limit(memory_limit: MemoryLimit) -> bool:
    return memory_limit.used_bytes + max(0, memory_limit.rising_bytes) >= _NEAR_LIMIT_SHARE * memory_limit.limit_bytes


def _peak_bytes() -> int:
    """The process's peak RSS over its lifetime, which sampling could miss."""
    if sys.platform != "win32":
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    return 0
