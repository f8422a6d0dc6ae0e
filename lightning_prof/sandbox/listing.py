"""The result of `os.scandir` for a mirrored folder, in which links to real files look like those files."""

from __future__ import annotations

import os
from typing import Any


class Listing:
    def __init__(self, entries: Any, folder: Any) -> None:
        """`folder` is the path as the script gave it, and becomes the prefix of each entry's path."""
        self._entries = entries
        self._folder = folder

    def __iter__(self) -> Listing:
        return self

    def __next__(self) -> _Entry:
        return _Entry(next(self._entries), self._folder)

    def __enter__(self) -> Listing:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def close(self) -> None:
        self._entries.close()


class _Entry:
    """An `os.DirEntry` that answers through the functions of `os`, which are redirected to the mirror."""

    def __init__(self, entry: os.DirEntry[Any], folder: Any) -> None:
        self._entry = entry
        self.name = entry.name
        self.path = os.path.join(folder, entry.name)

    def __fspath__(self) -> Any:
        return self.path

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "_entry"), name)

    def is_symlink(self) -> bool:
        return self._entry.is_symlink() and os.path.islink(self.path)

    def is_dir(self, *, follow_symlinks: bool = True) -> bool:
        return self._entry.is_dir() and (follow_symlinks or not self.is_symlink())

    def is_file(self, *, follow_symlinks: bool = True) -> bool:
        return self._entry.is_file() and (follow_symlinks or not self.is_symlink())

    def stat(self, *, follow_symlinks: bool = True) -> os.stat_result:
        return os.stat(self.path, follow_symlinks=follow_symlinks)
