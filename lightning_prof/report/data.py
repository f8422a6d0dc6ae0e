"""A run's figures and findings: the JSON report, which the other reports start from too."""

from __future__ import annotations

from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from lightning_prof.actions import WORKING_LOOPS
from lightning_prof.analysis import account, captures, steps
from lightning_prof.analysis.account import ActionRow
from lightning_prof.analysis.data import batch_making, batches
from lightning_prof.analysis.data.batch_making import LoadingRow
from lightning_prof.analysis.data.batches import BatchFigures
from lightning_prof.analysis.diagnosis import diagnose
from lightning_prof.analysis.hangs import location
from lightning_prof.analysis.job import Job
from lightning_prof.analysis.lines import sampled
from lightning_prof.analysis.lines.sampled import LineRow
from lightning_prof.analysis.memory import memory_use
from lightning_prof.analysis.memory.memory_use import MemoryFigures
from lightning_prof.analysis.steps import StepFigures
from lightning_prof.analysis.thresholds import Thresholds
from lightning_prof.analysis.units import listed
from lightning_prof.remedies.dialects.registry import dialect_of
from lightning_prof.report import hardware, trace_data
from lightning_prof.report.findings import FindingRow
from lightning_prof.store.json_files import to_plain
from lightning_prof.store.results import ModuleTotals
from lightning_prof.store.run_data import RunData
from lightning_prof.store.state import Settings, Status

_DEVICES_WE_TIME = ("cpu", "cuda", "xla", None)
_WORST_FIRST: tuple[Status, ...] = ("failed", "interrupted", "running", "died")


class CaptureRow(Struct, frozen=True):
    tool: str
    rank: int
    loop: str
    start: int
    steps: int
    path: str | None
    when: str | None


class RankRow(Struct, frozen=True):
    rank: int
    host: str
    wall_s: float
    complete: bool
    status: Status
    phases: dict[str, float]
    own_work_s: float


class Report(Struct, frozen=True, kw_only=True):
    """docs/reference.md explains each field. Programs read them, so none is renamed or dropped."""

    format: int
    stage: str | None
    complete: bool
    status: Status
    error: str | None
    world_size: int
    wall_s: float
    path: str | None
    steps: dict[str, StepFigures]
    phases: dict[str, float]
    actions: list[ActionRow]
    lines: list[LineRow]
    loading: list[LoadingRow]
    batches: dict[str, BatchFigures]
    modules: list[ModuleTotals]
    captures: list[CaptureRow]
    traces: list[dict[str, Any]]
    ranks: list[RankRow]
    missing_ranks: list[int]
    findings: list[FindingRow]
    checked: list[str]
    not_checked: list[str]
    memory: MemoryFigures
    system: hardware.SystemFigures | None
    cuda: hardware.CudaFigures | None
    xla: hardware.XlaFigures | None
    settings: Settings
    versions: dict[str, str]
    notes: list[str]

    @property
    def has_steps(self) -> bool:
        return any(figures.count for loop, figures in self.steps.items() if loop in WORKING_LOOPS)

    def to_dict(self) -> dict[str, Any]:
        plain = to_plain(self)
        for loop, figures in self.steps.items():
            if not figures.count:
                plain["steps"][loop] = {"count": 0, "median_s": None, "p99_s": None}
        return plain


def report_of(run: RunData, limits: Thresholds) -> Report:
    lead = run.lead
    step_figures = {loop: each.figures() for loop, each in steps.of_each_loop(lead).items()}
    step_figures.setdefault(run.main_loop, StepFigures())
    diagnosis = diagnose(run, limits)
    return Report(
        format=run.manifest.format,
        stage=run.stage,
        complete=run.complete,
        status=status(run),
        error=_first_error(run),
        world_size=run.world_size,
        wall_s=lead.wall_s,
        path=None if run.folder is None else str(run.folder),
        steps=step_figures,
        phases=account.phases(lead),
        actions=account.actions(lead),
        lines=sampled.rows(lead),
        loading=[row for each in batch_making.of_each_loop(Job(run, lead, limits)) for row in each.rows()],
        batches=batches.figures(lead, step_figures),
        modules=captures.modules(run),
        captures=[
            CaptureRow(each.tool, each.rank, each.loop, each.start, each.steps, each.path, each.when)
            for part in run.ranks
            for each in part.captures
        ],
        traces=[
            trace_data.row_of(trace_data.TraceFile(entry.path, replace(result.figures, rank=entry.rank)))
            | {"findings": list(map(to_plain, trace_data.findings_of(result.figures, run, limits)))}
            for entry, result in captures.traces(captures.first_with_captures(run, "torch"))
            if result.figures is not None
        ],
        ranks=[
            RankRow(
                part.rank,
                part.state.host,
                part.wall_s,
                part.complete,
                part.status,
                account.phases(part),
                account.own_work_s(part),
            )
            for part in run.ranks
        ],
        missing_ranks=run.missing_ranks,
        findings=[FindingRow.of(each, dialect_of(lead.settings)) for each in diagnosis.findings],
        checked=diagnosis.checked,
        not_checked=diagnosis.not_checked,
        memory=memory_use.figures(lead),
        system=hardware.system(lead),
        cuda=hardware.cuda(lead),
        xla=hardware.xla(lead),
        settings=lead.settings,
        versions=run.manifest.versions,
        notes=[*diagnosis.notes, *notes(run)],  # last, since damage shows only once the tables have been read
    )


def _first_error(run: RunData) -> str | None:
    """One rank's own error makes the collectives of all others fail."""
    states = sorted((part.state for part in run.ranks if part.state.error), key=location.failed_in_a_collective)
    return states[0].error if states else None


def status(run: RunData) -> Status:
    found = {part.status for part in run.ranks}
    return next((each for each in _WORST_FIRST if each in found), "finished")


def notes(run: RunData) -> list[str]:
    """What the run itself has to disclose, and the damage that has been found in it so far."""
    found = list(run.notes)
    if run.missing_ranks:
        found.append(f"Missing: rank {listed(run.missing_ranks)} of {run.world_size} left no data that can be read.")
    for state, ending in {"died": "died", "running": "had not finished"}.items():
        ranks = [part.rank for part in run.ranks if part.status == state]
        if 0 < len(ranks) < len(run.ranks):
            found.append(f"Incomplete: rank {listed(ranks)} {ending}.")
    found += [*run.lead.state.notes, *sorted(run.lead.damage)]
    for part in run.ranks[1:]:
        found += [f"Rank {part.rank}: {note}" for note in part.state.notes if note not in run.lead.state.notes]
        found += sorted(part.damage)
    if (device := run.lead.settings.device) not in _DEVICES_WE_TIME:
        found.append(f"On {device} these are host times: work that the device does later shows where the host waits.")
    return found


def all_notes(run: RunData, report: Report) -> list[str]:
    """For one that has read more of the run since the report was made, and may have found more damage."""
    return list(dict.fromkeys([*report.notes, *notes(run)]))
