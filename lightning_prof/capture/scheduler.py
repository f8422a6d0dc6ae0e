"""Open and close windows between batches. One tool runs at a time; a window that finds another open waits."""

from __future__ import annotations

import collections
import contextlib
import shutil
import tempfile
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from lightning_prof import actions
from lightning_prof.capture.results import Export, Results
from lightning_prof.capture.spec import Capture
from lightning_prof.capture.tool import Tool, Unavailable, tool_class
from lightning_prof.capture.triggers import AtBatch, Trigger, trigger_for
from lightning_prof.recording.session import NEVER, Loop, Session
from lightning_prof.store.run import Record


@dataclass(eq=False)
class Window:
    """A Capture in one run. `report` hears of its progress, and `exports` can add copies of its files."""

    trigger: Trigger
    request: str | None = None
    report: Callable[[Record], object] = lambda progress: None
    exports: Callable[[Tool, str], Sequence[Export]] = lambda tool, loop: ()
    preset: bool = False  # a profiler's own, for a loop that the stage may not have
    opened: bool = False
    reserve: Shot | None = None  # a warm-up that is written if the window itself never opens

    @classmethod
    def of(cls, capture: Capture, **fields: Any) -> Window:
        return cls(trigger_for(capture), **fields)

    @property
    def capture(self) -> Capture:
        return self.trigger.capture


@dataclass(eq=False)
class Shot:
    """One opening of a window."""

    window: Window
    tool: Tool
    start: int
    opened_s: float
    warm_up: bool
    steps: int = 0


class Scheduler:
    def __init__(self, session: Session, results: Results, main_loop: str, save: Callable[[], None]) -> None:
        self.model: Any = None
        self.stop_training: Callable[[], None] = lambda: None
        self._session, self._results, self._main_loop, self._save = session, results, main_loop, save
        self._windows: list[Window] = []
        self._inbox: collections.deque[Callable[[], object]] = collections.deque()
        self._shots: dict[str, Shot] = {}
        self._running: Shot | None = None
        self._stops: dict[str, int] = {}
        self._own_time = session.recorder.plain_span(actions.PROFILER)
        session.gate = self

    @property
    def active(self) -> Capture | None:
        shot = self._running
        return None if shot is None or shot.warm_up else shot.window.capture

    def add(self, window: Window) -> None:
        """Raises Unavailable if the tool cannot run here."""
        capture = window.capture
        if capture.ranks is not None and self._session.rank not in capture.ranks:
            return
        tool_class(capture.tool).check()
        self._windows.append(window)
        if capture.stop_after:
            end = max(capture.start or 0, self._session.loops[capture.loop].count) + (capture.length or 0)
            self._stops[capture.loop] = min(end, self._stops.get(capture.loop, NEVER))
        self._set_gates()

    def remove(self, window: Window) -> None:
        """No further openings. An open window is closed and written."""
        if window in self._windows:
            self._windows.remove(window)
            if (shot := self._shots.get(window.capture.loop)) and shot.window is window:
                self._end(shot)
            if window.capture.stop_after:
                self._stops.pop(window.capture.loop, None)

    def post(self, change: Callable[[], object]) -> None:
        """From any thread: have the training thread make a change before its next step."""
        self._inbox.append(change)
        for loop in self._session.loops.values():
            loop.gate_at = 0

    def begin(self) -> None:
        """Start a tool that covers the start-up, if its window is the first of the run."""
        with self._session.faults.guard("Scheduling captures"):
            first = next((each for each in self._due(self._main_loop, 0) if isinstance(each.trigger, AtBatch)), None)
            if self._shots or not first or not tool_class(first.capture.tool).covers_start_and_end:
                return
            if first.trigger.opens(0, 0):
                self._open(first, 0, warm_up=False)
                self._run(self._shots.get(self._main_loop))

    def enter_loop(self, loop: str) -> None:
        if self._running is not self._shots.get(loop) and self._session.step is None:
            self._run(None)

    def leave_loop(self, loop: str) -> None:
        if loop != self._main_loop and self._session.step is None:
            outer = self._shots.get(self._main_loop)
            self._run(outer if outer and outer.tool.covers_start_and_end else None)

    def before_step(self, loop: Loop) -> bool:
        with self._session.faults.guard("Scheduling captures"):
            while self._inbox:
                self._inbox.popleft()()
            self._choose(loop.name, loop.count)
            self._run(self._shots.get(loop.name))
        return self._running is not None

    def after_step(self, loop: Loop, had_batch: bool) -> None:
        with self._session.faults.guard("Scheduling captures"):
            if had_batch:
                self._count(loop)
            if loop.count >= self._stops.get(loop.name, NEVER):
                self.stop_training()
        self._set_gates()

    def close(self, loops: Sequence[str]) -> None:
        """Write what is open. `loops` are those that this stage could have run."""
        for shot in list(self._shots.values()):
            if shot.warm_up:
                self._retire(shot)
            else:
                self._end(shot, run_ended=True)
        for window in self._windows:
            if window.reserve is not None:
                self._end(window.reserve, run_ended=True)
            elif not window.opened:
                count = self._session.loops[window.capture.loop].count
                what = "The schedule" if window.preset else window.capture
                why = f"{what} opened no window in {count} {window.capture.loop} steps."
                window.report({"error": why})
                if window.capture.loop in loops and not window.capture.when and (count or not window.preset):
                    self._session.faults.note(why)
        self._windows.clear()
        self.model, self.stop_training = None, lambda: None

    def _due(self, loop: str, step: int) -> list[Window]:
        due = [each for each in self._windows if each.capture.loop == loop and each.trigger.next_step <= step]
        return sorted(due, key=lambda each: not _outranks(each))

    def _choose(self, loop: str, step: int) -> None:
        shot, due, now_s = self._shots.get(loop), self._due(loop, step), self._now_s()
        for window in due:
            free = shot is None or shot.warm_up or (_outranks(window) and not _outranks(shot.window))
            due_at = window.trigger.next_step
            if free and window.trigger.opens(step, now_s):
                if window.reserve is not None:
                    self._discard(window.reserve)
                if shot is not None:
                    (self._discard if shot.window is window else self._retire if shot.warm_up else self._end)(shot)
                if window.capture.start is not None and due_at < step:
                    self._session.faults.note(f"{window.capture} opened late, at step {step}.", repr(window.capture))
                self._open(window, step, warm_up=False)
                return
        if shot is not None and shot.warm_up and not shot.window.trigger.warms_up(step):
            self._retire(shot)
        if loop not in self._shots and (warming := [each for each in due if each.trigger.warms_up(step)]):
            self._open(warming[0], step, warm_up=True)

    def _count(self, loop: Loop) -> None:
        shot = self._shots.get(loop.name)
        if shot is None:
            wall_s = (self._session.recorder.clock() - self._session.step_started_ns) / 1e9
            for window in self._due(loop.name, loop.count - 1):
                window.trigger.saw(wall_s)
            return
        shot.steps += 1
        shot.window.report({"steps": shot.steps})
        if not shot.warm_up and shot.window.trigger.closes(loop.count - 1, shot.steps, self._now_s() - shot.opened_s):
            self._end(shot)

    def _set_gates(self) -> None:
        for name, loop in self._session.loops.items():
            due = [each.trigger.next_step for each in self._windows if each.capture.loop == name]
            loop.gate_at = 0 if name in self._shots else min([*due, self._stops.get(name, NEVER) - 1])
            if self._inbox:  # read after the write above, so that a concurrent `post` is never lost
                loop.gate_at = 0

    def _open(self, window: Window, step: int, warm_up: bool) -> None:
        capture = window.capture
        window.opened |= not warm_up
        with self._tool_fault(window):
            folder = Path(tempfile.mkdtemp(prefix="lightning-prof-"))
            tool = tool_class(capture.tool)(capture.options, folder, self.model)
            tool.name = f"The {capture.tool} capture"
            self._shots[capture.loop] = Shot(window, tool, step, self._now_s(), warm_up)

    def _run(self, shot: Shot | None, keep: bool = True) -> None:
        """Make this the shot whose tool is running."""
        if shot is self._running:
            return
        if (current := self._running) is not None:
            self._running = None
            self._session.recorder.detach(current.tool)
            with self._tool_fault(current.window, current):
                current.tool.stop(keep)
            self._session.recorder.yield_to(None)
        if shot is not None:
            with self._tool_fault(shot.window, shot):
                self._running = shot
                self._session.recorder.yield_to(shot.tool)
                shot.tool.start()
                self._session.recorder.attach(shot.tool)

    def _retire(self, warm_up: Shot) -> None:
        if not warm_up.window.trigger.keeps_warm_up:
            self._discard(warm_up)
        elif self._take_out(warm_up, keep=True):
            warm_up.window.reserve = warm_up

    def _take_out(self, shot: Shot, keep: bool) -> bool:
        """Stop a shot and forget it. False if it was lost to a fault."""
        if self._running is shot:
            self._run(None, keep)
        if self._shots.get(shot.window.capture.loop) is shot:
            del self._shots[shot.window.capture.loop]
        if shot.window.reserve is shot:
            shot.window.reserve = None
        return shot.tool.folder.exists()

    def _discard(self, shot: Shot) -> None:
        self._take_out(shot, keep=False)
        shutil.rmtree(shot.tool.folder, ignore_errors=True)

    def _end(self, shot: Shot, run_ended: bool = False) -> None:
        window, capture = shot.window, shot.window.capture
        if not self._take_out(shot, keep=True):
            return
        with self._tool_fault(window, shot):
            main, result = shot.tool.finish(run_ended)
            entry = {"tool": capture.tool, "loop": capture.loop, "start": shot.start, "steps": shot.steps}
            entry.update(when=capture.when, request=window.request)
            self._results.add(entry, result, shot.tool.folder, main, window.exports(shot.tool, capture.loop))
            window.report({"done": True})
            self._save()
        if window.trigger.next_step == NEVER and window in self._windows and not run_ended:
            self._windows.remove(window)

    @contextlib.contextmanager
    def _tool_fault(self, window: Window, shot: Shot | None = None) -> Iterator[None]:
        """Counts a tool's own work as the profiler's. A tool that fails loses its window, and gets no other."""
        try:
            with self._own_time:
                yield
        except Exception as error:
            name = f"The {window.capture.tool} capture"
            if isinstance(error, Unavailable):
                self._session.faults.warn(f"{name} stands back: {error}", name)
            else:
                self._session.faults.fail(name, error)
            window.trigger.next_step, window.opened = NEVER, True
            window.report({"error": f"{name} could not be taken: {error}"})
            if shot is not None:
                self._discard(shot)

    def _now_s(self) -> float:
        return self._session.recorder.now_ns() / 1e9


def _outranks(window: Window) -> bool:
    """A request cuts an open window short, since someone is waiting; so does stop_after, which cannot come later."""
    return window.request is not None or window.capture.stop_after
