"""Sample the training thread's lines, and count the rounds of the Python loops in which the samples fall."""

from __future__ import annotations

import collections
import math
import sys
from collections.abc import Callable, Iterable
from types import CodeType
from typing import Any, NamedTuple

from lightning_prof.actions import WORKING_LOOPS
from lightning_prof.probes.lines import frames, line_counter
from lightning_prof.probes.lines.line_counter import LineCounter
from lightning_prof.probes.lines.sampler import Sampler
from lightning_prof.probes.lines.snapshot import Snapshot, later
from lightning_prof.probes.lines.tally import Tally
from lightning_prof.probes.lines.trimming import Trimmer
from lightning_prof.probes.probe import Probe, ProbeContext
from lightning_prof.recording.session import Session
from lightning_prof.store.state import Call, CountedLine, State

# A sample costs the training thread some 150 us. They are frequent at first, so that a short run has enough.
_SHORTEST_INTERVAL_S = 0.005
_START_UP_INTERVAL_S = 0.02
_LONGEST_INTERVAL_S = 0.1
_SAMPLES_IN_ELAPSED = 500
# A step that spends less than this in the user's lines and in loading has no line to find, and is sampled seldom.
_TRIVIAL_S = 0.001
_TRIVIAL_INTERVAL_S = 0.2
_STEPS_TO_TELL = 20
_SAMPLES_TO_TELL = 32
_MOST_UNPLACED = 200

# A function's loops are counted once it has this many of a loop's samples, and this share of them.
_COUNT_AFTER_SAMPLES = 8
_COUNT_FROM_SHARE = 0.04
_MOST_COUNTS = 8
_MOST_FUNCTIONS = 200


class _Sample(NamedTuple):
    calls: tuple[Call, ...]
    weight_ns: int


class _TrainingSampler(Sampler):
    def __init__(self, session: Session, trimmer: Trimmer, on_error: Callable[[Exception], object]) -> None:
        super().__init__()
        self.unplaced: collections.deque[_Sample] = collections.deque()
        self.in_steps: collections.Counter[str] = collections.Counter()  # by loop
        self.in_python_loops: dict[tuple[str, CodeType], int] = {}
        self._session = session
        self._trimmer = trimmer
        self._on_error = on_error
        self._first_step_ns: int | None = None
        self._earlier_ns = 0
        self._earlier_steps = 0
        self._step_s = math.inf
        self._is_idle = False  # the stage was paused when this sample was due
        self._were_the_jobs = collections.deque([True], _SAMPLES_TO_TELL)  # the latest samples, or the framework's

    def interval_s(self) -> float:
        now_ns = self._session.recorder.now_ns()
        if self._steps_are_trivial(now_ns) or self._is_idle:
            return _TRIVIAL_INTERVAL_S
        loop = self._session.loop
        if self._first_step_ns is None and loop.count and loop.name in WORKING_LOOPS:
            self._first_step_ns = now_ns
        shortest_s = _START_UP_INTERVAL_S if self._first_step_ns is None else _SHORTEST_INTERVAL_S
        elapsed_s = (now_ns - (self._first_step_ns or 0)) / 1e9
        return min(max(elapsed_s / _SAMPLES_IN_ELAPSED, shortest_s), _LONGEST_INTERVAL_S)

    def _steps_are_trivial(self, now_ns: int) -> bool:
        steps = self._session.steps_done - self._earlier_steps
        step_s = (now_ns - self._earlier_ns) / 1e9 / max(steps, _STEPS_TO_TELL)
        if steps >= _STEPS_TO_TELL:
            self._earlier_ns = now_ns
            self._earlier_steps += steps
            self._step_s = step_s
        jobs_share = max(sum(self._were_the_jobs), 1) / len(self._were_the_jobs)
        return jobs_share * max(step_s, self._step_s) < _TRIVIAL_S

    def at_each_sample(self) -> Iterable[Any]:
        recorder = self._session.recorder
        self._is_idle = recorder.is_paused
        return () if self._is_idle else map(recorder.moments.asked.append, later(recorder.clock))

    def take(self, stack: Snapshot, weight_s: float) -> None:
        if self._is_idle:
            return
        loop = self._session.step
        calls, looping = self._trimmer.trim(stack)
        self.unplaced.append(_Sample(calls, round(weight_s * 1e9)))
        self._were_the_jobs.append(any(call.is_own or call.module.startswith("torch.utils.data") for call in calls))
        if self._session.recorder.closed:
            self.ask_to_stop()
        if loop is not None and loop.count:
            self.in_steps[loop.name] += 1
            for key in {(loop.name, code) for code in looping}:
                if key in self.in_python_loops or len(self.in_python_loops) < _MOST_FUNCTIONS:
                    self.in_python_loops[key] = self.in_python_loops.get(key, 0) + 1

    def fail(self, error: Exception) -> None:
        self._on_error(error)


class LineProbe(Probe):
    name = "Sampling lines"

    def __init__(self, stage: ProbeContext) -> None:
        super().__init__(stage)
        self.own_packages: frozenset[str] = frozenset()
        self._sampler: _TrainingSampler | None = None
        self._tally = Tally()
        self._counted: list[CountedLine] = []
        self._asked: set[tuple[str, CodeType]] = set()
        self._counts = 0
        self._wanted: dict[str, list[CodeType]] = {}  # by loop
        self._counter: LineCounter | None = None

    def start(self) -> None:
        if not self.stage.samples_lines:
            return
        self.own_packages = frames.packages_of_job(sys._getframe(), self.stage.training.model())
        sampler = _TrainingSampler(self.session, Trimmer(self.own_packages), self._fail)
        sampler.start()
        self._sampler = sampler

    def _fail(self, error: Exception) -> None:
        self.session.faults.fail(self.name, error)

    def tick(self) -> None:
        if self._sampler is None:
            return
        if len(self._sampler.unplaced) >= _MOST_UNPLACED:  # no snapshot has come for them
            with self.session.recorder.lock:
                self.session.recorder.fold()
                self._place(self._sampler)
        if self._counts < _MOST_COUNTS:
            self._choose_loops(self._sampler)

    def _place(self, sampler: _TrainingSampler) -> None:
        nodes = self.session.recorder.moments.nodes
        while nodes and sampler.unplaced:
            self._tally.add(nodes.popleft(), *sampler.unplaced.popleft())

    def store(self, state: State) -> None:
        if self._sampler is not None:
            self._place(self._sampler)
            state.lines = self._tally.record()
            state.counted_lines = self._counted

    def stop(self, failed: bool) -> None:
        if self._sampler is not None:
            self._sampler.stop()

    def pause(self) -> None:
        self.close()

    def unhook(self) -> None:
        if self._sampler is not None:
            self._sampler.ask_to_stop()
        self.close()

    # Counting

    def _choose_loops(self, sampler: _TrainingSampler) -> None:
        seen = list(sampler.in_python_loops.items())
        for key, samples in seen:
            loop = key[0]
            if key in self._asked or samples < max(_COUNT_AFTER_SAMPLES, _COUNT_FROM_SHARE * sampler.in_steps[loop]):
                continue
            together = [other for other, _ in seen if other[0] == loop]
            self._asked.update(other for other, its in seen if other in together and its >= samples / 2)
            self._counts += 1
            self._wanted[loop] = [code for _, code in together]
            self.stage.between_steps(self._listen_once)

    def _listen_once(self) -> None:
        if self not in self.session.recorder.observers:
            self.listen()

    def begin_step(self, loop: str, step: int) -> None:
        codes = self._wanted.pop(loop, None)
        if codes and line_counter.is_possible():
            self._counter = LineCounter(codes)
            self._counter.start()

    def end_step(self, loop: str, step: int) -> None:
        counter = self._counter
        self.close()
        if counter is not None:
            latest = {(each.loop, each.file, each.line): each for each in self._counted + counter.result(loop, step)}
            self._counted = sorted(latest.values(), key=lambda each: -each.runs)[:_MOST_FUNCTIONS]
        if loop not in self._wanted and self.stage.main_loop not in self._wanted:  # else until its loop is entered
            self.stop_listening()

    def enter_loop(self) -> None:
        if self._wanted:
            self._listen_once()

    def close(self) -> None:
        if self._counter is not None:
            self._counter.stop()
            self._counter = None
