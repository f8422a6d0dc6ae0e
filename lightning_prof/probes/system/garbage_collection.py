"""Time the garbage collector, which no action of a framework's shows."""

from __future__ import annotations

import gc

from lightning_prof.probes.probe import Probe, ProbeContext


def settle_imports() -> None:
    """Keep our imports from costing the job a full collection.

    They add some 35,000 objects that live for good, which brings the next one forward into the first steps, where it
    measured 0.25 s. Freezing and unfreezing files them as old at no cost, and frees or keeps nothing else.
    """
    if gc.isenabled() and not gc.get_freeze_count():  # what the user froze must stay so
        gc.collect(1)
        gc.freeze()
        gc.unfreeze()


class CollectorProbe(Probe):
    """A collection counts on whichever thread it runs, since it holds the interpreter lock against all."""

    name = "Timing garbage collection"

    def __init__(self, stage: ProbeContext) -> None:
        super().__init__(stage)
        self._on_collection = self.session.recorder.callback_for_collector()

    def start(self) -> None:
        gc.callbacks.append(self._on_collection)

    def unhook(self) -> None:
        if self._on_collection in gc.callbacks:
            gc.callbacks.remove(self._on_collection)

    pause = unhook
    resume = start
