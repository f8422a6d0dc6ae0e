"""Time the wait for other ranks' gradients. Nothing here sends anything, or touches a gradient or a comm hook.

DDP and FSDP wait in a callback that autograd runs after the last node. A callback that is queued at the first node
runs before theirs, so the wait is from there to the end of the backward pass.
"""

from __future__ import annotations

from typing import Any

import torch

from lightning_prof import action_names, dynamo, torch_private
from lightning_prof.patching import Function, Patches
from lightning_prof.recording.recorder import Source
from lightning_prof.recording.session import Session


def time_gradient_wait(session: Session, patches: Patches) -> None:
    if torch_private.RUN_BACKWARD.find() is not None:
        patches.function(torch.autograd, torch_private.RUN_BACKWARD.path, _GradientWait(session).around)
    else:
        session.faults.warn(f"This torch has no {torch_private.RUN_BACKWARD}, so gradient sync counts as backward.")


class _GradientWait:
    def __init__(self, session: Session) -> None:
        self._session = session
        self._in_backward = False  # activation checkpointing runs one backward pass inside another
        self._is_waiting = False
        self._span = session.recorder.plain_span(action_names.GRADIENT_SYNC)

    def around(self, run_backward: Function) -> Function:
        def call(*args: Any, **kwargs: Any) -> Any:
            handle = None
            if not torch.compiler.is_compiling() and kwargs.get("accumulate_grad"):
                with self._session.faults.guard("Timing the wait for gradients"):
                    handle = self._hook_first_node(args[0])
            if handle is None:
                return run_backward(*args, **kwargs)
            self._in_backward = True
            try:
                return run_backward(*args, **kwargs)
            finally:
                self._in_backward = False
                handle.remove()
                if self._is_waiting:
                    self._is_waiting = False
                    self._span.__exit__(None, None, None)

        return call

    def _hook_first_node(self, outputs: Any) -> Any:
        # Compiled autograd would trace the hook, and cannot queue a callback.
        if self._in_backward or not self._session.on_training_thread() or dynamo.compiles_autograd():
            return None
        node = getattr(outputs[0], "grad_fn", None) if outputs else None
        if node is None:
            return None
        self._span = self._session.recorder.span(action_names.GRADIENT_SYNC, None, Source.WAIT)
        return node.register_prehook(self._queue_callback)

    def _queue_callback(self, gradients: object) -> None:
        try:
            torch_private.QUEUE_BACKWARD_CALLBACK(self._last_node_done)
        except Exception as error:
            self._session.faults.fail("Timing the wait for gradients", error)

    def _last_node_done(self) -> None:
        if not self._is_waiting:
            self._is_waiting = True
            self._span.__enter__()
