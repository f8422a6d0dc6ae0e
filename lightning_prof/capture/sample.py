"""The `sample` tool: pyinstrument's stack sampler, split by the parts of a step."""

from __future__ import annotations

import collections
import functools
import json
import os
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from pyinstrument.stack_sampler import get_stack_sampler

from lightning_prof.capture.split import PARTS, SplitTool, heaviest
from lightning_prof.capture.tool import Unavailable
from lightning_prof.recording.frames import is_library
from lightning_prof.recording.observer import Hooks
from lightning_prof.store.run import Record

_FILE = "samples.speedscope.json"
_MAX_STACKS = 100_000
Stack = tuple[str, ...]


class Sampler(SplitTool):
    def __init__(self, options: Mapping[str, Any], folder: Path, model: Any) -> None:
        super().__init__(options, folder, model)
        self._running = False
        self._ranges: list[str] = []
        self._samples: dict[tuple[Stack, Stack], float] = collections.defaultdict(float)
        self._parts: dict[str, dict[Stack, float]] = {}
        self._steps: dict[str, list[int]] = {}

    def start(self) -> None:
        sampler = get_stack_sampler()
        if sys.getprofile() is not None and not sampler.subscribers:
            raise Unavailable("another profiler is running, and Python has room for one.")
        sampler.subscribe(
            self._sampled, desired_interval=self.options.get("interval_s", 0.001), use_async_context=False
        )
        self._running = True

    def stop(self, keep: bool) -> None:
        self.close()

    def close(self) -> None:
        if self._running:
            self._running = False
            get_stack_sampler().unsubscribe(self._sampled)

    def _sampled(self, frames: list[str], seconds: float, async_state: object) -> None:
        self._samples[tuple(self._ranges), tuple(frames)] += seconds

    def watch_range(self, name: str) -> Hooks:
        return lambda: self._ranges.append(name), lambda token: self._ranges.remove(name)

    def part_ended(self, part: str, loop: str, step: int) -> None:
        samples, self._samples = self._samples, collections.defaultdict(float)
        if not samples or (part == "startup" and step > 0) or (part == "between" and not self._running):
            return
        stacks = self._parts.setdefault(part, collections.defaultdict(float))
        self._steps[part] = [self._steps.get(part, [step])[0], step]
        for (ranges, frames), seconds in samples.items():
            stack = (*(f"<record {name}>" for name in ranges), *frames[1:])  # the first frame is the thread
            stacks[stack if len(stacks) < _MAX_STACKS or stack in stacks else ("(other stacks)",)] += seconds

    def finish(self, run_ended: bool) -> tuple[str | None, Record]:
        self.end_last_part(run_ended)
        parts = [part for part in PARTS if part in self._parts]
        (self.folder / _FILE).write_text(json.dumps(self._speedscope(parts)), encoding="utf-8")
        brief: dict[Stack, float] = collections.defaultdict(float)
        for part in parts:
            for stack, seconds in self._parts[part].items():
                brief[(PARTS[part], *_brief(stack))] += seconds
        totals = [
            {"label": PARTS[part], "steps": self._steps[part], "total_s": sum(self._parts[part].values())}
            for part in parts
        ]
        return _FILE, {"parts": totals, **heaviest(brief)}

    def _speedscope(self, parts: list[str]) -> Record:
        """Whole stacks, in the format of https://www.speedscope.app/file-format-schema.json."""
        frames: dict[tuple[str, str, int], int] = {}
        profiles = [
            {
                "type": "sampled",
                "name": f"{self._loop} steps {self._steps[part][0]}-{self._steps[part][1]}: {PARTS[part]}",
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
            "shared": {"frames": [{"name": name, "file": file, "line": line} for name, file, line in frames]},
            "profiles": profiles,
        }


@functools.lru_cache(maxsize=4096)
def _frame(text: str) -> tuple[str, str, int]:
    """pyinstrument writes a frame as name, file and line with NULs between, then attributes."""
    fields = text.partition("\x01")[0].split("\x00")
    return (fields[0], fields[1], int(fields[2])) if len(fields) == 3 and fields[2].isdigit() else (text, "", 0)


def _brief(stack: Stack) -> list[str]:
    """The user's frames and the two innermost: the dozens of library frames between them hide the point."""
    frames = list(dict.fromkeys(map(_frame, stack)))
    own = [index for index, (_, file, _) in enumerate(frames) if not file or not is_library(file)]
    chosen = sorted({*own, *range(len(frames))[-2:]})
    return [
        f"{name} ({os.path.basename(file)}:{line})" if line else name
        for name, file, line in map(frames.__getitem__, chosen)
    ]


TOOL = Sampler
