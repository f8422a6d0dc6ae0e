"""Time on an asynchronous device, from events that are read once they are done. Nothing here ever waits for it."""

from __future__ import annotations

import collections
import itertools
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

from lightning_prof.actions import GRADIENT_SYNC, LOOPS, STEP_HOOKS, Action, loop_action, parse
from lightning_prof.recording.observer import Hooks, Observer
from lightning_prof.recording.session import Session
from lightning_prof.store.run import Record

POOL_SIZE = 512
MARKS_PER_STEP = 64
MIN_INTERVAL_NS = 10_000_000  # timing a step costs some 200 us, so of very short steps only some are timed
_CAUGHT_UP_NS = 100_000  # an idle device reaches an event within this time
_QUEUED_NS = 500_000
_SLOW_ACTION_NS = 200_000
_ALWAYS = (*STEP_HOOKS, "backward", "optimizer_step", "batch_to_device")
_LAUNCH_KERNELS = ("forward", "backward", "optimizer", "transfer", "communication", "validation")
_FIGURES = ("host_ns", "device_ns", "queued_ns", "idle_ns", "waited_ns", "syncs", "drained", "stretches")
_KEPT_STEPS = 8


class Device(Protocol):
    """All that the timer needs of a device. No call may wait for it."""

    name: str
    total_bytes: int

    def new_event(self) -> Any: ...

    def record(self, event: Any) -> None:
        """Put an event at the end of the current stream's queue."""

    def is_done(self, event: Any) -> bool: ...

    def elapsed_ns(self, first: Any, second: Any) -> int:
        """Between two events that are done."""

    def is_idle(self) -> bool: ...

    def is_capturing(self) -> bool:
        """Whether a graph is being captured, during which events are off limits."""

    def memory(self) -> tuple[int, int, int]:
        """Allocated, reserved and peak bytes."""


class _Mark(NamedTuple):
    event: Any
    host_ns: int
    action: str  # what runs from here to the next mark


@dataclass
class _Step:
    loop: str
    index: int
    began_idle: bool
    marks: list[_Mark] = field(default_factory=list)
    memory: tuple[int, int, int] = (0, 0, 0)
    whole: bool = True


class DeviceTimer(Observer):
    name = "Timing the device"
    other_threads = (GRADIENT_SYNC,)  # it starts on autograd's thread, which is on the caller's stream by then

    def __init__(self, session: Session, device: Device, fitting: bool) -> None:
        self._session, self._device, self._fitting = session, device, fitting
        self._free: list[Any] = []
        self._made = 0
        self._step: _Step | None = None
        self._open: list[str] = []
        self._pending: collections.deque[_Step] = collections.deque()
        self._reference: tuple[Any, int] | None = None  # an event that is done, and its time on the host's clock
        self._slow: set[str] = set()
        self._next_ns = 0
        self._seen = self._timed = self._wall_ns = 0
        self._actions: dict[str, Record] = {}
        self._spans: list[list[list[Any]]] = []
        session.sections["cuda"] = self._snapshot

    def watch(self, action: Action) -> Hooks | None:
        standard = action.is_fetch or action.name == GRADIENT_SYNC or (action.hook in _ALWAYS and not action.is_users)
        if not standard and action.name not in self._slow:
            return None

        def started() -> None:
            if self._step is not None:
                self._open.append(action.name)
                self._mark()

        def stopped(token: object) -> None:
            if self._step is not None and action.name in self._open:
                del self._open[self._open.index(action.name) :]
                self._mark()

        return started, stopped

    def begin_step(self, loop: str, step: int) -> None:
        self._seen += 1
        if self._seen & (self._seen - 1) == 0 or self._seen % 4096 == 0:
            self._find_slow_actions()
        now_ns = self._session.recorder.now_ns()
        if now_ns < self._next_ns or self._device.is_capturing():
            return
        self._read_finished()
        if len(self._free) + POOL_SIZE - self._made >= MARKS_PER_STEP:
            self._next_ns = now_ns + MIN_INTERVAL_NS
            self._step, self._open = _Step(loop, step, self._device.is_idle()), [loop_action(loop, "batch")]
            self._mark()

    def end_step(self, loop: str, step: int) -> None:
        if self._session.samples is None:
            self._seen -= 1
        if (timed := self._step) is not None:
            self._mark()
            self._step, timed.memory = None, self._device.memory()
            timed.whole &= self._session.samples is not None
            self._pending.append(timed)

    def close(self) -> None:
        if not self._device.is_capturing():
            self._read_finished()

    def _find_slow_actions(self) -> None:
        """Hooks get events only once they have proved slow, which is how one that waits for the device looks."""
        actions = self._session.recorder.snapshot()["actions"]
        slow = {
            name
            for name, count, total_ns, *_ in actions
            if count and total_ns / count >= _SLOW_ACTION_NS and parse(name).kind not in ("Loop", "Trainer", "Profiler")
        }
        if slow - self._slow:
            self._slow |= slow
            self._session.recorder.span.cache_clear()

    def _mark(self) -> None:
        step = self._step
        assert step is not None
        if len(step.marks) >= MARKS_PER_STEP or self._device.is_capturing():
            step.whole = False
            return
        if not self._free:
            self._free.append(self._device.new_event())
            self._made += 1
        event, host_ns = self._free.pop(), self._session.recorder.now_ns()
        self._device.record(event)
        step.marks.append(_Mark(event, host_ns, self._open[-1]))

    def _read_finished(self) -> None:
        while self._pending and all(self._device.is_done(mark.event) for mark in reversed(self._pending[0].marks)):
            step = self._pending.popleft()
            events = [mark.event for mark in step.marks]
            if step.whole:
                times_ns = self._place(step)
                self._add(step, times_ns)
                self._free += [self._reference[0]] if self._reference else []
                self._reference = (events.pop(), times_ns[-1])
            self._free += events

    def _place(self, step: _Step) -> list[int]:
        """When the device reached each mark, on the host's clock.

        The reference moves along from step to step, since elapsed times are single floats and the clocks drift.
        It is set afresh whenever the device was idle, and no mark can be reached before it was queued.
        """
        first = step.marks[0]
        start_ns = first.host_ns
        if self._reference is not None and not step.began_idle:
            start_ns = self._reference[1] + self._device.elapsed_ns(self._reference[0], first.event)
        times_ns = [start_ns + self._device.elapsed_ns(first.event, mark.event) for mark in step.marks]
        early_ns = max(0, *(mark.host_ns - time_ns for mark, time_ns in zip(step.marks, times_ns, strict=True)))
        return [time_ns + early_ns for time_ns in times_ns]

    def _add(self, step: _Step, times_ns: list[int]) -> None:
        idle_ns = work_ns = 0
        spans = []
        for (mark, reached_ns), (after, left_ns) in itertools.pairwise(zip(step.marks, times_ns, strict=True)):
            figures = self._figures(mark.action, step.loop)
            host_ns, device_ns = after.host_ns - mark.host_ns, max(0, left_ns - reached_ns)
            queued_ns, drained = min(host_ns, reached_ns - mark.host_ns), left_ns - after.host_ns < _CAUGHT_UP_NS
            launches = figures["phase"] in _LAUNCH_KERNELS
            idle = 0 if launches or not drained else device_ns
            # A wait ends when the queue does. A hook that goes on long after that was working, and hid the queue.
            waited = drained and queued_ns >= _QUEUED_NS and (launches or host_ns < 1.25 * queued_ns + _QUEUED_NS)
            waited &= figures["phase"] not in ("communication", "data")
            values = (host_ns, device_ns, queued_ns, idle, queued_ns * waited, waited, drained, 1)
            for key, value in zip(_FIGURES, values, strict=True):
                figures[key] += value
            idle_ns += idle
            if figures["phase"] != "communication" and not idle:
                work_ns += device_ns
                spans.append([mark.action, reached_ns, device_ns])
        self._timed += 1
        self._wall_ns += step.marks[-1].host_ns - step.marks[0].host_ns
        self._spans = [
            *self._spans[: _KEPT_STEPS // 2],
            *self._spans[_KEPT_STEPS // 2 :][1 - _KEPT_STEPS // 2 :],
            spans,
        ]
        self._session.add_row(
            "cuda", LOOPS.index(step.loop), step.index, work_ns // 1000, idle_ns // 1000, *step.memory
        )

    def _figures(self, name: str, loop: str) -> Record:
        if name not in self._actions:
            phase = parse(name).phase or "other"
            validating = self._fitting and loop in ("validate", "sanity") and phase == "forward"
            self._actions[name] = {"phase": "validation" if validating else phase, **dict.fromkeys(_FIGURES, 0)}
        return self._actions[name]

    def _snapshot(self) -> Record:
        return {
            "name": self._device.name,
            "total_bytes": self._device.total_bytes,
            "timed_steps": self._timed,
            "skipped_steps": self._seen - self._timed,
            "wall_ns": self._wall_ns,
            "actions": {name: dict(figures) for name, figures in dict(self._actions).items()},
            "spans": [span for spans in self._spans for span in spans],
        }
