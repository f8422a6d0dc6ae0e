"""Where a rank stood when it stopped moving, failed or ran short of memory, in the user's terms."""

from __future__ import annotations

import re

from lightning_prof.action_names import parse
from lightning_prof.analysis.job import Job
from lightning_prof.analysis.lines.sampled import short_place
from lightning_prof.store.state import Call, Position, StackSnapshot, State

# How the backends say that a collective could not be completed.
_OF_A_BACKEND = re.compile(r"gloo|nccl|Dist(Backend|Network|Store)Error|pair closure", re.IGNORECASE)
_TIMED_OUT = re.compile(r"timed? ?out", re.IGNORECASE)
_CLEARLY_TIMED_OUT = re.compile(r"timed out|Timeout(Error|Expired)", re.IGNORECASE)
_CUT_OFF = re.compile(r"(closed|reset) by peer|broken pipe|remote process exit|was aborted", re.IGNORECASE)
_OF_A_LIBRARY = re.compile(r"-packages[/\\]|[/\\]lib[/\\]|lightning_prof[/\\]|^[<?]", re.IGNORECASE)
_CONTAINERS = ("run_training_epoch", "run_training_batch")


def position(at: Position) -> str:
    if at.step < 0:
        return "before the first step"
    return f"{'in' if at.in_step else 'after'} {at.loop} step {at.step}"


def own_stack(job: Job, seen: StackSnapshot) -> tuple[Call, ...]:
    calls = job.with_source(seen.own_frames)
    if not seen.sources:
        return calls
    return tuple(call._replace(source=source) for call, source in zip(calls, seen.sources, strict=True))


def at_line(seen: StackSnapshot) -> str:
    """As ", at train.py:12", or nothing if no line of the user's is on the stack."""
    if seen.own_frames:
        return f", at {short_place(*seen.own_frames[0][:2])}"
    return "" if _OF_A_LIBRARY.search(seen.where) else f", at {seen.where}"  # 0.1.0 stored no frames


def innermost_phase(seen: StackSnapshot) -> str | None:
    return parse(seen.actions[-1]).phase if seen.actions else None


def hook_of(job: Job, seen: StackSnapshot, otherwise: str = "the framework's own code") -> str:
    """The innermost action that is more than a wait for other ranks. An error leaves none open, but has its frames."""
    outer = [name for name in seen.actions if parse(name).phase != "communication" and name not in _CONTAINERS]
    if outer and not parse(outer[-1]).is_of_a_loop:
        return job.tree.own_name_of(outer[-1])
    if seen.own_frames:
        return seen.own_frames[-1][2]
    return otherwise


def failed_in_a_collective(state: State) -> bool:
    """For want of another rank, and not for a wrong argument."""
    return bool(_OF_A_BACKEND.search(state.error)) and (timed_out(state) or bool(_CUT_OFF.search(state.error)))


def timed_out(state: State) -> bool:
    pattern = _TIMED_OUT if _OF_A_BACKEND.search(state.error) else _CLEARLY_TIMED_OUT
    return state.status == "failed" and bool(pattern.search(state.error))
