"""The changes that make a step need less memory, and about what each frees."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from lightning_prof.analysis.job import Effect, Job
from lightning_prof.analysis.memory import memory_use
from lightning_prof.analysis.memory.oom_events import MemoryNeed
from lightning_prof.analysis.units import listed
from lightning_prof.remedies import effects
from lightning_prof.store.state import OutOfMemoryEvent

_MARGIN = 1.1  # an allocator cannot use every gap
_HALVED = 0.4  # of the activations by mixed precision; norms and losses stay in float32
_WORTH_NAMING = 0.03  # of what the step holds


class Change(NamedTuple):
    text: str
    freed_bytes: int
    effect: Effect

    def is_enough(self, need: MemoryNeed) -> bool:
        return need.missing_bytes is not None and self.freed_bytes >= _MARGIN * need.missing_bytes


def changes(job: Job, oom_event: OutOfMemoryEvent, need: MemoryNeed) -> list[Change]:
    """Those that are enough come first, and among them those that change training least."""
    found = [each for rule in (_batch, _checkpointing, _precision, _optimizer) for each in rule(job, oom_event, need)]
    least_bytes = _WORTH_NAMING * sum(memory_use.parts_of(need.whole).values())
    return sorted(
        (each for each in found if each.freed_bytes >= least_bytes), key=lambda each: not each.is_enough(need)
    )


def _in_batch_bytes(oom_event: OutOfMemoryEvent, need: MemoryNeed) -> int:
    """With the temporaries of backward, which follow the batch too."""
    at_once_bytes = (oom_event.requested_bytes or 0) if oom_event.phase == "forward" else 0
    return need.activations.saved_bytes + 2 * max(at_once_bytes, need.activations.largest_bytes)


def _batch(job: Job, oom_event: OutOfMemoryEvent, need: MemoryNeed) -> Iterator[Change]:
    in_batch_bytes = _in_batch_bytes(oom_event, need)
    loop = oom_event.at.loop
    size = job.tree.loader(loop).batch_size
    if size == 1:
        return
    divisors = [each for each in range(2, min(size or 2, 4096) + 1) if size is None or size % each == 0] or [size or 2]
    tried = [Change("", round(in_batch_bytes * (1 - 1 / each)), "none") for each in divisors]
    # If none is enough, the batch is not the trouble, and half of it says as much as any.
    divisor, change = next(
        (pair for pair in zip(divisors, tried, strict=True) if pair[1].is_enough(need)), (divisors[0], tried[0])
    )
    text = "Halve the batch" if size is None else f"Set batch_size={size // divisor} (it is {size})"
    if loop != "train":
        yield change._replace(text=f"{text} in the {loop} loader")
        return
    present = int(job.settings.batches_per_step or job.settings.accumulate_grad_batches or 1)
    if job.settings.batches_per_step:
        text += f", with gradient_accumulation_steps={divisor * present} (it is {present})"
    elif job.settings.strategy is None or job.settings.manual_optimization:  # its own accumulation is not known
        text += f", and add up the gradients of {divisor} times as many batches for each update"
    else:
        text += f", with accumulate_grad_batches={divisor * present}"
    effect, reason = effects.of_other_batches(job, effects.is_last_update_full(job))
    model = job.state.model
    if effect == "changed":
        text += f". {reason.removesuffix('.')}"
    elif model is not None and model.batch_norms:
        text += " (batch norm then sees less at once)"
    yield change._replace(text=text, effect=effect)


def _checkpointing(job: Job, oom_event: OutOfMemoryEvent, need: MemoryNeed) -> Iterator[Change]:
    modules = need.activations.modules
    best = memory_use.best_checkpointing(modules)
    if best is None or oom_event.at.loop != "train":
        return
    scale = need.activations.saved_bytes / sum(each.saved_bytes for each in modules)
    parent = best.blocks[0].rpartition(".")[0]
    is_a_stack = parent and all(name.rpartition(".")[2].isdigit() for name in best.blocks)
    blocks = f"each block of {parent}" if is_a_stack else f"each of {listed(best.blocks)}"
    text = (
        f"Call {blocks} through torch.utils.checkpoint.checkpoint(block, x, use_reentrant=False), "
        "which makes a step about a third slower"
    )
    yield Change(text, round(best.freed_bytes * scale), "trade-off")


def _precision(job: Job, oom_event: OutOfMemoryEvent, need: MemoryNeed) -> Iterator[Change]:
    model = job.state.model
    if model is None or not model.parameters or job.settings.precision is None:
        return
    dtype = max(model.parameters, key=model.parameters.__getitem__)
    if dtype == "float64":
        whole_bytes = sum(memory_use.parts_of(need.whole).values())
        yield Change('Train in float32, with precision="32-true"', whole_bytes // 2, "numerics")
    elif dtype == "float32" and "16" not in job.settings.precision:
        fast = model.fast_types or []
        text = 'Set precision="16-mixed"' if "fp16" in fast and "bf16" not in fast else 'Set precision="bf16-mixed"'
        if model.fast_types == []:
            text += ", which is slow on this hardware"
        copies_bytes = need.whole.parameters_bytes // 2  # backward keeps the weights as they were cast
        yield Change(text, round(_HALVED * _in_batch_bytes(oom_event, need)) - copies_bytes, "numerics")


def _optimizer(job: Job, oom_event: OutOfMemoryEvent, need: MemoryNeed) -> Iterator[Change]:
    state_bytes = need.whole.optimizer_bytes or 0
    model = job.state.model
    if model is None or not model.optimizers:
        return
    name = model.optimizers[0].name
    ranks = job.run.world_size
    if ranks > 1 and job.settings.strategy == "DDPStrategy" and name != "ZeroRedundancyOptimizer":
        text = f"Spread the state of {name} over the ranks, with torch.distributed.optim.ZeroRedundancyOptimizer"
        yield Change(text, round(state_bytes * (1 - 1 / ranks)), "none")
    if name != "Adafactor":
        yield Change(f"Replace {name} with torch.optim.Adafactor, which has next to no state", state_bytes, "numerics")
