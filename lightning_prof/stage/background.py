"""A daemon thread that does chores at their own intervals."""

from __future__ import annotations

import time
from collections.abc import Callable
from dataclasses import dataclass

from lightning_prof import native
from lightning_prof.faults import Faults
from lightning_prof.probes.lines.hiding import hidden_thread

_EARLY_S = 0.15  # a chore that is nearly due shares a waking with another
_LONGEST_SLEEP_S = 3600.0


@dataclass(eq=False)
class Task:
    name: str
    work: Callable[[], object]
    every_s: float
    due_s: float = 0.0


class Background:
    def __init__(self, name: str, faults: Faults) -> None:
        self._faults = faults
        self._chores: list[Task] = []
        self._last_chore: Task | None = None
        self._wake = native.Event()
        self._stopping = False
        self._thread = hidden_thread(name, self._run)

    def every(self, seconds: float, name: str, work: Callable[[], object]) -> Task:
        """It is done once at the start, too."""
        self._chores.append(Task(name, work, seconds))
        self._wake.set()
        return self._chores[-1]

    def start(self) -> None:
        if not self._thread.has_started:
            self._thread.start()

    def hurry(self, chore: Task) -> None:
        chore.due_s = 0.0
        self._wake.set()

    def stop(self, last_chore: Task | None = None) -> None:
        """Returns at once."""
        self._last_chore = last_chore
        self._stopping = True
        self._wake.set()

    def wait(self, timeout_s: float) -> bool:
        """Whether the thread has ended."""
        self._thread.join(timeout_s)
        return not self._thread.is_alive()

    def _run(self) -> None:
        while not self._stopping:
            self._wake.clear()
            now_s = time.monotonic()
            for chore in self._chores:
                if now_s >= chore.due_s - _EARLY_S and not self._stopping:
                    chore.due_s = now_s + chore.every_s
                    self._do(chore)
            if not self._stopping:
                self._wake.wait(min([_LONGEST_SLEEP_S, *(chore.due_s - time.monotonic() for chore in self._chores)]))
        if self._last_chore is not None:
            self._do(self._last_chore)

    def _do(self, chore: Task) -> None:
        try:  # not `guard`: with cold caches it costs more than most chores
            chore.work()
        except Exception as error:
            self._faults.fail(chore.name, error)
