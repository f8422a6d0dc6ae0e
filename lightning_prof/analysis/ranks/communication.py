"""Time that all ranks spend talking to each other, by its cause."""

from __future__ import annotations

import re
from collections.abc import Iterator

from lightning_prof import action_names
from lightning_prof.analysis.cuda import device_time
from lightning_prof.analysis.job import Finding, Job
from lightning_prof.analysis.lines import sampled
from lightning_prof.analysis.model import updates
from lightning_prof.analysis.steps import Steps
from lightning_prof.analysis.units import duration, number, size
from lightning_prof.store.run_data import RankData

_REDUCE = action_names.communication("reduce")
_BUFFERS = action_names.communication("buffer_sync")
_SEARCHES = re.compile(r"_post_forward|_find_tensors|_DDPSink|_tree_(un)?flatten_with_rref")
_BYTES = {"float64": 8, "bfloat16": 2, "float16": 2}
_ACCUMULATE = 4


def _nodes(job: Job, name: str | None = None) -> list[int]:
    """Of one call, or of all, inside the steps of the main loop."""
    tree = job.tree
    nodes = tree.select(lambda node: node.phase == "communication" and name in (None, node.name), job.run.main_loop)
    return [index for index in nodes if tree.enclosing(index, lambda node: node.action.is_batch)]


def _total_s(part: RankData, names: frozenset[str]) -> float:
    return sum(node.self_ns for node in part.nodes if node.name in names) / 1e9


def seconds_in(job: Job, nodes: list[int]) -> float:
    """A rank also waits there for later ones, so what the talking itself takes is the least that any rank spends."""
    names = job.causes(nodes)
    steps = job.main_steps
    own_s = _total_s(job.rank_data, names)
    if steps is None:
        return 0.0
    if job.state.cuda is not None:  # the stream waits, and not the host
        devices = filter(None, map(device_time.timed, job.run.ranks))
        share = min((device_time.share_in(device, names) for device in devices), default=0)
        return share * steps.mean(steps.wall_s) * steps.count
    least_s = min(_total_s(part, names) for part in job.run.ranks)
    return steps.mean(steps.time_in(nodes)) * steps.count * least_s / own_s if own_s else 0.0


def all_s(job: Job) -> float:
    return seconds_in(job, _nodes(job))


def communication(job: Job) -> Iterator[Finding]:
    steps = job.main_steps
    if job.run.world_size == 1 or steps is None:
        return
    found = [*_metrics(job, steps), *_each_micro_batch(job, steps), *_unused_parameters(job)]
    yield from found
    if not found:
        yield from _step_too_short(job, steps)


def _metrics(job: Job, steps: Steps) -> Iterator[Finding]:
    nodes = _nodes(job, _REDUCE)
    seconds = seconds_in(job, nodes)
    each_step = sum(job.tree.nodes[index].calls for index in nodes) / steps.count
    if each_step < 0.5 or not job.matters(seconds):
        return
    evidence = f"Reducing metrics over the ranks takes {job.share(seconds)}: {number(each_step)} in each step."
    advice = (
        "Write self.log(..., on_step=False, on_epoch=True, sync_dist=True), which reduces once an epoch. "
        "Values of single steps can be logged without sync_dist, and are then rank 0's."
    )
    stack = sampled.blame(job.stacks_in(nodes))
    yield Finding("communication", "sync_dist=True", evidence, advice, seconds, causes=job.causes(nodes), stack=stack)


def _each_micro_batch(job: Job, steps: Steps) -> Iterator[Finding]:
    """Lightning's own accumulation holds the gradients back. One that is written by hand has to say so."""
    nodes = _nodes(job, action_names.GRADIENT_SYNC)
    waits_s = steps.time_in(nodes) * steps.steady
    has_update = steps.time_in(updates.update_nodes(job)) > 0
    if not has_update.any() or not waits_s.any() or (job.settings.accumulate_grad_batches or 1) > 1:
        return
    seconds = seconds_in(job, nodes) * float(waits_s[~has_update].sum() / waits_s.sum())
    if not job.matters(seconds):
        return
    evidence = (
        f"Gradients are synchronised after each batch, though only one in {1 / has_update.mean():.0f} is followed by "
        f"an update. The others' take {job.share(seconds)}."
    )
    holder = "self.trainer.model" if job.settings.manual_optimization else "model"
    advice = f"Run forward and backward inside `with {holder}.no_sync():` for each batch but the last of an update."
    stack = sampled.blame(job.stacks_in(nodes))
    causes = job.causes(nodes)
    yield Finding("communication", "no_sync", evidence, advice, seconds, causes=causes, stack=stack, effect="rounding")


def _unused_parameters(job: Job) -> Iterator[Finding]:
    """The search walks the graph in each step, and adds a collective that cannot overlap with backward."""
    model = job.state.model
    if not job.settings.find_unused_parameters or model is None or model.without_gradient is None:
        return
    searching = [stack for stack in job.stacks if any(_SEARCHES.search(call.function) for call in stack.calls)]
    searching_s = sampled.total_s(searching)
    if not job.matters(searching_s) and not job.matters(all_s(job), job.limits.communication_share):
        return
    evidence = (
        f"DDP searches for unused parameters in each step, and communication takes {job.share(all_s(job))}. "
        f"{model.without_gradient or 'None'} of the {model.trained_tensors} tensors went without a gradient."
    )
    advice = 'Set Trainer(strategy="ddp"), or DDPStrategy(find_unused_parameters=False).'
    if model.without_gradient:
        advice = f"If they are always the same, freeze them with requires_grad_(False). Then: {advice}"
    saving_s = searching_s if job.matters(searching_s, 0) else None
    yield Finding("communication", "find_unused_parameters", evidence, advice, saving_s)


def _step_too_short(job: Job, steps: Steps) -> Iterator[Finding]:
    seconds = all_s(job)
    if not job.matters(seconds, job.limits.communication_share):
        return
    model = job.state.model
    gradients_s = seconds_in(job, _nodes(job, action_names.GRADIENT_SYNC))
    buffers_s = seconds_in(job, _nodes(job, _BUFFERS))
    evidence = f"Communication takes {job.share(seconds)}: {duration(seconds / steps.count)} in each step."
    if buffers_s > seconds / 2:
        evidence += " Most of it is sending rank 0's buffers to the others."
        argument = job.settings.buffers_argument
        advice = f"Set DDPStrategy({argument}=False). Each rank then keeps its own batch-norm statistics."
        yield Finding("communication", argument, evidence, advice, buffers_s, effect="numerics")
        return
    if gradients_s <= seconds / 2 or job.run.main_loop != "train":
        name = job.tree.nodes[job.tree.largest(_nodes(job))].action.short
        evidence += f" The largest part is {name}, and a step is too short to make up for it."
        advice = "Give each step more work, with a larger batch, or use fewer ranks."
        stack = sampled.blame(job.stacks_in(_nodes(job)))
        yield Finding("communication", name, evidence, advice, None, stack=stack, effect="numerics")
        return
    evidence += " The model is large for its step"
    if model is not None and model.parameters:
        dtype = max(model.parameters, key=model.parameters.__getitem__)
        evidence += f": each update sends {size(model.trained * _BYTES.get(dtype, 4))} of gradients"
    advice = (
        f"Send them less often: Trainer(accumulate_grad_batches="
        f"{_ACCUMULATE * int(job.settings.accumulate_grad_batches or 1)}), or {_ACCUMULATE} times the batch size. "
        f"The effective batch is then {_ACCUMULATE} times as large, so the learning rate may need to change."
    )
    saving_s = gradients_s * (1 - 1 / _ACCUMULATE)
    causes = frozenset([action_names.GRADIENT_SYNC])
    yield Finding("communication", job.model, f"{evidence}.", advice, saving_s, causes=causes, effect="trade-off")
