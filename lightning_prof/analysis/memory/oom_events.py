"""Whether a rank ran out of memory, and how much its step would have needed."""

from __future__ import annotations

import math
import re
import statistics
from typing import NamedTuple

from msgspec.structs import replace

from lightning_prof.analysis.job import Job
from lightning_prof.analysis.memory import memory_use
from lightning_prof.store.state import Activations, Footprint, MemoryLimit, OutOfMemoryEvent

WORKER_KILLED = re.compile(r"DataLoader worker.*(killed by signal: Killed|exited unexpectedly)", re.DOTALL)
MODEL_PHASES = ("forward", "backward", "optimizer")
_RECENT_NS = 15_000_000_000
_UNRECORDED_S = 0.5  # between the last reading that was saved and a kill
_MIN_REACHED_SHARE = 0.05
_TEMPORARIES_FACTOR = 2  # times the largest activation: its gradient, and the next one's
_STATES_PER_PARAMETER = {"Adam": 2, "AdamW": 2, "NAdam": 2, "RAdam": 2, "Adamax": 2, "Adafactor": 0}  # else 1


def find_event(job: Job) -> OutOfMemoryEvent | None:
    """The rank's OOM event: a failed allocation, or a kill that was most likely for memory. None if there is none."""
    state = job.state
    oom_event = state.oom_event
    if oom_event is not None and oom_event.has_failed:
        return oom_event
    if state.memory_limit is None or not (state.status == "died" or WORKER_KILLED.search(state.error)):
        return None
    is_recent = oom_event is not None and state.wall_ns - (oom_event.at.since_ns or 0) <= _RECENT_NS
    if oom_event is not None and is_recent:
        unrecorded_bytes = max(0, round(state.memory_limit.rising_bytes * _UNRECORDED_S))
        if _is_near_limit(job, oom_event.memory_limit) or _is_near_limit(job, state.memory_limit, unrecorded_bytes):
            return oom_event
    if state.memory_limit.kills and state.failure is not None:
        return OutOfMemoryEvent(state.failure, state.memory_limit, phase="data")
    return None


def _is_near_limit(job: Job, memory_limit: MemoryLimit, more_bytes: int = 0) -> bool:
    free_share = (1 - job.thresholds.near_limit_share) / (2 if memory_limit.kind == "machine" else 1)
    return memory_limit.used_bytes + more_bytes >= (1 - free_share) * memory_limit.limit_bytes


def batch_ratio(job: Job, oom_event: OutOfMemoryEvent) -> float | None:
    """The size of the last batch relative to the median batch."""
    usual = job.state.batches.get(oom_event.at.loop)
    if usual is None or not oom_event.batch or oom_event.at.step == 0:
        return None
    earlier = usual.elements[: oom_event.at.step]  # the first batches are all sampled, so exclude this one
    return _elements(oom_event) / max(1, statistics.median(earlier)) if earlier else None


def _elements(oom_event: OutOfMemoryEvent) -> int:
    return sum(math.prod(each.shape) for each in oom_event.batch)


class MemoryNeed(NamedTuple):
    """An estimate of the memory that a whole step would need for the batch that ran out of memory."""

    held: dict[str, int]  # bytes by category, at the time of the OOM
    whole: Footprint
    activations: Activations  # its `modules` may cover only some of the bytes
    missing_bytes: int | None  # None after a kill, where the size of the allocation is unknown


def estimate_need(job: Job, oom_event: OutOfMemoryEvent) -> MemoryNeed | None:
    usual = job.state.footprint
    held = oom_event.held or usual
    if held is None or not held.parameters_bytes:
        return None
    is_training = oom_event.at.loop == "train"
    usual = usual or held
    activations = _activations(oom_event, usual.activations if is_training else None)
    whole = replace(
        held,
        gradients_bytes=max(usual.gradients_bytes or 0, held.trained_bytes) if is_training else held.gradients_bytes,
        optimizer_bytes=max(usual.optimizer_bytes or 0, held.optimizer_bytes or 0, _pending_optimizer_bytes(job, held)),
        activations=activations,
    )
    parts = memory_use.parts_of(held)
    memory_limit = oom_event.memory_limit
    if not oom_event.has_failed or not memory_limit.limit_bytes:
        return MemoryNeed(parts, whole, activations, None)
    free_bytes = memory_limit.limit_bytes - memory_limit.used_bytes
    pending_bytes = sum(memory_use.parts_of(whole).values()) - sum(parts.values())
    at_once_bytes = max(oom_event.requested_bytes or 0, activations.largest_bytes)
    missing_bytes = pending_bytes + _TEMPORARIES_FACTOR * at_once_bytes - free_bytes
    return MemoryNeed(parts, whole, activations, max(missing_bytes, at_once_bytes))


def _activations(oom_event: OutOfMemoryEvent, measured: Activations | None) -> Activations:
    """Estimates the activations of the whole step.

    It takes the larger of an earlier step's, scaled to this batch, and this step's so far, extrapolated.
    """
    so_far = (oom_event.held and oom_event.held.activations) or Activations(0)
    saved_bytes = so_far.saved_bytes
    if oom_event.phase == "forward":
        saved_bytes += oom_event.requested_bytes or 0
        if oom_event.reached_share:
            saved_bytes = max(saved_bytes, round(so_far.saved_bytes / max(oom_event.reached_share, _MIN_REACHED_SHARE)))
    if measured is None:
        return replace(so_far, saved_bytes=saved_bytes)
    ratio = _elements(oom_event) / measured.batch_elements if oom_event.batch and measured.batch_elements else 1
    return replace(
        measured,
        saved_bytes=max(saved_bytes, round(measured.saved_bytes * ratio)),
        largest_bytes=round(measured.largest_bytes * ratio),
    )


def _pending_optimizer_bytes(job: Job, held: Footprint) -> int:
    """The size of the optimiser state that the first update will allocate, or 0 after that update."""
    model = job.state.model
    if (
        model is None
        or not model.optimizers
        or job.rank_data.count("train") > (job.settings.accumulate_grad_batches or 1)
    ):
        return 0
    optimizer = model.optimizers[0]
    return held.trained_bytes * _STATES_PER_PARAMETER.get(optimizer.name, 1) * optimizer.has_state
