"""Time that all ranks spend in communication, by cause."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

from lightning_prof import action_names
from lightning_prof.action_names import BUFFER_SYNC, GRADIENT_SYNC
from lightning_prof.analysis.finding import Explained, Finding, Specificity
from lightning_prof.analysis.job import Job
from lightning_prof.analysis.lines import sampled
from lightning_prof.analysis.model import model_time
from lightning_prof.analysis.ranks import collectives
from lightning_prof.analysis.steps import Steps
from lightning_prof.analysis.units import duration, number, size
from lightning_prof.remedies import ddp, precision
from lightning_prof.remedies.records import Edit, Term

_REDUCE = action_names.communication("reduce")
_BYTES = {"float64": 8, "bfloat16": 2, "float16": 2}


def communication(job: Job) -> Iterator[Finding]:
    steps = job.main_steps
    if job.run.world_size == 1 or steps is None:
        return
    found = [*_metrics(job, steps), *_each_micro_batch(job, steps), *_unused_parameters(job)]
    yield from found
    if not found:
        yield from _step_too_short(job, steps)


def _exchange(seconds: float, actions: Iterable[str]) -> Explained:
    """Marks the transfer time of these collectives as explained, but not waits for a late rank."""
    return Explained(seconds, Specificity.MECHANISM).within(actions, "exchange")


def _metrics(job: Job, steps: Steps) -> Iterator[Finding]:
    nodes = collectives.nodes_of(job, _REDUCE)
    seconds = collectives.time_s(job, _REDUCE)
    each_step = sum(job.tree.nodes[index].calls for index in nodes) / steps.count
    if each_step < 0.5 or not job.matters(seconds):
        return
    evidence = f"Reducing metrics over the ranks takes {job.share(seconds)}: {number(each_step)} in each step."
    stack = sampled.blame(job.stacks_in(nodes))
    remedy = Edit(
        "Write self.log(..., on_step=False, on_epoch=True, sync_dist=True), which reduces once an epoch. "
        "Values of single steps can be logged without sync_dist, and are then rank 0's.",
        stack,
        saving_s=seconds,
    )
    yield Finding("communication", "sync_dist=True", evidence, [remedy], _exchange(seconds, [_REDUCE]), stack=stack)


def _each_micro_batch(job: Job, steps: Steps) -> Iterator[Finding]:
    """Reports gradients that are all-reduced after every micro-batch.

    Lightning's own accumulation skips that, but hand-written accumulation needs `no_sync()`.
    """
    nodes = collectives.nodes_of(job, GRADIENT_SYNC)
    waits_s = steps.time_in(nodes) * steps.steady
    has_update = steps.time_in(model_time.update_nodes(job)) > 0
    if not has_update.any() or not waits_s.any() or (job.settings.accumulate_grad_batches or 1) > 1:
        return
    seconds = collectives.time_s(job, GRADIENT_SYNC) * float(waits_s[~has_update].sum() / waits_s.sum())
    if not job.matters(seconds):
        return
    evidence = (
        f"Gradients are synchronised after each batch, though only one in {1 / has_update.mean():.0f} is followed by "
        f"an update. The others' take {job.share(seconds)}."
    )
    stack = sampled.blame(job.stacks_in(nodes))
    text = ("Run forward and backward inside `with ", Term.DDP_MODEL, ".no_sync():`")
    remedy = Edit((*text, " for each batch but the last of an update."), stack, saving_s=seconds, effect="rounding")
    yield Finding("communication", "no_sync", evidence, [remedy], _exchange(seconds, [GRADIENT_SYNC]), stack=stack)


def _unused_parameters(job: Job) -> Iterator[Finding]:
    """Reports the cost of DDP's `find_unused_parameters`.

    The search walks the graph in each step, and adds a collective that cannot overlap with backward.
    """
    model = job.state.model
    if model is None or model.without_gradient is None:
        return
    for remedy in ddp.no_search_for_unused(job, model):
        all_s = collectives.time_s(job)
        if not job.matters(collectives.searching_s(job)) and not job.matters(all_s, job.thresholds.communication_share):
            continue
        evidence = (
            f"DDP searches for unused parameters in each step, and communication takes {job.share(all_s)}. "
            f"{model.without_gradient or 'None'} of the {model.trained_tensors} tensors went without a gradient."
        )
        explains = Explained(remedy.saving_s or 0, Specificity.MECHANISM).within([GRADIENT_SYNC], "search")
        yield Finding("communication", "find_unused_parameters", evidence, [remedy], explains)


def _step_too_short(job: Job, steps: Steps) -> Iterator[Finding]:
    seconds = collectives.time_s(job)
    if not job.matters(seconds, job.thresholds.communication_share):
        return
    model = job.state.model
    gradients_s = collectives.time_s(job, GRADIENT_SYNC)
    buffers_s = collectives.time_s(job, BUFFER_SYNC)
    evidence = f"Communication takes {job.share(seconds)}: {duration(seconds / steps.count)} in each step."
    explains = Explained(seconds, Specificity.PHASE).within(collectives.actions(job))  # waits for late ranks included
    if buffers_s > seconds / 2:
        evidence += " Most of it is sending rank 0's buffers to the others."
        remedy = ddp.keep_own_buffers(buffers_s)
        yield Finding("communication", job.settings.buffers_argument, evidence, [remedy], explains)
        return
    if gradients_s <= seconds / 2 or job.run.main_loop != "train":
        nodes = collectives.nodes_of(job)
        name = job.tree.nodes[job.tree.largest(nodes)].action.short
        evidence += f" The largest part is {name}, and a step is too short to make up for it."
        stack = sampled.blame(job.stacks_in(nodes))
        yield Finding("communication", name, evidence, [ddp.longer_steps(seconds)], explains, stack=stack)
        return
    evidence += " The model is large for its step"
    if model is not None and model.parameters:
        evidence += (
            f": each update sends {size(model.trained * _BYTES.get(precision.main_dtype(model), 4))} of gradients"
        )
    yield Finding(
        "communication", job.model, f"{evidence}.", [ddp.send_less_often(gradients_s, job.accumulation or 1)], explains
    )
