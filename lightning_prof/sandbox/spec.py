"""What the keeper is asked to run, and how."""

from __future__ import annotations

import os
from typing import Literal, NamedTuple

Method = Literal["overlay", "overlay in memory", "Landlock", "read-only mounts", "unprotected"]
OVERLAYS: tuple[Method, ...] = ("overlay", "overlay in memory")
WITH_A_MIRROR: tuple[Method, ...] = ("Landlock", "read-only mounts")
SHARED_MEMORY = "/dev/shm"


class SandboxSpec(NamedTuple):
    method: Method
    command: list[str]
    environment: dict[str, str]
    working_directory: str
    scratch: str  # the only folder in which the command really writes
    allows_network: bool
    caches: dict[str, str]  # folders by environment variable; their contents persist between commands

    @property
    def folder(self) -> str:
        """The part of `scratch` that lasts for one command."""
        return os.path.join(self.scratch, "run")

    @property
    def root(self) -> str:
        """Where the command's view of the file system is built."""
        return os.path.join(self.folder, "root")

    def cache_folder(self, variable: str) -> str:
        """Where the additions to a cache stay between commands."""
        return os.path.join(self.scratch, "caches", f"{self.method}-{variable}".replace(" ", "-"))


def is_within(path: str, *folders: str) -> bool:
    return any(path == folder or path.startswith(os.path.join(folder, "")) for folder in folders)


def is_kernel_path(path: str) -> bool:
    """Whether `path` names a device or a kernel setting, and not a stored file."""
    return is_within(path, "/proc", "/sys", "/dev") and not is_within(path, SHARED_MEMORY)
