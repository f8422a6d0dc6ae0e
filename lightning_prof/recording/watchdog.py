"""Look at the training thread while a step is far overdue, and at every thread when nothing moves."""

from __future__ import annotations

import collections
import logging
import os
import sys
import threading
import traceback

from lightning_prof.recording.frames import Frame, blamed_frame, stack_of
from lightning_prof.recording.saving import Saver
from lightning_prof.recording.session import Session
from lightning_prof.store.format import part_name
from lightning_prof.store.run import Record

OVERDUE_NS, OVERDUE_FACTOR = 200_000_000, 3
MAX_STALLS = 50
_MAX_HANG_FILES = 20
_SHOWN_FRAMES = 12


class Watchdog:
    """`check` runs on the monitor's thread. It only reads: it never signals, interrupts or ends the job."""

    def __init__(self, session: Session, saver: Saver) -> None:
        self._session, self._saver = session, saver
        self.hang_after_s = float("inf")
        self._stalls: list[Record] = []
        self._overdue: tuple[int, Record, collections.Counter[Frame]] | None = None
        self._hang: Record | None = None
        self._ended_hang: tuple[Record, int] | None = None  # with the number of steps at that time
        self._hangs = 0
        self._home = os.path.join(os.path.dirname(os.path.abspath(sys.argv[0] if sys.argv else "")), "")
        session.sections["stalls"] = lambda: [dict(stall) for stall in self._stalls]
        session.sections["hang"] = lambda: self._hang and dict(self._hang)

    def check(self) -> None:
        self._check_step()
        self._check_progress()

    def _check_step(self) -> None:
        session, recorder = self._session, self._session.recorder
        loop, started_ns = session.step, session.step_started_ns
        if loop is None or (age_ns := recorder.clock() - started_ns) < OVERDUE_NS or not loop.count:
            return
        if self._overdue is None or self._overdue[0] != started_ns:
            if loop.count <= 64:  # the usual step is not settled yet
                recorder.fold()
            if age_ns < OVERDUE_FACTOR * recorder.ledger.typical_step_ns.get(loop.name, age_ns):
                return
        seen, frame = self._look()
        if session.step is not loop or session.step_started_ns != started_ns:
            return  # it ended while we looked
        if self._overdue is None or self._overdue[0] != started_ns:
            self._keep({**seen, "duration_ns": age_ns, "hang": False})
            self._overdue = (started_ns, self._stalls[-1], collections.Counter())
        _, stall, frames = self._overdue
        frames[frame] += 1
        stall.update(seen if frames.most_common(1)[0][0] == frame else {}, duration_ns=age_ns)

    def _look(self) -> tuple[Record, Frame]:
        stack = stack_of(sys._current_frames().get(self._session.thread)) or (("?", 0, "?"),)
        frame = blamed_frame(stack)
        seen = {
            **self._session.position(),
            "actions": [action.name for action in self._session.recorder.open_actions() if action.phase != "gc"],
            "where": f"{frame[0].removeprefix(self._home)}:{frame[1]} ({frame[2]})",
            "stack": [f"{file}:{line} ({function})" for file, line, function in stack[:_SHOWN_FRAMES]],
            "in_collective": any("/torch/distributed/" in file.replace("\\", "/") for file, _, _ in stack[:3]),
        }
        return seen, frame

    def _keep(self, stall: Record) -> None:
        if len(self._stalls) >= MAX_STALLS:
            self._stalls.remove(min(self._stalls, key=lambda each: each["duration_ns"]))
        self._stalls.append(stall)

    def _check_progress(self) -> None:
        recorder = self._session.recorder
        if self._hang is None and recorder.now_ns() - recorder.ledger.last_progress_ns < self.hang_after_s * 1e9:
            return
        recorder.fold()
        if recorder.closed:
            return
        progress_ns = recorder.ledger.last_progress_ns
        quiet_ns = recorder.now_ns() - progress_ns
        if self._hang is not None and self._hang["since_ns"] == progress_ns:
            self._hang["duration_ns"] = quiet_ns
        elif self._hang is not None:
            self._moved_on()
            self._saver.save()
        elif quiet_ns >= self.hang_after_s * 1e9:
            self._hang = {**self._look()[0], "since_ns": progress_ns, "duration_ns": quiet_ns, "file": "the job's log"}
            self._report(self._hang)

    def _moved_on(self) -> None:
        if self._hang is not None:
            self._keep({**self._hang, "hang": True})
            self._ended_hang, self._hang = (self._stalls[-1], self._steps()), None

    def _steps(self) -> int:
        return sum(loop.count for loop in self._session.loops.values())

    def _report(self, hang: Record) -> None:
        self._hangs += 1
        summary = (
            f"Nothing has progressed for {hang['duration_ns'] / 1e9:.0f} s on rank {self._session.rank}, at "
            f"{hang['where']}. It may hang. Open actions: {' > '.join(hang['actions']) or 'none'}."
        )
        text, folder = f"{summary}\n\n{_all_stacks(self._session.thread)}", self._saver.folder
        if folder is not None and self._hangs <= _MAX_HANG_FILES:
            part, name = folder / part_name(self._session.rank), f"hang-{self._hangs}.txt"
            self._saver.later(lambda: part.write(name, text.encode(errors="replace")))
            hang["file"] = f"{part.name}/{name}"
        self._saver.save()
        message = text if hang["file"] == "the job's log" else f"{summary} All stacks: {folder}/{hang['file']}"
        logging.getLogger("lightning_prof").warning("lightning_prof: %s", message)

    def close(self, failed: bool) -> None:
        """A hang that ends in Ctrl-C or in a collective's time-out stays a hang: the job did not move on."""
        if not failed:
            self._moved_on()
        elif self._hang is None and self._ended_hang is not None and self._steps() <= self._ended_hang[1] + 1:
            self._hang = self._ended_hang[0]
            self._stalls = [stall for stall in self._stalls if stall is not self._hang]


def _all_stacks(training_thread: int) -> str:
    names = {thread.ident: thread.name for thread in threading.enumerate()}
    frames = sorted(sys._current_frames().items(), key=lambda item: item[0] != training_thread)
    return "\n".join(
        f"Thread {names.get(ident, ident)}{' (training)' * (ident == training_thread)}, innermost call last:\n"
        + "".join(traceback.format_stack(frame))
        for ident, frame in frames
    )
