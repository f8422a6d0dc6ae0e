"""Validation that takes much of the run."""

from __future__ import annotations

from collections.abc import Iterator

from lightning_prof.actions import Role
from lightning_prof.analysis.finding import Explained, Finding, Specificity
from lightning_prof.analysis.job import Job
from lightning_prof.analysis.units import duration, plural
from lightning_prof.remedies import frequency


def validation(job: Job) -> Iterator[Finding]:
    tree = job.tree
    nodes = tree.select(lambda node: node.phase == "validation", "validate")
    passes = sum(tree.nodes[i].calls for i in tree.select(lambda node: node.action.role is Role.LOOP, "validate"))
    seconds = tree.self_s(nodes) - (job.loops["validate"].capture_cost_s() if "validate" in job.loops else 0)
    # Where the loader is the cause, the rules for loading name it.
    loading_s = tree.self_s(set(nodes) & set(tree.below(tree.select(lambda node: node.action.phase == "data"))))
    if not passes or loading_s > seconds / 2 or not job.matters(seconds, job.thresholds.validation_share):
        return
    culprit = tree.own_name(tree.largest(nodes))
    batches = job.rank_data.count("validate") // passes
    between = job.rank_data.count("train") // passes
    evidence = (
        f"Validation takes {job.share(seconds)}: {culprit}, {plural(passes, 'pass')} of {plural(batches, 'batch')} "
        f"and {duration(seconds / passes)}, one in every {plural(between, 'training batch')}."
    )
    explains = Explained(seconds, Specificity.PHASE).within(job.actions_of(nodes))
    yield Finding("validation", culprit, evidence, frequency.validate_less(job, seconds, passes), explains)
