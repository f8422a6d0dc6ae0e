"""What the sampled batches say of all: tokens, and padding."""

from __future__ import annotations

import math

import numpy as np
from msgspec import Struct

from lightning_prof.analysis.intervals import Estimate, t_95
from lightning_prof.analysis.steps import StepFigures
from lightning_prof.store.run_data import RankData
from lightning_prof.store.state import Batches, BatchTensor

_MOSTLY = 0.5  # of the sampled batches hold sequences


class BatchFigures(Struct, frozen=True):
    tensors: list[BatchTensor]
    tokens_per_s: float | None
    padding_share: float | None
    sampled: int


class Tokens:
    """Means for one batch. Each count stands for the steps up to the next, in case lines are sorted by length."""

    def __init__(self, record: Batches, steps: int) -> None:
        at, rows, width, longest, tokens = np.array(record.counts, float).T
        weights = np.diff(at, append=max(steps, at[-1] + 1)).clip(1)
        self.record = record
        self.real = float(np.average(tokens, weights=weights))
        self.slots = float(np.average(rows * width, weights=weights))
        self.slots_to_longest = float(np.average(rows * longest, weights=weights))
        self.rows = float(np.average(rows, weights=weights))
        self.has_one_width = bool(np.ptp(width) == 0)
        spread = float(tokens.std())  # without the weights, or one count that stands for most steps would hide it
        unseen_share = max(0.0, 1 - len(at) / weights.sum())
        error = spread * math.sqrt(unseen_share * (weights @ weights)) / weights.sum()
        self.estimate = Estimate(self.real, t_95(max(1, len(at) - 1)) * error)

    @property
    def padding_share(self) -> float:
        return 1 - self.real / self.slots


def tokens_of(part: RankData, loop: str) -> Tokens | None:
    record = part.state.batches.get(loop)
    if record is None or len(record.counts) <= _MOSTLY * record.sampled:
        return None
    found = Tokens(record, part.count(loop))
    return found if found.real else None


def figures(part: RankData, steps: dict[str, StepFigures]) -> dict[str, BatchFigures]:
    found = {}
    for loop, record in part.state.batches.items():
        tokens = tokens_of(part, loop)
        steps_per_s = steps[loop].steps_per_s if loop in steps else None
        found[loop] = BatchFigures(
            tensors=record.tensors,
            tokens_per_s=tokens.real * steps_per_s if tokens and steps_per_s else None,
            padding_share=tokens.padding_share if tokens else None,
            sampled=record.sampled,
        )
    return found
