"""What captures and probes need to know of the training that they run in."""

from __future__ import annotations

import torch

from lightning_prof.probes.probe import Look


class Training:
    """A host answers these. The defaults are for a stage whose training we know nothing of."""

    def model(self) -> torch.nn.Module | None:
        """Whose names a trace gives to modules. With None, each outermost module names its own parts."""
        return None

    def optimizers(self) -> list[torch.optim.Optimizer]:
        return []

    def look_at_batches(self, look: Look) -> None:
        """Show it the coming batches, before they are moved to the device, until it returns False."""

    def batches_per_update(self) -> int:
        return 1

    def stop_training(self) -> None:
        """End training after this step, as a Capture's `stop_after` asks."""

    def is_about_to_fail(self) -> bool:
        """Whether the job has been told to end, so that its own handling must not wait for a capture."""
        return False
