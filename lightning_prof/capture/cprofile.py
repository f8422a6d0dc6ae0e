"""The `python` tool: cProfile, split by the parts of a step."""

from __future__ import annotations

import cProfile
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from lightning_prof.capture import pstats_data
from lightning_prof.capture.split import PARTS, SplitTool, heaviest
from lightning_prof.capture.tool import Unavailable
from lightning_prof.recording.observer import Hooks
from lightning_prof.store.run import Record

FILES_FOR_STEPS = 20  # later steps of a long window are only in the merged files
_CLOCKS: dict[str, Callable[[], float]] = {
    "wall": time.perf_counter,
    "cpu": time.thread_time,
    "off_cpu": lambda: time.perf_counter() - time.thread_time(),
}


class CProfile(SplitTool):
    def __init__(self, options: Mapping[str, Any], folder: Path, model: Any) -> None:
        super().__init__(options, folder, model)
        self._clock_name = options.get("clock", "wall")
        self._clock = _CLOCKS[self._clock_name]
        self._running = False
        self._profile = self._new_profile()
        self._ranges: dict[str, tuple[int, float]] = {}
        self._merged: dict[str, Any] = {}
        self._steps: dict[str, list[int]] = {}
        self._counts: dict[str, int] = {}

    def _new_profile(self) -> cProfile.Profile:
        # cProfile's own timer is in C, and much cheaper than one that it has to call.
        return cProfile.Profile() if self._clock_name == "wall" else cProfile.Profile(self._clock)

    def start(self) -> None:
        if holder := pstats_data.slot_holder():
            raise Unavailable(f"another profiler ({holder}) is running, and Python has room for one.")
        self._running = True
        self._profile.enable()

    def stop(self, keep: bool) -> None:
        self.close()

    def close(self) -> None:
        if self._running:
            self._profile.disable()
            self._running = False

    def watch_range(self, name: str) -> Hooks:
        def ended(started_s: float) -> None:
            count, total_s = self._ranges.get(name, (0, 0.0))
            self._ranges[name] = (count + 1, total_s + self._clock() - started_s)

        return self._clock, ended

    def part_ended(self, part: str, loop: str, step: int) -> None:
        if self._running:
            self._profile.disable()
        stats, self._profile = pstats_data.stats_of(self._profile), self._new_profile()
        for name, (count, total_s) in self._ranges.items():  # shown like functions, with no time of their own
            stats.stats["~", 0, f"<record {name}>"] = (count, count, 0.0, total_s, {})
        self._ranges = {}
        outside_window = (part == "startup" and step > 0) or (part == "between" and not self._running)
        if stats.stats and not outside_window:
            self._keep(stats, part, loop, step)
        if self._running:
            self._profile.enable()

    def _keep(self, stats: Any, part: str, loop: str, step: int) -> None:
        self._counts[part] = self._counts.get(part, 0) + 1
        if self._counts[part] <= FILES_FOR_STEPS:
            (self.folder / "steps").mkdir(exist_ok=True)
            stats.dump_stats(self.folder / "steps" / f"{loop or 'run'}-{step:06d}-{part}.prof")
        self._merged.setdefault(part, pstats_data.stats_of()).add(stats)
        self._steps[part] = [self._steps.get(part, [step])[0], step]

    def finish(self, run_ended: bool) -> tuple[str | None, Record]:
        self.end_last_part(run_ended)
        whole, parts, stacks = pstats_data.stats_of(), [], {}
        for part in filter(self._merged.__contains__, PARTS):
            stats = self._merged[part]
            stats.dump_stats(self.folder / f"{part}.prof")
            whole.add(stats)
            functions = pstats_data.rows(stats, self.options.get("row_limit", 10))
            parts.append({"label": PARTS[part], "steps": self._steps[part], "total_s": stats.total_tt})
            parts[-1]["functions"] = functions
            stats.stats = {key: value for key, value in stats.stats.items() if not key[2].startswith("<record ")}
            stacks.update(pstats_data.stacks(stats, PARTS[part]))
        ranges = [row for row in pstats_data.rows(whole, -1) if row["name"].startswith("<record ")]
        if whole.stats:
            whole.dump_stats(self.folder / "all.prof")
        result = {"clock": self._clock_name, "parts": parts, "ranges": ranges, **heaviest(stacks)}
        return "all.prof" if whole.stats else None, result


TOOL = CProfile
