"""Build this process's `RankData` from memory, so that a report needs no disk."""

from __future__ import annotations

import platform
import sys
from collections.abc import Iterable

from lightning_prof.capture.results import Results
from lightning_prof.recording.session import Session
from lightning_prof.store.folder import Folder
from lightning_prof.store.reader import FolderSource
from lightning_prof.store.results import Result
from lightning_prof.store.run_data import RankData
from lightning_prof.store.state import CaptureEntry, State
from lightning_prof.store.table import Table

_VERSIONED = ("lightning_prof", "torch", "pytorch_lightning", "lightning", "torch_xla")


class _MemorySource:
    """Serves rank data from memory. Only all rows of a long table, or older captures, are read from disk."""

    def __init__(self, state: State, samples: dict[str, Table], results: Results | None, run: Folder | None) -> None:
        self.damage: set[str] = set()
        self._row_counts = state.rows
        self._samples = samples
        self._results = results
        self._stored = None if run is None else FolderSource(run, state)

    def rows(self, table: str) -> Iterable[Table]:
        if self._stored is not None and len(self._samples[table]) < self._row_counts[table]:
            return self._stored.rows(table)
        return [self._samples[table]]

    def ready_sample(self, table: str) -> Table:
        return self._samples[table]

    def result(self, capture: CaptureEntry) -> Result | None:
        found = None if self._results is None else self._results.read(capture)
        return found if found is not None or self._stored is None else self._stored.result(capture)


def rank_data_of(session: Session, results: Results | None = None, run: Folder | None = None) -> RankData:
    state, samples = session.snapshot()
    return RankData(state, _MemorySource(state, samples, results, run))


def versions() -> dict[str, str]:
    """The versions of Python and of the relevant packages that the job has imported."""
    found = {name: getattr(sys.modules.get(name), "__version__", None) for name in _VERSIONED}
    return {"python": platform.python_version(), **{name: str(version) for name, version in found.items() if version}}
