"""The files through which a command asks a running job for a capture.

Each request is a file. Listing a folder is an object store's most expensive request, so an index names them as well.
"""

from __future__ import annotations

import re

from lightning_prof.store.folder import Folder

_FOLDER = "requests"
_INDEX = "index.txt"
_FILE_NAME = re.compile(r"([\w-]{1,64})\.json", re.ASCII)
_MAX_INDEX_BYTES = 1 << 16


class Mailbox:
    def __init__(self, run: Folder) -> None:
        self._folder = run / _FOLDER

    def post(self, name: str, request: bytes) -> None:
        self._folder.make()
        self._folder.write(f"{name}.json", request)
        self.update_index()

    def withdraw(self, name: str) -> None:
        self._folder.remove(f"{name}.json")
        self.update_index()

    def read(self, name: str, limit_bytes: int) -> bytes:
        return self._folder.read(f"{name}.json", limit_bytes)

    def holds(self, name: str) -> bool:
        try:
            self.read(name, 1)
        except FileNotFoundError:
            return False
        return True

    def listed(self) -> set[str]:
        return {match[1] for match in map(_FILE_NAME.fullmatch, self._folder.entries()) if match}

    def indexed(self) -> set[str]:
        try:
            lines = self._folder.read(_INDEX, _MAX_INDEX_BYTES).decode(errors="replace").split()
        except FileNotFoundError:
            return set()
        return {match[1] for match in map(_FILE_NAME.fullmatch, lines) if match}

    def update_index(self) -> None:
        """Rewrite the index if it is stale. Two commands can overwrite each other's, so a waiting one repeats this."""
        names = self.listed()
        if names != self.indexed():
            self._folder.write(_INDEX, "".join(f"{name}.json\n" for name in sorted(names)).encode())
