"""Less communication between ranks, and less waiting."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator

from lightning_prof import action_names
from lightning_prof.analysis.job import Job
from lightning_prof.analysis.ranks import collectives
from lightning_prof.remedies.records import Edit, Remedy, Setting, Term
from lightning_prof.store.state import ModelFacts

USUAL_BUCKET_MB = 25
_LARGE_BUCKET_MB = 200
_ACCUMULATE = 4
# Shares of all communication.
_SEARCH_ADDS = 1 / 4  # through a collective that cannot overlap with backward
_BUCKET_VIEW_SAVES = 1 / 5
_LARGE_BUCKETS_SAVE = 1 / 6


def no_search_for_unused(job: Job, model: ModelFacts) -> Iterator[Setting]:
    if not job.settings.find_unused_parameters:
        return
    remedy = Setting(
        {"find_unused_parameters": False},
        saving_s=max(collectives.searching_s(job), _SEARCH_ADDS * collectives.time_s(job)),
        caveat="If a parameter goes unused in some later step, DDP then ends the fit with an error.",
    )
    if model.without_gradient:
        remedy = remedy.with_remark("First freeze those that are always unused, with requires_grad_(False).")
    yield remedy


def keep_own_buffers(sending_s: float) -> Setting:
    caveat = "Each rank then keeps its own batch-norm statistics, and checkpoints have rank 0's."
    return Setting({"broadcast_buffers": False}, saving_s=sending_s, effect="numerics", caveat=caveat)


def gradient_as_bucket_view(copying_s: float | None) -> Setting:
    return Setting({"gradient_as_bucket_view": True}, saving_s=copying_s)


def send_less_often(gradients_s: float, accumulation: int | None) -> Remedy:
    """More gradient accumulation, so that ranks sync less often. A trace does not show the present one."""
    remedy: Remedy = Edit(
        (f"Add up the gradients of {_ACCUMULATE} times as many batches for each update", Term.HOW_TO_ACCUMULATE, ".")
    )
    if accumulation is not None:
        remedy = Setting(
            {"accumulate_grad_batches": _ACCUMULATE * accumulation}, {"accumulate_grad_batches": accumulation}
        )
    return dataclasses.replace(
        remedy,
        saving_s=gradients_s * (1 - 1 / _ACCUMULATE),
        effect="trade-off",
        remarks=(
            f"Gradients are then sent less often, as they are with {_ACCUMULATE} times the batch size.",
            (Term.NO_SYNC,),
        ),
        caveat=f"The effective batch is {_ACCUMULATE} times as large, so the learning rate may need to change.",
    )


def compress_gradients(gradients_s: float) -> Edit:
    return Edit("Send gradients in bf16, with DDP's bf16_compress_hook.", saving_s=gradients_s / 2, effect="numerics")


def shard_less(gathering_s: float) -> Edit:
    text = "Use a larger batch, shard within a node only, or keep the weights gathered (reshard_after_forward=False)."
    return Edit(text, saving_s=gathering_s / 2, effect="trade-off")


def longer_steps(communication_s: float) -> Edit:
    """More work between two syncs. The saving is that of twice the batch."""
    text = "Give each step more work, with a larger batch, or use fewer ranks."
    return Edit(text, saving_s=communication_s / 2, effect="trade-off")


def even_steps(waiting_s: float) -> Edit:
    text = "No one machine is at fault: even out the work of a step, for example by batching samples of like size."
    return Edit(text, saving_s=waiting_s, effect="numerics")


def to_try(job: Job, model: ModelFacts) -> Iterator[Setting]:
    if job.run.world_size == 1:
        return
    all_s = collectives.time_s(job)
    if not model.without_gradient:
        yield from no_search_for_unused(job, model)
    yield gradient_as_bucket_view(_BUCKET_VIEW_SAVES * all_s)
    yield keep_own_buffers(collectives.time_s(job, action_names.BUFFER_SYNC))
    if 4 * model.trained / 2**20 > 2 * USUAL_BUCKET_MB:
        yield Setting({"bucket_cap_mb": _LARGE_BUCKET_MB}, saving_s=_LARGE_BUCKETS_SAVE * all_s, effect="rounding")
