"""Choose among findings that explain the same time, so that no second is promised twice."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterable

from lightning_prof.analysis.finding import Explained, Finding, SideEffect

_REDUNDANT_FROM = 0.5  # of a finding's time is explained by more specific ones


def resolve(
    findings: Iterable[Finding], wall_s: float, time_in_s: Callable[[frozenset[str]], float] = lambda actions: 0.0
) -> list[Finding]:
    """The most specific finding gets its time first. `time_in_s` gives the time that some actions took."""
    kept: list[Finding] = []
    for finding in sorted(findings, key=lambda each: (-each.explains.specificity, -(each.saving_s or 0))):
        own = finding.explains
        rivals = [place for place, other in enumerate(kept) if other.explains.overlaps(own)]
        if rivals and sum(kept[place].explains.seconds for place in rivals) >= _REDUNDANT_FROM * own.seconds:
            kept[rivals[0]] = _taking_over(kept[rivals[0]], own)
        else:
            kept.append(_saving_at_most(finding, _time_left_s(own, kept, wall_s, time_in_s)))
    for finding in list(kept):
        if finding.side_effect is not None:
            _add_to_its_cause(finding, finding.side_effect, kept)
    return kept


def _taking_over(finding: Finding, redundant: Explained) -> Finding:
    """What the redundant finding would have hidden stays hidden."""
    explains = dataclasses.replace(finding.explains, paths=finding.explains.paths | redundant.paths)
    return dataclasses.replace(finding, explains=explains)


def _time_left_s(
    own: Explained, kept: list[Finding], wall_s: float, time_in_s: Callable[[frozenset[str]], float]
) -> float:
    """What the findings so far leave to be saved: of the run, of the same actions, and of the very same time."""
    left_s = wall_s - _saved_s(kept)
    if neighbours := [each for each in kept if each.explains.actions & own.actions]:
        claims = [own, *(each.explains for each in neighbours)]
        # On a GPU, or on another rank, an action can cost more than its own time here.
        there_s = max(time_in_s(own.actions.union(*(each.actions for each in claims))), *(c.seconds for c in claims))
        left_s = min(left_s, there_s - _saved_s(neighbours))
    if rivals := [each for each in kept if each.explains.overlaps(own)]:
        left_s = min(left_s, own.seconds - _saved_s(rivals))
    return max(0.0, left_s)


def _saved_s(findings: list[Finding]) -> float:
    return sum(each.saving_s or 0 for each in findings)


def _saving_at_most(finding: Finding, most_s: float) -> Finding:
    remedies = [each.saving(min(each.saving_s, most_s)) if each.saving_s else each for each in finding.remedies]
    return dataclasses.replace(finding, remedies=remedies)


def _add_to_its_cause(finding: Finding, side_effect: SideEffect, kept: list[Finding]) -> None:
    setting_off = Explained().within(side_effect.actions)
    for place, cause in enumerate(kept):
        if cause is not finding and cause.saving_s and cause.explains.overlaps(setting_off):
            first, *more = cause.remedies
            remedies = [first.saving(cause.saving_s + (finding.saving_s or 0)), *more]
            evidence = f"{cause.evidence} {side_effect.evidence}"
            kept[place] = dataclasses.replace(cause, evidence=evidence, remedies=remedies)
            kept.remove(finding)
            return
