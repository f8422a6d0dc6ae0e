"""Steps that stay slower after a trace of the GPU.

torch leaves NVIDIA's CUPTI attached when a trace ends. Detaching it is the user's choice: it crashes jobs that use
CUDA graphs before CUDA 12.6, and can race with the next trace in any version.
"""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from lightning_prof.analysis.finding import Finding
from lightning_prof.analysis.job import Job
from lightning_prof.analysis.units import duration
from lightning_prof.remedies.records import Edit
from lightning_prof.store.state import CaptureEntry
from lightning_prof.store.table import Array

_MIN_STEPS = 8  # both before and after the trace
_MAX_STEPS = 100
_MIN_SLOWDOWN = 0.03


def _first_trace(job: Job) -> CaptureEntry | None:
    return next((each for each in job.rank_data.captures if each.tool == "torch"), None)


def applies(job: Job) -> bool:
    return job.settings.device == "cuda" and _first_trace(job) is not None


def _steps_around_trace(job: Job) -> tuple[Array, Array, int] | None:
    """The times of the steady steps just before and just after the trace, and the number of steps after it."""
    trace = _first_trace(job)
    if trace is None or (steps := job.main_steps) is None or trace.loop != steps.loop:
        return None
    end = trace.start + trace.steps
    before_s = steps.wall_s[steps.steady & (steps.index < trace.start)][-_MAX_STEPS:]
    after_s = steps.wall_s[steps.steady & (steps.index >= end) & (steps.index > trace.read_by_step)][:_MAX_STEPS]
    return (before_s, after_s, steps.count - end) if min(len(before_s), len(after_s)) >= _MIN_STEPS else None


def can_tell(job: Job) -> bool:
    return _steps_around_trace(job) is not None


def lasting_cost(job: Job) -> Iterator[Finding]:
    if not applies(job) or (around := _steps_around_trace(job)) is None:
        return
    before_s, after_s, later_steps = around
    usual_s = float(np.median(before_s))
    rise_s = float(np.median(after_s)) - usual_s
    if rise_s < _MIN_SLOWDOWN * usual_s or np.quantile(after_s, 0.25) <= np.quantile(before_s, 0.75):
        return
    evidence = (
        f"Steps took {duration(usual_s)} before the first torch capture and {duration(usual_s + rise_s)} after it, "
        f"{rise_s / usual_s:.0%} more. NVIDIA's tracer, CUPTI, stays attached, and slows each launch of a kernel."
    )
    saving_s = rise_s * later_steps
    remedies = [
        Edit("Take traces in a short run, and leave them out of a long one.", saving_s=saving_s),
        Edit(
            "Set TEARDOWN_CUPTI=1 before the job starts, unless it uses CUDA graphs with a CUDA before 12.6, where "
            "that crashes.",
            saving_s=saving_s,
        ),
    ]
    yield Finding("slowdown", "the torch capture", evidence, remedies)
