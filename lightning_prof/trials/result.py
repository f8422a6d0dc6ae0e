"""What a search has found, as it stands: also after Ctrl-C. The fields are those of `tune --json`."""

from __future__ import annotations

from typing import Any

from msgspec import Struct

from lightning_prof.analysis.comparison.speed_up import SpeedUp
from lightning_prof.remedies.records import Effect, worst
from lightning_prof.trials.search import BASELINE, Search, Trial, Verdict

_NO_CHANGE = SpeedUp(1.0, 1.0, 1.0)


class TrialRow(Struct, frozen=True):
    change: str
    speed_up: float | None  # against the changes that had been kept before it
    low: float | None
    high: float | None
    effect: Effect
    kept: bool
    verdict: Verdict
    on_top_of: str
    runs: int
    loss_difference: float | None
    peak_bytes: int | None
    problem: str | None


class Result(Struct, frozen=True):
    speed_up: float  # of all that is kept, against the script as it is
    low: float
    high: float
    effect: Effect
    settings: dict[str, Any]
    lines: list[str]
    caveats: list[str]
    trials: list[TrialRow]
    baseline_fit_s: float
    baseline_runs: int
    baseline_peak_bytes: int
    loss_difference: float | None
    peak_bytes: int
    batches: int
    is_length_known: bool
    runs: int
    interrupted: bool
    notes: tuple[str, ...] = ()

    @property
    def is_untried(self) -> bool:
        """There were changes to try, and none got a run."""
        return bool(self.trials) and not any(row.runs for row in self.trials)


def result_of(search: Search, interrupted: bool) -> Result:
    evidence = search.evidence
    best = search.best
    speed_up = search.speed_up_of_best() if best else _NO_CHANGE
    failure = search.failure_of(best) if best else None
    if speed_up.verdict != "faster" or failure is not None:  # later runs have not borne it out
        best = BASELINE
        speed_up = _NO_CHANGE
    untried = [Trial(each, "no time", each.effect, search.best) for each in search.untried()]
    trials = [*search.trials.values(), *untried]
    kept = [trial for trial in trials if trial.verdict == "kept" and best]
    baseline = evidence.of(BASELINE)
    caveats = [trial.proposal.caveat for trial in kept if trial.proposal.caveat]
    if failure is not None:
        caveats = [f"The settings that were fastest are not kept, since a later run of them failed: {failure.reason}."]
    return Result(
        speed_up=speed_up.value,
        low=speed_up.low,
        high=speed_up.high,
        effect=worst("none", *(trial.effect for trial in kept)),
        settings=best.given(),
        lines=list(evidence.of(best)[0].lines),
        caveats=list(dict.fromkeys(caveats)),
        trials=[_row(search, trial, is_borne_out=bool(best)) for trial in trials if not _is_part_of(trial, kept)],
        baseline_fit_s=evidence.fit_s(BASELINE),
        baseline_runs=len(baseline),
        baseline_peak_bytes=max(run.peak_bytes for run in baseline),
        loss_difference=evidence.loss_check(BASELINE, best).difference,
        peak_bytes=max(run.peak_bytes for run in evidence.of(best)),
        batches=baseline[0].batches,
        is_length_known=baseline[0].is_length_known,
        runs=len(search.history),
        interrupted=interrupted,
        notes=baseline[0].notes,
    )


def _is_part_of(trial: Trial, kept: list[Trial]) -> bool:
    """Whether the trial was within noise by itself, and was then kept together with others."""
    own = trial.proposal.options.given().items()
    return trial.verdict == "within noise" and any(own <= each.proposal.options.given().items() for each in kept)


def _row(search: Search, trial: Trial, is_borne_out: bool) -> TrialRow:
    value, low, high = trial.speed_up or (None, None, None)
    verdict = "within noise" if trial.verdict == "kept" and not is_borne_out else trial.verdict
    return TrialRow(
        change=str(trial.proposal.options),
        speed_up=value,
        low=low,
        high=high,
        effect=trial.effect,
        kept=verdict == "kept",
        verdict=verdict,
        on_top_of=str(trial.on_top_of),
        runs=search.history.count(trial.options),
        loss_difference=trial.loss.difference,
        peak_bytes=trial.peak_bytes,
        problem=trial.problem or None,
    )
