"""Pauses for Python's garbage collection."""

from __future__ import annotations

from collections.abc import Iterator

from lightning_prof import action_names
from lightning_prof.analysis.finding import Explained, Finding, SideEffect, Specificity
from lightning_prof.analysis.job import Job
from lightning_prof.analysis.lines import sampled
from lightning_prof.analysis.units import duration
from lightning_prof.remedies.records import Edit


def gc(job: Job) -> Iterator[Finding]:
    tree = job.tree
    # Collections while compiling, setting up or capturing belong to that work, and do not recur.
    nodes = [
        index
        for index in tree.select(lambda node: node.phase == "gc")
        if tree.loop[index]
        and not tree.enclosing(index, lambda node: node.phase == "compile" or node.action.is_profiler_overhead)
    ]
    seconds = tree.self_s(nodes)
    longest_s = job.longest_s(action_names.GC)
    if not job.matters(seconds) or seconds < 2.5 * longest_s:  # one or two full collections are normal
        return
    parent = tree.nodes[tree.largest(nodes)].parent
    culprit = tree.own_name(parent)
    evidence = (
        f"Garbage collection takes {job.share(seconds)}, in pauses of up to {duration(longest_s)}, "
        f"mostly inside {culprit}."
    )
    stacks = job.stacks_in(nodes)
    explicit = [stack for stack in stacks if any(call[:2] == ("gc", "collect") for call in stack.callees)]
    explains = Explained(seconds, Specificity.MECHANISM).within(job.actions_of(nodes))
    if sampled.total_s(explicit) > sampled.total_s(stacks) / 2:
        stack = sampled.blame(explicit)
        text = "Remove this gc.collect(). Python frees tensors without it, and collects cycles by itself."
        yield Finding("gc", culprit, evidence, [Edit(text, stack, saving_s=seconds)], explains, stack=stack)
        return
    remedy = Edit(
        "Making many Python objects sets the collector off, and it then scans all that exist. Call gc.freeze() after "
        "set-up, so that long-lived objects are not scanned again, and keep large tables in arrays instead of lists.",
        saving_s=seconds,
    )
    if not stacks:
        remedy = remedy.with_remark("Lines were not sampled, so also look for a call of gc.collect() there.")
    more = f"The objects that it makes set off garbage collection, which takes a further {job.share(seconds)}."
    side_effect = SideEffect(job.actions_of([parent]), more) if stacks else None
    yield Finding("gc", culprit, evidence, [remedy], explains, stack=sampled.blame(stacks), side_effect=side_effect)
