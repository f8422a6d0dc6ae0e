"""Tell a parent where the processes that it spawned or forked put their run.

The parent never runs `setup` and gets nothing back from a child that raised, so this goes through a temporary file.
"""

from __future__ import annotations

import atexit
import os
import tempfile
import uuid
from pathlib import Path
from typing import NamedTuple

from lightning_prof import signals


class ChildRunPointer(NamedTuple):
    file_name: str
    parent_pid: int

    @classmethod
    def for_lifetime_of(cls, owner: object) -> ChildRunPointer:
        pointer = cls(f"lightning-prof-{uuid.uuid4().hex}", os.getpid())
        with signals.suppress(OSError):  # there may be no temporary folder at all
            pointer = pointer._replace(file_name=os.path.join(tempfile.gettempdir(), pointer.file_name))
        _uncleared.add(pointer)
        signals.when_freed(owner, pointer.forget)
        return pointer

    @property
    def in_child(self) -> bool:
        return os.getpid() != self.parent_pid

    def point_to(self, folder: str) -> None:
        """In a child, write the run folder's path for the parent to read. Does nothing in the parent."""
        if self.in_child:
            temporary = Path(f"{self.file_name}.{os.getpid()}")
            temporary.write_bytes(os.fsencode(folder))
            temporary.replace(self.file_name)

    def follow(self) -> str | None:
        if not self.in_child:
            with signals.suppress(OSError):
                return os.fsdecode(Path(self.file_name).read_bytes())
        return None

    def clear(self) -> None:
        if not self.in_child:
            with signals.suppress(OSError):
                os.remove(self.file_name)

    def forget(self) -> None:
        self.clear()
        _uncleared.discard(self)


_uncleared: set[ChildRunPointer] = set()


@atexit.register
def _clear_all() -> None:
    for pointer in list(_uncleared):
        pointer.clear()
