"""The parts (forward, backward and so on) into which the `python` and `sample` tools split each step."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path

import torch

from lightning_prof.actions import Action, Role
from lightning_prof.capture.tools.tool import Options, Tool
from lightning_prof.recording.observer import Hooks, do_nothing
from lightning_prof.store.results import Stack, StacksResult

PARTS = {
    "startup": "start-up until the first step",
    "forward": "step start to end of forward",
    "backward": "end of forward to step end",
    "between": "between steps",
    "after": "after the last step",
}
MAX_STACKS = 1500


class StepPartsTool(Tool):
    """Calls `part_ended` at the end of each part of a step.

    The time after a step is labelled only once it is known whether another step follows.
    """

    covers_start_and_end = True
    profiles_python = True

    def __init__(self, options: Options, folder: Path, model: torch.nn.Module | None) -> None:
        super().__init__(options, folder, model)
        self.steps_of_part: dict[str, tuple[int, int]] = {}  # the first and the last step
        self._part = "startup"
        self._loop = ""
        self._step = 0
        self._running = False

    def stop(self, keep: bool) -> None:
        self.close()

    def forked(self) -> None:
        self.close()

    def part_ended(self, part: str, loop: str, step: int) -> None:
        raise NotImplementedError

    def watch_range(self, name: str) -> Hooks:
        raise NotImplementedError

    def _claim(self, part: str, step: int) -> bool:
        """Whether a part that has ended belongs to the window. If so, its step is noted."""
        if (part == "startup" and step > 0) or (part == "between" and not self._running):
            return False
        first, _ = self.steps_of_part.get(part, (step, step))
        self.steps_of_part[part] = (first, step)
        return True

    def _next_part(self, part: str) -> None:
        self.part_ended(self._part, self._loop, self._step)
        self._part = part

    def begin_step(self, loop: str, step: int) -> None:
        if self._part == "startup":
            self._loop = loop
            self._step = step
        self._next_part("forward")
        self._step = step

    def end_step(self, loop: str, step: int) -> None:
        self._next_part("between")

    def watch(self, action: Action) -> Hooks | None:
        if action.is_user_defined:
            return self.watch_range(action.name)
        if action.role is Role.FORWARD:
            return do_nothing, self._forward_ended
        if action.phase == "backward":  # under manual optimisation it comes inside training_step
            return self._forward_ended, do_nothing
        return None

    def _forward_ended(self, token: object = None) -> None:
        if self._part == "forward":
            self._next_part("backward")

    def end_last_part(self, run_ended: bool) -> None:
        if self._part == "between" and run_ended:
            self._part = "after"
        self.part_ended(self._part, self._loop, self._step)


def heaviest(stacks: Mapping[tuple[str, ...], float]) -> StacksResult:
    """The `MAX_STACKS` heaviest stacks, with a shared table of frames. The rest are truncated to their first frame."""
    ranked = sorted(stacks.items(), key=lambda item: -item[1])
    top = dict(ranked[:MAX_STACKS])
    for stack, seconds in ranked[MAX_STACKS:]:
        top[stack[:1]] = top.get(stack[:1], 0) + seconds
    frames = {frame: index for index, frame in enumerate(dict.fromkeys(frame for stack in top for frame in stack))}
    return StacksResult(
        frames=list(frames),
        stacks=[Stack([frames[frame] for frame in stack], seconds) for stack, seconds in top.items()],
    )
