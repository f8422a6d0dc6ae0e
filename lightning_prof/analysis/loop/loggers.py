"""Logging that is slow or too frequent."""

from __future__ import annotations

from collections.abc import Iterator

from lightning_prof.actions import Role
from lightning_prof.analysis.finding import Explained, Finding, Specificity
from lightning_prof.analysis.job import Job
from lightning_prof.analysis.lines import sampled
from lightning_prof.analysis.units import duration, plural
from lightning_prof.remedies import frequency
from lightning_prof.remedies.records import Edit

_MAIN_CALLER_SHARE = 0.75  # one caller must take this share of logging for its interval to be the first remedy


def logging(job: Job) -> Iterator[Finding]:
    tree = job.tree
    nodes = [index for index in tree.select(lambda node: node.phase == "logging") if tree.loop[index]]
    if not job.matters(seconds := job.cost_s(nodes)):
        return
    largest = tree.largest(nodes)
    action = tree.nodes[largest].action
    caller = tree.nodes[largest].parent
    calls = tree.calls(action.name)
    in_action_s = tree.self_s(i for i in nodes if tree.nodes[i].name == action.name)
    each = f"{plural(calls, 'call')} of {duration(in_action_s / calls)}"
    evidence = f"Logging takes {job.share(seconds)}: {action.short}, {each}."
    stack = sampled.blame(job.stacks_in(nodes))
    remedies = [frequency.log_less(job, seconds, calls, caller, stack, by_logger=action.role is Role.LOGGER)]
    if (share := tree.self_s(i for i in nodes if tree.nodes[i].parent == caller) / seconds) < _MAIN_CALLER_SHARE:
        in_background = Edit("Have the logger send from another thread.", stack, saving_s=seconds)
        remedies = [in_background, remedies[0].saving(share * (remedies[0].saving_s or 0))]
    explains = Explained(seconds, Specificity.CODE).within(job.actions_of(nodes))
    yield Finding("logging", action.short, evidence, remedies, explains, stack=stack)
