"""A finding as all reports have it."""

from __future__ import annotations

from msgspec import Struct

from lightning_prof.analysis.job import Effect, Finding
from lightning_prof.analysis.lines.sampled import Place


class FindingRow(Struct, frozen=True):
    kind: str
    culprit: str
    evidence: str
    advice: str
    saving_s: float | None
    rank: int | None
    capture: str | None
    stack: list[Place]
    effect: Effect
    step: int | None
    points: list[str]  # the sentences of `evidence` and `advice` that read best as a list

    @classmethod
    def of(cls, found: Finding) -> FindingRow:
        return cls(
            kind=found.kind,
            culprit=found.culprit,
            evidence=" ".join([found.evidence, *found.evidence_points]),
            advice=" ".join([found.advice, *found.advice_points]),
            saving_s=found.saving_s,
            rank=found.rank,
            capture=found.capture,
            stack=[Place.of(call) for call in found.stack],
            effect=found.effect,
            step=found.step,
            points=[*found.evidence_points, *found.advice_points],
        )

    def split(self, text: str) -> tuple[str, list[str]]:
        """The evidence or the advice as its opening, and the points that follow."""
        points = [point for point in self.points if point in text]
        return text.removesuffix(" ".join(points)).rstrip(), points
