"""A slow start."""

from __future__ import annotations

from collections.abc import Iterator

from lightning_prof.analysis.finding import Explained, Finding, Specificity
from lightning_prof.analysis.job import Job
from lightning_prof.analysis.lines import sampled
from lightning_prof.analysis.lines.sampled import Stack
from lightning_prof.analysis.units import duration
from lightning_prof.remedies.records import Edit, Inspect, Remedy
from lightning_prof.store.run_data import Node

_PART_OF_SETUP = 0.1  # for a hook to be named


def setup(job: Job) -> Iterator[Finding]:
    tree = job.tree
    limits = job.limits
    nodes = [index for index in tree.select(lambda node: node.phase == "setup") if not _reloads(tree.nodes[index])]
    seconds = tree.self_s(nodes)
    scans = [stack for stack in job.stacks_in(nodes) if _reads_an_item(stack)]
    least_s = (
        limits.min_saving_s if sampled.total_s(scans) >= seconds / 2 else limits.setup_s
    )  # that grows with the data
    if seconds < least_s or seconds < limits.setup_share * job.wall_s:
        return
    # Node 0 is the Trainer's own work, which has a floor of its own.
    slow = [i for i in nodes if tree.self_s([i]) >= (seconds * _PART_OF_SETUP if i else limits.framework_setup_s)]
    slow.sort(key=lambda index: -tree.nodes[index].self_ns)
    if (saving_s := tree.self_s(slow)) < least_s * 2 / 3:
        return
    parts = "; ".join(f"{tree.own_name(index)}, {duration(tree.self_s([index]))}" for index in slow)
    evidence = f"Setting up takes {job.share(seconds)}: {parts}."
    text = "Cache its result on disk, or load lazily." if slow[0] else "The model is moved and wrapped here."
    if tree.nodes[slow[0]].action.hook == "teardown":
        text = "Do this after the job."
    stack = sampled.blame(job.stacks_in(slow))
    if sampled.total_s(scans) >= seconds / 2:
        stack = sampled.blame([each._replace(calls=each.calls[: _reads_an_item(each)]) for each in scans])
        text = (
            "This line loads the dataset's items, one after another. If it needs only their labels or lengths, take "
            "those from the dataset's own list, such as .targets. Or work them out once, and keep them in a file."
        )
    remedies: list[Remedy] = [Edit(text, stack, saving_s=saving_s)]
    if not stack:
        remedies.append(Inspect('Capture("sample", steps=1) shows which functions the start-up runs.'))
    explains = Explained(seconds, Specificity.MECHANISM).within(job.actions_of(nodes))
    yield Finding("setup", tree.own_name(slow[0]), evidence, remedies, explains, stack=stack)


def _reads_an_item(stack: Stack) -> int:
    """The depth at which a dataset is asked for an item, or 0."""
    for depth, call in enumerate(stack.calls):
        is_of_a_dataset = call.is_own or "dataset" in call.module
        if is_of_a_dataset and call.function.endswith("__getitem__"):
            return depth
    return 0


def _reloads(node: Node) -> bool:
    return node.action.hook == "train_dataloader" and node.calls > 1
