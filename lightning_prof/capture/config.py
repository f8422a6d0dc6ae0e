"""A file of captures. No torch, so that `lightning-prof run` can check one before it starts the job."""

from __future__ import annotations

import os
from typing import Any

from lightning_prof import signals
from lightning_prof.capture import parsing, plain_data
from lightning_prof.capture.spec import Capture, CaptureError
from lightning_prof.store.folder import Folder
from lightning_prof.weak import WeakObjects

VARIABLE = "LIGHTNING_PROF_CONFIG"
CHECKED_VARIABLE = "LIGHTNING_PROF_CONFIG_CHECKED"  # names a file that was good when the job was launched

# The last good captures of each file that a stage of this process has followed. From then on nothing in that file
# may end the job, not even when a new Trainer comes with a new profiler.
_followed: dict[str, list[Capture]] = {}
_in_use: WeakObjects[ConfigFile] = WeakObjects()


class ConfigFile:
    """The last good content of a file. A bad or missing one raises here, unless the job is already under way."""

    def __init__(self, path: str | os.PathLike[str], under_way: bool = False) -> None:
        self.path = str(Folder.at(path))  # absolute: the job may change its directory
        self.used = under_way or self.path in _followed or self.path == os.environ.get(CHECKED_VARIABLE)
        self.content: bytes | None = None
        self.captures = _followed.get(self.path, [])
        if self.used:
            return  # the stage reads it, and warns
        try:
            self.content = self.read()
        except OSError as error:
            signals.raise_if_from_a_handler(error)
            raise CaptureError(f"Cannot read the capture file {self.path}: {error.strerror or error}.") from None
        self.captures = parsing.parse(self.content, self.path) or []
        _in_use.add(self)

    def __getstate__(self) -> dict[str, Any]:
        self.hand_to_a_child()
        return vars(self)

    def hand_to_a_child(self) -> None:
        """A spawned or forked process may follow the file, without this process being told."""
        _followed.setdefault(self.path, self.captures)

    def accept(self, captures: list[Capture]) -> None:
        self.captures = captures
        if self.used:
            _followed[self.path] = captures

    def mark_used(self) -> None:
        self.used = True
        _followed[self.path] = self.captures

    def read(self) -> bytes:
        file = Folder.at(self.path)
        if file.is_local and os.path.exists(file.path) and not os.path.isfile(file.path):
            raise OSError("it is not a regular file")
        return file.parent.read(file.name, plain_data.MAX_BYTES + 1)


def files_named_by_variable() -> list[ConfigFile]:
    """The file that `VARIABLE` names, read early for stages that run in child processes. A stage reports a bad one."""
    if path := os.environ.get(VARIABLE):
        with signals.suppress(Exception):
            return [ConfigFile(path)]
    return []


def _before_fork() -> None:
    for file in _in_use.values():
        file.hand_to_a_child()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_before_fork)
