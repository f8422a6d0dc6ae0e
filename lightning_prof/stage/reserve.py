"""Memory that is set aside for the final report, since a job may end by running out of memory."""

from __future__ import annotations

import contextlib
import mmap

from lightning_prof import signals
from lightning_prof.probes.memory.headroom import RESERVED_BYTES


class Reserve:
    """An untouched mapping. It takes only address space, which is what runs out under `ulimit -v`."""

    def __init__(self) -> None:
        self._held = contextlib.ExitStack()
        with signals.suppress(OSError):
            self._held.enter_context(mmap.mmap(-1, RESERVED_BYTES, access=mmap.ACCESS_COPY))

    def release(self) -> None:
        self._held.close()
