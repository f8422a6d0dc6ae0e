"""`AdvancedProfiler`: the account, and cProfile for each action."""

import cProfile
import marshal
import tempfile
from pathlib import Path
from typing import Any

from lightning_prof.actions import parse
from lightning_prof.capture import pstats_data
from lightning_prof.capture.by_action import ByAction
from lightning_prof.capture.spec import Capture
from lightning_prof.capture.split import heaviest
from lightning_prof.profilers.base import HANG_AFTER_S, Profiler
from lightning_prof.profilers.outside import show_unsaved
from lightning_prof.profilers.report_file import distinct, write_files
from lightning_prof.profilers.stage import Stage
from lightning_prof.run import Run
from lightning_prof.store.folder import Folder
from lightning_prof.store.run import Record


class AdvancedProfiler(Profiler):
    """Drop-in for Lightning's class.

    Args:
        line_count_restriction: How many functions to list for each action: a count, or a share from 0.0 to 1.0.
        dump_stats: Also write a ``.prof`` file for each action into `dirpath`. For the rest, see `Profiler`.
    """

    def __init__(
        self,
        dirpath: str | Path | None = None,
        filename: str | None = None,
        line_count_restriction: int | float = 1.0,
        dump_stats: bool = False,
        *,
        captures: list[Capture] | None = None,
        config: str | Path | None = None,
        hang_after_s: float | None = HANG_AFTER_S,
        save: bool = True,
    ) -> None:
        if not isinstance(line_count_restriction, (int, float)) or not line_count_restriction >= 0:
            raise ValueError(
                f"line_count_restriction must be a count, or a share from 0.0 to 1.0; it is {line_count_restriction!r}."
            )
        super().__init__(dirpath, filename, captures=captures, config=config, hang_after_s=hang_after_s, save=save)
        self.line_count_restriction = line_count_restriction
        self.dump_stats = dump_stats

    def _reset(self) -> None:
        super()._reset()
        self._alone = self._by_action = ByAction(self._outside.session.faults)
        self._outside.session.recorder.attach(self._alone)

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in super().__getstate__().items() if not isinstance(value, ByAction)}

    @property
    def profiled_actions(self) -> dict[str, cProfile.Profile]:
        return self._by_action.profiles

    def _equip(self, stage: Stage) -> None:
        super()._equip(stage)
        self._by_action = ByAction(stage.session.faults)
        # The user's actions from before the stage are part of its report, as they are in the account.
        self._by_action.profiles.update({k: v for k, v in self._alone.profiles.items() if parse(k).is_users})
        self._alone.profiles.clear()
        self._alone.suspend(True)
        stage.session.recorder.attach(self._by_action)
        stage.on_finish(lambda: self._keep(stage))

    def _keep(self, stage: Stage) -> None:
        if stage.finished and (result := self._result(self._by_action)):
            files = Path(tempfile.mkdtemp(prefix="lightning-prof-"))
            steps = stage.session.loops[stage.main_loop].count
            entry = {"tool": "python", "loop": stage.main_loop, "start": 0, "steps": steps, "when": None}
            stage.results.add({**entry, "request": None}, result, files, None)
        self._alone.suspend(False)

    def _result(self, by_action: ByAction, users_only: bool = False) -> Record | None:
        texts, stacks = {}, {}
        for name, stats in by_action.stats().items():
            if users_only and not parse(name).is_users:
                continue
            stacks.update(pstats_data.stacks(stats, parse(name).short))
            limit = self.line_count_restriction
            stats.strip_dirs().sort_stats("cumulative").print_stats(int(limit) if limit > 1 else limit)
            texts[name] = stats.stream.getvalue().strip("\n")
        return {"by_action": texts, **heaviest(stacks)} if texts else None

    @property
    def run(self) -> Run:
        """Also holds the functions of actions that no finished stage has stored."""
        run, stage = super().run, self._current
        running = stage is not None and not stage.finished
        if result := self._result(
            self._by_action if running else self._alone, users_only=stage is not None and not running
        ):
            show_unsaved(run, "python", result)
        return run

    def _render(self, run: Run) -> str:
        if self.dump_stats:  # as in Lightning, whenever the report is made
            self._dump()
        return super()._render(run)

    def _dump(self) -> None:
        files: dict[str, bytes] = {}
        for action, stats in self._by_action.stats().items():
            name = self._prepare_filename(action, extension="")
            taken = name.lower() in map(str.lower, files)  # some file systems ignore case
            files[distinct(name, action) if taken else name] = marshal.dumps(stats.stats)

        def write(folder: Folder) -> None:
            for name, data in files.items():
                folder.write(f"{name}.prof", data)

        if files:
            write_files(self.dirpath or ".", write, self._session.faults)
