"""A rank that the others wait for."""

from __future__ import annotations

import collections
from collections.abc import Iterator

import numpy as np

from lightning_prof.actions import LOOPS
from lightning_prof.analysis.job import Finding, Job
from lightning_prof.analysis.rules import stalls
from lightning_prof.analysis.steps import Steps
from lightning_prof.analysis.units import duration, listed
from lightning_prof.store.run import Part
from lightning_prof.store.table import Array

_LEAST_STEPS = 10
_FIXED = 0.7  # of all lateness, for one rank to be the straggler
_NOT_OWN = ("communication", "compile", "checkpoint", "logging")  # rank 0 saves and logs for all; other rules see it


def straggler(job: Job) -> Iterator[Finding]:
    run, limits, lead = job.run, job.limits, job.loops.get(job.run.main_loop)
    if len(run.parts) < 2 or lead is None:
        return
    own_s, waited_s = _own_times(job, lead)
    present = np.isfinite(own_s).sum(axis=0) >= max(2, len(run.parts) * 0.9)
    if present.sum() < _LEAST_STEPS:
        return
    own_s, index = own_s[:, present], lead.index[lead.steady][present]
    own_s = np.where(np.isfinite(own_s), own_s, np.nanmin(own_s, axis=0))
    typical_s = np.quantile(own_s, 0.5, axis=0, method="lower")
    late_s, last = own_s.max(axis=0) - typical_s, own_s.argmax(axis=0)
    for row in {int(last[step]) for step in np.argsort(-late_s)[:3] if late_s[step] >= limits.stall_s} - {0}:
        yield from stalls.stall(Job(run, run.parts[row], limits))
    late_s = np.minimum(late_s, np.quantile(late_s, 0.95))  # a rare pause is a stall
    by_rank_s = np.bincount(last, late_s, len(run.parts)) / len(late_s)
    row, step_s = int(by_rank_s.argmax()), float(np.median(typical_s))
    # Among many ranks several can be slow together, on one host say, and each is then last only some of the time.
    fixed = by_rank_s[row] >= _FIXED * by_rank_s.sum() or np.mean(own_s[row] - typical_s >= _FIXED * late_s) >= _FIXED
    lost_s = float(np.minimum(own_s[row] - typical_s, late_s).clip(0).mean() if fixed else late_s.mean())
    if lost_s < (limits.straggler_share if fixed else limits.moving_straggler_share) * step_s:
        return
    if not job.matters(lost_s * lead.count) or np.median(np.delete(waited_s, row)) < lost_s / 2:
        return
    slow, usual = run.parts[row], run.parts[int(np.argsort(own_s.mean(axis=1))[(len(run.parts) - 1) // 2])]
    steps = Steps(slow, lead.loop)
    late = np.isin(steps.index, index[(last == row) & (late_s >= np.median(late_s[last == row]))])
    name, node, extra_s = _where_late(steps, late, Steps(usual, lead.loop))
    culprit = Job(run, slow, limits).tree.own_name(node)
    if slow.state.get("cuda") and extra_s < lost_s / 3:
        culprit, extra_s = f"{job.model} on its GPU", lost_s
    loss = f"The others wait {duration(lost_s)} a step for it, {job.share(lost_s * lead.count)}."
    if fixed:
        rank, host = slow.rank, slow.state["host"]
        evidence = f"Rank {rank} on {host} is late: {culprit} takes {duration(extra_s)} longer there. {loss}"
        advice = (
            f"Check what differs on rank {rank}: its share of the data, its disk, its cores or its device. "
            f'Capture("sample", start=10, steps=20, ranks=[{rank}]) shows the functions.'
        )
    else:
        ranks = [run.parts[each].rank for each in np.argsort(-by_rank_s) if by_rank_s[each]]
        evidence = f"The slowest rank moves from step to step (ranks {listed(ranks)}), late in {culprit}. {loss}"
        advice = (
            "No one machine is at fault: even out the work of a step, for example by batching samples of like size."
        )
    yield Finding(
        "straggler",
        culprit,
        evidence,
        advice,
        lost_s * lead.count,
        slow.rank if fixed else None,
        causes=frozenset([name]),
    )


def _own_times(job: Job, lead: Steps) -> tuple[Array, Array]:
    """Each rank's time without its waits, in the lead's steady steps (NaN where it has none); and its mean wait."""
    index = lead.index[lead.steady]
    own_s, waited_s = np.full((len(job.run.parts), len(index)), np.nan, np.float32), []
    for row, part in enumerate(job.run.parts):
        steps = Steps(part, lead.loop)
        group = np.array([(node.phase in _NOT_OWN) + (node.phase == "communication") for node in part.nodes])
        own, _, waited = steps.rows.self_s(group, 3).T
        _, columns, rows = np.intersect1d(index, steps.index, assume_unique=True, return_indices=True)
        own_s[row, columns] = np.where(steps.captured[rows], np.nan, own[rows])
        waited_s.append(steps.mean(waited))
        if job.part.state.get("cuda"):
            own_s[row] += _device_work_s(part, lead.loop, index)
        if part is not job.part:
            part.forget_tables()  # a thousand ranks' rows would not fit in memory
    return own_s, np.array(waited_s)


def _device_work_s(part: Part, loop: str, index: Array) -> Array:
    """A slow GPU does not slow the launches of its host, so its own work counts too."""
    rows, _ = part.sample("cuda")
    rows, work_s = rows.where(rows["loop"] == LOOPS.index(loop)), np.full(len(index), np.nan)
    _, columns, found = np.intersect1d(index, rows["step"], assume_unique=True, return_indices=True)
    work_s[columns] = rows["work_us"][found] / 1e6
    return work_s


def _where_late(slow: Steps, late: Array, usual: Steps) -> tuple[str, int, float]:
    """The action in which one rank loses most against a typical one: its name, its node, and the seconds a step."""
    usual_s: dict[str, float] = collections.defaultdict(float)
    for node, seconds in zip(usual.by_node[0], np.quantile(usual.by_node[1], 0.4, axis=0), strict=True):
        usual_s[usual.part.nodes[node].name] += seconds
    nodes, matrix = slow.by_node
    extra_s, node = max(
        (float(seconds - usual_s[slow.part.nodes[node].name]), int(node))
        for node, seconds in zip(nodes, np.median(matrix[late], axis=0), strict=True)
        if slow.part.nodes[node].phase not in _NOT_OWN
    )
    return slow.part.nodes[node].name, node, extra_s
