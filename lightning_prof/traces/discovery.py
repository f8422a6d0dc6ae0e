"""Find the trace files at or below a path."""

from __future__ import annotations

import contextlib
import os
import re

from lightning_prof.store.folder import Folder
from lightning_prof.store.format import MANIFEST, RESULT, STATE, RunError

_SUFFIXES = (".json", ".json.gz", ".trace", ".trace.gz")
_SEARCH_DEPTH = 4
_RUN_FILES = (MANIFEST, STATE, RESULT)


def is_file(path: str | os.PathLike[str]) -> bool:
    try:
        top = Folder.at(path)
        return bool(top.fs.isfile(top.path))
    except (OSError, ImportError, ValueError):  # the error is reported when the file is opened
        return False


def find_files(path: str | os.PathLike[str]) -> list[list[Folder]]:
    """The files that may be traces, grouped by their depth below `path`. If `path` is a file, only that file."""
    try:
        top = Folder.at(path)
        if not top.fs.exists(top.path):
            raise RunError(f"{top} does not exist.")
        return [[top]] if top.fs.isfile(top.path) else _levels_below(top)
    except RunError:
        raise
    except (OSError, ImportError, ValueError) as error:
        raise RunError(f"Cannot read {os.fspath(path)}: {error}") from error


def _levels_below(top: Folder) -> list[list[Folder]]:
    levels = []
    folders = [top]
    for _ in range(_SEARCH_DEPTH):
        entries = [(folder / name, is_folder) for folder in folders for name, is_folder in folder.entries().items()]
        entries = sorted(
            (each for each in entries if not each[0].name.startswith(".")), key=lambda each: _natural_sort_key(each[0])
        )
        files = [file for file, is_folder in entries if not is_folder and file.name not in _RUN_FILES]
        levels.append([file for file in files if file.name.lower().endswith(_SUFFIXES)])
        folders = [folder for folder, is_folder in entries if is_folder]
    return [level for level in levels if level]


def _natural_sort_key(file: Folder) -> str:
    """A sort key that puts rank 2 before rank 10."""
    return re.sub(r"\d+", lambda match: match[0].zfill(24), file.path)


def size_bytes(file: Folder) -> int:
    with contextlib.suppress(OSError):  # the error is reported when the file is read
        return int(file.fs.size(file.path))
    return 0
