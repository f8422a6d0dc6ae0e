"""Where a rank was when it hung, failed or ran out of memory, in terms of the user's code."""

from __future__ import annotations

import re

from lightning_prof.action_names import parse
from lightning_prof.analysis.job import Job
from lightning_prof.analysis.lines.sampled import short_place
from lightning_prof.store.state import Call, Position, StackSnapshot, State

# How the backends say that a collective could not be completed.
_BACKEND_ERROR = re.compile(r"gloo|nccl|Dist(Backend|Network|Store)Error|pair closure", re.IGNORECASE)
_TIMED_OUT = re.compile(r"timed? ?out", re.IGNORECASE)
_CLEARLY_TIMED_OUT = re.compile(r"timed out|Timeout(Error|Expired)", re.IGNORECASE)
_PEER_DISCONNECTED = re.compile(r"(closed|reset) by peer|broken pipe|remote process exit|was aborted", re.IGNORECASE)
_LIBRARY_PATH = re.compile(r"-packages[/\\]|[/\\]lib[/\\]|lightning_prof[/\\]|^[<?]", re.IGNORECASE)
_CONTAINERS = ("run_training_epoch", "run_training_batch")


def position(at: Position) -> str:
    if at.step < 0:
        return "before the first step"
    return f"{'in' if at.in_step else 'after'} {at.loop} step {at.step}"


def own_stack(job: Job, snapshot: StackSnapshot) -> tuple[Call, ...]:
    calls = job.with_source(snapshot.own_frames)
    if not snapshot.sources:
        return calls
    return tuple(call._replace(source=source) for call, source in zip(calls, snapshot.sources, strict=True))


def at_line(snapshot: StackSnapshot) -> str:
    """Text such as ", at train.py:12", or "" if the stack has no user code."""
    if snapshot.own_frames:
        return f", at {short_place(*snapshot.own_frames[0][:2])}"
    return "" if _LIBRARY_PATH.search(snapshot.where) else f", at {snapshot.where}"  # version 0.1.0 has no frames


def innermost_phase(snapshot: StackSnapshot) -> str | None:
    return parse(snapshot.actions[-1]).phase if snapshot.actions else None


def innermost_hook(job: Job, snapshot: StackSnapshot, otherwise: str = "the framework's own code") -> str:
    """The name of the innermost open action that is not communication.

    An error leaves no action open, so then the name comes from the user's frames.
    """
    outer = [name for name in snapshot.actions if parse(name).phase != "communication" and name not in _CONTAINERS]
    if outer and not parse(outer[-1]).belongs_to_loop:
        return job.tree.own_name_of(outer[-1])
    if snapshot.own_frames:
        return snapshot.own_frames[-1][2]
    return otherwise


def failed_in_a_collective(state: State) -> bool:
    """Whether a collective failed because of another rank (a timeout or a lost peer), and not a wrong argument."""
    return bool(_BACKEND_ERROR.search(state.error)) and (
        timed_out(state) or bool(_PEER_DISCONNECTED.search(state.error))
    )


def timed_out(state: State) -> bool:
    pattern = _TIMED_OUT if _BACKEND_ERROR.search(state.error) else _CLEARLY_TIMED_OUT
    return state.status == "failed" and bool(pattern.search(state.error))
