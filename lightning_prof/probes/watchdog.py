"""Look at the training thread while a step is far overdue, and at every thread when nothing moves."""

from __future__ import annotations

import collections
import contextlib
import logging
import os
import sys
import threading
import traceback
from dataclasses import dataclass, field
from operator import attrgetter

from msgspec.structs import replace

from lightning_prof import logs
from lightning_prof.probes.frames import Frame, own_frames, stack_of
from lightning_prof.probes.probe import Probe, Surroundings
from lightning_prof.store.state import Standstill, State

# When a step is worth a look. Whether it was a stall is judged when the run is read.
OVERDUE_NS = 200_000_000
OVERDUE_FACTOR = 3
MAX_STALLS = 50
_SETTLED_AFTER_STEPS = 64
_MAX_HANG_FILES = 20
_SHOWN_FRAMES = 12
_IN_THE_LOG = "the job's log"


@dataclass
class _OverdueStep:
    started_ns: int
    stall: Standstill  # at the frame that was seen most often
    frames: collections.Counter[Frame] = field(default_factory=collections.Counter)


class Watchdog(Probe):
    """It only reads: it never signals, interrupts or ends the job."""

    name = "Watching for stalls and hangs"

    def __init__(self, stage: Surroundings) -> None:
        super().__init__(stage)
        self._stalls: list[Standstill] = []
        self._overdue: _OverdueStep | None = None
        self._hang: Standstill | None = None
        self._ended_hang: Standstill | None = None
        self._steps_at_ended_hang = 0
        self._hangs = 0
        self._script_folder = ""
        with contextlib.suppress(OSError, IndexError):  # the working directory may be gone
            self._script_folder = os.path.join(os.path.dirname(os.path.abspath(sys.argv[0])), "")

    def tick(self) -> None:
        self._check_step()
        if self.stage.hang_after_s is not None:
            self._check_progress(self.stage.hang_after_s * 1e9)

    def store(self, state: State) -> None:
        state.stalls = self._stalls
        state.hang = self._hang

    def stop(self, failed: bool) -> None:
        """A hang that ends in Ctrl-C or in a collective's time-out stays a hang: the job did not move on."""
        if not failed:
            self._moved_on()
        elif self._hang is None and self._ended_hang and self.session.steps_done <= self._steps_at_ended_hang + 1:
            self._hang = self._ended_hang
            self._stalls = [stall for stall in self._stalls if stall is not self._hang]

    def _check_step(self) -> None:
        recorder = self.session.recorder
        loop = self.session.step
        started_ns = self.session.step_started_ns
        if loop is None or not loop.count or (age_ns := recorder.clock() - started_ns) < OVERDUE_NS:
            return
        overdue = self._overdue if self._overdue and self._overdue.started_ns == started_ns else None
        if overdue is None:
            if loop.count <= _SETTLED_AFTER_STEPS:
                recorder.fold()
            if age_ns < OVERDUE_FACTOR * recorder.ledger.typical_step_ns.get(loop.name, age_ns):
                return
        seen, frame = self._look(age_ns)
        if self.session.step is not loop or self.session.step_started_ns != started_ns:
            return  # it ended while we looked
        if overdue is None:
            overdue = self._overdue = _OverdueStep(started_ns, seen)
        overdue.frames[frame] += 1
        if overdue.frames.most_common(1)[0][0] != frame:
            seen = replace(overdue.stall, duration_ns=age_ns)
        self._keep(seen, in_place_of=overdue.stall)
        overdue.stall = seen

    def _look(self, duration_ns: int) -> tuple[Standstill, Frame]:
        stack = stack_of(self.session.thread) or (Frame("?", 0, "?"),)
        own = own_frames(stack)
        frame = (own or stack)[0]
        at = self.session.position()
        seen = Standstill(
            at.loop,
            at.step,
            at.in_step,
            actions=[action.name for action in self.session.recorder.open_actions() if action.phase != "gc"],
            where=str(frame).removeprefix(self._script_folder),
            stack=[str(each) for each in stack[:_SHOWN_FRAMES]],
            in_collective=any("/torch/distributed/" in each.file.replace("\\", "/") for each in stack[:3]),
            duration_ns=duration_ns,
            own_frames=list(own[:_SHOWN_FRAMES]),
        )
        return seen, frame

    def _keep(self, stall: Standstill, in_place_of: Standstill | None = None) -> None:
        others = [each for each in self._stalls if each is not in_place_of]
        if len(others) >= MAX_STALLS:
            others.remove(min(others, key=attrgetter("duration_ns")))
        self._stalls = [*others, stall]

    def _check_progress(self, limit_ns: float) -> None:
        recorder = self.session.recorder
        if self._hang is None and recorder.now_ns() - recorder.ledger.last_progress_ns < limit_ns:
            return
        recorder.fold()
        if recorder.closed:
            return
        progress_ns = recorder.ledger.last_progress_ns
        quiet_ns = recorder.now_ns() - progress_ns
        if self._hang is None:
            if quiet_ns >= limit_ns:
                self._report(replace(self._look(quiet_ns)[0], since_ns=progress_ns))
        elif self._hang.since_ns == progress_ns:
            self._hang = replace(self._hang, duration_ns=quiet_ns)
        else:
            self._moved_on()
            self.stage.save_soon()

    def _moved_on(self) -> None:
        if self._hang is not None:
            self._ended_hang = replace(self._hang, hang=True)
            self._steps_at_ended_hang = self.session.steps_done
            self._keep(self._ended_hang)
            self._hang = None

    def _report(self, hang: Standstill) -> None:
        self._hangs += 1
        summary = (
            f"Nothing has progressed for {hang.duration_ns / 1e9:.0f} s on rank {self.session.rank}, at "
            f"{hang.where}. It may hang. Open actions: {' > '.join(hang.actions) or 'none'}."
        )
        text = f"{summary}\n\n{_all_stacks(self.session.thread)}"
        file = None
        if self._hangs <= _MAX_HANG_FILES:
            file = self.stage.write_file(f"hang-{self._hangs}.txt", text.encode(errors="backslashreplace"))
        self._hang = replace(hang, file=file or _IN_THE_LOG)
        self.stage.save_soon()
        message = text if file is None else f"{summary} All stacks: {self.stage.folder}/{file}"
        logs.write("lightning_prof", logging.WARNING, f"lightning_prof: {message}")


def _all_stacks(training_thread: int) -> str:
    names = {thread.ident: thread.name for thread in threading.enumerate()}
    frames = sorted(sys._current_frames().items(), key=lambda item: item[0] != training_thread)
    return "\n".join(
        f"Thread {names.get(ident, ident)}{' (training)' * (ident == training_thread)}, innermost call last:\n"
        + "".join(traceback.format_stack(frame))
        for ident, frame in frames
    )
