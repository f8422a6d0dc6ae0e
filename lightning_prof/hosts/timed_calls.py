"""Time calls that a framework does not report as actions itself."""

from __future__ import annotations

from typing import Any

from torch.compiler import is_dynamo_compiling

from lightning_prof.patching import Around, Function
from lightning_prof.recording.session import Session


def timed_as(session: Session, action: str) -> Around:
    span = session.recorder.span

    def around(method: Function) -> Function:
        def call(*args: Any, **kwargs: Any) -> Any:
            if is_dynamo_compiling() or not session.on_training_thread():
                return method(*args, **kwargs)
            with span(action):
                return method(*args, **kwargs)

        return call

    return around
