"""Write one rank's part of a run folder.

`submit` only queues, and may be called from any thread. `flush` does the I/O, and may block or raise.
"""

from __future__ import annotations

import collections
import os
import threading
from collections.abc import Iterable

from lightning_prof.store import arrow
from lightning_prof.store.folder import Folder
from lightning_prof.store.format import MANIFEST, STATE, dump_json, part_name
from lightning_prof.store.run import Record
from lightning_prof.store.segments import SegmentWriter
from lightning_prof.store.table import Table

# While the file system blocks or refuses, rows wait in memory up to this size; then the oldest go.
BACKLOG_BYTES = 8 << 20


class PartWriter:
    def __init__(self, run: Folder, rank: int) -> None:
        self.run, self._rank = run, rank
        self._folder = run / part_name(rank)
        self._lock = threading.Lock()
        self._backlog: collections.deque[tuple[str, bytes]] = collections.deque()
        self._latest: tuple[Record, Record] | None = None
        self._written_manifest: Record | None = None
        self._segments: dict[str, SegmentWriter] = {}

    def submit(self, manifest: Record, state: Record, tables: Iterable[Table]) -> None:
        messages = [(table.name, arrow.encode(table)) for table in tables if len(table)]
        with self._lock:
            self._latest = (manifest, state)
            self._backlog.extend(messages)
            excess = sum(len(message) for _, message in self._backlog) - BACKLOG_BYTES
            while excess > 0:  # the reader notices the gap, since the state counts the rows
                excess -= len(self._backlog.popleft()[1])

    def flush(self) -> None:
        with self._lock:
            latest, self._latest = self._latest, None
            waiting, self._backlog = self._backlog, collections.deque()
        if latest is None:
            return
        try:
            self._write(*latest, waiting)
        except BaseException:
            self._written_manifest = None  # the folder may be gone: the next try starts from nothing
            with self._lock:
                self._backlog = waiting + self._backlog
            raise

    def _write(self, manifest: Record, state: Record, waiting: collections.deque[tuple[str, bytes]]) -> None:
        if self._written_manifest is None or (self.run.is_local and not os.path.isdir(self._folder.path)):
            self._written_manifest = None
            self._folder.make()
        # Every node needs a manifest, in case the nodes share no disk. Where they do, rank 0's stands.
        if manifest != self._written_manifest and (self._rank == 0 or MANIFEST not in self.run.entries()):
            self.run.write(MANIFEST, dump_json(manifest))
        self._written_manifest = manifest
        for name in dict.fromkeys(name for name, _ in waiting):
            if name not in self._segments:
                self._segments[name] = SegmentWriter(self._folder, name)
            mine = [entry for entry in waiting if entry[0] == name]
            self._segments[name].write(b"".join(message for _, message in mine))
            for entry in mine:
                waiting.remove(entry)
        self._folder.write(STATE, dump_json(state))  # last, so that the rows it counts are there
        for segments in self._segments.values():
            segments.compact()
