"""Keep the run folder at most 5 s behind, without ever making training wait for the file system."""

from __future__ import annotations

import collections
import threading
from collections.abc import Callable

from lightning_prof.recording.background import Background
from lightning_prof.recording.session import Session
from lightning_prof.store.folder import Folder
from lightning_prof.store.run import Record
from lightning_prof.store.writer import PartWriter

SAVE_EVERY_S = 3.5
PATIENCE_S = 10.0  # at the end of a stage, for a file system that makes no progress
_MAX_WAITING_JOBS = 64


class Saver:
    """Owns the thread that does all I/O. It also runs without a folder, for the chores that only read."""

    def __init__(self, session: Session, folder: Folder | None, manifest: Callable[[], Record]) -> None:
        self.folder = folder
        self.thread = Background("files", session.faults)
        self._session, self._manifest = session, manifest
        self._writer = None if folder is None else PartWriter(folder, session.rank)
        self._jobs: collections.deque[Callable[[], object]] = collections.deque()
        self._done = 0
        self._submitting = threading.Lock()
        self.thread.every(SAVE_EVERY_S, "Saving", self._write, also_at_stop=True)

    def save(self) -> None:
        """Queue the session as it stands."""
        with self._session.faults.guard("Saving"), self._submitting:
            state, tables = self._session.take_unsaved()
            if self._writer is not None:
                self._writer.submit(self._manifest(), state, tables)
        self.thread.wake()

    def later(self, job: Callable[[], object]) -> bool:
        """Queue other writing, which is done before the next state is written. False if too much is waiting."""
        if len(self._jobs) >= _MAX_WAITING_JOBS:
            self._cannot_write("the file system does not keep up, so some files are dropped")
            return False
        self._jobs.append(job)
        return True

    def close(self) -> bool:
        """Wait for the last writes as long as they make progress. Whether they ended."""
        done = -1
        while done != self._done:
            done = self._done
            if self.thread.stop(PATIENCE_S):
                return True
        self._cannot_write(f"the file system has not answered for {PATIENCE_S:.0f} s")
        return False

    def _write(self) -> None:
        while self._jobs:
            self._attempt(self._jobs.popleft())
        if self._writer is not None:
            self._attempt(self._writer.flush)

    def _attempt(self, job: Callable[[], object]) -> None:
        try:
            job()
        except Exception as error:  # object stores raise their own kinds
            self._cannot_write(f"{type(error).__name__}: {error}")
        self._done += 1

    def _cannot_write(self, cause: str) -> None:
        where = self.folder or "the profiler's files"
        self._session.faults.warn(f"Cannot write {where} ({cause}). Training goes on, and summary() works.", "writing")
