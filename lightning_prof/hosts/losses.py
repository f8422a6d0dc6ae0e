"""Pass each loss to a listener before its backward pass."""

from __future__ import annotations

from typing import Any

from torch.compiler import is_dynamo_compiling

from lightning_prof.patching import Around, Function
from lightning_prof.probes.training import LossListener


def reporting_loss(on_loss: LossListener) -> Around:
    """A wrapper for a backward function whose first argument is the loss. It runs in every step."""

    def around(backward: Function) -> Function:
        def call(*args: Any, **kwargs: Any) -> Any:
            if not args or is_dynamo_compiling() or (after := on_loss(args[0])) is None:
                return backward(*args, **kwargs)
            result = backward(*args, **kwargs)
            after()
            return result

        return call

    return around
