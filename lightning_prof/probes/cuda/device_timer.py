"""Time on an asynchronous device, from events that are read once they are done. Nothing here ever waits for it."""

from __future__ import annotations

import collections
import copy
import itertools
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

from lightning_prof import action_names
from lightning_prof.action_names import GRADIENT_SYNC, parse
from lightning_prof.actions import LOOPS, Action, Role
from lightning_prof.recording.observer import Hooks, Observer
from lightning_prof.recording.session import Session
from lightning_prof.store.state import Cuda, DeviceFigures, DeviceSpan, State

POOL_SIZE = 512
MARKS_PER_STEP = 64
_MARKS_FOR_THE_CORE = 24  # hooks and collectives leave these to the main parts of a step
MIN_INTERVAL_NS = 10_000_000  # timing a step costs some 200 us, so of very short steps only some are timed
_CAUGHT_UP_NS = 100_000  # an idle device reaches an event within this time
_QUEUED_NS = 500_000
_SLOW_ACTION_NS = 200_000
_RECHECK_SLOW_EVERY = 4096  # steps, and before that at each power of two
_LAUNCH_KERNELS = ("forward", "backward", "optimizer", "transfer", "communication", "validation")
_KEPT_STEPS = 4  # whose spans are kept: this many first ones, and as many latest

_inherited: list[object] = []  # by a forked worker


def keep_in_worker(retainer: object) -> None:
    """To free an event or pinned memory calls CUDA, which aborts a forked process. So there they are never freed."""
    _inherited.append(retainer)


class DeviceMemory(NamedTuple):
    allocated_bytes: int
    reserved_bytes: int
    peak_bytes: int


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

    def memory(self) -> DeviceMemory: ...


class _Mark(NamedTuple):
    event: Any
    host_ns: int
    action: str  # what runs from here to the next mark


class _Reference(NamedTuple):
    event: Any  # one that is done
    host_ns: int  # its time on the host's clock


@dataclass
class _Step:
    loop: str
    index: int
    began_idle: bool
    marks: list[_Mark] = field(default_factory=list)
    memory: DeviceMemory | None = None
    whole: bool = True


class DeviceTimer(Observer):
    name = "Timing the device"
    other_threads = (GRADIENT_SYNC,)  # it starts on autograd's thread, which is on the caller's stream by then

    def __init__(self, session: Session, device: Device, fitting: bool) -> None:
        self.latest_memory: DeviceMemory | None = None
        self._session = session
        self._device = device
        self._fitting = fitting
        self._free: list[Any] = []
        self._made = 0
        self._step: _Step | None = None
        self._open: list[str] = []
        self._pending: collections.deque[_Step] = collections.deque()
        self._reference: _Reference | None = None
        self._slow: set[str] = set()
        self._next_ns = 0
        self._seen = self._timed = self._wall_ns = 0
        self._actions: dict[str, DeviceFigures] = {}
        self._spans: list[list[DeviceSpan]] = []  # by step

    def watch(self, action: Action) -> Hooks | None:
        is_core = action.is_core or action.name == GRADIENT_SYNC
        if not (is_core or action.phase == "communication" or action.name in self._slow):
            return None
        most_marks = MARKS_PER_STEP if is_core else MARKS_PER_STEP - _MARKS_FOR_THE_CORE

        def started() -> None:
            if self._step is not None and len(self._step.marks) < most_marks:
                self._open.append(action.name)
                self._mark()

        def stopped(token: object) -> None:
            if self._step is not None and action.name in self._open:
                del self._open[self._open.index(action.name) :]
                self._mark()

        return started, stopped

    def begin_step(self, loop: str, step: int) -> None:
        self._seen += 1
        if self._seen.bit_count() == 1 or self._seen % _RECHECK_SLOW_EVERY == 0:
            self._find_slow_actions()
        now_ns = self._session.recorder.now_ns()
        if now_ns < self._next_ns or self._device.is_capturing():
            return
        self._read_finished()
        if len(self._free) + POOL_SIZE - self._made >= MARKS_PER_STEP:
            self._next_ns = now_ns + MIN_INTERVAL_NS
            self._step = _Step(loop, step, self._device.is_idle())
            self._open = [action_names.batch(loop)]
            self._mark()

    def end_step(self, loop: str, step: int) -> None:
        if self._session.samples is None:
            self._seen -= 1
        if (timed := self._step) is not None:
            self._mark()
            self._step = None
            timed.memory = self.latest_memory = self._device.memory()
            timed.whole &= self._session.samples is not None
            self._pending.append(timed)

    def leave_out_step(self) -> None:
        """The host is compiling. The device stands still then, inside an action that would count as its work."""
        if (step := self._step) is not None:
            step.whole = False

    def forked(self) -> None:
        keep_in_worker(self)

    def close(self) -> None:
        """The events go now. Left to the collector, they could go in a worker that is forked later."""
        try:
            if not self._device.is_capturing():
                self._read_finished()
        finally:
            self._step = self._reference = None
            self._pending.clear()
            self._free.clear()

    def _find_slow_actions(self) -> None:
        """Hooks get events only once they have proved slow, which is how one that waits for the device looks."""
        slow = set()
        for stats in self._session.recorder.snapshot().actions:
            action = parse(stats.name)
            holds_others = action.is_of_a_loop or action.role in (Role.CONTAINER, Role.PROFILER)
            if stats.calls and stats.total_ns / stats.calls >= _SLOW_ACTION_NS and not holds_others:
                slow.add(stats.name)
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
        event = self._free.pop()
        host_ns = self._session.recorder.now_ns()
        self._device.record(event)
        step.marks.append(_Mark(event, host_ns, self._open[-1]))

    def _read_finished(self) -> None:
        while self._pending and all(self._device.is_done(mark.event) for mark in reversed(self._pending[0].marks)):
            step = self._pending.popleft()
            events = [mark.event for mark in step.marks]
            if step.whole:
                times_ns = self._place(step)
                self._add(step, times_ns)
                if self._reference is not None:
                    self._free.append(self._reference.event)
                self._reference = _Reference(events.pop(), times_ns[-1])
            self._free += events

    def _place(self, step: _Step) -> list[int]:
        """When the device reached each mark, on the host's clock.

        The reference moves along from step to step, since elapsed times are single floats and the clocks drift.
        It is set afresh whenever the device was idle, and no mark can be reached before it was queued.
        """
        first = step.marks[0]
        start_ns = first.host_ns
        if self._reference is not None and not step.began_idle:
            start_ns = self._reference.host_ns + self._device.elapsed_ns(self._reference.event, first.event)
        times_ns = [start_ns + self._device.elapsed_ns(first.event, mark.event) for mark in step.marks]
        early_ns = max(0, *(mark.host_ns - time_ns for mark, time_ns in zip(step.marks, times_ns, strict=True)))
        return [time_ns + early_ns for time_ns in times_ns]

    def _add(self, step: _Step, times_ns: list[int]) -> None:
        idle_ns = 0
        working = []
        for (mark, reached_ns), (after, left_ns) in itertools.pairwise(zip(step.marks, times_ns, strict=True)):
            figures = self._figures(mark.action, step.loop)
            span = DeviceSpan(mark.action, reached_ns, max(0, left_ns - reached_ns))
            if _add_stretch(figures, mark.host_ns, after.host_ns, span):
                idle_ns += span.duration_ns
            elif figures.phase != "communication":
                working.append(span)
        self._timed += 1
        self._wall_ns += step.marks[-1].host_ns - step.marks[0].host_ns
        later = [*self._spans[_KEPT_STEPS:], working]
        self._spans = self._spans[:_KEPT_STEPS] + later[-_KEPT_STEPS:]
        work_ns = sum(span.duration_ns for span in working)
        assert step.memory is not None
        self._session.rows.add(
            "cuda", LOOPS.index(step.loop), step.index, work_ns // 1000, idle_ns // 1000, *step.memory
        )

    def _figures(self, name: str, loop: str) -> DeviceFigures:
        if name not in self._actions:
            phase = parse(name).phase or "other"
            if self._fitting and loop in ("validate", "sanity") and phase == "forward":
                phase = "validation"
            self._actions[name] = DeviceFigures(phase)
        return self._actions[name]

    def store(self, state: State) -> None:
        state.cuda = Cuda(
            name=self._device.name,
            total_bytes=self._device.total_bytes,
            timed_steps=self._timed,
            skipped_steps=self._seen - self._timed,
            wall_ns=self._wall_ns,
            actions={name: copy.copy(figures) for name, figures in dict(self._actions).items()},
            spans=[span for spans in self._spans for span in spans],
        )


def _add_stretch(figures: DeviceFigures, host_start_ns: int, host_end_ns: int, on_device: DeviceSpan) -> bool:
    """Count the time between two marks. Returns whether the device had nothing to do in it."""
    host_ns = host_end_ns - host_start_ns
    queued_ns = min(host_ns, on_device.start_ns - host_start_ns)
    drained = on_device.start_ns + on_device.duration_ns - host_end_ns < _CAUGHT_UP_NS
    launches = figures.phase in _LAUNCH_KERNELS
    # A wait ends when the queue does. A hook that goes on long after that was working, and hid the queue.
    ends_with_queue = launches or host_ns < 1.25 * queued_ns + _QUEUED_NS
    if drained and queued_ns >= _QUEUED_NS and ends_with_queue and figures.phase not in ("communication", "data"):
        figures.waited_ns += queued_ns
        figures.syncs += 1
    figures.host_ns += host_ns
    figures.device_ns += on_device.duration_ns
    figures.queued_ns += queued_ns
    figures.drained += drained
    figures.stretches += 1
    is_idle = drained and not launches
    if is_idle:
        figures.idle_ns += on_device.duration_ns
    return is_idle
