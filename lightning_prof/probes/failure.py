"""Where the error came from that ended the stage."""

from __future__ import annotations

from lightning_prof.probes import frames, whereabouts
from lightning_prof.probes.probe import Probe, Surroundings
from lightning_prof.store.state import Standstill, State


class FailureProbe(Probe):
    name = "Placing the error"

    def __init__(self, stage: Surroundings) -> None:
        super().__init__(stage)
        self._failure: Standstill | None = None

    def hear_error(self, error: BaseException) -> None:
        seen = whereabouts.describe(self.session.position_of_error(), frames.stack_of_error(error))
        self._failure = whereabouts.among_ranks(seen, self.stage, frames.frames_of_error(error), in_full=True)

    def store(self, state: State) -> None:
        state.failure = self._failure
