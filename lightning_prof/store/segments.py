"""The files of one table: appended to on a local disk, written whole and merged as they go elsewhere."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator

from lightning_prof.store import arrow
from lightning_prof.store.folder import Folder
from lightning_prof.store.table import Table

# Two rounds of merging 32 leave a file for each 1,024 flushes: about 170 in a week.
_FAN_IN = 32
_ROUNDS = 2
_READ_TRIES = 3


class SegmentWriter:
    def __init__(self, folder: Folder, table: str) -> None:
        self._folder, self._table = folder, table
        self._header = arrow.header(table)
        self._flushes = 0
        self._file: tuple[str, int] | None = None  # what is being appended to, and its size
        self._levels: list[list[tuple[int, int]]] = [[] for _ in range(_ROUNDS + 1)]

    def write(self, messages: bytes) -> None:
        self._flushes += 1
        if self._folder.is_local:
            self._append(messages)
        else:
            self._folder.write(self._name(self._flushes, self._flushes), self._header + messages)
            self._levels[0].append((self._flushes, self._flushes))

    def _append(self, messages: bytes) -> None:
        # After a failed write, or if someone removed the file, go on in a new one: a torn tail ends a stream.
        current, self._file = self._file, None
        if current is None or not os.path.exists(current[0]) or os.path.getsize(current[0]) != current[1]:
            current, messages = (self._folder.join(self._name(self._flushes)), 0), self._header + messages
        with open(current[0], "ab", buffering=0) as file:
            if file.write(messages) != len(messages):
                file.truncate(current[1])
                raise OSError(f"{current[0]} took only a part of what was written; the disk may be full")
        self._file = (current[0], current[1] + len(messages))

    def compact(self) -> None:
        for level, spans in enumerate(self._levels[:_ROUNDS]):
            if len(spans) < _FAN_IN:
                continue
            merged, names = (spans[0][0], spans[-1][1]), [self._name(*span) for span in spans]
            spans.clear()  # if this fails, the small files stay and remain valid
            bodies = [self._folder.read(name)[len(self._header) :] for name in names]
            self._folder.write(self._name(*merged), b"".join([self._header, *bodies]))
            self._levels[level + 1].append(merged)
            for name in names:
                self._folder.fs.rm_file(self._folder.join(name))

    def _name(self, *flushes: int) -> str:
        return "-".join([self._table, *(f"{flush:08d}" for flush in flushes)]) + ".arrows"


def read_table(folder: Folder, table: str, notes: set[str]) -> Iterator[Table]:
    """A table's intact rows, in order. What had to be dropped is added to `notes`."""
    done = 0
    for _ in range(_READ_TRIES):
        try:
            for last, name in _files(folder, table, after=done):
                messages, left = arrow.intact_messages(folder.read(name))
                if left:
                    notes.add(f"The last {left:,} bytes of {folder.name}/{name} are torn or damaged, and were dropped.")
                yield from arrow.decode(table, messages)
                done = last
            return
        except FileNotFoundError:
            continue  # a running job merged its files after we listed them


def _files(folder: Folder, table: str, after: int) -> Iterator[tuple[int, str]]:
    """Files in order, without those that a merged one already covers."""
    matches = (re.fullmatch(rf"{table}-(\d+)(?:-(\d+))?\.arrows", name) for name in folder.entries())
    spans = sorted((int(match[1]), -int(match[2] or match[1]), match[0]) for match in matches if match)
    for _, negated_last, name in spans:
        if -negated_last > after:
            after = -negated_last
            yield after, name
