"""Once memory has grown, measure for a few steps in which actions it does."""

from __future__ import annotations

import collections
from collections.abc import Callable

import psutil

from lightning_prof.actions import Action
from lightning_prof.recording.recorder import Hooks, Observer
from lightning_prof.recording.session import Session

_AFTER_STEPS = 10
_FIRST_GROWTH_BYTES = 48e6  # and again at each doubling
_PROBED_STEPS = 32


class MemoryProbe(Observer):
    name = "Probing memory"

    def __init__(self, session: Session, between_steps: Callable[[Callable[[], object]], None]) -> None:
        self._session, self._between_steps = session, between_steps
        self._process = psutil.Process()
        self._baseline_bytes: int | None = None
        self._growth_bytes = _FIRST_GROWTH_BYTES
        self._open: list[str] = []
        self._gains: collections.Counter[str] = collections.Counter()
        self._last_bytes = self._steps = 0
        self._result: dict[str, float] = {}
        session.sections["memory_gains"] = lambda: self._result

    def consider(self, rss_bytes: int) -> None:
        """On the monitor's thread."""
        if self._baseline_bytes is None:
            if sum(loop.count for loop in self._session.loops.values()) >= _AFTER_STEPS:
                self._baseline_bytes = rss_bytes
        elif rss_bytes - self._baseline_bytes > self._growth_bytes:
            self._growth_bytes = 2 * (rss_bytes - self._baseline_bytes)
            self._between_steps(self._start)

    def _start(self) -> None:
        if self not in self._session.recorder.observers:
            self._gains, self._open, self._steps = collections.Counter(), [], 0
            self._last_bytes = self._process.memory_info().rss
            self._session.recorder.attach(self)

    def _read(self) -> None:
        rss_bytes = self._process.memory_info().rss
        if self._open:
            self._gains[self._open[-1]] += rss_bytes - self._last_bytes
        self._last_bytes = rss_bytes

    def watch(self, action: Action) -> Hooks | None:
        def started() -> None:
            self._read()
            self._open.append(action.name)

        def stopped(token: object) -> None:
            self._read()
            if action.name in self._open:
                self._open.remove(action.name)

        return started, stopped

    def end_step(self, loop: str, step: int) -> None:
        self._steps += 1
        if self._steps == _PROBED_STEPS:
            self._result = {name: gain / self._steps for name, gain in self._gains.most_common(8) if gain > 0}
            self._session.recorder.detach(self)
