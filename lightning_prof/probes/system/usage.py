"""Sample the CPU time and memory of the process and of its DataLoader workers."""

from __future__ import annotations

import contextlib
import multiprocessing.process
import sys
import time

import psutil

from lightning_prof import native, resources
from lightning_prof.probes.cuda.probe import CudaProbe
from lightning_prof.probes.memory.headroom import MemoryLimitProbe
from lightning_prof.probes.probe import Probe, ProbeContext
from lightning_prof.store.format import UNMEASURED

# The interval grows with the elapsed time, so that a short run shows a trend and a week has only 60,000 rows.
_MIN_INTERVAL_NS = 200_000_000
_MAX_INTERVAL_NS = 10_000_000_000
_SHARE_OF_ELAPSED = 0.05


class SystemProbe(Probe):
    """Writes samples of CPU time, memory and GPU gauges to the `system` table."""

    name = "Sampling CPU and memory"

    def __init__(self, stage: ProbeContext) -> None:
        super().__init__(stage)
        self.rss_bytes = 0  # at the latest sample
        self._read_rss_bytes = resources.resident_gauge()
        self._thread_clock = time.pthread_getcpuclockid(native.get_ident()) if sys.platform == "linux" else None
        self._workers_cpu_s: dict[int, float] = {}
        self._ended_workers_cpu_s = 0.0
        self._sample_count = 0
        self._due_ns = 0
        self._paused_at_ns: tuple[int, int] | None = None
        self._skipped_ns = (0, 0)

    def tick(self) -> None:
        if self.session.recorder.now_ns() >= self._due_ns:
            self.sample()

    def stop(self, failed: bool) -> None:
        self.sample()

    def pause(self) -> None:
        self._paused_at_ns = self._cpu_ns()

    def resume(self) -> None:
        self._skipped_ns = (0, 0)
        paused_at_ns, self._paused_at_ns = self._paused_at_ns or (0, 0), None
        process_ns, thread_ns = self._cpu_ns()
        self._skipped_ns = (process_ns - paused_at_ns[0], thread_ns - paused_at_ns[1])

    def _cpu_ns(self) -> tuple[int, int]:
        """The CPU time of the process and of the training thread, excluding time while the stage was paused."""
        thread_ns = UNMEASURED if self._thread_clock is None else time.clock_gettime_ns(self._thread_clock)
        return self._paused_at_ns or (time.process_time_ns() - self._skipped_ns[0], thread_ns - self._skipped_ns[1])

    def sample(self) -> None:
        now_ns = self.session.recorder.now_ns()
        self._due_ns = now_ns + int(min(max(now_ns * _SHARE_OF_ELAPSED, _MIN_INTERVAL_NS), _MAX_INTERVAL_NS))
        self.rss_bytes = self._read_rss_bytes()
        workers_cpu_s, workers_rss_bytes = self._worker_usage()
        self.session.rows.add(
            "system",
            self._sample_count,
            now_ns,
            self.session.steps_done,
            *self._cpu_ns(),
            int(workers_cpu_s * 1e9),
            self.rss_bytes,
            workers_rss_bytes,
            self.stage.probe(MemoryLimitProbe).free_bytes,
            *self.stage.probe(CudaProbe).read_gauges(),
        )
        self._sample_count += 1

    def _worker_usage(self) -> tuple[float, int]:
        """The CPU seconds of all workers so far, and the resident bytes of those that are alive."""
        cpu_s = {}
        rss_bytes = 0
        for pid in worker_pids():
            with contextlib.suppress(psutil.Error):
                worker = psutil.Process(pid)
                cpu_s[pid] = sum(worker.cpu_times()[:2])
                rss_bytes += worker.memory_info().rss
        self._ended_workers_cpu_s += sum(seconds for pid, seconds in self._workers_cpu_s.items() if pid not in cpu_s)
        self._workers_cpu_s = cpu_s
        return self._ended_workers_cpu_s + sum(cpu_s.values()), rss_bytes


def worker_pids() -> list[int]:
    # psutil's children() reads all of /proc and includes other ranks. active_children() would reap the workers.
    children = list(multiprocessing.process._children)  # type: ignore[attr-defined]
    return [popen.pid for child in children if (popen := getattr(child, "_popen", None))]
