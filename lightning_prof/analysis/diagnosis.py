"""Run the rules, keep one finding for each cause, and rank them."""

from __future__ import annotations

import dataclasses
from dataclasses import dataclass, field

from lightning_prof import action_names
from lightning_prof.analysis.checks import CHECKS, Check
from lightning_prof.analysis.job import Finding, Job
from lightning_prof.analysis.spelling import respelled
from lightning_prof.analysis.thresholds import Thresholds
from lightning_prof.store.run_data import RunData

_ENDS_THE_JOB = ("out_of_memory", "not_finite", "hang", "memory_leak", "layers")


@dataclass
class Diagnosis:
    findings: list[Finding] = field(default_factory=list)
    checked: list[str] = field(default_factory=list)
    not_checked: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)


def diagnose(run: RunData, limits: Thresholds) -> Diagnosis:
    diagnosis = Diagnosis()
    job = Job(run, run.lead, limits)
    if job.wall_s <= 0:
        return diagnosis
    found = [finding for check in CHECKS for finding in _run_check(check, job, diagnosis)]
    found = [finding for finding in found if not _is_only_waiting(finding, found)]
    for finding in sorted(found, key=lambda finding: _precedence(finding, found)):
        same = [place for place, other in enumerate(diagnosis.findings) if _same_cause(finding, other)]
        if not same:
            diagnosis.findings.append(_with_capture(finding, run))
        elif finding.is_side_effect:
            diagnosis.findings[same[0]] = _with_side_effect(diagnosis.findings[same[0]], finding, job)
    diagnosis.findings = [respelled(each, job.settings.host) for each in sorted(diagnosis.findings, key=_urgency)]
    return diagnosis


def _is_only_waiting(finding: Finding, found: list[Finding]) -> bool:
    """For a late rank, also where a finding about the cause of its lateness takes the straggler's place."""
    return finding.kind == "communication" and any(
        _same_cause(finding, each) for each in found if each.kind == "straggler"
    )


def _with_side_effect(cause: Finding, collections: Finding, job: Job) -> Finding:
    seconds = collections.saving_s or 0
    more = f"a further {job.share(seconds)}"
    evidence = f"{cause.evidence} The objects that it makes set off garbage collection, which takes {more}."
    return dataclasses.replace(cause, evidence=evidence, saving_s=(cause.saving_s or 0) + seconds)


def _run_check(check: Check, job: Job, diagnosis: Diagnosis) -> list[Finding]:
    """One rule's fault must not cost the user the account and the other findings."""
    found: list[Finding] = []
    try:
        for rule in check.rules:
            found += rule(job)
        if not check.applies(job):
            return found
        could_tell = check.can_tell(job)
    except Exception as error:
        diagnosis.notes.append(f"The check of {check.subject} failed: {error!r}")
        could_tell = False
    if could_tell:
        diagnosis.checked.append(check.subject)
    else:
        diagnosis.not_checked.append(check.subject)
    return found


def _urgency(finding: Finding) -> tuple[int, float]:
    """What ends the job comes first, and then what saves most. Advice that gives something up counts half."""
    place = _ENDS_THE_JOB.index(finding.kind) if finding.kind in _ENDS_THE_JOB else len(_ENDS_THE_JOB)
    return place, -(finding.saving_s or 0) / (2 if finding.effect in ("trade-off", "changed") else 1)


def _same_cause(one: Finding, other: Finding) -> bool:
    if "hang" in (one.kind, other.kind) and {one.kind, other.kind} & {"communication", "straggler"}:
        return True  # the wait itself would pass for a cost of every step
    if {one.kind, other.kind} <= {"validation", "data", "loader_startup"}:
        return False  # they share the fetch, and their rules split its time
    if {one.kind, other.kind} <= {"hot_line", "slowdown", "hotspot"} and one.stack and other.stack:
        return bool(set(one.stack[:1]) & set(other.stack) or set(other.stack[:1]) & set(one.stack))
    if {one.kind, other.kind} == {"straggler", "communication"}:  # to wait for a late rank is no cost of talking
        return any(each.kind == "communication" and each.effect in ("numerics", "trade-off") for each in (one, other))
    return bool(one.causes & other.causes)


def _precedence(finding: Finding, found: list[Finding]) -> int:
    """Of findings with one cause, the lowest stays: the one that says most about it."""
    rivals = [other for other in found if other.causes & finding.causes and other.kind != finding.kind]
    explains_most = all((finding.saving_s or 0) >= 0.6 * (other.saving_s or 0) for other in rivals)
    if finding.kind == "hang":
        return -1
    if finding.kind == "straggler":
        return 0 if finding.rank is not None or not rivals else 3
    if finding.kind == "stall":  # one slow call is a stall; a callback that is slow every 50 steps is a slow callback
        by_nature = any(other.kind in ("gc", "checkpoint", "setup") and _is_about(other, finding) for other in rivals)
        return 1 if explains_most and finding.exceptional and not by_nature else 4
    if finding.kind == "slowdown":
        return 1 if explains_most else 4
    if finding.kind in ("hotspot", "setting"):
        return 1
    if finding.kind in ("compile", "communication"):  # compiling again, and a late rank, say more
        return 4
    if finding.kind == "validation" and any(other.kind == "hot_line" for other in rivals):
        return 3  # mending the line gives nothing up
    return 5 if finding.kind == "device_idle" or finding.is_side_effect else 2


def _is_about(rival: Finding, finding: Finding) -> bool:
    """Collections share a cause with the action that sets them off, and do not explain a stall of its own."""
    return not rival.is_side_effect or action_names.GC in finding.causes


def _with_capture(finding: Finding, run: RunData) -> Finding:
    """Link a finding about slow steps to the capture that those steps set off."""
    if finding.capture is not None or finding.kind not in ("stall", "slowdown", "callback", "data", "straggler"):
        return finding
    part = next((part for part in run.ranks if part.rank == finding.rank), run.lead)
    paths = [entry.path for entry in part.captures if entry.when == "slow" and entry.path]
    if not paths:
        return finding
    return dataclasses.replace(
        finding, capture=paths[0], advice=f"{finding.advice} Slow steps were captured ({paths[0]})."
    )
