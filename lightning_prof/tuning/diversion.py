"""Keep a trial away from the user's files: what the fit writes goes to the trial's folder, and it removes nothing.

This covers Python's own file functions, and so NumPy, pandas, PIL and their like, and `torch.save`. It is never
undone, because a trial ends with its process.
"""

from __future__ import annotations

import builtins
import contextlib
import getpass
import hashlib
import io
import json
import os
import shutil
import tempfile
from pathlib import Path
from typing import Any

import psutil

from lightning_prof.patching import Function, Patches

_CACHE_VARIABLES = ("XDG_CACHE_HOME", "TORCH_HOME", "HF_HOME", "TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR")
_NEW_FOLDERS = "new-folders.jsonl"
_NEW_FILE = os.O_CREAT | os.O_EXCL


class Diversion:
    def __init__(self, folder: str) -> None:
        self._folder = folder
        self._free = tuple(os.path.join(root, "") for root in (folder, "/dev", "/proc", "/sys", *_caches()))
        self._copies: dict[str, str] = {}
        self._made: set[str] = set()  # files that cannot be the user's, since they did not exist

    def begin(self, torch: Any) -> None:
        _detach_open_logs()
        patch = Patches().function
        for module in (builtins, io):
            patch(module, "open", self._around_open)
        patch(torch, "save", self._around_save)
        patch(tempfile, "mkdtemp", self._around_temporary_folder)
        patch(os, "open", self._around_low_open)
        patch(os, "mkdir", self._around_mkdir)
        for name in ("stat", "lstat", "chmod", "utime"):
            patch(os, name, self._around_use)
        for name in ("remove", "unlink", "rmdir"):
            patch(os, name, self._around_remove)
        for name in ("rename", "replace"):
            patch(os, name, self._around_rename)
        for name in ("link", "symlink"):
            patch(os, name, self._around_link)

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
        name = hashlib.sha256(os.fsencode(whole)).hexdigest()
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

    def _around_save(self, save: Function) -> Function:
        def call(obj: Any, f: Any, *args: Any, **kwargs: Any) -> Any:
            return save(obj, self._to_write(f), *args, **kwargs)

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
            if file.fd > 2 and getattr(file, "mode", "") in ("w", "a"):
                os.dup2(nowhere.fileno(), file.fd)
