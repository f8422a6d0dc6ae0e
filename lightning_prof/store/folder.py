"""A folder on any fsspec file system, with the few operations that a run needs."""

from __future__ import annotations

import contextlib
import errno
import os
import posixpath
import re
import shutil
import uuid
from dataclasses import dataclass
from typing import IO, Any

import fsspec
from fsspec.implementations.local import LocalFileSystem

# A run's files change, so a cache in front of them would make the job look stuck.
_CACHES = re.compile(r"^((simplecache|filecache|blockcache|cached)(://)?::)+")
# Mounted buckets answer an operation that they lack with all kinds of errors. These are the ones that mean trouble.
_REAL_FAILURES = (errno.ENOENT, errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EIO, errno.ESTALE)


@dataclass(frozen=True)
class Folder:
    fs: Any
    path: str

    @classmethod
    def at(cls, url: str | os.PathLike[str]) -> Folder:
        text = _CACHES.sub("", os.fspath(url))
        if "://" not in text:  # fsspec would take "::" in a plain folder name for a chain of file systems
            return cls(LocalFileSystem(), os.path.abspath(os.path.expanduser(text)).replace(os.sep, "/"))
        return cls(*fsspec.core.url_to_fs(text))

    def __truediv__(self, name: str) -> Folder:
        return Folder(self.fs, self.join(name))

    def __str__(self) -> str:
        return self.path if self.is_local else str(self.fs.unstrip_protocol(self.path))

    @property
    def is_local(self) -> bool:
        """Whether the operating system opens its paths. It may still be a mounted bucket: see `can_rename`."""
        return isinstance(self.fs, LocalFileSystem)

    @property
    def name(self) -> str:
        return posixpath.basename(self.path.rstrip("/"))

    @property
    def parent(self) -> Folder:
        return Folder(self.fs, posixpath.dirname(self.path.rstrip("/")))

    def join(self, name: str) -> str:
        return posixpath.join(self.path, name)

    def make(self) -> None:
        # Object stores have no folders, and s3fs would try to create the bucket.
        if not getattr(self.fs, "async_impl", False):
            self.fs.makedirs(self.path, exist_ok=True)

    def entries(self) -> dict[str, bool]:
        """Each name in the folder, and whether it is a folder or a link to one. A missing folder is empty."""
        try:
            if self.is_local:
                return {name: os.path.isdir(self.join(name)) for name in os.listdir(self.path)}
            self.fs.invalidate_cache(self.path)
            found = self.fs.ls(self.path, detail=True)
        except (FileNotFoundError, NotADirectoryError):
            return {}
        paths = {entry["name"].rstrip("/"): entry["type"] == "directory" for entry in found}
        return {posixpath.basename(path): is_dir for path, is_dir in paths.items() if path != self.path.rstrip("/")}

    def read(self, name: str, limit_bytes: int | None = None) -> bytes:
        if self.is_local:
            with open(self.join(name), "rb") as file:
                return file.read(limit_bytes)
        if "s3" not in self.fs.protocol:  # gcsfs and adlfs make one request, and raise on a range of an empty file
            return bytes(self.fs.cat_file(self.join(name)))[:limit_bytes]
        try:
            # One request. Without `start`, as with `fs.open`, s3fs first asks for the size: that lists the folder if
            # the file is missing, and may come from an old listing if it is not.
            return bytes(self.fs.cat_file(self.join(name), start=0))[:limit_bytes]
        except OSError as error:
            if error.errno == errno.EINVAL:  # an empty file has no byte 0
                return b""
            raise

    def write(self, name: str, data: bytes) -> None:
        """Replace a file atomically, so that neither a reader nor a kill sees half of it."""
        if not self.is_local:
            self.fs.pipe_file(self.join(name), data)
        elif not self._write_and_rename(name, data):
            self.write_in_place(name, data)

    def write_in_place(self, name: str, data: bytes) -> None:
        """Write without a rename, for stores that show a file only once it is whole: buckets, mounted or not."""
        if not self.is_local:
            self.fs.pipe_file(self.join(name), data)
            return
        try:
            self._write_file(name, data)
        except (PermissionError, FileExistsError):  # some mounts can delete a file and not overwrite it
            if not os.path.exists(self.join(name)):
                raise
            self.remove(name)
            self._write_file(name, data)

    def can_rename(self) -> bool:
        """Whether files can be renamed here. Not on an object store, mounted or not, which cannot append either."""
        if not self.is_local:
            return False
        test_file = f".trial-{uuid.uuid4().hex}"
        renamed = self._write_and_rename(test_file, b"")
        with contextlib.suppress(OSError):
            self.remove(test_file)
        return renamed

    def append(self, name: str, data: bytes) -> None:
        if self.is_local:
            try:
                self._write_file(name, data, mode="ab")
                return
            except OSError as error:
                if error.errno in _REAL_FAILURES or self.can_rename():
                    raise
        try:  # gcsfs takes the mode "ab", and overwrites
            earlier = self.read(name)
        except FileNotFoundError:
            earlier = b""
        self.write_in_place(name, earlier + data)

    def remove(self, name: str) -> None:
        self.fs.rm_file(self.join(name))

    def copy_in(self, local_path: str, name: str) -> None:
        (self / name).parent.make()
        if self.is_local:
            shutil.copyfile(local_path, self.join(name))
        else:
            self.fs.put_file(local_path, self.join(name))

    def _write_file(self, name: str, data: bytes, mode: str = "wb") -> None:
        with open(self.join(name), mode) as file:
            file.write(data)

    def _write_and_rename(self, name: str, data: bytes) -> bool:
        """Write a temporary file and rename it. Returns False if this file system cannot rename."""
        temporary = f".{name}.{uuid.uuid4().hex[:8]}.tmp"  # processes on several hosts can have one pid
        try:
            with open(self.join(temporary), "wb") as file:
                file.write(data)
                if data:
                    _sync(file)
            try:
                os.replace(self.join(temporary), self.join(name))
            except OSError as error:
                if error.errno in _REAL_FAILURES:
                    raise
                return False
            return True
        finally:
            with contextlib.suppress(OSError):
                os.remove(self.join(temporary))


def _sync(file: IO[bytes]) -> None:
    """Flush to disk. Otherwise a machine crash can leave an empty file in place of the one that was replaced."""
    file.flush()
    try:
        os.fsync(file.fileno())
    except OSError as error:
        if error.errno in _REAL_FAILURES:
            raise
