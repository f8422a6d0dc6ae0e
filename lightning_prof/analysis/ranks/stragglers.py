"""A rank that the others wait for."""

from __future__ import annotations

import collections
from collections.abc import Iterator

import numpy as np

from lightning_prof.analysis.cuda import device_time
from lightning_prof.analysis.finding import Explained, Finding, Specificity
from lightning_prof.analysis.hangs import stalls
from lightning_prof.analysis.job import Job
from lightning_prof.analysis.ranks import collectives
from lightning_prof.analysis.steps import Steps
from lightning_prof.analysis.units import duration, listed
from lightning_prof.remedies import ddp
from lightning_prof.remedies.records import Inspect
from lightning_prof.store.run_data import RankData
from lightning_prof.store.state import Cuda
from lightning_prof.store.table import Array

_LEAST_STEPS = 10
_FIXED = 0.7  # of all lateness, for one rank to be the straggler
_EVEN = 0.1  # by which an action's share of the step may rise on a core that is slower in all
_NOT_OWN = ("communication", "compile", "checkpoint", "logging")  # rank 0 saves and logs for all; other rules see it


def can_tell(job: Job) -> bool:
    if job.run.missing_ranks:  # the late one may be among them
        return False
    steps = job.main_steps
    return len(_sampled(job)) > 1 and steps is not None and steps.steady.sum() >= _LEAST_STEPS


def _sampled(job: Job) -> list[RankData]:
    return [part for part in job.run.ranks if not part.totals_only]


class _Lateness:
    """In the steps that nearly all ranks have: each rank's own time, and by how much the last one was behind.

    Matrices have a row for each of `parts`, and a column for each of `steps`.
    """

    def __init__(self, parts: list[RankData], steps: Array, own_s: Array) -> None:
        self.parts = parts
        self.steps = steps
        self.own_s = np.where(np.isfinite(own_s), own_s, np.nanmin(own_s, axis=0))
        self.typical_s = np.quantile(self.own_s, 0.5, axis=0, method="lower")
        self.last_row = self.own_s.argmax(axis=0)
        self.uncapped_s = self.own_s.max(axis=0) - self.typical_s
        self.late_s = np.minimum(self.uncapped_s, np.quantile(self.uncapped_s, 0.95))  # a rare pause is a stall
        self.by_row_s = np.bincount(self.last_row, self.late_s, len(parts)) / len(steps)
        self.worst_row = int(self.by_row_s.argmax())
        behind_s = self.own_s[self.worst_row] - self.typical_s
        is_mostly_last = self.by_row_s[self.worst_row] >= _FIXED * self.by_row_s.sum()
        # Among many ranks several can be slow together, on one host say, and each is then last only some of the time.
        is_mostly_nearly_last = np.mean(behind_s >= _FIXED * self.late_s) >= _FIXED
        self.is_fixed = bool(is_mostly_last or is_mostly_nearly_last)
        lost_s = np.minimum(behind_s, self.late_s).clip(0) if self.is_fixed else self.late_s
        self.lost_s = float(lost_s.mean())  # in a step

    def stalled_parts(self, stall_s: float) -> list[RankData]:
        """Those behind the three longest waits, other than the lead, whose stalls are found anyway."""
        longest = np.argsort(-self.uncapped_s)[:3]
        rows = {int(self.last_row[step]) for step in longest if self.uncapped_s[step] >= stall_s}
        return [self.parts[row] for row in rows - {0}]

    def typical_part(self) -> RankData:
        return self.parts[int(np.argsort(self.own_s.mean(axis=1))[(len(self.parts) - 1) // 2])]

    def worst_steps(self) -> Array:
        """The later half of the steps in which the worst rank was last."""
        is_last = self.last_row == self.worst_row
        steps: Array = self.steps[is_last & (self.late_s >= np.median(self.late_s[is_last]))]
        return steps


def straggler(job: Job) -> Iterator[Finding]:
    limits = job.limits
    lead = job.main_steps
    parts = _sampled(job)
    if len(parts) < 2 or lead is None:
        return
    own_s, waited_s = _own_times(job, parts, lead)
    present = np.isfinite(own_s).sum(axis=0) >= max(2, len(parts) * 0.9)
    if present.sum() < _LEAST_STEPS:
        return
    lateness = _Lateness(parts, lead.index[lead.steady][present], own_s[:, present])
    stalled = [
        each for part in lateness.stalled_parts(limits.stall_s) for each in stalls.stall(Job(job.run, part, limits))
    ]
    yield from stalled
    yield from stalls.unexplained_wait(job, lead, stalled)
    least_share = limits.straggler_share if lateness.is_fixed else limits.moving_straggler_share
    if lateness.lost_s < least_share * np.median(lateness.typical_s) or not job.matters(lateness.lost_s * lead.count):
        return
    others_wait = np.median(np.delete(waited_s, lateness.worst_row)) >= lateness.lost_s / 2
    if others_wait and not _could_be_the_machine(job, lead, lateness):
        yield from _finding(job, lead, lateness)


def _could_be_the_machine(job: Job, lead: Steps, lateness: _Lateness) -> bool:
    """A shared core is slower for seconds on end, in all that it computes. A cause in the job is in one action."""
    if job.settings.device != "cpu" or lateness.lost_s * lead.count >= job.limits.even_straggler_s:
        return False
    slow = Steps(lateness.parts[lateness.worst_row], lead.loop)
    usual = Steps(lateness.typical_part(), lead.loop)
    is_late = np.isin(slow.index, lateness.worst_steps())
    name, node, _ = _where_late(slow, is_late, usual)
    if slow.rank_data.nodes[node].phase not in ("forward", "backward", "optimizer"):
        return False
    return _share_of_own_time(slow, name, is_late) < _share_of_own_time(usual, name, usual.steady) + _EVEN


def _share_of_own_time(steps: Steps, action: str, rows: Array) -> float:
    own = [index for index, node in enumerate(steps.rank_data.nodes) if node.phase not in _NOT_OWN]
    in_action = [index for index in own if steps.rank_data.nodes[index].name == action]
    return float(np.median(steps.time_in(in_action)[rows] / steps.time_in(own)[rows].clip(1e-9)))


def _finding(job: Job, lead: Steps, lateness: _Lateness) -> Iterator[Finding]:
    slow = lateness.parts[lateness.worst_row]
    steps = Steps(slow, lead.loop)
    is_late = np.isin(steps.index, lateness.worst_steps())
    usual = lateness.typical_part()
    name, node, extra_s = _where_late(steps, is_late, Steps(usual, lead.loop))
    of_slow = Job(job.run, slow, job.limits)
    device = device_time.timed(slow)
    is_in_kernels = device is not None and extra_s < lateness.lost_s / 3
    if device is not None and lateness.is_fixed and (usual_device := device_time.timed(usual)):
        name, extra_s = _where_late_on_device(device, usual_device)
        figures = device.actions[name]
        if figures.phase in _NOT_OWN:
            return
        node = of_slow.tree.largest(of_slow.tree.select(lambda each: each.name == name) or [node])
        is_in_kernels = 2 * figures.drained < figures.stretches or (is_in_kernels and not figures.idle_ns)
    culprit = of_slow.tree.own_name(node)
    if is_in_kernels:
        culprit = f"{job.model} on its GPU"
        extra_s = lateness.lost_s
    saving_s = lateness.lost_s * lead.count
    stack = of_slow.blame_beside_model([node], saving_s)
    loss = f"The others wait {duration(lateness.lost_s)} a step for it, {job.share(saving_s)}."
    if lateness.is_fixed:
        evidence = (
            f"Rank {slow.rank} on {slow.state.host} is late: {culprit} takes {duration(extra_s)} longer there. {loss}"
        )
        remedy = Inspect(
            f"Check what differs on rank {slow.rank}: its share of the data, its disk, its cores or its device. "
            f'Capture("sample", start=10, steps=20, ranks=[{slow.rank}]) shows the functions.',
            saving_s=saving_s,
        )
        explains = _lateness(job, name, saving_s, Specificity.OCCASION)
        yield Finding("straggler", culprit, evidence, [remedy], explains, slow.rank, stack)
        return
    ranks = [lateness.parts[row].rank for row in np.argsort(-lateness.by_row_s) if lateness.by_row_s[row]]
    evidence = f"The slowest rank moves from step to step (ranks {listed(ranks)}), late in {culprit}. {loss}"
    explains = _lateness(job, name, saving_s, Specificity.ACTION)
    yield Finding("straggler", culprit, evidence, [ddp.even_steps(saving_s)], explains, stack=stack)


def _lateness(job: Job, action: str, seconds: float, specificity: Specificity) -> Explained:
    """The same seconds show twice: in an action of the late rank, and in the collectives of the others."""
    return Explained(seconds, specificity).within([action]).within(collectives.actions(job), "waiting")


def _own_times(job: Job, parts: list[RankData], lead: Steps) -> tuple[Array, Array]:
    """Each rank's time without its waits, in the lead's steady steps (NaN where it has none); and its mean wait."""
    index = lead.index[lead.steady]
    own_s = np.full((len(parts), len(index)), np.nan, np.float32)
    waited_s = []
    for row, part in enumerate(parts):
        steps = Steps(part, lead.loop)
        groups = np.array([_group(node.phase) for node in part.nodes])
        own, waited, _ = steps.rows.self_s(groups, 3).T
        if (device := device_time.timed(part)) is not None:
            own = device_time.own_s(steps, np.flatnonzero(groups == 0).tolist())
            waited = np.full(len(own), device_time.in_collectives_s(device))
        _, columns, rows = np.intersect1d(index, steps.index, assume_unique=True, return_indices=True)
        own_s[row, columns] = np.where(steps.captured[rows], np.nan, own[rows])
        waited_s.append(steps.mean(waited))
        if part is not job.rank_data:
            part.forget_samples()
    return own_s, np.array(waited_s)


def _group(phase: str) -> int:
    """0 for a rank's own work, 1 for its waits, 2 for neither."""
    if phase == "communication":
        return 1
    return 2 if phase in _NOT_OWN else 0


def _where_late_on_device(slow: Cuda, usual: Cuda) -> tuple[str, float]:
    """The action in which one device, at work or idle, takes longest beyond another; and the seconds a step."""
    extra_ns = {name: each.device_ns / slow.timed_steps for name, each in slow.actions.items()}
    for name in extra_ns.keys() & usual.actions.keys():
        extra_ns[name] -= usual.actions[name].device_ns / usual.timed_steps
    name = max(extra_ns, key=extra_ns.__getitem__)
    return name, extra_ns[name] / 1e9


def _where_late(slow: Steps, late: Array, usual: Steps) -> tuple[str, int, float]:
    """The action in which one rank loses most against a typical one: its name, its node, and the seconds a step."""
    usual_s: dict[str, float] = collections.defaultdict(float)
    for node, seconds in zip(usual.by_node[0], np.quantile(usual.by_node[1], 0.4, axis=0), strict=True):
        usual_s[usual.rank_data.nodes[node].name] += seconds
    nodes, matrix = slow.by_node
    device = device_time.timed(slow.rank_data)
    waiting = frozenset() if device is None else device_time.waiting_actions(device)
    extra_s, node = max(
        (float(seconds - usual_s[slow.rank_data.nodes[node].name]), int(node))
        for node, seconds in zip(nodes, np.median(matrix[late], axis=0), strict=True)
        if slow.rank_data.nodes[node].phase not in _NOT_OWN and slow.rank_data.nodes[node].name not in waiting
    )
    return slow.rank_data.nodes[node].name, node, extra_s
