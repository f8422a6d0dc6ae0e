"""Inside a sandboxed Python: send its file functions to the mirror, if it has one.

The working directory lies in the mirror already. This is for the absolute paths of a script.
"""

from __future__ import annotations

import builtins
import errno
import functools
import io
import os
import shutil
import threading
from collections.abc import Callable
from typing import Any

from lightning_prof.patching import Around, Function, Patches
from lightning_prof.sandbox.mirror import Mirror

VARIABLE = "LIGHTNING_PROF_MIRROR"
# These open their file in compiled code. By module: the function, and the place and name of its path.
_COMPILED_WRITERS = {
    "torch.serialization": ("save", 1, "f"),
    "torch.jit._serialization": ("save", 1, "f"),
    "safetensors.torch": ("save_file", 1, "filename"),
    "sqlite3": ("connect", 0, "database"),
    "cv2": ("imwrite", 0, "filename"),
}

Locate = Callable[..., str]  # gets a path and all of the call's arguments, and returns the path to use
_state = threading.local()


def install() -> dict[str, Callable[[Any], None]]:
    """Before the script's first line. Returns what to do with some modules once they are imported."""
    patches = Patches()
    for name in ("rename", "replace"):
        patches.builtin(os, name, _across_file_systems)
    if VARIABLE not in os.environ:
        return {}
    root = os.environ[VARIABLE]
    mirror = Mirror(root, scratch=os.path.dirname(os.path.dirname(root)))
    for module, name, place, keyword, locate in _functions(mirror):
        patches.builtin(module, name, _redirected(place, keyword, locate))
    patches.builtin(shutil, "rmtree", functools.partial(_removing_tree, mirror))

    def redirect_writer(name: str, place: int, keyword: str, module: Any) -> None:
        def locate(path: str, *args: Any, **kwargs: Any) -> str:
            is_a_file = path and not path.startswith((":memory:", "file:"))
            return mirror.to_write(path, keeps_content=name == "connect") if is_a_file else path

        patches.function(module, name, _redirected(place, keyword, locate))

    return {module: functools.partial(redirect_writer, *writer) for module, writer in _COMPILED_WRITERS.items()}


def _functions(mirror: Mirror) -> list[tuple[Any, str, int, str, Locate]]:
    def always(locate: Callable[[str], str]) -> Locate:
        return lambda path, /, *args, **kwargs: locate(path)

    def for_open(path: str, /, file: object, mode: str = "r", *args: Any, **kwargs: Any) -> str:
        if kwargs.get("opener") is not None:  # it calls os.open
            return path
        if "x" in mode:
            return mirror.entry(path)
        return mirror.to_write(path, "w" not in mode) if set(mode) & set("wa+") else mirror.to_read(path)

    def for_os_open(whole: str, /, path: object, flags: int, *args: Any, **kwargs: Any) -> str:
        if flags & os.O_EXCL and flags & os.O_CREAT:
            return mirror.entry(whole)
        if not flags & (os.O_WRONLY | os.O_RDWR | os.O_CREAT):
            return mirror.to_read(whole)
        return mirror.folder(whole) if os.path.isdir(whole) else mirror.to_write(whole, not flags & os.O_TRUNC)

    read, entry, write = always(mirror.to_read), always(mirror.entry), always(mirror.to_write)
    return [
        *((module, "open", 0, "file", for_open) for module in (builtins, io)),
        (os, "open", 0, "path", for_os_open),
        (os, "chdir", 0, "path", always(mirror.folder)),
        *((os, name, 0, "path", read) for name in ("stat", "lstat", "access", "listdir", "scandir", "readlink")),
        *((os, name, 0, "path", entry) for name in ("mkdir", "mkfifo", "rmdir", "remove", "unlink")),
        *((os, name, 0, "path", write) for name in ("truncate", "chmod", "utime")),
        *((os, name, 0, "src", entry) for name in ("rename", "replace")),
        (os, "link", 0, "src", write),
        *((os, name, 1, "dst", entry) for name in ("rename", "replace", "link", "symlink")),
    ]


def _redirected(place: int, keyword: str, locate: Locate) -> Around:
    def around(function: Function) -> Function:
        def call(*args: Any, **kwargs: Any) -> Any:
            path = args[place] if place < len(args) else kwargs.get(keyword)
            is_by_descriptor = any(name.endswith("dir_fd") and value is not None for name, value in kwargs.items())
            if isinstance(path, (str, bytes, os.PathLike)) and not is_by_descriptor and os.fspath(path):
                found = _unredirected(locate, os.fsdecode(path), *args, **kwargs)
                if found is not None and found != os.fsdecode(path):
                    path = os.fsencode(found) if isinstance(path, bytes) else found
                    if place < len(args):
                        args = (*args[:place], path, *args[place + 1 :])
                    else:
                        kwargs[keyword] = path
            return function(*args, **kwargs)

        return call

    return around


def _unredirected(work: Function, /, *args: Any, **kwargs: Any) -> Any:
    """The mirror's own calls go to the real files. None for one of those."""
    if getattr(_state, "is_inside", False):
        return None
    _state.is_inside = True
    try:
        return work(*args, **kwargs)
    finally:
        _state.is_inside = False


def _removing_tree(mirror: Mirror, rmtree: Function) -> Function:
    def call(path: Any, *args: Any, **kwargs: Any) -> Any:
        if kwargs.get("dir_fd") is None:
            path = _unredirected(mirror.entry, os.fsdecode(path))
            if _unredirected(mirror.is_stand_in, path) and os.path.isdir(path):
                return os.remove(path)
        return rmtree(path, *args, **kwargs)

    return call


def _across_file_systems(rename: Function) -> Function:
    """Two folders of one disk can be two overlays. Nor can all overlays, or Landlock's first version, move a folder."""

    def call(src: Any, dst: Any, **kwargs: Any) -> None:
        try:
            rename(src, dst, **kwargs)
        except OSError as error:
            if error.errno != errno.EXDEV or kwargs:
                raise
            if os.path.isdir(src) and not os.path.islink(src):
                shutil.copytree(src, dst, symlinks=True, dirs_exist_ok=True)
                shutil.rmtree(src)
            else:
                if os.path.lexists(dst):
                    os.remove(dst)
                shutil.copy2(src, dst, follow_symlinks=False)
                os.remove(src)

    return call
