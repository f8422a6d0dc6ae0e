"""Describe where the training thread is, or where its error came from."""

from __future__ import annotations

import os
import sys
from collections.abc import Sequence
from types import FrameType

from msgspec.structs import replace

from lightning_prof import signals, torch_private
from lightning_prof.action_names import STEP_HOOKS
from lightning_prof.probes.hangs import flight_recorder
from lightning_prof.probes.lines import source_lines
from lightning_prof.probes.lines.frames import Frame, is_library, own_frames
from lightning_prof.probes.probe import ProbeContext
from lightning_prof.store.state import Position, StackSnapshot

_SHOWN_FRAMES = 12
_MOST_METRICS = 200
_NOWHERE = (Frame("?", 0, "?"),)


def describe(
    at: Position,
    stack: tuple[Frame, ...],
    actions: Sequence[str] = (),
    duration_ns: int = 0,
    since_ns: int | None = None,
) -> StackSnapshot:
    stack = stack or _NOWHERE
    own = own_frames(stack)[:_SHOWN_FRAMES]
    return StackSnapshot(
        at.loop,
        at.step,
        at.in_step,
        actions=list(actions),
        where=str((own or stack)[0]).removeprefix(_script_folder()),
        stack=[str(each) for each in stack[:_SHOWN_FRAMES]],
        in_collective=any("/torch/distributed/" in each.file.replace("\\", "/") for each in stack[:3]),
        duration_ns=duration_ns,
        since_ns=since_ns,
        own_frames=[(each.file, each.line, each.function) for each in own],
        sources=[source_lines.text_of(each.code, each.line) for each in own],
    )


def phase_of(stack: tuple[Frame, ...]) -> str:
    """For where no action is open any more, or where finding the open ones would take memory."""
    # Asked first, since activation checkpointing runs forward inside backward.
    if any(frame.function == torch_private.RUN_BACKWARD.path for frame in stack):
        return "backward"
    for frame in stack:
        file = frame.file.replace("\\", "/")
        if "/torch/utils/data/" in file:
            return "data"
        if frame.function in (*STEP_HOOKS, "forward"):
            return "forward"
        if frame.function.startswith("on_") and not is_library(frame.file):
            return "callbacks"
        if frame.function == "save_checkpoint":
            return "checkpoint"
        if "/torch/optim/" in file:
            return "optimizer"
    return ""


def among_ranks(seen: StackSnapshot, stage: ProbeContext, frames: Sequence[FrameType], in_full: bool) -> StackSnapshot:
    """Add what it takes to tell where ranks have parted ways."""
    if stage.world_size == 1:
        return seen
    seen = replace(seen, epoch=stage.session.epoch)
    with stage.session.faults.guard("Reading the flight recorder"):
        seen = replace(seen, collective=flight_recorder.latest_collective(with_entries=in_full))
    with stage.session.faults.guard("Reading the names of the metrics"):
        training = stage.training
        seen = replace(
            seen, metric=training.metric_in(frames), synced_metrics=training.synced_metrics()[:_MOST_METRICS]
        )
    return seen


def _script_folder() -> str:
    with signals.suppress(OSError, IndexError):  # the working directory may be gone
        return os.path.join(os.path.dirname(os.path.abspath(sys.argv[0])), "")
    return ""
