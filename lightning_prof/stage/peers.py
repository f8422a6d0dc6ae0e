"""The other ranks' parts, for rank 0's report. They come from the folder, so a dead rank blocks nothing."""

from __future__ import annotations

import functools
import time

from lightning_prof import native, signals
from lightning_prof.analysis.account import own_work_s
from lightning_prof.analysis.units import listed
from lightning_prof.stage.deadline import Deadline, run_within, shared_deadline
from lightning_prof.store.folder import Folder
from lightning_prof.store.format import TABLES
from lightning_prof.store.reader import FolderSource, read_left_sample, read_part
from lightning_prof.store.results import Result
from lightning_prof.store.run_data import RankData
from lightning_prof.store.state import CaptureEntry, State
from lightning_prof.store.table import Table

WAIT_S = 5.0
WAIT_AFTER_ERROR_S = 2.0
MOST_SAMPLED = 32
_THREADS = 32
_ENDED = ("finished", "failed", "interrupted")  # a rank that seems dead may only be silent


class _PeerSource(FolderSource):
    """Has only the samples that were fetched for it, and does not wait for a result beyond the deadline."""

    def __init__(self, run: Folder, state: State, samples: dict[str, Table], damage: set[str]) -> None:
        super().__init__(run, state)
        self.damage = damage
        self._samples = samples
        self._is_too_slow = False

    def ready_sample(self, table: str) -> Table:
        return self._samples.get(table, Table.of(table))

    def result(self, capture: CaptureEntry) -> Result | None:
        found: list[Result | None] = []
        read = super().result
        if not self._is_too_slow:
            with shared_deadline() as deadline:
                self._is_too_slow = not run_within(
                    deadline.until(0.9, least=0.02), [lambda: found.append(read(capture))]
                )
        if self._is_too_slow:
            self.damage.add(f"The file system did not give rank {capture.rank}'s captures in time.")
            return None
        return found[0]


class Peers:
    def __init__(self, folder: Folder, world_size: int) -> None:
        self._folder = folder
        self._ranks = range(1, world_size)
        self._parts: dict[int, RankData] = {}

    def wait(self, seconds: float) -> None:
        """Until all have ended."""
        end_s = time.monotonic() + seconds
        pause_s = 0.05
        while self._refresh(end_s - time.monotonic()) and self._unfinished() and time.monotonic() + pause_s < end_s:
            native.sleep(pause_s)
            pause_s = min(1.5 * pause_s, 0.5)

    def read(self, deadline: Deadline) -> tuple[list[RankData], list[str]]:
        """The parts, and notes on what they lack. It takes one request a rank, and three more for a few of them."""
        notes = []
        if not self._refresh(deadline.until(0.75, least=0.05)):
            notes.append("The file system did not give all ranks' parts in time.")
        parts = [self._parts[rank] for rank in self._ranks if rank in self._parts]
        samples: dict[int, dict[str, Table]] = {}
        fetches = [functools.partial(self._fetch_samples, part, samples) for part in _worth_sampling(parts)]
        run_within(deadline.until(0.85, least=0.05), fetches, _THREADS)
        samples = dict(samples)  # a fetch that is late must not change it any more
        if unsampled := [part.rank for part in parts if part.rank not in samples]:
            notes.append(
                f"Of rank {listed(unsampled)} this report has the totals and not the single steps. "
                "`lightning-prof report` reads them all."
            )
        return [self._with_samples(part, samples.get(part.rank)) for part in parts], notes

    def _unfinished(self) -> list[int]:
        return [rank for rank in self._ranks if rank not in self._parts or self._parts[rank].status not in _ENDED]

    def _refresh(self, seconds: float) -> bool:
        return run_within(seconds, [functools.partial(self._read, rank) for rank in self._unfinished()], _THREADS)

    def _read(self, rank: int) -> None:
        with signals.suppress(Exception):  # the report names each rank that is missing
            self._parts[rank] = read_part(self._folder, rank)

    def _fetch_samples(self, part: RankData, samples: dict[int, dict[str, Table]]) -> None:
        found = {}
        with signals.suppress(Exception):  # a note names each rank that has none
            for table in filter(part.state.rows.get, TABLES):
                left = read_left_sample(self._folder, part.rank, table) if part.status in _ENDED else None
                found[table] = part.sample(table)[0] if left is None else left
            part.forget_samples()
            samples[part.rank] = found

    def _with_samples(self, part: RankData, samples: dict[str, Table] | None) -> RankData:
        source = _PeerSource(self._folder, part.state, samples or {}, set(part.damage))
        return RankData(part.state, source, totals_only=samples is None)


def _worth_sampling(parts: list[RankData]) -> list[RankData]:
    """The slowest few, among which a straggler would be, and an even spread of the rest to hold it against."""
    if len(parts) <= MOST_SAMPLED:
        return parts
    ranked = sorted(parts, key=own_work_s, reverse=True)
    slowest = ranked[: MOST_SAMPLED // 4]
    rest = ranked[len(slowest) :]
    count = MOST_SAMPLED - len(slowest)
    return slowest + [rest[index * len(rest) // count] for index in range(count)]
