"""Arithmetic that is spent on padding."""

from __future__ import annotations

from collections.abc import Iterator

from lightning_prof.analysis.data import batches
from lightning_prof.analysis.data.batches import Tokens
from lightning_prof.analysis.job import Effect, Finding, Job
from lightning_prof.analysis.model import model_time
from lightning_prof.remedies import effects

_TO_LONGEST = 0.25  # of a batch's positions must go, for a change of the collate function to be worth it
# Batches that are padded to their longest line are often a third padding, and sorting changes what is trained.
_FOR_BUCKETS = 0.5
_LEFT_IN_BUCKETS = 1.1  # positions for each real token
_FOLLOWS_THE_LENGTH = 0.85  # of the arithmetic; reading the weights costs the same for any length


def padding(job: Job) -> Iterator[Finding]:
    loop = job.run.main_loop
    tokens = batches.tokens_of(job.rank_data, loop)
    if tokens is None:
        return
    arithmetic_s = model_time.arithmetic_s(job) * _FOLLOWS_THE_LENGTH
    removable = 1 - tokens.slots_to_longest / tokens.slots
    to_longest_s = arithmetic_s * removable
    in_buckets_s = arithmetic_s * (1 - tokens.real * _LEFT_IN_BUCKETS / tokens.slots)
    loader = job.tree.loader(loop)
    culprit = loader.collate_fn or loader.dataset
    evidence = (
        f"{tokens.padding_share:.0%} of each batch is padding ({tokens.record.padded}): sequences of "
        f"{tokens.real / tokens.rows:,.0f} tokens on average are padded to {tokens.slots / tokens.rows:,.0f}, and the "
        f"model works on all of it."
    )
    effect: Effect = "numerics"
    if removable >= _TO_LONGEST and job.matters(to_longest_s):
        advice = _to_longest(job, tokens, culprit)
        saving_s = to_longest_s
        effect = effects.of_reordering(job)
        if job.matters(in_buckets_s - to_longest_s):
            advice += " Batching by length would save more, but changes which sequences are trained together."
    elif tokens.padding_share >= _FOR_BUCKETS and job.matters(in_buckets_s):
        advice = (
            "Put sequences of like length in one batch: sort the indices by length, cut them into batches, shuffle "
            "the batches, and give them to DataLoader(batch_sampler=...)."
        )
        saving_s = in_buckets_s
    else:
        return
    yield Finding("padding", culprit, evidence, advice, saving_s, effect=effect)


def _to_longest(job: Job, tokens: Tokens, culprit: str) -> str:
    longest = f"{tokens.slots_to_longest / tokens.rows:,.0f}"
    advice = (
        f"In {culprit}, pad each batch only to its longest sequence, which has about {longest} tokens: "
        'pad_sequence(rows, batch_first=True) in a collate_fn, or padding="longest" with a tokenizer.'
    )
    if job.state.compiles.count or job.settings.device == "xla":
        advice += " Round that length up to a multiple of 32 or so, since each new shape may be compiled."
    if not tokens.record.has_mask:
        advice += " The batch has no mask, so make sure that the model ignores the padding."
    return advice
