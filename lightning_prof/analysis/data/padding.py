"""Compute that is wasted on padding."""

from __future__ import annotations

from collections.abc import Iterator

from lightning_prof.analysis.data import batches
from lightning_prof.analysis.data.batches import Tokens
from lightning_prof.analysis.finding import Explained, Finding, Specificity
from lightning_prof.analysis.job import Job
from lightning_prof.analysis.model import model_time
from lightning_prof.remedies import effects
from lightning_prof.remedies.records import Edit, Remedy, Setting, Term

_MIN_REMOVABLE_SHARE = 0.25  # of a batch's positions; less is not worth changing the collate function
# Batches that are padded to their longest sequence are often a third padding, and sorting changes what is trained.
_MIN_PADDING_FOR_BUCKETS = 0.5
_BUCKETED_SLOTS_PER_TOKEN = 1.1  # some padding remains after bucketing by length
_LENGTH_DEPENDENT_SHARE = 0.85  # of the arithmetic; reading the weights costs the same for any length


def padding(job: Job) -> Iterator[Finding]:
    loop = job.run.main_loop
    tokens = batches.tokens_of(job.rank_data, loop)
    if tokens is None:
        return
    arithmetic_s = model_time.arithmetic_s(job) * _LENGTH_DEPENDENT_SHARE
    removable = 1 - tokens.slots_to_longest / tokens.slots
    to_longest_s = arithmetic_s * removable
    in_buckets_s = arithmetic_s * (1 - tokens.real * _BUCKETED_SLOTS_PER_TOKEN / tokens.slots)
    loader = job.tree.loader(loop)
    culprit = loader.collate_fn or loader.dataset
    evidence = (
        f"{tokens.padding_share:.0%} of each batch is padding ({tokens.record.padded}): sequences of "
        f"{tokens.real / tokens.rows:,.0f} tokens on average are padded to {tokens.slots / tokens.rows:,.0f}, and the "
        f"model works on all of it."
    )
    remedies: list[Remedy] = []
    by_length = Setting({"group_by_length": True}, saving_s=in_buckets_s, effect="numerics")
    if removable >= _MIN_REMOVABLE_SHARE and job.matters(to_longest_s):
        remedies.append(_pad_to_longest(job, tokens, culprit).saving(to_longest_s))
        if job.matters(in_buckets_s - to_longest_s):
            remedies.append(by_length.with_remark("That saves more, but changes which sequences are trained together."))
    elif tokens.padding_share >= _MIN_PADDING_FOR_BUCKETS and job.matters(in_buckets_s):
        remedies.append(by_length)
    if remedies:
        explains = Explained(model_time.arithmetic_s(job), Specificity.MECHANISM)
        yield Finding("padding", culprit, evidence, remedies, explains.spread_over(model_time.model_actions(job)))


def _pad_to_longest(job: Job, tokens: Tokens, culprit: str) -> Edit:
    longest = f"{tokens.slots_to_longest / tokens.rows:,.0f}"
    what = f"Pad each batch of {culprit} only to its longest sequence, which has about {longest} tokens: "
    remedy = Edit((what, Term.HOW_TO_PAD, "."), effect=effects.of_reordering(job.state.dependence))
    if job.state.compiles.count or job.settings.device == "xla":
        remark = "Round that length up to a multiple of 32 or so, since each new shape may be compiled."
        remedy = remedy.with_remark(remark)
    if not tokens.record.has_mask:
        remedy = remedy.with_remark("The batch has no mask, so make sure that the model ignores the padding.")
    return remedy
