"""Findings as text."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from lightning_prof.analysis.units import duration
from lightning_prof.report import lines_text
from lightning_prof.report.findings import FindingRow
from lightning_prof.report.layout import paragraph

# There is no training to keep the same, or each change says what it does.
_MENDS_TRAINING = ("hang", "not_finite", "out_of_memory")
_EFFECTS = {
    "none": "Training stays the same.",
    "rounding": "Results may differ by rounding.",
    "numerics": "Results will differ, so check your metrics.",
    "trade-off": "This is a trade-off.",
    "changed": "As it stands, this may change what is trained.",
}


def render(findings: Sequence[FindingRow], wall_s: float, indent: str = "") -> Iterator[str]:
    for place, finding in enumerate(findings, 1):
        yield from _finding(finding, f"{indent}{place}. ", wall_s)


def saving(finding: FindingRow, wall_s: float) -> str:
    return f"Saves about {duration(finding.saving_s)} of {duration(wall_s)}." if finding.saving_s else ""


def _finding(finding: FindingRow, label: str, wall_s: float) -> Iterator[str]:
    indent = " " * len(label)
    evidence, facts = finding.split(finding.evidence)
    advice, changes = finding.split(finding.advice)
    if finding.rank is not None and f"rank {finding.rank}" not in finding.evidence.lower():
        evidence = f"On rank {finding.rank}: {evidence}"
    yield from paragraph(evidence, label)
    for fact in facts:
        yield from paragraph(fact, f"{indent}- ")
    yield from lines_text.stack(finding.stack, f"{indent}  ")
    yield from paragraph(" ".join(filter(None, [advice, saving(finding, wall_s), effect(finding)])), indent)
    for change in changes:
        yield from paragraph(change, f"{indent}- ")


def effect(finding: FindingRow) -> str:
    return "" if finding.kind in _MENDS_TRAINING else _EFFECTS[finding.effect]
