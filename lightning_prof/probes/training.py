"""What captures and probes need to know of the training that they run in."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from types import FrameType
from typing import Any, NamedTuple

import torch


class BatchPart(NamedTuple):
    """A tensor or an array of a batch."""

    shape: tuple[int, ...]
    dtype: str
    values: Any  # the thing itself, if it lies in the host's memory and reading it runs nothing of the user's


BatchInspector = Callable[
    [dict[str, BatchPart]], bool
]  # gets a batch's parts by name, and says whether it wants the next too
# Gets the loss before its backward pass, and may return what to call after it. Neither raises.
LossListener = Callable[[Any], Callable[[], object] | None]


class Training:
    """A host answers these. The defaults are for a stage whose training we know nothing of.

    `frames` are those of the training thread or of an error, innermost first.
    """

    def model(self) -> torch.nn.Module | None:
        """Whose names a trace gives to modules. With None, each outermost module names its own parts."""
        return None

    def optimizers(self) -> list[torch.optim.Optimizer]:
        return []

    def named_parameters(self) -> dict[str, torch.Tensor]:
        """The model's, and any others that an optimiser has. Each stands once."""
        model = self.model()
        named = () if model is None else torch.nn.Module.named_parameters(model)
        found: dict[int, tuple[str, torch.Tensor]] = {id(each): (name, each) for name, each in named}
        for group in (group for optimizer in self.optimizers() for group in optimizer.param_groups):
            for parameter in group["params"]:
                found.setdefault(id(parameter), (f"parameter {len(found)}", parameter))
        return {name: each for name, each in found.values() if not torch.nn.parameter.is_lazy(each)}

    def datasets(self) -> list[object]:
        """The user's own, of the loops that have begun."""
        return []

    def callbacks(self) -> list[object]:
        """All else of the user's that the framework calls in each step, and that could keep something."""
        return []

    def inspect_batches(self, look: BatchInspector) -> None:
        """Show it the coming batches, before they are moved to the device, until it returns False."""

    def batch_in(self, frames: Sequence[FrameType]) -> dict[str, BatchPart]:
        """The batch that the step is working on, if there is one."""
        return {}

    def batches_per_update(self) -> int:
        return 1

    def is_out_of_batches(self) -> bool:
        """Whether the last batch of this epoch has been fetched. Any thread may ask."""
        return False

    def listen_to_losses(self, on_loss: LossListener) -> None:
        """For the rest of the stage. The losses are not scaled by a gradient scaler."""

    def loss_divisor(self) -> int:
        """By what the framework divides a step's loss before backward."""
        return 1

    def fetched_losses(self) -> list[float]:
        """The latest training losses that the framework has fetched from the device for its own use."""
        return []

    def scales_gradients(self) -> bool:
        return False

    def metric_in(self, frames: Sequence[FrameType]) -> str:
        """The name of the metric that is being reduced over the ranks there, if one is."""
        return ""

    def synced_metrics(self) -> list[str]:
        """The names of all that this rank reduces over the ranks. Any thread may ask."""
        return []

    def stop_training(self) -> None:
        """End training after this step, as a Capture's `stop_after` asks."""

    def is_about_to_fail(self) -> bool:
        """Whether the job has been told to end, so that its own handling must not wait for a capture."""
        return False
