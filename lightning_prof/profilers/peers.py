"""The other ranks' parts, for rank 0's report. They come from the folder, so a dead rank blocks nothing."""

from __future__ import annotations

import threading
import time

from lightning_prof.store.folder import Folder
from lightning_prof.store.format import RunError
from lightning_prof.store.reader import read_part
from lightning_prof.store.run import Part

WAIT_S, WAIT_AFTER_ERROR_S = 5.0, 2.0
_READ_S = 20.0


class Peers:
    def __init__(self, folder: Folder | None, rank: int, world_size: int) -> None:
        self._folder = folder
        self._ranks = [] if folder is None else [other for other in range(world_size) if other != rank]
        self._parts: dict[int, Part] = {}
        self._reader: threading.Thread | None = None

    def wait(self, patient: bool) -> None:
        deadline = time.monotonic() + (WAIT_S if patient else WAIT_AFTER_ERROR_S)
        self.read()
        while self._unfinished() and time.monotonic() < deadline:
            time.sleep(0.1)
            self.read()

    def read(self) -> tuple[list[Part], list[str]]:
        if self._unfinished() and not (self._reader and self._reader.is_alive()):
            self._reader = threading.Thread(target=self._read, name="lightning_prof ranks", daemon=True)
            self._reader.start()
            self._reader.join(_READ_S)
        blocked = self._reader is not None and self._reader.is_alive()
        notes = [f"The file system did not give all ranks' parts within {_READ_S:.0f} s."] if blocked else []
        return [self._parts[rank] for rank in self._ranks if rank in self._parts], notes

    def _unfinished(self) -> list[int]:
        return [rank for rank in self._ranks if rank not in self._parts or self._parts[rank].status == "running"]

    def _read(self) -> None:
        assert self._folder is not None
        for rank in self._unfinished():
            try:
                self._parts[rank] = read_part(self._folder, rank)
            except RunError:
                continue  # the report names each rank that is missing
