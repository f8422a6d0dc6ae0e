"""Measure the machine itself. A step's time cannot tell a slower machine from slower code, and these can."""

from __future__ import annotations

import statistics
import threading
import time
from pathlib import Path

import psutil

from lightning_prof import resources, signals
from lightning_prof.probes.probe import Probe, ProbeContext
from lightning_prof.store.state import Machine, State

_EVERY_NS = 1_000_000_000
_MOST_READINGS = 256
_LEAST_READINGS = 3
_COUNTERS_EVERY = 8  # readings; the kernel's counters cost five times as much as the loop, and only their sums matter


class MachineProbe(Probe):
    name = "Measuring the machine"

    def __init__(self, stage: ProbeContext) -> None:
        super().__init__(stage)
        self._schedstat = Path(f"/proc/self/task/{threading.get_native_id()}/schedstat")
        self._started_ns = time.monotonic_ns()
        self._waited_before_ns = self._run_queue_wait_ns()
        self._stolen_before_ns = _stolen_ns()
        self._cores = resources.allowed_cores()
        self._busy_before_ns = self._busy_ns()
        self._loops_ns: list[int] = []
        self._every_ns = _EVERY_NS
        self._due_ns = self._started_ns + _EVERY_NS // 4
        self._record: Machine | None = None

    def tick(self) -> None:
        if time.monotonic_ns() >= self._due_ns:
            self._time_loop()
            if len(self._loops_ns) % _COUNTERS_EVERY == _LEAST_READINGS:
                self._update_record()

    def stop(self, failed: bool) -> None:
        self._time_loop()
        self._update_record()

    def store(self, state: State) -> None:
        state.machine = self._record

    def _time_loop(self) -> None:
        self._loops_ns.append(_reference_loop_ns())
        if len(self._loops_ns) >= _MOST_READINGS:  # they stay evenly spread over a run of any length
            del self._loops_ns[::2]
            self._every_ns *= 2
        self._due_ns = time.monotonic_ns() + self._every_ns

    def _update_record(self) -> None:
        self._record = Machine(
            observed_ns=time.monotonic_ns() - self._started_ns,
            run_queue_wait_ns=_rise(self._waited_before_ns, self._run_queue_wait_ns()),
            stolen_ns=_rise(self._stolen_before_ns, _stolen_ns()),
            reference_loop_ns=statistics.median_low(self._loops_ns) if len(self._loops_ns) >= _LEAST_READINGS else None,
            allowed_cores=len(self._cores),
            busy_ns=self._busy_ns() - self._busy_before_ns,
        )

    def _busy_ns(self) -> int:
        cores = psutil.cpu_times(percpu=True)
        return int(1e9 * sum(cores[i].user + cores[i].system for i in self._cores if i < len(cores)))

    def _run_queue_wait_ns(self) -> int | None:
        with signals.suppress(OSError):  # only Linux has it
            return int(self._schedstat.read_bytes().split()[1])
        return None


def _stolen_ns() -> int | None:
    stolen_s = getattr(psutil.cpu_times(), "steal", None)
    if stolen_s is None:
        return None
    return int(stolen_s * 1e9 / (psutil.cpu_count() or 1))


def _reference_loop_ns() -> int:
    """The best of three, since the first has cold caches. The loop runs in C, where no hook of the user's slows it."""
    readings_ns = []
    for _ in range(3):
        started_ns = time.thread_time_ns()
        sum(range(2000))
        readings_ns.append(time.thread_time_ns() - started_ns)
    return min(readings_ns)


def _rise(before: int | None, now: int | None) -> int | None:
    if before is None or now is None:
        return None
    return now - before
