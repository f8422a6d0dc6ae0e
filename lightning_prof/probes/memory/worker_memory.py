"""Measure the private memory of DataLoader workers, which grows by copy-on-write.

A forked worker shares its parent's pages until it writes to them, and Python writes a reference count to each object
that it reads. RSS stays the same meanwhile, so only Linux's `smaps_rollup` shows the growth.
"""

from __future__ import annotations

import re
import time
from pathlib import Path
from typing import NamedTuple

from msgspec.structs import replace

from lightning_prof import signals
from lightning_prof.probes.memory.retainers import RetainerProbe
from lightning_prof.probes.probe import Probe, ProbeContext
from lightning_prof.probes.system.usage import worker_pids
from lightning_prof.store.state import State, WorkerMemory

_SMAPS_FIELD = re.compile(rb"^(\w+): +(\d+) kB", re.MULTILINE)
_SHARE_OF_ELAPSED = 0.05
_MAX_INTERVAL_NS = 10_000_000_000
_MIN_INTERVAL_NS = 700_000_000
# A reading walks the workers' page tables, so readings have a CPU budget: a fixed amount plus a share of a core.
_INITIAL_BUDGET_NS = 300_000_000
_BUDGET_SHARE_OF_CORE = 0.003
_WARMUP_STEPS = 2  # the parent's first weight updates leave a lone worker with a private copy of the old ones
_SEARCH_THRESHOLD_BYTES = 32e6


class _Pages(NamedTuple):
    private_bytes: int
    inherited_bytes: int


class _Baseline(NamedTuple):
    pages: _Pages
    workers: int


class WorkerMemoryProbe(Probe):
    name = "Reading the workers' memory"

    def __init__(self, stage: ProbeContext) -> None:
        super().__init__(stage)
        self._record: WorkerMemory | None = None
        self._first_seen_step: dict[int, int] = {}  # by pid
        self._baselines: dict[int, _Baseline] = {}
        self._due_ns = 0
        self._spent_ns = 0

    def tick(self) -> None:
        now_ns = self.session.recorder.now_ns()
        is_affordable = self._spent_ns <= _INITIAL_BUDGET_NS + _BUDGET_SHARE_OF_CORE * now_ns
        if now_ns < self._due_ns or not is_affordable or not (pids := worker_pids()):
            return
        started_ns = time.thread_time_ns()
        self._add({pid: pages for pid in pids if (pages := _read_pages(pid)) is not None})
        self._spent_ns += time.thread_time_ns() - started_ns
        if self._baselines:  # else keep reading at each tick until there is a baseline
            self._due_ns = now_ns + round(min(max(now_ns * _SHARE_OF_ELAPSED, _MIN_INTERVAL_NS), _MAX_INTERVAL_NS))

    def store(self, state: State) -> None:
        state.worker_memory = self._record

    def _add(self, workers: dict[int, _Pages]) -> None:
        if not workers:
            return
        steps = self.session.steps_done
        self._first_seen_step = {pid: self._first_seen_step.get(pid, steps) for pid in workers}
        warmed_up = [pid for pid in workers if steps >= self._first_seen_step[pid] + _WARMUP_STEPS]
        self._baselines = {pid: self._baselines.get(pid) or _Baseline(workers[pid], len(workers)) for pid in warmed_up}
        # When other workers exit, what was shared with them alone becomes private without any copy.
        copied = {
            pid: _copied_bytes(baseline.pages, workers[pid])
            for pid, baseline in self._baselines.items()
            if len(workers) >= baseline.workers
        }
        before = self._record or WorkerMemory(0, 0, 0, 0, 0)
        private_bytes = max(before.private_bytes, sum(pages.private_bytes for pages in workers.values()))
        worst = max(copied, key=copied.__getitem__, default=None)
        if worst is None or copied[worst] <= before.copied_bytes:
            self._record = replace(before, workers=before.workers or len(workers), private_bytes=private_bytes)
            return
        self._record = WorkerMemory(
            len(workers), private_bytes, copied[worst], sum(copied.values()), workers[worst].inherited_bytes
        )
        if before.copied_bytes < _SEARCH_THRESHOLD_BYTES <= copied[worst]:
            self.stage.between_steps(self.stage.probe(RetainerProbe).search)


def _copied_bytes(baseline: _Pages, now: _Pages) -> int:
    """The bytes that went from inherited to private. An allocation or a free changes only one of the two counts."""
    return max(0, min(baseline.inherited_bytes - now.inherited_bytes, now.private_bytes - baseline.private_bytes))


def _read_pages(pid: int) -> _Pages | None:
    with signals.suppress(OSError, KeyError):  # the worker has exited, or this is not Linux
        kilobytes = {
            name: int(count) for name, count in _SMAPS_FIELD.findall(Path(f"/proc/{pid}/smaps_rollup").read_bytes())
        }
        private = max(0, kilobytes[b"Private_Dirty"] - kilobytes.get(b"Pss_Shmem", 0))  # without batches in transit
        return _Pages(1024 * private, 1024 * max(0, kilobytes[b"Anonymous"] - private))
    return None
