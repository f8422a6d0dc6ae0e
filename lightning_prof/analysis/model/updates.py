"""Costs that go with the size of the model, and not with that of the batch."""

from __future__ import annotations

import math
from collections.abc import Iterator

from lightning_prof.actions import Role
from lightning_prof.analysis.job import Effect, Finding, Job
from lightning_prof.analysis.model import model_time
from lightning_prof.analysis.model.model_time import MODEL
from lightning_prof.analysis.units import duration, listed, number, plural
from lightning_prof.remedies import effects
from lightning_prof.store.state import Embedding, ModelFacts

_FEW_ROWS = 0.2  # of a table are used in an update
_FUSING_SAVES = 0.6
_LEAST_UPDATE_S = 0.002  # less is mostly the framework's own
# On a CPU, for each batch: writing a parameter's gradient and adding it up, and starting a layer's operators.
_GRADIENT_S = 1.5e-9
_LAYER_S = 100e-6
_AT_MOST = 0.8  # of a phase can go


def update_nodes(job: Job) -> list[int]:
    return job.tree.select(lambda node: node.action.role is Role.UPDATE, "train")


def updating_s(job: Job) -> float:
    """In the optimiser's own step."""
    steps = job.loops.get("train")
    if steps is None:
        return 0.0
    if job.settings.device in ("cpu", None):
        return steps.mean(steps.time_in(update_nodes(job))) * steps.count
    return model_time.steady_s(job, "optimizer")


def dense_embedding(job: Job) -> Iterator[Finding]:
    model = job.state.model
    if model is None or job.run.main_loop != "train":
        return
    tables = [each for each in model.embeddings if _used_share(job, each) <= _FEW_ROWS]
    if not tables:
        return
    elements = sum(each.rows * each.width for each in tables)
    seconds = updating_s(job) * elements / model.trained
    if job.settings.device == "cpu":
        filling_s = elements * _GRADIENT_S * job.rank_data.count("train")
        seconds += min(filling_s, _AT_MOST * model_time.steady_s(job, "backward"))
    seconds *= _AT_MOST
    if not job.matters(seconds, job.limits.setting_share):
        return
    table = tables[0]
    evidence = (
        f"{listed([each.name for each in tables], 3)}: each step writes a gradient for all {table.rows:,} rows of "
        f"{'the largest' if tables[1:] else 'this'} embedding, and updates them all, though a batch uses few. "
        f"The optimiser takes {job.share(updating_s(job))}."
    )
    advice, effect = _about_sparse(job, model, table)
    causes = job.causes(update_nodes(job))
    yield Finding("setting", table.name, evidence, advice, seconds, causes=causes, effect=effect)


def _used_share(job: Job, table: Embedding) -> float:
    """Where the gradient was not seen, each integer of a batch could be an index."""
    if table.touched_share is not None:
        return table.touched_share
    record = job.state.batches.get("train")
    indices = sum(math.prod(each.shape) for each in record.tensors if "int" in each.dtype) if record else 0
    return indices * (job.settings.accumulate_grad_batches or 1) / table.rows if indices else 1.0


def _about_sparse(job: Job, model: ModelFacts, table: Embedding) -> tuple[str, Effect]:
    advice = f"Write nn.Embedding({table.rows:_}, {table.width}, sparse=True)."
    effect: Effect = "rounding"
    if any(each.has_weight_decay or (each.has_state and each.name != "Adagrad") for each in model.optimizers):
        advice += (
            " Then give that table an optimiser of its own without weight decay, such as torch.optim.SparseAdam; "
            "two optimisers need automatic_optimization = False."
        )
        effect = "numerics"
    if job.settings.clips_gradients:
        advice += " Leave the table out of gradient clipping, which takes no sparse gradients."
        effect = "numerics"
    if job.run.world_size > 1 and job.settings.device == "cuda":
        advice += " NCCL cannot sum sparse gradients, so this needs the gloo backend."
    return advice, effect


def may_fuse(job: Job) -> bool:
    """Lightning refuses a fused optimiser together with mixed precision and gradient clipping."""
    return not (job.settings.clips_gradients and "mixed" in (job.settings.precision or ""))


def fusing_saves_s(job: Job) -> float:
    model = job.state.model
    if model is None or not may_fuse(job) or not model.optimizers:
        return 0.0
    gaining = [each for each in model.optimizers if each.could_fuse and each.has_state]
    return updating_s(job) * _FUSING_SAVES * len(gaining) / len(model.optimizers)


def unfused_optimizer(job: Job) -> Iterator[Finding]:
    model = job.state.model
    seconds = fusing_saves_s(job)
    if model is None or not job.matters(seconds, job.limits.setting_share):
        return
    nodes = update_nodes(job)
    each_s = updating_s(job) / max([1, *(job.tree.nodes[index].calls for index in nodes)])
    if each_s < _LEAST_UPDATE_S:
        return
    name = next(each.name for each in model.optimizers if each.could_fuse and each.has_state)
    evidence = (
        f"{name} takes {job.share(updating_s(job))}: {duration(each_s)} for each update of {number(model.trained)} "
        f"parameters in {plural(model.trained_tensors, 'tensor')}."
    )
    advice = f"Write torch.optim.{name}(..., fused=True), which goes over each tensor once."
    yield Finding("setting", name, evidence, advice, seconds, causes=job.causes(nodes), effect="rounding")


def cost_of_a_batch_s(job: Job) -> float:
    """What all steps together would take with the smallest of batches."""
    model = job.state.model
    steps = job.loops.get("train")
    if model is None or steps is None:
        return 0.0
    if (device := job.state.cuda) is not None:
        is_waiting = model_time.is_launch_bound(device)
        return steps.mean(steps.time_in(model_time.nodes_of(job, *MODEL))) * steps.count * _AT_MOST * is_waiting
    fixed_s = (model.trained * _GRADIENT_S + model.layers * _LAYER_S) * steps.count
    return min(fixed_s, _AT_MOST * model_time.own_s(job)) + model_time.steady_s(job, "other")


def micro_batches(job: Job) -> Iterator[Finding]:
    together = int(job.settings.accumulate_grad_batches or 1)
    size = job.tree.loader("train").batch_size
    seconds = cost_of_a_batch_s(job) * (1 - 1 / together)
    if not size or not job.matters(seconds, 2 * job.limits.setting_share):
        return
    evidence = (
        f"Each update is made of {together} batches of {size}, which are so small that costs that do not grow with a "
        f"batch take about {job.share(cost_of_a_batch_s(job))}."
    )
    advice = (
        f"Set DataLoader(batch_size={size * together}) and Trainer(accumulate_grad_batches=1), which is the same "
        f"effective batch. Activations then need {together} times the memory: if that is too much, go part of the way."
    )
    effect, reason = effects.of_other_batches(job, effects.is_last_update_full(job))
    yield Finding("setting", "accumulate_grad_batches", evidence, f"{advice} {reason}".strip(), seconds, effect=effect)
