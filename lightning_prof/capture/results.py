"""Finished captures: their list, their results, and getting their files into the run folder."""

from __future__ import annotations

import shutil
from collections.abc import Sequence
from pathlib import Path

from lightning_prof.recording.saving import Saver
from lightning_prof.recording.session import Session
from lightning_prof.store.folder import Folder
from lightning_prof.store.format import FORMAT, RESULT, dump_json, part_name
from lightning_prof.store.run import Record

MAX_LISTED = 1000
MAX_IN_MEMORY = 12

Export = tuple[Path, Folder, str]  # a local file, and the folder and name of a copy outside the run


class Results:
    def __init__(self, session: Session, saver: Saver) -> None:
        self._session, self._saver = session, saver
        self._listed: list[Record] = []
        self._in_memory: dict[str, Record] = {}
        self._count = 0
        session.sections["captures"] = self._listed.copy

    def add(
        self, entry: Record, result: Record, files: Path, main: str | None, exports: Sequence[Export] = ()
    ) -> Record:
        """List a capture, and take over the temporary folder with its files."""
        folder = f"{part_name(self._session.rank)}/captures/{self._count:03d}-{entry['tool']}-{entry['loop']}"
        self._count += 1
        (files / RESULT).write_bytes(dump_json({"format": FORMAT, **result}))
        path = None if self._saver.folder is None else f"{folder}/{main or RESULT}"
        entry = {**entry, "rank": self._session.rank, "path": path, "folder": folder}
        if not self._saver.later(lambda: self._store(files, folder, exports)):
            shutil.rmtree(files, ignore_errors=True)
        self._in_memory[folder] = result
        self._listed.append(entry)
        if len(self._in_memory) > MAX_IN_MEMORY:
            del self._in_memory[list(self._in_memory)[1]]
        if len(self._listed) > MAX_LISTED:
            del self._listed[1]
            self._session.faults.note(f"Only the first and the latest of over {MAX_LISTED:,} captures are listed.")
        return entry

    def read(self, entry: Record) -> Record | None:
        return self._in_memory.get(entry["folder"])

    def _store(self, files: Path, folder: str, exports: Sequence[Export]) -> None:
        try:
            for file, target, name in exports:
                target.copy_in(str(file), name)
            if self._saver.folder is not None:
                for file in sorted(filter(Path.is_file, files.rglob("*"))):
                    self._saver.folder.copy_in(str(file), f"{folder}/{file.relative_to(files).as_posix()}")
        finally:
            shutil.rmtree(files, ignore_errors=True)
