"""Sample the CPU time and memory of the process and of its DataLoader workers."""

from __future__ import annotations

import contextlib
import multiprocessing.process
import os
import sys
import threading
import time
from collections.abc import Callable
from pathlib import Path

import psutil

from lightning_prof.recording.session import Session
from lightning_prof.store.format import UNMEASURED

# Often at first, so that a short run has a trend, and then seldom, so that a week has 60,000 rows.
_FASTEST_S, _SLOWEST_S, _SHARE_OF_ELAPSED = 0.2, 10.0, 0.05
_CGROUP = Path("/sys/fs/cgroup")


class SystemSampler:
    def __init__(self, session: Session) -> None:
        self._session = session
        self._process = psutil.Process()
        self._thread_clock = time.pthread_getcpuclockid(threading.get_ident()) if sys.platform == "linux" else None
        self._workers_cpu_s: dict[int, float] = {}
        self._ended_workers_cpu_s = 0.0
        self._limit_bytes = _cgroup_number("memory.max", "memory/memory.limit_in_bytes")
        self._taken = self._machine_free_bytes = 0
        self._due_ns = 0
        self.rss_bytes = 0
        self.read_gpu: Callable[[], tuple[int, int, int]] = lambda: (UNMEASURED,) * 3

    def sample_if_due(self, on_memory: Callable[[int], None]) -> None:
        if self._session.recorder.now_ns() >= self._due_ns:
            self.sample()
            on_memory(self.rss_bytes)

    def sample(self) -> None:
        now_ns = self._session.recorder.now_ns()
        self._due_ns = now_ns + int(min(max(now_ns * _SHARE_OF_ELAPSED, _FASTEST_S * 1e9), _SLOWEST_S * 1e9))
        self.rss_bytes = self._process.memory_info().rss
        workers_cpu_s, workers_rss_bytes = self._workers()
        if self._taken % 10 == 0:  # by far the dearest reading, and only a forecast needs it
            self._machine_free_bytes = psutil.virtual_memory().available
        available_bytes = self._machine_free_bytes
        if self._limit_bytes is not None:
            available_bytes = max(0, min(available_bytes, self._limit_bytes - self.rss_bytes))
        self._session.add_row(
            "system",
            self._taken,
            now_ns,
            sum(loop.count for loop in self._session.loops.values()),
            time.process_time_ns(),
            UNMEASURED if self._thread_clock is None else time.clock_gettime_ns(self._thread_clock),
            int(workers_cpu_s * 1e9),
            self.rss_bytes,
            workers_rss_bytes,
            available_bytes,
            *self.read_gpu(),
        )
        self._taken += 1

    def _workers(self) -> tuple[float, int]:
        cpu_s, rss_bytes = {}, 0
        for pid in worker_pids():
            with contextlib.suppress(psutil.Error):
                worker = psutil.Process(pid)
                cpu_s[pid] = sum(worker.cpu_times()[:2])
                rss_bytes += worker.memory_info().rss
        self._ended_workers_cpu_s += sum(s for pid, s in self._workers_cpu_s.items() if pid not in cpu_s)
        self._workers_cpu_s = cpu_s
        return self._ended_workers_cpu_s + sum(cpu_s.values()), rss_bytes


def worker_pids() -> list[int]:
    # psutil's children() reads all of /proc and counts other ranks; active_children() reaps, behind its owner's back.
    children = list(multiprocessing.process._children)  # type: ignore[attr-defined]
    return [popen.pid for child in children if (popen := getattr(child, "_popen", None))]


def usable_cores() -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    quota_us = _cgroup_number("cpu.max", "cpu/cpu.cfs_quota_us")
    period_us = _cgroup_number("cpu.max", "cpu/cpu.cfs_period_us", field=-1)
    return max(1, min(cores, round(quota_us / period_us))) if quota_us and period_us else cores


def _cgroup_number(*names: str, field: int = 0) -> int | None:
    """A container's limit, from cgroup v2 or v1; None if it has none."""
    for name in names:
        with contextlib.suppress(OSError, IndexError):
            text = (_CGROUP / name).read_text().split()[field]
            return int(text) if text.isdigit() else None
    return None
