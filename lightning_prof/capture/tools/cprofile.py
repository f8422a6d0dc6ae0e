"""The `python` tool: cProfile, split by the parts of a step."""

from __future__ import annotations

import collections
import cProfile
import functools
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from lightning_prof.capture.tools import pstats_data, python_slot
from lightning_prof.capture.tools.step_parts import PARTS, StepPartsTool, heaviest
from lightning_prof.capture.tools.tool import Options, Output, Unavailable
from lightning_prof.recording.observer import Hooks
from lightning_prof.store.results import StepPart

MAX_STEP_FILES = 20  # later steps of a long window are only in the merged files
_MERGED_FILE = "all.prof"
_RANGE_PREFIX = "<record "


def _off_cpu_s() -> float:
    return time.perf_counter() - time.thread_time()


_CLOCKS: dict[str, Callable[[], float]] = {"wall": time.perf_counter, "cpu": time.thread_time, "off_cpu": _off_cpu_s}


class CProfile(StepPartsTool):
    def __init__(self, options: Options, folder: Path, model: torch.nn.Module | None) -> None:
        super().__init__(options, folder, model)
        self._clock_name = options.get("clock", "wall")
        self._clock = _CLOCKS[self._clock_name]
        self._slot = python_slot.PythonSlot()
        self._profile = self._new_profile()
        self._ranges: dict[str, tuple[int, float]] = {}  # calls and seconds
        self._merged: dict[str, Any] = {}  # a pstats.Stats for each part
        self._counts: collections.Counter[str] = collections.Counter()

    def _new_profile(self) -> cProfile.Profile:
        # cProfile's own timer is in C, and much cheaper than one that it has to call.
        return cProfile.Profile() if self._clock_name == "wall" else cProfile.Profile(self._clock)

    def start(self) -> None:
        if other := python_slot.current_profiler():
            raise Unavailable(f"another profiler ({other}) is running, and Python has room for one.")
        self._running = True
        self._slot.enable(self._profile)

    def close(self) -> None:
        self._slot.close()
        self._running = False
        if self._slot.was_taken:
            self.ended_early = python_slot.YIELDED_REASON

    def watch_range(self, name: str) -> Hooks:
        return self._clock, functools.partial(self._range_ended, name)

    def _range_ended(self, name: str, started_s: float) -> None:
        count, total_s = self._ranges.get(name, (0, 0.0))
        self._ranges[name] = (count + 1, total_s + self._clock() - started_s)

    def part_ended(self, part: str, loop: str, step: int) -> None:
        self._slot.disable()
        stats = pstats_data.stats_of(self._profile)
        self._profile = self._new_profile()
        for name, (count, total_s) in self._ranges.items():  # shown like functions, with no time of their own
            stats.stats["~", 0, f"{_RANGE_PREFIX}{name}>"] = (count, count, 0.0, total_s, {})
        self._ranges = {}
        if stats.stats and self._claim(part, step):
            self._keep(stats, part, loop, step)
        if self._slot.was_taken:
            self.close()
        elif self._running:
            self._slot.enable(self._profile)

    def _keep(self, stats: Any, part: str, loop: str, step: int) -> None:
        self._counts[part] += 1
        if self._counts[part] <= MAX_STEP_FILES:
            (self.folder / "steps").mkdir(exist_ok=True)
            stats.dump_stats(self.folder / "steps" / f"{loop or 'run'}-{step:06d}-{part}.prof")
        self._merged.setdefault(part, pstats_data.stats_of()).add(stats)

    def finish(self, run_ended: bool) -> Output:
        self.end_last_part(run_ended)
        whole = pstats_data.stats_of()
        parts = []
        stacks = {}
        for part, label in PARTS.items():
            if (stats := self._merged.get(part)) is None:
                continue
            stats.dump_stats(self.folder / f"{part}.prof")
            whole.add(stats)
            functions = pstats_data.rows(stats, self.options.get("row_limit", 10))
            parts.append(StepPart(label, self.steps_of_part[part], stats.total_tt, functions))
            stats.stats = {key: value for key, value in stats.stats.items() if not key[2].startswith(_RANGE_PREFIX)}
            stacks.update(pstats_data.stacks(stats, label))
        result = heaviest(stacks)
        result.clock = self._clock_name
        result.parts = parts
        result.ranges = [row for row in pstats_data.rows(whole, -1) if row.name.startswith(_RANGE_PREFIX)]
        if not whole.stats:
            return Output(result, self.folder)
        whole.dump_stats(self.folder / _MERGED_FILE)
        return Output(result, self.folder, _MERGED_FILE)
