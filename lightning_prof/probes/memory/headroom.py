"""How near the host's memory is to its limit. A kill gives no warning, so the state is saved as it comes near."""

from __future__ import annotations

import sys

import psutil

from lightning_prof.probes.hangs import location
from lightning_prof.probes.lines import frames
from lightning_prof.probes.memory.limits import Limits
from lightning_prof.probes.probe import Probe, ProbeContext
from lightning_prof.store.state import MemoryLimit, OutOfMemoryEvent, State

if sys.platform != "win32":
    import resource

RESERVED_BYTES = 64 << 20  # of address space, by the stage, for its last report
_READ_EVERY_NS = 2_000_000_000  # or as soon as this process has moved by a step
_STEP = 0.01  # of the limit
_WORTH_A_LOOK = 0.75  # of the limit, within a second. Whether that is near is judged when the run is read
_PEAK_STANDS_NS = 10_000_000_000


class MemoryLimitProbe(Probe):
    name = "Watching the limit of memory"

    def __init__(self, stage: ProbeContext) -> None:
        super().__init__(stage)
        self._limits = Limits()
        self._process = psutil.Process()
        self._kills_before = self._limits.kills()
        self._peak_before_bytes = _peak_bytes()
        self._memory_limit: MemoryLimit | None = None
        self._read_ns = 0
        self._virtual_bytes = 0
        self._saved_bytes = 0
        self._nearest: OutOfMemoryEvent | None = None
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
            and not _is_worth_a_look(memory_limit)
            and self._now_ns() - self._read_ns < _READ_EVERY_NS
        ):
            own = self._process.memory_info()
            if (
                max(abs(own.rss - memory_limit.own_bytes), abs(own.vms - self._virtual_bytes))
                < _STEP * memory_limit.limit_bytes
            ):
                return
        if _is_worth_a_look(memory_limit := self.read()):
            self._look(memory_limit)

    def stop(self, failed: bool) -> None:
        self.read()

    def store(self, state: State) -> None:
        state.memory_limit = self._memory_limit
        state.oom_event = state.oom_event or self._nearest

    def read(self) -> MemoryLimit:
        before = self._memory_limit
        now_ns = self._now_ns()
        use = self._limits.nearest()
        own = self._process.memory_info()
        peak_bytes = max(own.rss, 0 if before is None else before.peak_bytes)
        if (ever_bytes := _peak_bytes()) > self._peak_before_bytes:  # else the process had its peak before this stage
            peak_bytes = max(peak_bytes, ever_bytes)
        rising_bytes = 0
        if before is not None and before.kind == use.limit:
            rising_bytes = round((use.used_bytes - before.used_bytes) * 1e9 / max(now_ns - self._read_ns, 250_000_000))
        kills = self._limits.kills() - self._kills_before
        self._memory_limit = MemoryLimit(*use, own.rss, peak_bytes, rising_bytes, kills)
        self._read_ns = now_ns
        self._virtual_bytes = own.vms
        return self._memory_limit

    def _look(self, memory_limit: MemoryLimit) -> None:
        before = self._nearest
        if before is None or memory_limit.used_bytes > before.memory_limit.used_bytes or self._is_old(before):
            stack = frames.stack_of(self.session.thread)
            at = location.describe(self.session.position(), stack, since_ns=self._now_ns())
            self._nearest = OutOfMemoryEvent(at, memory_limit, phase=location.phase_of(stack))
        if memory_limit.used_bytes >= self._saved_bytes + _STEP * memory_limit.limit_bytes:
            self._saved_bytes = memory_limit.used_bytes
            self.stage.save_soon()

    def _is_old(self, oom_event: OutOfMemoryEvent) -> bool:
        return self._now_ns() - (oom_event.at.since_ns or 0) > _PEAK_STANDS_NS

    def _now_ns(self) -> int:
        return self.session.recorder.now_ns()


def _is_worth_a_look(memory_limit: MemoryLimit) -> bool:
    return memory_limit.used_bytes + max(0, memory_limit.rising_bytes) >= _WORTH_A_LOOK * memory_limit.limit_bytes


def _peak_bytes() -> int:
    """The most that the process has ever had resident, which no sampling would catch."""
    if sys.platform != "win32":
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    return 0
