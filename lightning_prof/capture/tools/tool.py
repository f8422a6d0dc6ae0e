"""The base class of capture tools, and their registry."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import torch

from lightning_prof import imports, masking
from lightning_prof.faults import Refusal
from lightning_prof.recording.observer import Observer
from lightning_prof.store.results import Result

Options = Mapping[str, Any]  # checked by `Capture`

# By name, so that a tool's libraries are imported only by the jobs that use it.
_TOOLS = {
    "torch": "trace:Trace",
    "python": "cprofile:CProfile",
    "sample": "sample:Sampler",
    "memory": "memory:SavedMemory",
    "tensors": "tensors:Tensors",
    "nvtx": "nvtx:Nvtx",
    "xla": "xla:XlaTrace",
}
_NOT_FOR_TRACERS = re.compile("[\x00-\x1f\ud800-\udfff]")


class Unavailable(Refusal, RuntimeError):
    """A tool cannot run here, or not now."""


class Output(NamedTuple):
    result: Result | Callable[[], Result]  # for reports; or a function that computes it on any thread
    files: Path  # a temporary folder
    main_file: str | None = None  # within it

    def resolve(self) -> Result:
        """The result, computed now if it was deferred. Only after this are the files complete."""
        return self.result() if callable(self.result) else self.result


class Tool(Observer):
    """One window of one tool. It observes the recorder only between `start` and `stop`.

    When another loop interrupts the window, as validation does, the tool is stopped and later started again.
    """

    covers_start_and_end = False  # whether it also wants the time before the first step and after the last

    def __init__(self, options: Options, folder: Path, model: torch.nn.Module | None) -> None:
        self.options = options
        self.folder = folder
        self.model = model
        self.ended_early: str | None = None  # set to the reason, and the window closes after this step
        self.should_defer_work = False  # the job is failing: `stop` should defer all that it can to `finish`

    @classmethod
    def check(cls) -> None:
        """Raise Unavailable if the tool cannot run on this machine."""

    def start(self) -> None:
        raise NotImplementedError

    def check_limits(self) -> None:
        """Called between the steps of a window."""

    def stop(self, keep: bool) -> None:
        """Unhook everything, also after a `start` that failed. With `keep` false, nobody will ask for the result."""
        raise NotImplementedError

    def finish(self, run_ended: bool) -> Output:
        """Write files into the folder."""
        raise NotImplementedError


def tool_class(name: str) -> type[Tool]:
    module, _, class_name = _TOOLS[name].partition(":")
    found: type[Tool] = getattr(imports.module(f"{__package__}.{module}"), class_name)
    return found


def tracer_name(name: str) -> str:
    """A name as C++ tracers can take it. They refuse lone surrogates, and torch's writes JSON without escaping."""
    name = _NOT_FOR_TRACERS.sub("?", masking.masked_name(name))
    return name.replace('"', "'").replace("\\", "/")
