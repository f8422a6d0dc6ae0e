"""Checkpoints that take too long. Remedies that cost nothing come before saving less often."""

from __future__ import annotations

import math
import re
from collections.abc import Iterator
from typing import NamedTuple

from lightning_prof.actions import Role
from lightning_prof.analysis.job import Effect, Finding, Job
from lightning_prof.analysis.lines import sampled
from lightning_prof.analysis.loop.frequency import rarer, rounded, validates_within_epochs
from lightning_prof.analysis.system import cores
from lightning_prof.analysis.units import duration, plural
from lightning_prof.store.state import CheckpointSettings

_ASYNC_COPIES_FROM = (2, 5, 4)  # before that release, training changes the weights while they are being written
_COPYING = 0.3  # of a save, which stays on the training thread


class _Remedy(NamedTuple):
    text: str
    saves: float  # a share of the time
    effect: Effect = "none"


class _Saves(NamedTuple):
    seconds: float
    writes: int
    settings: CheckpointSettings
    after_validation: bool

    @property
    def are_doubled(self) -> bool:
        return self.settings.save_last is True and self.settings.save_top_k != 0 and self.writes > 1

    @property
    def occasions(self) -> int:
        """At least."""
        return math.ceil(self.writes / 2) if self.are_doubled else self.writes


def checkpoint(job: Job) -> Iterator[Finding]:
    tree = job.tree
    nodes = tree.select(lambda node: node.phase == "checkpoint")
    if not job.matters(seconds := job.cost_s(nodes)):
        return
    largest = tree.largest(nodes)
    callers = [_caller(job, index) for index in sorted(nodes, key=lambda index: -tree.nodes[index].self_ns)]
    caller = callers[0] if tree.nodes[largest].action.hook != "teardown" else next(filter(None, callers), None)
    culprit = tree.nodes[caller].action.owner if caller else "trainer.save_checkpoint"
    writes = tree.calls("save_checkpoint")
    evidence = (
        f"Checkpoints take {job.share(seconds)}: {culprit}, {plural(writes, 'save')} of {duration(seconds / writes)}"
    )
    candidates = [each for each in job.settings.checkpoints or () if each.name == culprit]
    chosen = min(candidates, key=lambda each: each.every_n_train_steps or math.inf, default=CheckpointSettings(""))
    after_validation = bool(candidates and caller and "validation" in tree.nodes[caller].action.hook)
    saves = _Saves(seconds, writes, chosen, after_validation)
    if writes < 2 and seconds < job.limits.setup_s:  # any job saves once, and a longer one would not notice it
        return
    action = tree.nodes[largest].action
    if action.hook in ("on_save_checkpoint", "state_dict") or action.is_users:
        culprit = f"{tree.own_name(largest)}, through {culprit}"
        evidence += f", most of it in {tree.own_name(largest)}"
        free = [_Remedy(f"Make {tree.own_name(largest)} cheaper.", tree.self_s([largest]) / tree.self_s(nodes))]
    else:
        free = [*_link_last(job, saves), *_in_background(job, saves)]
    remedies = [*free, _less(job, saves)]
    advice = " ".join(each.text for each in free)
    advice += f" If that is not enough: {remedies[-1].text}" if free else remedies[-1].text
    yield Finding(
        "checkpoint",
        culprit,
        evidence + ".",
        advice,
        seconds * remedies[0].saves,
        causes=job.causes(nodes),
        stack=sampled.blame(job.stacks_in(nodes)),
        effect=remedies[0].effect,
    )


def _caller(job: Job, node: int) -> int | None:
    return job.tree.enclosing(
        node, lambda each: each.action.role is Role.CALLBACK and each.action.hook != "on_save_checkpoint"
    )


def _link_last(job: Job, saves: _Saves) -> Iterator[_Remedy]:
    if saves.are_doubled:
        text = (
            'save_last=True writes each checkpoint twice. On a local disk, save_last="link" writes it once; '
            "with a monitor, last.ckpt then points to the last one that was kept."
        )
        yield _Remedy(text, 1 - saves.occasions / saves.writes)


def _in_background(job: Job, saves: _Saves) -> Iterator[_Remedy]:
    """Only a save that training follows can hide behind it, and only if the writer keeps up."""
    version = job.run.manifest.versions.get("lightning") or job.run.manifest.versions.get("pytorch_lightning", "")
    is_safe = tuple(map(int, re.findall(r"\d+", version)[:3])) >= _ASYNC_COPIES_FROM
    keeps_up = saves.seconds < job.working_s / 2 and cores.spare(job, saves.seconds) > 0
    if job.settings.checkpoint_io == "TorchCheckpointIO" and is_safe and keeps_up and saves.occasions > 2:
        text = "plugins=[AsyncCheckpointIO()] writes in the background, from a copy that the device must have room for."
        yield _Remedy(text, (1 - _COPYING) * (1 - 1 / saves.occasions))


def _less(job: Job, saves: _Saves) -> _Remedy:
    """Never so seldom that this run would have left no checkpoint."""
    settings = saves.settings
    if saves.occasions < 2:
        text = "Save to a faster disk, or set save_weights_only=True, at the price that training cannot resume from it."
        return _Remedy(text, 0.5, "trade-off")
    factor = rarer(job, saves.seconds, job.limits.upkeep_goal, saves.occasions)
    updates = job.rank_data.count("train") // int(job.settings.accumulate_grad_batches or 1)
    if steps := settings.every_n_train_steps:
        text = f"Set every_n_train_steps={min(rounded(steps * factor), updates)} (it is {steps})."
    elif interval_s := settings.train_time_interval_s:
        text = f"Raise train_time_interval to {duration(interval_s * factor)} (it is {duration(interval_s)})."
    elif saves.after_validation and validates_within_epochs(job):
        wanted = min(rounded(updates * factor / saves.occasions), updates)
        text = f"It saves after each validation: set every_n_train_steps={wanted}."
    elif epochs := settings.every_n_epochs:
        text = f"Set every_n_epochs={epochs * factor} (it is {epochs})."
    else:
        text = f"Save once in {factor} times."
    at_risk_s = (job.working_s - saves.seconds) / saves.occasions * factor
    return _Remedy(
        f"{text} The price: a crash can lose {duration(at_risk_s)} of training.", 1 - 1 / factor, "trade-off"
    )
