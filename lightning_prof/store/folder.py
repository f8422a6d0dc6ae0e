"""A folder on any fsspec file system, with the few operations that a run needs."""

from __future__ import annotations

import contextlib
import os
import posixpath
import shutil
from dataclasses import dataclass
from typing import Any

import fsspec


@dataclass(frozen=True)
class Folder:
    fs: Any
    path: str

    @classmethod
    def at(cls, url: str | os.PathLike[str]) -> Folder:
        text = os.fspath(url)
        if "://" not in text:  # fsspec would take "::" in a plain folder name for a chain of file systems
            return cls(fsspec.filesystem("file"), os.path.abspath(os.path.expanduser(text)).replace(os.sep, "/"))
        return cls(*fsspec.core.url_to_fs(text))

    def __truediv__(self, name: str) -> Folder:
        return Folder(self.fs, self.join(name))

    def __str__(self) -> str:
        return self.path if self.is_local else str(self.fs.unstrip_protocol(self.path))

    @property
    def is_local(self) -> bool:
        return bool(getattr(self.fs, "local_file", False))

    @property
    def name(self) -> str:
        return posixpath.basename(self.path.rstrip("/"))

    def join(self, name: str) -> str:
        return posixpath.join(self.path, name)

    def make(self) -> None:
        # Object stores have no folders, and s3fs would try to create the bucket.
        if not getattr(self.fs, "async_impl", False):
            self.fs.makedirs(self.path, exist_ok=True)

    def entries(self) -> dict[str, bool]:
        """Each name in the folder, and whether it is a folder. A missing folder is empty."""
        self.fs.invalidate_cache(self.path)
        try:
            found = self.fs.ls(self.path, detail=True)
        except (FileNotFoundError, NotADirectoryError):
            return {}
        paths = {entry["name"].rstrip("/"): entry["type"] == "directory" for entry in found}
        return {posixpath.basename(path): is_dir for path, is_dir in paths.items() if path != self.path.rstrip("/")}

    def read(self, name: str, limit_bytes: int | None = None) -> bytes:
        if limit_bytes is None:
            return bytes(self.fs.cat_file(self.join(name)))
        with self.fs.open(self.join(name), "rb") as file:
            return bytes(file.read(limit_bytes))

    def write(self, name: str, data: bytes) -> None:
        """Replace a file so that a reader, or a kill, never meets half of it."""
        if not self.is_local:
            self.fs.pipe_file(self.join(name), data)
            return
        draft = self.join(f".{name}.{os.getpid()}.tmp")
        try:
            with open(draft, "wb") as file:
                file.write(data)
            os.replace(draft, self.join(name))
        except OSError:
            with contextlib.suppress(OSError):
                os.remove(draft)
            raise

    def append(self, name: str, data: bytes) -> None:
        with self.fs.open(self.join(name), "ab" if self.is_local or self.fs.exists(self.join(name)) else "wb") as file:
            file.write(data)

    def copy_in(self, local_path: str, name: str) -> None:
        Folder(self.fs, posixpath.dirname(self.join(name))).make()
        if self.is_local:
            shutil.copyfile(local_path, self.join(name))
        else:
            self.fs.put_file(local_path, self.join(name))
