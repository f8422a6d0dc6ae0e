"""List finished captures, keep their results, and copy their files into the run folder."""

from __future__ import annotations

import functools
import shutil
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Protocol

from msgspec.structs import replace

from lightning_prof import native, signals
from lightning_prof.capture.tools.tool import Output
from lightning_prof.capture.window import Export, Window
from lightning_prof.faults import describe
from lightning_prof.probes.lines.hiding import hidden_thread
from lightning_prof.recording.session import Session
from lightning_prof.store import json_files
from lightning_prof.store.folder import Folder
from lightning_prof.store.format import RESULT, rank_folder_name
from lightning_prof.store.results import ModuleTotals, Result, TraceResult, add_modules, first_and_latest
from lightning_prof.store.state import CaptureEntry, State

MAX_LISTED = 1000


class Storage(Protocol):
    """Writes files on background threads. Each of its two queues rejects a job, with a warning, when it is full."""

    folder: Folder | None

    def save_soon(self) -> None: ...

    def before_next_state(self, job: Callable[[], object]) -> bool: ...

    def upload(self, job: Callable[[], object], files: Path) -> bool:
        """Queue a job that may be slow. The user is pointed to `files` if the stage cannot wait for it."""


class Results:
    name = "Listing captures"

    def __init__(self, session: Session, storage: Storage) -> None:
        self._session = session
        self._storage = storage
        self._listed: list[CaptureEntry] = []
        self._in_memory: dict[str, Result] = {}  # by folder
        self._modules: dict[str, list[ModuleTotals]] = {}  # by loop
        self._count = 0
        self._reader_thread: native.Thread | None = None
        session.contributors.append(self)

    def store(self, state: State) -> None:
        state.captures = self._listed

    def read(self, entry: CaptureEntry) -> Result | None:
        return self._in_memory.get(entry.folder)

    def add(
        self, entry: CaptureEntry, output: Output, window: Window | None = None, exports: Sequence[Export] = ()
    ) -> None:
        """List a capture, and take ownership of its temporary folder. A trace is parsed on a background thread."""
        self.wait()
        take = functools.partial(self._store_or_fail, entry, output, window, exports)
        if not callable(output.result):
            return take()
        reader = hidden_thread("traces", take)
        try:
            reader.start()
        except RuntimeError as error:  # the interpreter is shutting down, or cannot start another thread
            signals.raise_if_from_a_handler(error)
            return take()
        self._reader_thread = reader

    def wait(self) -> None:
        """Wait until every added capture is listed. That takes at most the time to read one local file."""
        if (reader := self._reader_thread) is not None:
            reader.join()
            self._reader_thread = None

    def _store_or_fail(
        self, entry: CaptureEntry, output: Output, window: Window | None, exports: Sequence[Export]
    ) -> None:
        name = f"The {entry.tool} capture"
        try:
            self._store(entry, output, window, exports)
        except Exception as error:
            self._session.faults.fail(name, error)
            shutil.rmtree(output.files, ignore_errors=True)
            if window is not None:
                window.on_failed(f"{name} could not be taken: {describe(error)}")

    def _store(self, entry: CaptureEntry, output: Output, window: Window | None, exports: Sequence[Export]) -> None:
        started_s = time.monotonic()
        result = output.resolve()
        if callable(output.result):
            step = self._session.loops[entry.loop].count
            entry = replace(entry, reading_s=time.monotonic() - started_s, read_by_step=step)
        run = self._storage.folder
        rank = self._session.rank
        folder = f"{rank_folder_name(rank)}/captures/{self._count:03d}-{entry.tool}-{entry.loop}"
        self._count += 1
        if isinstance(result, TraceResult):
            modules = add_modules(self._modules.get(entry.loop, ()), result, entry.steps)
            result.modules_so_far = self._modules[entry.loop] = modules
        path = None
        if run is not None:
            path = f"{folder}/{output.main_file or RESULT}"
            self._storage.before_next_state(functools.partial(_write_result, run / folder, result))
        if not self._storage.upload(functools.partial(self._copy, output.files, folder, window, exports), output.files):
            shutil.rmtree(output.files, ignore_errors=True)
            if window is not None:
                window.on_failed("The file system does not keep up, so the capture's files were dropped.")
        self._list(replace(entry, rank=rank, path=path, folder=folder), result)
        self._storage.save_soon()

    def _list(self, entry: CaptureEntry, result: Result) -> None:
        listed = [*self._listed, entry]
        wanted = {each.folder for each in first_and_latest(listed)}
        if len(listed) > MAX_LISTED:
            listed.remove(next(each for each in listed if each.folder not in wanted))
            self._session.faults.note(f"Only the first and the latest of over {MAX_LISTED:,} captures are listed.")
        self._in_memory = {folder: cached for folder, cached in self._in_memory.items() if folder in wanted}
        self._in_memory[entry.folder] = result
        self._listed = listed

    def _copy(self, files: Path, folder: str, window: Window | None, exports: Sequence[Export]) -> None:
        try:
            if (run := self._storage.folder) is not None:
                for file in sorted(filter(Path.is_file, files.rglob("*"))):
                    run.copy_in(str(file), f"{folder}/{file.relative_to(files).as_posix()}")
            for export in exports:
                if export.file.exists():
                    Folder.at(export.folder).copy_in(str(export.file), export.name)
        except Exception as error:
            if window is not None:
                window.on_failed(f"The capture's files could not be written: {describe(error)}")
            raise
        finally:
            shutil.rmtree(files, ignore_errors=True)
        if window is not None:
            window.on_stored()


def _write_result(folder: Folder, result: Result) -> None:
    folder.make()
    folder.write(RESULT, json_files.encode(result))
