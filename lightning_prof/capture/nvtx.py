"""The `nvtx` tool: ranges for Nsight Systems, between the CUDA profiler's start and stop."""

from __future__ import annotations

import contextlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from lightning_prof.actions import Action
from lightning_prof.capture.exclusive import refuse_second_profiler
from lightning_prof.capture.tool import Tool, Unavailable
from lightning_prof.recording.observer import Hooks
from lightning_prof.store.run import Record


class Nvtx(Tool):
    def __init__(self, options: Mapping[str, Any], folder: Path, model: Any) -> None:
        super().__init__(options, folder, model)
        self._session = contextlib.ExitStack()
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

    def watch(self, action: Action) -> Hooks:
        return lambda: self._open(action.name), self._close

    def begin_step(self, loop: str, step: int) -> None:
        self._step_range = self._open(f"{loop} step {step}")

    def end_step(self, loop: str, step: int) -> None:
        self._close(self._step_range)

    # Start and end, not push and pop: users' ranges may overlap.
    def _open(self, name: str) -> int:
        self._count += 1
        self._ranges.append(torch.cuda.nvtx.range_start(name))
        return self._ranges[-1]

    def _close(self, opened: int) -> None:
        if opened in self._ranges:
            self._ranges.remove(opened)
            torch.cuda.nvtx.range_end(opened)

    def stop(self, keep: bool) -> None:
        with self._session:
            while self._ranges:
                self._close(self._ranges[-1])

    def finish(self, run_ended: bool) -> tuple[str | None, Record]:
        return None, {"text": f"{self._count} ranges went to nsys, if it ran with --capture-range=cudaProfilerApi."}


TOOL = Nvtx
