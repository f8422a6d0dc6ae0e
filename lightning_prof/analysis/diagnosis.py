"""Run the rules, keep one finding for each cause, and rank them."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator

from lightning_prof.analysis.job import Finding, Job
from lightning_prof.analysis.rules import devices, loading, modules, pauses, ranks, stalls, trends, upkeep
from lightning_prof.analysis.thresholds import Thresholds
from lightning_prof.store.run import RunData

_RULES = (
    stalls.hang,
    ranks.straggler,
    loading.data,
    loading.data_in_step,
    loading.loader_startup,
    loading.transfer,
    upkeep.callback,
    upkeep.checkpoint,
    upkeep.logging,
    upkeep.validation,
    upkeep.setup,
    pauses.gc,
    pauses.recompile,
    modules.hotspot,
    devices.cuda,
    devices.xla,
    stalls.stall,
    trends.slowdown,
    trends.slow_spell,
)
_ENDS_THE_JOB = ("hang", "memory_leak")


def diagnose(run: RunData, limits: Thresholds) -> list[Finding]:
    job = Job(run, run.lead, limits)
    if job.wall_s <= 0:
        return []
    found: list[Finding] = []
    for rule in (*_RULES, _worst_leaks):
        try:
            found += rule(job)
        except Exception as error:  # one rule's fault must not cost the user the account and the other findings
            if (note := f"The check {rule.__name__!r} failed: {error!r}") not in run.notes:
                run.notes.append(note)
    kept: list[Finding] = []
    for finding in sorted(found, key=lambda finding: _precedence(finding, found)):
        if not any(_same_cause(finding, other) for other in kept):
            kept.append(_with_capture(finding, run))
    return sorted(kept, key=lambda each: ((*_ENDS_THE_JOB, each.kind).index(each.kind), -(each.saving_s or 0)))


def checked(run: RunData) -> list[str]:
    """What the rules could look at in this run, for a report that found nothing."""
    state = run.lead.state
    subjects = ["loading", "transfer", "callbacks", "checkpoints", "logging", "validation", "set-up"]
    subjects += ["garbage collection", "recompiling", "stalls", "slowdown", "memory"]
    subjects += ["modules"] * any(entry["tool"] == "torch" for entry in state.get("captures", ()))
    return (
        subjects + ["stragglers"] * (len(run.parts) > 1) + ["the device"] * bool(state.get("cuda") or state.get("xla"))
    )


def _worst_leaks(job: Job) -> Iterator[Finding]:
    """The first rank that leaks host memory, and the first that leaks device memory."""
    run, limits = job.run, job.limits
    found: dict[object, Finding] = {}
    for part in run.parts:
        for rule in {trends.memory_leak, trends.device_memory_leak} - found.keys():
            if finding := next(rule(Job(run, part, limits)), None):
                found[rule] = finding
        if part is not run.lead:
            part.forget_tables()
    yield from sorted(found.values(), key=lambda finding: finding.evidence)


def _same_cause(one: Finding, other: Finding) -> bool:
    if {one.kind, other.kind} <= {"validation", "data", "loader_startup"}:
        return False  # they share the fetch, and their rules split its time
    return bool(one.causes & other.causes)


def _precedence(finding: Finding, found: list[Finding]) -> int:
    """Of findings with one cause, the lowest stays: the one that says most about it."""
    rivals = [other for other in found if other.causes & finding.causes and other.kind != finding.kind]
    explains_most = all((finding.saving_s or 0) >= 0.6 * (other.saving_s or 0) for other in rivals)
    if finding.kind == "straggler":
        return 0 if finding.rank is not None or not rivals else 3
    if finding.kind == "stall":  # one slow call is a stall; a callback that is slow every 50 steps is a slow callback
        by_nature = any(other.kind in ("gc", "checkpoint", "setup") for other in rivals)
        return 1 if explains_most and finding.exceptional and not by_nature else 4
    if finding.kind == "slowdown":
        return 1 if explains_most else 4
    return 5 if finding.kind == "device_idle" else 2


def _with_capture(finding: Finding, run: RunData) -> Finding:
    """Link a finding about slow steps to the capture that those steps set off."""
    if finding.capture is not None or finding.kind not in ("stall", "slowdown", "callback", "data", "straggler"):
        return finding
    part = next((part for part in run.parts if part.rank == finding.rank), run.lead)
    paths = [entry["path"] for entry in part.state.get("captures", ()) if entry["when"] == "slow" and entry["path"]]
    if not paths:
        return finding
    return dataclasses.replace(
        finding, capture=paths[0], advice=f"{finding.advice} Slow steps were captured ({paths[0]})."
    )
