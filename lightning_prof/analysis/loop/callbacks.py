"""Callbacks, and hooks outside the step, that are slow."""

from __future__ import annotations

import collections
from collections.abc import Iterator

from lightning_prof.actions import Role
from lightning_prof.analysis.finding import Explained, Finding, Specificity
from lightning_prof.analysis.job import Job
from lightning_prof.analysis.lines import hot_lines, sampled
from lightning_prof.analysis.units import duration, plural
from lightning_prof.remedies.records import Edit, Inspect, Remedy, Setting, Term
from lightning_prof.store.state import Call

_OUTLIER_FACTOR = 5  # the longest call is mentioned if it takes this many times the mean
_LESS_OFTEN = "Failing that, run it less often, if you can do without it in between."


def callback(job: Job) -> Iterator[Finding]:
    tree = job.tree
    owners = collections.defaultdict(list)
    for index in tree.select(lambda node: node.phase == "callbacks"):
        hook = tree.enclosing(index, lambda node: node.action.phase == "callbacks") or index
        action = tree.nodes[hook].action
        owners[action.owner if action.role is Role.CALLBACK else action.name].append((hook, index))
    for pairs in owners.values():
        nodes = [index for _, index in pairs]
        hook, largest = max(pairs, key=lambda pair: tree.nodes[pair[1]].self_ns)
        seconds = job.cost_s(nodes)
        name = tree.nodes[hook].name
        calls = tree.calls(name)
        if not job.matters(seconds) or seconds / calls < job.thresholds.min_per_batch_s / 2:
            continue
        culprit = tree.own_name(hook) + (f" ({tree.own_name(largest)})" if largest != hook else "")
        evidence = f"{culprit} takes {job.share(seconds)}: {plural(calls, 'call')} of {duration(seconds / calls)}"
        if (longest_s := job.longest_s(name)) > _OUTLIER_FACTOR * seconds / calls:
            evidence += f" on average, and of up to {duration(longest_s)}"
        stack = sampled.blame(job.stacks_in(nodes))
        what, remedies = _diagnose_hook(job, hook, nodes, stack)
        evidence += f", mostly on {what}." if what else "."
        remedies[0] = remedies[0].saving(seconds)
        explains = Explained(seconds, Specificity.CODE).within(job.actions_of(nodes))
        yield Finding("callback", culprit, evidence, remedies, explains, stack=stack)


def _diagnose_hook(job: Job, hook: int, nodes: list[int], stack: tuple[Call, ...]) -> tuple[str, list[Remedy]]:
    """Returns what the hook spends its time on ("" if unknown), and the remedies."""
    tree = job.tree
    action = job.tree.nodes[hook].action
    if action.owner.endswith(("ProgressBar", "ProgressCallback")):
        return "", [Setting({"enable_progress_bar": False}, remarks=((Term.OTHER_WAY_FOR_THE_BAR,),))]
    less_often = Edit(_LESS_OFTEN, stack, effect="trade-off")
    stacks = job.stacks_in(nodes)
    in_step = tree.enclosing(hook, lambda node: node.action.is_batch)
    wastes = hot_lines.wastes(job, job.loops.get(tree.loop[hook] or "") if in_step else None, stacks)
    if wastes and in_step and sampled.total_s(wastes[0].stacks) >= sampled.total_s(stacks) / 3:
        edit = wastes[0].work.edit(stack)
        return hot_lines.describe(wastes[0]), [edit] if edit.effect == "trade-off" else [edit, less_often]
    remedies: list[Remedy] = [Edit("Make it cheaper, or run it off the training thread.", stack), less_often]
    if tree.calls(action.name) == 1:
        remedies = [Edit("Cache its result, or run it off the training thread.", stack)]
    if not stack:
        capture = job.python_capture(tree.loop[hook]) if in_step else 'Capture("sample")'
        remedies.append(Inspect(f"{capture} shows which of its functions are slow."))
    return "", remedies
