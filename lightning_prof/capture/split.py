"""The parts into which the two Python tools split a run."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from lightning_prof.actions import STEP_HOOKS, Action
from lightning_prof.capture.tool import Tool
from lightning_prof.recording.observer import Hooks

PARTS = {
    "startup": "start-up until the first step",
    "forward": "step start to end of forward",
    "backward": "end of forward to step end",
    "between": "between steps",
    "after": "after the last step",
}
MAX_STACKS = 1500


class SplitTool(Tool):
    """Tells a subclass whenever a part is over. Time between steps is named only when it is known what follows."""

    covers_start_and_end = True

    def __init__(self, options: Mapping[str, Any], folder: Path, model: Any) -> None:
        super().__init__(options, folder, model)
        self._part, self._loop, self._step = "startup", "", 0

    def forked(self) -> None:
        self.close()

    def part_ended(self, part: str, loop: str, step: int) -> None:
        raise NotImplementedError

    def watch_range(self, name: str) -> Hooks:
        raise NotImplementedError

    def _next_part(self, part: str) -> None:
        self.part_ended(self._part, self._loop, self._step)
        self._part = part

    def begin_step(self, loop: str, step: int) -> None:
        if self._part == "startup":
            self._loop, self._step = loop, step
        self._next_part("forward")
        self._step = step

    def end_step(self, loop: str, step: int) -> None:
        self._next_part("between")

    def watch(self, action: Action) -> Hooks | None:
        if action.is_users:
            return self.watch_range(action.name)
        if action.hook in STEP_HOOKS:
            return lambda: None, self._forward_ended
        if action.phase == "backward":  # under manual optimisation it comes inside training_step
            return self._forward_ended, lambda token: None
        return None

    def _forward_ended(self, token: object = None) -> None:
        if self._part == "forward":
            self._next_part("backward")

    def end_last_part(self, run_ended: bool) -> None:
        self.part_ended("after" if self._part == "between" and run_ended else self._part, self._loop, self._step)


def heaviest(stacks: Mapping[tuple[str, ...], float]) -> dict[str, Any]:
    """Stacks for a result: frames stand once, and the lightest stacks are cut back to their first frame."""
    ranked = sorted(stacks.items(), key=lambda item: -item[1])
    kept = dict(ranked[:MAX_STACKS])
    for stack, seconds in ranked[MAX_STACKS:]:
        kept[stack[:1]] = kept.get(stack[:1], 0) + seconds
    frames = {frame: index for index, frame in enumerate(dict.fromkeys(frame for stack in kept for frame in stack))}
    return {"frames": list(frames), "stacks": [[[frames[f] for f in stack], s] for stack, s in kept.items()]}
