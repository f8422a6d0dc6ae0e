"""The memory that DataLoader workers have to themselves.

A forked worker shares its parent's pages until it writes to them, and Python writes to each object that it reads: to
count the reference. Resident memory stays the same meanwhile, so only Linux's finer figures show it.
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

_FIGURE = re.compile(rb"^(\w+): +(\d+) kB", re.MULTILINE)
_SHARE_OF_ELAPSED = 0.05
_LONGEST_INTERVAL_NS = 10_000_000_000
_SHORTEST_INTERVAL_NS = 700_000_000
# A reading walks the workers' page tables, so all together may take only so long, and then this share of a core.
_FREE_NS = 300_000_000
_SHARE_OF_A_CORE = 0.003
_SETTLED_AFTER_STEPS = 2  # in those the parent writes its weights, which leaves a lone worker with the old ones
_WORTH_A_SEARCH_BYTES = 32e6


class _Pages(NamedTuple):
    private_bytes: int
    inherited_bytes: int


class _First(NamedTuple):
    pages: _Pages
    workers: int


class WorkerMemoryProbe(Probe):
    name = "Reading the workers' memory"

    def __init__(self, stage: ProbeContext) -> None:
        super().__init__(stage)
        self._record: WorkerMemory | None = None
        self._first_seen_at: dict[int, int] = {}  # the step, by process
        self._first: dict[int, _First] = {}
        self._due_ns = 0
        self._spent_ns = 0

    def tick(self) -> None:
        now_ns = self.session.recorder.now_ns()
        is_affordable = self._spent_ns <= _FREE_NS + _SHARE_OF_A_CORE * now_ns
        if now_ns < self._due_ns or not is_affordable or not (pids := worker_pids()):
            return
        started_ns = time.thread_time_ns()
        self._add({pid: pages for pid in pids if (pages := _pages(pid)) is not None})
        self._spent_ns += time.thread_time_ns() - started_ns
        if self._first:  # else the reading that later ones are held against is still to come
            self._due_ns = now_ns + round(
                min(max(now_ns * _SHARE_OF_ELAPSED, _SHORTEST_INTERVAL_NS), _LONGEST_INTERVAL_NS)
            )

    def store(self, state: State) -> None:
        state.worker_memory = self._record

    def _add(self, workers: dict[int, _Pages]) -> None:
        if not workers:
            return
        steps = self.session.steps_done
        self._first_seen_at = {pid: self._first_seen_at.get(pid, steps) for pid in workers}
        settled = [pid for pid in workers if steps >= self._first_seen_at[pid] + _SETTLED_AFTER_STEPS]
        self._first = {pid: self._first.get(pid) or _First(workers[pid], len(workers)) for pid in settled}
        # When others end, what was shared with them alone becomes private without any copy.
        copied = {
            pid: _copied(first.pages, workers[pid])
            for pid, first in self._first.items()
            if len(workers) >= first.workers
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
        if before.copied_bytes < _WORTH_A_SEARCH_BYTES <= copied[worst]:
            self.stage.between_steps(self.stage.probe(RetainerProbe).search)


def _copied(first: _Pages, now: _Pages) -> int:
    """What has turned from inherited into private. New memory is only the second, and freed memory only the first."""
    return max(0, min(first.inherited_bytes - now.inherited_bytes, now.private_bytes - first.private_bytes))


def _pages(pid: int) -> _Pages | None:
    with signals.suppress(OSError, KeyError):  # it has ended, or this is no Linux
        kilobytes = {
            name: int(count) for name, count in _FIGURE.findall(Path(f"/proc/{pid}/smaps_rollup").read_bytes())
        }
        private = max(0, kilobytes[b"Private_Dirty"] - kilobytes.get(b"Pss_Shmem", 0))  # without batches on their way
        return _Pages(1024 * private, 1024 * max(0, kilobytes[b"Anonymous"] - private))
    return None
