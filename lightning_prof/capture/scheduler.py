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
from lightning_prof.capture.window import Opening, Window
from lightning_prof.faults import describe
from lightning_prof.probes.training import Training
from lightning_prof.recording.session import NEVER, Loop, Session
from lightning_prof.store.state import CaptureEntry

_NAME = "Scheduling captures"


class Scheduler:
    """Only `post` may be called from another thread."""

    def __init__(self, session: Session, results: Results, main_loop: str, training: Training) -> None:
        self._session = session
        self._results = results
        self._main_loop = main_loop
        self.training = training
        self._windows: list[Window] = []
        self._inbox: collections.deque[Callable[[], object]] = collections.deque()
        self._openings: dict[str, Opening] = {}  # by loop
        self._running: Opening | None = None  # the one whose tool is running
        self._stops: dict[Window, int] = {}  # the number of steps after which each ends training
        self._own_time = session.recorder.plain_span(action_names.CAPTURE)
        self._error_around_stage = sys.exc_info()[1]  # a job may train again inside an `except`
        session.gate = self

    @property
    def active(self) -> Capture | None:
        opening = self._running
        if opening is None or opening.is_warm_up:
            return None
        return opening.window.capture

    def add(self, window: Window) -> None:
        """Raises Unavailable if the tool cannot run here. A stop still holds then, since the other ranks make it."""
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
        """No further openings. An open window is closed and written."""
        self._stops.pop(window, None)
        if window in self._windows:
            self._windows.remove(window)
            opening = self._openings.get(window.capture.loop)
            if opening is not None and opening.window is window:
                self._end(opening)

    def post(self, change: Callable[[], object]) -> None:
        """Have the training thread make a change before its next step."""
        self._inbox.append(change)
        for loop in self._session.loops.values():
            loop.gate_at = 0

    def begin(self) -> None:
        """Start a tool that covers the start-up, if its window is the first of the run."""
        with self._session.faults.guard(_NAME):
            first = next((each for each in self._due(self._main_loop, 0) if isinstance(each.trigger, AtBatch)), None)
            if self._openings or not first or not tool_class(first.capture.tool).covers_start_and_end:
                return
            if first.trigger.opens(0, 0):
                self._open(first, 0, is_warm_up=False)
                self._run(self._openings.get(self._main_loop))

    def enter_loop(self, loop: str) -> None:
        if self._session.step is not None:
            return
        if self._running is not self._openings.get(loop):
            self._run(None)
        if loop == "train" or self._session.loops[loop].count or self.training.is_about_to_fail():
            return
        if (due := self._due(loop, 0)) and all(each.is_preset for each in due):
            # As with Lightning's class, an evaluation loop's first trace has hooks such as on_validation_start.
            self._choose(loop, 0)
            self._run(self._openings.get(loop))

    def leave_loop(self, loop: str) -> None:
        if self._session.step is not None:
            return
        opening = self._openings.get(loop)
        if opening is not None and opening.window.is_preset and not opening.steps:  # the loop had no batch
            self._discard(opening)
        if loop == self._main_loop:
            return
        if self._is_failing():
            self.post(self._end_those_that_are_over)
            return
        outer = self._openings.get(self._main_loop)
        self._run(outer if outer and outer.tool.covers_start_and_end else None)

    def before_step(self, loop: Loop) -> bool:
        """Whether the step is captured."""
        with self._session.faults.guard(_NAME):
            if self.training.is_about_to_fail():  # Lightning may still validate before it raises
                if self._running is not self._openings.get(loop.name):
                    self._run(None)
                return self._running is not None
        while self._inbox:
            with self._session.faults.guard(_NAME):
                self._inbox.popleft()()
        with self._session.faults.guard(_NAME):
            self._choose(loop.name, loop.count)
            self._run(self._openings.get(loop.name))
        return self._running is not None

    def after_step(self, loop: Loop, had_batch: bool) -> None:
        with self._session.faults.guard("Stopping after a capture"):  # whatever else fails, all ranks must stop
            if loop.count >= self._stop_of(loop.name):
                self.training.stop_training()
        with self._session.faults.guard(_NAME):
            if had_batch:
                self._count(loop)
            self._set_gates()

    def pause(self) -> None:
        for opening in list(self._openings.values()):
            self._end(opening, run_ended=True)

    def close(self, loops: Sequence[str]) -> None:
        """Write what is open. `loops` are those that this stage could have run."""
        self._error_around_stage = None
        self._inbox.clear()
        for opening in list(self._openings.values()):
            if opening.is_warm_up:
                self._retire(opening)
            else:
                self._end(opening, run_ended=not opening.is_over)
        for window in self._windows:
            if window.reserve is not None:
                self._end(window.reserve, run_ended=True)
            elif not window.has_opened:
                self._tell_of_unopened(window, loops)
        self._windows.clear()
        self._stops.clear()
        with self._own_time:
            self._results.settle()

    def _tell_of_unopened(self, window: Window, loops: Sequence[str]) -> None:
        capture = window.capture
        count = self._session.loops[capture.loop].count
        why = f"{'The schedule' if window.is_preset else capture} opened no window in {count} {capture.loop} steps."
        window.failed(why)
        if capture.loop in loops and not capture.when and (count or not window.is_preset):
            self._session.faults.note(why)

    def _is_failing(self) -> bool:
        """Writing a window takes seconds. While an error is on its way out, the user's handlers must come first."""
        error = sys.exc_info()[1]
        return (error is not None and error is not self._error_around_stage) or self.training.is_about_to_fail()

    def _stop_of(self, loop: str) -> int:
        return min((steps for window, steps in self._stops.items() if window.capture.loop == loop), default=NEVER)

    def _due(self, loop: str, step: int) -> list[Window]:
        """The urgent ones first."""
        due = [each for each in self._windows if each.capture.loop == loop and each.trigger.next_step <= step]
        return [each for each in due if each.is_urgent] + [each for each in due if not each.is_urgent]

    def _choose(self, loop: str, step: int) -> None:
        current = self._openings.get(loop)
        due = self._due(loop, step)
        for window in due:
            may_open = current is None or current.is_warm_up or (window.is_urgent and not current.window.is_urgent)
            due_at = window.trigger.next_step
            if may_open and window.trigger.opens(step, self._now_s()):
                self._make_room_for(window, current)
                if window.capture.start is not None and due_at < step:
                    self._session.faults.note(f"{window.capture} opened late, at step {step}.", repr(window.capture))
                self._open(window, step, is_warm_up=False)
                return
        if current is not None and current.is_warm_up and not current.window.trigger.warms_up(step):
            self._retire(current)
        if loop not in self._openings and (warming := [each for each in due if each.trigger.warms_up(step)]):
            self._open(warming[0], step, is_warm_up=True)

    def _make_room_for(self, window: Window, current: Opening | None) -> None:
        if window.reserve is not None:
            self._discard(window.reserve)
        if current is None:
            return
        if current.window is window:  # its own warm-up
            self._discard(current)
        elif current.is_warm_up:
            self._retire(current)
        else:
            self._end(current)

    def _count(self, loop: Loop) -> None:
        opening = self._openings.get(loop.name)
        step = loop.count - 1
        if opening is None:
            wall_s = (self._session.recorder.clock() - self._session.step_started_ns) / 1e9
            for window in self._due(loop.name, step):
                window.trigger.saw(wall_s)
            return
        window = opening.window
        opening.steps += 1
        window.counted(opening.steps)
        if opening.is_warm_up:
            return
        is_failing = self._is_failing()
        opening.is_over = window.trigger.closes(step, opening.steps, self._now_s() - opening.opened_s)
        if not opening.is_over and not is_failing:
            with self._tool_fault(window, opening):
                opening.tool.check_limits()
        if opening.tool.ended_early and not opening.is_over:
            opening.is_over = True
            window.trigger.cut_short()
        if is_failing:
            self.post(self._end_those_that_are_over)  # for when the error is caught, and training goes on
        else:
            self._end_those_that_are_over()

    def _end_those_that_are_over(self) -> None:
        for opening in [each for each in self._openings.values() if each.is_over]:
            self._end(opening)

    def _set_gates(self) -> None:
        for name, loop in self._session.loops.items():
            due = [each.trigger.next_step for each in self._windows if each.capture.loop == name]
            loop.gate_at = 0 if name in self._openings else min([*due, self._stop_of(name) - 1])
            if self._inbox:  # read after the write above, so that a concurrent `post` is never lost
                loop.gate_at = 0

    def _open(self, window: Window, step: int, is_warm_up: bool) -> None:
        capture = window.capture
        window.has_opened |= not is_warm_up
        with self._tool_fault(window):
            folder = Path(tempfile.mkdtemp(prefix="lightning-prof-"))
            tool = tool_class(capture.tool)(capture.options, folder, self.training.model())
            tool.name = f"The {capture.tool} capture"
            self._openings[capture.loop] = Opening(window, tool, step, self._now_s(), is_warm_up)

    def _run(self, opening: Opening | None, keep: bool = True) -> None:
        """Make this the opening whose tool is running."""
        if opening is self._running:
            return
        recorder = self._session.recorder
        if (current := self._running) is not None:
            self._running = None
            recorder.detach(current.tool)
            with self._tool_fault(current.window, current):
                current.tool.is_in_a_hurry = self._is_failing()
                current.tool.stop(keep)
            recorder.make_way_for(None)
        if opening is not None:
            with self._tool_fault(opening.window, opening):
                self._running = opening
                if not opening.tool.ended_early:
                    self._results.settle()  # reading the last trace would show in this capture
                    recorder.make_way_for(opening.tool)
                    opening.tool.start()
                    recorder.attach(opening.tool)

    def _retire(self, warm_up: Opening) -> None:
        if not warm_up.window.trigger.keeps_warm_up:
            self._discard(warm_up)
        elif self._take_out(warm_up, keep=True):
            warm_up.window.reserve = warm_up

    def _take_out(self, opening: Opening, keep: bool) -> bool:
        """Stop an opening's tool and forget it. False if it was lost to a fault."""
        window = opening.window
        if self._running is opening:
            self._run(None, keep)
        if self._openings.get(window.capture.loop) is opening:
            del self._openings[window.capture.loop]
        if window.reserve is opening:
            window.reserve = None
        return opening.tool.folder.exists()

    def _discard(self, opening: Opening) -> None:
        self._take_out(opening, keep=False)
        shutil.rmtree(opening.tool.folder, ignore_errors=True)

    def _end(self, opening: Opening, run_ended: bool = False) -> None:
        window = opening.window
        capture = window.capture
        tool = opening.tool
        if not self._take_out(opening, keep=True):
            return
        if tool.ended_early:
            last = opening.start + opening.steps - 1
            self._session.faults.warn(
                f"{tool.name} ends early, in {capture.loop} step {last}: {tool.ended_early}", tool.name
            )
        with self._tool_fault(window, opening):
            entry = CaptureEntry(
                tool=capture.tool,
                loop=capture.loop,
                start=opening.start,
                steps=opening.steps,
                when=capture.when,
                request=window.request,
            )
            output = tool.finish(run_ended)
            self._results.add(entry, output, window, window.finished(tool))
        if window.trigger.next_step == NEVER and window in self._windows and not run_ended:
            self._windows = [each for each in self._windows if each is not window]

    @contextlib.contextmanager
    def _tool_fault(self, window: Window, opening: Opening | None = None) -> Iterator[None]:
        """Counts a tool's own work as the profiler's. A tool that fails loses its window, and gets no other."""
        try:
            with self._own_time:
                yield
        except Exception as error:
            name = f"The {window.capture.tool} capture"
            if isinstance(error, Unavailable):
                self._session.faults.warn(f"{name} stands back: {error}", name)
                window.failed(f"{name} could not be taken: {error}")
            else:
                self._session.faults.fail(name, error)
                window.failed(f"{name} could not be taken: {describe(error)}")
            window.trigger.next_step = NEVER
            window.has_opened = True
            if opening is not None:
                self._discard(opening)

    def _now_s(self) -> float:
        return self._session.recorder.now_ns() / 1e9
