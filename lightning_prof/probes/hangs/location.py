"""Build stack snapshots of the training thread, or of the error that it raised."""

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

_MAX_FRAMES = 12
_MAX_METRICS = 200
_UNKNOWN_STACK = (Frame("?", 0, "?"),)


def describe(
    at: Position,
    stack: tuple[Frame, ...],
    actions: Sequence[str] = (),
    duration_ns: int = 0,
    since_ns: int | None = None,
) -> StackSnapshot:
    stack = stack or _UNKNOWN_STACK
    user_frames = own_frames(stack)[:_MAX_FRAMES]
    return StackSnapshot(
        at.loop,
        at.step,
        at.in_step,
        actions=list(actions),
        where=str((user_frames or stack)[0]).removeprefix(_script_folder()),
        stack=[str(each) for each in stack[:_MAX_FRAMES]],
        in_collective=any("/torch/distributed/" in each.file.replace("\\", "/") for each in stack[:3]),
        duration_ns=duration_ns,
        since_ns=since_ns,
        own_frames=[(each.file, each.line, each.function) for each in user_frames],
        sources=[source_lines.text_of(each.code, each.line) for each in user_frames],
    )


def phase_of(stack: tuple[Frame, ...]) -> str:
    """Infer the phase from a stack, for when no action is open any more or listing the open ones would allocate."""
    # Checked first, since activation checkpointing runs forward inside backward.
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


def with_distributed_state(
    snapshot: StackSnapshot, stage: ProbeContext, frames: Sequence[FrameType], with_entries: bool
) -> StackSnapshot:
    """Add the epoch, the latest collective and the synced metrics, which show where the ranks diverged."""
    if stage.world_size == 1:
        return snapshot
    snapshot = replace(snapshot, epoch=stage.session.epoch)
    with stage.session.faults.guard("Reading the flight recorder"):
        snapshot = replace(snapshot, collective=flight_recorder.latest_collective(with_entries=with_entries))
    with stage.session.faults.guard("Reading the names of the metrics"):
        training = stage.training
        snapshot = replace(
            snapshot, metric=training.metric_in(frames), synced_metrics=training.synced_metrics()[:_MAX_METRICS]
        )
    return snapshot


def _script_folder() -> str:
    with signals.suppress(OSError, IndexError):  # the working directory may be gone
        return os.path.join(os.path.dirname(os.path.abspath(sys.argv[0])), "")
    return ""
