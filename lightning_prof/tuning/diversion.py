"""Keep a trial away from the user's files: what the fit writes goes to the trial's folder, and it removes nothing.

This covers Python's own file functions, and the usual writers that go around them. It is never undone, because a trial
ends with its process.
"""

from __future__ import annotations

import builtins
import contextlib
import functools
import getpass
import hashlib
import json
import os
import pathlib
import shutil
import sys
import tempfile
import types
from pathlib import Path
from typing import Any

import psutil

from lightning_prof.patching import Around, Function, Patches

_CACHE_VARIABLES = ("XDG_CACHE_HOME", "TORCH_HOME", "HF_HOME", "TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR")
_NEW_FOLDERS = "new-folders.jsonl"
_NEW_FILE = os.O_CREAT | os.O_EXCL
# They open their file in compiled code, or with an `open` of their own. Each has the place and name of that argument.
_WRITERS = (
    ("torch", "save", 1, "f"),
    ("torch.serialization", "save", 1, "f"),  # what `from torch import save` took, before anyone wrapped it
    ("torch.jit", "save", 1, "f"),
    ("numpy", "savetxt", 0, "fname"),
    ("safetensors.torch", "save_file", 1, "filename"),
    ("cv2", "imwrite", 0, "filename"),
)


class Diversion:
    def __init__(self, folder: str) -> None:
        self._folder = folder
        self._free = tuple(os.path.join(root, "") for root in (folder, "/dev", "/proc", "/sys", *_caches()))
        self._copies: dict[str, str] = {}
        self._made: set[str] = set()  # files that cannot be the user's, since they did not exist
        self._removed: set[str] = set()  # as far as the script knows
        self._is_on = False
        self._replace_functions()

    def begin(self) -> None:
        _detach_open_logs()
        self._is_on = True

    def during(self, function: Function) -> Function:
        """For a call that comes before `begin`."""

        def call(*args: Any, **kwargs: Any) -> Any:
            was_on = self._is_on
            self._is_on = True
            try:
                return function(*args, **kwargs)
            finally:
                self._is_on = was_on

        return call

    def _replace_functions(self) -> None:
        patches = Patches()
        replaced: dict[int, Function] = {}

        def patch(module: types.ModuleType, name: str, around: Around) -> None:
            original = getattr(module, name)
            patches.function(module, name, functools.partial(self._while_on, around))
            replaced[id(original)] = getattr(module, name)

        patch(builtins, "open", self._around_open)
        patch(tempfile, "mkdtemp", self._around_temporary_folder)
        patch(os, "open", self._around_low_open)
        patch(os, "mkdir", self._around_mkdir)
        for name in ("stat", "lstat"):
            patch(os, name, self._around_use)
        for name in ("chmod", "utime"):
            patch(os, name, self._around_touch)
        for name in ("remove", "unlink", "rmdir"):
            patch(os, name, self._around_remove)
        for name in ("rename", "replace"):
            patch(os, name, self._around_rename)
        for name in ("link", "symlink"):
            patch(os, name, self._around_link)
        for module, name, place, argument in _WRITERS:
            if module in sys.modules:
                patch(sys.modules[module], name, functools.partial(self._around_writer, place, argument))
        _replace_in_all_modules(replaced)

    def _while_on(self, around: Around, original: Function) -> Function:
        diverted = around(original)

        def call(*args: Any, **kwargs: Any) -> Any:
            return (diverted if self._is_on else original)(*args, **kwargs)

        return call

    def _users(self, path: Any) -> str | None:
        """The whole path, if it may be the user's."""
        if not isinstance(path, (str, bytes, os.PathLike)):
            return None
        whole = os.path.abspath(os.fsdecode(path))
        return None if whole.startswith(self._free) or whole in self._made else whole

    def _to_read(self, path: Any) -> Any:
        return self._copies.get(self._users(path) or "", path) if self._copies else path

    def _to_write(self, path: Any) -> Any:
        if (whole := self._users(path)) is None:
            return path
        name = hashlib.sha256(os.fsencode(whole)).hexdigest() + Path(whole).suffix[:8]  # it can choose the format
        return self._copies.setdefault(whole, os.path.join(self._folder, name))

    def _around_open(self, open_file: Function) -> Function:
        def call(file: Any, mode: str = "r", *args: Any, **kwargs: Any) -> Any:
            if kwargs.get("opener") is None:  # "r+" counts as reading: it is how np.memmap opens a dataset
                file = self._to_read(file) if "r" in mode else self._to_write(file)
            return open_file(file, mode, *args, **kwargs)

        return call

    def _around_low_open(self, open_file: Function) -> Function:
        def call(path: Any, flags: int, *args: Any, **kwargs: Any) -> Any:
            if flags & _NEW_FILE == _NEW_FILE:  # a temporary file, whose name may be handed to another program
                descriptor = open_file(path, flags, *args, **kwargs)
                self._made.add(os.path.abspath(os.fsdecode(path)))
                return descriptor
            path = self._to_write(path) if flags & os.O_CREAT else self._to_read(path)
            return open_file(path, flags, *args, **kwargs)

        return call

    def _around_writer(self, place: int, argument: str, write: Function) -> Function:
        def call(*args: Any, **kwargs: Any) -> Any:
            if argument in kwargs:
                kwargs[argument] = self._to_write(kwargs[argument])
            return write(*(self._to_write(each) if at == place else each for at, each in enumerate(args)), **kwargs)

        return call

    def _around_touch(self, touch: Function) -> Function:
        def call(path: Any, *args: Any, **kwargs: Any) -> None:
            path = self._to_read(path)
            if self._users(path) is None:
                touch(path, *args, **kwargs)
            else:
                os.stat(path)  # Path.touch goes on to create a file that is missing

        return call

    def _around_use(self, use: Function) -> Function:
        def call(path: Any, *args: Any, **kwargs: Any) -> Any:
            return use(self._to_read(path), *args, **kwargs)

        return call

    def _around_remove(self, remove: Function) -> Function:
        def call(path: Any, *, dir_fd: int | None = None) -> None:
            whole = self._users(path)
            if dir_fd is None and (whole is None or whole in self._copies):
                with contextlib.suppress(OSError):  # a folder is not empty if what it held was spared
                    remove(self._copies.pop(whole or "", path))
            elif dir_fd is None and whole is not None:
                self._removed.add(whole)

        return call

    def _around_rename(self, rename: Function) -> Function:
        def call(src: Any, dst: Any, **kwargs: Any) -> None:
            source = self._to_read(src)
            if self._users(source) is not None:
                return
            self._copies.pop(self._users(src) or "", None)
            target = self._to_write(dst)
            try:
                rename(source, target, **kwargs)
            except OSError:
                if target is dst:
                    raise
                shutil.copyfile(source, target)  # the trial's folder is on another file system
                os.remove(source)

        return call

    def _around_link(self, link: Function) -> Function:
        def call(src: Any, dst: Any, *args: Any, **kwargs: Any) -> None:
            if self._users(dst) is None:
                link(src, dst, *args, **kwargs)

        return call

    def _around_mkdir(self, mkdir: Function) -> Function:
        def call(path: Any, *args: Any, **kwargs: Any) -> None:
            if self._users(path) in self._removed:
                return
            mkdir(path, *args, **kwargs)
            if (whole := self._users(path)) is not None:
                with open(os.path.join(self._folder, _NEW_FOLDERS), "a") as file:
                    file.write(json.dumps(whole) + "\n")

        return call

    def _around_temporary_folder(self, make: Function) -> Function:
        def call(suffix: Any = None, prefix: Any = None, dir: Any = None) -> Any:
            is_anywhere = dir is None or dir == tempfile.gettempdir()
            return make(suffix, prefix, self._folder if is_anywhere else dir)

        return call


def _replace_in_all_modules(replaced: dict[int, Function]) -> None:
    """`from torch import save` gives a function a second name, as tarfile and bz2 do with `open`."""
    for module in list(sys.modules.values()):
        if issubclass(type(module), types.ModuleType):
            names = object.__getattribute__(module, "__dict__")  # asking a lazy module would load it
            names.update({name: replaced[id(value)] for name, value in list(names.items()) if id(value) in replaced})
    if (accessor := getattr(pathlib, "_normal_accessor", None)) is not None:  # Python 3.10's Path calls through it
        names = vars(type(accessor))
        vars(accessor).update({name: replaced[id(value)] for name, value in names.items() if id(value) in replaced})


def remove_new_folders(trial_folder: str) -> None:
    """Only those that are empty: another job may have begun to use one."""
    journal = Path(trial_folder, _NEW_FOLDERS)
    for line in reversed(journal.read_text().splitlines() if journal.exists() else []):
        with contextlib.suppress(OSError, ValueError):
            os.rmdir(json.loads(line))


def _caches() -> list[str]:
    """Compilers and downloads hand the names of their files to other programs, and what they keep is no output."""
    roots = [os.environ.get(name) for name in _CACHE_VARIABLES]
    roots += [os.path.expanduser("~/.cache"), os.path.expanduser("~/.triton")]
    with contextlib.suppress(KeyError, OSError):  # a container's user can lack a name
        roots.append(os.path.join(tempfile.gettempdir(), f"torchinductor_{getpass.getuser()}"))
    whole = [os.path.abspath(root) for root in roots if root]
    return [root for root in whole if not Path.cwd().is_relative_to(root)]


def _detach_open_logs() -> None:
    """Files that the script opened for writing before the fit. Only Linux tells their mode."""
    with open(os.devnull, "w") as nowhere:
        for file in psutil.Process().open_files():
            if file.fd > 2 and getattr(file, "mode", "") in ("w", "a", "a+"):
                os.dup2(nowhere.fileno(), file.fd)
