"""A thread that looks at another thread's stack at random moments.

A thread that wants the interpreter lock waits 5 ms before it asks for it. By then a training thread has nearly always
given the lock up in some torch operator, so that operator would get the time of all the Python before it. The sampler
therefore wakes a little before each moment, shortens that wait, and puts it back once it has its sample.

It uses no signal and no hook, so it interrupts no system call, and leaves those to debuggers and profilers.
"""

from __future__ import annotations

import abc
import os
import random
import sys
import time
from collections.abc import Iterable, Iterator
from itertools import chain
from typing import Any

from lightning_prof import native, signals
from lightning_prof.probes.lines import snapshot
from lightning_prof.probes.lines.hiding import hidden_thread
from lightning_prof.probes.lines.snapshot import Snapshot, later
from lightning_prof.probes.lines.waking import ask_for_short_turns

_SHORT_WAIT_US = 47  # a value that nobody else would choose, so that we know it for ours
_LEAD_S = 0.006  # the interpreter's usual wait, and a little more
_LONGEST_STOP_S = 0.2  # it may be reading a source file from a disk that hangs
_usual_wait_us = 5000


def _wait_us() -> int:
    return round(sys.getswitchinterval() * 1e6)


def _set_wait(wait_us: int) -> None:
    sys.setswitchinterval((wait_us + 0.5) / 1e6)  # it rounds down


def _shorten_wait() -> None:
    global _usual_wait_us
    if (wait_us := _wait_us()) > _SHORT_WAIT_US:
        _usual_wait_us = wait_us
        _set_wait(_SHORT_WAIT_US)


def _restore_wait() -> None:
    if _wait_us() == _SHORT_WAIT_US:  # else the user has set it since
        _set_wait(_usual_wait_us)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_restore_wait)


class Sampler(abc.ABC):
    """Samples the thread that made it. Subclasses say how often, and take the samples, on the sampler's thread."""

    def __init__(self) -> None:
        self._target = native.get_ident()
        self._random = random.Random()  # the module's own generator is the user's
        self._running = native.Lock()  # held until `stop`; waiting for it is a sleep that can be cut short
        self._thread = hidden_thread("lines", self._run)

    @abc.abstractmethod
    def interval_s(self) -> float: ...

    @abc.abstractmethod
    def take(self, stack: Snapshot, weight_s: float) -> None: ...

    @abc.abstractmethod
    def fail(self, error: Exception) -> None:
        """The sampler has stopped for good."""

    def at_each_sample(self) -> Iterable[Any]:
        """Calls into C, made with `later`, that must happen at the very moment of the sample."""
        return ()

    def start(self) -> None:
        if not getattr(sys, "_is_gil_enabled", lambda: True)():
            raise RuntimeError("without the interpreter lock, another thread's stack cannot be read safely")
        self._running.acquire()
        self._thread.start()

    def ask_to_stop(self) -> None:
        with signals.suppress(RuntimeError):  # it has been asked before
            self._running.release()

    def stop(self) -> None:
        self.ask_to_stop()
        if self._thread.is_alive():
            self._thread.join(_LONGEST_STOP_S)

    def _run(self) -> None:
        try:
            ask_for_short_turns()
            self._sample_until_stopped()
        except Exception as error:
            self.fail(error)
        finally:
            _restore_wait()

    def _sample_until_stopped(self) -> None:
        moments = self._moments()
        moment_s, weight_s = next(moments)
        while self._running.locked():
            if (spare_s := moment_s - _LEAD_S - time.monotonic()) > 0:
                _restore_wait()
                if self._stops_within(spare_s):
                    return
            _shorten_wait()
            sleep = later(native.sleep, max(0.0, moment_s - time.monotonic()))
            stack = snapshot.take(self._target, chain(sleep, self.at_each_sample()))
            taken_s = time.monotonic()
            _restore_wait()
            if not stack:
                return
            # A call that holds the lock keeps us waiting, and the moments that passed meanwhile were its own too.
            total_s = weight_s
            for moment_s, weight_s in moments:
                if moment_s > taken_s:
                    break
                total_s += weight_s
            self.take(stack, total_s)

    def _moments(self) -> Iterator[tuple[float, float]]:
        """Time is cut into slots, with one moment at random in each, so that no rhythm of the job's can hide."""
        start_s = time.monotonic()
        while True:
            slot_s = self.interval_s()
            yield start_s + slot_s * self._random.random(), slot_s
            start_s += slot_s

    def _stops_within(self, seconds: float) -> bool:
        return bool(self._running.acquire(timeout=seconds))
