"""Open and close windows between batches. One tool runs at a time; a window that finds another open waits."""

from __future__ import annotations

import collections
import contextlib
import shutil
import sys
import tempfile
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from lightning_prof import action_names, dynamo
from lightning_prof.capture.results import Results
from lightning_prof.capture.spec import Capture
from lightning_prof.capture.tools.tool import Unavailable, tool_class
from lightning_prof.capture.triggers import AtBatch
from lightning_prof.capture.window import OpenWindow, Window
from lightning_prof.faults import describe
from lightning_prof.probes.training import Training
from lightning_prof.recording.session import NEVER, Loop, Session
from lightning_prof.store.state import CaptureEntry

_NAME = "Scheduling captures"


class Scheduler:
    """Decides which capture runs in each step. Only `post` may be called from another thread."""

    def __init__(self, session: Session, results: Results, main_loop: str, training: Training) -> None:
        self._session = session
        self._results = results
        self._main_loop = main_loop
        self.training = training
        self._windows: list[Window] = []
        self._inbox: collections.deque[Callable[[], object]] = collections.deque()
        self._open_windows: dict[str, OpenWindow] = {}  # by loop
        self._running: OpenWindow | None = None  # the one whose tool is running
        self._stops: dict[Window, int] = {}  # the number of steps after which each ends training
        self._overhead_span = session.recorder.plain_span(action_names.CAPTURE)
        self._error_before_stage = sys.exc_info()[1]  # a job may train again inside an `except`
        session.gate = self

    @property
    def active(self) -> Capture | None:
        opened = self._running
        if opened is None or opened.is_warm_up:
            return None
        return opened.window.capture

    def add(self, window: Window) -> None:
        """Schedule a window. Raises Unavailable if its tool cannot run here.

        Its `stop_after` applies even then, since the other ranks will stop.
        """
        capture = window.capture
        if capture.ranks is not None and self._session.rank not in capture.ranks:
            return
        if capture.stop_after:
            start = max(capture.start or 0, self._session.loops[capture.loop].count)
            self._stops[window] = start + (capture.length or 0)
            self._set_gates()
        tool_class(capture.tool).check()
        dynamo.hide_our_code()  # the tool's module may be new
        self._windows.append(window)
        self._set_gates()

    def remove(self, window: Window) -> None:
        """Unschedule a window. If it is open, it is closed and written."""
        self._stops.pop(window, None)
        if window in self._windows:
            self._windows.remove(window)
            opened = self._open_windows.get(window.capture.loop)
            if opened is not None and opened.window is window:
                self._end(opened)

    def post(self, change: Callable[[], object]) -> None:
        """Have the training thread make a change before its next step."""
        self._inbox.append(change)
        for loop in self._session.loops.values():
            loop.gate_at = 0

    def begin(self) -> None:
        """Start a tool that covers the start-up, if its window is the first of the run."""
        with self._session.faults.guard(_NAME):
            first = next((each for each in self._due(self._main_loop, 0) if isinstance(each.trigger, AtBatch)), None)
            if self._open_windows or not first or not tool_class(first.capture.tool).covers_start_and_end:
                return
            if first.trigger.opens(0, 0):
                self._open(first, 0, is_warm_up=False)
                self._switch_to(self._open_windows.get(self._main_loop))

    def enter_loop(self, loop: str) -> None:
        if self._session.step is not None:
            return
        if self._running is not self._open_windows.get(loop):
            self._switch_to(None)
        if loop == "train" or self._session.loops[loop].count or self.training.is_about_to_fail():
            return
        if (due := self._due(loop, 0)) and all(each.is_preset for each in due):
            # As with Lightning's class, an evaluation loop's first trace has hooks such as on_validation_start.
            self._choose(loop, 0)
            self._switch_to(self._open_windows.get(loop))

    def leave_loop(self, loop: str) -> None:
        if self._session.step is not None:
            return
        opened = self._open_windows.get(loop)
        if opened is not None and opened.window.is_preset and not opened.steps:  # the loop had no batch
            self._discard(opened)
        if loop == self._main_loop:
            return
        if self._is_failing():
            self.post(self._end_completed)
            return
        outer = self._open_windows.get(self._main_loop)
        self._switch_to(outer if outer and outer.tool.covers_start_and_end else None)

    def before_step(self, loop: Loop) -> bool:
        """Open the window that is due, if any. Returns whether the step is captured."""
        with self._session.faults.guard(_NAME):
            if self.training.is_about_to_fail():  # Lightning may still validate before it raises
                if self._running is not self._open_windows.get(loop.name):
                    self._switch_to(None)
                return self._running is not None
        while self._inbox:
            with self._session.faults.guard(_NAME):
                self._inbox.popleft()()
        with self._session.faults.guard(_NAME):
            self._choose(loop.name, loop.count)
            self._switch_to(self._open_windows.get(loop.name))
        return self._running is not None

    def after_step(self, loop: Loop, had_batch: bool) -> None:
        with self._session.faults.guard("Stopping after a capture"):  # whatever else fails, all ranks must stop
            if loop.count >= self._stop_step(loop.name):
                self.training.stop_training()
        with self._session.faults.guard(_NAME):
            if had_batch:
                self._count_step(loop)
            self._set_gates()

    def pause(self) -> None:
        for opened in list(self._open_windows.values()):
            self._end(opened, run_ended=True)

    def close(self, loops: Sequence[str]) -> None:
        """Close and write all open windows. `loops` are those that this stage could have run."""
        self._error_before_stage = None
        self._inbox.clear()
        for opened in list(self._open_windows.values()):
            if opened.is_warm_up:
                self._end_warm_up(opened)
            else:
                self._end(opened, run_ended=not opened.is_over)
        for window in self._windows:
            if window.fallback is not None:
                self._end(window.fallback, run_ended=True)
            elif not window.has_opened:
                self._report_unopened(window, loops)
        self._windows.clear()
        self._stops.clear()
        with self._overhead_span:
            self._results.wait()

    def _report_unopened(self, window: Window, loops: Sequence[str]) -> None:
        capture = window.capture
        count = self._session.loops[capture.loop].count
        why = f"{'The schedule' if window.is_preset else capture} opened no window in {count} {capture.loop} steps."
        window.on_failed(why)
        if capture.loop in loops and not capture.when and (count or not window.is_preset):
            self._session.faults.note(why)

    def _is_failing(self) -> bool:
        """Whether an exception is propagating, or about to. Writing a window takes seconds, so it must then wait.

        The user's exception handlers have to run first.
        """
        error = sys.exc_info()[1]
        return (error is not None and error is not self._error_before_stage) or self.training.is_about_to_fail()

    def _stop_step(self, loop: str) -> int:
        return min((steps for window, steps in self._stops.items() if window.capture.loop == loop), default=NEVER)

    def _due(self, loop: str, step: int) -> list[Window]:
        """The loop's windows that may open at this step, urgent ones first."""
        due = [each for each in self._windows if each.capture.loop == loop and each.trigger.next_step <= step]
        return [each for each in due if each.is_urgent] + [each for each in due if not each.is_urgent]

    def _choose(self, loop: str, step: int) -> None:
        current = self._open_windows.get(loop)
        due = self._due(loop, step)
        for window in due:
            may_open = current is None or current.is_warm_up or (window.is_urgent and not current.window.is_urgent)
            due_at = window.trigger.next_step
            if may_open and window.trigger.opens(step, self._now_s()):
                self._preempt_for(window, current)
                if window.capture.start is not None and due_at < step:
                    self._session.faults.note(f"{window.capture} opened late, at step {step}.", repr(window.capture))
                self._open(window, step, is_warm_up=False)
                return
        if current is not None and current.is_warm_up and not current.window.trigger.warms_up(step):
            self._end_warm_up(current)
        if loop not in self._open_windows and (warming := [each for each in due if each.trigger.warms_up(step)]):
            self._open(warming[0], step, is_warm_up=True)

    def _preempt_for(self, window: Window, current: OpenWindow | None) -> None:
        if window.fallback is not None:
            self._discard(window.fallback)
        if current is None:
            return
        if current.window is window:  # its own warm-up
            self._discard(current)
        elif current.is_warm_up:
            self._end_warm_up(current)
        else:
            self._end(current)

    def _count_step(self, loop: Loop) -> None:
        opened = self._open_windows.get(loop.name)
        step = loop.count - 1
        if opened is None:
            wall_s = (self._session.recorder.clock() - self._session.step_started_ns) / 1e9
            for window in self._due(loop.name, step):
                window.trigger.on_uncaptured_step(wall_s)
            return
        window = opened.window
        opened.steps += 1
        window.on_step(opened.steps)
        if opened.is_warm_up:
            return
        is_failing = self._is_failing()
        opened.is_over = window.trigger.closes(step, opened.steps, self._now_s() - opened.opened_s)
        if not opened.is_over and not is_failing:
            with self._guard_tool(window, opened):
                opened.tool.check_limits()
        if opened.tool.ended_early and not opened.is_over:
            opened.is_over = True
            window.trigger.on_ended_early()
        if is_failing:
            self.post(self._end_completed)  # for when the error is caught, and training goes on
        else:
            self._end_completed()

    def _end_completed(self) -> None:
        for opened in [each for each in self._open_windows.values() if each.is_over]:
            self._end(opened)

    def _set_gates(self) -> None:
        for name, loop in self._session.loops.items():
            due = [each.trigger.next_step for each in self._windows if each.capture.loop == name]
            loop.gate_at = 0 if name in self._open_windows else min([*due, self._stop_step(name) - 1])
            if self._inbox:  # read after the write above, so that a concurrent `post` is never lost
                loop.gate_at = 0

    def _open(self, window: Window, step: int, is_warm_up: bool) -> None:
        capture = window.capture
        window.has_opened |= not is_warm_up
        with self._guard_tool(window):
            folder = Path(tempfile.mkdtemp(prefix="lightning-prof-"))
            tool = tool_class(capture.tool)(capture.options, folder, self.training.model())
            tool.name = f"The {capture.tool} capture"
            self._open_windows[capture.loop] = OpenWindow(window, tool, step, self._now_s(), is_warm_up)

    def _switch_to(self, opened: OpenWindow | None, keep: bool = True) -> None:
        """Stop the running tool and start that of `opened`. With None, no tool runs."""
        if opened is self._running:
            return
        recorder = self._session.recorder
        if (current := self._running) is not None:
            self._running = None
            recorder.detach(current.tool)
            with self._guard_tool(current.window, current):
                current.tool.should_defer_work = self._is_failing()
                current.tool.stop(keep)
            recorder.notify_tool_change(None)
        if opened is not None:
            with self._guard_tool(opened.window, opened):
                self._running = opened
                if not opened.tool.ended_early:
                    self._results.wait()  # reading the last trace would show in this capture
                    recorder.notify_tool_change(opened.tool)
                    opened.tool.start()
                    recorder.attach(opened.tool)

    def _end_warm_up(self, warm_up: OpenWindow) -> None:
        if not warm_up.window.trigger.keeps_warm_up:
            self._discard(warm_up)
        elif self._stop_and_forget(warm_up, keep=True):
            warm_up.window.fallback = warm_up

    def _stop_and_forget(self, opened: OpenWindow, keep: bool) -> bool:
        """Stop an opening's tool and forget it. False if it was lost to a fault."""
        window = opened.window
        if self._running is opened:
            self._switch_to(None, keep)
        if self._open_windows.get(window.capture.loop) is opened:
            del self._open_windows[window.capture.loop]
        if window.fallback is opened:
            window.fallback = None
        return opened.tool.folder.exists()

    def _discard(self, opened: OpenWindow) -> None:
        self._stop_and_forget(opened, keep=False)
        shutil.rmtree(opened.tool.folder, ignore_errors=True)

    def _end(self, opened: OpenWindow, run_ended: bool = False) -> None:
        window = opened.window
        capture = window.capture
        tool = opened.tool
        if not self._stop_and_forget(opened, keep=True):
            return
        if tool.ended_early:
            last = opened.start + opened.steps - 1
            self._session.faults.warn(
                f"{tool.name} ends early, in {capture.loop} step {last}: {tool.ended_early}", tool.name
            )
        with self._guard_tool(window, opened):
            entry = CaptureEntry(
                tool=capture.tool,
                loop=capture.loop,
                start=opened.start,
                steps=opened.steps,
                when=capture.when,
                request=window.request,
            )
            output = tool.finish(run_ended)
            self._results.add(entry, output, window, window.on_finished(tool))
        if window.trigger.next_step == NEVER and window in self._windows and not run_ended:
            self._windows = [each for each in self._windows if each is not window]

    @contextlib.contextmanager
    def _guard_tool(self, window: Window, opened: OpenWindow | None = None) -> Iterator[None]:
        """Count the block as profiler overhead, and catch a tool's errors: a window whose tool fails never reopens."""
        try:
            with self._overhead_span:
                yield
        except Exception as error:
            name = f"The {window.capture.tool} capture"
            if isinstance(error, Unavailable):
                self._session.faults.warn(f"{name} stands back: {error}", name)
                window.on_failed(f"{name} could not be taken: {error}")
            else:
                self._session.faults.fail(name, error)
                window.on_failed(f"{name} could not be taken: {describe(error)}")
            window.trigger.next_step = NEVER
            window.has_opened = True
            if opened is not None:
                self._discard(opened)

    def _now_s(self) -> float:
        return self._session.recorder.now_ns() / 1e9
