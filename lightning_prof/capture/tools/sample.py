"""The `sample` tool: pyinstrument's stack sampler, split by the parts of a step."""

from __future__ import annotations

import collections
import functools
import json
import os
import sys
from pathlib import Path
from typing import Any

import torch
from pyinstrument.stack_sampler import get_stack_sampler

from lightning_prof.capture.tools import python_slot
from lightning_prof.capture.tools.step_parts import PARTS, StepPartsTool, heaviest
from lightning_prof.capture.tools.tool import Options, Output, Unavailable
from lightning_prof.probes.lines.frames import Frame, is_library
from lightning_prof.recording.observer import Hooks
from lightning_prof.store.results import StepPart

_FILE = "samples.speedscope.json"
_MAX_STACKS = 100_000
Stack = tuple[str, ...]


class Sampler(StepPartsTool):
    def __init__(self, options: Options, folder: Path, model: torch.nn.Module | None) -> None:
        super().__init__(options, folder, model)
        self._hook_type: type = type(None)  # of what pyinstrument gives to sys.setprofile
        self._ranges: list[str] = []
        self._samples: dict[tuple[Stack, Stack], float] = collections.defaultdict(float)  # by ranges and frames
        self._parts: dict[str, dict[Stack, float]] = {}

    def start(self) -> None:
        sampler = get_stack_sampler()
        if sys.getprofile() is not None and not sampler.subscribers:
            raise Unavailable("another profiler is running, and Python has room for one.")
        sampler.subscribe(
            self._sampled, desired_interval=self.options.get("interval_s", 0.001), use_async_context=False
        )
        self._hook_type = type(sys.getprofile())
        self._running = True

    def check_limits(self) -> None:
        if self._running and self._is_displaced():
            self.close()

    def close(self) -> None:
        if not self._running:
            return
        self._running = False
        sampler = get_stack_sampler()
        if not self._is_displaced():
            sampler.unsubscribe(self._sampled)
            return
        # Like `unsubscribe`, but without disabling the profiler that has displaced ours.
        self.ended_early = python_slot.YIELDED_REASON
        sampler.subscribers[:] = [each for each in sampler.subscribers if each.target != self._sampled]
        sampler.current_sampling_interval = None
        sampler.last_profile_time = 0.0

    def _is_displaced(self) -> bool:
        return type(sys.getprofile()) is not self._hook_type

    def _sampled(self, frames: list[str], seconds: float, async_state: object) -> None:
        self._samples[tuple(self._ranges), tuple(frames)] += seconds

    def watch_range(self, name: str) -> Hooks:
        def started() -> str:
            self._ranges.append(name)
            return name

        return started, self._ranges.remove

    def part_ended(self, part: str, loop: str, step: int) -> None:
        samples = self._samples
        self._samples = collections.defaultdict(float)
        if not samples or not self._claim(part, step):
            return
        stacks = self._parts.setdefault(part, collections.defaultdict(float))
        for (ranges, frames), seconds in samples.items():
            stack = (*(f"<record {name}>" for name in ranges), *frames[1:])  # the first frame is the thread
            if len(stacks) >= _MAX_STACKS and stack not in stacks:
                stack = ("(other stacks)",)
            stacks[stack] += seconds

    def finish(self, run_ended: bool) -> Output:
        self.end_last_part(run_ended)
        parts = [part for part in PARTS if part in self._parts]
        (self.folder / _FILE).write_text(json.dumps(self._speedscope(parts)), encoding="utf-8")
        brief: dict[Stack, float] = collections.defaultdict(float)
        for part in parts:
            for stack, seconds in self._parts[part].items():
                brief[(PARTS[part], *_brief(stack))] += seconds
        result = heaviest(brief)
        result.parts = [
            StepPart(PARTS[part], self.steps_of_part[part], sum(self._parts[part].values())) for part in parts
        ]
        return Output(result, self.folder, _FILE)

    def _speedscope(self, parts: list[str]) -> dict[str, Any]:
        """Whole stacks, in the format of https://www.speedscope.app/file-format-schema.json."""
        frames: dict[Frame, int] = {}
        profiles = [
            {
                "type": "sampled",
                "name": f"{self._loop} steps {'-'.join(map(str, self.steps_of_part[part]))}: {PARTS[part]}",
                "unit": "seconds",
                "startValue": 0,
                "endValue": sum(self._parts[part].values()),
                "samples": [[frames.setdefault(_frame(f), len(frames)) for f in stack] for stack in self._parts[part]],
                "weights": list(self._parts[part].values()),
            }
            for part in parts
        ]
        return {
            "$schema": "https://www.speedscope.app/file-format-schema.json",
            "shared": {"frames": [{"name": each.function, "file": each.file, "line": each.line} for each in frames]},
            "profiles": profiles,
        }


@functools.lru_cache(maxsize=4096)
def _frame(text: str) -> Frame:
    """pyinstrument writes a frame as name, file and line with NULs between, then attributes."""
    match text.partition("\x01")[0].split("\x00"):
        case [name, file, line] if line.isdigit():
            return Frame(file, int(line), name)
    return Frame("", 0, text)


def _brief(stack: Stack) -> list[str]:
    """Keep only the user's frames and the two innermost: the dozens of library frames between them are noise."""
    frames = list(dict.fromkeys(map(_frame, stack)))
    outer = [frame for frame in frames[:-2] if not frame.file or not is_library(frame.file)]
    return [
        f"{name} ({os.path.basename(file)}:{line})" if line else name for file, line, name, _ in [*outer, *frames[-2:]]
    ]
