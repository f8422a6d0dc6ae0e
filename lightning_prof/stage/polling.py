"""Poll for capture requests in a running job's folder, and for changes to its capture files."""

from __future__ import annotations

import functools

from lightning_prof.capture import config_watcher
from lightning_prof.capture.config import ConfigFile
from lightning_prof.capture.requests import Requests
from lightning_prof.capture.scheduler import Scheduler
from lightning_prof.recording.session import Session
from lightning_prof.stage import agreement
from lightning_prof.stage.background import Background
from lightning_prof.stage.deadline import run_within
from lightning_prof.stage.saving import Saver
from lightning_prof.store import pace
from lightning_prof.store.folder import Folder

_FIRST_READ_S = 5.0


class Poller:
    """Polls on its own thread, since a capture file may be on a file system that blocks when the run's does not."""

    def __init__(self, session: Session, scheduler: Scheduler, saver: Saver, world_size: int) -> None:
        self._session = session
        self._scheduler = scheduler
        self._saver = saver
        self._world_size = world_size
        self._thread = Background("polling", session.faults)
        self._followed: set[str] = set()
        if saver.folder is not None:
            self._requests = Requests(session, scheduler, saver.folder, saver.save_soon)
            self._reading_requests = self._thread.every(self._requests_every_s(), Requests.name, self._read_requests)

    def start(self) -> None:
        self._thread.start()

    def stop(self) -> None:
        self._thread.stop()

    def wait(self, timeout_s: float) -> None:
        self._thread.wait(timeout_s)

    def follow(self, file: ConfigFile) -> None:
        """Watch a capture file. Raises Unavailable for a tool that cannot run here, unless the job is under way."""
        if file.path in self._followed:
            return
        self._followed.add(file.path)
        watcher = config_watcher.ConfigWatcher(file, self._scheduler, self._session.faults, self._world_size)
        run_within(_FIRST_READ_S, [watcher.catch_up])
        watcher.begin(functools.partial(self._agree, "stops"))
        every_s = pace.poll_every_s(self._world_size, not Folder.at(file.path).is_local, config_watcher.POLL_S)
        self._thread.every(every_s, "Reading the capture file", watcher.poll)

    def _agree(self, topic: str, offer: bytes) -> bytes:
        return agreement.agree(self._session.rank, topic, offer) if agreement.has_store() else offer

    def _requests_every_s(self) -> float:
        return pace.poll_every_s(self._world_size, self._saver.on_object_store)

    def _read_requests(self) -> None:
        self._reading_requests.every_s = self._requests_every_s()  # a mounted bucket is detected only by writing
        self._requests.poll(self._saver.on_object_store)
