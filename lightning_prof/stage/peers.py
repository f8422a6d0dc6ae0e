"""Read the other ranks' data for rank 0's report. It comes from the run folder, so a dead rank blocks nothing."""

from __future__ import annotations

import functools
import time

from lightning_prof import native, signals
from lightning_prof.analysis.account import own_work_s
from lightning_prof.analysis.units import listed
from lightning_prof.stage.deadline import Deadline, run_within, shared_deadline
from lightning_prof.store.folder import Folder
from lightning_prof.store.format import TABLES
from lightning_prof.store.reader import FolderSource, read_final_sample, read_rank_data
from lightning_prof.store.results import Result
from lightning_prof.store.run_data import RankData
from lightning_prof.store.state import CaptureEntry, State
from lightning_prof.store.table import Table

WAIT_S = 5.0
WAIT_AFTER_ERROR_S = 2.0
MAX_SAMPLED_RANKS = 32
_THREADS = 32
_ENDED = ("finished", "failed", "interrupted")  # a rank that seems dead may only be silent


class _PeerSource(FolderSource):
    """Another rank's data: only its prefetched samples, and the capture results that arrive before the deadline."""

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
                    deadline.until(0.9, min_share=0.02), [lambda: found.append(read(capture))]
                )
        if self._is_too_slow:
            self.damage.add(f"The file system did not give rank {capture.rank}'s captures in time.")
            return None
        return found[0]


class Peers:
    def __init__(self, folder: Folder, world_size: int) -> None:
        self._folder = folder
        self._ranks = range(1, world_size)
        self._data_by_rank: dict[int, RankData] = {}

    def wait(self, seconds: float) -> None:
        """Wait until all other ranks have ended, for at most `seconds`."""
        end_s = time.monotonic() + seconds
        pause_s = 0.05
        while self._refresh(end_s - time.monotonic()) and self._unfinished() and time.monotonic() + pause_s < end_s:
            native.sleep(pause_s)
            pause_s = min(1.5 * pause_s, 0.5)

    def read(self, deadline: Deadline) -> tuple[list[RankData], list[str]]:
        """The other ranks' data, and notes on what is missing. Takes one request a rank, and three more if sampled."""
        notes = []
        if not self._refresh(deadline.until(0.75, min_share=0.05)):
            notes.append("The file system did not give all ranks' parts in time.")
        all_ranks = [self._data_by_rank[rank] for rank in self._ranks if rank in self._data_by_rank]
        samples: dict[int, dict[str, Table]] = {}
        fetches = [
            functools.partial(self._fetch_samples, rank_data, samples) for rank_data in _ranks_to_sample(all_ranks)
        ]
        run_within(deadline.until(0.85, min_share=0.05), fetches, _THREADS)
        samples = dict(samples)  # a fetch that is late must not change it any more
        if unsampled := [rank_data.rank for rank_data in all_ranks if rank_data.rank not in samples]:
            notes.append(
                f"Of rank {listed(unsampled)} this report has the totals and not the single steps. "
                "`lightning-prof report` reads them all."
            )
        return [self._with_samples(rank_data, samples.get(rank_data.rank)) for rank_data in all_ranks], notes

    def _unfinished(self) -> list[int]:
        return [
            rank
            for rank in self._ranks
            if rank not in self._data_by_rank or self._data_by_rank[rank].status not in _ENDED
        ]

    def _refresh(self, seconds: float) -> bool:
        return run_within(seconds, [functools.partial(self._read, rank) for rank in self._unfinished()], _THREADS)

    def _read(self, rank: int) -> None:
        with signals.suppress(Exception):  # the report names each rank that is missing
            self._data_by_rank[rank] = read_rank_data(self._folder, rank)

    def _fetch_samples(self, rank_data: RankData, samples: dict[int, dict[str, Table]]) -> None:
        found = {}
        with signals.suppress(Exception):  # a note names each rank that has none
            for table in filter(rank_data.state.rows.get, TABLES):
                final_sample = (
                    read_final_sample(self._folder, rank_data.rank, table) if rank_data.status in _ENDED else None
                )
                found[table] = rank_data.sample(table)[0] if final_sample is None else final_sample
            rank_data.forget_samples()
            samples[rank_data.rank] = found

    def _with_samples(self, rank_data: RankData, samples: dict[str, Table] | None) -> RankData:
        source = _PeerSource(self._folder, rank_data.state, samples or {}, set(rank_data.damage))
        return RankData(rank_data.state, source, totals_only=samples is None)


def _ranks_to_sample(all_ranks: list[RankData]) -> list[RankData]:
    """The ranks whose steps to fetch: the slowest few, to find a straggler, and an even spread as a baseline."""
    if len(all_ranks) <= MAX_SAMPLED_RANKS:
        return all_ranks
    ranked = sorted(all_ranks, key=own_work_s, reverse=True)
    slowest = ranked[: MAX_SAMPLED_RANKS // 4]
    rest = ranked[len(slowest) :]
    count = MAX_SAMPLED_RANKS - len(slowest)
    return slowest + [rest[index * len(rest) // count] for index in range(count)]
