"""Record the steps at which each pass over a DataLoader began and ended on this rank.

Ranks whose passes differ in length end up waiting for each other.
"""

from __future__ import annotations

from lightning_prof.actions import WORKING_LOOPS
from lightning_prof.probes.probe import Probe, ProbeContext
from lightning_prof.recording.session import Loop
from lightning_prof.store.state import State


class PassProbe(Probe):
    name = "Counting the batches of each pass"

    def __init__(self, stage: ProbeContext) -> None:
        super().__init__(stage)
        self._final_boundaries: dict[str, list[int]] | None = None

    def on_error(self, error: BaseException) -> None:
        at = self.session.position_of_error()
        self._final_boundaries = self._boundaries(open_loop=at.loop if at.in_step else None)

    def stop(self, failed: bool) -> None:
        if not failed:
            self._final_boundaries = self._boundaries(open_loop=None)

    def store(self, state: State) -> None:
        step = self.session.step
        state.pass_edges = self._final_boundaries or self._boundaries(open_loop=None if step is None else step.name)

    def _boundaries(self, open_loop: str | None) -> dict[str, list[int]]:
        if self.stage.world_size == 1:
            return {}
        loops = [self.session.loops[name] for name in WORKING_LOOPS]
        return {loop.name: self._loop_boundaries(loop, loop.name == open_loop) for loop in loops if loop.pass_starts}

    def _loop_boundaries(self, loop: Loop, is_in_step: bool) -> list[int]:
        # Only training has other work between the steps of a pass.
        is_over = not is_in_step and (loop.name != "train" or self.stage.training.is_out_of_batches())
        boundaries = set(loop.pass_starts)
        if is_over:
            boundaries.add(loop.count)
        return sorted(boundaries)
