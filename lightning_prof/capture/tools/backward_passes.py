"""Run callbacks before and after each backward pass that accumulates gradients, in any framework."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch

from lightning_prof import dynamo, native, torch_private
from lightning_prof.faults import Faults
from lightning_prof.patching import Function, Patches


def around_backward(
    patches: Patches, name: str, before: Callable[[Sequence[Any]], object], after: Callable[[], object]
) -> None:
    """Patch autograd to call `before(losses)` and `after()` around each backward pass on this thread.

    When `after` is called, DDP has averaged the gradients and nothing has clipped them yet.
    """
    thread = native.get_ident()
    faults = Faults()

    @dynamo.uncompiled
    def act(work: Callable[..., object], *arguments: object) -> None:
        with faults.guard(name):
            work(*arguments)

    def around(run_backward: Function) -> Function:
        def call(*args: Any, **kwargs: Any) -> Any:
            if torch.compiler.is_compiling() or not kwargs.get("accumulate_grad"):
                return run_backward(*args, **kwargs)
            if native.get_ident() != thread or is_in_backward():  # checkpointing runs one inside another
                return run_backward(*args, **kwargs)
            act(before, args[0])
            result = run_backward(*args, **kwargs)
            act(after)
            return result

        return call

    patches.function(torch.autograd, torch_private.RUN_BACKWARD.path, around)


def is_in_backward() -> bool:
    return bool(torch_private.CURRENT_GRAPH_TASK_ID() != -1)
