"""Actions outside any stage: all of them for a profiler that is used alone, else those around `fit`."""

from __future__ import annotations

import os

from lightning_prof.actions import parse
from lightning_prof.profilers import settings
from lightning_prof.profilers.stage import part_of
from lightning_prof.recording.session import Session
from lightning_prof.recording.span import Clock
from lightning_prof.run import Run
from lightning_prof.store.folder import Folder
from lightning_prof.store.format import FORMAT, RUNS, timestamp
from lightning_prof.store.run import Record
from lightning_prof.store.writer import PartWriter


def show_unsaved(run: Run, tool: str, result: Record) -> None:
    """Put a capture into a report that belongs to no window, and so has no place in a run folder."""
    entry = {"tool": tool, "rank": run.lead.rank, "loop": run.main_loop, "start": 0, "steps": 0}
    entry |= {"when": None, "request": None, "path": None, "folder": ""}
    stored = run.lead.read_result
    run.lead.state["captures"] = [*run.lead.state.get("captures", []), entry]
    run.lead.read_result = lambda asked: result if asked is entry else stored(asked)


class Outside:
    """It has no thread and hooks nothing, so a profiler that is never given to a Trainer changes nothing."""

    def __init__(self, clock: Clock) -> None:
        self.session = Session(clock, starts_now=False)
        self.session.status = "finished"
        self.capture: tuple[str, Record] | None = None  # its tool and its result
        self._reported: dict[str, tuple[int, int]] = {}  # what an earlier stage's report already had
        self._at_stage_end: dict[str, tuple[int, int]] = {}

    def _totals(self) -> dict[str, tuple[int, int]]:
        actions = self.session.recorder.snapshot(until_now=False)["actions"]
        return {name: (count, total_ns) for name, count, total_ns, *_ in actions if parse(name).is_users}

    def begin_stage(self) -> None:
        self._reported = self._at_stage_end

    def end_stage(self) -> None:
        still_open = {action.name for action in self.session.recorder.open_actions()}
        self._at_stage_end = {name: totals for name, totals in self._totals().items() if name not in still_open}

    def reported_count(self, name: str) -> int:
        return self._reported.get(name, (0, 0))[0]

    def add_to(self, run: Run) -> Run:
        rows = []
        for name, (count, total_ns) in self._totals().items():
            count_before, ns_before = self._reported.get(name, (0, 0))
            if total_ns > ns_before or count > count_before:
                rows.append([name, count - count_before, total_ns - ns_before, None])
        run.lead.state["outside_actions"] = rows
        return run

    def _manifest(self) -> Record:
        started = {"started_unix_ns": self.session.started_unix_ns}
        return {"format": FORMAT, "stage": None, "world_size": 1, **started, "versions": settings.versions()}

    def run(self) -> Run:
        run = Run(self._manifest(), [part_of(self.session)])
        if self.capture is not None:
            show_unsaved(run, *self.capture)
        return run

    def save(self, root: str | os.PathLike[str]) -> None:
        state, tables = self.session.take_unsaved()
        if state["wall_ns"]:
            with self.session.faults.guard("Saving"):
                writer = PartWriter(Folder.at(root) / RUNS / f"run-{timestamp(self.session.started_unix_ns)}", 0)
                writer.submit(self._manifest(), state, tables)
                writer.flush()
