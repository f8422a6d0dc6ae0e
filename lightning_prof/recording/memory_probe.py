"""Once memory has grown, measure for a few steps in which actions it does."""

from __future__ import annotations

import collections
import ctypes
import time
from collections.abc import Callable

import psutil

from lightning_prof.actions import Action
from lightning_prof.recording.observer import Hooks, Observer
from lightning_prof.recording.session import Session

_AFTER_STEPS = 10
_FIRST_GROWTH_BYTES = 48e6  # and again at each doubling
_PROBED_STEPS = 32
_KEPT_ACTIONS = 24
_LOOP = "run_training_epoch"  # what was open before the probe began
_LONGEST_READING_NS = 500_000


class _MallocInfo(ctypes.Structure):
    _fields_ = tuple(
        (name, ctypes.c_size_t)
        for name in "arena ordblks smblks hblks hblkhd usmblks fsmblks uordblks fordblks keepcost".split()  # noqa: SIM905
    )


def _heap_gauge() -> Callable[[], int] | None:
    """Bytes in use according to glibc. Resident memory rises only when the heap is full, in whichever action."""
    try:
        read = ctypes.PYFUNCTYPE(_MallocInfo)(("mallinfo2", ctypes.CDLL(None)))
    except (AttributeError, OSError, TypeError):  # another C library
        return None

    def in_use_bytes() -> int:
        info = read()
        return int(info.uordblks + info.hblkhd)

    in_use_bytes()
    started_ns = time.thread_time_ns()
    in_use_bytes()  # it walks the free lists, which can be long
    return in_use_bytes if time.thread_time_ns() - started_ns < _LONGEST_READING_NS else None


class MemoryProbe(Observer):
    name = "Probing memory"

    def __init__(self, session: Session, between_steps: Callable[[Callable[[], object]], None]) -> None:
        self._session, self._between_steps = session, between_steps
        self._process = psutil.Process()
        self._baseline_bytes: int | None = None
        self._growth_bytes = _FIRST_GROWTH_BYTES
        self._open: list[str] = []
        self._gauges: dict[str, Callable[[], int]] = {}  # by the key of the state that each fills
        self._gains: dict[str, collections.Counter[str]] = {}
        self._last_bytes: dict[str, int] = {}
        self._steps = 0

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
            # Python's small objects, and all of another allocator's, show only in resident memory.
            self._gauges = {"memory_gains": lambda: self._process.memory_info().rss}
            if (heap := _heap_gauge()) is not None:
                self._gauges["heap_gains"] = heap
            self._gains, self._open, self._steps = {key: collections.Counter() for key in self._gauges}, [_LOOP], 0
            self._last_bytes = {key: gauge() for key, gauge in self._gauges.items()}
            self._session.recorder.attach(self)

    def _read(self) -> None:
        for key, gauge in self._gauges.items():
            before, self._last_bytes[key] = self._last_bytes[key], gauge()
            self._gains[key][self._open[-1]] += self._last_bytes[key] - before

    def watch(self, action: Action) -> Hooks | None:
        def started() -> None:
            self._read()
            self._open.append(action.name)

        def stopped(token: object) -> None:
            self._read()
            if action.name in self._open:
                self._open.remove(action.name)

        return started, stopped

    def begin_step(self, loop: str, step: int) -> None:
        # From one step's start to another's, so that all which a step takes and gives back is in the sum.
        if self._steps == _PROBED_STEPS:
            self._read()
            for key, gains in self._gains.items():
                self._session.sections[key] = _largest(gains, self._steps).copy
            self._session.recorder.detach(self)
        self._steps += 1


def _largest(gains: collections.Counter[str], steps: int) -> dict[str, float]:
    names = sorted(gains, key=lambda name: -abs(gains[name]))[:_KEPT_ACTIONS]
    return {name: gains[name] / steps for name in names if gains[name]}
