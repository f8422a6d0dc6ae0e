"""Record a stack snapshot of the error that ended the stage."""

from __future__ import annotations

from lightning_prof.probes.hangs import location
from lightning_prof.probes.lines import frames
from lightning_prof.probes.probe import Probe, ProbeContext
from lightning_prof.store.state import StackSnapshot, State


class FailureProbe(Probe):
    name = "Placing the error"

    def __init__(self, stage: ProbeContext) -> None:
        super().__init__(stage)
        self._failure: StackSnapshot | None = None

    def on_error(self, error: BaseException) -> None:
        snapshot = location.describe(self.session.position_of_error(), frames.stack_of_error(error))
        self._failure = location.with_distributed_state(
            snapshot, self.stage, frames.frames_of_error(error), with_entries=True
        )

    def store(self, state: State) -> None:
        state.failure = self._failure
