"""Whether a rank ran out of memory, and how much its step would have needed."""

from __future__ import annotations

import math
import re
import statistics
from typing import NamedTuple

from msgspec.structs import replace

from lightning_prof.analysis import memory
from lightning_prof.analysis.job import Job
from lightning_prof.store.state import Activations, Footprint, Room, Shortage

WORKER_KILLED = re.compile(r"DataLoader worker.*(killed by signal: Killed|exited unexpectedly)", re.DOTALL)
IN_THE_MODEL = ("forward", "backward", "optimizer")
_RECENT_NS = 15_000_000_000
_UNSEEN_S = 0.5  # between the last reading that was saved and a kill
_LEAST_REACHED = 0.05
_TEMPORARIES = 2  # times the largest activation: its gradient, and the next one's
_STATES_OF_A_WEIGHT = {"Adam": 2, "AdamW": 2, "NAdam": 2, "RAdam": 2, "Adamax": 2, "Adafactor": 0}  # else 1


def of_rank(job: Job) -> Shortage | None:
    state = job.part.state
    shortage = state.shortage
    if shortage is not None and shortage.has_failed:
        return shortage
    if state.room is None or not (state.status == "died" or WORKER_KILLED.search(state.error)):
        return None
    is_recent = shortage is not None and state.wall_ns - (shortage.at.since_ns or 0) <= _RECENT_NS
    if shortage is not None and is_recent:
        unseen_bytes = max(0, round(state.room.rising_bytes * _UNSEEN_S))
        if _is_near(job, shortage.room) or _is_near(job, state.room, unseen_bytes):
            return shortage
    if state.room.kills and state.failure is not None:
        return Shortage(state.failure, state.room, phase="data")
    return None


def _is_near(job: Job, room: Room, more_bytes: int = 0) -> bool:
    free_share = (1 - job.limits.near_limit_share) / (2 if room.limit == "machine" else 1)
    return room.used_bytes + more_bytes >= (1 - free_share) * room.limit_bytes


def batch_ratio(job: Job, shortage: Shortage) -> float | None:
    """How many times as large as the usual one the last batch was."""
    usual = job.part.state.batches.get(shortage.at.loop)
    if usual is None or not shortage.batch or shortage.at.step == 0:
        return None
    earlier = usual.elements[: shortage.at.step]  # it may be among the first, which are all looked at
    return _elements(shortage) / max(1, statistics.median(earlier)) if earlier else None


def _elements(shortage: Shortage) -> int:
    return sum(math.prod(each.shape) for each in shortage.batch)


class Need(NamedTuple):
    """An estimate for a whole step of this batch."""

    held: dict[str, int]  # by part, at the moment of the shortage
    whole: Footprint
    activations: Activations  # their modules may stand for only a part of them
    missing_bytes: int | None  # None after a kill, which does not say what was asked for


def need_of(job: Job, shortage: Shortage) -> Need | None:
    usual = job.part.state.footprint
    held = shortage.held or usual
    if held is None or not held.parameters_bytes:
        return None
    is_training = shortage.at.loop == "train"
    usual = usual or held
    activations = _activations(shortage, usual.activations if is_training else None)
    whole = replace(
        held,
        gradients_bytes=max(usual.gradients_bytes or 0, held.trained_bytes) if is_training else held.gradients_bytes,
        optimizer_bytes=max(usual.optimizer_bytes or 0, held.optimizer_bytes or 0, _state_to_come(job, held)),
        activations=activations,
    )
    parts = memory.parts_of(held)
    room = shortage.room
    if not shortage.has_failed or not room.limit_bytes:
        return Need(parts, whole, activations, None)
    free_bytes = room.limit_bytes - room.used_bytes
    to_come_bytes = sum(memory.parts_of(whole).values()) - sum(parts.values())
    at_once_bytes = max(shortage.requested_bytes or 0, activations.largest_bytes)
    missing_bytes = to_come_bytes + _TEMPORARIES * at_once_bytes - free_bytes
    return Need(parts, whole, activations, max(missing_bytes, at_once_bytes))


def _activations(shortage: Shortage, measured: Activations | None) -> Activations:
    """The larger of what an earlier step kept, scaled to this batch, and what this one was on its way to."""
    so_far = (shortage.held and shortage.held.activations) or Activations(0)
    saved_bytes = so_far.saved_bytes
    if shortage.phase == "forward":
        saved_bytes += shortage.requested_bytes or 0
        if shortage.reached_share:
            saved_bytes = max(saved_bytes, round(so_far.saved_bytes / max(shortage.reached_share, _LEAST_REACHED)))
    if measured is None:
        return replace(so_far, saved_bytes=saved_bytes)
    ratio = _elements(shortage) / measured.batch_elements if shortage.batch and measured.batch_elements else 1
    return replace(
        measured,
        saved_bytes=max(saved_bytes, round(measured.saved_bytes * ratio)),
        largest_bytes=round(measured.largest_bytes * ratio),
    )


def _state_to_come(job: Job, held: Footprint) -> int:
    """An optimiser makes its state in its first update."""
    model = job.part.state.model
    if model is None or not model.optimizers or job.part.count("train") > (job.settings.accumulate_grad_batches or 1):
        return 0
    optimizer = model.optimizers[0]
    return held.trained_bytes * _STATES_OF_A_WEIGHT.get(optimizer.name, 1) * optimizer.has_state
