"""Time garbage collection, which no framework reports as an action."""

from __future__ import annotations

import gc

from lightning_prof.probes.probe import Probe, ProbeContext


def move_imports_to_old_generation() -> None:
    """Keep our imports from triggering a full garbage collection during training.

    They add some 35,000 long-lived objects, which brings the next full collection forward into the first steps, where
    it measured 0.25 s. Freezing and unfreezing moves them to the oldest generation at no cost, with no other effect.
    """
    if gc.isenabled() and not gc.get_freeze_count():  # what the user froze must stay so
        gc.collect(1)
        gc.freeze()
        gc.unfreeze()


class GarbageCollectionProbe(Probe):
    """Times each collection on whichever thread it runs, since it holds the GIL and so blocks training."""

    name = "Timing garbage collection"

    def __init__(self, stage: ProbeContext) -> None:
        super().__init__(stage)
        self._on_collection = self.session.recorder.make_gc_callback()

    def start(self) -> None:
        gc.callbacks.append(self._on_collection)

    def unhook(self) -> None:
        if self._on_collection in gc.callbacks:
            gc.callbacks.remove(self._on_collection)

    pause = unhook
    resume = start
