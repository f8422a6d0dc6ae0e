"""Record actions outside any stage: all actions of a standalone profiler, or else those before and after `fit`."""

from __future__ import annotations

import os

from lightning_prof.action_names import parse
from lightning_prof.recording.session import Session
from lightning_prof.recording.span import Clock
from lightning_prof.run import Run
from lightning_prof.stage.own_rank import rank_data_of, versions
from lightning_prof.stage.report_file import write_files
from lightning_prof.store.folder import Folder
from lightning_prof.store.format import RUNS, timestamp
from lightning_prof.store.state import ActionStats, Manifest, SideAction
from lightning_prof.store.writer import RankWriter


class BetweenStages:
    """The session for actions outside stages.

    It has no thread and hooks nothing, so a profiler that is never given to a Trainer has no side effects.
    """

    def __init__(self, clock: Clock) -> None:
        self.session = Session(clock, starts_now=False)
        self.session.status = "finished"
        self._reported: dict[str, ActionStats] = {}  # what an earlier stage's report already had
        self._at_stage_end: dict[str, ActionStats] = {}

    def begin_stage(self) -> None:
        self._reported = self._at_stage_end

    def end_stage(self) -> None:
        if not any(kind.action.is_user_defined for kind in self.session.recorder.ledger.nesting.kinds):
            return  # skips a fold, which would be noticeable in a short stage
        still_open = {action.name for action in self.session.recorder.open_actions()}
        self._at_stage_end = {stats.name: stats for stats in self._user_actions() if stats.name not in still_open}

    def reported_calls(self, name: str) -> int:
        return self._reported[name].calls if name in self._reported else 0

    def unreported(self) -> list[SideAction]:
        """The user's actions that belong in the report of the current or last stage."""
        found = []
        for stats in self._user_actions():
            before = self._reported.get(stats.name)
            calls = stats.calls - (before.calls if before else 0)
            total_ns = stats.total_ns - (before.total_ns if before else 0)
            if calls > 0 or total_ns > 0:
                found.append(SideAction(stats.name, calls, total_ns, None))
        return found

    def run(self) -> Run:
        return Run(self._manifest(), [rank_data_of(self.session)])

    def save(self, root: str | os.PathLike[str]) -> None:
        state, tables = self.session.take_unsaved()

        def write(folder: Folder) -> None:
            writer = RankWriter(folder / RUNS / f"run-{timestamp(self.session.started_unix_ns)}", 0)
            writer.submit(self._manifest(), state, tables)
            writer.flush()

        if state.wall_ns:
            write_files(root, write, self.session.faults)

    def _user_actions(self) -> list[ActionStats]:
        actions = self.session.recorder.snapshot(until_now=False).actions
        return [stats for stats in actions if parse(stats.name).is_user_defined]

    def _manifest(self) -> Manifest:
        return Manifest(stage=None, world_size=1, started_unix_ns=self.session.started_unix_ns, versions=versions())
