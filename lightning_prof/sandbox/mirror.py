"""A writable, copy-on-write view of the file system, for machines without overlays.

It begins as a folder with a link to each entry of "/". Before something is written, the links on the way there become
folders of links, and the file a copy. It protects nothing: it only gives a script somewhere to write.

A link to an absolute path outside the mirror is a *stand-in* for that real file. The user's own links point into the
mirror.
"""

from __future__ import annotations

import contextlib
import fcntl
import os
import shutil
from collections.abc import Iterator
from itertools import islice

from lightning_prof.sandbox.spec import is_kernel_path, is_within

_UNLISTED = ".unlisted"  # marks a folder whose real entries could not be listed. They get their links on demand
# For `fill`. A subfolder with more entries is most likely a dataset or an environment, and is written only at its top.
_MAX_ENTRIES = 2_000
_MAX_TOTAL_ENTRIES = 20_000
_MAX_COPIED_BYTES = 128 << 20


class Mirror:
    def __init__(self, root: str, scratch: str) -> None:
        self.root = root
        self._scratch = scratch  # holds the root, and is writable without redirection

    def create(self) -> None:
        self._link_entries("/", self.root)

    def to_read(self, path: str) -> str:
        """The path to open for reading: `path` itself, unless something along it has been written to."""
        absolute = os.path.abspath(path)
        if is_within(absolute, self._scratch) or is_kernel_path(absolute):
            return path
        prefix = ""
        for name in absolute.split("/")[1:]:
            folder = self.root + prefix
            prefix += "/" + name
            try:
                return path if os.readlink(self.root + prefix) == prefix else self.root + absolute
            except FileNotFoundError:
                return path if os.path.exists(os.path.join(folder, _UNLISTED)) else self.root + absolute
            except OSError:  # not a link
                continue
        return self.root + absolute

    def to_inspect(self, path: str) -> str:
        """The path for a call that follows no link.

        It must not be a stand-in: a walk over a dataset would end there.
        """
        view = os.path.abspath(found := self.to_read(path))
        return os.readlink(view) if self.is_stand_in(view) else found

    def target(self, path: str) -> str:
        """The target to give a symbolic link that the user creates."""
        return self.root + path if os.path.isabs(path) and not is_within(path, self._scratch) else path

    def entry(self, path: str) -> str:
        """The path to use for creating, renaming or removing `path`."""
        absolute = os.path.abspath(path)
        if is_kernel_path(absolute):
            return path
        with self._locked():
            return self._entry(absolute if is_within(absolute, self._scratch) else self.root + absolute)

    def to_write(self, path: str, keeps_content: bool = True) -> str:
        """The path to open for writing. A stand-in for a file is first replaced with a copy."""
        entry = self.entry(path)
        if is_kernel_path(os.path.realpath(entry)):
            return entry
        with self._locked():
            while os.path.islink(entry) and os.path.realpath(entry) != entry:  # else the links run in a circle
                if not self.is_stand_in(entry):
                    entry = self._entry(os.path.join(os.path.dirname(entry), os.readlink(entry)))
                elif os.path.isfile(entry):
                    _replace_with_copy(entry, keeps_content)
                else:
                    break
        return entry

    def folder(self, path: str) -> str:
        """The mirror's version of a folder, in which any program can create files."""
        entry = self.entry(path)
        with self._locked():
            return self._folder(entry)

    def fill(self, path: str) -> str:
        """Copy a folder's smaller files, so that compiled code and other programs can change them too."""
        top = self.folder(path)
        files = []
        entries_left = _MAX_TOTAL_ENTRIES
        for child in sorted(os.scandir(top), key=lambda each: each.name.startswith(".")):
            below = list(islice(self._walk(child.path), _MAX_ENTRIES + 1))
            if not 0 < len(below) <= min(_MAX_ENTRIES, entries_left):
                files += self._mirror_top_level(child.path)
            else:
                entries_left -= len(below)
                for each in filter(os.path.isdir, below):
                    self._folder(each)
                files += below
        files = [each for each in set(files) if self.is_stand_in(each) and os.path.isfile(each)]
        bytes_left = _MAX_COPIED_BYTES
        for size, file in sorted((os.path.getsize(each), each) for each in files):
            if (bytes_left := bytes_left - size) >= 0:
                with contextlib.suppress(PermissionError):
                    _replace_with_copy(file, keeps_content=True)
        return top

    def is_stand_in(self, entry: str) -> bool:
        """Whether `entry` is a link that stands for a real file or folder."""
        if not os.path.islink(entry) or not is_within(entry, self.root):
            return False
        target = os.readlink(entry)
        return os.path.isabs(target) and not is_within(target, self._scratch)

    def _mirror_top_level(self, entry: str) -> list[str]:
        """Make only the top level of a large or symlinked folder writable, and return its entries."""
        real = os.path.realpath(entry)
        with contextlib.suppress(OSError):
            if not is_kernel_path(real) and real != self._scratch:
                with os.scandir(entry) as entries:
                    is_short = len(list(islice(entries, _MAX_ENTRIES + 1))) <= _MAX_ENTRIES
                if is_short:
                    return [each.path for each in os.scandir(self._folder(entry))]
        return []

    def _walk(self, entry: str) -> Iterator[str]:
        """Yield `entry` and all below it, top down, without the user's links, kernel paths and the mirror itself."""
        real = os.path.realpath(entry)
        is_users_link = os.path.islink(entry) and os.readlink(entry) != entry.removeprefix(self.root)
        if not is_users_link and not is_kernel_path(real) and real != self._scratch:
            yield entry
            with contextlib.suppress(OSError):
                for child in os.scandir(entry):
                    yield from self._walk(child.path)

    @contextlib.contextmanager
    def _locked(self) -> Iterator[None]:
        """Hold a file lock, since ranks and workers share the mirror."""
        descriptor = os.open(self._scratch, os.O_RDONLY)
        try:
            with contextlib.suppress(OSError):  # some network file systems have no locks
                fcntl.flock(descriptor, fcntl.LOCK_EX)
            yield
        finally:
            os.close(descriptor)

    def _entry(self, view: str) -> str:
        parent, name = os.path.split(view.rstrip("/"))
        if not is_within(parent, self._scratch):
            return view
        parent = self._folder(parent)
        entry = os.path.normpath(os.path.join(parent, name))
        real = entry.removeprefix(self.root)
        if os.path.exists(os.path.join(parent, _UNLISTED)) and os.path.lexists(real) and not os.path.lexists(entry):
            self._link(real, entry)
        return entry

    def _folder(self, view: str) -> str:
        entry = self._entry(view)
        if not os.path.islink(entry) or not os.path.isdir(entry):
            return entry
        target = os.readlink(entry)
        if not self.is_stand_in(entry):
            return self._folder(os.path.join(os.path.dirname(entry), target))
        temporary = _temporary_beside(entry)
        self._link_entries(target, temporary)
        os.remove(entry)
        os.rename(temporary, entry)
        return entry

    def _link_entries(self, real: str, folder: str) -> None:
        os.mkdir(folder)
        try:
            names = os.listdir(real)
        except PermissionError:
            os.mkdir(os.path.join(folder, _UNLISTED))
            return
        for name in names:
            self._link(os.path.join(real, name), os.path.join(folder, name))

    def _link(self, real: str, entry: str) -> None:
        target = real
        with contextlib.suppress(OSError):
            target = os.readlink(real)
            target = self.root + target if os.path.isabs(target) else target
        os.symlink(target, entry)


def _temporary_beside(entry: str) -> str:
    return os.path.join(os.path.dirname(entry), f".draft-{os.getpid()}")


def _replace_with_copy(link: str, keeps_content: bool) -> None:
    temporary = _temporary_beside(link)
    if keeps_content:
        shutil.copy2(link, temporary)
    else:
        open(temporary, "wb").close()
    os.replace(temporary, link)
