"""Snapshot the training thread's stack when a step is far overdue, and dump all threads' stacks on a hang."""

from __future__ import annotations

import collections
import logging
import math
import sys
import threading
import traceback
from collections.abc import Iterator
from dataclasses import dataclass, field
from operator import attrgetter
from types import FrameType

from msgspec.structs import replace

from lightning_prof import logs, native
from lightning_prof.action_names import parse
from lightning_prof.probes.hangs import location
from lightning_prof.probes.lines import snapshot, source_lines
from lightning_prof.probes.lines.frames import stack_of
from lightning_prof.probes.lines.workers import WorkerProbe
from lightning_prof.probes.probe import Probe, ProbeContext
from lightning_prof.store.state import BusyWorker, Position, StackSnapshot, State

# Thresholds for taking a stack snapshot of a slow step. Whether it was a stall is decided when the run is read.
OVERDUE_NS = 200_000_000
OVERDUE_FACTOR = 3
MAX_STALLS = 50
_WARMUP_STEPS = 64
_MAX_HANG_FILES = 20
_MIN_STALL_NS = 1_000_000_000
_IN_THE_LOG = "the job's log"


@dataclass
class _OverdueStep:
    started_ns: int
    stall: StackSnapshot  # the snapshot at the most frequently sampled frame
    frames: collections.Counter[str] = field(default_factory=collections.Counter)


class Watchdog(Probe):
    """Detects stalls and hangs. It only observes: it never signals, interrupts or ends the job."""

    name = "Watching for stalls and hangs"

    def __init__(self, stage: ProbeContext) -> None:
        super().__init__(stage)
        self._stalls: list[StackSnapshot] = []
        self._overdue: _OverdueStep | None = None
        self._hang: StackSnapshot | None = None
        self._ended_hang: StackSnapshot | None = None
        self._steps_at_ended_hang = 0
        self._hangs = 0
        self._ongoing_stall: StackSnapshot | None = None
        self._ended_stall: StackSnapshot | None = None
        self._stall_ns_at_snapshot = 0
        self._last_steps_done = 0
        self._last_step_ns = 0

    def tick(self) -> None:
        self._check_step()
        self._check_progress((self.stage.hang_after_s or math.inf) * 1e9)

    def store(self, state: State) -> None:
        state.stalls = self._stalls
        state.hang = self._hang
        state.ongoing_stall = self._ongoing_stall

    def on_error(self, error: BaseException) -> None:
        """Keep the latest stall if the error was raised at the same position.

        An error that ends a wait closes the open actions as it unwinds, which would otherwise look like progress.
        """
        last = self._ongoing_stall or self._ended_stall
        at = self.session.position_of_error()
        is_same_position = last is not None and Position(last.loop, last.step, last.in_step) == at
        self._ongoing_stall = last if is_same_position else None

    def stop(self, failed: bool) -> None:
        """End an open hang, unless Ctrl-C or a collective's timeout ended the stage: then the job never recovered."""
        if not failed:
            self._end_hang()
            self._ongoing_stall = None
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
            if loop.count <= _WARMUP_STEPS:
                recorder.fold()
            if age_ns < OVERDUE_FACTOR * recorder.ledger.typical_step_ns.get(loop.name, age_ns):
                return
        current = self._take_snapshot(age_ns)
        if self.session.step is not loop or self.session.step_started_ns != started_ns:
            return  # the step ended while the snapshot was taken
        if overdue is None:
            overdue = self._overdue = _OverdueStep(started_ns, current)
        overdue.frames[current.where] += 1
        if overdue.frames.most_common(1)[0][0] != current.where:
            current = replace(overdue.stall, duration_ns=age_ns)
        self._add_stall(current, replacing=overdue.stall)
        overdue.stall = current

    def _take_snapshot(self, duration_ns: int) -> StackSnapshot:
        actions = [action.name for action in self.session.recorder.open_actions() if action.phase != "gc"]
        return location.describe(self.session.position(), stack_of(self.session.thread), actions, duration_ns)

    def _take_full_snapshot(self, since_ns: int, duration_ns: int, is_hang: bool) -> StackSnapshot:
        current = replace(self._take_snapshot(duration_ns), since_ns=since_ns)
        # NCCL's entries hold CUDA events, and querying those would break a CUDA graph capture.
        is_waiting = current.in_collective or any(parse(name).phase == "communication" for name in current.actions)
        frames = snapshot.live_frames(self.session.thread) if self.stage.world_size > 1 else []
        return self._with_workers(
            location.with_distributed_state(current, self.stage, frames, with_entries=is_hang or is_waiting)
        )

    def _with_workers(self, current: StackSnapshot) -> StackSnapshot:
        if not any(parse(name).phase == "data" for name in current.actions):
            return current
        return replace(current, busy_workers=self.stage.probe(WorkerProbe).busy_workers())

    def _add_stall(self, stall: StackSnapshot, replacing: StackSnapshot | None = None) -> None:
        others = [each for each in self._stalls if each is not replacing]
        if len(others) >= MAX_STALLS:
            others.remove(min(others, key=attrgetter("duration_ns")))
        self._stalls = [*others, stall]

    def _check_progress(self, timeout_ns: float) -> None:
        recorder = self.session.recorder
        if (steps := self.session.steps_done) != self._last_steps_done:
            self._last_steps_done = steps
            self._last_step_ns = recorder.now_ns()
        is_moving = recorder.now_ns() - self._last_step_ns < min(timeout_ns, _MIN_STALL_NS)
        if is_moving and self._hang is None and self._ongoing_stall is None:
            return  # without a fold, which would cost a trivial step 1%
        recorder.fold()
        if recorder.closed:
            return
        progress_ns = recorder.ledger.last_progress_ns
        stalled_ns = recorder.now_ns() - progress_ns
        if self._hang is None:
            if stalled_ns >= timeout_ns:
                self._report_hang(self._take_full_snapshot(progress_ns, stalled_ns, is_hang=True))
            else:
                self._update_ongoing_stall(progress_ns, stalled_ns)
        elif self._hang.since_ns == progress_ns:
            self._hang = self._with_workers(replace(self._hang, duration_ns=stalled_ns))
        else:
            self._end_hang()
            self.stage.save_soon()

    def _update_ongoing_stall(self, progress_ns: int, stalled_ns: int) -> None:
        """Keep the current stall in the state, since a backend's timeout or a kill may come before `hang_after_s`."""
        before = self._ongoing_stall
        if before is not None and before.since_ns != progress_ns:
            self._ended_stall = before
            before = self._ongoing_stall = None
        if stalled_ns < _MIN_STALL_NS:
            return
        if before is None or stalled_ns >= 2 * self._stall_ns_at_snapshot:
            self._stall_ns_at_snapshot = stalled_ns
            self._ongoing_stall = self._take_full_snapshot(progress_ns, stalled_ns, is_hang=False)
        else:
            self._ongoing_stall = self._with_workers(replace(before, duration_ns=stalled_ns))

    def _end_hang(self) -> None:
        if self._hang is not None:
            self._ended_hang = replace(self._hang, hang=True)
            self._steps_at_ended_hang = self.session.steps_done
            self._add_stall(self._ended_hang)
            self._hang = None

    def _report_hang(self, hang: StackSnapshot) -> None:
        self._hangs += 1
        self._ongoing_stall = None
        summary = (
            f"Nothing has progressed for {hang.duration_ns / 1e9:.0f} s on rank {self.session.rank}, at "
            f"{hang.where}. It may hang. Open actions: {' > '.join(hang.actions) or 'none'}."
        )
        text = f"{summary}\n\n{_all_stacks(self.session.thread)}{''.join(map(_format_worker_stack, hang.busy_workers))}"
        file = None
        if self._hangs <= _MAX_HANG_FILES:
            file = self.stage.write_file(f"hang-{self._hangs}.txt", text.encode(errors="backslashreplace"))
        self._hang = replace(hang, file=file or _IN_THE_LOG)
        self.stage.save_soon()
        message = text if file is None else f"{summary} All stacks: {self.stage.folder}/{file}"
        logs.write("lightning_prof", logging.WARNING, f"lightning_prof: {message}")


def _all_stacks(training_thread: int) -> str:
    names = {thread.ident: thread.name for thread in threading.enumerate()}
    names.update((ident, f"lightning_prof {name}") for ident, name in list(native.running.items()))
    frames = sorted(sys._current_frames().items(), key=lambda item: item[0] != training_thread)
    return "\n".join(
        f"Thread {names.get(ident, ident)}{' (training)' * (ident == training_thread)}, innermost call last:\n"
        + "".join(_with_masked_source(frame))
        for ident, frame in frames
    )


def _with_masked_source(innermost: FrameType) -> Iterator[str]:
    for frame, line in reversed(list(traceback.walk_stack(innermost))):
        code = frame.f_code
        source = source_lines.text_of(code, line or 0)
        yield f'  File "{code.co_filename}", line {line}, in {code.co_name}\n    {source}\n'


def _format_worker_stack(worker: BusyWorker) -> str:
    calls = [
        f'  File "{call.file}", line {call.line}, in {call.function}\n    {call.source}\n'
        if call.is_own
        else f"  In {call.module}.{call.function}\n"
        for call in worker.calls
    ]
    return f"\nDataLoader worker {worker.index} (process {worker.pid}), innermost call last:\n{''.join(calls)}"
