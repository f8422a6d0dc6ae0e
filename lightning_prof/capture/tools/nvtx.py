"""The `nvtx` tool: ranges for Nsight Systems, between the CUDA profiler's start and stop."""

from __future__ import annotations

import contextlib
import functools
from pathlib import Path

import torch

from lightning_prof.actions import Action
from lightning_prof.capture.tools.exclusive import YIELDED_REASON, ProfilerHandover, refuse_second_profiler
from lightning_prof.capture.tools.tool import Options, Output, Tool, Unavailable, tracer_name
from lightning_prof.recording.observer import Hooks
from lightning_prof.store.results import TextResult

# Without the last two, nsys ends the job when the first window closes.
NSYS_FLAGS = "--capture-range=cudaProfilerApi --capture-range-end=repeat --kill=none"


class Nvtx(Tool):
    def __init__(self, options: Options, folder: Path, model: torch.nn.Module | None) -> None:
        super().__init__(options, folder, model)
        self._session = contextlib.ExitStack()
        self._handover: ProfilerHandover | None = None
        self._ranges: list[int] = []
        self._step_range = 0
        self._count = 0

    @classmethod
    def check(cls) -> None:
        if not torch.cuda.is_available():
            raise Unavailable('The nvtx tool needs CUDA, and torch finds none here. Capture("torch") works anywhere.')

    def start(self) -> None:
        refuse_second_profiler()
        with contextlib.ExitStack() as session:
            session.enter_context(torch.cuda.profiler.profile())
            # This one gives each operator a range with its sequence number, and synchronises at both ends.
            session.enter_context(
                torch.autograd.profiler.emit_nvtx(record_shapes=self.options.get("record_shapes", True))
            )
            self._session = session.pop_all()
        self._handover = ProfilerHandover(self._yield_to_other)

    def _yield_to_other(self) -> None:
        self.ended_early = YIELDED_REASON
        self.stop(keep=True)

    def forked(self) -> None:
        if self._handover is not None:
            self._handover.close()

    def watch(self, action: Action) -> Hooks:
        return functools.partial(self._open, action.name), self._close

    def begin_step(self, loop: str, step: int) -> None:
        self._step_range = self._open(f"{loop} step {step}")

    def end_step(self, loop: str, step: int) -> None:
        self._close(self._step_range)

    # Start and end, not push and pop: users' ranges may overlap.
    def _open(self, name: str) -> int:
        if self._handover is not None:
            self._handover.yield_if_asked()
        self._count += 1
        self._ranges.append(torch.cuda.nvtx.range_start(tracer_name(name)))
        return self._ranges[-1]

    def _close(self, opened: int) -> None:
        if opened in self._ranges:
            self._ranges.remove(opened)
            torch.cuda.nvtx.range_end(opened)

    def stop(self, keep: bool) -> None:
        try:
            with self._session:
                while self._ranges:
                    self._close(self._ranges[-1])
        finally:
            if self._handover is not None:
                self._handover.close()

    def finish(self, run_ended: bool) -> Output:
        return Output(TextResult(text=f"{self._count} ranges went to nsys, if it ran with {NSYS_FLAGS}."), self.folder)
